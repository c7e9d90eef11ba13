"""``constants=``: what leaves the call, what is kept, and what is shared between weights."""

import pickle
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from algebra_programs import convolution, convolution_in_numpy
from intrinsics import map_of_four
from support import program, random_inputs, run_cli

import tilewright as tw
from benchmarks.correctness.schedule_fuzzing import sequences
from tilewright.programs.groups import groups_of
from tilewright.scheduler.building import checks, whole_program
from tilewright.scheduler.building.cache import KernelCache
from tilewright.scheduler.measuring.worker import CandidateRunner
from tilewright.targets import staging
from tilewright.targets.cpu.target import CpuTarget

TARGETS = ["cpu", "vulkan"]
SYMBOLIC = """
@T.prim_func
def main(x: T.handle, w: T.handle, scale: T.float32, y: T.handle):
    n, m = T.int32(), T.int32()
    X, W = T.match_buffer(x, (n, 6), "float32"), T.match_buffer(w, (m, 6), "float32")
    Y, V = T.match_buffer(y, (n, m), "float32"), T.alloc_buffer((6, m), "float32")
    for k_, j_ in T.grid(6, m):
        with T.block("turn"):
            k, j = T.axis.remap("SS", [k_, j_])
            V[k, j] = W[j, k] * scale
    for i_, j_, k_ in T.grid(n, m, 6):
        with T.block("dense"):
            i, j, k = T.axis.remap("SSR", [i_, j_, k_])
            with T.init():
                Y[i, j] = 0.0
            Y[i, j] += X[i, k] * V[k, j]
"""


def named(source, seed=0):
    names = [argument.name for argument in source.arguments if argument.role != "output"]
    return dict(zip(names, random_inputs(source, seed), strict=True))


def product(result, left, right, size=(8, 16, 16)):
    total = f"{result}[i, j]"
    axes = "i={}, j={}, k={}R".format(*size)
    return result.lower(), axes, f"{total} += {left}[i, k] * {right}[k, j]", f"{total} = 0.0"


def packed(source, at_root=True):
    sch = tw.Schedule(source)
    i, j, k = sch.get_loops("matmul")
    panel, lanes = sch.split(j, [None, 8])
    sch.reorder(panel, i, k, lanes)
    sch.pack("matmul", "B", None if at_root else panel)
    return sch


def packing_space(sch):
    i, j, k = sch.get_loops("matmul")
    width = sch.sample_categorical([4, 8], [0.5, 0.5])
    panel, lanes = sch.split(j, [None, width])
    sch.reorder(panel, i, k, lanes)
    sch.pack("matmul", "B", None)


def adapted_layers(count):
    """Returns layers with the weights ``W.T + U @ V``, all computed first, and NumPy's form."""
    blocks = [product(f"D{n}", f"U{n}", f"V{n}", (16, 16, 2)) for n in range(count)]
    for n in range(count):
        blocks.append((f"merge{n}", "k=16, j=16", f"M{n}[k, j] = W{n}[j, k] + D{n}[k, j]"))
    flow = ["X", *(f"H{n}" for n in range(1, count)), "Y"]
    for n in range(count):
        blocks.append(product(f"S{n}", flow[n], f"M{n}"))
        blocks.append((f"tanh{n}", "i=8, j=16", f"{flow[n + 1]}[i, j] = T.tanh(S{n}[i, j] * 0.3)"))
    weights = " ".join(f"W{n}[16, 16] U{n}[16, 2] V{n}[2, 16]" for n in range(count))
    temporaries = [f"{name}[8, 16]" for name in flow[1:-1]]
    temporaries += [f"D{n}[16, 16] M{n}[16, 16] S{n}[8, 16]" for n in range(count)]

    def expected(data):
        x = data["X"].astype(float)
        for n in range(count):
            x = np.tanh(x @ (data[f"W{n}"].T + data[f"U{n}"] @ data[f"V{n}"]) * 0.3)
        return x

    return program(f"X[8, 16] {weights} Y[8, 16]", " ".join(temporaries), *blocks), expected


def weights_of(data):
    return {name: value for name, value in data.items() if name != "X"}


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)

    def counted(*args):
        calls.append(args)
        return original(*args)

    monkeypatch.setattr(owner, name, counted)
    return calls


