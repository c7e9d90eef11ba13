"""``tw.Grid``: collectives on NumPy arrays, over any axes of a grid of ranks."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from numbers import Integral
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tilewright.programs.dlpack import is_foreign_tensor, view_of
from tilewright.programs.dtypes import SUPPORTED, Array, numpy_type
from tilewright.programs.errors import TargetError, unknown_name
from tilewright.programs.files import JsonObject

from .transport import Channel, Communicator, as_bytes, load_mpi, pieces_of, post, wait

_REDUCERS = {"sum": np.add, "product": np.multiply, "max": np.maximum, "min": np.minimum}
_ANY_SHAPE = "every axis"
"""As the ``ragged`` option of a collective, lets the ranks' arrays have unrelated shapes."""
_Axes = Sequence[int] | int | None


def _as_int(value: object, what: str, least: float = -math.inf, beyond: float = math.inf) -> int:
    """Returns an integer in ``[least, beyond)``, or raises an error that names ``what``."""
    if not isinstance(value, Integral) or not least <= int(value) < beyond:
        limits = f" from {least}" * (least > -math.inf) + f" to {beyond - 1}" * (beyond < math.inf)
        raise TargetError(f"{what} must be an integer{limits}, not {value!r}.")
    return int(value)


def _equal_except(a: Sequence[int], b: Sequence[int], axis: int | None) -> bool:
    return len(a) == len(b) and all(a[dim] == b[dim] for dim in range(len(a)) if dim != axis)


@dataclass(frozen=True)
class _AgreedCall:
    """A call of a collective whose arguments all members have checked against each other's."""

    comm: Communicator
    array: Any
    """This rank's array. It is None where only the root supplies one."""
    shapes: list[list[int]]
    """The shape of each member's array. Where only the root supplies one, all are the root's."""
    dtype: np.dtype[np.generic]
    options: JsonObject

    def sendrecv(self, data: dict[int, Array], shapes: Mapping[int, Sequence[int]]) -> list[Array]:
        """Sends arrays to some members, and returns those received. Both are keyed by member."""
        sends = [(np.asarray(piece, order="C"), peer) for peer, piece in data.items()]
        receives = [(np.empty(shape, self.dtype), peer) for peer, shape in shapes.items()]
        wait(post(self.comm, sends, receives))
        return [array for array, _ in receives]

    def pieces(self, array: Array, axis: int) -> dict[int, Array]:
        """Cuts an array into one piece for each member."""
        return dict(enumerate(np.array_split(array, self.comm.size, axis)))

    def own_shape(self, shape: Sequence[int], axis: int) -> list[int]:
        """Returns the shape of this member's piece of an array that is cut along an axis."""
        size, remainder = divmod(shape[axis], self.comm.size)
        return [*shape[:axis], size + (self.comm.rank < remainder), *shape[axis + 1 :]]

    def reduce_scatter(self, array: Array, axis: int) -> Array:
        """Returns this member's piece of the total, reduced by NumPy: MPI's max may lose a NaN."""
        shapes = dict.fromkeys(range(self.comm.size), self.own_shape(array.shape, axis))
        first, *rest = self.sendrecv(self.pieces(array, axis), shapes)
        reducer, dtype = _REDUCERS[self.options["op"]], numpy_type(self.options["dtype"])
        total = first.astype(np.float32 if dtype.name.endswith("float16") else dtype)
        # An overflow is no error, and as one it would stop this member alone.
        with np.errstate(all="ignore"):
            for piece in rest:
                reducer(total, piece, out=total)
            return total.astype(dtype, copy=False)

    def all_gather(self, array: Array, axis: int, sizes: Sequence[int]) -> Array:
        # MPI joins whole buffers end to end, so the axis has to come first.
        own = np.ascontiguousarray(np.moveaxis(array, axis, 0))
        whole = np.empty((sum(sizes), *own.shape[1:]), own.dtype)
        counts = [size * math.prod(own.shape[1:]) * own.itemsize for size in sizes]
        if len(pieces_of(whole)) == 1:
            wait([self.comm.Iallgatherv(as_bytes(own), [as_bytes(whole), counts])])
        else:
            shards = np.split(as_bytes(whole), np.cumsum(counts[:-1], dtype=np.int64))
            sends = [(own, peer) for peer in range(self.comm.size)]
            wait(post(self.comm, sends, [(shard, peer) for peer, shard in enumerate(shards)]))
        return np.ascontiguousarray(np.moveaxis(whole, 0, axis))


