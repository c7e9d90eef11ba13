"""Tilewright: a schedule-based tensor program optimizer.

Get a program from ``workloads``, ``load``, ``parse`` or ``from_torch``. Then ``tune`` it, or write
a ``Schedule`` for it and ``compile`` that. Either way you get a ``Kernel`` that has been checked
and can be called.

Each name is imported when it is first used, because TVM takes seconds to import.
"""

import importlib
from typing import TYPE_CHECKING

from .programs.errors import Error, ProgramError, ScheduleError, TargetError

if TYPE_CHECKING:
    from .primitives.core.trace import Trace
    from .primitives.schedule import Schedule
    from .programs.catalogue import workloads
    from .programs.frontends.from_torch.exporting import from_torch
    from .programs.frontends.loading import load, parse
    from .programs.frontends.tvmscript import I, T
    from .programs.program import Program
    from .pytorch.custom_op import torch_op
    from .scheduler.batches import read_batch, write_batch
    from .scheduler.comparing import compare
    from .scheduler.compiling import compile
    from .scheduler.explaining import explain
    from .scheduler.reports.page import report
    from .scheduler.simulating import simulate
    from .scheduler.sweeps.regressions import compare_sweeps
    from .scheduler.sweeps.running import sweep
    from .scheduler.tuning import tune
    from .targets.mpi.runtime.grid import Grid
    from .targets.registry import target
    from .targets.runtime.kernel import Kernel
    from .targets.runtime.loading import load_kernel

_MODULE_OF = {
    "Grid": "targets.mpi.runtime.grid",
    "I": "programs.frontends.tvmscript",
    "Kernel": "targets.runtime.kernel",
    "Program": "programs.program",
    "Schedule": "primitives.schedule",
    "T": "programs.frontends.tvmscript",
    "Trace": "primitives.core.trace",
    "compare": "scheduler.comparing",
    "compare_sweeps": "scheduler.sweeps.regressions",
    "compile": "scheduler.compiling",
    "explain": "scheduler.explaining",
    "from_torch": "programs.frontends.from_torch.exporting",
    "load": "programs.frontends.loading",
    "load_kernel": "targets.runtime.loading",
    "parse": "programs.frontends.loading",
    "read_batch": "scheduler.batches",
    "write_batch": "scheduler.batches",
    "simulate": "scheduler.simulating",
    "report": "scheduler.reports.page",
    "sweep": "scheduler.sweeps.running",
    "target": "targets.registry",
    "torch_op": "pytorch.custom_op",
    "tune": "scheduler.tuning",
}
"""The module that defines each public name."""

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
    "explain",
    "from_torch",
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


def __getattr__(name: str) -> object:
    if name == "workloads":
        return importlib.import_module(".programs.catalogue.workloads", __name__)
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'tilewright' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f".{_MODULE_OF[name]}", __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return list(__all__)