@pytest.mark.parametrize("target", TARGETS)
def test_a_kernel_keeps_a_snapshot_of_its_constants(target):
    source = tw.workloads.matmul(9, 21, 12)
    a, b = random_inputs(source)
    expected, strided = a @ b, np.asfortranarray(b)
    kernel = tw.compile(source, target, constants={"B": strided})
    strided[...] = 0
    assert [argument.name for argument in kernel.arguments] == ["A", "C"]
    assert (kernel.is_checked, kernel.origin) == (True, "predicted")
    kernel(a, c := np.empty_like(expected))
    for result in (c, kernel(a), pickle.loads(pickle.dumps(kernel))(a), kernel.bind(A=a)()):
        np.testing.assert_allclose(result, expected, atol=1e-5)
    with pytest.raises(tw.TargetError, match=r"takes 2 arguments \(A, C\)"):
        kernel(a, b, c)


@pytest.mark.parametrize(("target", "at_root"), [("cpu", True), ("cpu", False), ("vulkan", True)])
def test_packing_leaves_the_call_and_the_raw_constant_is_dropped(target, at_root, monkeypatch):
    sch = packed(tw.workloads.matmul(5, 21, 12), at_root)
    a, b = random_inputs(sch.program)
    kernel = tw.compile(sch, target, constants={"B": b})
    assert [argument.name for argument in kernel._kernel.arguments] == ["A", "C", "B_packed"]
    panels = np.pad(b, [(0, 0), (0, 3)]).reshape(12, 3, 8).transpose(1, 0, 2)
    np.testing.assert_array_equal(kernel._on_host(kernel._constants["B_packed"]), panels)
    setups = count_calls(monkeypatch, staging, "run_setups")
    np.testing.assert_allclose(kernel(a), a @ b, atol=1e-5)
    assert not setups


def test_quantized_weights_that_are_decoded_in_the_nest_stay_small():
    source = program(
        "X[8, 16] Q[16, 16]:int8 Step[16] Y[8, 16]",
        "W[16, 16]",
        ("decode", "k=16, j=16", "W[k, j] = T.float32(Q[k, j]) * Step[j]"),
        product("Y", "X", "W"),
    )
    x, q, step = random_inputs(source)
    whole, inside = (tw.Schedule(source.with_constants({"Q": q, "Step": step})) for _ in range(2))
    inside.compute_at("decode", inside.get_loops("y")[1])
    for sch, held in ((whole, ["W"]), (inside, ["Q", "Step"])):
        kernel = tw.compile(sch)
        assert sorted(kernel._constants) == held
        np.testing.assert_allclose(kernel(x), x @ (q * step), rtol=1e-5, atol=1e-3)


@pytest.mark.filterwarnings("error")
def test_winograds_filters_are_transformed_once():
    sch = tw.Schedule(convolution())
    sch.winograd("conv", 4)
    x, w = random_inputs(sch.program)
    weights = {sch.program.arguments[1].name: w}
    for kernel in (tw.compile(sch, constants=weights), tw.compile(sch).bind(**weights)):
        assert [array.size for array in kernel._constants.values()] == [8 * 8 * 6 * 6]
        np.testing.assert_allclose(kernel(x), convolution_in_numpy(x, w), atol=1e-3)


@pytest.mark.filterwarnings("error")
def test_bind_prepares_what_one_group_makes_for_another():
    source, expected = adapted_layers(2)
    data = named(source)
    kernel = tw.compile(source).bind(**weights_of(data))
    assert not kernel._constants.keys() & data.keys()
    np.testing.assert_allclose(kernel(data["X"]), expected(data), atol=1e-4)
    assert "d1 merged" not in str(tw.explain(kernel))


def test_a_large_folded_group_is_scheduled(monkeypatch):
    monkeypatch.setattr(whole_program, "_MAX_UNSCHEDULED_FOLDING", 0)
    source, expected = adapted_layers(1)
    data, builds = named(source), count_calls(monkeypatch, CpuTarget, "build")
    kernel = tw.compile(source, constants=weights_of(data))
    np.testing.assert_allclose(kernel(data["X"]), expected(data), atol=1e-4)
    assert [func.same_as(group.func) for _, group, func in builds] == [False, False]
    assert "d0" not in kernel.source("schedule")


def test_nests_over_constants_join_their_reader_or_are_folded():
    source, _ = adapted_layers(3)
    model = source.with_constants(weights_of(named(source)))
    groups = groups_of(model)
    assert [(group.blocks, group.is_folded) for group in groups] == [
        pair
        for n in range(3)
        for pair in (([f"d{n}"], True), ([f"merge{n}", f"s{n}", f"tanh{n}"], False))
    ]
    assert len({group.program for group in groups}) == 2
    assert groups[1].program.constant_names == {"W0", "D0"}
    assert model.with_constants({}).key == model.key != source.key


