"""Each primitive changes the loops as it says, and keeps the results."""

import inspect
import re

import pytest
import tvm
from support import assert_matches_reference, chain, program

import tilewright as tw
from tilewright.primitives.core.trace import PRIMITIVES
from tilewright.primitives.trace_parsing import trace_from_text


def layer():
    """Returns a program with a block for each primitive to work on."""
    return program(
        "X[8, 12] W[3, 6] Y[8, 6] Z[16, 12]",
        "P[8, 14] Q[8, 14] S[8, 6]",
        ("pad", "i=8, j=14", "P[i, j] = T.if_then_else(1 <= j and j < 13, X[i, j - 1], 0.0)"),
        ("scale", "i=8, j=14", "Q[i, j] = P[i, j] * 2.0"),
        ("dot", "i=8, j=6, k=3R", "S[i, j] += Q[i, k] * W[k, j]", "S[i, j] = 1.0"),
        ("relu", "i=8, j=6", "Y[i, j] = T.max(S[i, j], 0.0)"),
        ("repeat", "i=16, j=12", "Z[i, j] = X[i // 2, j]"),
    )


# Each entry is steps, where i, j and k are the loops of "dot", and text that they must produce.
STEPS = {
    "sch.split(i, [None, 3])": "T.grid(3, 3, 6, 3)",
    "sch.split(i, [2, None], disable_predication=True)": "T.grid(2, 4, 6, 3)",
    "sch.fuse(i, j)": "T.grid(48, 3)",
    "sch.reorder(k, i)": "T.grid(3, 6, 8)",
    "sch.merge(i, sch.get_loops('relu')[0])": "for i__m in range(8)",
    "sch.loop_partition(j, [4, None])": '"dot_j_1"',
    "sch.add_unit_loop('relu')": "T.grid(8, 6, 1)",
    "i, row = sch.split(i, [None, 1]); sch.reverse_compute_at('relu', i); "
    "sch.restore_unit_loops('relu', 3)": "for u0, ax0 in T.grid(1, 6)",
    "sch.parallel(i)": "T.parallel(8)",
    "sch.vectorize(j)": "T.vectorized(6)",
    "sch.unroll(k)": "T.unroll(3)",
    "sch.bind(i, 'blockIdx.x')": 'thread="blockIdx.x"',
    "sch.compute_at('scale', i)": "for ax0 in range(3)",
    "sch.reverse_compute_at('relu', i)": "for ax0 in range(6)",
    "sch.compute_at('scale', i); sch.compute_root('scale')": "for i, j in T.grid(8, 14)",
    "sch.compute_nest_at('scale', i)": "T.grid(1, 3)",
    "sch.compute_inline('scale'); sch.pack('dot', 'P', i, with_factor=True)": "] = P[i, k] * ",
    "sch.compose_reduction(sch.decompose_reduction('dot', i), 'dot_update')": '"dot_update"',
    "sch.compute_at('scale', i); sch.expand_buffer('scale', 0)": "(8, 8, 14)",
    "sch.compute_inline('scale')": "P[i, k] * T.float32(2.0) * W[k, j]",
    "sch.reverse_compute_inline('scale')": "T.float32(0.0)) * T.float32(2.0)",
    "sch.fuse_blocks('dot', 'relu')": '"dot_epilogue"',
    "sch.fuse_reduction_epilogue('dot', 'relu')": '"dot_epilogue"',
    "sch.cache_read('dot', 'W', 'local')": "W_local[k, j]",
    "sch.cache_write('dot', 0, 'local')": "S_local[i, j]",
    "sch.decompose_reduction('dot', i); sch.cache_inplace('dot_update', 0, 'local')": "S_local_in",
    "sch.read_at(i, 'dot', 'Q', 'local')": "Q_local[i, k]",
    "sch.write_at(i, 'dot', 0, 'local')": "S_local[i, j]",
    "sch.cache_index('repeat', 'global')": "X[index_var_0[i], j]",
    "sch.reindex('repeat', ('read', 0))": "Z[i, j] = X_reindex[i, j]",
    "sch.reindex_cache_read('dot', 'W', 'local', lambda i, j, k: (j, k))": "W_local[j, k]",
    "sch.reindex_cache_write('dot', 0, 'local', lambda i, j, k: (j, i))": "S_local[j, i]",
    "sch.pack('dot', 'W', i)": "W_packed",
    "sch.decompose_reduction('dot', j)": '"dot_init"',
    "sch.rfactor(k, 0)": "S_rf = T.sblock_alloc_buffer((3, 8, 6))",
    "sch.pad_einsum('dot', [1, 4, 2])": "T.grid(8, 8, 4)",
    "sch.decompose_padding('pad', sch.get_loops('pad')[0])": "pad_pad_const",
    "sch.transform_layout('dot', 'S', lambda i, j: (j // 4, i, j % 4))": "((2, 8, 4))",
    "sch.transform_layout('dot', 'S', lambda i, j: (i, j // 4, j % 4), 0.0)": "((8, 2, 4))",
    "sch.transform_layout('dot', 'W', lambda k, j: (j, k))": "W_layout[j, k]",
    "sch.transform_block_layout('relu', lambda i, j: (i * 6 + j,))": "range(48)",
    "sch.reorder_block_iter_var('dot', [2, 0, 1])": '"RSS"',
    "sch.storage_align('dot', 0, 0, 8, 7)": "buffer_dim_align",
    "sch.set_scope('dot', 0, 'shared')": 'scope="shared"',
    "sch.unsafe_set_dtype('scale', 0, 'float64')": '"float64"',
    "sch.blockize(j)": '"dot_o"',
    "sch.blockize(['dot', 'relu'])": '"outer_dot_relu_"',
    "sch.distribute(i, grid_axes=[0])": '"tilewright.grid_axes": "[0]"',
    "sch.distribute(i, [(0, 2, 1)]); sch.split(i, [None, 2])": "for i__0 in T.serial(4, annot",
    "sch.stream(k, 2)": '"tilewright.panels": "[2, true]"',
    "sch.shard('W', dim=1, grid_axes=[0])": '"W": "[[], [0]]"',
    "sch.annotate(i, 'note', 3)": '"note": 3',
    "sch.annotate(i, 'a', 1); sch.annotate(i, 'b', 2); sch.unannotate(i, 'a')": '{"b": 2}',
    "sch.unsafe_hide_buffer_access('repeat', 'read', [0])": "T.reads()",
    "sch.annotate_buffer_access('relu', 0, 'read', lambda i, j: [i, (0, 6)])": "S[i, 0:6]",
    "sch.split(i, [None, sch.sample_categorical([2, 4], [0, 1])])": "T.grid(2, 4, 6, 3)",
    "sch.split(i, sch.sample_perfect_tile(i, 2, decision=[4, 2]))": "T.grid(4, 2, 6, 3)",
    "sch.split(i, sch.sample_partitioned_tile(i, 2, 1, 8))": "T.grid(1, 8, 6, 3)",
    "sch.compute_at('scale', sch.sample_compute_location('scale', 0))": "for ax0 in range(3)",
}


