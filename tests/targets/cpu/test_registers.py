"""Reductions and scans keep their values in registers, and their results exactly."""

import re

import numpy as np
import pytest
from support import assert_matches_reference, program
from tvm import te, topi
from vector_support import (
    assembly,
    assert_computes,
    built,
    count,
    hot_loop,
    inner_loops,
    on_x86,
    small_integers,
)

import tilewright as tw
from tilewright.primitives.schedule import scheduled_func
from tilewright.programs import ir
from tilewright.targets.cpu.lowering import lower

ROWS, TERMS = 39, 75


def in_lanes(sch, block, rows=1, vectors=2, lanes=8):
    """Puts lanes along a block's reduction, in two blocks of terms, for some rows at a time."""
    i, k = sch.get_loops(block)
    (outer, row), (part, step, *inner) = (
        sch.split(i, [None, rows]),
        sch.split(k, [2, None, vectors, lanes]),
    )
    sch.reorder(outer, part, step, row)
    sch.unroll(row)
    sch.unroll(inner[0])
    sch.vectorize(inner[1])
    return sch, part, outer


def across_rows(sch, block, lanes=16):
    i, k = sch.get_loops(block)
    inner = sch.split(i, [None, lanes])[1]
    sch.reorder(k, inner)
    sch.vectorize(inner)
    return sch


def topi_selection(function, dtype="float32", **options):
    x = te.placeholder((ROWS, TERMS), dtype, "X")
    return tw.load(te.create_prim_func([x, function(x, 1, **options)])), "X_red_temp"


def written_selection(body, start):
    block = ("best", f"i={ROWS}, k={TERMS}R", body, f"V[i] = {start}; At[i] = 500")
    return program(f"X[{ROWS}, {TERMS}] At[{ROWS}]:int32 V[{ROWS}]", "", block), "best"


SELECTIONS = {
    "argmin": lambda: topi_selection(topi.argmin),
    "last argmax": lambda: topi_selection(topi.argmax, select_last_index=True),
    "of float16": lambda: topi_selection(topi.argmax, "float16"),
    "of int8": lambda: topi_selection(topi.argmin, "int8"),
    "skipping NaN": lambda: written_selection(
        "if X[i, k] <= V[i]:\n    V[i] = X[i, k]\n    At[i] = k", "T.infinity('float32')"
    ),
    "keeping NaN": lambda: written_selection(
        "At[i] = T.Select(X[i, k] > V[i], 3 * k - 7, At[i])\nV[i] = T.max(V[i], X[i, k])", 8.0
    ),
    "counting down": lambda: written_selection(
        "if X[i, k] > V[i]:\n    V[i] = X[i, k]\n    At[i] = 99 - k", 0.0
    ),
}


def with_ties_and_nan(dtype):
    x = small_integers((ROWS, TERMS), dtype)
    if "float" in dtype:
        x[0], x[1], x[2], x[3] = np.inf, -np.inf, np.nan, np.finfo(dtype).max
        for row in range(4, 24):
            x[row, [row * 7 % TERMS, -(row % 3)]] = np.nan, (np.inf, -np.inf, np.nan, 1)[row % 4]
    else:
        x[0], x[1] = 127, -128
    return x


@pytest.mark.parametrize("name", SELECTIONS)
def test_a_selection_keeps_its_rules_for_ties_and_nan(name):
    source, block = SELECTIONS[name]()
    x = with_ties_and_nan(source.arguments[0].dtype)
    expected = built(tw.Schedule(source))(x)
    expected = list(expected) if len(source.arguments) > 2 else [expected]
    if name == "argmin":
        np.testing.assert_array_equal(expected[0][24:], x[24:].argmin(1))
    assert_computes(built(across_rows(tw.Schedule(source), block)), [x], *expected)
    sch, part, outer = in_lanes(tw.Schedule(source), block, rows=2)
    assert_computes(built(sch), [x], *expected)
    # The second block of terms now starts from what the first left in memory.
    sch.reorder(part, outer)
    assert_computes(built(sch), [x], *expected)