def test_a_constant_temporary_with_two_writers_and_two_readers_is_folded_whole():
    source = program(
        "X[8, 16] W[16, 16] Y[8, 16]",
        "P[16, 16] A[16, 16] H[8, 16] G[8, 16]",
        ("first", "k=16, j=16", "P[k, j] = W[k, j] * 2.0"),
        ("early", "k=16, j=16", "A[k, j] = P[k, j] + 1.0"),
        ("second", "k=16, j=16", "P[k, j] = P[k, j] * W[j, k]"),
        product("H", "X", "P"),
        product("G", "H", "P"),
        product("Y", "G", "A"),
    )
    x, w = random_inputs(source)
    groups = groups_of(model := source.with_constants({"W": w}))
    assert (groups[0].blocks, groups[0].is_folded) == (["first", "early", "second"], True)
    p = 2 * w.astype(float) * w.T
    np.testing.assert_allclose(tw.compile(model)(x), x @ p @ p @ (2 * w + 1), atol=1e-3)


@pytest.mark.parametrize("target", TARGETS)
def test_equal_groups_share_code_and_have_their_own_data(target, tmp_path):
    source, expected = adapted_layers(3)
    data = named(source)
    kernel = tw.compile(source.with_constants(weights_of(data)), target)
    assert (kernel.is_checked, kernel.origin) == (True, "predicted")
    assert not [name for name in kernel._constants if name[0] in "UV"]
    kernel.export(tmp_path)
    for same in (kernel, tw.load_kernel(tmp_path), pickle.loads(pickle.dumps(kernel))):
        np.testing.assert_allclose(same(data["X"]), expected(data), atol=1e-4)
    explanation = tw.explain(kernel)
    assert [group.calls for group in explanation.groups] == [3]
    assert "at build time: d0, d1, d2." in " ".join(explanation.notes)


def test_equal_groups_with_the_same_weights_share_their_prepared_form():
    steps = [product(f"H{n + 1}", f"H{n}", "B") for n in range(3)]
    source = program("H0[8, 16] B[16, 16] H3[8, 16]", "H1[8, 16] H2[8, 16]", *steps)
    x, b = random_inputs(source)
    groups = groups_of(model := source.with_constants({"B": b}))
    sch = tw.Schedule(groups[0].program)
    sch.pack("h1", "B", None)
    built = CpuTarget({}).build(sch.program, sch.mod["main"])
    calls = [
        staging.GroupCall(built, None, {"H0": f"H{n}", "B": "B", "H1": f"H{n + 1}"})
        for n in range(3)
    ]
    kernel = CpuTarget({}).link(model, calls).with_values({"B": b})
    assert list(kernel._constants) == ["B_packed"]
    np.testing.assert_allclose(kernel(x), x @ b @ b @ b, atol=1e-4)


@pytest.mark.parametrize("is_grouped", [False, True])
def test_new_weights_reuse_the_code_and_are_checked_once(is_grouped, monkeypatch):
    source, expected = adapted_layers(2)
    if not is_grouped:
        source = program("X[8, 16] W[16, 16] Y[8, 16]", "", product("Y", "X", "W"))
        expected = lambda data: data["X"] @ data["W"]  # noqa: E731
    tw.compile(source, constants=weights_of(named(source)))
    builds = count_calls(monkeypatch, CpuTarget, "compile")
    verdicts, data = count_calls(monkeypatch, checks, "find_mismatch"), named(source, seed=1)
    for _ in range(2):
        kernel = tw.compile(source, constants=weights_of(data))
        assert (len(builds), len(verdicts), kernel.is_checked) == (0, 1, True)
        np.testing.assert_allclose(kernel(data["X"]), expected(data), atol=1e-4)
    stored = b"".join(file.read_bytes() for file in KernelCache().folder.iterdir())
    for weights in (*weights_of(data).values(), *weights_of(named(source)).values()):
        assert weights.tobytes()[:32] not in stored


def test_the_check_uses_the_real_constants_and_varies_only_the_rest(monkeypatch):
    source = tw.workloads.matmul(4, 8, 4)
    b, seen = random_inputs(source)[1], []
    with_values = staging.StagedKernel.with_values

    def spy(staged, values):
        kernel = with_values(staged, values)
        np.testing.assert_array_equal(values["B"], b)
        call, kernel._shortcut = kernel._shortcut, lambda a, c: call(seen.append(a.copy()) or a, c)
        return kernel

    monkeypatch.setattr(staging.StagedKernel, "with_values", spy)
    assert tw.compile(source, constants={"B": b}).is_checked
    assert any(np.isnan(a).any() for a in seen)


