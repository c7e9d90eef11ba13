"""One kernel serves a range of sizes: ``sizes=``, variants, their records, and their exports."""

import json
import pickle

import numpy as np
import pytest
from support import output_of, run_cli

import tilewright as tw
from benchmarks.cpu import symbolic_programs
from benchmarks.cpu.symbolic_programs import FIVE, assert_right_at, constants_of, inputs_at
from tilewright.programs.size_ranges.conditions import first_match
from tilewright.programs.size_ranges.values import checked_sizes
from tilewright.scheduler.building.provenance import provenance_of
from tilewright.scheduler.spaces.size_choice import choose_variants

SMALL = {
    "linear": {"inputs": 40, "outputs": 52},
    "softmax": {"rows": 10},
    "attention": {"heads": 2, "width": 16},
    "decoding": {"heads": 3, "width": 16},
    "gram": {"width": 20},
}
CACHE = """
@T.prim_func
def attend(Q: T.Buffer((4, 16), "float32"), K: T.Buffer((4, 70, 16), "float32"),
           O: T.Buffer((4, 16), "float32"), length: T.int32):
    S = T.alloc_buffer((4, length), "float32")
    for h, j, d in T.grid(4, length, 16):
        with T.block("scores"):
            vh, vj, vd = T.axis.remap("SSR", [h, j, d])
            with T.init():
                S[vh, vj] = 0.0
            S[vh, vj] += Q[vh, vd] * K[vh, vj, vd]
    for h, d, j in T.grid(4, 16, length):
        with T.block("mix"):
            vh, vd, vj = T.axis.remap("SSR", [h, d, j])
            with T.init():
                O[vh, vd] = 0.0
            O[vh, vd] += S[vh, vj] * K[vh, vj, vd]
"""


def small(name):
    return FIVE[name][0](**SMALL[name]), FIVE[name][1]


def by_hand(program, tile=8):
    """Returns a linear layer with one schedule for up to two rows, and another for more."""
    sch = tw.Schedule(program)
    for rows in (1, 3):
        i, j, k = sch.get_loops("product")
        (i0, i1), (j0, j1) = (
            sch.split(i, [None, rows]),
            sch.split(j, [None, tile if rows > 1 else 8]),
        )
        sch.reorder(j0, i0, k, i1, j1)
        sch.pack("product", "W")
        sch.unroll(i1)
        sch.vectorize(j1)
        if rows == 1:
            sch.end_variant({"n": 2})
    return sch


@pytest.mark.parametrize("name", FIVE)
def test_a_symbolic_program_gets_predicted_vector_code_that_is_right_at_every_size(name):
    program, oracle = small(name)
    kernel = tw.compile(program, constants=constants_of(program))
    assert (kernel.origin, kernel.is_checked) == ("predicted", True)
    assert all("vectorize" in str(trace) for _, trace in provenance_of(kernel).trace.variants())
    for n in (*range(70), 127, 128, 257):
        assert_right_at(kernel, program, oracle, n)


@pytest.mark.parametrize("name", ["linear", "softmax", "gram"])
def test_a_range_on_vulkan_uses_workgroups_and_is_right_outside_it(name, validated):
    program, oracle = small(name)
    kernel = tw.compile(program, "vulkan", sizes={"n": [1, 40]}, constants=constants_of(program))
    assert kernel.is_checked
    assert "blockIdx" in kernel.source("schedule")
    for n in (0, 1, 2, 39, 40, 131):
        assert_right_at(kernel, program, oracle, n)


def test_several_axes_may_be_symbolic_at_once_and_still_share_the_threads():
    sizes = {"m": [3, 200], "n": [200], "k": [150]}
    program = tw.workloads.matmul(m=None, n=None, k=None)
    kernel, rng = tw.compile(program, "cpu:threads=2", sizes=sizes), np.random.default_rng(0)
    assert "parallel" in kernel.source("schedule")
    for m, n, k in [(0, 3, 3), (3, 3, 0), (1, 1, 1), *rng.integers(1, 260, (12, 3))]:
        a, b = (rng.integers(-4, 5, shape).astype("float32") for shape in ((m, k), (k, n)))
        np.testing.assert_array_equal(kernel(a, b), a @ b)