@on_x86
@pytest.mark.parametrize("isa", ["avx2", "avx512vnni"])
def test_an_argmin_runs_in_vectors_either_way(isa):
    x = te.placeholder((32, 4096), name="X")
    along = tw.Schedule(tw.load(te.create_prim_func([x, topi.argmin(x, 1)])))
    across = tw.Schedule(tw.load(te.create_prim_func([x, topi.argmin(x, 0)])))
    for sch in (in_lanes(along, "X_red_temp", lanes=16)[0], across_rows(across, "X_red_temp")):
        assert not count(hot_loop(assembly(sch, isa), "vminps"), r"v\w+ss$")


WELFORD = "N[i] += 1.0\nd = X[k, i] - M[i]\nM[i] += d / N[i]\nV[i] += d * (X[k, i] - M[i])"


def test_welford_runs_in_vectors():
    block = ("welford", "i=37, k=100R", WELFORD, "N[i] = 0.0; M[i] = 0.0; V[i] = 0.0")
    sch = across_rows(tw.Schedule(program("X[100, 37] M[37] V[37]", "N[37]", block)), "welford")
    mean, squares = assert_matches_reference(sch)(x := small_integers((100, 37)))
    np.testing.assert_allclose([mean, squares / 100], [x.mean(0), x.var(0)], atol=1e-4)
    assert not count(hot_loop(assembly(sch), "vdivps"), r"v\w+ss$")


def products(dtype, rows, columns, lanes):
    update = "Y[i, j] += A[i, k] * B[j, k]"
    block = ("dot", "i=9, j=23, k=150R", update, f"Y[i, j] = T.{dtype}(1)")
    sch = tw.Schedule(program(f"A[9, 150]:{dtype} B[23, 150]:{dtype} Y[9, 23]:{dtype}", "", block))
    pairs = zip(sch.get_loops("dot"), (rows, columns, lanes), strict=True)
    outer, inner = zip(*(sch.split(loop, [None, n]) for loop, n in pairs), strict=True)
    sch.reorder(*outer, inner[1], inner[0], inner[2])
    sch.unroll(inner[0])
    sch.unroll(inner[1])
    sch.vectorize(inner[2])
    return sch


@pytest.mark.parametrize(
    ("dtype", "tile", "vector_bytes"),
    [
        ("float32", (4, 3, 8), 32),
        ("float32", (3, 5, 32), 64),
        ("float32", (2, 2, 6), 32),
        ("float64", (1, 7, 8), 64),
        ("int16", (5, 4, 16), 32),
        ("float16", (2, 3, 4), 16),
    ],
)
def test_the_lanes_of_a_tile_are_combined_together(dtype, tile, vector_bytes):
    a, b = (small_integers((n, 150), dtype, -3, 3) for n in (9, 23))
    assert_computes(built(products(dtype, *tile), vector_bytes), [a, b], a @ b.T + 1)


@on_x86
def test_a_tile_of_dot_products_ends_in_vectors():
    block = ("dot", "j=8, k=4096R", "Y[j] += A[k] * B[j, k]", "Y[j] = 0.0")
    sch = tw.Schedule(program("A[4096] B[8, 4096] Y[8]", "", block))
    j, k = sch.get_loops("dot")
    outer, lanes = sch.split(k, [None, 8])
    sch.reorder(outer, j)
    sch.unroll(j)
    sch.vectorize(lanes)
    text = assembly(sch)
    assert "vaddss" not in text
    assert text.count("vaddps") + text.count("vhaddps") <= 8


@pytest.mark.parametrize("kind", ["unroll", "vectorize"])
@pytest.mark.parametrize("is_reversed", [False, True])
def test_a_scan_carries_its_value(kind, is_reversed):
    at, before = ("44 - k", "45 - k") if is_reversed else ("k", "k - 1")
    step = f"Y[i, {at}] = T.if_then_else(k == 0, X[i, {at}], Y[i, {before}] + X[i, {at}] * 0.1)"
    sch = tw.Schedule(program("X[11, 45] Y[11, 45]", "", ("scan", "i=11, k=45", step)))
    i, k = sch.get_loops("scan")
    (outer, rows), (part, *steps) = sch.split(i, [None, 8]), sch.split(k, [2, None, 2])
    sch.reorder(part, outer, *steps, rows)
    getattr(sch, kind)(rows)
    x, order = small_integers((11, 45)), slice(None, None, -1 if is_reversed else 1)
    terms = np.concatenate([x[:, order][:, :1], x[:, order][:, 1:] * np.float32(0.1)], 1)
    assert_computes(built(sch), [x], np.ascontiguousarray(terms.cumsum(1)[:, order]))


