"""Primitives that draw a decision. A function that uses them is a space for ``tune(space=)``."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from numbers import Real
from typing import Any

from tilewright.programs import ir
from tilewright.programs.errors import ScheduleError

from .core.handles import Block, Loop, Sample
from .core.state import Core, primitive, whole_number
from .placement import AS_IT_IS, INLINE, readers_in

_MOST_TILE_LEVELS = 8

Chooser = Callable[[Sequence[Any], Sequence[float] | None], int]
"""Picks the index of one option, given the options and their weights, if any."""


@lru_cache(maxsize=256)
def _tilings(extent: int, parts: int) -> tuple[tuple[int, ...], ...]:
    if parts == 1:
        return ((extent,),)
    small = [d for d in range(1, math.isqrt(extent) + 1) if extent % d == 0]
    divisors = sorted({*small, *(extent // d for d in small)})
    return tuple((*rest, last) for last in divisors for rest in _tilings(extent // last, parts - 1))


class Sampling(Core):
    _chooser: Chooser | None = None

    def seed(self, seed: int) -> None:
        """Restart the random numbers from which decisions are drawn."""
        self._random.seed(seed)

    def fork_seed(self) -> int:
        """A seed for another schedule, drawn from this one's random numbers."""
        return self._random.randrange(1, 2**31)

    def _choose(self, options: Sequence[Any], weights: Sequence[float] | None = None) -> int:
        if self._chooser is not None:
            return self._chooser(options, weights)
        return self._random.choices(range(len(options)), weights)[0]

    def _tile(
        self, loop: Loop, n: int, allows: Callable[[tuple[int, ...]], bool], decision: Any
    ) -> list[Sample]:
        site = self._loop(loop)
        extent = ir.constant_int(site.node.extent)
        if extent is None:
            raise ScheduleError(
                f"needs a loop of constant extent, and {site.name} has {site.node.extent}."
            )
        if whole_number(n, "n") > _MOST_TILE_LEVELS:
            raise ScheduleError(f"asks for {n} levels; the limit is {_MOST_TILE_LEVELS}.")
        if decision is None:
            options = [tiling for tiling in _tilings(extent, n) if allows(tiling)]
            if not options:
                raise ScheduleError(
                    f"finds no such tiling of the {extent} iterations of {site.name}."
                )
            factors = list(options[self._choose(options)])
        else:
            if not isinstance(decision, list | tuple) or len(decision) != n:
                raise ScheduleError(f"needs a decision of {n} factors, not {decision!r}.")
            # On another shape the inner factors stay, and the outermost covers what is left.
            factors = [whole_number(factor, "a factor") for factor in decision]
            factors[0] = -(-extent // math.prod(factors[1:]))
        self._trace_as("decision", factors)
        return [Sample(factor) for factor in factors]

    @primitive
    def sample_categorical(
        self, candidates: Sequence[int], probs: Sequence[float], decision: int | None = None
    ) -> Sample:
        """One of some integers, drawn with the given weights. ``decision`` fixes its index.

        Before::

            for i in range(64): Y[i] = X[i]

        After ``split(i, [None, sample_categorical([4, 8], [0.5, 0.5])])``, perhaps::

            for i_0, i_1 in grid(8, 8): Y[i_0 * 8 + i_1] = X[i_0 * 8 + i_1]
        """
        values = [whole_number(value, "a candidate", -(2**31)) for value in candidates]
        is_weight = all(isinstance(p, Real) and 0 <= float(p) < math.inf for p in probs)
        if len(probs) != len(values) or not is_weight or not sum(probs):
            raise ScheduleError(
                "needs one weight for each candidate: none negative, and not all zero."
            )
        if decision is None:
            possible = [n for n, weight in enumerate(probs) if weight]
            decision = possible[
                self._choose([values[n] for n in possible], [probs[n] for n in possible])
            ]
        if whole_number(decision, "the decision", 0) >= len(values):
            raise ScheduleError(f"got the decision {decision}, and has {len(values)} candidates.")
        self._trace_as("decision", decision)
        return Sample(values[decision])

    @primitive
    def sample_perfect_tile(
        self, loop: Loop, n: int, max_innermost_factor: int = 16, decision: list[int] | None = None
    ) -> list[Sample]:
        """``n`` factors whose product is a loop's extent.

        Before::

            for i in range(64): Y[i] = X[i]

        After ``split(i, sample_perfect_tile(i, 2))``, perhaps::

            for i_0, i_1 in grid(16, 4): Y[i_0 * 4 + i_1] = X[i_0 * 4 + i_1]
        """
        limit = (
            math.inf
            if max_innermost_factor == -1
            else whole_number(max_innermost_factor, "the limit")
        )
        return self._tile(loop, n, lambda tiling: n == 1 or tiling[-1] <= limit, decision)

    @primitive
    def sample_partitioned_tile(
        self,
        loop: Loop,
        n: int,
        partition_pos: int = 0,
        innerpart_factor: int = 1,
        decision: list[int] | None = None,
    ) -> list[Sample]:
        """Like :meth:`sample_perfect_tile`; ``innerpart_factor`` divides the product of the
        factors from ``partition_pos`` on.

        Before::

            for i in range(64): Y[i] = X[i]

        After ``split(i, sample_partitioned_tile(i, 2, 1, 8))``, perhaps::

            for i_0, i_1 in grid(4, 16): Y[i_0 * 16 + i_1] = X[i_0 * 16 + i_1]
        """
        start, factor = (
            whole_number(partition_pos, "the position", 0),
            whole_number(innerpart_factor, "the factor"),
        )
        return self._tile(loop, n, lambda tiling: math.prod(tiling[start:]) % factor == 0, decision)

    @primitive
    def sample_compute_location(self, block: Block | str, decision: int | None = None) -> Loop:
        """A place for ``compute_at``: -2 to inline, -1 to stay, or a loop around all consumers.

        Before::

            for i in range(8): P[i] = X[i] * 2
            for i in range(8): Y[i] = P[i] + 1

        After ``compute_at("P", sample_compute_location("P"))``, perhaps::

            for i in range(8):
                P[i] = X[i] * 2
                Y[i] = P[i] + 1
        """
        site = self._inner_block(block)
        readers = readers_in(site.scope, site)
        shared = [
            o for r in readers[:1] for o in r.loops if all(x.is_within(r.at(o)) for x in readers)
        ]
        places: dict[int, Any] = {-1: AS_IT_IS}
        if set(self._func.params).isdisjoint(site.written):
            places = {**({} if site.axes(ir.REDUCE) else {-2: INLINE}), **places}
            places.update(enumerate(loop.loop_var for loop in shared))
        if decision is None:
            decision = list(places)[self._choose(list(places))]
        if decision not in places:
            raise ScheduleError(
                f"got the decision {decision!r}. Known: {', '.join(map(str, places))}."
            )
        self._trace_as("decision", decision)
        place = places[decision]
        return self._hand_out(Loop(place), place) if decision < 0 else self._loop_handle(place)
