"""Indices from data and scalars on the CPU: no false error, and no access out of bounds."""

import ctypes
import mmap

import numpy as np
import pytest
from intrinsics import map_of_four
from support import program

import tilewright as tw
from tilewright.primitives.schedule import scheduled_func
from tilewright.scheduler.spaces.target_rules import space_for
from tilewright.targets.cpu.lowering import lower


def fenced(array, at_end=True):
    """Returns a copy of an array next to a page that ends the process if it is touched."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), "uint8")
    for offset in (0, mmap.PAGESIZE + size):
        page = ctypes.c_void_p(memory.ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(page, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    start = mmap.PAGESIZE + (size - array.nbytes) * at_end
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def unscheduled(text):
    return tw.compile(tw.Schedule(tw.parse(f"@T.prim_func\n{text.strip()}")), check=False)


def assert_refuses(kernel, name, *arguments):
    with pytest.raises(tw.TargetError, match=rf"index into {name}\[.* is out of range"):
        kernel(*(fenced(a) if isinstance(a, np.ndarray) else a for a in arguments))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_a_scatter_skips_the_store_whose_index_is_out_of_range(dtype):
    count = ("count", "i=5R", "H[At[i]] = H[At[i]] + 1")
    size = 100 if dtype == "int8" else 200
    sch = tw.Schedule(program(f"At[5]:{dtype} H[{size}]:int32", "", count))
    kernel, limits = tw.compile(sch, check=False), np.iinfo(dtype)
    for bad in {size, limits.max, limits.min or size, min(2**32 + 1, limits.max)}:
        counts = fenced(np.zeros(size, "int32"))
        with pytest.raises(tw.TargetError, match=r"H\["):
            kernel(np.array([bad] * 5, dtype), counts)
        assert not counts.any()
    kernel(at := np.array([0, size - 1, 3, size - 1, 7], dtype), counts)
    np.testing.assert_array_equal(counts, np.bincount(at.astype("int64")))


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint32", "int64", "uint64"])
def test_one_bad_row_among_many_is_found_and_reads_nothing_outside(dtype):
    look = ("look", "i=150, j=16", "Y[i, j] = Table[Row[i], j]")
    sch = tw.Schedule(program(f"Table[64, 16] Row[150]:{dtype} Y[150, 16]", "", look))
    i, j = sch.get_loops("look")
    sch.parallel(sch.split(i, [None, 64])[0])
    sch.vectorize(j)
    kernel, table = tw.compile(sch, check=False), np.arange(1024, dtype="float32").reshape(64, 16)
    assert "scatter" not in kernel.source("asm")
    good, limits = (np.arange(150) % 64).astype(dtype), np.iinfo(dtype)
    for bad in (64, limits.max, limits.min or 64, max(-1, limits.min) or 64):
        for position in (0, 77, 149):
            rows = good.copy()
            rows[position] = bad
            assert_refuses(kernel, "Table", table, rows)
        np.testing.assert_array_equal(kernel(fenced(table), fenced(good)), table[good])


def test_a_gather_into_a_matmul_under_the_search_s_schedules():
    update = "Y[i, j] += Table[Row[i], k] * W[k, j]"
    dense = ("dense", "i=13, j=21, k=19R", update, "Y[i, j] = 0.0")
    source = program("Table[50, 19] Row[13]:int64 W[19, 21] Y[13, 21]", "", dense)
    rng, space = np.random.default_rng(0), space_for(source, tw.target("cpu"))
    table, w = (fenced(rng.integers(-5, 5, s).astype("float32")) for s in ((50, 19), (19, 21)))
    row = fenced(np.r_[rng.integers(0, 50, 12), 49])
    for sch in (source, *map(space.build, space.sample(rng, 3))):
        kernel = tw.compile(sch, check=False)
        np.testing.assert_array_equal(kernel(table, row, w), table[row] @ w)
        assert_refuses(kernel, "Table", table, np.r_[row[:12], 50], w)
        assert_refuses(kernel, "Table", table, np.r_[-(2**40), row[1:]], w)


def test_a_gather_whose_indices_are_cached_tile_by_tile():
    look = ("look", "i=13, j=9", "Y[i, j] = Table[Row[i], j]")
    sch = tw.Schedule(program("Table[50, 9] Row[13]:int32 Y[13, 9]", "", look))
    i, j = sch.get_loops("look")
    outer, _ = sch.split(i, [None, 4])
    sch.compute_at(sch.cache_read("look", "Row", "local"), outer)
    sch.vectorize(j)
    sch.parallel(outer)
    kernel, table = tw.compile(sch, check=False), np.arange(450, dtype="float32").reshape(50, 9)
    row = np.arange(37, 50, dtype="int32")
    np.testing.assert_array_equal(kernel(fenced(table), fenced(row)), table[row])
    assert_refuses(kernel, "Table", table, row + 1)


def test_sparse_rows():
    kernel = unscheduled("""
def main(Start: T.Buffer((4,), "int32"), Column: T.Buffer((5,), "int32"),
         X: T.Buffer((7,), "float32"), Y: T.Buffer((3,), "float32")):
    for i in range(3):
        Y[i] = 0.0
        for k in range(Start[i], Start[i + 1]):
            Y[i] = Y[i] + X[Column[k]]
