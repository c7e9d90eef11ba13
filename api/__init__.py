"""Tilewright: a schedule-based tensor program optimizer.

Names are imported when first used, because TVM takes seconds to import.
"""

import importlib
from typing import TYPE_CHECKING, Any

from .programs.errors import Error, ProgramError, ScheduleError, TargetError

if TYPE_CHECKING:
    from .primitives.schedule import Schedule
    from .primitives.trace import Trace
    from .programs import workloads
    from .programs.loading import load, parse
    from .programs.program import Program
    from .programs.spelling import I, T
    from .scheduler.batches import read_batch, write_batch
    from .scheduler.comparing import compare
    from .scheduler.compiling import compile
    from .scheduler.mpi.simulation import simulate
    from .scheduler.reports.page import report
    from .scheduler.sweeps.regressions import compare_sweeps
    from .scheduler.sweeps.running import sweep
    from .scheduler.tuning import tune
    from .targets.exported import load_kernel
    from .targets.kernel import Kernel
    from .targets.mpi.grid import Grid
    from .targets.pytorch import torch_op
    from .targets.registry import target

_HOMES = {
    "Grid": "targets.mpi.grid",
    "I": "programs.spelling",
    "Kernel": "targets.kernel",
    "Program": "programs.program",
    "Schedule": "primitives.schedule",
    "T": "programs.spelling",
    "Trace": "primitives.trace",
    "compare": "scheduler.comparing",
    "compare_sweeps": "scheduler.sweeps.regressions",
    "compile": "scheduler.compiling",
    "load": "programs.loading",
    "load_kernel": "targets.exported",
    "parse": "programs.loading",
    "read_batch": "scheduler.batches",
    "write_batch": "scheduler.batches",
    "simulate": "scheduler.mpi.simulation",
    "report": "scheduler.reports.page",
    "sweep": "scheduler.sweeps.running",
    "target": "targets.registry",
    "torch_op": "targets.pytorch",
    "tune": "scheduler.tuning",
}

__all__ = [
    "Error",
    "Grid",
    "I",
    "Kernel",
    "Program",
    "ProgramError",
    "Schedule",
    "ScheduleError",
    "T",
    "TargetError",
    "Trace",
    "compare",
    "compare_sweeps",
    "compile",
    "load",
    "load_kernel",
    "parse",
    "read_batch",
    "report",
    "simulate",
    "sweep",
    "target",
    "torch_op",
    "tune",
    "workloads",
    "write_batch",
]


def __getattr__(name: str) -> Any:
    if name == "workloads":
        return importlib.import_module(".programs.workloads", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module 'tilewright' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return list(__all__)
