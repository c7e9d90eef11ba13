"""``Schedule``: every primitive, on one class."""

from typing import Any, Self

import tvm

from .execution import LoopKinds
from .fusion import Fusion
from .lookup import Lookup
from .loops import LoopShapes
from .packing import Packing
from .placement import Placement
from .sampling import Sampling
from .trace import Trace


class Schedule(Lookup, LoopShapes, LoopKinds, Placement, Fusion, Packing, Sampling):
    """A program and the steps that rewrite it. Methods have TVM's names and arguments.

    A step is proved to keep the program's results, or raises ``ScheduleError`` and leaves the
    schedule as it was.
    """

    @property
    def mod(self) -> Any:
        """The scheduled program, as an IRModule with the one function ``main``."""
        return tvm.IRModule({"main": self._func})

    @classmethod
    def from_trace(cls, program: Any, trace: Trace | str) -> Self:
        """Replay a trace, or its JSON, on a program. The shapes need not be the original ones."""
        sch = cls(program)
        (Trace.from_json(trace) if isinstance(trace, str) else trace).apply_to_schedule(sch)
        return sch


def function_of(sch: Schedule) -> Any:
    """The function that targets compile."""
    return sch._func


def unproved(sch: Schedule) -> Schedule:
    """A copy that takes steps on trust, for the search: it checks each candidate's results."""
    twin = sch.copy()
    twin._proves = False
    return twin
