"""Compare the kernels of random programs with NumPy, on hard data.

Each program takes one route, which its seed picks: the CPU or Vulkan, and no schedule, the
predicted one, a sample of the search space or random steps. ``--all-routes`` takes all eight.
"""

import argparse
import itertools
import sys
import traceback
from collections import Counter
from dataclasses import replace
from functools import partial

from .isolation import results_in_children
from .program_fuzzing.judging import SCHEDULES, TARGETS, Route, failure_of, route_for


def _judge(case: tuple[int, Route]) -> str | None:
    try:
        return failure_of(*case)
    except Exception:
        return f"program {case[0]} ({case[1]}): internal error\n{traceback.format_exc()}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=20_000)
    parser.add_argument("--seeds", type=int, nargs="+", help="run just these")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--all-routes", action="store_true")
    parser.add_argument("--target", choices=TARGETS, help="use this target for every program")
    parser.add_argument("--schedule", choices=SCHEDULES, help="the same for the kind of schedule")
    parser.add_argument("--check", action="store_true", help="always run Tilewright's own check")
    options = parser.parse_args()
    seeds, cases = options.seeds or range(options.first, options.first + options.count), []
    for seed in seeds:
        route = route_for(seed)
        varied = partial(replace, route, checks=route.checks or options.check)
        targets = TARGETS if options.all_routes else [options.target or route.target]
        schedules = SCHEDULES if options.all_routes else [options.schedule or route.schedule]
        pairs = itertools.product(targets, schedules)
        cases += [(seed, varied(target=target, schedule=kind)) for target, kind in pairs]
    failures = 0
    for failure in filter(None, results_in_children(_judge, cases, options.jobs)):
        failures += 1
        print(failure, end="\n\n", flush=True)
    for (target, kind), count in sorted(Counter((r.target, r.schedule) for _, r in cases).items()):
        print(f"{target}, {kind}: {count:,} kernels")
    print(f"{len(seeds):,} programs, {failures:,} failures")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
