"""Strided, conditional and ragged accesses run in whole vectors, and stay within their arrays."""

import re

import numpy as np
import pytest
from support import program
from tvm import te, tirx, topi
from vector_support import assembly, assert_computes, built, count, hot_loop, on_x86, small_integers

import tilewright as tw

ONE_LANE = r"\tv(insertps|extractps|pinsr|pextr|gather|movss\t(?!\.|%xmm\d+, %xmm))"
"""A move between registers is a blend of whole vectors, which LLVM picks for some CPUs."""
ISAS = ["avx2", "avx512vnni"]


def vectorized(source, block, axis=-1, lanes=16, inside=()):
    """Returns a schedule with lanes along one loop, and the loops ``inside`` unrolled."""
    sch = tw.Schedule(source)
    loops = sch.get_loops(block)
    outer, inner = sch.split(loops[axis], [None, lanes])
    unrolled = [loops[n] for n in inside]
    loops[axis] = outer
    sch.reorder(*(loop for loop in loops if loop not in unrolled), *unrolled, inner)
    for loop in unrolled:
        sch.unroll(loop)
    sch.vectorize(inner)
    return sch


def assert_at_both_widths(sch, inputs, *expected):
    for vector_bytes in (32, 64):
        assert_computes(built(sch, vector_bytes), inputs, *expected)


def every_nth(stride, dtype, n):
    size, first = abs(stride) * (n - 1) + 1, 0 if stride > 0 else abs(stride) * (n - 1)
    block = ("pick", f"i={n}", f"Y[i] = X[{first} + {stride} * i]")
    return vectorized(program(f"X[{size}]:{dtype} Y[{n}]:{dtype}", "", block), "pick", lanes=32)


@pytest.mark.parametrize(
    ("stride", "dtype"),
    [(2, "float32"), (3, "uint8"), (4, "float64"), (-1, "int16"), (-3, "float16")],
)
def test_a_small_stride_reads_no_further_than_its_last_element(stride, dtype):
    x = small_integers((abs(stride) * 76 + 1,), dtype, 0, 99)
    assert_at_both_widths(every_nth(stride, dtype, 77), [x], x[::stride].copy())


def complex_product(n):
    body = "Y[i, 0] = A[i, 0] * B[i, 0] - A[i, 1] * B[i, 1]\n"
    body += "Y[i, 1] = A[i, 0] * B[i, 1] + A[i, 1] * B[i, 0]"
    return vectorized(program(f"A[{n}, 2] B[{n}, 2] Y[{n}, 2]", "", ("mul", f"i={n}", body)), "mul")


def planes_to_pixels(n, channels):
    block = ("mix", f"i={n}, c={channels}", "Y[i, c] = X[c, i] + Z[i, c]")
    arguments = f"X[{channels}, {n}] Z[{n}, {channels}] Y[{n}, {channels}]"
    return vectorized(program(arguments, "", block), "mix", 0, inside=[1])


def test_interleaved_elements_are_loaded_and_stored_together():
    a, b = small_integers((45, 2)), small_integers((45, 2))[::-1].copy()
    product = a.view("complex64") * b.view("complex64")
    assert_at_both_widths(complex_product(45), [a, b], product.view("float32"))
    for channels in (3, 4, 7):
        x, z = small_integers((channels, 45)), small_integers((45, channels))
        assert_at_both_widths(planes_to_pixels(45, channels), [x, z], x.T + z)


def test_a_store_with_gaps_leaves_them_alone():
    block = ("two", "i=32, c=2", "Y[i, c] = X[c, i]")
    sch = vectorized(program("X[2, 32] Y[32, 3]", "", block), "two", 0, inside=[1])
    x, y = small_integers((2, 32)), np.full((32, 3), 77, "float32")
    y[:, :2] = x.T
    assert_computes(built(sch), [x], y)


def test_strided_statements_keep_their_order():
    body = "Y[i, 0] = X[i]\nY[i, 1] = Y[i, 0] + 1.0\nY[i, 0] = Y[i, 1] * 2.0"
    sch = vectorized(program("X[32] Y[32, 2]", "", ("steps", "i=32", body)), "steps")
    x = small_integers((32,))
    assert_computes(built(sch), [x], np.stack([2 * x + 2, x + 1], 1))


