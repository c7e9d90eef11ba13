"""Runs random programs on real ranks, after random steps that include sharding."""

import random

import tilewright as tw
from tilewright.primitives.core.cursor import leaf_blocks
from tilewright.primitives.schedule import scheduled_func
from tilewright.programs.encodings import buffers_of
from tilewright.scheduler.building.checks import find_mismatch

from .programs import random_program
from .sequences import SEQUENCES_PER_PROGRAM, program_for, reference_for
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


def failure_of(seed: int, grid: str) -> str | None:
    """Runs one sequence. Returns what went wrong, with the program and its steps, or None."""
    rng, number, taken = random.Random(seed), seed // SEQUENCES_PER_PROGRAM, []
    sch, probability = tw.Schedule(program_for(number)), rng.choice((1, 0.6))
    for _ in range(rng.randint(2, 12)):
        shards = rng.random() < probability
        call = sharding_step(rng, sch, grid) if shards else random_step(rng, scheduled_func(sch))[1]
        try:
            apply(sch, call)
            taken.append(call)
        except tw.ScheduleError:
            continue  # Most random steps are illegal. An internal error is not caught.
    try:
        target = tw.target(grid)
        target.grid.max_peers = rng.choice((2, 16))
        kernel = target.build(sch.program, scheduled_func(sch))
        fault = find_mismatch(kernel, reference_for(number), target)
    except tw.Error as error:
        fault = str(error)
    return fault and "\n".join([f"sequence {seed}: {fault}", random_program(number), *taken])
