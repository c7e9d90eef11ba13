"""Enumerates ways to run a plan's large reductions in panels, to hide transfers or save memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilewright.programs.analysis.footprints import REDUCTION_LOOP, SPATIAL_LOOP, Footprint
from tilewright.targets.mpi.planning.mapping import NestMapping
from tilewright.targets.mpi.planning.regions import RankGrid

_PANEL_COUNTS = (2, 4, 8, 16)
_MIN_PANEL_LENGTH = 32
_SPATIAL_CHOICES = 2


@dataclass(frozen=True)
class StreamedLoop:
    level: int
    length: int
    """The iterations that one rank runs."""
    owners: int
    """The ranks among which its panels' operands or results are likely to be divided."""


@dataclass(frozen=True)
class Streams:
    """A loop to run in panels, for each of some nests of a plan."""

    mappings: tuple[NestMapping, ...]
    loops: dict[int, StreamedLoop]

    @property
    def shortest(self) -> int:
        return min(loop.length for loop in self.loops.values())

    def in_panels(self, count: int, lookahead: int | None) -> tuple[NestMapping, ...]:
        """Returns the plan's mappings with ``count`` panels in each of the loops.

        With no ``lookahead``, transfers run as far ahead as a rank has panels of its own, so that
        the link is busy while it computes those.
        """
        mappings = list(self.mappings)
        for n, loop in self.loops.items():
            own = count // loop.owners if loop.owners > 1 else 0
            ahead = min(max(own, 2), count - 1) if lookahead is None else lookahead
            mappings[n] = NestMapping(mappings[n].sharding, loop.level, count, ahead)
        return tuple(mappings)

    def for_speed(self) -> Iterator[tuple[NestMapping, ...]]:
        """Yields the variants that may be fastest on some link."""
        owners = max(loop.owners for loop in self.loops.values())
        for count in sorted({*_PANEL_COUNTS, owners, 2 * owners} - {1}):
            if count * _MIN_PANEL_LENGTH <= self.shortest:
                yield self.in_panels(count, None)
                # Without overlap, panels only save copying a rank's own part beside the others.
                if count == owners:
                    yield self.in_panels(count, 0)


def _loops_to_stream(nest: Footprint, mapping: NestMapping, grid: RankGrid) -> list[StreamedLoop]:
    """Returns a nest's longest reduction loop, and then its longest spatial loops."""
    ranks = [grid.count_along(axes) for axes in mapping.sharding]
    loops = [
        StreamedLoop(level, extent // ranks[level], max([1, *ranks[:level], *ranks[level + 1 :]]))
        for level, extent in enumerate(nest.extents)
        if nest.can_stream(level) and extent // ranks[level] > 1
    ]
    loops.sort(key=lambda loop: -loop.length)
    reducing = [loop for loop in loops if nest.roles[loop.level] == REDUCTION_LOOP]
    spatial = [loop for loop in loops if nest.roles[loop.level] == SPATIAL_LOOP]
    return reducing[:1] + spatial[:_SPATIAL_CHOICES] if REDUCTION_LOOP in nest.roles else []


def choices_of_streams(
    nests: Sequence[Footprint], mappings: tuple[NestMapping, ...], grid: RankGrid
) -> Iterator[Streams]:
    """Yields choices of a loop in each heavy reduction. The first has the reduction loops."""
    heaviest = max(nest.operations for nest in nests)
    options = {
        n: loops
        for n, (nest, mapping) in enumerate(zip(nests, mappings, strict=True))
        if nest.operations > heaviest / 4 and (loops := _loops_to_stream(nest, mapping, grid))
    }
    for choice in range(max(map(len, options.values()), default=0)):
        yield Streams(mappings, {n: loops[choice % len(loops)] for n, loops in options.items()})
