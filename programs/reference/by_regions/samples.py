"""Samples: small regions of a result, each of which is evaluated on its own."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

import numpy as np

from ...analysis.footprints import footprints_of
from ...dtypes import Array
from ...ir import Func
from ...regions import Region, slices_within, volume_of
from ...signature import Argument
from ..checking import check_memory
from ..evaluation import Effort, Evaluation, Evaluator, ReferenceRun
from ..expectations import Expected
from ..margins import calibrate, expected_from, is_loose
from ..nests import Nests
from .cones import Cone
from .contents import Contents

_MAX_WINDOW = 1 << 19
_MAX_SAMPLE = 1 << 16
"""Both are numbers of elements. They keep a check within some tens of megabytes."""
_BYTES_PER_ELEMENT = 20
_MAX_SAMPLES = 64
_COST_OF_A_SAMPLE = 1 << 21
_GROWTH = 3
"""A sample may cost this many times as much as one element of it, however much that is."""
_PREFERENCE_FOR_ROWS = 4
"""A sample is this much longer in the last dimension, so that it spans a tile of vectors."""


def _box(shape: Sequence[int], volume: int) -> list[int]:
    """Returns the sides of a box within a shape, as near to a cube of this volume as fits."""
    sides, weights = [1] * len(shape), [*[1] * (len(shape) - 1), _PREFERENCE_FOR_ROWS]
    while growing := [dim for dim, size in enumerate(shape) if sides[dim] < size]:
        if 2 * math.prod(sides) > volume:
            break
        dim = min(growing, key=lambda dim: sides[dim] / weights[dim])
        sides[dim] = min(2 * sides[dim], shape[dim])
    return sides


def _around(point: Sequence[int], sides: Sequence[int], shape: Sequence[int]) -> Region:
    starts = (
        min(max(p - n // 2, 0), end - n) for p, n, end in zip(point, sides, shape, strict=True)
    )
    return tuple((start, start + n) for start, n in zip(starts, sides, strict=True))


def _points(shape: Sequence[int], shards: Sequence[Region]) -> Iterator[Sequence[int]]:
    """Yields the places to sample, the most telling first.

    The end of a shard has its ragged tiles and its halo, and the next shard starts there.
    """
    yield from ([0] * len(shape), shape)
    rng, held = np.random.default_rng(0), sorted({own for own in shards if volume_of(own)})
    held = [held[n] for n in rng.permutation(len(held))[:_MAX_SAMPLES]]
    yield from ([end for _, end in own] for own in held)
    for n in range(_MAX_SAMPLES):
        yield [int(rng.integers(*span)) for span in held[n % len(held)]]


class Sampler:
    """Chooses and evaluates the samples of one function's results."""

    def __init__(self, func: Func, name: str, tolerance: float | None) -> None:
        self._func, self._name, self.tolerance = func, name, tolerance
        self._nests = footprints_of(func, unroll_time_loops=True)
        self._sides_and_cost = cache(self._best_box)

    def _cone(self, argument: Argument, region: Region) -> Cone:
        return Cone(self._func, self._nests, argument.name, region or ((0, 1),), _MAX_WINDOW)

    def _best_box(self, argument: Argument) -> tuple[list[int], float]:
        shape, best = argument.shape_given({}), None
        for power in range(0, _MAX_SAMPLE.bit_length(), 2):
            sides = _box(shape, 1 << power)  # type: ignore[arg-type]
            cone = self._cone(argument, _around([n // 2 for n in shape], sides, shape))  # type: ignore[arg-type, operator]
            if best is None:
                limit = max(_GROWTH * cone.cost, _COST_OF_A_SAMPLE)
            elif cone.cost > limit or sides == best[0]:
                break
            best = sides, cone.cost
        assert best is not None
        return best

    def choose(self, argument: Argument, budget: float, shards: Sequence[Region]) -> list[Region]:
        """Returns regions of a result that cost about ``budget`` operations, and at least one."""
        shape = [int(size) for size in argument.shape]  # type: ignore[arg-type]
        if 0 in shape:
            return []
        sides, cost = self._sides_and_cost(argument)
        regions = dict.fromkeys(_around(point, sides, shape) for point in _points(shape, shards))
        return list(regions)[: int(np.clip(budget / cost, 1, _MAX_SAMPLES))]

    def evaluate(
        self,
        argument: Argument,
        region: Region,
        inputs: Mapping[str, Contents],
        effort: Effort,
        perturbs: bool = False,
    ) -> Evaluation:
        """Returns the values and the error bounds of one region of a result."""
        cone = self._cone(argument, region)
        check_memory(self._name, _BYTES_PER_ELEMENT * cone.most_live)
        nests = Nests(cone.func())
        scalars = {name: x.read(()) for name, x in inputs.items() if x.argument.role == "scalar"}
        run = ReferenceRun(Evaluator(nests, (), perturbs), scalars, {}, effort)
        windows = {
            n: cone.windows[int(v.name)]
            for n, v in enumerate(nests.variables)
            if v.kind != "scalar"
        }
        unfilled = {n for n, window in windows.items() if window.name in inputs}

        def fill(variables: Sequence[int]) -> None:
            for n in unfilled.intersection(variables):
                unfilled.remove(n)
                contents = inputs[windows[n].name]
                if contents.argument.size:
                    values = contents.read(windows[n].region[: len(contents.argument.shape)])
                    run.overwrite(n, values)

        fill([0])
        for number, nest in enumerate(nests.nests):
            fill(nest.operands)
            run.execute(number, effort.max_terms)
            run.release(n for n in nest.operands if n and run.is_dead(n, number))
        index = slices_within(region, cone.result.region[: len(region)])
        values, errors = (
            {argument.name: np.array(x[index])} for x in (run.values_of(0), run.errors_of(0))
        )
        return Evaluation(values, errors, False, run.is_in_doubt, [])


class RegionSample:
    """What a kernel must compute in one region of a result, on one set of inputs."""

    def __init__(
        self,
        sampler: Sampler,
        argument: Argument,
        region: Region,
        inputs: Mapping[str, Contents],
        effort: Effort,
    ) -> None:
        self._name, self._region, self._sampler = argument.name, region, sampler
        self._request, is_hard = (argument, region, inputs, effort), effort.is_worst_case
        result = sampler.evaluate(*self._request)
        self.is_in_doubt = result.is_in_doubt
        self.expected = expected_from([argument], result, sampler.tolerance, is_hard)[self._name]
        self._is_calibrated = is_hard or sampler.tolerance is not None
        if not self._is_calibrated and is_loose(self._name, self.expected, result):
            self._calibrate()

    def _calibrate(self) -> None:
        self._is_calibrated = True
        calibrate({self._name: self.expected}, self._sampler.evaluate(*self._request, True))

    def compare(self, part: Region, got: Array) -> str | None:
        """Describes the first wrong element in a part of the region, or returns None."""
        index, whole = slices_within(part, self._region), self.expected
        expected = Expected(whole.dtype, whole.values[index], whole.margin[index])
        mismatch = expected.describe_wrong(self._name, got, [start for start, _ in part])
        if mismatch is None or self._is_calibrated:
            return mismatch
        self._calibrate()
        return self.compare(part, got)
