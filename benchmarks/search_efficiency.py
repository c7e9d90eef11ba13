"""How many trials each way of searching needs to reach 95% of the best known speed.

Each candidate is timed once, in turns with one fixed kernel so that the machine's drift cancels,
and every search sees that same timing. Nothing else should run meanwhile.
"""

import argparse
import json
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.primitives.schedule import function_of
from tilewright.programs.reference import Reference
from tilewright.scheduler import timing
from tilewright.scheduler.rules import space_for
from tilewright.scheduler.search import Search

GOAL, BATCH, SEEDS = 0.95, 8, range(5)


class Timings:
    """Each candidate's time, as a multiple of the fixed kernel's."""

    def __init__(self, spec: str, file: Path | None) -> None:
        self.program, self.target = tw.workloads.from_spec(spec), tw.target("cpu")
        self.space = space_for(self.program, self.target)
        self.specimen = Reference(self.program).specimen()
        self.known: dict[str, float] = (
            json.loads(file.read_text()) if file and file.exists() else {}
        )
        self.anchor = self.timer(Search(self.space, 0).propose(1)[0])

    def timer(self, vector: Any) -> timing.Timer:
        kernel = self.target.build(self.program, function_of(self.space.build(vector)))
        self.specimen.reset()
        kernel(*self.specimen.values)
        if fault := self.specimen.fault():
            raise SystemExit(fault)
        return partial(self.target.time, kernel, self.specimen.values)

    def of(self, vector: Any) -> float:
        key = self.space.identify(vector[None])[0].hex()
        if key not in self.known:
            timer, ratios = self.timer(vector), []
            # The closer to the best, the more rounds it takes to place a candidate.
            for rounds, margin in ((1, 2.0), (3, 1.2), (9, 1.0), (31, 0)):
                while len(ratios) < rounds:
                    own, fixed = (timing.fastest_call(t, 0.003, 3) for t in (timer, self.anchor))
                    ratios.append(own / fixed)
                if statistics.median(ratios) > margin * min(self.known.values(), default=1):
                    break
            self.known[key] = statistics.median(ratios)
        return self.known[key]


def guided(timings: Timings, seed: int, budget: int, **switches: bool) -> Iterator[float]:
    search = Search(timings.space, seed, **switches)
    for done in range(0, budget, BATCH):
        for vector in search.propose(BATCH, done / budget):
            search.observe(vector, timings.of(vector))
            yield timings.of(vector)


def at_random(timings: Timings, seed: int, budget: int) -> Iterator[float]:
    vectors = timings.space.sample(np.random.default_rng(seed), 4 * budget)
    distinct = dict(zip(timings.space.identify(vectors), vectors, strict=True))
    return map(timings.of, list(distinct.values())[:budget])


STRATEGIES: dict[str, Callable[[Timings, int, int], Iterator[float]]] = {
    "The search": guided,
    "Random search": at_random,
    "No analytic estimate": partial(guided, estimates=False),
    "No analytic estimate, no learned model": partial(guided, estimates=False, learns=False),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="matmul:m=512,n=512,k=512")
    parser.add_argument(
        "--budget", type=int, default=256, help="the trials after which one gives up"
    )
    parser.add_argument("--timings", type=Path, help="keep the timings in this file")
    options = parser.parse_args()
    timings = Timings(options.workload, options.timings)
    best = min(guided(timings, len(SEEDS), options.budget))
    while True:
        goal, needed = best / GOAL, {}
        for name, strategy in STRATEGIES.items():
            runs = (enumerate(strategy(timings, seed, options.budget), 1) for seed in SEEDS)
            needed[name] = [
                next((n for n, t in run if t <= goal), options.budget + 1) for run in runs
            ]
            if options.timings:
                options.timings.write_text(json.dumps(timings.known))
        if best == (best := min(timings.known.values())):
            break

    def show(count: float) -> str:
        return f"over {options.budget}" if count > options.budget else str(count)

    print(
        f"{options.workload} on {timings.target.machine}; {len(timings.known)} candidates timed\n"
    )
    print("| Search | Median trials | Each seed |\n|---|---|---|")
    for name, counts in needed.items():
        print(f"| {name} | {show(statistics.median(counts))} | {', '.join(map(show, counts))} |")


if __name__ == "__main__":
    main()
