"""Checks and times a folder of candidates beside PyTorch, and writes timings.json.xz in it.

`benchmarks.gpu.device_trip prepare` makes this the folder's `__main__.py`. Each candidate is
compared with PyTorch's result in float64. Both sides work on arrays that stay on the device, and
are timed by its clock, with TF32 off. Each workload runs in a process of its own, which is started
again after a candidate that ends it.
"""

import argparse
import json
import lzma
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from runtime.programs.catalogue.library_calls import calls_of
from runtime.programs.errors import TargetError
from runtime.targets.runtime.manifest import Manifest
from runtime.targets.spirv.runtime import driver
from runtime.targets.spirv.runtime.arrays import upload
from runtime.targets.spirv.runtime.kernel import loaded

FOLDER = Path(__file__).parent
_TOLERANCES = {"float16": 2e-3, "float32": 2e-5, "float64": 1e-12, "int32": 0}
"""The error allowed for each output type, as a fraction of the largest expected value."""
_SECONDS_FOR_A_CANDIDATE, _SECONDS_TO_FINISH = 0.03, 20
Timer = Callable[[], float]


def _library_timer(call: Callable[[], object]) -> Timer:
    """Replays a PyTorch call from a CUDA graph. With no CUDA, it takes the wall clock."""
    import torch

    def by_the_clock() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    call()
    if not torch.cuda.is_available():
        return by_the_clock
    graph, calls = torch.cuda.CUDAGraph(), 5
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with torch.cuda.graph(graph):
        for _ in range(calls):
            call()

    def timer() -> float:
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / calls

    return timer


def _median(timer: Timer) -> float:
    deadline, timings = time.monotonic() + _SECONDS_FOR_A_CANDIDATE, [timer(), timer(), timer()]
    while len(timings) < 25 and time.monotonic() < deadline:
        timings.append(timer())
    return statistics.median(timings)


class _Workload:
    def __init__(self, spec: str, folder: Path) -> None:
        import torch

        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.benchmark = True
        self._folder, self._device = folder, driver.devices()[0]
        self._to_torch = partial(
            torch.as_tensor, device="cuda" if torch.cuda.is_available() else "cpu"
        )
        *inputs, output = Manifest(folder / "0")["arguments"]
        rng, self._tolerance = np.random.default_rng(0), _TOLERANCES[output["dtype"]]
        scales = (127 if "int" in a["dtype"] else 1 for a in inputs)
        arrays = [
            (rng.uniform(-n, n, a["shape"])).astype(a["dtype"])
            for a, n in zip(inputs, scales, strict=True)
        ]
        tensors, library = (
            list(map(self._to_torch, arrays)),
            partial(calls_of, "torch", spec.partition(":")[0], {}),
        )
        self._expected = library([t.double() if t.is_floating_point() else t for t in tensors])[
            "torch"
        ]()
        self.library = _library_timer(library(tensors)["torch"])
        self._poison = np.full(
            output["shape"], -1 if "int" in output["dtype"] else np.nan, output["dtype"]
        )
        self._resident = [upload(self._device, array) for array in (*arrays, self._poison)]

    def load(self, number: int) -> object:
        """Returns a candidate's kernel, or the error with which the driver refused it."""
        try:
            return loaded(Manifest(self._folder / str(number)), 0)
        except TargetError as error:
            return error

    def timer(self, kernel) -> Timer:
        return lambda: (kernel(*self._resident), kernel.seconds)[1]

    def outcome(self, kernel) -> dict[str, object]:
        if isinstance(kernel, TargetError):
            return {"status": "compile", "message": str(kernel)}
        self._resident[-1].write(self._poison)
        kernel(*self._resident)
        error = (self._to_torch(self._resident[-1].numpy()) - self._expected).abs().max()
        if not error <= self._tolerance * self._expected.abs().max():
            return {"status": "wrong", "message": f"an element is off by {float(error):g}"}
        return {
            "status": "ok",
            "latency": _median(self.timer(kernel)),
            "message": self._device.identity,
        }


def _read_outcomes(folder: Path) -> list[dict]:
    return list(map(json.loads, (folder / "outcomes.jsonl").read_text().splitlines()))


def _append_outcome(folder: Path, outcome: dict[str, object]) -> None:
    with (folder / "outcomes.jsonl").open("a") as file:
        print(json.dumps(outcome), file=file)


