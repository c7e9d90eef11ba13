"""Primitives that say how a loop's iterations run."""

import math
from typing import Any

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.errors import ScheduleError, unknown_name

from .core.cursor import Cursor
from .core.handles import Loop
from .core.legality import check_races
from .core.state import Core, Version, primitive

MOST_UNROLLED_COPIES = 4096
_THREAD_AXES = [f"{kind}.{dim}" for kind in ("blockIdx", "threadIdx", "vthread") for dim in "xyz"]


def _relatives(site: Cursor) -> list[Cursor]:
    """The loops around and inside a loop."""
    inner = [other for other in site.inside() if isinstance(other.node, tirx.For)]
    return [*map(site.at, site.all_loops), *inner]


class LoopKinds(Core):
    def _run_at_once(self, site: Cursor, kind: int, thread: Any = None) -> None:
        version = Version(site.replaced_by(ir.replace(site.node, kind=kind, thread_binding=thread)))
        if self._proves:
            check_races(version.meaning)
        self._accept(version.func)

    @primitive
    def parallel(self, loop: Loop) -> None:
        """Share a loop's iterations among threads. Inside another parallel loop it runs in order.

        Before::

            for i in range(64): Y[i] = X[i]

        After ``parallel(i)``::

            for i in parallel(64): Y[i] = X[i]
        """
        site = self._loop(loop)
        with self._offering("Legal loops", _relatives(site), LoopKinds.parallel):
            self._run_at_once(site, ir.PARALLEL)

    @primitive
    def vectorize(self, loop: Loop) -> None:
        """Run a loop's iterations in the lanes of vectors, as many vectors as it takes.

        Before::

            for i in range(64): Y[i] = X[i]

        After ``vectorize(i)``::

            for i in vectorized(64): Y[i] = X[i]

        A loop of one reduction is legal too: each lane keeps a partial result.
        """
        site = self._loop(loop)
        with self._offering("Legal loops", _relatives(site), LoopKinds.vectorize):
            self._run_at_once(site, ir.VECTORIZED)

    @primitive
    def bind(self, loop: Loop, thread_axis: str) -> None:
        """Give each iteration to one GPU workgroup or thread. A CPU runs workgroups in parallel.

        Before::

            for i in range(64): Y[i] = X[i]

        After ``bind(i, "threadIdx.x")``::

            for i in thread_binding(64, "threadIdx.x"): Y[i] = X[i]

        A loop of one reduction may be bound to ``threadIdx``: the threads combine their results.
        """
        site = self._loop(loop)
        if thread_axis not in _THREAD_AXES:
            raise ScheduleError(
                f"names an {unknown_name('thread axis', thread_axis, _THREAD_AXES)}"
            )
        var = tirx.Var(thread_axis, ir.dtype_of(site.node.loop_var))
        thread = tirx.IterVar(None, var, tirx.IterVar.ThreadIndex, thread_axis)
        with self._offering(
            "Legal loops", _relatives(site), lambda sch, at: sch.bind(at, thread_axis)
        ):
            self._run_at_once(site, ir.THREAD_BINDING, thread)

    @primitive
    def unroll(self, loop: Loop) -> None:
        """Write out a loop's iterations one after another.

        Before::

            for i in range(2): Y[i] = X[i]

        After ``unroll(i)``, once compiled::

            Y[0] = X[0]
            Y[1] = X[1]
        """
        site = self._loop(loop)
        if ir.constant_int(site.node.extent) is None:
            raise ScheduleError(
                f"needs a constant extent, and {site.name} has {site.node.extent}. "
                "Split it, and unroll the inner loop."
            )
        unrolled = ir.replace(site.node, kind=ir.UNROLLED, thread_binding=None)
        copies = max(
            math.prod(int(o.extent) for o in ir.loops_on(path) if o.kind == ir.UNROLLED)
            for path in ir.walk(unrolled, site.path[:-1])
        )
        if copies > MOST_UNROLLED_COPIES:
            raise ScheduleError(
                f"would make {copies:,} copies of a statement; the limit is "
                f"{MOST_UNROLLED_COPIES:,}. Split {site.name}, and unroll the inner loop."
            )
        self._accept(site.replaced_by(unrolled))