@on_x86
def test_a_scan_in_a_parallel_loop_loads_only_its_terms():
    first = ("first", "i=64", "Y[i, 0] = X[i, 0]")
    rest = ("rest", "i=64, k=999", "Y[i, k + 1] = Y[i, k] + X[i, k + 1]")
    sch = tw.Schedule(program("X[64, 1000] Y[64, 1000]", "", first, rest))
    i, k = sch.get_loops("rest")
    outer, rows = sch.split(i, [None, 4])
    sch.reorder(k, rows)
    sch.unroll(rows)
    sch.parallel(outer)
    text = tw.compile(sch, "cpu:isa=avx2,threads=2", check=False).source("asm")
    loop = max(inner_loops(text), key=lambda loop: loop["vaddss"])
    assert loop["vaddss"] == loop["vmovss"] >= 4  # The terms are memory operands.


@on_x86
def test_an_unrolled_window_does_not_spill_a_full_tile():
    update = "Y[x, c] += X[n, x + k] * W[n, k, c]"
    block = ("conv", "n=500R, k=5R, x=6, c=16", update, "Y[x, c] = 0.0")
    sch = tw.Schedule(program("X[500, 10] W[500, 5, 16] Y[6, 16]", "", block))
    _, k, x, c = sch.get_loops("conv")
    sch.unroll(k)
    sch.unroll(x)
    sch.vectorize(c)
    loop = hot_loop(assembly(sch), "vfmadd")
    assert (count(loop, "vfmadd"), loop["vbroadcastss"], count(loop, "vmov")) == (60, 30, 10)
    x, w = small_integers((500, 10)), small_integers((500, 5, 16))
    windows = np.lib.stride_tricks.sliding_window_view(x, 5, 1)
    assert_computes(built(sch), [x, w], np.einsum("nxk,nkc->xc", windows, w))


def test_the_status_of_index_checks_is_never_held_in_a_register():
    look = ("look", "i=150", "Y[i] = Table[Row[i]]")
    sch = tw.Schedule(program("Table[64] Row[150]:int32 Y[150]", "", look))
    sch.parallel(sch.split(sch.get_loops("look")[0], [None, 64])[0])
    lowered = lower(scheduled_func(sch), tw.target("cpu").instructions, 2)
    accesses = ir.accesses(lowered.body, lowered.params[-1])
    assert accesses
    assert not any(isinstance(access, ir.Load) for access in accesses)


def stack_accesses_in_products(sch):
    """Counts, for each innermost loop with multiply-adds, the instructions that use the stack."""
    text = tw.compile(sch, "cpu:isa=avx512", check=False).source("asm")
    loops = re.findall(r"(\.LBB\w+):\n((?:(?!\.LBB).*\n)*?)\tj\w+\t\1\n", text)
    return [body.count("(%rsp)") for _, body in loops if "vfmadd" in body]


@on_x86
@pytest.mark.parametrize(("columns", "result"), [(24, "Y[i, j, 0]"), (32, "Y[i, j, 2]")])
def test_ragged_and_scattered_tiles_stay_in_registers(columns, result):
    shapes = f"A[48, 64] B[64, {columns}] Y[48, {columns}, {int(result[-2]) * 20 + 1}]"
    axes = f"i=48, j={columns}, k=64R"
    sch = tw.Schedule(
        program(shapes, "", ("dot", axes, f"{result} += A[i, k] * B[k, j]", f"{result} = 0.0"))
    )
    i, j, k = sch.get_loops("dot")
    (tiles, rows), (panels, lanes) = sch.split(i, [None, 12]), sch.split(j, [None, 16])
    steps, unrolled = sch.split(k, [None, 4])
    sch.reorder(panels, tiles, steps, unrolled, rows, lanes)
    for loop in (unrolled, rows):
        sch.unroll(loop)
    sch.vectorize(lanes)
    assert set(stack_accesses_in_products(sch)) == {0}
    assert_matches_reference(sch)
