"""What a sweep's own process does: it tunes or compiles one point, and times it."""

import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.primitives.schedule import Schedule
from tilewright.primitives.schedule_files import scheduled_by
from tilewright.programs.dtypes import numpy_type
from tilewright.programs.errors import Error
from tilewright.programs.reference.checking import Reference
from tilewright.targets import registry
from tilewright.targets.base import Target
from tilewright.targets.runtime.kernel import Kernel

from ..compiling import choose
from ..measuring import local_workers, timing
from ..tuning import record_roofline, tune
from .baselines import checked_baselines
from .points import PREDICTED, TUNED, Point

_ROUNDS, _SECONDS_FOR_A_TURN = 7, 0.03


def _spread(turns: Sequence[float]) -> dict[str, float]:
    return {"latency": statistics.median(turns), "low": min(turns), "high": max(turns)}


class Surveyor:
    def __init__(self, db: Path) -> None:
        self._db = db
        sys.modules.pop("torch", None)  # It was kept from TVM, and a baseline may now have it.
        local_workers.keep_workers()

    def _kernel(self, point: Point, target: Target) -> tuple[Schedule, Kernel, dict[str, Any]]:
        if point.schedule == TUNED and 0 not in (point.trials, point.seconds):
            budget: dict[str, Any] = {"trials": point.trials, "seconds": point.seconds}
            found = tune(
                point.program, target, **budget, db=self._db, seed=point.seed, progress=False
            )
            return (
                found.schedule,
                found.kernel,
                {"trials": found.trials, "failures": found.failures},
            )
        source: Any = point.program
        if point.schedule not in (TUNED, PREDICTED):
            source = scheduled_by(point.folder / point.schedule, point.program)
        return *choose(source, target, self._db, None, None, check=True), {}

    def _measured(self, point: Point) -> dict[str, Any]:
        program, target = point.program, registry.target(point.target)
        record_roofline(target, self._db)
        start = time.monotonic()
        sch, kernel, facts = self._kernel(point, target)
        facts |= {"tuning_seconds": time.monotonic() - start, "code": str(sch.trace)}
        drawn = Reference(program).inputs
        # Ordinary arrays, as a user would have.
        values = [
            np.empty(a.shape, numpy_type(a.dtype))  # type: ignore[type-var]
            if a.role == "output"
            else drawn[a.name].item()
            if a.role == "scalar"
            else np.array(drawn[a.name])
            for a in program.arguments
        ]
        pairs = list(zip(program.arguments, values, strict=True))
        inputs = [np.array(v) if a.is_written else v for a, v in pairs if a.role != "output"]
        kernel(*values)
        expected, workload = [v for a, v in pairs if a.is_written], (point.workload, point.options)
        calls, reasons = checked_baselines(
            point.baselines, program, workload, inputs, expected, point.folder
        )
        contenders, start = [target.caller(kernel, values, True), *calls.values()], time.monotonic()
        own, *theirs = map(_spread, timing.turns(contenders, _ROUNDS, _SECONDS_FOR_A_TURN))
        baselines = dict(zip(calls, theirs, strict=True))
        if fastest := min(baselines, key=lambda name: baselines[name]["latency"], default=None):
            facts |= {"baseline": fastest, "ratio": baselines[fastest]["latency"] / own["latency"]}
        facts |= {"baselines": baselines, "untimed_baselines": reasons}
        speed = {**own, "gflops": program.operations / own["latency"] / 1e9}
        return {"status": "ok", **speed, **facts, "timing_seconds": time.monotonic() - start}

    def measure(self, point: Point) -> dict[str, Any]:
        try:
            return self._measured(point)
        except (Error, MemoryError) as error:
            return {"status": "error", "message": str(error)}
