"""What each part of the search adds, on recorded timings.

The timings are in searches/, so a rerun is quick and gives the same table. A candidate that is not
there, as after a change to the search, is timed and added; nothing else should run meanwhile.

A search sees single timings, with their noise. It is judged by a second timing of its leaders, all
side by side, so that a lucky one earns nothing.
"""

import argparse
import json
import math
import statistics
from functools import partial
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.search.search_efficiency import GOAL, Timings, at_random, guided, trials_to
from tilewright.scheduler.measuring.timing import side_by_side
from tilewright.scheduler.search.evolution import Search

WORKLOADS = {
    "matmul": "matmul:m=300,n=420,k=350",
    "convolution": "conv_relu:height=30,width=26,channels=40,filters=56",
    "layer_norm": "layer_norm:rows=700,cols=520",
}
BUDGET, MARKS, SEEDS = 64, (1, 8, 32, 64), range(3)


class WithDescent(Search):
    """Spends the last quarter on candidates that differ from the best in a single knob."""

    def propose(self, count: int, progress: float = 0.0) -> list[Any]:
        chosen: list[Any] = []
        if progress >= 0.75:
            self._learn()
            best, sizes = self._elite()[0], enumerate(self._space.sizes)
            moves = [(knob, index) for knob, size in sizes for index in range(size)]
            around = np.tile(best, (len(moves) + 1, 1))
            for row, (knob, index) in enumerate(moves):
                around[row, knob] = index
            self._take(chosen, around[np.argsort(-self.scores(around))], count)
        left = count - len(chosen)
        return chosen + (super().propose(left, progress) if left else [])


STRATEGIES = {
    "The search": guided,
    "With coordinate descent at the end": partial(guided, kind=WithDescent),
    "No online learning": partial(guided, kind=partial(Search, learns=False)),
    "No pretrained model": partial(guided, is_pretrained=False),
    "No analytic seeds either": partial(guided, kind=partial(Search, estimates=False)),
    "Random search": at_random,
}


def curves_of(name: str, spec: str) -> dict[str, list[list[float]]]:
    """For each strategy and seed, the speed of the leader so far, as a share of the best's."""
    file, retimed = (
        Path(__file__).parent / f"searches/{name}{end}.json" for end in ("", "-leaders")
    )
    timings, runs = Timings(spec, "cpu", file), {}
    for label, strategy in STRATEGIES.items():
        tried = (islice(strategy(timings, seed, BUDGET), BUDGET) for seed in SEEDS)
        runs[label] = [list(accumulate(run, partial(min, key=timings.of))) for run in tried]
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
    results = [curves_of(*entry) for entry in WORKLOADS.items()]
    headings = ["Search", *(f"After {mark}" for mark in MARKS), f"Trials to {GOAL:.0%}"]
    print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    for label in STRATEGIES:
        curves = [curve for result in results for curve in result[label]]
        cells = [f"{statistics.mean(c[:mark][-1] for c in curves):.3f}" for mark in MARKS]
        count = statistics.median_high(trials_to(-GOAL, (-s for s in c), BUDGET) for c in curves)
        print(
            f"| {' | '.join([label, *cells, f'over {BUDGET}' if count > BUDGET else str(count)])} |"
        )


if __name__ == "__main__":
    main()
