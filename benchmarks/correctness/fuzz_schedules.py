"""Applies random sequences of schedule primitives to random programs.

    python -m benchmarks.correctness.fuzz_schedules MODE

check         compares every kernel's results with those of the unscheduled program
acceptance    counts the steps that we accept, and those that TVM's own Schedule accepts
times         measures the time of one step, at small and at large extents
"""

import argparse
import gc
import multiprocessing
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

import tilewright as tw
from benchmarks.correctness.isolation import results_in_children, run_in_child
from benchmarks.correctness.schedule_fuzzing import tvm_schedule
from benchmarks.correctness.schedule_fuzzing.sequences import (
    SEQUENCES_PER_PROGRAM,
    AttemptedStep,
    attempt_steps,
    failure_of,
    program_for,
    reference_for,
)


def check(seeds: range, jobs: int) -> None:
    count = 0
    for failure in filter(None, results_in_children(failure_of, seeds, jobs)):
        count += 1
        print(failure, end="\n\n", flush=True)
    print(f"{len(seeds):,} sequences, {count} failures")
    sys.exit(count > 0)


def verdicts_of(seed: int) -> list[tuple[str, bool, str, str]]:
    """Applies each step of one sequence with our ``Schedule`` and TVM's, to the same function.

    Returns, for each step, its primitive, whether we accept it, the verdict on TVM's result, and
    our reason for refusing. A step is left out if TVM miscompiles the function even without it.
    """
    number = seed // SEQUENCES_PER_PROGRAM
    reference = reference_for(number)
    steps = list(attempt_steps(tw.Schedule(program_for(number)), seed))
    steps = [step for step in steps if hasattr(tvm_schedule.tvm.s_tir.Schedule, step.primitive)]

    def judged(rest: list[AttemptedStep]) -> Iterator[str]:
        for step in rest:
            verdict = tvm_schedule.verdict(step.before, step.call, reference)
            if verdict == "wrong" and not tvm_schedule.is_right(step.before, reference):
                verdict = "no verdict"
            yield verdict

    verdicts: list[str] = []
    while len(verdicts) < len(steps):
        verdicts += run_in_child(judged(steps[len(verdicts) :]))
        # If the child stopped early, TVM crashed or hung on the next step.
        verdicts += ["wrong"] * (len(verdicts) < len(steps))
    return [
        (step.primitive, not step.refusal, verdict, f"{seed}: {step.refusal and step.refusal.args}")
        for step, verdict in zip(steps, verdicts, strict=True)
        if verdict != "no verdict"
    ]


def acceptance(seeds: range, jobs: int) -> None:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    with multiprocessing.get_context("fork").Pool(jobs) as pool:
        for found in pool.imap(verdicts_of, seeds, SEQUENCES_PER_PROGRAM):
            for primitive, is_accepted, verdict, reason in found:
                for name in (primitive, "all"):
                    counts[name].update(["steps", verdict, *["ours"] * is_accepted])
                if verdict == "right" and not is_accepted:
                    print(f"Only TVM: {reason}", file=sys.stderr)
    print("| Primitive | Steps | Ours | TVM, right | TVM, wrong |\n" + "|---" * 5 + "|")
    for name, count in sorted(counts.items(), key=lambda item: (item[0] == "all", item[0])):
        rates = [f"{count[kind] / count['steps']:.0%}" for kind in ("ours", "right", "wrong")]
        print(f"| `{name}` | {count['steps']} | {' | '.join(rates)} |")


def times(seeds: range, _jobs: int) -> None:
    gc.freeze()  # Otherwise the garbage collector sometimes spends 100 ms on TVM's modules.
    print("| Extents up to | Steps | Median | 99th percentile | Longest | Under 50 ms |")
    print("|---" * 6 + "|")
    for scale in (1, 30):
        ms = np.array(
            [
                step.seconds * 1e3
                for seed in seeds
                for step in attempt_steps(tw.Schedule(program_for(seed, scale)), seed)
            ]
        )
        percentiles = " | ".join(f"{t:.1f} ms" for t in np.percentile(ms, (50, 99, 100)))
        print(f"| {17 * scale} | {len(ms):,} | {percentiles} | {(ms < 50).mean():.2%} |")


def main() -> None:
    modes = {"check": (check, 20_000), "acceptance": (acceptance, 1000), "times": (times, 500)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("mode", choices=modes)
    parser.add_argument("--sequences", type=int)
    parser.add_argument("--first", type=int, default=0, help="the seed of the first sequence")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    run, count = modes[options.mode]
    run(range(options.first, options.first + (options.sequences or count)), options.jobs)


if __name__ == "__main__":
    main()
