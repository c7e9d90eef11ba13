"""Trains and evaluates the package's pretrained CPU model, and collects the timings it learns from.

    python -m benchmarks.search.pretraining COMMAND

measure     times pools of candidates for more programs, and adds them to timings.json.xz
train       writes cost_model/cpu/cpu.ubj from all the timings
costs       fits the analytic estimate's costs to the timings, and prints them
kinds       ranks each kind of program with a model that was trained without that kind
machines    ranks each CPU's programs with a model that was trained on the other CPUs
picks       tunes new programs, and times the untuned picks of such models beside the winner

Measuring and picks need an otherwise idle machine.
"""

import argparse
import json
import lzma
import multiprocessing
import statistics
import tempfile
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import astuple
from functools import partial
from pathlib import Path
from random import Random

import numpy as np
from scipy.optimize import least_squares

import tilewright as tw
from benchmarks.search import pools
from benchmarks.search.training_programs import KINDS, program_from
from tilewright.cost_model.cpu.analytic import Costs, estimate
from tilewright.cost_model.cpu.pretrained import PretrainedModel, trial_weights
from tilewright.primitives.schedule import scheduled_func
from tilewright.programs.files import JsonObject
from tilewright.programs.reference.checking import Reference
from tilewright.scheduler.measuring.timing import side_by_side
from tilewright.scheduler.search import training
from tilewright.scheduler.search.evolution import EvolutionarySearch
from tilewright.scheduler.spaces.cpu import model_files
from tilewright.scheduler.spaces.cpu.space import CpuSpace

TIMINGS = Path(__file__).with_name("timings.json.xz")
FOLDS = 4
Labelled = tuple[JsonObject, training.TrialSet]


def entries() -> list[JsonObject]:
    """Returns each program's kind, source, constants, machine, and decisions with their times."""
    return json.loads(lzma.decompress(TIMINGS.read_bytes()))


def measure(minutes: float) -> None:
    known, deadline = entries(), time.time() + 60 * minutes
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as locks, context.Pool(tw.target("cpu").cores) as pool:
        work = partial(pools.measured_entry, locks=Path(locks))
        # A number stands for a program, so a later run goes on from the highest so far.
        first = 1 + max(entry.get("number", -1) for entry in known)
        try:
            for entry in pool.imap_unordered(work, range(first, first + 10_000)):
                known.append(entry)
                print(entry["kind"], repr(entry["source"][:60]), len(entry["trials"]), flush=True)
                if time.time() > deadline:
                    return
        finally:
            TIMINGS.write_bytes(lzma.compress(json.dumps(known).encode()))


def trial_sets() -> list[Labelled]:
    found = (
        (e, training.TrialSet.of(pools.program_in(e), e["machine"], e["trials"])) for e in entries()
    )
    return [(entry, trials) for entry, trials in found if trials]


def fitted_costs(sets: Sequence[training.TrialSet]) -> Costs:
    """Minimizes the errors in the logs of times within each set, near the present costs."""
    stages = [stage for trials in sets for stage in trials.described]
    f = {name: np.concatenate([stage[name] for stage in stages]) for name in stages[0]}
    joined, latencies, numbers = training.joined(sets)
    weights, start = trial_weights(latencies, numbers), np.array(astuple(Costs()), float)

    def errors(logs: np.ndarray) -> np.ndarray:
        cycles = estimate(f, Costs(*start * np.exp(logs)))[1]
        own = np.log(np.bincount(joined.candidate_indices, cycles) / latencies)
        own -= (np.bincount(numbers, own * weights) / np.bincount(numbers, weights))[numbers]
        return np.r_[own * np.sqrt(weights), 0.6 * logs]

    found = least_squares(errors, np.zeros(len(start)), loss="soft_l1", f_scale=0.1, max_nfev=15)
    return Costs(*(float(f"{cost:.2g}") for cost in start * np.exp(found.x)))


def fold_of(kind: str) -> int:
    """Kinds that differ only in sizes or layout share a fold, so that none vouches for another."""
    relatives = {"conv_nchw": "conv_relu", "stem": "conv_relu", "depthwise_nchw": "depthwise"}
    relatives |= {"causal": "attention", "rms_norm": "layer_norm", "accumulated": "matmul"}
    relatives |= {"large_matmul": "matmul", "grouped": "conv_relu", "transposed": "conv_relu"}
    relatives |= {"small_products": "batch_matmul", "pixels": "permutation"}
    return zlib.crc32(relatives.get(kind, kind).encode()) % FOLDS