def _measure(spec: str, folder: Path, deadline: float) -> None:
    """Measures the candidates that have no outcome yet, and then the best beside PyTorch."""
    workload, count = (
        _Workload(spec, folder),
        len(json.loads((folder / "batch.json").read_text())["candidates"]),
    )
    (folder / "started").touch()
    # The driver takes up to a second to compile each, but does several at once.
    with ThreadPoolExecutor(width := os.cpu_count() or 1) as pool:
        for first in range(len(_read_outcomes(folder)), count, width):
            if first and time.time() > deadline:
                break
            for kernel in list(pool.map(workload.load, range(first, min(first + width, count)))):
                _append_outcome(folder, workload.outcome(kernel))
    timed = {n: o["latency"] for n, o in enumerate(_read_outcomes(folder)) if o["status"] == "ok"}
    if timed:
        timers = [workload.timer(workload.load(n)) for n in (min(timed), min(timed, key=timed.get))]
        rounds = [[_median(timer) for timer in (*timers, workload.library)] for _ in range(5)]
        (folder / "beside.json").write_text(json.dumps(np.median(rounds, axis=0).tolist()))


def _run_workload(number: int, spec: str, deadline: float) -> dict[str, object]:
    with (
        tempfile.TemporaryDirectory() as scratch,
        tarfile.open(FOLDER / f"{number}.tar.xz") as archive,
    ):
        archive.extractall(folder := Path(scratch), filter="data")
        (folder / "outcomes.jsonl").touch()
        batch = json.loads((folder / "batch.json").read_text())
        command = [sys.executable, str(FOLDER), "--measure", spec, scratch, str(deadline)]
        environment = {**os.environ, "TILEWRIGHT_VULKAN_TIMEOUT": "10", "TILEWRIGHT_CACHE_MB": "0"}
        while True:
            failure, limit = "timeout", max(deadline - time.time(), 0) + _SECONDS_TO_FINISH
            with suppress(subprocess.TimeoutExpired):
                status = subprocess.run(
                    command, env=environment, timeout=limit, check=False
                ).returncode
                failure = "crash" * bool(status)
            is_started = (folder / "started").exists()
            if (
                not failure
                or not is_started
                or len(_read_outcomes(folder)) == len(batch["candidates"])
            ):
                break
            _append_outcome(folder, {"status": failure, "message": "its process did not end well"})
            (folder / "started").unlink()
            if time.time() > deadline + _SECONDS_TO_FINISH:
                break
        beside = (
            json.loads((folder / "beside.json").read_text())
            if (folder / "beside.json").exists()
            else None
        )
        return {"batch": batch, "outcomes": _read_outcomes(folder), "beside": beside}


def _row(spec: str, found: dict) -> str:
    statuses = [outcome["status"] for outcome in found["outcomes"]]
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses))
    cells = [""] * 4
    if found["beside"]:
        first, best, theirs = found["beside"]
        cells = [
            f"{best * 1e6:,.1f} µs",
            f"{theirs * 1e6:,.1f} µs",
            *(f"{theirs / t:.2f}" for t in (best, first)),
        ]
    return f"| `{spec}` | {' | '.join(cells)} | {counts} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=520, help="for all the workloads")
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    options, trip = parser.parse_args(), json.loads((FOLDER / "trip.json").read_text())
    if options.measure:
        _measure(options.measure[0], Path(options.measure[1]), float(options.measure[2]))
        return
    end, specs, device = time.time() + options.seconds, trip["workloads"], driver.devices()[0]
    about = {"device": device.identity, "is_software": device.profile.kind == "cpu"}
    about |= {"profile": trip["profile"], "date": time.strftime("%Y-%m-%d %H:%M")}
    columns = "Ours", "PyTorch", "Speed ratio", "Of the first candidate", "Candidates"
    lines, found = [f"| Workload | {' | '.join(columns)} |", f"{'|---' * 6}|"], {}
    print(device.identity, *lines, sep="\n")
    for number, spec in enumerate(specs):
        share = (end - time.time()) / (len(specs) - number)
        found[spec] = _run_workload(number, spec, time.time() + share)
        lines.append(_row(spec, found[spec]))
        print(lines[-1], flush=True)
        # The file is whole after each workload, in case the device is taken away.
        content = json.dumps({**about, "table": "\n".join(lines), "workloads": found})
        (FOLDER / "timings.json.xz").write_bytes(lzma.compress(content.encode(), preset=1))


if __name__ == "__main__":
    main()
