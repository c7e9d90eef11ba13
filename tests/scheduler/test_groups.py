"""Programs of several groups: cutting, linking, tuning and recording them."""

import pickle
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from support import program, random_inputs

import tilewright as tw
from tilewright.programs.groups import groups_of
from tilewright.programs.reference import checking
from tilewright.scheduler.building import many_groups, whole_program
from tilewright.scheduler.measuring.outcome import Outcome
from tilewright.scheduler.records.trials import Records
from tilewright.targets.cpu import target as cpu_target
from tilewright.targets.workspace import plan_slots


def layers(widths, rows=12, prefix="T"):
    """Returns dense layers with tanh between them. Layers of equal widths are equal groups."""
    count, blocks = len(widths) - 1, []
    names = ["X", *(f"{prefix}{n}" for n in range(1, count)), "Y"]
    for n in range(count):
        axes, total = f"i={rows}, j={widths[n + 1]}", f"S{n}[i, j]"
        term = f"{total} += {names[n]}[i, k] * W{n}[k, j]"
        blocks.append((f"dense{n}", f"{axes}, k={widths[n]}R", term, f"{total} = 0.0"))
        blocks.append((f"tanh{n}", axes, f"{names[n + 1]}[i, j] = T.tanh({total} * 0.3)"))
    shapes = [f"{name}[{rows}, {width}]" for name, width in zip(names, widths, strict=True)]
    weights = [f"W{n}[{widths[n]}, {widths[n + 1]}]" for n in range(count)]
    sums = [f"S{n}[{rows}, {widths[n + 1]}]" for n in range(count)]
    arguments = " ".join([shapes[0], *weights, shapes[-1]])
    return program(arguments, " ".join(shapes[1:-1] + sums), *blocks)


def assert_computes_layers(kernel, model):
    x, *weights = inputs = random_inputs(model)
    for w in weights:
        x = np.tanh(x.astype(float) @ w * 0.3)
    np.testing.assert_allclose(kernel(*inputs), x, atol=1e-4)


def test_equal_layers_are_one_group_and_share_two_slots():
    model = layers([16] * 7)
    groups = groups_of(model)
    assert [group.blocks for group in groups] == [[f"dense{n}", f"tanh{n}"] for n in range(6)]
    assert len({group.program for group in groups}) == 1
    calls = [[str(param.name) for param in group.func.params] for group in groups]
    assert len(plan_slots(model.func, calls)) == 2


@pytest.mark.parametrize("name", ["attention", "softmax", "layer_norm", "dense_gelu", "conv_relu"])
def test_a_workload_is_one_group_under_its_own_key(name):
    workload = tw.workloads.from_spec(name)
    assert [group.program.key for group in groups_of(workload)] == [workload.key]


@pytest.mark.parametrize("target", ["cpu", "vulkan"])
def test_linked_groups_run_export_bind_and_pickle(target, tmp_path):
    model = layers([16, 16, 16, 24, 8])
    kernel = tw.compile(model, target)
    assert (kernel.is_checked, kernel.origin) == (True, "predicted")
    kernel.export(tmp_path / "kernel")
    for same in (kernel, tw.load_kernel(tmp_path / "kernel"), pickle.loads(pickle.dumps(kernel))):
        assert_computes_layers(same, model)
    weights = {f"W{n}": w for n, w in enumerate(random_inputs(model)[1:])}
    bound = kernel.bind(**weights)
    assert_computes_layers(lambda x, *_: bound(x), model)
    replayed = tw.Schedule.from_trace(model, kernel.source("schedule"))
    assert_computes_layers(tw.compile(replayed, target), model)


def test_threads_do_not_share_a_workspace():
    model = layers([64] * 4, rows=48)
    kernel, (x, *weights) = tw.compile(model), random_inputs(model)
    batches = [x * scale for scale in np.linspace(-1, 1, 64, dtype="float32")]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda batch: kernel(batch, *weights), batches))
    np.testing.assert_array_equal(results, [kernel(batch, *weights) for batch in batches])


