"""Trains the GPU cost model, and judges it on public timings that it has not seen.

    python -m benchmarks.gpu.cost_model COMMAND GEMM_CSV

train    overwrites the package's model, from the public timings and from `benchmarks/gpu/timings/`
eval     trains on half the tilings of one architecture, and ranks the other half on the other one

A score is the best time of all the held-out tilings, over the best among those picked. The search
measures eight at a time, and retrains its ranker on them, as tuning does.
"""

import argparse
import subprocess
import sys
import types
import zlib
from pathlib import Path

import numpy as np

from benchmarks.gpu import device_trip, public_timings
from benchmarks.gpu.public_timings import DeviceTimings
from benchmarks.releases import ROOT
from tilewright.cost_model.cpu.pretrained import StageFeatures
from tilewright.cost_model.gpu import analytic
from tilewright.cost_model.gpu.pretrained import GpuModel
from tilewright.cost_model.ranker import Ranker
from tilewright.scheduler.search.training import TrialSet, joined
from tilewright.scheduler.spaces.gpu.model_files import SHIPPED_MODEL_PATH

_TRIALS, _BATCH, _SEEDS = 50, 8, 3
_FORMULA_REVISION = "3c008f0"
"""The last revision that ranked GPU candidates by a formula alone."""


def _part(trials: TrialSet, is_kept: np.ndarray) -> TrialSet:
    features = {name: column[is_kept] for name, column in trials.stages.features.items()}
    stages = StageFeatures(features, trials.stages.cycles[is_kept], np.arange(is_kept.sum()))
    return TrialSet(stages, trials.latencies[is_kept], ())


def _is_held_out(device: DeviceTimings) -> np.ndarray:
    """A tiling is in the same half on every device."""
    return np.array(
        [zlib.crc32(str(row).encode()) >> 16 & 1 for row in device.tilings.tolist()], bool
    )


def _formula_estimates(device: DeviceTimings) -> np.ndarray:
    show = ["git", "show", f"{_FORMULA_REVISION}:cost_model/gpu.py"]
    old = sys.modules["formula"] = types.ModuleType("formula")
    old.__package__ = "tilewright.cost_model"
    exec(subprocess.check_output(show, cwd=ROOT), vars(old))
    mappings = old.Mappings(
        **{k: getattr(device.mappings, k) for k in old.Mappings.__annotations__}
    )
    gpu = old.GpuHardware(False, 32, 48 << 10, 1)
    return old.cycles(device.stage, old.describe(device.stage, mappings, gpu), gpu)


def _searched(trials: TrialSet, estimates: np.ndarray, seed: int) -> np.ndarray:
    """Returns the candidates in the order in which a search measures them."""
    names, rng = list(trials.stages.features), np.random.default_rng(seed)
    matrix, trends = trials.stages.matrix(names), [analytic.TRENDS.get(name, 0) for name in names]
    scores, measured = -np.log(estimates), np.zeros(0, int)
    while len(measured) < _TRIALS:
        scores = scores + 1e-6 * rng.random(len(scores))
        scores[measured] = -np.inf
        measured = np.r_[measured, np.argsort(-scores)[:_BATCH]]
        known = matrix[measured], estimates[measured], trials.latencies[measured]
        scores = Ranker(*known, trends, seed).scores(matrix, estimates).astype(float)
    return measured[:_TRIALS]


def _scores(trials: TrialSet, orders: list[np.ndarray]) -> str:
    best = trials.latencies.min()
    means = (np.mean([best / trials.latencies[o[:n]].min() for o in orders]) for n in (1, _TRIALS))
    return " / ".join(f"{mean:.2f}" for mean in means)


def evaluate(devices: list[DeviceTimings]) -> None:
    print(f"Each cell has the score of the first pick / of {_TRIALS} trials.\n")
    print(f"| Held out | Model | Analytic estimate | Former formula | Random |\n{'|---' * 5}|")
    for architecture in dict.fromkeys(device.architecture for device in devices):
        seen = [
            _part(d.trials, ~_is_held_out(d)) for d in devices if d.architecture != architecture
        ]
        model = GpuModel.trained(*joined(seen), is_software=False)
        for device in (device for device in devices if device.architecture == architecture):
            trials, rng = (
                _part(device.trials, held_out := _is_held_out(device)),
                np.random.default_rng(0),
            )
            priors = (
                trials.estimates(model),
                trials.estimates(None),
                _formula_estimates(device)[held_out],
            )
            orders = [
                [_searched(trials, prior, seed) for seed in range(_SEEDS)] for prior in priors
            ]
            orders.append([rng.choice(len(trials.latencies), _TRIALS, False) for _ in range(1000)])
            print(f"| {device.name} | {' | '.join(_scores(trials, own) for own in orders)} |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=("train", "eval"))
    parser.add_argument("public", type=Path, metavar="GEMM_CSV")
    options = parser.parse_args()
    devices = list(public_timings.read(options.public))
    if options.command == "eval":
        evaluate(devices)
        return
    trial_sets = [*(device.trials for device in devices), *device_trip.kept_trial_sets()]
    GpuModel.trained(*joined(trial_sets), is_software=False).write(SHIPPED_MODEL_PATH)
    print(f"Trained on {sum(len(trials.latencies) for trials in trial_sets):,} timings.")


if __name__ == "__main__":
    main()
