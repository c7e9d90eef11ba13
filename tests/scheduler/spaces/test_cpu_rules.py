"""The rules of ``scheduler/spaces/cpu/rules/``, each against NumPy."""

import numpy as np
import pytest
from spaces import assert_all_match, first_pick, primitives_in, schedules_with, space_of
from support import program

import tilewright as tw
from benchmarks.cpu import programs
from tilewright.primitives.core.cursor import find_block
from tilewright.primitives.schedule import scheduled_func
from tilewright.programs import ir

BLUR = program(
    "X[45, 70] Y[39, 64]",
    "A[45, 64] B[43, 64]",
    ("across", "i=45, j=64, k=7R", "A[i, j] += X[i, j + k]", "A[i, j] = 0.0"),
    ("down", "i=43, j=64", "B[i, j] = T.tanh(A[i, j] - A[i + 2, j])"),
    ("again", "i=39, j=64", "Y[i, j] = B[i, j] + B[i + 4, j] + A[i + 1, j]"),
)


def blur(x):
    a = sum(x[:, k : k + 64] for k in range(7))
    b = np.tanh(a[:-2] - a[2:])
    return b[:-4] + b[4:] + a[1:40]


def test_producers_in_a_stencils_tile_have_their_own_knobs():
    schedules = schedules_with(BLUR, 4, attached=1, blocks_0=4)
    assert all(primitives_in(sch).count("compute_nest_at") == 2 for sch in schedules)
    assert_all_match(schedules, blur)


def test_a_stencils_rows_are_unrolled_and_share_their_loads():
    body = "Y[i, j] = X[i, j] + X[i + 1, j] + X[i + 2, j] + X[i + 1, j + 1]"
    workload = program("X[41, 71] Y[39, 70]", "", ("cross", "i=39, j=70", body))
    schedules = schedules_with(workload, 2, rows=4, vector_axis=1, vectors=1)
    assert all("unroll" in primitives_in(sch) for sch in schedules)
    assert_all_match(schedules, lambda x: x[:-2, :-1] + x[1:-1, :-1] + x[2:, :-1] + x[1:-1, 1:])
    space = space_of(workload)
    settings = {"block 0: vector axis": 1, "block 0: vectors": 1}
    first = space.sample(np.random.default_rng(0), 1)[0]
    vectors = [space.closest_vector(settings | {"block 0: rows": n}, first) for n in (1, 3)]
    ((features, _),) = space.described_stages(np.array(vectors))
    assert features["loads"][1] / features["loads"][0] == pytest.approx((5 + 3) / 4)


def test_the_predicted_regions_are_those_that_the_steps_find():
    space = space_of(BLUR)
    for vector in space.sample(np.random.default_rng(1), 12):
        func = scheduled_func(space.build(vector))
        for tilings in space._tilings(vector[0], vector[None]):
            loops = find_block(func, tilings.nest.block).loops
            host = space._tilings(vector[0], vector[None])[tilings.host[0]]
            expected = tilings.sizes.prod() * (host.tasks[0] if tilings.host[0] >= 0 else 1)
            assert np.prod([int(loop.extent) for loop in loops]) == expected


def test_some_nests_may_share_a_loop_while_others_do_not():
    space = space_of(programs.swiglu(20, 50, 30))
    vectors = space.sample(np.random.default_rng(0), 60)
    unfused = vectors[vectors[:, 0] == space.knobs[0].values.index("unfused")]
    assert {primitives_in(space.build(v)).count("compute_nest_at") for v in unfused} == {0, 1, 2}


def test_an_output_shares_a_loop_only_where_each_element_is_written_once():
    residual = program(
        "X[30, 40] R[30, 40] H[30, 40] Y[30, 40]",
        "S[30]",
        ("add", "i=30, j=40", "H[i, j] = X[i, j] + R[i, j]"),
        ("sum", "i=30, k=40R", "S[i] += H[i, k] * H[i, k]", "S[i] = 0.0"),
        ("norm", "i=30, j=40", "Y[i, j] = H[i, j] / S[i]"),
    )
    rows, tiles = (
        schedules_with(residual, 1, attached=1, blocks_0=4, blocks_1=n, vectors=1, parallel=1)[0]
        for n in (1, 2)
    )
    assert [primitives_in(sch).count("compute_nest_at") for sch in (rows, tiles)] == [2, 1]
    assert_all_match([rows, tiles], lambda x, r: (x + r, (x + r) / ((x + r) ** 2).sum(1)[:, None]))


