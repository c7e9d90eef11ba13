"""Counts the trials that the search, and random search, need to reach 95% of the best known speed.

Each candidate is timed once, alternately with a fixed reference kernel so that the machine's drift
cancels, and every search sees that same timing. Random search is stopped after ``--margin`` times
the trials that the search needed. It needs an otherwise idle machine.
"""

import argparse
import hashlib
import json
import math
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import islice
from pathlib import Path

import numpy as np

import tilewright as tw
from tilewright.primitives.schedule import scheduled_func
from tilewright.programs.dtypes import Array
from tilewright.programs.reference.checking import Reference
from tilewright.scheduler.measuring import timing
from tilewright.scheduler.search.evolution import EvolutionarySearch
from tilewright.scheduler.spaces.base import Space
from tilewright.scheduler.spaces.cpu.space import CpuSpace
from tilewright.scheduler.spaces.target_rules import space_for

GOAL, BATCH, SEEDS = 0.95, 8, range(5)


class CandidateTimings:
    """Each candidate's time as a multiple of the reference kernel's, measured on first use."""

    def __init__(self, spec: str, target: str, file: Path | None) -> None:
        self.program, self.target = tw.workloads.from_spec(spec), tw.target(target)
        self.space = space_for(self.program, self.target)
        self.guarded = Reference(self.program).guarded_arguments()
        self.known: dict[str, float] = (
            json.loads(file.read_text()) if file and file.exists() else {}
        )

    @cached_property
    def untrained_space(self) -> Space:
        """The same space, ranked without the pretrained model."""
        is_cpu = self.target.kind == "cpu"
        return (
            CpuSpace(self.program, self.target, model_source=lambda: None) if is_cpu else self.space
        )

    @cached_property
    def reference_timer(self) -> timing.Timer:
        return self.timer(EvolutionarySearch(self.untrained_space, 0).propose(1)[0])

    def timer(self, vector: Array) -> timing.Timer:
        """Compiles and checks a candidate, and returns its timer. Exits if it is wrong."""
        kernel = self.target.build(self.program, scheduled_func(self.space.build(vector)))
        self.target.warm_up(kernel, self.guarded.values)
        self.guarded.reset()
        kernel(*self.guarded.values)
        if fault := self.guarded.fault():
            raise SystemExit(fault)
        return partial(self.target.time, kernel, self.guarded.values)

    def key(self, vector: Array) -> str:
        return hashlib.sha256(self.space.schedule_keys(vector[None])[0]).hexdigest()[:10]

    def of(self, vector: Array) -> float:
        """Returns a candidate's relative time, or infinity if its steps are refused."""
        if (key := self.key(vector)) not in self.known:
            try:
                timer, ratios = self.timer(vector), []
            except tw.ScheduleError:
                return math.inf
            # The closer a candidate is to the best, the more rounds it takes to rank it.
            for rounds, margin in ((1, 2.0), (3, 1.2), (9, 1.0), (31, 0)):
                while len(ratios) < rounds:
                    own, fixed = (
                        timing.fastest_call(t, 0.003, 3) for t in (timer, self.reference_timer)
                    )
                    ratios.append(own / fixed)
                if statistics.median(ratios) > margin * min(self.known.values(), default=1):
                    break
            self.known[key] = round(statistics.median(ratios), 4)
        return self.known[key]


def guided_search(
    timings: CandidateTimings,
    seed: int,
    budget: int,
    kind: Callable[[Space, int], EvolutionarySearch] = EvolutionarySearch,
    is_pretrained: bool = True,
) -> Iterator[Array]:
    """Yields the candidates that the search tries, in order, and tells it the time of each."""
    search = kind(timings.space if is_pretrained else timings.untrained_space, seed)
    for done in range(0, 3 * budget, BATCH):
        for vector in search.propose(BATCH, min(done / budget, 1)):
            search.observe(vector, timings.of(vector))
            yield vector


def random_search(timings: CandidateTimings, seed: int, budget: int) -> Iterator[Array]:
    vectors = timings.space.sample(np.random.default_rng(seed), 4 * budget)
    distinct = dict(zip(timings.space.schedule_keys(vectors), vectors, strict=True))
    return iter(distinct.values())


def trials_to(goal: float, latencies: Iterator[float], limit: int) -> float:
    """Returns how many trials reach a latency of ``goal``, or infinity if ``limit`` do not."""
    return next((n for n, t in enumerate(islice(latencies, limit), 1) if t <= goal), math.inf)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="matmul:m=512,n=512,k=512")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--budget", type=int, default=192, help="the trials of one search")
    parser.add_argument("--margin", type=int, default=2, help="random search's budget, as a factor")
    parser.add_argument("--timings", type=Path, help="keep the timings in this file")
    options = parser.parse_args()
    timings = CandidateTimings(options.workload, options.target, options.timings)
    first = islice(guided_search(timings, len(SEEDS), options.budget), options.budget)
    best, rows = min(map(timings.of, first)), {}
    # A search may find a new best time, which moves the goal. Then all are counted again.
    while True:
        limit = options.budget
        for name, strategy in {"The search": guided_search, "Random search": random_search}.items():
            runs = (map(timings.of, strategy(timings, seed, options.budget)) for seed in SEEDS)
            counts = [trials_to(best / GOAL, run, limit) for run in runs]
            shown = [f"over {limit}" if n > limit else str(n) for n in counts]
            median = shown[counts.index(statistics.median(counts))]
            rows[name] = f"| {name} | {median} | {', '.join(shown)} |"
            print(rows[name], file=sys.stderr)
            limit = int(max(options.margin * min(statistics.median(counts), limit), 4 * BATCH))
            if options.timings:
                options.timings.write_text(json.dumps(timings.known))
        if best == (best := min(timings.known.values())):
            break
    print(f"{options.workload} on {timings.target.machine}; {len(timings.known)} timed\n")
    print("\n".join(["| Search | Median trials | Each seed |", "|---|---|---|", *rows.values()]))


if __name__ == "__main__":
    main()
