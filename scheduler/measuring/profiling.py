"""Timing each group of a program in its place, with the caches as the groups before leave them."""

import time
from collections.abc import Sequence

import numpy as np

from tilewright.programs.dtypes import numpy_type
from tilewright.programs.program import Program
from tilewright.programs.reference.checking import Reference
from tilewright.programs.signature import ArgumentValue
from tilewright.targets.base import Target
from tilewright.targets.group_calls import GroupCall
from tilewright.targets.runtime.kernel import aligned_empty
from tilewright.targets.workspace import nominal_bytes, plan_slots

_MAX_ROUNDS = 30


def _workspace(program: Program, calls: Sequence[GroupCall]) -> dict[str, ArgumentValue]:
    """Returns the temporaries between groups by name. They share memory as in the kernel."""
    arrays = {}
    for tenants in plan_slots(program.func, [call.arguments for call in calls]):
        slot = aligned_empty((max(map(nominal_bytes, tenants)),), np.dtype(np.uint8))
        slot.fill(0)
        for buffer in tenants:
            shape, dtype = tuple(map(int, buffer.shape)), numpy_type(str(buffer.dtype))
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

    The variants differ only in their groups' kernels. Each runs at least once.
    """
    guarded, values = reference.guarded_arguments(), _workspace(program, variants[0])
    values |= zip((a.name for a in program.arguments), guarded.values, strict=True)
    for kernel in {id(c.kernel): c.kernel for calls in variants for c in calls}.values():
        kernel._prepare_first_call()
    rounds: list[list[list[float]]] = []
    deadline = time.monotonic() + seconds
    while not rounds or (time.monotonic() < deadline and len(rounds) < _MAX_ROUNDS):
        rounds.append([])
        for calls in variants:
            guarded.reset()
            passed = ([values[name] for name in call.arguments] for call in calls)
            rounds[-1].append(list(map(target.run_once, (c.kernel for c in calls), passed)))
    fastest: list[list[float]] = np.min(rounds, axis=0).tolist()
    return fastest