def test_nested_parallel_loops_of_symbolic_extents_cover_every_tile():
    sch = tw.Schedule(tw.workloads.matmul(m=None, n=None, k=3))
    i, j, k = sch.get_loops("matmul")
    (i0, i1), (j0, j1) = sch.split(i, [None, 3]), sch.split(j, [None, 8])
    sch.reorder(i0, j0, k, i1, j1)
    for step, loop in (("parallel", i0), ("parallel", j0), ("unroll", i1), ("vectorize", j1)):
        getattr(sch, step)(loop)
    kernel = tw.compile(sch, "cpu:threads=3")
    for m, n in ((1, 50), (50, 1), (7, 17), (6, 16)):
        a, b = (
            np.arange(m * 3.0, dtype="f").reshape(m, 3),
            np.arange(3.0 * n, dtype="f").reshape(3, n),
        )
        np.testing.assert_array_equal(kernel(a, b), a @ b)


def test_tuning_a_range_is_recorded_resumed_and_found_without_sizes(db, tmp_path):
    program, oracle = small("linear")
    options = {"constants": constants_of(program), "db": db}
    result = tw.tune(program, sizes={"n": range(1, 65)}, trials=6, progress=False, **options)
    assert (result.trials, result.kernel.origin, result.kernel.is_checked) == (6, "tuned", True)
    for n in range(80):
        assert_right_at(result.kernel, program, oracle, n)
    for sizes in (None, {"n": range(1, 65)}, {"n": [5, 9]}):
        again = tw.compile(program, sizes=sizes, **options)
        assert (again.origin, again.source("schedule")) == (
            "tuned",
            str(result.schedule.trace).rstrip(),
        )
    assert tw.compile(program, sizes={"n": [900]}, **options).origin == "predicted"
    assert_right_at(tw.compile(result.schedule), program, oracle, 33)
    assert (
        tw.tune(program, sizes={"n": range(1, 65)}, trials=2, progress=False, **options).trials == 2
    )
    tw.report(page := tmp_path / "report.html", db=db)
    assert "Speed over a range of sizes" in page.read_text()
    assert "n=1 to 64" in page.read_text()


def test_a_winner_at_a_fixed_shape_is_the_first_trial_of_a_range(db):
    program, _ = small("gram")
    tw.tune(program.specialize(n=60), trials=6, db=db, progress=False)
    fixed = provenance_of(tw.compile(program.specialize(n=60), db=db)).built[0].candidate.decisions
    result = tw.tune(program, sizes={"n": 64}, trials=1, db=db, progress=False)
    seeded = provenance_of(result.kernel).built[0].variants[0][1].candidate.decisions
    tile = [key for key in fixed if key.endswith(("vector axis", "vectors", "rows", "unroll"))]
    assert len(tile) == 4
    assert [seeded[key] for key in tile] == [fixed[key] for key in tile]


def two_layers():
    te, n = symbolic_programs.te, symbolic_programs.tirx.Var("n", "int32")
    x = te.placeholder((n, 24), name="X")
    w, b = te.placeholder((24, 24), name="W"), te.placeholder((24,), name="B")
    value = x
    for layer in range(3):
        k = te.reduce_axis((0, 24))
        total = te.compute(x.shape, lambda i, j: te.sum(value[i, k] * w[j, k], k), f"P{layer}")  # noqa: B023
        value = te.compute(x.shape, lambda i, j: te.tanh(total[i, j] + b[j]), f"H{layer}")  # noqa: B023

    def oracle(x, w, b):
        for _ in range(3):
            x = np.tanh(x @ w.T + b)
        return x

    return symbolic_programs.program_of(x, w, b, value), oracle


def test_each_group_of_a_symbolic_program_has_variants_of_its_own(db):
    program, oracle = two_layers()
    options = {"constants": constants_of(program), "db": db, "sizes": {"n": [1, 1, 50]}}
    result = tw.tune(program, trials=4, progress=False, **options)
    assert len(provenance_of(result.kernel).groups) == 3
    assert "Timed at n=1" in str(tw.explain(result.kernel))
    for kernel in (result.kernel, tw.compile(program, **options), tw.compile(result.schedule)):
        assert kernel.is_checked
        for n in (0, 1, 2, 50, 77):
            assert_right_at(kernel, program, oracle, n)
    assert tw.compile(program, **options).origin == "tuned"