def test_a_wrong_setup_fails_the_check(monkeypatch):
    sch = packed(tw.workloads.matmul(5, 8, 4))
    run_setups = staging.run_setups

    def halved(setups, constants, kept):
        return run_setups(setups, {"B": constants["B"] / (1 + len(setups))}, kept)

    monkeypatch.setattr(staging, "run_setups", halved)
    with pytest.raises(tw.ScheduleError, match=r"pack.* is the first to change the result"):
        tw.compile(sch, constants={"B": random_inputs(sch.program)[1]})


def test_constant_indices_are_checked_at_build_time():
    source = program(
        "X[4] Table[6] At[4]:int32 Y[4]",
        "G[4]",
        ("gather", "i=4", "G[i] = Table[At[i]]"),
        ("add", "i=4", "Y[i] = X[i] + G[i]"),
    )
    table, at = np.arange(6, dtype="float32"), np.int32([5, 0, 3, 3])
    sch = tw.Schedule(source)
    kernel = tw.compile(sch, constants={"Table": table, "At": at})
    assert kernel(np.ones(4, "float32")).tolist() == [6, 1, 4, 4]
    with pytest.raises(tw.TargetError, match="index into Table"):
        tw.compile(sch, constants={"Table": table, "At": at + 1}, check=False)


@pytest.mark.parametrize("tensorized", ["double", "shift"])
def test_a_micro_kernel_may_be_in_the_setup_or_in_the_call(tensorized):
    source = program(
        "X[8] W[8] Y[8] Z[8]",
        "P[8]",
        ("double", "i=8", "P[i] = W[i] * 2.0"),
        ("shift", "i=8", "Z[i] = X[i] * 2.0"),
        ("add", "i=8", "Y[i] = X[i] + P[i]"),
    )
    sch, (x, w) = tw.Schedule(source), random_inputs(source)
    lanes = sch.split(sch.get_loops(tensorized)[0], [None, 4])[1]
    sch.tensorize(lanes, map_of_four("A[vi] * T.float32(2)"))
    kernel = tw.compile(sch, constants={"W": w})
    assert list(kernel._constants) == ["P"]
    np.testing.assert_array_equal(kernel(x), [x + 2 * w, 2 * x])


def test_random_schedules_keep_their_results_with_constants():
    prepared = 0
    for seed in range(12):
        source, reference = sequences.program_for(seed), sequences.reference_for(seed)
        list(sequences.attempt_steps(sch := tw.Schedule(source), seed))
        names = [argument.name for argument in source.arguments if not argument.is_written]
        constants = {name: reference.inputs[name] for name in names[seed % 2 :]}
        kernel = tw.compile(sch, constants=constants, check=False)
        guarded = reference.guarded_arguments()
        kernel(*source.marked(constants).passed(guarded.values))
        assert guarded.fault() is None, seed
        prepared += bool(constants) and not kernel._constants.keys() <= constants.keys()
    assert prepared > 3


def test_a_trial_is_timed_without_its_preparation(monkeypatch):
    source = tw.workloads.matmul(5, 21, 12)
    sch = packed(source.with_constants({"B": random_inputs(source)[1]}))
    reference = checks.Reference(sch.program)
    runner = CandidateRunner(sch.program, CpuTarget({}), reference)
    assert runner.compile("key", sch.mod["main"]) is None
    setups = count_calls(monkeypatch, staging, "run_setups")
    assert runner.measure("key", 1.0).status == "ok"
    assert len(setups) == 1


@pytest.mark.parametrize("target", TARGETS)
def test_a_space_is_tuned_with_constants(target, db):
    source = tw.workloads.matmul(5, 21, 12)
    a, b = random_inputs(source)
    options = {"db": db, "trials": 2, "space": packing_space, "progress": False}
    result = tw.tune(source, target, constants={"B": b}, inputs=[a], **options)
    assert (result.failures, list(result.kernel._constants)) == ({}, ["B_packed"])
    for kernel in (result.kernel, tw.compile(result.schedule, target)):
        np.testing.assert_allclose(kernel(a), a @ b, atol=1e-5)
    text = str(tw.explain(result.kernel, db=db))
    assert "Constants: B. They have 1,008 bytes, and the kernel holds 1,152" in text
    assert "B into B_packed, at build time" in text


