"""Runs random programs on real ranks, after random steps that include sharding."""

import random
from contextlib import suppress

import numpy as np

import tilewright as tw
from tilewright.cost_model.mpi import Rates
from tilewright.primitives.core.cursor import leaf_blocks
from tilewright.primitives.schedule import scheduled_func
from tilewright.programs.encodings import buffers_of
from tilewright.programs.reference.checking import Reference
from tilewright.scheduler.building.checks import find_mismatch
from tilewright.scheduler.spaces.mpi.space import MpiSpace
from tilewright.targets.mpi.target import parse_grid

from .programs import random_program
from .sequences import SEQUENCES_PER_PROGRAM, program_for, reference_for
from .stepping_programs import random_stepping_program
from .steps import apply, random_step

AXES = {
    "mpi:2x3": ([0], [0], [1], [1], [0, 1], [1, 0], []),
    "mpi:4": ([0], [(0, 2, 1)], [(0, 2, 2)], [(0, 2, 1), (0, 2, 2)]),
}
"""For each target, the values of ``grid_axes`` to draw from."""


def sharding_step(rng: random.Random, sch: tw.Schedule, grid: str) -> str:
    """Returns the source of a random call of ``shard``, ``stream`` or ``distribute``."""
    func, axes = scheduled_func(sch), rng.choice(AXES[grid])
    cursor, buffer = rng.choice(leaf_blocks(func)), rng.choice(buffers_of(func))
    if not cursor.loops or rng.random() < 0.25:
        return f"sch.shard({str(buffer.name)!r}, {rng.randrange(len(buffer.shape) or 1)}, {axes})"
    loop = f"sch.get_loops({cursor.name!r})[{rng.randrange(len(cursor.loops))}]"
    if rng.random() < 0.3:
        return f"sch.stream({loop}, {rng.randint(1, 5)}, {rng.choice((False, True, 2, 3))})"
    return f"sch.distribute({loop}, {axes})"


def _after_random_steps(rng: random.Random, program: tw.Program, grid: str) -> tw.Schedule:
    sch, probability = tw.Schedule(program), rng.choice((1, 0.6))
    for _ in range(rng.randint(2, 12)):
        shards = rng.random() < probability
        call = sharding_step(rng, sch, grid) if shards else random_step(rng, scheduled_func(sch))[1]
        with suppress(tw.ScheduleError):  # Most steps are illegal. An internal error is not caught.
            apply(sch, call)
    return sch


def _random_plan(rng: random.Random, program: tw.Program, grid: str) -> tw.Schedule:
    space = MpiSpace(program, parse_grid(grid.removeprefix("mpi:")), None, Rates())
    return space.build(np.array([rng.randrange(len(space.candidates))]))


def failure_of(seed: int, grid: str) -> str | None:
    """Runs one sequence. Returns what went wrong, with the program and its steps, or None.

    Every third program repeats its nests, and some schedules are plans of the built-in space.
    """
    rng, number = random.Random(seed), seed // SEQUENCES_PER_PROGRAM
    if seed % 3 == 2:
        program = tw.parse(text := random_stepping_program(seed))
        reference = Reference(program)
    else:
        text, program, reference = (
            random_program(number),
            program_for(number),
            reference_for(number),
        )
    sch = (_random_plan if rng.random() < 0.25 else _after_random_steps)(rng, program, grid)
    try:
        target = tw.target(grid)
        target.grid.max_peers = rng.choice((2, 16))
        fault = find_mismatch(target.build(program, scheduled_func(sch)), reference, target)
    except tw.Error as error:
        fault = str(error)
    return fault and f"sequence {seed}: {fault}\n{text}\n{sch.trace}"
