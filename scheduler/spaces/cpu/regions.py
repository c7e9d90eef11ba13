"""Which stages can run inside the cache blocks of a later one, and what they must compute there.

It predicts what ``compute_nest_at`` will find, for many block sizes at once.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.cost_model.loop_nest import Operand
from tilewright.programs.dtypes import Array

from ..stages import Stage


@dataclass(frozen=True)
class Region:
    """The range of each of some axes or dimensions that one block of the host needs.

    For a block that starts at ``origin``, that is from ``steps @ origin + low`` to
    ``steps @ (origin + block - 1) + high``.
    """

    steps: Array
    """``[axis, host axis]``. Where a row is zero, the range does not move."""
    low: Array
    high: Array

    def extents(self, block: Array, limits: Sequence[int]) -> Array:
        """Returns ``[candidate, axis]`` for the host's blocks ``[candidate, host axis]``."""
        return np.minimum((block - 1) @ self.steps.T + self.high - self.low + 1, limits)

    def whole_where(self, is_whole: Array, sizes: Sequence[int]) -> "Region":
        steps, high = self.steps * ~is_whole[:, None], np.array(sizes, np.int64) - 1
        return Region(steps, self.low * ~is_whole, np.where(is_whole, high, self.high))


def _accessed(region: Region, operand: Operand) -> Region:
    """Returns the elements of an operand that a region of its stage accesses."""
    forward, backward = np.maximum(operand.coefficients, 0), np.minimum(operand.coefficients, 0)
    low = operand.lowest + forward @ region.low + backward @ region.high
    high = operand.highest + forward @ region.high + backward @ region.low
    is_whole = operand.is_irregular.any(axis=1) | (backward @ region.steps).any(axis=1)
    return Region(forward @ region.steps, low, high).whole_where(
        np.asarray(is_whole), operand.shape
    )


def _needed(reads: Sequence[tuple[Region, Operand]], store: Operand, stage: Stage) -> Region:
    """Returns the instances of a stage that write the elements which some regions read."""
    count, hosts = len(stage.extents), reads[0][0].steps.shape[1]
    zeros = np.zeros(count, np.int64)
    needed = Region(np.zeros((count, hosts)), zeros, np.array(stage.extents, np.int64) - 1)
    accessed = [_accessed(*read) for read in reads]
    for dim, row in enumerate(store.coefficients):
        # From where a reader sees joined dimensions, the two cannot be compared.
        if any(read.shape[: dim + 1] != store.shape[: dim + 1] for _, read in reads):
            break
        steps = accessed[0].steps[dim]
        is_common = all((region.steps[dim] == steps).all() for region in accessed)
        if is_common and row.max(initial=0) > 0 <= row.min() and not store.is_irregular[dim].any():
            axis, stride, offset = row.argmax(), row.max(), store.lowest[dim]
            needed.steps[axis] = steps / stride
            needed.low[axis] = (min(region.low[dim] for region in accessed) - offset) // stride
            needed.high[axis] = (max(region.high[dim] for region in accessed) - offset) // stride
    return needed


def _operands(stage: Stage, is_written: bool) -> Iterator[Operand]:
    return (o for o in (*stage.operands, *stage.epilogue_operands) if o.is_written == is_written)


class GuestRegions:
    """For the stages of one structure, by their numbers."""

    def __init__(self, stages: Sequence[Stage], arguments: set[str], opaque: set[str]) -> None:
        """``opaque`` names the buffers that nests use which are not stages as a whole."""
        self._stages, self._arguments = stages, arguments
        reads = [{o.buffer for o in _operands(stage, False)} for stage in stages]
        self.writes = [{o.buffer for o in _operands(stage, True)} for stage in stages]
        numbers = range(len(stages))
        self.readers = [
            [r for r in numbers if r != n and self.writes[n] & reads[r]] for n in numbers
        ]
        self.hosts: list[dict[int, Region]] = [{} for _ in stages]
        """For each stage, its region in each stage that could be its host."""
        for n in reversed(numbers):
            used = reads[n] | self.writes[n]
            is_only_writer = not any(self.writes[n] & self.writes[k] for k in numbers if k != n)
            keeps_inputs = not any(reads[n] & later for later in self.writes[n + 1 :])
            is_movable = (
                stages[n].is_recomputable and not stages[n].outer_loops and not used & opaque
            )
            if (
                is_movable
                and is_only_writer
                and keeps_inputs
                and min(self.readers[n], default=0) > n
            ):
                found = {host: self._region(n, host) for host in numbers[n + 1 :]}
                self.hosts[n] = {host: region for host, region in found.items() if region}

    def _own_region(self, host: int) -> Region:
        stage = self._stages[host]
        zeros = np.zeros(len(stage.extents), np.int64)
        block = Region(np.eye(len(zeros)), zeros, zeros)
        return block.whole_where(~stage.is_spatial, stage.extents)

    def _region(self, number: int, host: int) -> Region | None:
        stage, readers = self._stages[number], self.readers[number]
        if not self._stages[host].spatial_axes or self._stages[host].outer_loops:
            return None
        if not all(reader == host or host in self.hosts[reader] for reader in readers):
            return None
        found = []
        for store in _operands(stage, True):
            reads = [
                (self._own_region(host) if reader == host else self.hosts[reader][host], operand)
                for reader in readers
                for operand in _operands(self._stages[reader], False)
                if operand.buffer == store.buffer
            ]
            found += [_needed(reads, store, stage)] if reads else []
        differs = np.any([(region.steps != found[0].steps).any(axis=1) for region in found], axis=0)
        low, high = np.min([r.low for r in found], axis=0), np.max([r.high for r in found], axis=0)
        region = Region(found[0].steps, low, high).whole_where(differs, stage.extents)
        is_partition = self.partitions(region, number, host)
        return region if is_partition or not self.writes_argument(number) else None

    def writes_argument(self, number: int) -> bool:
        return bool(self.writes[number] & self._arguments)

    def partitions(self, region: Region, number: int, host: int) -> bool:
        """Whether blocks along the axes that move a region compute each instance exactly once."""
        moves, extents = region.steps.any(axis=1), np.array(self._stages[number].extents)
        is_copied = (
            np.isin(region.steps, (0, 1)).all() and region.steps.sum(axis=1).max(initial=0) <= 1
        )
        covered = region.steps @ np.array(self._stages[host].extents) + region.high + ~moves
        is_exact = (region.low == 0) & ((region.high == 0) | ~moves) & (covered == extents)
        return bool(is_copied and region.steps.sum(axis=0).max(initial=0) <= 1 and is_exact.all())
