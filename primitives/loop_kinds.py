"""Primitives that make a loop parallel, vectorized, bound to GPU threads, or unrolled."""

import math
from collections.abc import Callable
from typing import Self

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.errors import ScheduleError
from tilewright.programs.ir import IterVar

from .core.arguments import check_known
from .core.base import ScheduleBase
from .core.cursor import Cursor, loops_in
from .core.handles import Loop
from .core.recording import primitive

_MAX_UNROLLED_COPIES = 4096
_THREAD_AXES = [f"{kind}.{dim}" for kind in ("blockIdx", "threadIdx", "vthread") for dim in "xyz"]


class LoopKinds(ScheduleBase):
    """The methods of ``Schedule`` that say how a loop's iterations run."""

    def _make_concurrent(
        self,
        cursor: Cursor,
        retry: Callable[[Self, Loop], None],
        kind: int,
        thread: IterVar | None = None,
    ) -> None:
        """Let a loop's iterations run at once. A refusal lists where else ``retry`` succeeds."""
        commit = self._commit_race_free if self._proves_steps else self._commit_unproved
        nearby = [*map(cursor.at, cursor.all_loops), *loops_in(cursor)]
        with self._hinting("Legal loops", cursor, nearby, retry):
            commit(cursor.replaced_by(ir.replace(cursor.node, kind=kind, thread_binding=thread)))

    @primitive
    def parallel(self, loop: Loop) -> None:
        """Share a loop's iterations among threads. Inside another parallel loop it runs in order.

        Before::

            for i in range(64): Y[i] = X[i]

        After ``parallel(i)``::

            for i in parallel(64): Y[i] = X[i]
        """
        self._make_concurrent(self._loop(loop), LoopKinds.parallel, ir.PARALLEL)

    @primitive
    def vectorize(self, loop: Loop) -> None:
        """Run a loop's iterations in the lanes of vectors, as many vectors as it takes.

        Before::

            for i in range(64): Y[i] = X[i]

        After ``vectorize(i)``::

            for i in vectorized(64): Y[i] = X[i]

        The reduction loop of a single block is legal too: each lane keeps a partial result. That
        holds for a sum or the like, for several of them, and for the innermost loop of an argmin or
        an argmax, whose rules for ties and NaN are kept.
        """
        self._make_concurrent(self._loop(loop), LoopKinds.vectorize, ir.VECTORIZED)

    @primitive
    def bind(self, loop: Loop, thread_axis: str) -> None:
        """Give each iteration to one GPU workgroup or thread. A CPU runs workgroups in parallel.

        Before::

            for i in range(64): Y[i] = X[i]

        After ``bind(i, "threadIdx.x")``::

            for i in thread_binding(64, "threadIdx.x"): Y[i] = X[i]

        The reduction loop of a single reduction may be bound to ``threadIdx``: the threads combine
        their results.
        """
        cursor = self._loop(loop)
        check_known("thread axis", thread_axis, _THREAD_AXES)
        var = tirx.Var(thread_axis, ir.dtype_of(cursor.node.loop_var))
        thread = tirx.IterVar(None, var, tirx.IterVar.ThreadIndex, thread_axis)
        self._make_concurrent(
            cursor, lambda sch, at: sch.bind(at, thread_axis), ir.THREAD_BINDING, thread
        )

    @primitive
    def unroll(self, loop: Loop) -> None:
        """Write out a loop's iterations one after another.

        Before::

            for i in range(2): Y[i] = X[i]

        After ``unroll(i)``, once compiled::

            Y[0] = X[0]
            Y[1] = X[1]
        """
        cursor = self._loop(loop)
        if ir.constant_int(cursor.node.extent) is None:
            raise ScheduleError(
                f"needs a constant extent, and {cursor.name} has {cursor.node.extent}. "
                "Split it, and unroll the inner loop."
            )
        unrolled = ir.replace(cursor.node, kind=ir.UNROLLED, thread_binding=None)
        copies = max(
            math.prod(int(each.extent) for each in ir.loops_on(path) if each.kind == ir.UNROLLED)
            for path in ir.walk(unrolled, cursor.path[:-1])
        )
        if copies > _MAX_UNROLLED_COPIES:
            raise ScheduleError(
                f"would make {copies:,} copies of a statement; the limit is "
                f"{_MAX_UNROLLED_COPIES:,}. Split {cursor.name}, and unroll the inner loop."
            )
        self._commit_unproved(cursor.replaced_by(unrolled))
