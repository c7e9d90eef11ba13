"""Primitives that draw a decision. A function that uses them is a space for ``tune(space=)``."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from numbers import Real

from tilewright.programs import ir
from tilewright.programs.errors import ScheduleError

from .core.arguments import BlockLike, checked_int, checked_list, constant_extent
from .core.base import ScheduleBase
from .core.handles import Loop, Sample
from .core.recording import primitive
from .placement import INLINE, KEEP_IN_PLACE, readers_in

_MAX_TILE_LEVELS = 8

_Options = Sequence[int | tuple[int, ...]]
Chooser = Callable[[_Options, Sequence[float] | None], int]
"""Picks the index of one option, given the options and their weights, if any."""


@lru_cache(maxsize=256)
def _tilings(extent: int, parts: int) -> tuple[tuple[int, ...], ...]:
    """Returns every way to write an extent as a product of ``parts`` factors, in order."""
    if parts == 1:
        return ((extent,),)
    small = [d for d in range(1, math.isqrt(extent) + 1) if extent % d == 0]
    divisors = sorted({*small, *(extent // d for d in small)})
    return tuple((*rest, last) for last in divisors for rest in _tilings(extent // last, parts - 1))


class Sampling(ScheduleBase):
    """The ``sample_*`` methods of ``Schedule``. The trace records each decision."""

    _chooser: Chooser | None = None
    """Set by the search, which then makes the decisions in the place of random draws."""

    def seed(self, seed: int) -> None:
        """Restart the random numbers from which decisions are drawn."""
        self._random.seed(seed)

    def fork_seed(self) -> int:
        """Returns a seed for another schedule, drawn from this one's random numbers."""
        return self._random.randrange(1, 2**31)

    def _choose(self, options: _Options, weights: Sequence[float] | None = None) -> int:
        if self._chooser is not None:
            return self._chooser(options, weights)
        return self._random.choices(range(len(options)), weights)[0]

    def _sample_tile(
        self,
        loop: Loop,
        n: int,
        allows: Callable[[tuple[int, ...]], bool],
        decision: list[int] | None,
    ) -> list[Sample]:
        """Returns ``n`` factors of a loop: the decision, or else a random allowed tiling."""
        cursor = self._loop(loop)
        extent = constant_extent(cursor)
        if (n := checked_int(n, "n")) > _MAX_TILE_LEVELS:
            raise ScheduleError(f"asks for {n} levels; the limit is {_MAX_TILE_LEVELS}.")
        if decision is None:
            options = [tiling for tiling in _tilings(extent, n) if allows(tiling)]
            if not options:
                raise ScheduleError(
                    f"finds no such tiling of the {extent} iterations of {cursor.name}."
                )
            factors = list(options[self._choose(options)])
        else:
            if not isinstance(decision, list | tuple) or len(decision) != n:
                raise ScheduleError(f"needs a decision of {n} factors, not {decision!r}.")
            # A trace may be replayed on another shape. The inner factors are kept, and the
            # outermost is recomputed so that they cover the extent.
            factors = [checked_int(factor, "a factor") for factor in decision]
            factors[0] = -(-extent // math.prod(factors[1:]))
        self._trace_as("decision", factors)
        return [Sample(factor) for factor in factors]

    @primitive
    def sample_categorical(
        self, candidates: Sequence[int], probs: Sequence[float], decision: int | None = None
    ) -> Sample:
        """Returns one of some integers, drawn with the given weights.

        Before::

            for i in range(64): Y[i] = X[i]

        After ``split(i, [None, sample_categorical([4, 8], [0.5, 0.5])])``, perhaps::

            for i_0, i_1 in grid(8, 8): Y[i_0 * 8 + i_1] = X[i_0 * 8 + i_1]

        ``decision`` is the index of the candidate to return instead of drawing one.
        """
        candidates, probs = checked_list(candidates, "candidates"), checked_list(probs, "weights")
        values = [checked_int(value, "a candidate", -(2**31)) for value in candidates]
        is_weight = all(isinstance(p, Real) and 0 <= float(p) < math.inf for p in probs)
        if len(probs) != len(values) or not is_weight or not sum(probs):
            raise ScheduleError(
                "needs one weight for each candidate: none negative, and not all zero."
            )
        if decision is None:
            possible = [n for n, weight in enumerate(probs) if weight]
            chosen = self._choose([values[n] for n in possible], [probs[n] for n in possible])
            decision = possible[chosen]
        if (decision := checked_int(decision, "the decision", 0)) >= len(values):
            raise ScheduleError(f"got the decision {decision}, and has {len(values)} candidates.")
        self._trace_as("decision", decision)
        return Sample(values[decision])

    @primitive
    def sample_perfect_tile(
        self, loop: Loop, n: int, max_innermost_factor: int = 16, decision: list[int] | None = None
    ) -> list[Sample]:
        """Returns ``n`` factors whose product is a loop's extent.

        Before::

            for i in range(64): Y[i] = X[i]

        After ``split(i, sample_perfect_tile(i, 2))``, perhaps::

            for i_0, i_1 in grid(16, 4): Y[i_0 * 4 + i_1] = X[i_0 * 4 + i_1]

        The last is at most ``max_innermost_factor``, unless that is -1 or ``n`` is 1. ``decision``
        is the factors to return instead of drawing them.
        """
        is_unlimited = max_innermost_factor == -1
        limit = math.inf if is_unlimited else checked_int(max_innermost_factor, "the limit")
        return self._sample_tile(loop, n, lambda tiling: n == 1 or tiling[-1] <= limit, decision)

    @primitive
    def sample_partitioned_tile(
        self,
        loop: Loop,
        n: int,
        partition_pos: int = 0,
        innerpart_factor: int = 1,
        decision: list[int] | None = None,
    ) -> list[Sample]:
        """Returns ``n`` factors whose product is a loop's extent, with a divisible inner part.

        Before::

            for i in range(64): Y[i] = X[i]

        After ``split(i, sample_partitioned_tile(i, 2, 1, 8))``, perhaps::

            for i_0, i_1 in grid(4, 16): Y[i_0 * 16 + i_1] = X[i_0 * 16 + i_1]

        The product of the factors from ``partition_pos`` on is a multiple of ``innerpart_factor``.
        """
        start = checked_int(partition_pos, "the position", 0)
        factor = checked_int(innerpart_factor, "the factor")
        return self._sample_tile(
            loop, n, lambda tiling: math.prod(tiling[start:]) % factor == 0, decision
        )

    @primitive
    def sample_compute_location(self, block: BlockLike, decision: int | None = None) -> Loop:
        """Returns a place for :meth:`compute_at` to put a block.

        Before::

            for i in range(8): P[i] = X[i] * 2
            for i in range(8): Y[i] = P[i] + 1

        After ``compute_at("P", sample_compute_location("P"))``, perhaps::

            for i in range(8):
                P[i] = X[i] * 2
                Y[i] = P[i] + 1

        As in TVM, the decision -2 inlines the block and -1 leaves it where it is. From 0 up, it
        counts the loops around all of the block's consumers, outermost first.
        """
        cursor = self._inner_block(block)
        readers = readers_in(cursor.scope, cursor)
        loops = map(readers[0].at, readers[0].loops) if readers else ()
        shared = [loop.node for loop in loops if all(reader.is_within(loop) for reader in readers)]
        places: dict[int, str | ir.Var] = {-1: KEEP_IN_PLACE}
        if set(self._func.params).isdisjoint(cursor.written):
            places = {**({} if cursor.axes(ir.REDUCE) else {-2: INLINE}), **places}
            places.update(enumerate(loop.loop_var for loop in shared))
        if decision is None:
            decision = list(places)[self._choose(list(places))]
        if not isinstance(decision, Real) or decision not in places:
            raise ScheduleError(
                f"got the decision {decision!r}. Known: {', '.join(map(str, places))}."
            )
        self._trace_as("decision", decision)
        place = places[decision]
        return self._register(Loop(place), place) if decision < 0 else self._loop_handle(place)
