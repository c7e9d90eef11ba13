"""``tw.Grid``: collectives on NumPy arrays, over any axes of a grid of ranks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from numbers import Integral
from typing import Any, Self

import numpy as np

from tilewright.programs.dtypes import SUPPORTED, numpy_type
from tilewright.programs.errors import TargetError, unknown_name

from .transport import Channel, as_bytes, binding, post, wait

_OPERATIONS = {"sum": np.add, "product": np.multiply, "max": np.maximum, "min": np.minimum}
_ANY_SHAPE = "every axis"
_Axes = Sequence[int] | int | None


def _integer(value: Any, what: str, least: float = -math.inf, beyond: float = math.inf) -> int:
    if not isinstance(value, Integral) or not least <= int(value) < beyond:
        limits = f" from {least}" * (least > -math.inf) + f" to {beyond - 1}" * (beyond < math.inf)
        raise TargetError(f"{what} must be an integer{limits}, not {value!r}.")
    return int(value)


def _agree_but_for(a: Sequence[int], b: Sequence[int], axis: int | None) -> bool:
    return len(a) == len(b) and all(a[dim] == b[dim] for dim in range(len(a)) if dim != axis)


@dataclass(frozen=True)
class _Call:
    """A collective on which its members have agreed."""

    comm: Any
    array: Any
    shapes: list[list[int]]
    """Of each member's array. With a root, all are the root's."""
    dtype: np.dtype[Any]
    options: dict[str, Any]

    def trade(self, pieces: dict[int, Any], shapes: dict[int, Sequence[int]]) -> list[Any]:
        """Send pieces to members, and receive one of each given shape."""
        sends = [(np.asarray(piece, order="C"), peer) for peer, piece in pieces.items()]
        receives = [(np.empty(shape, self.dtype), peer) for peer, shape in shapes.items()]
        wait(post(self.comm, sends, receives))
        return [array for array, _ in receives]

    def pieces(self, array: Any, axis: int) -> dict[int, Any]:
        return dict(enumerate(np.array_split(array, self.comm.size, axis)))

    def own_piece(self, shape: Sequence[int], axis: int) -> list[int]:
        size, longer = divmod(shape[axis], self.comm.size)
        return [*shape[:axis], size + (self.comm.rank < longer), *shape[axis + 1 :]]

    def reduced(self, array: Any, axis: int) -> Any:
        """This member's piece of the result. MPI's own max and min may lose a NaN."""
        shapes = dict.fromkeys(range(self.comm.size), self.own_piece(array.shape, axis))
        first, *rest = self.trade(self.pieces(array, axis), {**shapes})
        operation, dtype = _OPERATIONS[self.options["op"]], numpy_type(self.options["dtype"])
        return reduce(lambda total, x: operation(total, x, out=total), rest, first.astype(dtype))

    def gathered(self, array: Any, axis: int, sizes: Sequence[int]) -> Any:
        # MPI joins whole buffers end to end, so the axis has to come first.
        own = np.ascontiguousarray(np.moveaxis(array, axis, 0))
        whole = np.empty((sum(sizes), *own.shape[1:]), own.dtype)
        counts = [size * math.prod(own.shape[1:]) * own.itemsize for size in sizes]
        wait([self.comm.Iallgatherv(as_bytes(own), [as_bytes(whole), counts])])
        return np.ascontiguousarray(np.moveaxis(whole, 0, axis))


class Grid:
    """The ranks of an MPI communicator, by default all, as a grid in row-major order.

    A collective runs among the ranks that differ only along ``grid_axes``, by default all of them,
    which count in the order given. Each gives a new array. Shards may be uneven or empty, and an
    axis is cut as by ``np.array_split``. Bad arguments raise the same error on all those ranks.
    """

    def __init__(self, shape: Sequence[int] | int, comm: Any = None) -> None:
        sizes = shape if isinstance(shape, list | tuple) else [shape]
        self.shape = tuple(_integer(size, "a grid's size", 1) for size in sizes)
        comm = binding().COMM_WORLD if comm is None else comm
        self.size, self.rank = math.prod(self.shape), int(comm.rank)
        if self.size != comm.size:
            raise TargetError(
                f"the grid {'x'.join(map(str, self.shape))} needs {self.size} ranks, and this job "
                f"has {comm.size}. Start it with mpiexec -n {self.size}."
            )
        self.coords = tuple(map(int, np.unravel_index(self.rank, self.shape)))
        self._channel = Channel(comm)

    def __repr__(self) -> str:
        return f"<Grid {self.shape}, rank {self.rank} at {self.coords}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free its communicators. That also happens when it is dropped, and at exit."""
        self._channel.close()

    def _members(self, grid_axes: _Axes) -> tuple[int, ...]:
        listed = range(len(self.shape)) if grid_axes is None else np.atleast_1d(grid_axes).tolist()
        axes = [_integer(axis, "a grid axis", 0, len(self.shape)) for axis in listed]
        if len(set(axes)) < len(axes):
            raise TargetError(f"grid_axes names an axis twice: {axes}.")
        ranks = np.moveaxis(np.arange(self.size).reshape(self.shape), axes, range(len(axes)))
        own: Any = (..., *(c for n, c in enumerate(self.coords) if n not in axes))
        return tuple(ranks[own].ravel().tolist())

    def _begin(
        self,
        name: str,
        x: Any,
        grid_axes: _Axes,
        check: Callable[[Any, int], dict[str, Any]],
        uneven: str | None = None,
        root: Any = None,
    ) -> _Call:
        """``check`` gives the options. ``uneven`` names the one in whose axis shapes may differ."""
        members, facts, complaint = self._members(grid_axes), None, ""
        array = None
        try:
            root = None if root is None else _integer(root, "root", 0, len(members))
            if root is None or members[root] == self.rank:
                array = np.asarray(x, order="C")
                if str(array.dtype) not in SUPPORTED:
                    raise TargetError(f"arrays of type {array.dtype} are not supported.")
                facts = [str(array.dtype), check(array, len(members)), array.shape]
        except (TargetError, TypeError, ValueError) as error:
            complaint = f"{name}: {error}"
        calls, said = zip(
            *self._channel.agree(members, [[name, root], facts], complaint), strict=True
        )
        said = said if root is None else (said[root],) * len(members)
        for rank, call in zip(members, calls, strict=True):
            if call != calls[0]:
                raise TargetError(
                    f"rank {members[0]} calls {calls[0][0]} with root {calls[0][1]}, and "
                    f"rank {rank} calls {call[0]} with root {call[1]}."
                )
        dtype, options, shape = said[0]
        for rank, theirs in zip(members, said, strict=True):
            is_alike = uneven == _ANY_SHAPE or _agree_but_for(shape, theirs[2], options.get(uneven))
            if theirs[:2] != [dtype, options] or not is_alike:
                raise TargetError(
                    f"{name}: rank {members[0]} has {dtype}{shape} with {options}, which does not "
                    f"go with {theirs[0]}{theirs[2]} with {theirs[1]} on rank {rank}."
                )
        comm = self._channel.group(members)
        return _Call(comm, array, [theirs[2] for theirs in said], numpy_type(dtype), options)

    def all_gather(self, x: Any, axis: int = 0, grid_axes: _Axes = None) -> Any:
        """The shards, joined along an axis."""
        call = self._begin("all_gather", x, grid_axes, lambda a, _: _axes(a, axis=axis), "axis")
        axis = call.options["axis"]
        return call.gathered(call.array, axis, [shape[axis] for shape in call.shapes])

    def all_reduce(
        self, x: Any, op: str = "sum", grid_axes: _Axes = None, dtype: Any = None
    ) -> Any:
        """The ``"sum"``, ``"product"``, ``"max"`` or ``"min"``, computed in ``dtype`` if given."""
        call = self._begin("all_reduce", x, grid_axes, lambda a, _: _reduction(a, op, dtype))
        flat = call.array.reshape(-1)
        sizes = [len(piece) for piece in call.pieces(flat, 0).values()]
        return call.gathered(call.reduced(flat, 0), 0, sizes).reshape(call.array.shape)

    def reduce_scatter(
        self, x: Any, op: str = "sum", axis: int = 0, grid_axes: _Axes = None, dtype: Any = None
    ) -> Any:
        """This rank's piece, along an axis, of what ``all_reduce`` gives."""

        def check(array: Any, _: int) -> dict[str, Any]:
            return _reduction(array, op, dtype) | _axes(array, axis=axis)

        call = self._begin("reduce_scatter", x, grid_axes, check)
        return call.reduced(call.array, call.options["axis"])

    def broadcast(self, x: Any, root: int = 0, grid_axes: _Axes = None) -> Any:
        """The root's array. The root counts within the group; the others may pass None."""
        call = self._begin("broadcast", x, grid_axes, lambda *_: {}, root=root)
        whole = np.empty(call.shapes[0], call.dtype) if call.array is None else call.array.copy()
        wait([call.comm.Ibcast(as_bytes(whole), root)])
        return whole

    def scatter(self, x: Any, axis: int = 0, root: int = 0, grid_axes: _Axes = None) -> Any:
        """This rank's piece of the root's array. The others may pass None."""
        call = self._begin("scatter", x, grid_axes, lambda a, _: _axes(a, axis=axis), root=root)
        axis = call.options["axis"]
        pieces = {} if call.array is None else call.pieces(call.array, axis)
        return call.trade(pieces, {root: call.own_piece(call.shapes[0], axis)})[0]

    def gather(self, x: Any, axis: int = 0, root: int = 0, grid_axes: _Axes = None) -> Any:
        """On the root, the shards joined along an axis. Elsewhere, None."""

        def check(array: Any, count: int) -> dict[str, Any]:
            return _axes(array, axis=axis) | {"root": _integer(root, "root", 0, count)}

        call = self._begin("gather", x, grid_axes, check, "axis")
        shapes = call.shapes if call.comm.rank == root else []
        shards = call.trade({root: call.array}, dict(enumerate(shapes)))
        return np.concatenate(shards, axis) if shards else None

    def all_to_all(self, x: Any, split_axis: int, concat_axis: int, grid_axes: _Axes = None) -> Any:
        """Cut along one axis, give each rank its piece, and join what comes along another."""

        def check(array: Any, _: int) -> dict[str, Any]:
            return _axes(array, split_axis=split_axis, concat_axis=concat_axis)

        call = self._begin("all_to_all", x, grid_axes, check, "concat_axis")
        axis = call.options["split_axis"]
        shapes = {peer: call.own_piece(shape, axis) for peer, shape in enumerate(call.shapes)}
        return np.concatenate(call.trade(call.pieces(call.array, axis), {**shapes}), concat_axis)

    def shift(self, x: Any, offset: int = 1, grid_axes: _Axes = None, wrap: bool = True) -> Any:
        """The array of the rank ``offset`` places before. With none there, None."""

        def check(*_: Any) -> dict[str, Any]:
            return {"offset": _integer(offset, "offset"), "wrap": bool(wrap)}

        call = self._begin("shift", x, grid_axes, check, _ANY_SHAPE)
        count, own = call.comm.size, call.comm.rank
        to, source = ([p % count] * (wrap or 0 <= p < count) for p in (own + offset, own - offset))
        got = call.trade(dict.fromkeys(to, call.array), {p: call.shapes[p] for p in source})
        return next(iter(got), None)

    def halo_exchange(
        self,
        x: Any,
        width: int | tuple[int, int] = 1,
        axis: int = 0,
        grid_axes: _Axes = None,
        wrap: bool = False,
        fill: float | None = None,
    ) -> Any:
        """The shard with ``width`` more cells, or ``(before, after)``, from along an axis.

        Past the ends they come from the other end with ``wrap``, else are ``fill`` if given.
        """

        def check(array: Any, _: int) -> dict[str, Any]:
            pair = [_integer(n, "width", 0) for n in np.broadcast_to(width, 2).tolist()]
            np.full((), fill or 0, array.dtype)
            return _axes(array, axis=axis) | {"width": pair, "wrap": bool(wrap)}

        call = self._begin("halo_exchange", x, grid_axes, check, "axis")
        axis, (before, after), own = call.options["axis"], call.options["width"], call.comm.rank
        edges = np.array([0, *accumulate(shape[axis] for shape in call.shapes)])

        def halo(member: int) -> Any:
            start, end = edges[member : member + 2]
            cells = np.r_[start - before : start, end : end + after]
            return cells % edges[-1] if wrap and edges[-1] else cells

        members, front = range(call.comm.size), np.moveaxis(call.array, axis, 0)
        wanted = {p: (c := halo(p))[(edges[own] <= c) & (c < edges[own + 1])] for p in members}
        pieces = {p: front[cells - edges[own]] for p, cells in wanted.items() if len(cells)}
        owners = np.searchsorted(edges, halo(own), "right") - 1
        counts = {p: int((owners == p).sum()) for p in members if p in owners}
        got = call.trade(pieces, {p: (count, *front.shape[1:]) for p, count in counts.items()})
        rim = np.full((before + after, *front.shape[1:]), fill or 0, call.dtype)
        for peer, piece in zip(counts, got, strict=True):
            rim[owners == peer] = piece
        kept = np.isin(owners, list(counts)) | (fill is not None)
        parts = [rim[:before][kept[:before]], front, rim[before:][kept[before:]]]
        return np.ascontiguousarray(np.moveaxis(np.concatenate(parts), 0, axis))


def _axes(array: Any, **axes: Any) -> dict[str, Any]:
    if not array.ndim:
        raise TargetError("a scalar has no axis.")
    return {k: _integer(v, k, -array.ndim, array.ndim) % array.ndim for k, v in axes.items()}


def _reduction(array: Any, op: Any, dtype: Any) -> dict[str, Any]:
    if op not in _OPERATIONS:
        raise TargetError(unknown_name("op", op, _OPERATIONS))
    wide = array.dtype if dtype is None else np.dtype(dtype)
    if str(wide) not in SUPPORTED or not np.can_cast(array.dtype, wide):
        raise TargetError(f"dtype must hold every {array.dtype}, and {wide} does not.")
    return {"op": op, "dtype": str(wide)}
