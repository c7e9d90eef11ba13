"""Checking and timing a folder of candidates, on a machine with NumPy and Vulkan alone.

Each runs in a process of its own, so that a hang or a lost device costs one trial.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.programs.dtypes import numpy_type
from tilewright.programs.errors import Error
from tilewright.programs.files import read_json

from ...runtime.manifest import Export
from . import driver
from .arrays import upload
from .dispatch_plan import read_plan
from .kernel import VulkanKernel

FORMAT_VERSION = 1
BATCH, RESULTS, DATA = "batch.json", "results.json", "data.npz"
_SECONDS_UNTIL_A_HANG = 120
_SECONDS_OF_TIMING = 0.2


def _trial(folder: Path, number: int, index: int | None) -> dict[str, Any]:
    plan = read_plan(Export(folder / str(number)))
    data = np.load(folder / DATA, allow_pickle=False)
    try:
        device = driver.covering(plan.needs, index)
        kernel = VulkanKernel(plan, lambda: device)
        kernel.load()
    except Error as error:
        return {"status": "compile", "message": str(error)}

    def stored(key: str, dtype: str, shape: Any) -> Any:
        return data[key].view(numpy_type(dtype)).reshape(shape)

    values = [stored(f"value{n}", a.dtype, a.shape) for n, a in enumerate(plan.arguments)]
    resident = [
        value.item() if argument.role == "scalar" else upload(device, value)
        for argument, value in zip(plan.arguments, values, strict=True)
    ]
    kernel(*resident)
    for n, argument in enumerate(plan.arguments):
        if argument.is_written:
            low, high = (
                stored(f"{end}{n}", argument.dtype, argument.shape) for end in ("low", "high")
            )
            got, is_free = resident[n].numpy(), stored(f"free{n}", "bool", argument.shape)
            if wrong := int(np.sum(~(((low <= got) & (got <= high)) | is_free))):
                return {"status": "wrong", "message": f"{wrong:,} cells of {argument.name} differ"}
    deadline, timings = time.monotonic() + _SECONDS_OF_TIMING, list[float]()
    while len(timings) < 3 or time.monotonic() < deadline:
        kernel(*resident)
        timings.append(kernel.seconds)
    return {"status": "ok", "latency": statistics.median(timings), "message": device.identity}


def _in_a_process(folder: Path, number: int) -> dict[str, Any]:
    command = [sys.executable, str(folder), *sys.argv[1:], "--only", str(number)]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=_SECONDS_UNTIL_A_HANG, check=False
        )
    except subprocess.TimeoutExpired:
        return {"status": "timeout", "message": "the kernel did not end in time"}
    if done.returncode:
        return {"status": "crash", "message": done.stderr.strip().rpartition("\n")[2]}
    return dict(json.loads(done.stdout.splitlines()[-1]))


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=int, help="its number; by default the first that fits")
    parser.add_argument("--only", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    try:
        if options.only is not None:
            print(json.dumps(_trial(folder, options.only, options.device)))
            return
        batch = read_json(folder / BATCH, "tilewright batch", FORMAT_VERSION)
        driver.devices()
    except Error as error:
        parser.exit(2, f"{error}\n")
    results = {"format": "tilewright results", "version": FORMAT_VERSION, "batch": batch["id"]}
    outcomes = []
    for number in range(len(batch["candidates"])):
        outcomes.append(_in_a_process(folder, number))
        print(number, *outcomes[-1].values(), flush=True)
        (folder / RESULTS).write_text(json.dumps({**results, "outcomes": outcomes}, indent=1))