def scheduled(steps, start):
    """Returns the schedule that some steps, given as source text, make of a program."""
    sch = tw.Schedule(start)
    exec(steps, {"sch": sch, **dict(zip("ijk", sch.get_loops("dot"), strict=True))})
    return sch


@pytest.mark.parametrize("steps", STEPS)
def test_a_step_changes_the_loops_keeps_the_results_and_replays(steps):
    start = layer()
    sch = scheduled(steps, start)
    assert STEPS[steps] in str(sch)
    assert STEPS[steps] not in str(start)
    assert_matches_reference(sch)
    assert str(tw.Schedule.from_trace(start, sch.trace.to_json())) == str(sch)
    names, again = {}, tw.Schedule(start)
    exec(sch.trace.as_python(), names)
    names["schedule"](again)
    assert str(again) == str(sch)
    assert trace_from_text(str(sch.trace)) == sch.trace


def test_rolling_buffer():
    sch = tw.Schedule(
        program(
            "X[12] Y[10]",
            "P[12]",
            ("scale", "i=12", "P[i] = X[i] * 2.0"),
            ("blur", "i=10", "Y[i] = P[i] + P[i + 1] + P[i + 2]"),
        )
    )
    sch.compute_at("scale", sch.split(sch.get_loops("blur")[0], [None, 2])[0])
    sch.rolling_buffer("scale", 0)
    assert "P = T.sblock_alloc_buffer((4,))" in str(sch)
    assert_matches_reference(sch)


def test_every_method_of_tvms_schedule_is_there_with_its_arguments():
    # Two methods expose TVM's internal state, and our `show` takes no printing options.
    exempt = {"get_sref", "remove_rv", "show"}
    theirs = {
        name: list(inspect.signature(method).parameters)
        for name, method in vars(tvm.s_tir.Schedule).items()
        if inspect.isfunction(method) and not name.startswith("_") and name not in exempt
    }
    assert {"split", "compute_at", "tensorize"} <= theirs.keys()
    ours = {name: list(inspect.signature(getattr(tw.Schedule, name)).parameters) for name in theirs}
    assert ours == theirs


def test_every_primitive_that_rewrites_shows_the_loops_before_and_after():
    for name in PRIMITIVES - {"enter_postproc"}:
        text = getattr(tw.Schedule, name).__doc__
        example = re.search(r"Before::.*After ``.*", text, re.DOTALL)
        assert name.startswith("get_") or (example and re.search(r"for .* in \w+\(", example[0])), (
            name
        )


def test_inlining_takes_a_block_out_of_one_whose_axis_it_uses():
    sch = tw.Schedule(chain(1, 6))
    sch.blockize(sch.get_loops("scale")[1])
    sch.compute_inline("scale")
    assert_matches_reference(sch)
