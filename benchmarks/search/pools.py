"""Draws a pool of candidates from across a program's space, checks them and times them."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from random import Random

import numpy as np

import tilewright as tw
from benchmarks.search.training_programs import KINDS, program_from
from tilewright.primitives.schedule import scheduled_func
from tilewright.programs.files import JsonObject
from tilewright.programs.reference.checking import Reference
from tilewright.scheduler.measuring.timing import fastest_call
from tilewright.scheduler.spaces.cpu.space import CpuSpace
from tilewright.scheduler.spaces.descent import mutated

_PASSES = 6
_DRAWS = ((12, 30.0), (12, 6.0), (6, 2.0))
"""How many are drawn with each power of the estimated speed as their chance."""


def pool_of(space: CpuSpace, rng: np.random.Generator) -> list[np.ndarray]:
    """Returns the best of each structure, and a draw from their neighbours and from everywhere."""
    anywhere, seeds = space.sample(rng, 400), space.seeds(rng)
    firsts, near = np.array([design[0] for design in seeds]), np.concatenate(seeds)
    parents = near[rng.integers(len(near), size=1200)]
    rates = rng.choice((0.1, 0.2, 0.4), (len(parents), 1))
    others = mutated(parents, rates, space.sample(rng, len(parents)), space.sizes, rng)
    vectors = np.concatenate([firsts, near[::8], others, anywhere])
    keys = space.schedule_keys(vectors)
    vectors = vectors[sorted({key: n for n, key in reversed(list(enumerate(keys)))}.values())]
    speeds, chosen = 1 / space.describe(vectors)[1], list(range(len(firsts)))
    for count, power in _DRAWS:
        chances = np.maximum((speeds / speeds.max()) ** power, 1e-12)
        chances[chosen] = 0
        if count := min(count, np.count_nonzero(chances)):
            chosen += rng.choice(len(vectors), count, False, chances / chances.sum()).tolist()
    return list(vectors[chosen])


@contextmanager
def _turn(locks: Path, kind: int) -> Iterator[None]:
    """Processes compile at once, but time alone. The gate keeps a timer from waiting for ever."""
    with (locks / "gate").open("w") as gate, (locks / "cores").open("w") as cores:
        fcntl.flock(gate, fcntl.LOCK_EX)
        fcntl.flock(cores, kind)
        fcntl.flock(gate, fcntl.LOCK_UN)
        yield


def measured_entry(number: int, locks: Path) -> JsonObject:
    """Returns the entry of the timings file for a program that a number stands for."""
    rng, kind = Random(number), list(KINDS)[number % len(KINDS)]
    entry: JsonObject = {"kind": kind, "source": KINDS[kind](rng)}
    options = rng.choice(("", "", "", "", "", ":threads=1", ":threads=1", ":isa=sse2"))
    with _turn(locks, fcntl.LOCK_SH):
        program, target = program_from(entry["source"]), tw.target(f"cpu{options}")
        space, data = CpuSpace(program, target), Reference(program).guarded_arguments()
        vectors, kernels = pool_of(space, np.random.default_rng(number)), []
    for vector in vectors:
        with _turn(locks, fcntl.LOCK_SH):
            kernels.append(target.build(program, scheduled_func(space.build(vector))))
            data.reset()
            target.run_once(kernels[-1], data.values)
            assert not data.fault(), (entry, space.decisions(vector), data.fault())
    times: list[list[float]] = [[] for _ in kernels]
    with _turn(locks, fcntl.LOCK_EX):
        for done in range(_PASSES):
            best = min((min(own) for own in times if own), default=np.inf)
            for n in rng.sample(range(len(kernels)), len(kernels)):
                if done < 2 or min(times[n]) < 2 * best:
                    times[n].append(
                        fastest_call(partial(target.time, kernels[n], data.values), 1e-3, 2)
                    )
    decisions = ({k: v for k, v in space.decisions(x).items() if k[-3:] != " of"} for x in vectors)
    latencies = (float(f"{sorted(own)[len(own) // 4]:.4g}") for own in times)
    return entry | {
        "machine": target.machine,
        "trials": list(zip(decisions, latencies, strict=True)),
    }
