"""Reads the FAIR Benchmark Hub's timings of CLBlast's matmul as candidates of our cost model.

The file (doi:10.5281/zenodo.15364124) is a CSV with one row for each tiling on each of four NVIDIA
GPUs, of a float32 4096³ product whose operands both have the reduction as their outer dimension.
"""

import csv
import gzip
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

import tilewright as tw
from tilewright.cost_model.cpu.pretrained import StageFeatures
from tilewright.cost_model.gpu import analytic, features
from tilewright.cost_model.gpu.hardware import GpuHardware
from tilewright.cost_model.gpu.mappings import Mappings
from tilewright.scheduler.search.training import TrialSet
from tilewright.scheduler.spaces.stages import Stage
from tilewright.scheduler.spaces.structures import structures_of

_PRODUCT = """
@T.prim_func
def main(A: T.Buffer((4096, 4096)), B: T.Buffer((4096, 4096)), C: T.Buffer((4096, 4096))):
    for n, m, k in T.grid(4096, 4096, 4096):
        with T.block("product"):
            vn, vm, vk = T.axis.remap("SSR", [n, m, k])
            with T.init():
                C[vn, vm] = 0.0
            C[vn, vm] += A[vk, vm] * B[vk, vn]
"""
_TURING = {"lanes": 64, "float64_lanes": 2, "threads": 1024, "shared_bytes": 64 << 10}
_AMPERE = {"lanes": 128, "float64_lanes": 2, "threads": 1536, "shared_bytes": 100 << 10}
_DEVICES = {
    "2080 Ti": ("Turing", {**_TURING, "cores": 68, "bytes_per_cycle": 400}),
    "TITAN RTX": ("Turing", {**_TURING, "cores": 72, "bytes_per_cycle": 380}),
    "3090": ("Ampere", {**_AMPERE, "cores": 82, "bytes_per_cycle": 550}),
    "3060": ("Ampere", {**_AMPERE, "cores": 30, "bytes_per_cycle": 200}),
}
"""By a part of its name, each device's architecture and hardware."""
_UNROLL = 2
"""The file does not say how far the reduction is unrolled. This is CLBlast's usual setting."""


@dataclass(frozen=True)
class DeviceTimings:
    name: str
    architecture: str
    stage: Stage
    tilings: np.ndarray
    """``[candidate, parameter]``, as in the file."""
    mappings: Mappings
    trials: TrialSet


def _mappings(stage: Stage, t: dict[str, np.ndarray]) -> Mappings:
    ones = np.ones_like(t["MWG"])
    direct = Mappings.direct(
        stage,
        mode=0 * ones,
        x_axis=ones,
        y_axis=0 * ones,
        threads_x=t["MDIMC"],
        threads_y=t["NDIMC"],
        columns=t["MWG"] // t["MDIMC"],
        rows=t["NWG"] // t["NDIMC"],
        unroll=_UNROLL * ones,
    )
    return replace(
        direct,
        width_x=t["VWM"],
        width_y=t["VWN"],
        depth=t["KWG"],
        staged=np.column_stack([t["SA"], t["SB"], 0 * ones]),
        fill_lanes=np.column_stack([t["MDIMA"], t["NDIMB"], ones]),
    )


def read(path: Path) -> Iterator[DeviceTimings]:
    rows = defaultdict[str, list[dict[str, str]]](list)
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        for row in csv.DictReader(file):
            rows[row.pop("device")].append(row)
    (stage,) = structures_of(tw.parse(_PRODUCT), [], has_inner_stages=False)[0].stages
    for name, own in rows.items():
        latencies = np.array([float(row.pop("ms")) for row in own]) / 1e3
        tilings = {key: np.array([int(row[key]) for row in own]) for key in own[0]}
        architecture, hardware = next(entry for part, entry in _DEVICES.items() if part in name)
        gpu, mappings = GpuHardware(False, 32, 1, **hardware), _mappings(stage, tilings)
        described = analytic.estimate(stage, features.describe(stage, mappings, gpu), gpu)
        trials = TrialSet(StageFeatures(*described, np.arange(len(own))), latencies, ())
        table = np.column_stack(list(tilings.values()))
        yield DeviceTimings(name, architecture, stage, table, mappings, trials)