def cpu_of(entry: JsonObject) -> str:
    return entry["machine"].partition(",")[0]


def trained_without(
    sets: Sequence[Labelled], is_held_out: Callable[[JsonObject], bool]
) -> PretrainedModel:
    return training.train([trials for entry, trials in sets if not is_held_out(entry)])


def cross_validate(part_of: Callable[[JsonObject], object]) -> None:
    sets, of_pools = trial_sets(), []
    for part in sorted({part_of(entry) for entry, _ in sets}):
        model = trained_without(sets, lambda entry, part=part: part_of(entry) == part)
        held_out = [(entry, trials) for entry, trials in sets if part_of(entry) == part]
        kinds = ", ".join(sorted({entry["kind"] for entry, _ in held_out}))
        scores = training.evaluate([trials for _, trials in held_out], model)
        print(f"{part}: {len(held_out)} programs ({kinds})\n\n{training.format_scores(scores)}\n")
        # Only an entry that `measure` made has a number. The others hold the trials of a search.
        drawn = (trials for entry, trials in held_out if "number" in entry)
        of_pools += [training.evaluate([trials], model) for trials in drawn]
    for name in of_pools[0]:
        first = statistics.mean(scores[name][1] for scores in of_pools)
        print(f"First pick over all {len(of_pools)} pools, by {name}: {first:.3f}")


def picks(kinds: Sequence[str], seconds: float) -> None:
    """Prints the speed of untuned picks, as fractions of the fastest kernel that is found."""
    sets, target = trial_sets(), tw.target("cpu")
    without_fold = {
        fold: trained_without(sets, lambda entry, fold=fold: fold_of(entry["kind"]) == fold)
        for fold in set(map(fold_of, kinds))
    }
    elsewhere = trained_without(sets, lambda entry: target.machine.startswith(cpu_of(entry)))
    print("| Program | Kind held out | Machine held out | Analytic |\n" + "|---" * 4 + "|")
    rows = []
    for kind in kinds:
        program = program_from(KINDS[kind](Random(kind)))
        with tempfile.TemporaryDirectory() as folder:
            db = Path(folder, "tuning.db")
            kernels = [tw.tune(program, target, seconds=seconds, db=db, progress=False).kernel]
        for model in (without_fold[fold_of(kind)], elsewhere, None):
            space = CpuSpace(program, target, model_source=lambda model=model: model)
            (pick,) = EvolutionarySearch(space, seed=0).propose(1)
            kernels.append(target.build(program, scheduled_func(space.build(pick))))
        values = Reference(program).guarded_arguments().values
        times = side_by_side([partial(target.time, kernel, values) for kernel in kernels], 1)
        rows.append([min(times) / own for own in times[1:]])
        print(f"| {kind} | {' | '.join(f'{share:.2f}' for share in rows[-1])} |", flush=True)
    means = map(statistics.geometric_mean, np.transpose(rows))
    print(f"| Geometric mean | {' | '.join(f'{mean:.2f}' for mean in means)} |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "command", choices=("measure", "train", "costs", "kinds", "machines", "picks")
    )
    parser.add_argument("kinds", nargs="*", help="the kinds for picks; by default all")
    parser.add_argument("--minutes", type=float, default=60, help="how long to measure")
    parser.add_argument("--seconds", type=float, default=60, help="how long picks tunes each")
    options = parser.parse_args()
    if options.command == "measure":
        measure(options.minutes)
    elif options.command == "picks":
        picks(options.kinds or list(KINDS), options.seconds)
    elif options.command == "costs":
        print(fitted_costs([trials for _, trials in trial_sets()]))
    elif options.command == "train":
        sets = [trials for _, trials in trial_sets()]
        training.train(sets).write(model_files.SHIPPED_MODEL_PATH)
        print(f"{sum(len(each.latencies) for each in sets):,} trials of {len(sets)} programs")
    else:
        cross_validate(cpu_of if options.command == "machines" else lambda e: fold_of(e["kind"]))


if __name__ == "__main__":
    main()
