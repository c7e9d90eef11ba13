"""TVM's MetaSchedule as a baseline for suite.py, which runs this file with WORKLOAD and FOLDER.

MetaSchedule runs with its defaults for 256 trials. Its tuning time leaves out the import of TVM's
tensor intrinsics, which takes most of a minute. Its kernel gets aligned inputs and a preallocated
output.
"""

import json
import math
import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType

import numpy as np
import tvm

import tilewright as tw
from tilewright.programs.dtypes import Array
from tilewright.programs.reference.checking import Reference
from tilewright.scheduler.measuring.timing import median_turns
from tilewright.scheduler.records.trials import Records
from tilewright.targets.base import Target
from tilewright.targets.cpu.runtime.cores import allowed_cpus, on_allowed_cpus

TRIALS = 256
_ONE_CORE_EACH = -2


def configure_tvm_pool(threads: int) -> None:
    """Gives TVM's pool as many threads as ours, and as short a spin. It would take half as many."""
    os.environ.setdefault("TVM_THREAD_POOL_SPIN_COUNT", "3000")
    configure = tvm.get_global_func("runtime.config_threadpool")
    with on_allowed_cpus():  # TVM pins the caller, and leaving this block undoes that.
        configure(_ONE_CORE_EACH, threads, list(map(str, allowed_cpus())))


class MetaScheduleBaseline:
    """The kernel that MetaSchedule left in a folder, and the seconds that its tuning took."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.seconds = json.loads((folder / "seconds.json").read_text())

    def checked_call(self, inputs: list[Array], reference: Reference) -> Callable[[], None]:
        """Returns a call of the kernel on ``inputs``. Exits if its results are wrong."""
        function = tvm.runtime.load_module(str(self._folder / "kernel.so"))["main"]
        output, threads = reference.arguments[-1], tw.target("cpu").threads
        tensors = list(map(tvm.runtime.tensor, [*inputs, np.zeros(output.shape, output.dtype)]))

        configure_tvm_pool(threads)
        call = partial(function, *tensors)
        call()
        if fault := reference.compare({output.name: tensors[-1].numpy()}):
            sys.exit(f"MetaSchedule's kernel in {self._folder} is wrong: {fault}")
        return call


def tuned_baseline(spec: str, folder: Path) -> MetaScheduleBaseline | None:
    """Tunes a workload in a new process, unless the folder already has its kernel.

    Returns None if MetaSchedule stops with an error, so that the other rows are still measured.
    """
    folder /= spec
    if not (folder / "seconds.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "log").open("w") as log:
            command = [sys.executable, __file__, spec, folder]
            if subprocess.run(command, stdout=log, stderr=log, check=False).returncode:
                print(f"MetaSchedule failed on {spec}: see {log.name}", file=sys.stderr)
                return None
    return MetaScheduleBaseline(folder)


def seconds_to_reach(
    baseline: Callable[[], None], program: tw.Program, target: Target, db: Path, inputs: list[Array]
) -> float:
    """Returns how long our tuning took to find a kernel as fast as ``baseline``.

    Each trial that was the best so far is compiled again, and timed side by side with it.
    """
    seconds, best = 0.0, math.inf
    with Records(db, program, target.machine, writes=False) as records:
        for row in list(records.rows("SELECT * FROM trials ORDER BY id")):
            seconds += row["spent"]
            if (row["latency"] or math.inf) < best:
                best, trace = row["latency"], tw.Trace.from_json(row["trace"])
                kernel = tw.compile(tw.Schedule.from_trace(program, trace), target)
                ours, theirs = median_turns([lambda: kernel(*inputs), baseline])  # noqa: B023
                if ours <= theirs:
                    return seconds
    return math.inf


def tune(spec: str, folder: Path) -> None:
    from tvm.s_tir import meta_schedule

    cpu = tw.target("cpu")
    if cpu.isa == "avx2":  # TVM has no tensor intrinsic for AVX2, so the slow import is skipped.
        sys.modules["tvm.s_tir.tensor_intrin"] = ModuleType("unused")
    __import__("tvm.s_tir.tensor_intrin")
    os.environ["TVM_NUM_THREADS"] = str(cpu.threads)
    target = tvm.target.Target(
        {"kind": "llvm", "mcpu": cpu.host.llvm_cpu, "num-cores": cpu.threads}
    )

    def build(module: tvm.IRModule, target: tvm.target.Target, _: object) -> tvm.runtime.Module:
        import tvm  # MetaSchedule sends this function to its builder processes.

        plain = tvm.s_tir.transform.RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)(module)
        return tvm.compile(plain, target=target).mod

    func = tw.workloads.from_spec(spec).func.with_attr("global_symbol", "main")
    start = time.monotonic()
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