def channels_in_lanes(channels, pixels, rows):
    """Returns a 1 x 1 convolution with a residual, whose lanes are strided in the output."""
    dot = (
        "dot",
        f"c={channels}, x={pixels}, k=40R",
        "S[c, x] += W[k, c] * X[k, x]",
        "S[c, x] = 0.0",
    )
    add = ("add", f"c={channels}, x={pixels}", "Y[c, x] = T.max(S[c, x] + R[c, x], 0.0)")
    shape = f"[{channels}, {pixels}]"
    arguments = f"W[40, {channels}] X[40, {pixels}] R{shape} Y{shape}"
    sch = tw.Schedule(program(arguments, f"S{shape}", dot, add))
    c, x, k = sch.get_loops("dot")
    (c, lanes), (x, row) = sch.split(c, [None, 16]), sch.split(x, [None, rows])
    sch.reorder(c, x, k, row, lanes)
    sch.reverse_compute_at("add", x)
    for inner, outer in ((lanes, row), sch.get_loops("add")[-2:]):
        sch.reorder(outer, inner)
        sch.unroll(outer)
        sch.vectorize(inner)
    return sch


@pytest.mark.parametrize(("channels", "rows"), [(32, 4), (28, 7), (19, 6)])
def test_a_tile_is_transposed_on_the_way_out(channels, rows):
    w, x, r = (small_integers(shape) for shape in ((40, channels), (40, 23), (channels, 23)))
    assert_at_both_widths(
        channels_in_lanes(channels, 23, rows), [w, x, r], np.maximum(w.T @ x + r, 0)
    )


def repacked(order, co, ci, dtype="float32"):
    sizes = dict(zip("oiyx", (co, ci, 3, 3), strict=True))
    axes, shape = ", ".join(f"{a}={sizes[a]}" for a in order), [sizes[a] for a in order]
    block = ("pack", axes, f"P[{', '.join(order)}] = W[o, i, y, x]")
    return vectorized(program(f"W[{co}, {ci}, 3, 3]:{dtype} P{shape}:{dtype}", "", block), "pack")


@pytest.mark.parametrize(
    ("order", "dtype"), [("iyxo", "float32"), ("yxio", "int16"), ("xiyo", "float64")]
)
def test_a_transposing_copy_may_be_ragged(order, dtype):
    w = small_integers((28, 7, 3, 3), dtype)
    packed = np.einsum(f"oiyx->{order}", w).copy()
    assert_at_both_widths(repacked(order, 28, 7, dtype), [w], packed)


def pooled(size):
    x = te.placeholder((1, 2, size, size), name="X")
    y = topi.nn.pool2d(x, (3, 3), (2, 2), (1, 1), (1, 1, 1, 1), "max")
    sch = tw.Schedule(tw.load(te.create_prim_func([x, y])))
    sch.compute_inline("pad_temp")
    *_, column, ky, kx = sch.get_loops("pool_max")
    lanes = sch.split(column, [None, 16])[1]
    sch.reorder(ky, kx, lanes)
    sch.unroll(ky)
    sch.unroll(kx)
    sch.vectorize(lanes)
    return sch


@pytest.mark.parametrize("size", [13, 131])
def test_inlined_padding_is_never_read(size):
    x = small_integers((1, 2, size, size), low=-99, high=0)
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=-np.inf)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::2, ::2]
    assert_at_both_widths(pooled(size), [x], windows.max((4, 5)))


def selected(value, n=150):
    block = ("pick", f"i={n}, j={n}", f"Y[i, j] = {value}")
    return vectorized(program(f"X[{n}, {n}] Y[{n}, {n}]", "", block), "pick")