@pytest.mark.parametrize("place", ["whole", "block", "panel"])
def test_a_mask_and_padding_go_into_the_packed_copies(place):
    term = "T.if_then_else(k <= i, L[i, k], 0.0) * T.if_then_else(j >= 1, B[k, j - 1], 0.0)"
    masked = program(
        "L[21, 21] B[21, 36] Y[21, 37]",
        "",
        ("dot", "i=21, j=37, k=21R", f"Y[i, j] += {term}", "Y[i, j] = 0.0"),
    )
    schedules = schedules_with(masked, 2, pack_factor_0=place, pack_factor_1=place)
    for sch in schedules:
        assert "if_then_else" not in str(sch.get(sch.get_block("dot")).body)
    assert_all_match(schedules, lambda lower, b: np.tril(lower) @ np.pad(b, [(0, 0), (1, 0)]))


def test_a_register_tile_may_have_rows_and_columns_beside_its_vector():
    knobs = {"vector_axis": 2, "vectors": 1, "rows": 4, "columns": 3, "row_axis": 1}
    schedules = schedules_with(programs.linear(9, 14, 75), 2, **knobs)
    assert all("T.unroll(4)" in str(sch) and "T.unroll(3)" in str(sch) for sch in schedules)
    assert_all_match(schedules, lambda x, w: x @ w.T)


def test_a_scan_gets_threads_and_a_gather_gets_vectors_too():
    scan = program(
        "X[600, 400] Y[601, 400]", "", ("scan", "i=600, j=400", "Y[i + 1, j] = Y[i, j] + X[i, j]")
    )
    gather = program(
        "T_[900, 256] I[800]:int32 Y[800, 256]",
        "",
        ("take", "i=800, j=256", "Y[i, j] = T_[I[i], j]"),
    )
    for each in (scan, gather):
        assert {"parallel", "vectorize"} <= set(primitives_in(first_pick(each)[0]))


@pytest.mark.parametrize("length", [1300, 3001])
def test_the_predicted_scan_along_long_rows_keeps_few_pages_open(length):
    update = "Y[i, j + 1] = Y[i, j] + X[i, j]"
    scan = program(
        f"X[700, {length}] Y[700, {length + 1}]", "", ("scan", f"i=700, j={length}", update)
    )
    sch = first_pick(scan)[0]
    loops = find_block(scheduled_func(sch), "scan").loops
    widths = [int(loop.extent) for loop in loops if loop.kind == ir.VECTORIZED]
    assert max(widths, default=1) <= 16


def test_a_guest_with_merged_axes_computes_only_what_its_hosts_block_reads():
    first, second = "P[h, w, f] += X[h, w, c] * U[f, c]", "Y[h, w, g] += P[h, w, f] * V[g, f]"
    workload = program(
        "X[7, 7, 8] U[64, 8] V[8, 64] P[7, 7, 64] Y[7, 7, 8]",
        "",
        ("widen", "h=7, w=7, f=64, c=8R", first, "P[h, w, f] = 0.0"),
        ("narrow", "h=7, w=7, g=8, f=64R", second, "Y[h, w, g] = 0.0"),
    )
    sch = tw.Schedule(workload)
    for block in ("widen", "narrow"):
        sch.transform_block_layout(block, lambda h, w, a, b: (h * 7 + w, a, b))
    blocks, _ = sch.split(sch.get_loops("narrow")[0], [None, 10])
    sch.compute_nest_at("widen", blocks)
    sch.parallel(blocks)
    assert int(sch.get(sch.get_loops("widen")[1]).extent) == 10
    assert tw.compile(sch).is_checked
