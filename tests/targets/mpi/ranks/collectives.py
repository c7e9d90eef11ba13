"""Runs under mpiexec: every collective against NumPy, over every subset of a grid's axes."""

import itertools
import sys
import warnings

import numpy as np
import pytest

import tilewright as tw
from tilewright.programs.dtypes import numpy_type
from tilewright.targets.mpi.runtime import transport

REDUCERS = {"sum": np.sum, "product": np.prod, "max": np.max, "min": np.min}


def shard_of(rank, axis=None, dtype="float32"):
    """Returns a rank's test data. Along ``axis``, the shards are uneven and some are empty."""
    shape = [3, 4]
    if axis is not None:
        shape[axis] = (2, 0, 5, 1)[rank % 4]
    return np.random.default_rng(rank).integers(-3, 4, shape).astype(dtype)


def assert_same(got, expected):
    np.testing.assert_array_equal(got, expected, strict=True)
    assert got.flags.c_contiguous


def check_group(grid, axes):
    places = itertools.product(*(range(grid.shape[axis]) for axis in axes))
    coords = [
        [dict(zip(axes, at, strict=True)).get(*pair) for pair in enumerate(grid.coords)]
        for at in places
    ]
    members = [int(np.ravel_multi_index(at, grid.shape)) for at in coords]
    own, count, rank = members.index(grid.rank), len(members), grid.rank
    root, over = count - 1, {"grid_axes": axes}
    for axis in (0, 1):
        shards = [shard_of(member, axis) for member in members]
        whole = np.concatenate(shards, axis)
        assert_same(grid.all_gather(shards[own], axis, **over), whole)
        gathered = grid.gather(shards[own], axis, root, **over)
        assert (gathered is None) == (own != root)
        assert_same(whole if gathered is None else gathered, whole)
        piece = grid.scatter(whole if own == root else None, axis, root, **over)
        assert_same(piece, np.array_split(whole, count, axis)[own])
        exchanged = grid.all_to_all(shards[own], 1 - axis, axis, **over)
        assert_same(exchanged, np.array_split(whole, count, 1 - axis)[own])
        assert_same(grid.shift(shards[own], 1, **over), shards[own - 1])
        start = sum(shard.shape[axis] for shard in shards[:own])
        elements = np.arange(start - 3, start + shards[own].shape[axis] + 2)
        halo = {"x": shards[own], "width": (3, 2), "axis": axis, **over}
        inside = elements[(elements >= 0) & (elements < whole.shape[axis])]
        assert_same(grid.halo_exchange(**halo), whole.take(inside, axis))
        padded = np.pad(whole, [(3, 2) if d == axis else (0, 0) for d in (0, 1)], constant_values=9)
        assert_same(grid.halo_exchange(**halo, fill=9), padded.take(elements + 3, axis))
        if whole.size:
            assert_same(
                grid.halo_exchange(**halo, wrap=True), whole.take(elements, axis, mode="wrap")
            )
    assert (grid.shift(shard_of(rank), -1, wrap=False, **over) is None) == (own == root)
    assert_same(
        grid.broadcast(shard_of(rank, 0) if own == root else None, root, **over),
        shard_of(members[root], 0),
    )
    for (op, reduce), (narrow, wide) in zip(
        REDUCERS.items(),
        [("float16", None), ("int8", "int64"), ("float32", "float64"), ("int32", None)],
        strict=True,
    ):
        stack = np.array([shard_of(member, dtype=narrow) for member in members], wide or narrow)
        total, x = reduce(stack, 0).astype(stack.dtype), shard_of(rank, dtype=narrow)
        assert_same(grid.all_reduce(x, op, dtype=wide, **over), total)
        assert_same(
            grid.reduce_scatter(x, op, 1, dtype=wide, **over), np.array_split(total, count, 1)[own]
        )


def check_hard_values(grid):
    def reduced(values, dtype, op):
        """Reduces one value from each of the first three ranks, and a neutral one from the rest."""
        own = values[grid.rank] if grid.rank < 3 else {"sum": 0, "product": 1}.get(op, values[0])
        with warnings.catch_warnings(action="error"):
            total = grid.all_reduce(np.full(7, own, numpy_type(dtype)), op)
        assert total.dtype == numpy_type(dtype)
        return total.astype(float)

    for dtype, op in itertools.product(("float16", "bfloat16", "float64"), ("max", "min")):
        for values in itertools.permutations((1, -np.inf, np.nan)):
            assert np.isnan(reduced(values, dtype, op)).all()
    for values, dtype, op, expected in [
        ((60000, 60000, -60000), "float16", "sum", 60000),
        ((256, 1, 1), "bfloat16", "sum", 258),
        ((3e38, 3e38, 0), "float32", "sum", np.inf),
        ((100, 100, 100), "int8", "sum", 44),
        ((16, 16, 3), "uint8", "product", 0),
        ((1, 1, 0), "bool", "sum", 1),
        ((1, 1, 0), "bool", "min", 0),
    ]:
        assert reduced(values, dtype, op).tolist() == [expected] * 7
    assert grid.all_reduce(np.ones((0, 3))).shape == (0, 3)


def check_errors(grid):
    x, is_last = shard_of(0), grid.rank == grid.size - 1
    for call, message in [
        (lambda: tw.Grid((grid.size, 2)), f"needs {2 * grid.size} ranks, and this job has"),
        (lambda: grid.all_gather(x[:2] if is_last else x, 1), r"float32\[2, 4\]"),
        (lambda: grid.all_gather(x, 2 if is_last else 1), "axis must be an integer from -2 to 1"),
        (lambda: grid.all_reduce(x, "mean" if is_last else "max"), "unknown op 'mean'"),
        (lambda: grid.all_reduce(x, dtype="int32"), "must hold every float32"),
        (lambda: (grid.shift if is_last else grid.all_gather)(x), "calls shift"),
        (lambda: grid.halo_exchange(x.astype("int8"), fill=300 * is_last), "300"),
        (lambda: grid.broadcast(x, grid.size), "root must be"),
        (lambda: grid.broadcast(x, grid_axes=[7]), "a grid axis must be"),
    ]:
        with pytest.raises(tw.TargetError, match=message):
            call()


def main(shape):
    with tw.Grid(shape) as grid:
        subsets = [
            s for n in range(len(shape) + 1) for s in itertools.combinations(range(len(shape)), n)
        ]
        for axes in [*subsets, subsets[-1][::-1]]:
            check_group(grid, list(axes))
        made = list(grid._channel._groups.values())
        check_errors(grid)
        check_hard_values(grid)
        gathered = grid.all_gather(shard_of(grid.rank), axis=1)
        assert_same(gathered, np.hstack([shard_of(rank) for rank in range(grid.size)]))
        assert np.isnan(grid.all_reduce(np.float32(np.nan if grid.rank == 1 else 0), "max"))
        grid.shift(gathered, grid_axes=[0])
        assert list(grid._channel._groups.values()) == made
    assert made
    assert all(comm == transport.load_mpi().COMM_NULL for comm in made)
    with pytest.raises(tw.TargetError, match="closed"):
        grid.shift(gathered)
    assert "tvm" not in sys.modules
    print(f"gathered {gathered.shape}\n", end="")


main(tuple(map(int, sys.argv[1].split("x"))))