def test_records_carry_over_to_other_weights_and_layers(db):
    source, _ = adapted_layers(2)
    data = named(source)
    result = tw.tune(source, constants=weights_of(data), trials=4, db=db, progress=False)
    assert (result.trials, result.failures, result.kernel.origin) == (4, {}, "tuned")
    deeper, expected = adapted_layers(3)
    kernel = tw.compile(deeper, constants=weights_of(other := named(deeper, seed=1)), db=db)
    assert kernel.origin == "tuned"
    np.testing.assert_allclose(kernel(other["X"]), expected(other), atol=1e-4)
    with closing(sqlite3.connect(db)) as connection:
        assert data["W0"].tobytes()[:32] not in connection.serialize()


@pytest.mark.parametrize("target", TARGETS)
def test_constants_fix_their_own_sizes_and_leave_the_others(target):
    source, rng = tw.parse(SYMBOLIC), np.random.default_rng(0)
    w = rng.random((5, 6), "float32")
    assert source.with_constants({"W": w}).sizes == ["n"]
    sch = tw.Schedule(source)
    sch.reorder(*reversed(sch.get_loops("turn")))
    kernel = tw.compile(sch, target, constants={"W": w, "scale": 0.5})
    assert kernel.is_checked
    assert sorted(kernel._constants) == ["V", "scale"]
    for rows in (0, 1, 7):
        x = rng.random((rows, 6), "float32")
        np.testing.assert_allclose(kernel(x), x @ w.T / 2, atol=1e-5)


def test_a_program_carries_its_constants():
    source = tw.workloads.matmul(4, 8, 4)
    a, b = random_inputs(source)
    model = source.with_constants({"B": b})
    assert (source.constants, list(model.constants)) == ({}, ["B"])
    assert model.without_constants().key == source.key
    for same in (pickle.loads(pickle.dumps(model)), model.with_encoding("A", "tag")):
        np.testing.assert_array_equal(same.constants["B"], b)
    np.testing.assert_allclose(tw.compile(model, constants={"B": 2 * b})(a), 2 * a @ b, atol=1e-5)
    assert list(tw.compare([tw.Schedule(model), packed(model)])) == ["#1", "#2"]
    with pytest.raises(tw.ProgramError, match="no value for its constant B"):
        tw.compile(tw.parse(model.script()))


def test_the_command_line_runs_a_file_whose_program_has_constants(tmp_path, capsys):
    (file := tmp_path / "layer.py").write_text(
        "import numpy, tilewright\n"
        'weights = {"B": numpy.ones((4, 8), "float32")}\n'
        "main = tilewright.workloads.matmul(4, 8, 4).with_constants(weights)\n"
    )
    assert list(tw.load(file).constants) == ["B"]
    status, out, _ = run_cli(capsys, "run", file)
    assert (status, "Checked against" in out) == (0, True)


B = np.ones((4, 8), "float32")


@pytest.mark.parametrize("entry", [tw.compile, tw.tune])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"constants": {"W": B}}, "constants=: unknown argument 'W'.* Known: A, B, C"),
        ({"constants": {"C": B}}, "writes C, so it cannot be constant"),
        ({"constants": {"B": B.T}}, r"constants=: B must have shape \(4, 8\), not \(8, 4\)"),
        ({"constants": {"B": B[0]}}, r"B must have shape \(4, 8\), not \(8,\)"),
        ({"constants": {"B": B.astype(float)}}, "constants=: B must be float32, not float64"),
        ({"constants": {"B": None}}, "B must be a NumPy array or a DLPack tensor, not NoneType"),
        ({"constants": [B]}, "constants= takes a dict of arrays by name, not list"),
        ({"constants": {"B": B}, "inputs": {"B": B}}, "inputs=: B is constant"),
        ({"constants": {"B": B}, "inputs": [B, B, B]}, r"inputs= needs 1 values \(A\), not 3"),
    ],
)
def test_bad_constants_are_named(entry, options, message):
    with pytest.raises(tw.ProgramError, match=message):
        entry(tw.workloads.matmul(4, 8, 4), **options)


def test_a_bad_scalar_and_targets_without_constants_are_named(tmp_path):
    with pytest.raises(tw.ProgramError, match="scale must be a number of type float32, not 'x'"):
        tw.parse(SYMBOLIC).with_constants({"scale": "x"})
    model = tw.workloads.matmul(4, 8, 4).with_constants({"B": B})
    with pytest.raises(tw.ProgramError, match="a batch cannot hold constants"):
        tw.write_batch(model, "vulkan:profile=mobile,remote=phone", tmp_path / "batch")
