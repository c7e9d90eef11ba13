"""The package's pretrained model, and the timings that it learns from.

python pretraining.py measure    tune more programs, and add their trials to timings.json.xz
python pretraining.py train      write cost_model/cpu.ubj from all but the held-out programs
python pretraining.py eval       rank the held-out programs

No shape is one of the suite's, or of its ragged set. Nothing else should run while it measures.
"""

import argparse
import json
import lzma
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from training_programs import KINDS

import tilewright as tw
from tilewright.scheduler import models, training
from tilewright.scheduler.database import Database

TIMINGS = Path(__file__).with_name("timings.json.xz")
TRIALS, HELD_OUT_EVERY = 200, 7
TARGETS = ("cpu", "cpu", "cpu:threads=1", "cpu", "cpu", "cpu", "cpu", "cpu:isa=sse2", "cpu")


def program_of(source: str) -> tw.Program:
    return tw.parse(source) if "\n" in source else tw.workloads.from_spec(source)


def entries() -> list[dict]:
    return json.loads(lzma.decompress(TIMINGS.read_bytes())) if TIMINGS.exists() else []


def measure(minutes: float) -> None:
    known, deadline = entries(), time.monotonic() + 60 * minutes
    while time.monotonic() < deadline:
        number = len(known)
        source = KINDS[number % len(KINDS)](random.Random(number))
        with tempfile.TemporaryDirectory() as folder:
            db, target = Path(folder, "tuning.db"), TARGETS[number % len(TARGETS)]
            result = tw.tune(program_of(source), target, trials=TRIALS, db=db, progress=False)
            with Database(db, writes=False) as database:
                ((_, machine, trials),) = training.timings_in(database)
        entry = {"source": source, "machine": machine, "names": list(trials[0][0])}
        entry["trials"] = [[list(decided.values()), float(f"{t:.4g}")] for decided, t in trials]
        known.append(entry)
        TIMINGS.write_bytes(lzma.compress(json.dumps(known).encode()))
        print(number, repr(source[:70]), len(trials), result.failures or "", flush=True)


def pools(are_held_out: bool) -> Iterator[training.Pool]:
    for number, entry in enumerate(entries(), 1):
        if (number % HELD_OUT_EVERY == 0) == are_held_out:
            trials = [
                (dict(zip(entry["names"], row, strict=True)), t) for row, t in entry["trials"]
            ]
            if pool := training.Pool.of(program_of(entry["source"]), entry["machine"], trials):
                yield pool


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=("measure", "train", "eval"))
    parser.add_argument("--minutes", type=float, default=60, help="for measuring")
    options = parser.parse_args()
    if options.command == "measure":
        measure(options.minutes)
        return
    chosen = list(pools(are_held_out=options.command == "eval"))
    print(f"{sum(len(pool.latencies) for pool in chosen):,} trials of {len(chosen)} programs\n")
    if options.command == "train":
        training.train(chosen).write(models.SHIPPED)
    print(training.table(training.evaluate(chosen, training.Model.read(models.SHIPPED))))


if __name__ == "__main__":
    main()