class Grid(AbstractContextManager["Grid"]):
    """The ranks of an MPI communicator, by default all, as a grid in row-major order.

    A collective runs among the ranks that differ only along ``grid_axes``, by default all axes.
    Those ranks are numbered along the axes in the order given. Each collective returns a new array.
    Shards may be uneven or empty, and an axis is cut as by ``np.array_split``. Bad arguments raise
    the same error on all those ranks.
    """

    def __init__(self, shape: Sequence[int] | int, comm: "Communicator | None" = None) -> None:
        sizes = shape if isinstance(shape, list | tuple) else [shape]
        self.shape = tuple(_as_int(size, "a grid's size", 1) for size in sizes)
        comm = load_mpi().COMM_WORLD if comm is None else comm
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

    def __reduce__(self) -> NoReturn:
        raise TargetError("a grid holds this job's communicators, so it cannot be pickled.")

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the communicators. That also happens on garbage collection, and at exit."""
        self._channel.close()

    def _members(self, grid_axes: _Axes) -> tuple[int, ...]:
        """Returns the ranks that differ from this one only along the given axes."""
        listed = range(len(self.shape)) if grid_axes is None else np.atleast_1d(grid_axes).tolist()
        axes = [_as_int(axis, "a grid axis", 0, len(self.shape)) for axis in listed]
        if len(set(axes)) < len(axes):
            raise TargetError(f"grid_axes names an axis twice: {axes}.")
        ranks = np.moveaxis(np.arange(self.size).reshape(self.shape), axes, range(len(axes)))
        own: Any = (..., *(c for n, c in enumerate(self.coords) if n not in axes))
        return tuple(ranks[own].ravel().tolist())

    def _negotiate(
        self,
        name: str,
        x: ArrayLike | None,
        grid_axes: _Axes,
        check: Callable[[Array], JsonObject],
        ragged: str | None = None,
        root: int | None = None,
    ) -> _AgreedCall:
        """Checks that all members make the same call with compatible arrays, before data moves.

        ``check`` validates this rank's arguments, and returns the options that must be equal on all
        ranks. ``ragged`` names the option that holds the axis along which shapes may differ. With a
        ``root``, only that member supplies an array.
        """
        members, array, report, error_text = self._members(grid_axes), None, None, ""
        try:
            root = None if root is None else _as_int(root, "root", 0, len(members))
            if root is None or members[root] == self.rank:
                array = np.asarray(view_of(x, "x") if is_foreign_tensor(x) else x, order="C")
                if str(array.dtype) not in SUPPORTED:
                    raise TargetError(f"arrays of type {array.dtype} are not supported.")
                report = [str(array.dtype), check(array), array.shape]
        except Exception as error:
            # Converting a user's object may raise anything, and the other members must hear of it.
            error_text = f"{name}: {error}"
        messages = self._channel.exchange(members, [[name, root], report], error_text)
        calls, reports = zip(*messages, strict=True)
        reports = reports if root is None else (reports[root],) * len(members)
        for rank, call in zip(members, calls, strict=True):
            if call != calls[0]:
                raise TargetError(
                    f"rank {members[0]} calls {calls[0][0]} with root {calls[0][1]}, and "
                    f"rank {rank} calls {call[0]} with root {call[1]}."
                )
        dtype, options, shape = reports[0]
        for rank, theirs in zip(members, reports, strict=True):
            fits = ragged == _ANY_SHAPE or _equal_except(shape, theirs[2], options.get(ragged))
            if theirs[:2] != [dtype, options] or not fits:
                raise TargetError(
                    f"{name}: rank {members[0]} has {dtype}{shape} with {options}, which does not "
                    f"go with {theirs[0]}{theirs[2]} with {theirs[1]} on rank {rank}."
                )
        comm, shapes = self._channel.group(members), [theirs[2] for theirs in reports]
        return _AgreedCall(comm, array, shapes, numpy_type(dtype), options)

    def all_gather(self, x: ArrayLike, axis: int = 0, grid_axes: _Axes = None) -> Array:
        """Returns the shards of all ranks, joined along an axis."""
        call = self._negotiate("all_gather", x, grid_axes, partial(_check_axes, axis=axis), "axis")
        axis = call.options["axis"]
        return call.all_gather(call.array, axis, [shape[axis] for shape in call.shapes])

    def all_reduce(
        self, x: ArrayLike, op: str = "sum", grid_axes: _Axes = None, dtype: DTypeLike | None = None
    ) -> Array:
        """Returns the ``"sum"``, ``"product"``, ``"max"`` or ``"min"``, in ``dtype`` if given."""
        call = self._negotiate("all_reduce", x, grid_axes, lambda a: _check_op(a, op, dtype))
        flat = call.array.reshape(-1)
        sizes = [len(piece) for piece in call.pieces(flat, 0).values()]
        return call.all_gather(call.reduce_scatter(flat, 0), 0, sizes).reshape(call.array.shape)

    def reduce_scatter(
        self,
        x: ArrayLike,
        op: str = "sum",
        axis: int = 0,
        grid_axes: _Axes = None,
        dtype: DTypeLike | None = None,
    ) -> Array:
        """Returns this rank's piece, along an axis, of what ``all_reduce`` would return."""

        def check(array: Array) -> JsonObject:
            return _check_op(array, op, dtype) | _check_axes(array, axis=axis)

        call = self._negotiate("reduce_scatter", x, grid_axes, check)
        return call.reduce_scatter(call.array, call.options["axis"])

    def broadcast(self, x: ArrayLike | None, root: int = 0, grid_axes: _Axes = None) -> Array:
        """Returns the root's array. ``root`` counts within the group; the others may pass None."""
        call = self._negotiate("broadcast", x, grid_axes, lambda _: {}, root=root)
        whole = np.empty(call.shapes[0], call.dtype) if call.array is None else call.array.copy()
        wait([call.comm.Ibcast(piece, root) for piece in pieces_of(whole)])
        return whole

    def scatter(
        self, x: ArrayLike | None, axis: int = 0, root: int = 0, grid_axes: _Axes = None
    ) -> Array:
        """Returns this rank's piece of the root's array. The others may pass None."""
        call = self._negotiate("scatter", x, grid_axes, partial(_check_axes, axis=axis), root=root)
        axis = call.options["axis"]
        pieces = {} if call.array is None else call.pieces(call.array, axis)
        return call.sendrecv(pieces, {root: call.own_shape(call.shapes[0], axis)})[0]

    def gather(
        self, x: ArrayLike, axis: int = 0, root: int = 0, grid_axes: _Axes = None
    ) -> Array | None:
        """Returns the shards joined along an axis on the root, and None on the other ranks."""

        def check(array: Array) -> JsonObject:
            count = len(self._members(grid_axes))
            return _check_axes(array, axis=axis) | {"root": _as_int(root, "root", 0, count)}

        call = self._negotiate("gather", x, grid_axes, check, "axis")
        shapes = call.shapes if call.comm.rank == root else []
        shards = call.sendrecv({root: call.array}, dict(enumerate(shapes)))
        return np.concatenate(shards, axis) if shards else None

    def all_to_all(
        self, x: ArrayLike, split_axis: int, concat_axis: int, grid_axes: _Axes = None
    ) -> Array:
        """Cuts along one axis, sends each rank its piece, and joins what arrives along another."""
        check = partial(_check_axes, split_axis=split_axis, concat_axis=concat_axis)
        call = self._negotiate("all_to_all", x, grid_axes, check, "concat_axis")
        axis = call.options["split_axis"]
        shapes = {peer: call.own_shape(shape, axis) for peer, shape in enumerate(call.shapes)}
        return np.concatenate(call.sendrecv(call.pieces(call.array, axis), shapes), concat_axis)

    def shift(
        self, x: ArrayLike, offset: int = 1, grid_axes: _Axes = None, wrap: bool = True
    ) -> Array | None:
        """Returns the array of the rank ``offset`` places earlier, or None if there is none."""

        def check(_: Array) -> JsonObject:
            return {"offset": _as_int(offset, "offset"), "wrap": bool(wrap)}

        call = self._negotiate("shift", x, grid_axes, check, _ANY_SHAPE)
        count, own = call.comm.size, call.comm.rank
        to, source = ([p % count] * (wrap or 0 <= p < count) for p in (own + offset, own - offset))
        shapes = {peer: call.shapes[peer] for peer in source}
        return next(iter(call.sendrecv(dict.fromkeys(to, call.array), shapes)), None)

    def halo_exchange(
        self,
        x: ArrayLike,
        width: int | tuple[int, int] = 1,
        axis: int = 0,
        grid_axes: _Axes = None,
        wrap: bool = False,
        fill: float | None = None,
    ) -> Array:
        """Returns the shard extended along an axis by its neighbours' elements.

        ``width`` is the number of elements on each side, or ``(before, after)``. Beyond the ends of
        the whole array, they come from the other end if ``wrap`` is set. Otherwise they are
        ``fill``, or are left out if that is None.
        """

        def check(array: Array) -> JsonObject:
            pair = [_as_int(n, "width", 0) for n in np.broadcast_to(width, 2).tolist()]
            np.full((), fill or 0, array.dtype)  # Raises if NumPy cannot convert the fill value.
            return _check_axes(array, axis=axis) | {"width": pair, "wrap": bool(wrap)}

        call = self._negotiate("halo_exchange", x, grid_axes, check, "axis")
        axis, (before, after), own = call.options["axis"], call.options["width"], call.comm.rank
        edges = np.array([0, *accumulate(shape[axis] for shape in call.shapes)])

        def halo(member: int) -> Array:
            """Returns the indices, in the whole array, of the elements that a member needs."""
            start, end = edges[member : member + 2]
            indices = np.r_[start - before : start, end : end + after]
            return indices % edges[-1] if wrap and edges[-1] else indices

        members, front = range(call.comm.size), np.moveaxis(call.array, axis, 0)
        wanted = {p: (c := halo(p))[(edges[own] <= c) & (c < edges[own + 1])] for p in members}
        pieces = {p: front[indices - edges[own]] for p, indices in wanted.items() if len(indices)}
        owners = np.searchsorted(edges, halo(own), "right") - 1
        counts = {p: int((owners == p).sum()) for p in members if p in owners}
        received = call.sendrecv(pieces, {p: (n, *front.shape[1:]) for p, n in counts.items()})
        border = np.full((before + after, *front.shape[1:]), fill or 0, call.dtype)
        for peer, piece in zip(counts, received, strict=True):
            border[owners == peer] = piece
        kept = np.isin(owners, list(counts)) | (fill is not None)
        parts = [border[:before][kept[:before]], front, border[before:][kept[before:]]]
        return np.ascontiguousarray(np.moveaxis(np.concatenate(parts), 0, axis))


def _check_axes(array: Array, **axes: int) -> JsonObject:
    """Returns the named axes as non-negative numbers, after checking that the array has them."""
    if not array.ndim:
        raise TargetError("a scalar has no axis.")
    return {k: _as_int(v, k, -array.ndim, array.ndim) % array.ndim for k, v in axes.items()}


def _check_op(array: Array, op: str, dtype: DTypeLike | None) -> JsonObject:
    """Returns the options of a reduction, after checking that ``dtype`` loses no values."""
    if op not in _REDUCERS:
        raise TargetError(unknown_name("op", op, _REDUCERS))
    wide = array.dtype if dtype is None else np.dtype(dtype)
    if str(wide) not in SUPPORTED or not np.can_cast(array.dtype, wide):
        raise TargetError(f"dtype must hold every {array.dtype}, and {wide} does not.")
    return {"op": op, "dtype": str(wide)}