@pytest.mark.parametrize("target", ["cpu", "vulkan"])
def test_a_scalar_may_be_the_used_length_of_a_cache(target):
    kernel, rng = (
        tw.compile(tw.parse(CACHE), target, sizes={"length": range(1, 71)}),
        np.random.default_rng(0),
    )
    assert kernel.origin == "predicted"
    q, k = (rng.integers(-3, 4, shape).astype("float32") for shape in ((4, 16), (4, 70, 16)))
    for length in (*range(-2, 71, 1 if target == "cpu" else 12), -(2**29)):
        used, cache = k[:, : max(length, 0)], k.copy()
        cache[:, max(length, 0) :] = np.nan
        expected = np.einsum("hj,hjd->hd", np.einsum("hd,hjd->hj", q, used), used)
        np.testing.assert_array_equal(kernel(q, cache, length), expected)
    with pytest.raises(tw.TargetError, match=r"index into K\[4, 70, 16\] is out of range"):
        kernel(q, k, 71)


def test_variants_by_hand_replay_print_and_pick_by_size():
    program, oracle = small("linear")
    sch = by_hand(program)
    assert str(sch).startswith("# For n ≤ 2:")
    for text in (str(sch.trace), sch.trace.to_json()):
        assert str(tw.Schedule.from_trace(program, text)) == str(sch)
    kernel = pickle.loads(pickle.dumps(tw.compile(sch)))
    for n in range(9):
        assert_right_at(kernel, program, oracle, n)
    for n, words in ((2, "the one for n ≤ 2"), (3, "the one for other sizes")):
        told = tw.explain(tw.compile(sch), inputs=inputs_at(program, n))
        assert words in told.groups[0].origin
    with pytest.raises(tw.ScheduleError, match="unknown size 'm'"):
        sch.end_variant({"m": 2})


@pytest.mark.parametrize(("tile", "copies"), [(8, 1), (16, 2)])
@pytest.mark.parametrize("binds", [False, True])
def test_variants_that_pack_alike_share_one_copy_in_an_export_too(tile, copies, binds, tmp_path):
    program = symbolic_programs.linear(1024, 256)
    sch, constants = by_hand(program, tile), constants_of(program)
    kernel = tw.compile(sch).bind(**constants) if binds else tw.compile(sch, constants=constants)
    kernel.export(tmp_path)
    assert (tmp_path / "libtw_main.so").stat().st_size // constants["W"].nbytes == copies
    for n in (0, 1, 2, 3, 10):
        assert_right_at(tw.load_kernel(tmp_path), program, FIVE["linear"][1], n)


def test_an_export_picks_its_variant_from_c(tmp_path):
    program = tw.workloads.matmul(m=None, n=1, k=1)
    tw.compile(program, sizes={"m": [1, 300]}).export(tmp_path)
    (tmp_path / "main.c").write_text("""
        #include <stdio.h>
        #include "tw_matmul.h"
        int main(void) {
            static float a[400], b[1] = {2}, c[400];
            double total = 0;
            for (int m = 0; m < 400; m++) {
                a[m] = m;
                if (tw_matmul(a, b, c, m) || c[m]) return 1;
                for (int i = 0; i < m; i++) total += c[i];
            }
            printf("%.0f", total);
        }""")
    output_of("cc", "main.c", "-L.", "-ltw_matmul", "-Wl,-rpath,.", "-o", "main", cwd=tmp_path)
    assert int(output_of("./main", cwd=tmp_path)) == sum(m * (m - 1) for m in range(400))


def test_a_remembered_call_is_still_checked():
    kernel = tw.compile(tw.Schedule(tw.workloads.matmul(m=None, n=2, k=2)))
    a, b = np.ones((2, 2), "float32"), np.ones((2, 2), "float32")
    assert kernel(a, b).tolist() == kernel(a, b).tolist() == [[2, 2], [2, 2]]
    for bad, cause in ((a.astype("float64"), "type float32"), (a.T, "C-contiguous")):
        with pytest.raises(tw.TargetError, match=cause):
            kernel(bad, b)
    kernel(a, b, a.copy())
    with pytest.raises(tw.TargetError, match="must not overlap"):
        kernel(a, b, a)


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ([1, 2], "takes a dict"),
        ({"m": [1]}, "unknown size 'm'"),
        ({"n": []}, "has no values"),
        ({"n": range(5, 1)}, "has no values"),
        ({"n": [-1]}, "must be from 0 to"),
        ({"n": range(2**40)}, "must be from 0 to"),
        ({"n": [1.5]}, "must have integers"),
        ({"n": "1:5"}, "takes a range"),
        ({"n": iter(int, 1)}, "over 1,000,000 values"),
    ],
)
def test_bad_sizes_are_refused_with_the_cause(sizes, cause):
    with pytest.raises(tw.ProgramError, match=cause):
        tw.compile(small("gram")[0], sizes=sizes)


