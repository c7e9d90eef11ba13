"""What runs in a sweep's worker process: it tunes or compiles one point, and times it."""

import statistics
import sys
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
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

from ..building.provenance import provenance_of
from ..compiling import compile
from ..explaining import record_roofline
from ..measuring import timing
from ..tuning import tune
from .baselines import checked_baselines
from .points import PREDICTED, TUNED, Point
from .results import MAX_SPREAD, spread_of

_ROUNDS, _SECONDS_FOR_A_TURN = 7, (0.03, 0.1, 0.3)
"""Each new attempt to time an unstable point has longer turns, to outlast what disturbed it."""


def _summarize(turns: Sequence[float]) -> dict[str, float]:
    """Returns the median, fastest and slowest turn, under their keys in a result row."""
    return {"latency": statistics.median(turns), "low": min(turns), "high": max(turns)}


def time_beside_baselines(
    kernel_call: Callable[[], object], calls: Mapping[str, Callable[[], object]]
) -> JsonObject:
    """Returns a row's times and ratio. While they are unstable, it times all the calls again."""
    attempts: list[JsonObject] = []
    for seconds in _SECONDS_FOR_A_TURN:
        turns = timing.time_turns([kernel_call, *calls.values()], _ROUNDS, seconds)
        own, *others = map(_summarize, turns)
        baselines = dict(zip(calls, others, strict=True))
        fastest = min(baselines, key=lambda name: baselines[name]["latency"], default=None)
        ratio = fastest and baselines[fastest]["latency"] / own["latency"]
        attempts.append({**own, "baselines": baselines, "baseline": fastest, "ratio": ratio})
        if spread_of(attempts[-1]) <= MAX_SPREAD:
            break
    return min(attempts, key=spread_of)


class PointMeasurer:
    """Measures one point after another, inside the sweep's worker process."""

    def __init__(self, db: Path) -> None:
        self._db = db
        # The worker's startup hid PyTorch from TVM. Now that TVM is loaded, baselines may use it.
        sys.modules.pop("torch", None)

    def _build(self, point: Point, target: Target) -> tuple[Kernel, JsonObject]:
        """Returns a point's kernel, and the counts of trials if it was tuned."""
        if point.schedule == TUNED and 0 not in (point.trials, point.seconds):
            budget: JsonObject = {"trials": point.trials, "seconds": point.seconds}
            result = tune(
                point.program, target, **budget, db=self._db, seed=point.seed, progress=False
            )
            counts = {"trials": result.trials, "failures": result.failures}
            return result.kernel, counts
        source: Program | Schedule = point.program
        if point.schedule not in (TUNED, PREDICTED):
            source = schedule_from_file(point.folder / point.schedule, point.program)
        return compile(source, target, db=self._db), {}

    def _build_and_time(self, point: Point) -> JsonObject:
        """Builds a point's kernel, and times it in turns with its baselines."""
        program, target = point.program, registry.target(point.target)
        record_roofline(target, self._db)
        start = time.monotonic()
        kernel, fields = self._build(point, target)
        fields |= {"tuning_seconds": time.monotonic() - start, "origin": kernel.origin}
        fields["code"] = str(provenance_of(kernel).trace)
        if point.schedule == TUNED:
            # If no trial worked and nothing is on record, the kernel is predicted or unscheduled.
            fields["schedule"] = kernel.origin
        data = Reference(program.at(point.sizes), in_parts=True).inputs
        # Time on ordinary NumPy arrays, as a user would, and not on the checker's guarded ones.
        values = [
            np.empty(a.shape_given(point.sizes), numpy_type(a.dtype))  # type: ignore[type-var]
            if a.role == "output"
            else data[a.name].item()
            if a.role == "scalar"
            else np.array(data[a.name])
            for a in program.arguments
        ]
        pairs = list(zip(program.arguments, values, strict=True))
        inputs = [np.array(v) if a.is_written else v for a, v in pairs if a.role != "output"]
        kernel(*(values := program.passed(values)))
        expected, workload = [v for a, v in pairs if a.is_written], (point.workload, point.options)
        # A size that is also an argument stays, so that the baselines get the same inputs.
        implied = set(program.sizes) - {argument.name for argument in program.arguments}
        program = program.specialize(**{k: point.sizes[k] for k in implied}) if implied else program
        calls, reasons = checked_baselines(
            point.baselines, program, workload, inputs, expected, point.folder
        )
        kernel_call, start = target.prepare_call(kernel, values, True), time.monotonic()
        fields |= time_beside_baselines(kernel_call, calls)
        fields |= {"untimed_baselines": reasons, "timing_seconds": time.monotonic() - start}
        gflops = point.program.operations_at(point.sizes) / fields["latency"] / 1e9
        return {"status": "ok", "gflops": gflops, **fields}

    def measure(self, point: Point) -> JsonObject:
        """Returns the measured fields of a point's result row, or the error that prevented them."""
        with warnings.catch_warnings(record=True) as caught:
            # Points often have the same warning, which Python would give only for the first.
            warnings.simplefilter("always", RuntimeWarning)
            try:
                fields = self._build_and_time(point)
            except (Error, MemoryError) as error:
                fields = {"status": "error", "message": str(error) or type(error).__name__}
        return fields | {"warning": " ".join(dict.fromkeys(str(w.message) for w in caught))}
