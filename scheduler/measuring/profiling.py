"""Timing each group of a program in its place, with the caches as the groups before leave them."""

import math
import time
from collections.abc import Mapping, Sequence
from itertools import starmap

import numpy as np

from tilewright.programs.dtypes import numpy_type
from tilewright.programs.program import Program
from tilewright.programs.reference.checking import Reference
from tilewright.programs.signature import ArgumentValue
from tilewright.programs.size_ranges.extents import shape_at
from tilewright.targets.base import Target
from tilewright.targets.group_calls import GroupCall
from tilewright.targets.runtime.kernel import aligned_empty
from tilewright.targets.staging import StagedCalls, run_setups
from tilewright.targets.workspace import plan_slots

_MAX_ROUNDS = 30


def _workspace(staged: StagedCalls, sizes: Mapping[str, int]) -> dict[str, ArgumentValue]:
    """Returns the temporaries between groups by name. They share memory as in the kernel."""
    arrays = {}
    for tenants in plan_slots(staged.main.func, [call.arguments for call in staged.calls]):
        forms = [(shape_at(buffer, sizes), numpy_type(str(buffer.dtype))) for buffer in tenants]
        length = max(math.prod(shape) * dtype.itemsize for shape, dtype in forms)
        slot = aligned_empty((length,), np.dtype(np.uint8))
        slot.fill(0)
        for buffer, (shape, dtype) in zip(tenants, forms, strict=True):
            arrays[str(buffer.name)] = np.ndarray(shape, dtype, slot)
    return arrays


def profile(
    program: Program,
    target: Target,
    reference: Reference,
    variants: Sequence[Sequence[GroupCall]],
    seconds: float,
) -> list[list[float]]:
    """Runs some variants of a program in turns, and returns the seconds of each call of each.

    The variants differ only in their groups' kernels. Each runs at least once. A folded group
    takes no time.
    """
    guarded, stages = reference.guarded_arguments(), [StagedCalls(program, v) for v in variants]
    shared = _workspace(stages[0], reference.sizes) | reference.sizes
    shared |= zip((a.name for a in program.arguments), guarded.values, strict=True)
    constants = {name: shared[name] for name in program.constant_names}
    runs = []
    for staged in stages:
        used = {argument.name for argument in staged.main.arguments}
        values = shared | run_setups(staged.setups, constants, used)
        runs.append([(call.kernel, [values[n] for n in call.arguments]) for call in staged.calls])
    for kernel in {id(kernel): kernel for run in runs for kernel, _ in run}.values():
        kernel._prepare_first_call()
    rounds: list[list[list[float]]] = []
    deadline = time.monotonic() + seconds
    while not rounds or (time.monotonic() < deadline and len(rounds) < _MAX_ROUNDS):
        rounds.append([])
        for run in runs:
            guarded.reset()
            rounds[-1].append(list(starmap(target.run_once, run)))
    fastest = map(iter, np.min(rounds, axis=0).tolist())
    return [[0.0 if c.is_folded else next(times) for c in variants[0]] for times in fastest]
