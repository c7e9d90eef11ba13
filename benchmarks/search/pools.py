"""Draws a pool of candidates from across a program's space, checks them and times them."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import takewhile
from pathlib import Path
from random import Random

import numpy as np

import tilewright as tw
from benchmarks.search.training_programs import KINDS, program_from
from tilewright.primitives.schedule import scheduled_func
from tilewright.programs.algebra.identities import identities_of
from tilewright.programs.files import JsonObject
from tilewright.programs.reference.checking import Reference
from tilewright.scheduler.measuring.timing import Timer, fastest_call
from tilewright.scheduler.spaces.cpu.space import CpuSpace
from tilewright.scheduler.spaces.descent import mutated
from tilewright.targets.staging import with_values

_PASSES, _MAX_SECONDS_TO_COMPILE = 6, 9
_TARGETS = (*["cpu"] * 7, "cpu:threads=1", "cpu:threads=1", "cpu:isa=sse2")
_WEIGHTS = ("B", "G", "U", "W", "scale")
_DRAWS = ((12, 30.0), (12, 6.0), (6, 2.0))
"""How many are drawn with each power of the estimated speed as their chance."""


def pool_of(space: CpuSpace, rng: np.random.Generator) -> list[np.ndarray]:
    """Returns the best of each structure, and a draw from their neighbours and from everywhere."""
    anywhere, seeds = space.sample(rng, 400), space.seeds(rng)
    firsts, near = np.array([design[0] for design in seeds]), np.concatenate(seeds)
    parents = near[rng.integers(len(near), size=1200)]
    rates = rng.choice((0.1, 0.2, 0.4), (len(parents), 1))
    others = mutated(parents, rates, space.sample(rng, len(parents)), space.sizes, rng)
    vectors = np.concatenate([firsts, near[::3], others, anywhere])
    keys = space.schedule_keys(vectors)
    vectors = vectors[sorted({key: n for n, key in reversed(list(enumerate(keys)))}.values())]
    speeds, chosen = 1 / space.describe(vectors)[1], list(range(len(firsts)))
    for count, power in _DRAWS:
        chances = np.maximum((speeds / speeds.max()) ** power, 1e-12)
        chances[chosen] = 0
        if count := min(count, np.count_nonzero(chances)):
            chosen += rng.choice(len(vectors), count, False, chances / chances.sum()).tolist()
    # They are shuffled, since a program that is slow to compile gets only the first ones.
    return list(vectors[[*chosen[: len(firsts)], *rng.permutation(chosen[len(firsts) :])]])


@contextmanager
def _turn(locks: Path, kind: int) -> Iterator[None]:
    """Processes compile at once, but time alone. The gate keeps a timer from waiting for ever."""
    with (locks / "gate").open("w") as gate, (locks / "cores").open("w") as cores:
        fcntl.flock(gate, fcntl.LOCK_EX)
        fcntl.flock(cores, kind)
        fcntl.flock(gate, fcntl.LOCK_UN)
        yield


def program_in(entry: JsonObject) -> tw.Program:
    return program_from(entry["source"]).marked(entry.get("constants", ()))


def _drawn_entry(number: int) -> JsonObject:
    rng, kind = Random(number), list(KINDS)[number % len(KINDS)]
    source = KINDS[kind](rng)
    names = [argument.name for argument in program_from(source).arguments]
    has_constants = rng.random() < (0.7 if "scale" in names else 0.3)
    constants = [name for name in names if name in _WEIGHTS and has_constants]
    return {"number": number, "kind": kind, "source": source, "constants": constants}


def _latencies(timers: list[Timer], rng: Random) -> list[float]:
    """Times the kernels in passes of random order. A slow one is left out of the later passes."""
    times: list[list[float]] = [[] for _ in timers]
    for done in range(_PASSES):
        best = min((min(own) for own in times if own), default=np.inf)
        for n in rng.sample(range(len(timers)), len(timers)):
            if done < 2 or min(times[n]) < 2 * best:
                times[n].append(fastest_call(timers[n], 1e-3, 2))
    return [float(f"{sorted(own)[len(own) // 4]:.4g}") for own in times]


def measured_entry(number: int, locks: Path) -> JsonObject:
    """Returns the entry of the timings file for a program that a number stands for."""
    rng, trials, timers = Random(-number), [], []
    target = tw.target(rng.choice(_TARGETS))
    with _turn(locks, fcntl.LOCK_SH):
        program = program_in(entry := _drawn_entry(number))
        space, reference = CpuSpace(program, target), Reference(program)
        vectors, data = pool_of(space, np.random.default_rng(number)), reference.guarded_arguments()
    deadline, values = time.process_time() + _MAX_SECONDS_TO_COMPILE, program.passed(data.values)
    allowing = cache(partial(reference.allowing, program))
    for vector in takewhile(lambda _: time.process_time() < deadline, vectors):
        with _turn(locks, fcntl.LOCK_SH):
            try:
                func, decisions = scheduled_func(space.build(vector)), space.decisions(vector)
            except tw.ScheduleError as error:
                print(f"A candidate of {entry['source']} is refused: {error}", flush=True)
                continue
            kernel = with_values(target.build(program, func), reference.inputs)
            data.reset()
            target.run_once(kernel, values)
            if fault := data.fault(allowing(identities_of(func))):
                raise RuntimeError(f"{entry} with {decisions}: {fault}")
        trials.append({name: value for name, value in decisions.items() if name[-3:] != " of"})
        timers.append(partial(target.time, kernel, values))
    with _turn(locks, fcntl.LOCK_EX):
        latencies = _latencies(timers, rng)
    return entry | {"machine": target.machine, "trials": list(zip(trials, latencies, strict=True))}
