"""Random sequences of primitives on random programs.

python benchmarks/fuzz.py check         compare every result with the reference
python benchmarks/fuzz.py acceptance    the share of steps accepted, beside stock TVM's
python benchmarks/fuzz.py times         the time of one step, at small and at large extents
"""

import argparse
import gc
import multiprocessing
import os
import signal
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

import tilewright as tw
from benchmarks.correctness.schedule_fuzzing import stock_tvm
from benchmarks.correctness.schedule_fuzzing.sequences import (
    SEQUENCES_PER_PROGRAM,
    Attempt,
    attempts,
    failure_of,
    program_for,
    reference_for,
)

SECONDS_UNTIL_A_HANG = 30
SEQUENCES_PER_PROCESS = 5 * SEQUENCES_PER_PROGRAM
FORK = multiprocessing.get_context("fork")


def in_a_child(work: Iterable[Any]) -> list[Any]:
    """What a lazy iterable gives, up to where it crashes or hangs."""
    ours, theirs = FORK.Pipe(duplex=False)
    if (child := os.fork()) == 0:
        try:
            signal.alarm(SECONDS_UNTIL_A_HANG)
            for result in work:
                theirs.send(result)
                signal.alarm(SECONDS_UNTIL_A_HANG)
        except Exception:
            sys.excepthook(*sys.exc_info())
        os._exit(0)
    theirs.close()
    results = []
    with suppress(EOFError):
        while True:
            results.append(ours.recv())
    os.waitpid(child, 0)
    return results


def failures_in(seeds: range) -> list[str]:
    found = in_a_child(map(failure_of, seeds))
    if len(found) < len(seeds):
        found += [f"sequence {seeds[len(found)]}: crashed or hung"]
        found += failures_in(seeds[len(found) :])
    return list(filter(None, found))


def check(seeds: range, jobs: int) -> None:
    shares = [
        seeds[n:][:SEQUENCES_PER_PROCESS] for n in range(0, len(seeds), SEQUENCES_PER_PROCESS)
    ]
    count = 0
    with FORK.Pool(jobs) as pool:
        for failures in pool.imap(failures_in, shares):
            count += len(failures)
            print("".join(f"{failure}\n\n" for failure in failures), end="", flush=True)
    print(f"{len(seeds):,} sequences, {count} failures")
    sys.exit(count > 0)


def verdicts_of(seed: int) -> list[tuple[str, bool, str, str]]:
    """Both get the same function. A step is left out if TVM miscompiles that one already."""
    number = seed // SEQUENCES_PER_PROGRAM
    reference = reference_for(number)
    steps = list(attempts(tw.Schedule(program_for(number)), seed))
    steps = [step for step in steps if hasattr(stock_tvm.tvm.s_tir.Schedule, step.primitive)]

    def judged(rest: list[Attempt]) -> Iterator[str]:
        for step in rest:
            verdict = stock_tvm.verdict(step.before, step.call, reference)
            if verdict == "wrong" and not stock_tvm.is_right(step.before, reference):
                verdict = "no verdict"
            yield verdict

    verdicts: list[str] = []
    while len(verdicts) < len(steps):
        verdicts += in_a_child(judged(steps[len(verdicts) :]))
        verdicts += ["wrong"] * (len(verdicts) < len(steps))
    return [
        (step.primitive, not step.refusal, verdict, f"{seed}: {step.refusal and step.refusal.args}")
        for step, verdict in zip(steps, verdicts, strict=True)
        if verdict != "no verdict"
    ]


def acceptance(seeds: range, jobs: int) -> None:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    with FORK.Pool(jobs) as pool:
        for found in pool.imap(verdicts_of, seeds, SEQUENCES_PER_PROGRAM):
            for primitive, is_accepted, verdict, reason in found:
                for name in (primitive, "all"):
                    counts[name].update(["steps", verdict, *["ours"] * is_accepted])
                if verdict == "right" and not is_accepted:
                    print(f"Only TVM: {reason}", file=sys.stderr)
    print("| Primitive | Steps | Ours | TVM, right | TVM, wrong |\n" + "|---" * 5 + "|")
    for name, count in sorted(counts.items(), key=lambda item: (item[0] == "all", item[0])):
        shares = [f"{count[kind] / count['steps']:.0%}" for kind in ("ours", "right", "wrong")]
        print(f"| `{name}` | {count['steps']} | {' | '.join(shares)} |")


def times(seeds: range, _jobs: int) -> None:
    gc.freeze()  # Else Python's collector now and then spends 100 ms on TVM's modules.
    print("| Extents up to | Steps | Median | 99th percentile | Longest | Under 50 ms |")
    print("|---" * 6 + "|")
    for scale in (1, 30):
        taken = np.array(
            [
                step.seconds * 1e3
                for seed in seeds
                for step in attempts(tw.Schedule(program_for(seed, scale)), seed)
            ]
        )
        marks = " | ".join(f"{ms:.1f} ms" for ms in np.percentile(taken, (50, 99, 100)))
        print(f"| {17 * scale} | {len(taken):,} | {marks} | {(taken < 50).mean():.2%} |")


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
