"""What each part of the search adds, on recorded timings.

The timings are in searches/, so a rerun is quick and gives the same table. A candidate that is not
there, as after a change to the search, is timed and added; nothing else should run meanwhile.
"""

import argparse
import json
import statistics
from functools import partial
from itertools import accumulate, islice
from pathlib import Path

from search_efficiency import GOAL, Timings, at_random, guided, trials_to

WORKLOADS = {
    "matmul": "matmul:m=300,n=420,k=350",
    "convolution": "conv_relu:height=30,width=26,channels=40,filters=56",
}
BUDGET, MARKS, SEEDS = 64, (1, 8, 32, 64), range(3)
STRATEGIES = {
    "The whole search": guided,
    "No descent": partial(guided, descends=False),
    "No online learning": partial(guided, learns=False),
    "No pretrained model": partial(guided, is_pretrained=False),
    "Nor analytic seeds": partial(guided, estimates=False),
    "Random search": at_random,
}


def curves_of(name: str, spec: str) -> dict[str, list[list[float]]]:
    """For each strategy and seed, the speed of the best so far, as a share of the best known."""
    file = Path(__file__).parent / "searches" / f"{name}.json"
    timings, runs = Timings(spec, "cpu", file), {}
    for label, strategy in STRATEGIES.items():
        runs[label] = [list(islice(strategy(timings, seed, BUDGET), BUDGET)) for seed in SEEDS]
        file.parent.mkdir(exist_ok=True)
        file.write_text(json.dumps(timings.known, indent=0))
    best = min(timings.known.values())
    return {
        label: [[best / latency for latency in accumulate(run, min)] for run in found]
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