def test_sizes_that_cannot_be_served_are_refused_with_the_cause():
    with pytest.raises(tw.ProgramError, match="has no symbolic size"):
        tw.compile(tw.workloads.matmul(2, 2, 2), sizes={"n": [2]})
    with pytest.raises(tw.ProgramError, match=r'Pass sizes=\{"k": range'):
        tw.tune(tw.workloads.matmul(None, 2, None), sizes={"m": [2]})
    with pytest.raises(tw.ProgramError, match="out of range, at every size in length=71 to 99"):
        tw.compile(tw.parse(CACHE), sizes={"length": range(71, 100)})


def test_a_range_is_the_same_however_it_is_written_and_repeats_weigh_more():
    forms = (range(1, 513), range(512, 0, -1), np.arange(1, 513), set(range(1, 513)))
    first, *others = (checked_sizes({"n": form}, ["n"])["n"] for form in forms)
    assert others == [first] * 3
    assert (first.values[0], first.values[-1]) == (1, 512)
    repeated = checked_sizes({"n": [1, 128, 1, 1]}, ["n"])["n"]
    assert (repeated.values, repeated.weights) == ((1, 128), (0.75, 0.25))


def test_each_size_goes_to_a_candidate_that_is_fast_there():
    rng = np.random.default_rng(0)
    grid = [({"m": m, "n": n}, 1.0) for m in (1, 8, 64, 512) for n in (1, 8, 64, 512)]
    for _ in range(20):
        m, n = rng.choice([1, 8, 64], 2)
        owners = np.array([0 if at["m"] <= m else 1 + (at["n"] > n) for at, _ in grid])
        times = np.where(np.arange(4)[:, None] == owners, 1, 3) * rng.uniform(1, 1.02, (4, 16))
        chosen = choose_variants(times, grid, [0] * 4)
        conditions = first_match([bounds for bounds, _ in chosen])
        for (at, _), owner in zip(grid, owners, strict=True):
            assert [
                c for (_, c), test in zip(chosen, conditions, strict=True) if test.holds(at)
            ] == [owner]


def test_a_second_copy_of_the_constants_must_pay_for_itself():
    grid = [({"n": n}, 1.0) for n in (1, 10, 100, 1000)]
    times = np.array([[1.1, 1, 1, 1], [1, 2, 2, 2]])
    assert choose_variants(times, grid, ["a", "a"]) == [({"n": 3}, 1), ({}, 0)]
    assert choose_variants(times, grid, ["a", "b"]) == [({}, 0)]


def test_the_command_line_and_sweeps_take_ranges(capsys, db, tmp_path):
    common = ("matmul:n=24,k=16", "--size", "m=1:40", "--db", db, "--json")
    status, out, _ = run_cli(capsys, "tune", *common, "--trials", 2)
    assert (status, json.loads(out)["origin"]) == (0, "tuned")
    assert json.loads(run_cli(capsys, "run", *common)[1])["origin"] == "tuned"
    for size, cause in (
        ("m=1-4", "such as 1:512"),
        ("m", "form n=1:512"),
        ("n=1:4", "both a value"),
    ):
        status, _, error = run_cli(capsys, "run", "matmul:n=24", "--size", size)
        assert (status, cause in error) == (2, True)
    (path := tmp_path / "sweep.toml").write_text("""
        trials = 2
        baselines = ["numpy"]
        [[programs]]
        program = "gemv:k=32"
        sizes = { m = [1, 90] }
    """)
    rows = tw.sweep(path, db=db, progress=False).rows
    assert [(r["options"]["m"], r["schedule"], r["trials"]) for r in rows] == [
        (1, "tuned", 2),
        (90, "tuned", 0),
    ]
    assert all(row["ratio"] for row in rows)
    tw.report(page := tmp_path / "report.html", db=db)
    assert "numpy" in page.read_text().partition("<h2>Speed over a range")[2].partition("<h2>")[0]


@pytest.mark.parametrize("target", ["cpu", "vulkan"])
def test_a_call_at_a_new_size_compiles_nothing(target, monkeypatch):
    program, oracle = small("gram")
    kernel = tw.compile(program, target, sizes={"n": [1, 30]})

    def refuse(*_):
        raise AssertionError("compiled in a call")

    for name in ("programs.lowering.llvm.build", "targets.spirv.building.emit"):
        monkeypatch.setattr(f"tilewright.{name}", refuse)
    for n in (0, 2, 99):
        assert_right_at(kernel, program, oracle, n)
