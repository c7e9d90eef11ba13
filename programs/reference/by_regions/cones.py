"""Cuts a program down to the *cone* of a region of a result: all that the region depends on.

For ``C[0:2, 0:2]`` of ``C = (A @ B) @ D``, where ``B`` is too large to hold::

    AB[0:2, 0:64]   = A[0:2, :] @ B[:, 0:64]        # Each piece of B is a buffer of its own,
    AB[0:2, 64:128] = A[0:2, :] @ B[:, 64:128]      # which is filled just before its one use.
    C[0:2, 0:2]     = AB[0:2, :] @ D[:, 0:2]

A large temporary is treated like ``B`` if one nest defines it: each piece is computed when needed.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
from tvm import tirx

from ... import ir
from ...analysis.footprints import ORDERED_LOOP, SPATIAL_LOOP, BufferFootprint, Footprint
from ...encodings import buffers_of
from ...errors import ProgramError
from ...ir import Buffer, Expr, Func, Stmt
from ...regions import Region, hull, shape_of, volume_of, whole_region

_MAX_RUNS = 50_000
_COST_OF_A_RUN = 100_000
"""Building a nest takes about as long as evaluating this many operations."""


@dataclass(frozen=True, eq=False)
class BufferWindow:
    """A buffer of the cone, which holds a region of one of the program's."""

    name: str
    region: Region


@dataclass(frozen=True)
class _NestRun:
    """A range of a nest's outer loops, and the window through which it sees each buffer."""

    nest: Footprint
    ranges: Region
    windows: dict[str, BufferWindow]


def _touched(use: BufferFootprint, ranges: Region) -> Region:
    """Returns the region that a range of a nest's loops may access. It is never empty."""
    ends = np.array(ranges, np.int64).reshape(-1, 2) - [0, 1]
    moves = np.array([access.strides[..., None] * ends for access in use.accesses])
    low = (moves.min(-1).sum(-1) + [access.low for access in use.accesses]).min(0)
    high = (moves.max(-1).sum(-1) + [access.high for access in use.accesses]).max(0)
    last = np.maximum(np.array(use.shape) - 1, 0)
    return tuple(zip(low.clip(0, last).tolist(), (high.clip(0, last) + 1).tolist(), strict=True))


