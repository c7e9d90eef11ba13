"""TVM's MetaSchedule as a rival in suite.py. As a script, it tunes WORKLOAD into FOLDER.

It runs with its defaults for 256 trials. Its time leaves out every import of TVM's intrinsics,
which takes most of a minute, and its kernel gets aligned inputs and a ready output.
"""

import json
import math
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import tvm

import tilewright as tw
from tilewright.programs.reference.checking import Reference
from tilewright.scheduler.measuring.timing import contest
from tilewright.scheduler.records.trials import Records
from tilewright.targets.cpu.runtime.threads import use_threads

TRIALS = 256


class Rival:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.seconds = json.loads((folder / "seconds.json").read_text())

    def call(self, inputs: list[Any], reference: Reference) -> Callable[[], None]:
        function = tvm.runtime.load_module(str(self._folder / "kernel.so"))["main"]
        output, threads = reference.arguments[-1], tw.target("cpu").threads
        tensors = list(map(tvm.runtime.tensor, [*inputs, np.zeros(output.shape, output.dtype)]))

        def call() -> None:
            use_threads(threads)
            function(*tensors)

        call()
        if fault := reference.compare({output.name: tensors[-1].numpy()}):
            sys.exit(f"MetaSchedule's kernel in {self._folder} is wrong: {fault}")
        return call


def tuned(spec: str, folder: Path) -> Rival | None:
    """None where MetaSchedule stops with an error, so that the other rows are still measured."""
    folder /= spec
    if not (folder / "seconds.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "log").open("w") as log:
            command = [sys.executable, __file__, spec, folder]
            if subprocess.run(command, stdout=log, stderr=log, check=False).returncode:
                print(f"MetaSchedule failed on {spec}: see {log.name}", file=sys.stderr)
                return None
    return Rival(folder)


def seconds_to_reach(rival: Any, program: tw.Program, target: Any, db: Path, inputs: Any) -> float:
    """From the start of our tuning to its first leader that is as fast, timed side by side."""
    seconds, best = 0.0, math.inf
    with Records(db, program, target.machine, writes=False) as records:
        for row in list(records.rows("SELECT * FROM trials ORDER BY id")):
            seconds += row["spent"]
            if (row["latency"] or math.inf) < best:
                best, trace = row["latency"], tw.Trace.from_json(row["trace"])
                kernel = tw.compile(tw.Schedule.from_trace(program, trace), target)
                ours, theirs = contest([lambda: kernel(*inputs), rival])  # noqa: B023
                if ours <= theirs:
                    return seconds
    return math.inf


def tune(spec: str, folder: Path) -> None:
    from tvm.s_tir import meta_schedule

    cpu = tw.target("cpu")
    if cpu.isa == "avx2":  # It has no intrinsic for this, so the import would only cost time.
        sys.modules["tvm.s_tir.tensor_intrin"] = ModuleType("unused")
    __import__("tvm.s_tir.tensor_intrin")
    os.environ["TVM_NUM_THREADS"] = str(cpu.threads)
    target = tvm.target.Target(
        {"kind": "llvm", "mcpu": cpu.host.llvm_cpu, "num-cores": cpu.threads}
    )

    def build(module: Any, target: Any, _: Any) -> Any:
        import tvm

        plain = tvm.s_tir.transform.RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)(module)
        return tvm.compile(plain, target=target).mod

    func, start = (
        tw.workloads.from_spec(spec).func.with_attr("global_symbol", "main"),
        time.monotonic(),
    )
    builder = meta_schedule.builder.LocalBuilder(max_workers=cpu.cores, f_build=build)
    database = meta_schedule.tune_tir(
        func, target, str(folder), TRIALS, builder=builder, num_tuning_cores=cpu.cores, seed=0
    )
    seconds = time.monotonic() - start
    best = meta_schedule.tir_integration.compile_tir(database, func, target)
    build(best.mod, target, None).export_library(str(folder / "kernel.so"))
    (folder / "seconds.json").write_text(json.dumps(seconds))


if __name__ == "__main__":
    tune(sys.argv[1], Path(sys.argv[2]))
