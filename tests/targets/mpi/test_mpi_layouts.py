"""Tests of layouts that are chosen over a whole program: transformer blocks and stencils."""

import numpy as np
import pytest
from support import program, random_inputs, refusal, script

import tilewright as tw
from benchmarks.mpi.rank_cases import stencil_chain, stencil_in_time, transformer
from tilewright.primitives.schedule import scheduled_func
from tilewright.targets.mpi.planning.regions import RankGrid
from tilewright.targets.mpi.planning.sharded_program import ShardedProgram
from tilewright.targets.mpi.runtime.operations import Copy, RunKernel, Transfer

pytestmark = pytest.mark.xdist_group("ranks")


@pytest.fixture(scope="module", autouse=True)
def stop_the_ranks():
    yield
    tw.target("mpi:3").close()


def plan_of(source, *shape):
    sch = tw.simulate(source, shape).schedule
    return ShardedProgram(sch.program, scheduled_func(sch), RankGrid(shape))


def on_three_ranks(source):
    """Returns the predicted plan's kernel. Its local programs stay unscheduled, to save time."""
    sch = tw.simulate(source, 3).schedule
    return tw.target("mpi:3").build(sch.program, scheduled_func(sch))


def traffic(plan, rank=1):
    return [(t.collective, t.receives[0][0].allocation.name) for t in plan.script(rank).transfers]


def cut_dimensions(plan, name):
    return [dim for dim, axes in enumerate(plan.layout[name].grid_axes) if axes]


@pytest.mark.parametrize("shape", [(2,), (3,), (2, 2), (8,)])
def test_a_feed_forward_block_is_cut_by_columns_then_rows_with_one_reduction(shape):
    plan = plan_of(transformer("f", tokens=16, width=768), *shape)
    assert (cut_dimensions(plan, "Up0"), cut_dimensions(plan, "Down0")) == ([1], [0])
    assert traffic(plan) == [("reduce-scatter", "Out0")] * len(shape), "one round for each axis"


def test_attention_is_cut_by_heads():
    plan = plan_of(transformer("a", tokens=64, width=512), 2)
    assert [cut_dimensions(plan, f"W{name}0") for name in "qkv"] == [[1]] * 3
    assert [name for _, name in traffic(plan)] in (["X", "Out0"], ["X", "Heads0"])
    (scores,) = [
        ranges for c in plan.global_plan.computes for n, ranges in c.nests if n.block == "S0"
    ]
    assert scores[1] == ((4, 8), (0, 64), (0, 64), (0, 64))


def test_no_weight_of_many_layers_moves_and_each_block_reduces_once_at_most():
    moved = traffic(plan_of(transformer("af" * 3, tokens=16, width=512), 2))
    assert not [name for _, name in moved if name.startswith(("W", "Up", "Down"))]
    assert 3 <= sum(kind == "reduce-scatter" for kind, _ in moved) <= 6
    assert len(moved) <= 12


def test_a_layer_gives_numpys_result():
    layer = transformer("af", tokens=5, width=24, heads=3)
    x, *weights = inputs = [array / 2 for array in random_inputs(layer)]
    wq, wk, wv, wo, bias, up, up_bias, down, down_bias = weights
    q, k, v = ((x @ w).reshape(5, 3, 8).swapaxes(0, 1) for w in (wq, wk, wv))
    scores = np.exp(q @ k.swapaxes(1, 2) / 8)
    x = x + (scores @ v / scores.sum(2, keepdims=True)).swapaxes(0, 1).reshape(5, 24) @ wo + bias
    hidden = x @ up + up_bias
    expected = x + hidden / (1 + np.exp(-1.702 * hidden)) @ down + down_bias
    np.testing.assert_allclose(on_three_ranks(layer)(*inputs), expected, atol=1e-4)


def averaged(old):
    return (old[:-2, 1:-1] + old[2:, 1:-1] + old[1:-1, :-2] + old[1:-1, 2:]) / 4


@pytest.mark.parametrize("stencil", [stencil_chain, stencil_in_time])
def test_a_step_of_a_stencil_exchanges_halos_and_copies_nothing(stencil):
    operations = plan_of(stencil(256, 6), 4).script(1).operations
    runs = [n for n, op in enumerate(operations) if isinstance(op, RunKernel)]
    between = operations[runs[0] : runs[-1]]
    transfers = [op for op in between if isinstance(op, Transfer)]
    assert (len(runs), len(transfers)) == (6, 5)
    assert all(sum(view.elements for view, _ in t.receives) <= 2 * 256 for t in transfers)
    assert all(op.target.elements <= 256 for op in between if isinstance(op, Copy))


