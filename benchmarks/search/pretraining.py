"""The package's pretrained model, and the timings that it learns from.

python pretraining.py measure    tune more programs, and add their trials to timings.json.xz
python pretraining.py retime     time the held-out programs' trials again, with care
python pretraining.py train      write cost_model/cpu.ubj from all but the held-out programs
python pretraining.py eval       rank the held-out programs
python pretraining.py transfer   train on one CPU alone, and rank the other's held-out programs

No shape is one of the suite's, or of its ragged set. Nothing else should run while it measures.
"""

import argparse
import json
import lzma
import multiprocessing
import random
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import tilewright as tw
from benchmarks.search.training_programs import KINDS
from tilewright.primitives.schedule import function_of
from tilewright.programs.reference.checking import Reference
from tilewright.scheduler.measuring import local_workers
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


def entries() -> list[dict]:
    return json.loads(lzma.decompress(TIMINGS.read_bytes())) if TIMINGS.exists() else []


def measure(minutes: float) -> None:
    known, deadline = entries(), time.monotonic() + 60 * minutes
    local_workers.keep_workers()
    while time.monotonic() < deadline:
        number = len(known)
        source = KINDS[number % len(KINDS)](random.Random(number))
        with tempfile.TemporaryDirectory() as folder:
            db, target = Path(folder, "tuning.db"), TARGETS[number % len(TARGETS)]
            # Judging needs large pools, and training many programs.
            count = TRIALS // 2 if (number + 1) % HELD_OUT_EVERY else TRIALS
            result = tw.tune(program_of(source), target, trials=count, db=db, progress=False)
            with Database(db, writes=False) as database:
                ((_, machine, trials),) = training.timings_in(database)
        entry = {"source": source, "machine": machine, "names": list(trials[0][0])}
        entry["trials"] = [[list(decided.values()), float(f"{t:.4g}")] for decided, t in trials]
        known.append(entry)
        TIMINGS.write_bytes(lzma.compress(json.dumps(known).encode()))
        print(number, repr(source[:70]), len(trials), result.failures or "", flush=True)


def retimed(entry: dict, turn: Any, all_compiled: Any) -> dict:
    """A search gives a slow candidate a moment or two. Here all take turns in shuffled passes."""
    program, target = program_of(entry["source"]), CpuTarget.as_on(entry["machine"])
    space, values = CpuSpace(program, target), Reference(program).specimen().values
    vectors = [
        space.vector_of(dict(zip(entry["names"], row, strict=True))) for row, _ in entry["trials"]
    ]
    kernels = [target.build(program, function_of(space.build(vector))) for vector in vectors]
    times, rng = [[] for _ in kernels], random.Random(0)
    all_compiled.wait()
    with turn:
        for _ in range(PASSES):
            for n in rng.sample(range(len(kernels)), len(kernels)):
                times[n].append(fastest_call(partial(target.time, kernels[n], values), 0.001, 2))
    all_compiled.wait()
    pairs = zip(entry["trials"], times, strict=True)
    return entry | {
        "trials": [[row, float(f"{sorted(t)[PASSES // 4]:.4g}")] for (row, _), t in pairs]
    }


def retime(numbers: list[int]) -> None:
    known, context = entries(), multiprocessing.get_context("spawn")
    numbers = numbers or list(range(HELD_OUT_EVERY - 1, len(known), HELD_OUT_EVERY))
    with context.Manager() as manager, context.Pool(2) as pool:
        for pair in (numbers[n : n + 2] for n in range(0, len(numbers), 2)):
            work = partial(retimed, turn=manager.Lock(), all_compiled=manager.Barrier(len(pair)))
            for number, entry in zip(
                pair, pool.map(work, [known[n] for n in pair], 1), strict=True
            ):
                known[number] = entry
            TIMINGS.write_bytes(lzma.compress(json.dumps(known).encode()))


def pools(are_held_out: bool, cpu: str = "") -> Iterator[training.TrialSet]:
    for number, entry in enumerate(entries(), 1):
        if (number % HELD_OUT_EVERY == 0) == are_held_out and cpu in entry["machine"]:
            trials = [
                (dict(zip(entry["names"], row, strict=True)), t) for row, t in entry["trials"]
            ]
            if pool := training.TrialSet.of(program_of(entry["source"]), entry["machine"], trials):
                yield pool


def transfer(source: str, destination: str) -> None:
    held_out = list(pools(are_held_out=True, cpu=destination))
    for name, model in (
        (f"{source} alone", training.train(list(pools(are_held_out=False, cpu=source)))),
        ("both", training.Model.read(model_files.SHIPPED)),
    ):
        print(f"{len(held_out)} programs on {destination}, by a model trained on {name}\n")
        print(training.table(training.evaluate(held_out, model)), end="\n\n")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=("measure", "retime", "train", "eval", "transfer"))
    parser.add_argument("numbers", nargs="*", type=int, help="other programs to retime")
    parser.add_argument("--minutes", type=float, default=60, help="for measuring")
    options = parser.parse_args()
    if options.command == "measure":
        measure(options.minutes)
        return
    if options.command == "retime":
        retime(options.numbers)
        return
    if options.command == "transfer":
        transfer("znver3", "znver4")
        return
    chosen = list(pools(are_held_out=options.command == "eval"))
    print(f"{sum(len(pool.latencies) for pool in chosen):,} trials of {len(chosen)} programs\n")
    if options.command == "train":
        training.train(chosen).write(model_files.SHIPPED)
    print(training.table(training.evaluate(chosen, training.Model.read(model_files.SHIPPED))))


if __name__ == "__main__":
    main()
