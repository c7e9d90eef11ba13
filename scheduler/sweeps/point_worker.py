"""What runs in a sweep's worker process: it tunes or compiles one point, and times it."""

import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tilewright.primitives.schedule import Schedule
from tilewright.primitives.schedule_files import schedule_from_file
from tilewright.programs.dtypes import numpy_type
from tilewright.programs.errors import Error
from tilewright.programs.files import JsonObject
from tilewright.programs.program import Program
from tilewright.programs.reference.checking import Reference
from tilewright.targets import registry
from tilewright.targets.base import Target
from tilewright.targets.runtime.kernel import Kernel

from ..compiling import schedule_and_compile
from ..measuring import local_workers, timing
from ..tuning import record_roofline, tune
from .baselines import checked_baselines
from .points import PREDICTED, TUNED, Point

_ROUNDS, _SECONDS_FOR_A_TURN = 7, 0.03


def _summarize(turns: Sequence[float]) -> dict[str, float]:
    """Returns the median, fastest and slowest turn, under their keys in a result row."""
    return {"latency": statistics.median(turns), "low": min(turns), "high": max(turns)}


class PointMeasurer:
    """Measures one point after another, inside the sweep's worker process."""

    def __init__(self, db: Path) -> None:
        self._db = db
        # The worker's startup hid PyTorch from TVM. Now that TVM is loaded, baselines may use it.
        sys.modules.pop("torch", None)
        local_workers.keep_workers()

    def _build(self, point: Point, target: Target) -> tuple[Schedule, Kernel, JsonObject]:
        """Returns a point's schedule, its kernel, and the counts of trials if it was tuned."""
        if point.schedule == TUNED and 0 not in (point.trials, point.seconds):
            budget: JsonObject = {"trials": point.trials, "seconds": point.seconds}
            result = tune(
                point.program, target, **budget, db=self._db, seed=point.seed, progress=False
            )
            counts = {"trials": result.trials, "failures": result.failures}
            return result.schedule, result.kernel, counts
        source: Program | Schedule = point.program
        if point.schedule not in (TUNED, PREDICTED):
            source = schedule_from_file(point.folder / point.schedule, point.program)
        return *schedule_and_compile(source, target, self._db, None, None, check=True), {}

    def _build_and_time(self, point: Point) -> JsonObject:
        """Builds a point's kernel, and times it in turns with its baselines."""
        program, target = point.program, registry.target(point.target)
        record_roofline(target, self._db)
        start = time.monotonic()
        sch, kernel, fields = self._build(point, target)
        fields |= {"tuning_seconds": time.monotonic() - start, "code": str(sch.trace)}
        data = Reference(program).inputs
        # Time on ordinary NumPy arrays, as a user would, and not on the checker's guarded ones.
        values = [
            np.empty(a.shape, numpy_type(a.dtype))  # type: ignore[type-var]
            if a.role == "output"
            else data[a.name].item()
            if a.role == "scalar"
            else np.array(data[a.name])
            for a in program.arguments
        ]
        pairs = list(zip(program.arguments, values, strict=True))
        inputs = [np.array(v) if a.is_written else v for a, v in pairs if a.role != "output"]
        kernel(*values)
        expected, workload = [v for a, v in pairs if a.is_written], (point.workload, point.options)
        calls, reasons = checked_baselines(
            point.baselines, program, workload, inputs, expected, point.folder
        )
        timed, start = (
            [target.prepare_call(kernel, values, True), *calls.values()],
            time.monotonic(),
        )
        own, *others = map(_summarize, timing.time_turns(timed, _ROUNDS, _SECONDS_FOR_A_TURN))
        baselines = dict(zip(calls, others, strict=True))
        if fastest := min(baselines, key=lambda name: baselines[name]["latency"], default=None):
            fields |= {"baseline": fastest, "ratio": baselines[fastest]["latency"] / own["latency"]}
        fields |= {"baselines": baselines, "untimed_baselines": reasons}
        speed = {**own, "gflops": program.operations / own["latency"] / 1e9}
        return {"status": "ok", **speed, **fields, "timing_seconds": time.monotonic() - start}

    def measure(self, point: Point) -> JsonObject:
        """Returns the measured fields of a point's result row, or the error that prevented them."""
        try:
            return self._build_and_time(point)
        except (Error, MemoryError) as error:
            return {"status": "error", "message": str(error) or type(error).__name__}