def _ranges_that_write(nest: Footprint, use: BufferFootprint, region: Region) -> list[Region]:
    """Returns, for each store that may write into a region, the loop ranges in which it does."""
    found, last = [], np.array(nest.extents, np.int64) - 1
    for store in use.writes:
        ranges, reach = list(whole_region(nest.extents)), store.strides * last
        lowest = store.low + np.minimum(reach, 0).sum(1)
        highest = store.high + np.maximum(reach, 0).sum(1)
        for dim, level in np.argwhere(store.strides).tolist():
            if nest.roles[level] == SPATIAL_LOOP:
                # The loop's own term of the index must lie between these, whatever the others are.
                stride, own = int(store.strides[dim, level]), int(reach[dim, level])
                least = region[dim][0] - int(highest[dim]) + max(own, 0)
                most = region[dim][1] - 1 - int(lowest[dim]) + min(own, 0)
                first, final = (least, most) if stride > 0 else (most, least)
                start, end = ranges[level]
                ranges[level] = max(start, -(-first // stride)), min(end, final // stride + 1)
        found += [tuple(ranges)] * (volume_of(tuple(ranges)) > 0)
    return found


class Cone:
    """The runs of nests that compute a region of the argument ``name``, before any IR is built.

    Where it can, it keeps each window to ``max_elements``.
    """

    def __init__(
        self, func: Func, nests: Sequence[Footprint], name: str, region: Region, max_elements: int
    ) -> None:
        self._func, self._nests, self._max_elements = func, nests, max_elements
        self._writers = defaultdict[str, list[int]](list)
        for n, nest in enumerate(nests):
            for use in (use for use in nest.uses.values() if use.writes):
                self._writers[use.name].append(n)
        needed, ranges = {name: region}, dict[int, Region]()
        for n, nest in reversed(list(enumerate(nests))):
            written = (use for use in nest.uses.values() if use.name in needed)
            if found := [r for w in written for r in _ranges_that_write(nest, w, needed[w.name])]:
                ranges[n] = reduce(hull, found)
                for use in nest.uses.values():
                    touched = _touched(use, ranges[n])
                    needed[use.name] = hull(needed.get(use.name, touched), touched)
        self._held = {
            other: BufferWindow(other, own)
            for other, own in needed.items()
            if other == name or volume_of(own) <= max_elements or not self._comes_in_pieces(other)
        }
        self.result = self._held[name]
        self._runs: list[_NestRun] = []
        for n in sorted(ranges):
            if all(use.name in self._held for use in nests[n].uses.values() if use.writes):
                self._add_runs(nests[n], ranges[n], self._held)
        in_order = (window for run in self._runs for window in run.windows.values())
        self.windows = list(dict.fromkeys([self.result, *in_order]))

    def _comes_in_pieces(self, name: str) -> bool:
        """Whether any region of a buffer can be made again, at any time after its last write."""
        if len(writers := self._writers[name]) != 1:
            return not writers
        uses = self._nests[writers[0]].uses
        others = (n for other in uses if other != name for n in self._writers[other])
        readers = (n for n, nest in enumerate(self._nests) if name in nest.uses)
        is_first = next(readers) == writers[0]
        return uses[name].overwrites and is_first and all(n < writers[0] for n in others)

    def _pieces(self, nest: Footprint, ranges: Region, large: Sequence[str]) -> Iterator[Region]:
        """Halves the loop ranges until the operands are small, or no longer shrink."""

        def size(own: Region) -> int:
            return sum(volume_of(_touched(nest.uses[name], own)) for name in large)

        halves = [
            [(*ranges[:level], span, *ranges[level + 1 :]) for span in ((a, mid), (mid, b))]
            for level, (a, b) in enumerate(ranges if size(ranges) > self._max_elements else ())
            if nest.roles[level] != ORDERED_LOOP and (mid := (a + b) // 2) > a
        ]
        best = min(halves, key=lambda pair: size(pair[1]), default=None)
        if best is None or size(best[1]) > 0.8 * size(ranges):
            yield ranges
        else:
            for half in best:
                yield from self._pieces(nest, half, large)

    def _add_runs(self, nest: Footprint, ranges: Region, held: Mapping[str, BufferWindow]) -> None:
        large = [name for name in nest.uses if name not in held]
        for piece in self._pieces(nest, ranges, large):
            windows = {name: held[name] for name in nest.uses if name in held}
            for name in large:
                windows[name] = self._made_now(name, _touched(nest.uses[name], piece))
            self._runs.append(_NestRun(nest, piece, windows))
            if len(self._runs) > _MAX_RUNS:
                raise ProgramError(
                    f"each element of {self.result.name} depends on too much of the program to "
                    "be checked in pieces. Take a smaller shape, or compile with check=False."
                )

    def _made_now(self, name: str, region: Region) -> BufferWindow:
        """Returns a new window on an input, or on a temporary that is computed here."""
        for nest in (self._nests[n] for n in self._writers[name]):
            for ranges in _ranges_that_write(nest, nest.uses[name], region):
                window = BufferWindow(name, hull(region, _touched(nest.uses[name], ranges)))
                self._add_runs(nest, ranges, {**self._held, name: window})
                return window
        return BufferWindow(name, region)

    @property
    def cost(self) -> float:
        """The operations of its evaluation, counting one for each element of a window."""
        shares = (
            run.nest.operations * volume_of(run.ranges) / volume_of(whole_region(run.nest.extents))
            for run in self._runs
        )
        elements = sum(volume_of(window.region) for window in self.windows)
        return sum(shares) + elements + _COST_OF_A_RUN * len(self._runs)

    @property
    def most_live(self) -> int:
        """The most elements of windows that are in use at once."""
        changes, spans = np.zeros(len(self._runs) + 1, np.int64), dict[BufferWindow, list[int]]()
        for time, run in enumerate(self._runs):
            for window in run.windows.values():
                spans.setdefault(window, [time, time])[1] = time
        for window, (first, last) in spans.items():
            changes[[first, last + 1]] += np.array([1, -1]) * volume_of(window.region)
        return int(changes.cumsum().max())

    def func(self) -> Func:
        """Returns it as a function for the reference alone. Each buffer is named by its number.

        The parameters are the result and the scalars. All other windows are temporaries.
        """
        originals = {str(buffer.name): buffer for buffer in buffers_of(self._func)}
        buffers = {}
        for n, window in enumerate(self.windows):
            original = originals[window.name]
            # A buffer with no elements keeps its shape, so that every index into it is refused.
            is_empty = 0 in map(ir.constant_int, original.shape)
            shape = original.shape if is_empty else shape_of(window.region)[: len(original.shape)]
            buffers[window] = ir.new_buffer(str(n), shape, ir.dtype_of(original))
        stmts = [_restricted(run, originals, buffers) for run in self._runs]
        result, *others = buffers.values()
        scalars = [param for param in self._func.params if not tirx.is_buffer_var(param)]
        body = ir.sequence(stmts) or ir.no_op()
        root = ir.replace_block(self._func.body, body=body, alloc_buffers=others)
        return tirx.PrimFunc([result, *scalars], root)


def _plus(index: Expr, number: int) -> Expr:
    """Adds even 0, so that all windows on a buffer share their compiled code."""
    wide = index if ir.dtype_of(index) == "int32" else ir.cast(index, "int64")
    return tirx.Add(wide, ir.integer(number, ir.dtype_of(wide)))


def _restricted(
    run: _NestRun, originals: Mapping[str, Buffer], buffers: Mapping[BufferWindow, Buffer]
) -> Stmt:
    """Returns a nest with its outer loops cut to the run's ranges. The axes keep their values."""
    nest = run.nest
    starts = {loop.loop_var: span[0] for loop, span in zip(nest.loops, run.ranges, strict=True)}
    body = nest.loops[-1].body if nest.loops else nest.stmt
    bound = (pair for realize in ir.blocks_in(body) for pair in ir.bindings(realize).items())
    loop_of = {axis: value for axis, value in bound if type(value) is tirx.Var and value in starts}

    def within(region: Region, indices: list[Expr]) -> list[Expr]:
        # The reference gives a sum tighter bounds if it sees that a loop alone is an index.
        return [
            loop_of[x] if x in loop_of and starts[loop_of[x]] == start else _plus(x, -start)
            for x, (start, _) in zip(indices, region, strict=False)
        ]

    body = ir.substitute(body, {var: _plus(var, start) for var, start in starts.items()})
    for name, window in run.windows.items():
        body = ir.redirect(body, originals[name], buffers[window], partial(within, window.region))
    for loop, size in reversed(list(zip(nest.loops, shape_of(run.ranges), strict=True))):
        body = ir.replace(loop, extent=ir.integer(size, ir.dtype_of(loop.loop_var)), body=body)
    return body