""")
    x, column = np.arange(7, dtype="float32"), np.array([1, 6, 2, 3, 99], "int32")
    for start, wanted in (([0, 2, 2, 4], [7, 0, 5]), ([50, 4, 0, 1], [0, 0, 1])):
        np.testing.assert_array_equal(kernel(np.array(start, "int32"), column, x), wanted)
    assert_refuses(kernel, "X", np.array([0, 2, 2, 5], "int32"), column, x)
    assert_refuses(kernel, "Column", np.array([0, 2, 2, 9000], "int32"), column % 7, x)


def test_an_error_ends_a_list_walk():
    kernel = unscheduled("""
def main(Next: T.Buffer((4,), "int32"), At: T.Buffer((1,), "int32")):
    while At[0] >= 0 and Next[At[0]] != -2:
        At[0] = Next[At[0]]
""")
    kernel(fenced(np.array([2, -1, 1, 3], "int32"), at_end=False), at := np.zeros(1, "int32"))
    assert at[0] == -1
    assert_refuses(kernel, "Next", np.array([9, 0, 0, 9], "int32"), np.zeros(1, "int32"))


def test_only_the_side_that_is_chosen_is_read_or_checked():
    kernel = unscheduled("""
def main(X: T.Buffer((16,), "int32"), s: T.int32, Y: T.Buffer((4, 16), "bool")):
    for i in T.vectorized(16):
        Y[0, i] = i < 15 and X[i + 1] > 3
        Y[1, i] = i >= 15 or X[i + 1] > 3
        Y[2, i] = T.Select(X[i] < 16, X[X[i]], 0) > 3
        Y[3, i] = T.Select(i < s, X[i + 8], 0) > 3
""")
    x, i = np.arange(16, dtype="int32") * 2, np.arange(16)
    later = np.roll(x, -1) > 3
    wanted = [(i < 15) & later, (i >= 15) | later, (x < 16) & (x[x % 16] > 3), i < 8]
    np.testing.assert_array_equal(kernel(fenced(x), 8), wanted)
    assert_refuses(kernel, "X", x, 9)


def test_a_guarded_transposing_copy_reads_nothing_where_its_guard_fails():
    flip = ("flip", "b=3, i=8, j=8", "Y[b, i, j] = T.if_then_else(b < 2, X[b, j, i], 0.0)")
    sch = tw.Schedule(program("X[2, 8, 8] Y[3, 8, 8]", "", flip))
    sch.vectorize(sch.get_loops("flip")[2])
    x = np.arange(128, dtype="float32").reshape(2, 8, 8)
    got = tw.compile(sch, check=False)(fenced(x))
    np.testing.assert_array_equal(got, np.pad(x.transpose(0, 2, 1), [(0, 1), (0, 0), (0, 0)]))


@pytest.mark.parametrize(
    "statement",
    [
        "Y[i] = X[i + 100, At[i]]",
        "Y[i] = X[0, i * i]",
        "Y[i] = X[At[i] - 1, 0]",
        "if X[i + 1, 0] > 0.0: Y[i] = 1.0",
    ],
)
def test_accesses_that_loading_does_not_prove_are_checked(statement):
    kernel = unscheduled(f"""
def main(X: T.Buffer((4, 4), "float32"), At: T.Buffer((4,), "int32"), Y: T.Buffer((4,), "float32")):
    for i in range(4):
        {statement}
""")
    assert_refuses(kernel, "X", np.ones((4, 4), "float32"), np.zeros(4, "int32"), np.ones(4, "f"))


def test_a_scalar_index_into_a_table_of_any_size():
    kernel = unscheduled("""
def main(table: T.handle, at: T.int64, Y: T.Buffer((8,), "float32")):
    n = T.int32()
    Table = T.match_buffer(table, (n, 8), "float32")
    for j in T.vectorized(8):
        Y[j] = Table[at, j]
""")
    table = np.arange(24, dtype="float32").reshape(3, 8)
    np.testing.assert_array_equal(kernel(fenced(table), 2), table[2])
    for rows, at in ((3, 3), (3, -1), (3, 2**32), (0, 0)):
        assert_refuses(kernel, "Table", table[:rows], at)


def test_indices_that_cannot_leave_their_buffers_cost_no_check():
    stores = "Y[i] = X[At[i] % 8] + X[At[i] & 7] + X[T.max(T.min(At[i], 7), 0)] + X[i * i // 8]"
    sch, target = (
        tw.Schedule(program("X[8] At[8]:int32 Y[8]", "", ("a", "i=8", stores))),
        tw.target(),
    )
    assert lower(scheduled_func(sch), target.instructions, 1).errors == []


def test_a_tensor_intrinsic_beside_a_gather():
    blocks = ("look", "i=8", "G[i] = X[At[i]]"), ("square", "i=8", "Y[i] = G[i] * G[i]")
    sch = tw.Schedule(program("X[5] At[8]:int32 Y[8]", "G[8]", *blocks))
    sch.tensorize(sch.split(*sch.get_loops("square"), [None, 4])[1], map_of_four("A[vi] * A[vi]"))
    kernel, x = tw.compile(sch, check=False), np.arange(5, dtype="float32")
    at = np.arange(8, dtype="int32")
    np.testing.assert_array_equal(kernel(x, at % 5), x[at % 5] ** 2)
    assert_refuses(kernel, "X", x, at)