def test_distinct_groups_are_built_in_workers():
    model = layers([8, 9, 10, 11, 12, 13])
    assert_computes_layers(tw.compile(model), model)


def test_equal_groups_are_tuned_once_and_serve_another_program(db):
    model = layers([16] * 5)
    result = tw.tune(model, trials=4, db=db, progress=False)
    assert (result.trials, result.kernel.origin, result.kernel.is_checked) == (4, "tuned", True)
    assert_computes_layers(result.kernel, model)
    assert_computes_layers(tw.compile(result.schedule), model)
    with closing(sqlite3.connect(db)) as connection:
        spaces = connection.execute("SELECT space, count(DISTINCT program) FROM trials GROUP BY 1")
        assert spaces.fetchall() == [("cpu", 1), ("groups", 1)]
    assert tw.compile(model, db=db).source("schedule") == result.kernel.source("schedule")
    assert tw.compile(layers([16] * 3, prefix="H"), db=db).origin == "tuned"


def test_the_trials_go_to_the_slowest_group_first(db):
    model = layers([4, 400, 400, 4], rows=128)
    tw.tune(model, trials=4, db=db, progress=False)
    with closing(sqlite3.connect(db)) as connection:
        query = (
            "SELECT DISTINCT name FROM trials JOIN programs ON key = program WHERE space = 'cpu'"
        )
        assert connection.execute(query).fetchall() == [("main.dense1",)]


def test_a_record_of_the_whole_program_still_serves_it(db):
    model = layers([16] * 3)
    sch = tw.Schedule(model)
    sch.vectorize(sch.get_loops("tanh1")[-1])
    with Records(db, model, tw.target("cpu").machine, writes=True) as records:
        records.set_winner(records.add(sch.trace, "cpu", {}, Outcome("ok", 1e-5)), 1e-5)
    kernel = tw.compile(model, db=db)
    assert (kernel.origin, kernel.source("schedule")) == ("tuned", str(sch.trace).rstrip())


def test_groups_that_the_budget_does_not_reach_are_unscheduled_with_a_warning(db, monkeypatch):
    monkeypatch.setattr(many_groups.ManyGroups, "_spare_seconds", lambda self: -1)
    model = layers([8, 9, 10])
    with pytest.warns(RuntimeWarning) as caught:
        result = tw.tune(model, seconds=0.001, db=db, progress=False)
    messages = " ".join(str(warning.message) for warning in caught)
    assert "2 of the 2 groups of main are unscheduled, since the budget ended first" in messages
    assert "is not tuned" in messages
    assert (result.trials, result.kernel.origin) == (0, "unscheduled")
    assert_computes_layers(result.kernel, model)


def look_up(n):
    term = f"Y{n}[i, j] += Table{n}[Rows{n}[i], k] * W[k, j]"
    return f"look_up{n}", "i=4, j=8, k=8R", term, f"Y{n}[i, j] = 0.0"


@pytest.mark.parametrize("target", ["cpu", "vulkan"])
def test_a_bad_index_is_reported_under_the_names_of_its_own_group(target):
    buffers = " ".join(f"Table{n}[5, 8] Rows{n}[4]:int32" for n in range(2))
    model = program(f"{buffers} W[8, 8] Y0[4, 8] Y1[4, 8]", "", look_up(0), look_up(1))
    assert len(groups_of(model)) == 2
    table, w = np.ones((5, 8), "float32"), np.ones((8, 8), "float32")
    kernel, rows = tw.compile(model, target), np.arange(4, dtype="int32")
    assert np.all(np.array(kernel(table, rows, table, rows, w)) == 8)
    with pytest.raises(tw.TargetError, match="Table1"):
        kernel(table, rows, table, rows + 2, w)


