"""Measures what each part of the search adds, by switching it off, on recorded timings.

The timings are kept in searches/, so a rerun is quick and prints the same table. A candidate that
is not there is timed and added, which needs an otherwise idle machine.

A search sees one noisy timing of each candidate. Its leaders (each best candidate so far) are timed
again, all side by side, and the table uses these second timings, so that a lucky one earns nothing.
"""

import argparse
import json
import math
import statistics
from functools import partial
from itertools import accumulate, islice
from pathlib import Path

import numpy as np

from benchmarks.search.search_efficiency import (
    GOAL,
    CandidateTimings,
    guided_search,
    random_search,
    trials_to,
)
from tilewright.programs.dtypes import Array
from tilewright.scheduler.measuring.timing import side_by_side
from tilewright.scheduler.search.evolution import EvolutionarySearch

WORKLOADS = {
    "matmul": "matmul:m=300,n=420,k=350",
    "convolution": "conv_relu:height=30,width=26,channels=40,filters=56",
    "layer_norm": "layer_norm:rows=700,cols=520",
}
BUDGET, TRIAL_COUNTS, SEEDS = 64, (1, 8, 32, 64), range(3)


class SearchWithDescent(EvolutionarySearch):
    """A search that spends its last quarter on candidates one knob away from the best."""

    def propose(self, count: int, progress: float = 0.0) -> list[Array]:
        chosen: list[Array] = []
        if progress >= 0.75:
            self._learn()
            best, sizes = self._elite()[0], enumerate(self._space.sizes)
            moves = [(knob, index) for knob, size in sizes for index in range(size)]
            neighbours = np.tile(best, (len(moves) + 1, 1))
            for row, (knob, index) in enumerate(moves):
                neighbours[row, knob] = index
            self._take(chosen, neighbours[np.argsort(-self.scores(neighbours))], count)
        left = count - len(chosen)
        return chosen + (super().propose(left, progress) if left else [])


STRATEGIES = {
    "The search": guided_search,
    "With coordinate descent at the end": partial(guided_search, kind=SearchWithDescent),
    "No online learning": partial(guided_search, kind=partial(EvolutionarySearch, learns=False)),
    "No pretrained model": partial(guided_search, model_source=lambda: None),
    "No analytic seeds either": partial(
        guided_search, kind=partial(EvolutionarySearch, estimates=False)
    ),
    "Random search": random_search,
}


def speed_curves(name: str, spec: str) -> dict[str, list[list[float]]]:
    """Returns, by strategy and seed, the leader's speed after each trial, over the best known."""
    file, retimed = (
        Path(__file__).parent / f"searches/{name}{end}.json" for end in ("", "-leaders")
    )
    timings, runs = CandidateTimings(spec, "cpu", file), {}
    for label, strategy in STRATEGIES.items():
        tried = (islice(strategy(timings, seed, BUDGET), BUDGET) for seed in SEEDS)
        runs[label] = [list(accumulate(run, partial(min, key=timings.of))) for run in tried]
        file.parent.mkdir(exist_ok=True)
        file.write_text(json.dumps(timings.known, indent=0))
    leaders = {timings.key(v): v for found in runs.values() for run in found for v in run}
    seconds = json.loads(retimed.read_text()) if retimed.exists() else {}
    if leaders.keys() - seconds.keys():
        built = {key: timings.timer(v) for key, v in leaders.items() if timings.of(v) < math.inf}
        found = (float(f"{t:.4g}") for t in side_by_side(list(built.values()), 40))
        seconds = dict.fromkeys(leaders) | dict(zip(built, found, strict=True))
        retimed.write_text(json.dumps(seconds, indent=0))
    best = min(filter(None, seconds.values()))
    return {
        label: [[best / (seconds[timings.key(v)] or math.inf) for v in run] for run in found]
        for label, found in runs.items()
    }


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    results = [speed_curves(*entry) for entry in WORKLOADS.items()]
    headings = [
        "EvolutionarySearch",
        *(f"After {n}" for n in TRIAL_COUNTS),
        f"Trials to {GOAL:.0%}",
    ]
    print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    for label in STRATEGIES:
        curves = [curve for result in results for curve in result[label]]
        speeds = [f"{statistics.mean(c[:n][-1] for c in curves):.3f}" for n in TRIAL_COUNTS]
        count = statistics.median_high(trials_to(-GOAL, (-s for s in c), BUDGET) for c in curves)
        trials = f"over {BUDGET}" if count > BUDGET else count
        print(f"| {label} | {' | '.join(speeds)} | {trials} |")


if __name__ == "__main__":
    main()
