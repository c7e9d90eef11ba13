"""Compiling a random program by one route, and comparing what its kernel computes with NumPy."""

import random
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import ml_dtypes
import numpy as np

import tilewright as tw
from tilewright.scheduler.spaces.target_rules import space_for

from ..schedule_fuzzing.sequences import attempt_steps
from .data import FLOATS, KINDS, random_array, register_type, storage_type
from .expressions import Tensor
from .programs import SIZE, Nest, RandomProgram, random_program
from .terms import EITHER_ZERO, UNSPECIFIED, Scope, Values

TARGETS = ("cpu", "vulkan")
SCHEDULES = ("unscheduled", "predicted", "sampled", "random steps")
_SIZES = (7, 1, 33, 0, 16)
_GUARD_BYTES, _GUARD_BYTE = 256, 0xA5
_SCHEDULE_WEIGHTS, _CHECKED_SHARE = (40, 15, 20, 25), 0.05
"""The slower routes are taken less often."""
_VULKAN_REFUSAL = "workgroups cannot wait"
"""Random steps may bind loops in ways that no GPU can run, and that is refused by design."""


@dataclass(frozen=True)
class Route:
    target: str
    schedule: str
    checks: bool
    """Whether the product's own check runs too, which must then raise no false alarm."""


def route_for(seed: int) -> Route:
    rng = random.Random(f"route {seed}")
    (schedule,) = rng.choices(SCHEDULES, _SCHEDULE_WEIGHTS)
    return Route(rng.choice(TARGETS), schedule, rng.random() < _CHECKED_SHARE)


def schedule_by_route(program: tw.Program, route: Route, seed: int) -> tw.Schedule:
    sch = tw.Schedule(program)
    if route.schedule == "sampled":
        focus = dict.fromkeys(program.open_sizes, (1, 5, 50)[seed % 3])
        space = space_for(program.at(focus), tw.target(route.target))
        for vector in space.sample(np.random.default_rng(seed), 8):
            try:
                return space.build(vector)
            except tw.ScheduleError:
                continue  # A space may hold vectors that stand for no schedule.
    elif route.schedule != "unscheduled":
        for _ in attempt_steps(sch, seed):
            pass
    return sch


def _extents(shape, size: int) -> tuple[int, ...]:
    return tuple(size if extent == SIZE else extent for extent in shape or ())


def _draw(tensor: Tensor, rng: np.random.Generator, size: int, kind: str) -> np.ndarray:
    shape = _extents(tensor.shape, size)
    if tensor.index_into is not None and kind != "special":
        return np.asarray(rng.integers(0, tensor.index_into.shape[0], shape), tensor.dtype)
    return random_array(rng, shape, tensor.dtype, kind)


def _overrun_tables(program: RandomProgram, inputs: dict[str, np.ndarray]) -> list[str]:
    return [
        table.name
        for tensor in program.tensors
        if (table := tensor.index_into) is not None
        and ((inputs[tensor.name] < 0) | (inputs[tensor.name] >= table.shape[0])).any()
    ]


def _between_guards(array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A copy of an array, and the bytes around it."""
    memory = np.full(array.nbytes + 2 * _GUARD_BYTES, _GUARD_BYTE, "uint8")
    copy = memory[_GUARD_BYTES:-_GUARD_BYTES].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy, memory


def _wrong_elements(nest: Nest, scope: Scope, expected: Values, got: np.ndarray) -> np.ndarray:
    dtype, want = nest.target.dtype, expected.array
    is_right = (got == want) | (expected.flags & UNSPECIFIED > 0)
    if dtype not in FLOATS:
        return ~is_right
    is_right |= np.isnan(got) & np.isnan(want)
    if nest.tolerance is None:
        has_other_sign = (want == 0) & (np.signbit(got) != np.signbit(want))
        return ~is_right | has_other_sign & (expected.flags & (EITHER_ZERO | UNSPECIFIED) == 0)
    tolerance, largest = nest.tolerance(scope, expected), ml_dtypes.finfo(storage_type(dtype)).max
    gap = np.abs(np.clip(got, -float(largest), float(largest)) - want.astype("float64"))
    is_unbounded = np.isposinf(tolerance) & nest.target.is_float_sum
    return ~(is_right | is_unbounded | np.isfinite(want) & (gap <= tolerance))


def _mismatches(program: RandomProgram, inputs, results, size: int, target: str) -> Iterator[str]:
    scope = Scope({SIZE: Values(np.array(size, "int32"))}, flushes_subnormals=target == "vulkan")
    for tensor in program.arguments:
        array = inputs[tensor.name].astype(register_type(tensor.dtype))
        scope.values[tensor.name] = scope.result(array, np.uint8(0))
    for nest in program.nests:
        grids = np.indices(_extents(nest.axes.values(), size), "int32", sparse=True)
        scope.values |= {name: Values(grid) for name, grid in zip(nest.axes, grids, strict=True)}
        name, expected = nest.target.name, nest.compute(scope)
        if name in results:
            got = results[name].astype(register_type(nest.target.dtype))
            for at in map(tuple, np.argwhere(_wrong_elements(nest, scope, expected, got))[:1]):
                yield f"{name}{list(map(int, at))} is {got[at]!r}, not {expected.array[at]!r}"
            if nest.tolerance is not None:
                expected = scope.result(got, np.uint8(0))
        scope.values[name] = expected


def _fault_on(program: RandomProgram, kernel, inputs, size: int, target: str) -> str | None:
    guarded = {name: _between_guards(array) for name, array in inputs.items()}
    arrays = {name: array for name, (array, _) in guarded.items()}
    values = [
        arrays[t.name].item() if t.shape is None else arrays[t.name] for t in program.arguments
    ]
    overrun = _overrun_tables(program, inputs)
    try:
        kernel(*values)
    except tw.Error as error:
        if not any(name in str(error) for name in overrun):
            return f"the call raised: {error}"
    else:
        if overrun:
            return f"no error for an index outside {overrun[0]}"
    for name, (_, memory) in guarded.items():
        if (np.r_[memory[:_GUARD_BYTES], memory[-_GUARD_BYTES:]] != _GUARD_BYTE).any():
            return f"the kernel wrote outside {name}"
    return None if overrun else next(_mismatches(program, inputs, arrays, size, target), None)


def fault_in_kernel(program: RandomProgram, kernel, seed: int, target: str) -> str | None:
    rng = np.random.default_rng(seed)
    for kind, size in zip(KINDS, _SIZES, strict=True):
        with np.errstate(all="ignore"):
            inputs = {t.name: _draw(t, rng, size, kind) for t in program.arguments}
            if fault := _fault_on(program, kernel, inputs, size, target):
                return f"on {kind} data: {fault}"
    return None


def failure_of(seed: int, route: Route | None = None) -> str | None:
    """What went wrong with one program, with the text and the steps that show it."""
    drawn, route, steps = random_program(seed), route or route_for(seed), ""
    try:
        source = tw.parse(drawn.text)
        if route.schedule != "predicted":
            source = schedule_by_route(source, route, seed)
            steps = str(source.trace)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            kernel = tw.compile(source, route.target, check=route.checks)
        dropped = [str(w.message) for w in caught if "wrong result" in str(w.message)]
        fault = next(iter(dropped), None) or fault_in_kernel(drawn, kernel, seed, route.target)
    except tw.Error as error:
        is_expected = route.schedule == "random steps" and _VULKAN_REFUSAL in str(error)
        fault = None if is_expected else f"{type(error).__name__}: {error}"
    return fault and f"program {seed} ({route}): {fault}\n{drawn.text}\n{steps}"
