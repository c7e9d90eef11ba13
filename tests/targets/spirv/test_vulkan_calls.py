"""What a call of a Vulkan kernel does with bad indices, odd scalars and sizes, and pickling."""

import json
import pickle

import numpy as np
import pytest
from support import chain, program

import tilewright as tw
from tilewright.scheduler.spaces.target_rules import space_for

pytestmark = pytest.mark.usefixtures("validated")
TABLE = np.arange(50 * 16, dtype="float32").reshape(50, 16)
ROWS = np.arange(24, dtype="int32") * 2
PAIRS = """
@T.prim_func
def main(x: T.handle, shift: T.int32, y: T.handle):
    n = T.int32()
    X = T.match_buffer(x, (n,), "int32")
    Y = T.match_buffer(y, (n,), "int32")
    Pairs = T.alloc_buffer((n, n), "int32")
    for i, j in T.grid(n, n):
        with T.block("pairs"):
            vi, vj = T.axis.remap("SS", [i, j])
            Pairs[vi, vj] = X[vi] * X[vj] + shift
    for i, j in T.grid(n, n):
        with T.block("sum"):
            vi, vj = T.axis.remap("SR", [i, j])
            with T.init():
                Y[vi] = 0
            Y[vi] += Pairs[vi, vj]
"""


def look_up():
    block = ("look_up", "i=24, j=16", "Y[i, j] = Table[Row[i], j]")
    return program("Table[50, 16] Row[24]:int32 Y[24, 16]", "", block)


def with_row(value, rows=ROWS):
    return np.r_[rows[:17], value, rows[18:]].astype(rows.dtype)


def sampled_kernels(workload, count):
    space = space_for(workload, tw.target("vulkan"))
    for vector in space.sample(np.random.default_rng(0), count):
        yield tw.compile(space.build(vector), "vulkan", check=False)


def test_an_index_out_of_range_is_an_error_of_that_call_alone(tmp_path):
    target = tw.target("vulkan:profile=minimum")
    compiled = tw.compile(look_up(), target)
    compiled.export(tmp_path)
    for kernel in (compiled, tw.load_kernel(tmp_path)):
        for bad in (50, -1, 2**31 - 1, -(2**31)):
            for place in (np.asarray, target.array):
                with pytest.raises(tw.TargetError, match=r"index into Table\[50, 16\] is out of"):
                    np.asarray(kernel(place(TABLE), place(with_row(bad))))
            np.testing.assert_array_equal(kernel(TABLE, ROWS), TABLE[ROWS])


def test_indices_are_checked_whatever_the_schedule():
    update = "Y[i, j] += Table[Row[k], j] * W[i, k]"
    block = ("bag", "i=12, j=16, k=24R", update, "Y[i, j] = 0.0")
    bag = program("Table[50, 16] Row[24]:int64 W[12, 24] Y[12, 16]", "", block)
    rows, weights = ROWS.astype("int64"), np.ones((12, 24), "float32")
    for kernel in sampled_kernels(bag, 8):
        with pytest.raises(tw.TargetError, match="index into Table"):
            kernel(TABLE, with_row(2**32 + 3, rows), weights)
        np.testing.assert_array_equal(kernel(TABLE, rows, weights), weights @ TABLE[rows])


def test_a_check_does_not_cost_a_program_its_last_binding():
    block = ("scaled", "i=24, j=16", "Y[i, j] = Table[Row[i], j] * Gain[j]")
    scaled = program("Table[50, 16] Row[24]:int32 Gain[16] Y[24, 16]", "", block)
    kernel = tw.compile(scaled, "vulkan:profile=minimum")
    np.testing.assert_array_equal(kernel(TABLE, ROWS, TABLE[1]), TABLE[ROWS] * TABLE[1])
    with pytest.raises(tw.TargetError, match="index into Table"):
        kernel(TABLE, with_row(50), TABLE[1])


def test_a_store_out_of_range_does_not_happen():
    kernel = tw.compile(
        tw.parse("""
@T.prim_func
def main(Cache: T.Buffer((4, 8), "float32"), position: T.int64):
    for j in range(8):
        Cache[position, j] = 1.0
"""),
        "vulkan",
    )
    cache = tw.target("vulkan").array(np.zeros((4, 8), "float32"))
    for bad in (4, -1, 2**32 + 1):
        kernel(cache, bad)
        with pytest.raises(tw.TargetError, match="index into Cache"):
            tw.target("vulkan").wait()
    kernel(cache, 2)
    assert cache.numpy().sum(1).tolist() == [0, 0, 8, 0]


def test_a_bad_index_ends_a_walk_that_would_never_end():
    walk = tw.parse("""
@T.prim_func
def main(Next: T.Buffer((4,), "int32"), At: T.Buffer((1,), "int32")):
    while At[0] != 0:
        At[0] = Next[At[0]]
""")
    kernel = tw.compile(walk, "vulkan", check=False)
    with pytest.raises(tw.TargetError, match="index into Next"):
        kernel(np.array([0, 2, 3, 9], "int32"), np.array([1], "int32"))