def test_stencils_give_numpys_results():
    a, b = random_inputs(stencil_in_time(32, 6))
    expected = [a.copy(), b.copy()]
    for step in range(6):
        expected[1 - step % 2][1:-1, 1:-1] = averaged(expected[step % 2])
    result = on_three_ranks(stencil_chain(32, 3))(a)
    np.testing.assert_allclose(result, averaged(averaged(averaged(a))), atol=1e-6)
    on_three_ranks(stencil_in_time(32, 6))(a, b)
    np.testing.assert_allclose([a, b], expected, atol=1e-6)


def levels(steps, rows, new, old, term="0"):
    return tw.parse(f"""
@T.prim_func
def main(U: T.Buffer(({rows}, 30), "int32")):
    for t, i in T.grid({steps}, 28):
        U[{new}, i + 1] = U[{old}, i] - U[{old}, i + 2] + {term}
""")


@pytest.mark.parametrize(
    ("rows", "new", "old", "term"),
    [(2, "(t + 1) % 2", "t % 2", "0"), (5, "t + 1", "t", "t"), (4, "3", "t * 1103515245 % 3", "0")],
)
def test_a_time_loop_may_index_its_levels_with_the_counter(rows, new, old, term):
    (u,) = random_inputs(source := levels(4, rows, new, old, term))
    expected = u.copy()
    for t in range(4):
        to, at, added = (eval(text, {"t": np.array([t], "int32")}) for text in (new, old, term))
        expected[to, 1:-1] = expected[at, :-2] - expected[at, 2:] + added
    (kernel := on_three_ranks(source))(u)
    assert len(kernel.plan.script(1).kernel_runs) == 4
    np.testing.assert_array_equal(u, expected)


def test_a_sum_that_a_time_loop_restarts_keeps_no_earlier_terms():
    text = script(
        "X[4, 6]:int32 Y[4]:int32", "", ("sum", "i=4, k=6R", "Y[i] += X[i, k]", "Y[i] = 1")
    )
    sch = tw.Schedule(
        tw.parse(text.replace("for i_, k_ in T.grid(", "for t, i_, k_ in T.grid(3, "))
    )
    sch.distribute(sch.get_loops("sum")[2], [0])
    (x,), kernel = (
        random_inputs(sch.program),
        tw.target("mpi:3").build(sch.program, scheduled_func(sch)),
    )
    np.testing.assert_array_equal(kernel(x), x.sum(1) + 1)


def test_the_terms_of_a_sum_are_shared_inside_split_and_fused_loops():
    sch = tw.Schedule(tw.workloads.matmul(7, 5, 6))
    i, j, k = sch.get_loops("matmul")
    sch.reorder(j, i)
    sch.split(sch.fuse(j, i), [None, 4])
    sch.distribute(k, [0])
    plan = ShardedProgram(sch.program, scheduled_func(sch), RankGrid((2,)))
    assert len(plan.script(0).kernel_runs) == 1


def test_an_index_that_wraps_reads_what_it_would_on_one_rank():
    hashed = program("X[3]:int32 Y[9]:int32", "", ("pick", "i=9", "Y[i] = X[i * 1103515245 % 3]"))
    x = np.array([10, 20, 30], "int32")
    expected = x[np.arange(9, dtype="int32") * 1103515245 % 3]
    np.testing.assert_array_equal(on_three_ranks(hashed)(x), expected)


def test_a_time_loop_that_is_too_long_to_unroll_is_refused():
    for source, message in (
        (stencil_in_time(8, 5000), "would run 5,000 times in all, and the limit is 4,096"),
        (levels(65, 2, "(t + 1) % 2", "t % 2", "t"), "limits it to 64 iterations"),
    ):
        sch = tw.Schedule(source)
        loop = sch.get_loops(sch.get_child_blocks("root")[0])[1]
        assert message in refusal(sch, "distribute", loop, [0])


def test_a_schedule_that_leaves_a_time_loop_alone_keeps_its_layouts():
    sch = tw.Schedule(stencil_in_time(32, 4))
    sch.shard("A", 1, [0])
    plan = ShardedProgram(sch.program, scheduled_func(sch), RankGrid((2,)))
    assert (cut_dimensions(plan, "B"), len(plan.script(0).kernel_runs)) == ([0], 1)