def test_scalars_of_every_kind_reach_their_groups(tmp_path):
    scalars = "a: T.float16, on: T.bool, step: T.int8, big: T.uint64"
    shapes = 'X: T.Buffer((3,), "float64"), Y: T.Buffer((3,), "float64")'
    terms = ["T.float64(a)", "T.float64(on)", "T.float64(step)", "T.float64(big >> T.uint64(62))"]
    lines = ["@T.prim_func", f"def main({scalars}, {shapes}):"]
    for k in range(36):
        lines += ["    for i in range(3):", f"        Y[i] = {'XY'[k > 0]}[i] + {terms[k % 4]}"]
    kernel = tw.compile(tw.Schedule(tw.parse("\n".join(lines))), check=False)
    assert "_group1" in kernel.source("asm")
    kernel.export(tmp_path)
    for same in (kernel, tw.load_kernel(tmp_path)):
        assert same(0.5, True, -7, 2**64 - 1, np.zeros(3)).tolist() == [9 * -2.5] * 3


def test_a_long_symbolic_program_is_compiled_in_pieces():
    lines = ["@T.prim_func", "def main(x: T.handle, y: T.handle):", "    n = T.int32()"]
    lines += [
        '    T0 = T.match_buffer(x, (n,), "float32")',
        '    T40 = T.match_buffer(y, (n,), "float32")',
    ]
    lines += [f'    T{k} = T.alloc_buffer((n,), "float32")' for k in range(1, 40)]
    for k in range(40):
        lines += ["    for i in range(n):", f"        T{k + 1}[i] = T{k}[n - 1 - i] + {k}.0"]
    kernel = tw.compile(tw.parse("\n".join(lines)))
    for x in (np.arange(size, dtype="float32") for size in (0, 1, 37)):
        np.testing.assert_array_equal(kernel(x), x + sum(range(40)))


@pytest.fixture
def long_chain(monkeypatch):
    """Layers that count as too many operations to evaluate from end to end."""
    monkeypatch.setattr(checking, "_MAX_OPERATIONS_OF_A_CHAIN", 0)
    return layers([16] * 7)


def test_a_long_chain_is_checked_group_by_group(long_chain):
    assert checking.Reference(long_chain, in_parts=True).is_long_chain
    assert not checking.Reference(long_chain).is_long_chain
    kernel = tw.compile(long_chain)
    assert kernel.is_checked
    assert_computes_layers(kernel, long_chain)


def test_a_group_that_gets_another_groups_weights_is_caught(long_chain, monkeypatch):
    def swapped(groups, built, calls=whole_program.group_calls):
        found = calls(groups, built)
        found[3].names["W0"] = "W2"
        return found

    monkeypatch.setattr(whole_program, "group_calls", swapped)
    with pytest.warns(RuntimeWarning), pytest.raises(tw.TargetError, match=r"T4\[.* instead of"):
        tw.compile(long_chain)


def test_a_fault_in_linking_a_long_chain_is_caught(long_chain, monkeypatch):
    def out_of_order(func, calls, options, join=cpu_target.join):
        return join(func, [calls[0], calls[2], calls[1], *calls[3:]], options)

    monkeypatch.setattr(cpu_target, "join", out_of_order)
    with pytest.warns(RuntimeWarning), pytest.raises(tw.TargetError, match=r"Y\[.* instead of"):
        tw.compile(long_chain)


def test_a_norms_last_step_stays_with_its_sums():
    model = program(
        "X[64, 96] W[96, 96] N[64, 96] Y[64, 96]",
        "S[64]",
        ("sum", "i=64, k=96R", "S[i] += X[i, k] * X[i, k]", "S[i] = 0.0"),
        ("norm", "i=64, j=96", "N[i, j] = X[i, j] / S[i]"),
        ("dense", "i=64, j=96, k=96R", "Y[i, j] += N[i, k] * W[k, j]", "Y[i, j] = 0.0"),
    )
    assert [group.blocks for group in groups_of(model)] == [["sum", "norm"], ["dense"]]
