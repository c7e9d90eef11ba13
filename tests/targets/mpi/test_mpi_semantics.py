"""Kernels over ranks mean what they do on one CPU, and bad data or settings end nothing."""

import os
import pickle
import resource
import tempfile
from contextlib import ExitStack
from pathlib import Path

import hard_programs
import numpy as np
import pytest
from support import program

import tilewright as tw
from tilewright.programs.dtypes import numpy_type

pytestmark = pytest.mark.xdist_group("ranks")


@pytest.fixture(scope="module", autouse=True)
def ranks(tmp_path_factory):
    """Starts the ranks with a long TMPDIR, over 1,024 open files, and no pidfds as in conda."""
    target, limits = tw.target("mpi:2"), resource.getrlimit(resource.RLIMIT_NOFILE)
    (folder := tmp_path_factory.mktemp("long") / ("x" * 120)).mkdir()
    target.close()
    with pytest.MonkeyPatch.context() as patch, ExitStack() as files:
        patch.setattr(tempfile, "tempdir", str(folder))
        patch.setenv("TMPDIR", str(folder))
        patch.delattr(os, "pidfd_open", raising=False)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2048), limits[1]))
        for _ in range(1100):
            files.enter_context(Path(os.devnull).open())
        pids = target.rank_group.call_all("process", [(), ()])
    yield
    assert target.rank_group.call_all("process", [(), ()]) == pids
    target.close()
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("name", ["Table", "Weights"])
def test_a_bad_index_on_one_rank_is_an_error_of_the_call(name):
    hard_programs.assert_bad_indices_are_named(hard_programs.look_up_kernel(name))


def test_a_failure_on_one_rank_starts_no_endless_loop_on_another():
    (kernel := hard_programs.halving_kernel()).timeout = 60
    hard_programs.assert_a_bad_index_starts_no_endless_loop(kernel)


def test_a_kernel_pickles_and_shards_say_why_not():
    kernel = hard_programs.look_up_kernel()
    copy = pickle.loads(pickle.dumps(kernel))
    assert (copy.is_checked, copy.origin) == (True, kernel.origin)
    with pytest.raises(tw.TargetError, match="cannot be pickled"):
        pickle.dumps(kernel.shard("Row", np.zeros(6, "int32")))
    del kernel
    hard_programs.assert_bad_indices_are_named(copy)


def hard_rows(dtype):
    """Returns rows whose special value lies at each place in turn, and so on each rank."""
    if dtype == "bool":
        return np.concatenate([np.eye(4), 1 - np.eye(4)[:2], [[0] * 4, [1] * 4]]).astype(bool)
    if "int" in dtype:
        return np.random.default_rng(0).integers(2**64, size=(8, 4), dtype="uint64").astype(dtype)
    rows = np.concatenate([np.where(np.eye(4), np.nan, 1), np.where(np.eye(4), 2, -np.inf)])
    return rows.astype(numpy_type(dtype))


def test_reductions_across_ranks_keep_nan_and_wrap():
    reductions, functions = hard_programs.reductions_program()
    sch = tw.Schedule(reductions)
    for block in sch.get_child_blocks("root"):
        sch.distribute(sch.get_loops(block)[1], [0])
    inputs = [hard_rows(a.dtype) for a in reductions.arguments if a.role == "input"]
    results = tw.compile(sch, "mpi:2", check=False)(*inputs)
    for x, function, got in zip(inputs, functions, results, strict=True):
        wide = x if x.dtype.kind in "biu" else x.astype(float)
        np.testing.assert_array_equal(got.astype(wide.dtype), function(wide, 1).astype(wide.dtype))


def test_an_index_over_data_wraps_as_on_one_cpu():
    index = "i + (K[i] * 65536 + K[i] * 3) // 65536 % 2"
    sch = tw.Schedule(program("X[9] K[8]:int32 Y[8]", "", ("pick", "i=8", f"Y[i] = X[{index}]")))
    sch.distribute(sch.get_loops("pick")[0], [0])
    x, k = np.arange(9, dtype="float32"), np.arange(8, dtype="int32") * 123456789
    expected = x[np.arange(8) + (k * 65536 + k * 3) // 65536 % 2]
    np.testing.assert_array_equal(tw.compile(sch, "mpi:2", check=False)(x, k), expected)


@pytest.mark.parametrize(("m", "n"), [(0, 4), (4, 0), (1, 4)])
def test_an_axis_may_be_empty(m, n):
    sums = program(
        f"X[{m}, {n}] W[{n}] Y[{m}, {n}] S[{m}] Z[3]",
        "",
        ("scale", f"i={m}, j={n}", "Y[i, j] = X[i, j] * W[j]"),
        ("clear", f"i={m}", "S[i] = 0.0"),
        ("sum", f"i={m}, j={n}R", "S[i] += Y[i, j]"),
        ("count", "i=3", "Z[i] = T.float32(i)"),
    )
    x, w, sources = np.ones((m, n), "float32"), np.arange(n, dtype="float32"), [sums]
    sources.append(sch := tw.Schedule(sums))
    for block in sch.get_child_blocks("root") if m else ["count"]:
        sch.distribute(sch.get_loops(block)[0], [0])
    for source in sources:
        results = [np.full(shape, 9, "float32") for shape in ((m, n), m, 3)]
        tw.compile(source, "mpi:2")(x, w, *results)
        for got, expected in zip(results, (x * w, x @ w, range(3)), strict=True):
            np.testing.assert_array_equal(got, expected)


def test_no_index_fits_an_empty_table():
    sch = tw.Schedule(
        program("Table[0] K[4]:int32 Y[4]", "", ("pick", "i=4", "Y[i] = Table[K[i]]"))
    )
    sch.distribute(sch.get_loops("pick")[0], [0])
    with pytest.raises(tw.TargetError, match=r"an index into Table\[0\] is out of range"):
        tw.compile(sch, "mpi:2", check=False)(np.ones(0, "float32"), np.zeros(4, "int32"))