def test_a_program_that_needs_no_check_has_no_status(tmp_path):
    block = ("hashed", "i=24", "Y[i] = Table[(Row[i] * 100000007 + i) % 50, 3]")
    kernel = tw.compile(program("Table[50, 16] Row[24]:int32 Y[24]", "", block), "vulkan")
    hashes = ROWS * 100000007 + np.arange(24, dtype="int32")
    np.testing.assert_array_equal(kernel(TABLE, ROWS), TABLE[hashes % 50, 3])
    kernel.export(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert (manifest["errors"], manifest["needs"]["limits"]["storage_buffers"]) == ([], 3)


def test_64_bit_scalars_are_not_cut_to_32_bits():
    kernel = tw.compile(
        tw.parse("""
@T.prim_func
def main(start: T.int64, seed: T.uint64, Y: T.Buffer((8,), "uint64"), N: T.Buffer((1,), "int32")):
    for i in range(8):
        Y[i] = T.if_then_else(start + T.Cast("int64", i) < T.int64(4), seed, T.uint64(0))
    N[0] = 0
    for k in range(T.min(start, T.int64(5))):
        N[0] += 1
"""),
        "vulkan",
    )
    for start in (2, 2**32, 3 - 2**32, 2**63 - 2):
        y, count = kernel(start, 2**64 - 5)
        assert y.tolist() == [(2**64 - 5) * int(x < 4) for x in np.arange(8) + np.int64(start)]
        assert count[0] == min(max(start, 0), 5)


@pytest.mark.parametrize(
    ("dtype", "target"),
    [("float32", "vulkan"), ("float32", "vulkan:profile=mobile"), ("float16", "vulkan")],
)
def test_the_extreme_of_a_row_with_nan_is_nan_across_threads(dtype, target):
    x = np.random.default_rng(0).normal(size=(8, 100)).astype(dtype)
    x[[1, 2, 3], [0, 41, 99]], x[4], x[5], x[6, 7] = np.nan, -np.inf, np.nan, np.inf
    blocks = [
        (
            name,
            "i=8, k=100R",
            f"{y}[i] = T.{name}({y}[i], X[i, k])",
            f'{y}[i] = T.{dtype}("{start}")',
        )
        for name, y, start in (("max", "High", "-inf"), ("min", "Low", "inf"))
    ]
    sch = tw.Schedule(program(f"X[8, 100]:{dtype} High[8]:{dtype} Low[8]:{dtype}", "", *blocks))
    for name in ("max", "min"):
        i, k = sch.get_loops(name)
        sch.bind(i, "blockIdx.x")
        sch.bind(sch.split(k, [None, 32])[1], "threadIdx.x")
    np.testing.assert_array_equal(tw.compile(sch, target, check=False)(x), [x.max(1), x.min(1)])


def test_empty_buffers_can_be_bound_and_exported(tmp_path):
    sums = tw.parse("""
@T.prim_func
def main(X: T.Buffer((3, 0), "float32"), Y: T.Buffer((3,), "float32"), Z: T.Buffer((0,))):
    for i in range(3):
        Y[i] = 0.0
        for k in range(0):
            Y[i] += X[i, k]
    for k in range(0):
        Z[k] = X[0, k]
""")
    tw.compile(sums, "vulkan", check=False).export(tmp_path)
    y, z = np.ones(3, "float32"), tw.target("vulkan").array(np.ones(0, "float32"))
    tw.load_kernel(tmp_path).bind(X=np.ones((3, 0), "float32"))(y, z)
    assert (y.tolist(), z.numpy().shape) == ([0, 0, 0], (0,))


def test_32_bit_data_needs_no_int64_among_64_bit_loops():
    rolled = tw.parse("""
@T.prim_func
def main(x: T.handle, shift: T.int32, y: T.handle):
    n = T.int64()
    X = T.match_buffer(x, (n, T.int64(16)), "float32")
    Y = T.match_buffer(y, (T.int64(16),), "float32")
    for j in range(T.int64(16)):
        Y[j] = T.if_then_else(shift == 7, T.float32(-1), X[T.Cast("int64", shift), j])
""")
    kernel = tw.compile(rolled, "vulkan:profile=minimum", check=False)
    np.testing.assert_array_equal(kernel(TABLE, 3), TABLE[3])
    assert (kernel(TABLE[:0], 7) == -1).all()
    for table in (TABLE[:0], TABLE[:3]):
        with pytest.raises(tw.TargetError, match="index into X"):
            kernel(table, 3)


def test_symbolic_sizes_from_zero_to_past_the_limit():
    target = tw.target("vulkan")
    kernel = tw.compile(tw.parse(PAIRS), target, check=False)
    for n in (0, 1, 5):
        x = np.arange(n, dtype="int32")
        np.testing.assert_array_equal(kernel(x, 2), x * x.sum() + 2 * n)
        kernel(target.array(x), 3, y := target.array(x))
        np.testing.assert_array_equal(y.numpy(), x * x.sum() + 3 * n)
    # The search does away with the temporary, so only the program as written has one.
    kernel = tw.compile(tw.Schedule(tw.parse(PAIRS)), target, check=False)
    with pytest.raises(tw.TargetError, match=r"n = 46341: a temporary has 8,589,953,124 bytes"):
        kernel(np.zeros(46341, "int32"), 0)


def test_kernels_can_be_pickled(tmp_path):
    compiled, x = tw.compile(chain(), "vulkan"), np.ones((10, 14), "float32")
    compiled(resident := tw.target("vulkan").array(x))
    compiled.export(tmp_path)
    symbolic, counts = tw.compile(tw.parse(PAIRS), "vulkan"), np.arange(3, dtype="int32")
    for kernel, arguments in (
        (compiled, [x]),
        (tw.load_kernel(tmp_path), [x]),
        (compiled.bind(X=resident), []),
        (symbolic, [counts, 1]),
        (symbolic.bind(X=tw.target("vulkan").array(counts)), [1]),
    ):
        expected, copy = kernel(*arguments), pickle.loads(pickle.dumps(kernel))
        np.testing.assert_array_equal(copy(*arguments), expected)
        assert (copy.is_checked, copy.origin) == (True, kernel.origin)
    with pytest.raises(tw.TargetError, match="cannot be pickled"):
        pickle.dumps(resident)
