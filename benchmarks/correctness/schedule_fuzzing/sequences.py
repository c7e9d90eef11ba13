"""Runs one random sequence of steps, and checks the kernel that results."""

import random
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import tilewright as tw
from tilewright.primitives.schedule import scheduled_func
from tilewright.programs import ir
from tilewright.programs.reference.checking import Reference
from tilewright.scheduler.building.checks import find_mismatch

from .programs import random_program
from .steps import apply, random_step

MAX_STEPS = 12
SEQUENCES_PER_PROGRAM = 10


@dataclass(frozen=True)
class AttemptedStep:
    """One random step: its source text, the function it was applied to, and how it went."""

    primitive: str
    call: str
    before: ir.Func
    refusal: tw.ScheduleError | None
    seconds: float


@lru_cache(maxsize=1)
def program_for(number: int, scale: int = 1) -> tw.Program:
    return tw.parse(random_program(number, scale))


@lru_cache(maxsize=1)
def reference_for(number: int) -> Reference:
    return Reference(program_for(number))


def attempt_steps(sch: tw.Schedule, seed: int) -> Iterator[AttemptedStep]:
    """Applies random steps to ``sch``, and yields each one, accepted or refused."""
    rng = random.Random(seed)
    for _ in range(rng.choice((MAX_STEPS, rng.randint(1, MAX_STEPS)))):
        before, refusal = scheduled_func(sch), None
        primitive, call = random_step(rng, before)
        start = time.process_time()
        try:
            apply(sch, call)
        except tw.ScheduleError as error:
            refusal = error
        yield AttemptedStep(primitive, call, before, refusal, time.process_time() - start)


def failure_of(seed: int, target: str = "cpu") -> str | None:
    """Runs one sequence. Returns None, or what went wrong with the program and the steps.

    Any exception of a step but a ``ScheduleError`` is a failure.
    """
    number, accepted = seed // SEQUENCES_PER_PROGRAM, []
    sch, fault = tw.Schedule(program_for(number)), None
    try:
        for attempt in attempt_steps(sch, seed):
            if attempt.refusal is None:
                accepted.append(attempt.call)
            elif not scheduled_func(sch).same_as(attempt.before):
                fault = f"{attempt.call} was refused, and changed the schedule"
                break
    except Exception:
        fault = f"internal error\n{traceback.format_exc()}"
    try:
        fault = fault or find_mismatch(
            tw.compile(sch, target, check=False), reference_for(number), tw.target(target)
        )
    except tw.Error as error:
        fault = str(error)
    return fault and "\n".join([f"sequence {seed}: {fault}", random_program(number), *accepted])