I, J = np.indices((150, 150))  # noqa: E741
SELECTS = {
    "T.if_then_else(j < 75, -X[i, j + 75], X[i, j - 75])": lambda x: np.hstack(
        [-x[:, 75:], x[:, :75]]
    ),
    "T.if_then_else(j <= i, X[i, j], -1.0)": lambda x: np.where(J <= I, x, -1),
    "T.if_then_else(i > 0 and j > 2, X[i - 1, j - 3], 0.0)": lambda x: np.pad(x, [(1, 0), (3, 0)])[
        :150, :150
    ],
    "T.if_then_else(i + j < 150, X[i, 149 - i - j], X[i + j - 150, i])": lambda x: np.where(
        I + J < 150, x[I, (149 - I - J) % 150], x[(I + J) % 150, I]
    ),
    "T.if_then_else(i != j, X[i, j], 5.0)": lambda x: np.where(I != J, x, 5),
    "T.if_then_else(j % 2 == 0, X[i, j + 1], X[i, j - 1])": lambda x: x[I, J ^ 1],
    "T.if_then_else(j < i, X[i - 1, 0], 3.0)": lambda x: np.where(J < I, x[I - 1, 0], 3),
}


@pytest.mark.parametrize("value", SELECTS)
def test_a_select_on_indices_reads_only_the_side_that_it_chooses(value):
    x = small_integers((150, 150))
    assert_computes(built(selected(value)), [x], SELECTS[value](x).astype("float32"))


def test_partitioning_fuses_no_product():
    block = ("step", "i=64", "Y[i] = T.if_then_else(i < 8, 0.0, Y[i]) + X[i] * X[i]")
    sch = vectorized(program("X[64] Y[64]", "", block), "step", lanes=8)
    x = np.random.default_rng(0).uniform(1, 2, 64).astype("float32")
    built(sch)(x, y := -(x * x))
    np.testing.assert_array_equal(y[8:], 0)


def test_a_symbolic_tail_is_masked():
    n = tirx.Var("n", "int32")
    a, b, k = (
        te.placeholder((3, 20), name="A"),
        te.placeholder((20, n), name="B"),
        te.reduce_axis((0, 20)),
    )
    c = te.compute((3, n), lambda i, j: te.sum(a[i, k] * b[k, j], k), "C")
    sch = tw.Schedule(tw.load(te.create_prim_func([a, b, c])))
    i, j, k = sch.get_loops("C")
    outer, lanes = sch.split(j, [None, 16])
    sch.reorder(outer, k, i, lanes)
    sch.unroll(i)
    sch.vectorize(lanes)
    kernel = built(sch)
    for size in (1, 9, 16, 47):
        x, y = small_integers((3, 20)), small_integers((20, size))
        assert_computes(kernel, [x, y], x @ y)


def short_rows(n, dtype="float32"):
    block = ("add", f"i=500, j={n}", "Y[i, j] = X[i, j] + Z[j]")
    source = program(f"X[500, {n}]:{dtype} Z[{n}]:{dtype} Y[500, {n}]:{dtype}", "", block)
    return vectorized(source, "add", lanes=n)


@pytest.mark.parametrize(
    ("n", "dtype"), [(3, "float64"), (7, "float32"), (14, "float32"), (29, "int8")]
)
def test_a_ragged_vector_stays_within_its_array(n, dtype):
    x, z = small_integers((500, n), dtype), small_integers((n,), dtype)
    assert_at_both_widths(short_rows(n, dtype), [x, z], x + z)


@on_x86
@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize(
    "schedule",
    [
        lambda: every_nth(2, "float32", 4096),
        lambda: complex_product(4096),
        lambda: planes_to_pixels(4096, 3),
        lambda: channels_in_lanes(32, 28, 7),
        lambda: repacked("iyxo", 32, 64),
        lambda: pooled(128),
        lambda: short_rows(7),
    ],
)
def test_no_element_is_moved_on_its_own(schedule, isa):
    text = assembly(schedule(), isa)
    assert not [line for line in text.splitlines() if re.match(ONE_LANE, line)]


@on_x86
@pytest.mark.parametrize("isa", ISAS)
def test_the_interior_has_no_test(isa):
    blocks = re.split(r"\n\.LBB|\n\tj", assembly(pooled(1024), isa))
    windows = [block for block in blocks if block.count("vmaxps") >= 8]
    assert any(not re.search("vmaskmov|kmov|vpcmp", block) for block in windows)
    rotated = selected("T.if_then_else(j < 512, -X[i, j + 512], X[i, j - 512])", 1024)
    assert not count(hot_loop(assembly(rotated, isa), "vxorps"), "vmaskmov|kmov|vpcmp|vblend")
