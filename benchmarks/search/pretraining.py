"""Trains and evaluates the package's pretrained CPU model, and collects the timings it learns from.

    python -m benchmarks.search.pretraining COMMAND

measure     tunes more programs, and adds their trials to timings.json.xz
retime      times the held-out programs' trials again, more precisely
train       writes cost_model/cpu/cpu.ubj from all but the held-out programs
eval        ranks the held-out programs' trials
transfer    trains on one CPU alone, and ranks the other CPU's held-out programs

Every seventh program is held out. No shape is among the default or ragged shapes of the CPU suite.
Measuring and retiming need an otherwise idle machine.
"""

import argparse
import json
import lzma
import multiprocessing
import random
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

import tilewright as tw
from benchmarks.search.training_programs import KINDS
from tilewright.primitives.schedule import scheduled_func
from tilewright.programs.files import JsonObject
from tilewright.programs.reference.checking import Reference
from tilewright.scheduler.measuring.timing import fastest_call
from tilewright.scheduler.records.database import Database
from tilewright.scheduler.search import training
from tilewright.scheduler.spaces.cpu import model_files
from tilewright.scheduler.spaces.cpu.space import CpuSpace
from tilewright.targets.cpu.target import CpuTarget

TIMINGS = Path(__file__).with_name("timings.json.xz")
TRIALS, HELD_OUT_EVERY, PASSES = 200, 7, 12
TARGETS = ("cpu", "cpu", "cpu:threads=1", "cpu", "cpu", "cpu", "cpu", "cpu:isa=sse2", "cpu")


def program_of(source: str) -> tw.Program:
    return tw.parse(source) if "\n" in source else tw.workloads.from_spec(source)


def entries() -> list[JsonObject]:
    """Returns each recorded program's source, machine, knob names and timed trials."""
    return json.loads(lzma.decompress(TIMINGS.read_bytes())) if TIMINGS.exists() else []


def measure(minutes: float) -> None:
    """Tunes new random programs for some minutes, and appends their trials to the file."""
    known, deadline = entries(), time.monotonic() + 60 * minutes
    while time.monotonic() < deadline:
        number = len(known)
        source = KINDS[number % len(KINDS)](random.Random(number))
        with tempfile.TemporaryDirectory() as folder:
            db, target = Path(folder, "tuning.db"), TARGETS[number % len(TARGETS)]
            # Evaluation needs many trials of a program, whereas training needs many programs.
            count = TRIALS // 2 if (number + 1) % HELD_OUT_EVERY else TRIALS
            result = tw.tune(program_of(source), target, trials=count, db=db, progress=False)
            with Database(db, writes=False) as database:
                ((_, machine, trials),) = training.timings_in(database)
        entry = {"source": source, "machine": machine, "names": list(trials[0][0])}
        entry["trials"] = [[list(decided.values()), float(f"{t:.4g}")] for decided, t in trials]
        known.append(entry)
        TIMINGS.write_bytes(lzma.compress(json.dumps(known).encode()))
        print(number, repr(source[:70]), len(trials), result.failures or "", flush=True)


def retimed(
    entry: JsonObject, lock: AbstractContextManager[object], barrier: threading.Barrier
) -> JsonObject:
    """Returns an entry with its trials timed again, in several passes in random order.

    The search times slow candidates only briefly, which is too noisy to evaluate a model on. Two
    processes compile at once. The barrier and the lock let only one run while it takes timings.
    """
    program, target = program_of(entry["source"]), CpuTarget.from_record(entry["machine"])
    space, values = CpuSpace(program, target), Reference(program).guarded_arguments().values
    vectors = [
        space.vector_of(dict(zip(entry["names"], row, strict=True))) for row, _ in entry["trials"]
    ]
    kernels = [target.build(program, scheduled_func(space.build(vector))) for vector in vectors]
    times, rng = [[] for _ in kernels], random.Random(0)
    barrier.wait()
    with lock:
        for _ in range(PASSES):
            for n in rng.sample(range(len(kernels)), len(kernels)):
                times[n].append(fastest_call(partial(target.time, kernels[n], values), 0.001, 2))
    barrier.wait()
    pairs = zip(entry["trials"], times, strict=True)
    return entry | {
        "trials": [[row, float(f"{sorted(t)[PASSES // 4]:.4g}")] for (row, _), t in pairs]
    }


def retime(numbers: list[int]) -> None:
    known, context = entries(), multiprocessing.get_context("spawn")
    numbers = numbers or list(range(HELD_OUT_EVERY - 1, len(known), HELD_OUT_EVERY))
    with context.Manager() as manager, context.Pool(2) as pool:
        for pair in (numbers[n : n + 2] for n in range(0, len(numbers), 2)):
            work = partial(retimed, lock=manager.Lock(), barrier=manager.Barrier(len(pair)))
            results = pool.map(work, [known[n] for n in pair], 1)
            for number, entry in zip(pair, results, strict=True):
                known[number] = entry
            TIMINGS.write_bytes(lzma.compress(json.dumps(known).encode()))


def trial_sets(are_held_out: bool, cpu: str = "") -> Iterator[training.TrialSet]:
    """Yields the trials of each held-out program, or each training one, on matching CPUs."""
    for number, entry in enumerate(entries(), 1):
        if (number % HELD_OUT_EVERY == 0) == are_held_out and cpu in entry["machine"]:
            trials = [
                (dict(zip(entry["names"], row, strict=True)), t) for row, t in entry["trials"]
            ]
            if found := training.TrialSet.of(program_of(entry["source"]), entry["machine"], trials):
                yield found


def transfer(source: str, destination: str) -> None:
    """Prints how well a model trained on one CPU ranks the held-out programs of another."""
    held_out = list(trial_sets(are_held_out=True, cpu=destination))
    for name, model in (
        (f"{source} alone", training.train(list(trial_sets(are_held_out=False, cpu=source)))),
        ("both", training.PretrainedModel.read(model_files.SHIPPED_MODEL_PATH)),
    ):
        print(f"{len(held_out)} programs on {destination}, by a model trained on {name}\n")
        print(training.format_scores(training.evaluate(held_out, model)), end="\n\n")


def evaluate(retrain: bool) -> None:
    """Prints how the model ranks the held-out programs, or, once retrained, the training ones."""
    chosen = list(trial_sets(are_held_out=not retrain))
    print(f"{sum(len(each.latencies) for each in chosen):,} trials of {len(chosen)} programs\n")
    if retrain:
        training.train(chosen).write(model_files.SHIPPED_MODEL_PATH)
    print(
        training.format_scores(
            training.evaluate(chosen, training.PretrainedModel.read(model_files.SHIPPED_MODEL_PATH))
        )
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=("measure", "retime", "train", "eval", "transfer"))
    parser.add_argument("numbers", nargs="*", type=int, help="programs to retime, not the held-out")
    parser.add_argument("--minutes", type=float, default=60, help="how long to measure")
    options = parser.parse_args()
    if options.command == "measure":
        measure(options.minutes)
    elif options.command == "retime":
        retime(options.numbers)
    elif options.command == "transfer":
        transfer("znver3", "znver4")
    else:
        evaluate(retrain=options.command == "train")


if __name__ == "__main__":
    main()
