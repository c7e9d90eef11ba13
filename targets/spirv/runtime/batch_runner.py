"""Checking and timing a folder of candidates, on a machine that has only NumPy and Vulkan.

Each candidate runs in a process of its own, so that a hang or a lost device costs only one trial.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from tilewright.programs.dtypes import Array, numpy_type
from tilewright.programs.errors import Error
from tilewright.programs.files import JsonObject, read_json

from ...runtime.manifest import Manifest
from . import driver
from .arrays import upload
from .dispatch_plan import read_plan
from .kernel import VulkanKernel

FORMAT_VERSION = 1
BATCH, RESULTS, DATA = "batch.json", "results.json", "data.npz"
_TIMEOUT_SECONDS = 120
_TIMING_SECONDS = 0.2


def _run_trial(folder: Path, number: int, device_index: int | None) -> JsonObject:
    """Check one candidate against the reference results, time it, and return its outcome."""
    plan = read_plan(Manifest(folder / str(number)))
    data = np.load(folder / DATA, allow_pickle=False)
    try:
        device = driver.find_device(plan.needs, device_index)
        kernel = VulkanKernel(plan, lambda: device)
        kernel._prepare_first_call()
    except Error as error:
        return {"status": "compile", "message": str(error)}

    def stored(name: str, n: int, dtype: str | None = None) -> Array:
        """Return one of the arrays that are saved for an argument. The file holds raw bytes."""
        argument = plan.arguments[n]
        return data[f"{name}{n}"].view(numpy_type(dtype or argument.dtype)).reshape(argument.shape)

    resident = [
        stored("value", n).item() if a.role == "scalar" else upload(device, stored("value", n))
        for n, a in enumerate(plan.arguments)
    ]
    kernel(*resident)
    for n, argument in enumerate(plan.arguments):
        if argument.is_written:
            # An element is right if it lies within its bounds, or if its value is unconstrained.
            result = resident[n].numpy()
            is_within = (stored("low", n) <= result) & (result <= stored("high", n))
            if wrong := int(np.sum(~(is_within | stored("free", n, "bool")))):
                return {
                    "status": "wrong",
                    "message": f"{wrong:,} elements of {argument.name} differ",
                }
    deadline, timings = time.monotonic() + _TIMING_SECONDS, list[float]()
    while len(timings) < 3 or time.monotonic() < deadline:
        kernel(*resident)
        timings.append(kernel.seconds)
    return {"status": "ok", "latency": statistics.median(timings), "message": device.identity}


def _run_in_subprocess(folder: Path, number: int) -> JsonObject:
    """Return the outcome of one trial in a new process, which may also crash or time out."""
    command = [sys.executable, str(folder), *sys.argv[1:], "--only", str(number)]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        return {"status": "timeout", "message": "the kernel did not end in time"}
    if done.returncode:
        return {"status": "crash", "message": done.stderr.strip().rpartition("\n")[2]}
    return dict(json.loads(done.stdout.splitlines()[-1]))


def main(folder: Path) -> None:
    """Run the batch in a folder. The results file is rewritten after each trial."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=int, help="its number; by default the first that fits")
    parser.add_argument("--only", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    try:
        if options.only is not None:
            print(json.dumps(_run_trial(folder, options.only, options.device)))
            return
        batch = read_json(folder / BATCH, "tilewright batch", FORMAT_VERSION)
        driver.devices()
    except Error as error:
        parser.exit(2, f"{error}\n")
    results = {"format": "tilewright results", "version": FORMAT_VERSION, "batch": batch["id"]}
    outcomes = []
    for number in range(len(batch["candidates"])):
        outcomes.append(_run_in_subprocess(folder, number))
        print(number, *outcomes[-1].values(), flush=True)
        (folder / RESULTS).write_text(json.dumps({**results, "outcomes": outcomes}, indent=1))
