"""Tests of what needs no whole tensor: files, layouts, constants, checks."""

import pickle
import sys

import catalogue
import ml_dtypes
import numpy as np
import pytest
from support import ROOT, chain, program, random_inputs

import tilewright as tw
from benchmarks.mpi.hosts import on_this_host
from tilewright.programs.reference.by_regions import reference as by_regions
from tilewright.targets.mpi.runtime.operations import RunKernel

pytestmark = pytest.mark.xdist_group("ranks")
GRID = "mpi:2x3"
X = np.arange(140, dtype="float32").reshape(10, 14)


@pytest.fixture(scope="module", autouse=True)
def stop_the_ranks():
    yield
    for count in (2, 6):
        tw.target(f"mpi:{count}").close()


@pytest.fixture
def always_by_regions(monkeypatch):
    monkeypatch.setattr(by_regions, "_MAX_BYTES_FOR_WHOLE_TENSORS", 0)


def cut(rows, columns, subject=None):
    sch = tw.Schedule(subject or chain())
    for name in "XY":
        sch.shard(name, 0, rows)
        sch.shard(name, 1, columns)
    return tw.compile(sch, GRID, check=False)


LAYOUTS = [([0], [1]), ([1, 0], []), ([], [0, 1]), ([], [1]), ([], [])]


def test_shards_move_between_any_layouts_and_through_files(tmp_path):
    kernels, path = [cut(*layout) for layout in LAYOUTS], tmp_path / "x.npy"
    np.save(path, X)
    for source in kernels:
        shards = source.load_shard("X", path)
        for target in kernels:
            moved = target.reshard("X", shards)
            assert moved.layout == target.layout["X"]
            np.testing.assert_array_equal(moved.numpy(), X)
        source.save_shard("X", shards, tmp_path / "y.npy")
        np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), X)
    np.testing.assert_array_equal(
        kernels[0].local(kernels[0].reshard("X", moved)).numpy(), 2 * X + 1
    )
    assert {file.name for file in tmp_path.glob("*.n*")} == {"x.npy", "y.npy"}


def test_files_as_numpy_saves_them(tmp_path):
    kernel, path = cut([0], [1]), tmp_path / "x.npy"
    for array in (np.asfortranarray(X), X.astype(">f4")):
        np.save(path, array)
        np.testing.assert_array_equal(kernel.load_shard("X", path).numpy(), X)
    halves = program(
        "X[10, 14]:bfloat16 Y[10, 14]:bfloat16", "", ("y", "i=10, j=14", "Y[i, j] = X[i, j]")
    )
    kernel = cut([0], [1], halves)
    np.save(path, X.astype(ml_dtypes.bfloat16))
    kernel.save_shard("X", kernel.load_shard("X", path), path)
    np.testing.assert_array_equal(np.load(path).view(ml_dtypes.bfloat16), X)


def test_bad_files_and_layouts_are_named_and_nothing_is_lost(tmp_path):
    kernel, path = cut([0], [1]), tmp_path / "x.npy"
    shards = kernel.shard("X", X)
    np.save(path, X)
    good = path.read_bytes()
    np.save(path, X.T)
    cases = {
        r"holds float32\[14, 10\], not float32\[10, 14\]": path.read_bytes(),
        "ends before its last element": good[:-4],
        "magic string": b"1,2,3\n4,5,6\n",
        "EOF": b"",
    }
    for message, content in cases.items():
        path.write_bytes(content)
        with pytest.raises(tw.TargetError, match=f"x.npy .*{message}"):
            kernel.load_shard("X", path)
    with pytest.raises(tw.TargetError, match="No such file"):
        kernel.load_shard("X", tmp_path / "none.npy")
    with pytest.raises(tw.TargetError, match="cannot be written: No such file"):
        kernel.save_shard("X", shards, tmp_path / "none" / "x.npy")
    with pytest.raises(tw.TargetError, match="unknown argument 'Z'"):
        kernel.load_shard("Z", path)
    with pytest.raises(
        tw.TargetError, match=r"is float32\[9, 14\] on 6 ranks, and these shards are"
    ):
        cut([0], [1], chain(9, 14)).reshard("X", shards)
    with pytest.raises(tw.TargetError, match="its shard on rank 0 is another part"):
        kernel.reshard("X", shards, cut([], []).layout["X"])
    np.testing.assert_array_equal(shards.numpy(), X)


def rows_of_a_product(m=40, n=96, k=64):
    sch = tw.Schedule(tw.workloads.matmul(m, n, k))
    i, _, k = sch.get_loops("matmul")
    sch.distribute(i, [0])
    sch.stream(k, 2)
    return sch


def test_constants_are_fetched_and_packed_once(tmp_path):
    sch = rows_of_a_product()
    a, b = random_inputs(sch.program)
    np.save(tmp_path / "b.npy", b)
    plain = tw.compile(sch, "mpi:2")
    given = b.copy()
    kernels = [
        tw.compile(sch, "mpi:2", constants={"B": given}),
        tw.compile(sch.program, "mpi:2", constants={"B": np.load(tmp_path / "b.npy", "r")}),
        plain.bind(B=given),
        plain.bind(B=plain.load_shard("B", tmp_path / "b.npy")),
    ]
    given[...] = 0
    for kernel in (*kernels, pickle.loads(pickle.dumps(kernels[2]))):
        assert kernel.is_checked
        np.testing.assert_allclose(kernel(a), a @ b, atol=1e-4)
        np.testing.assert_allclose(kernel.local(kernel.shard("A", a)).numpy(), a @ b, atol=1e-4)
    np.testing.assert_allclose(kernels[0].bind(A=a).local().numpy(), a @ b, atol=1e-4)
    setup, call = plain.plan.script(0).split({"B"})
    assert plain.plan.script(0).transfers
    assert not call.transfers
    assert len([op for op in setup if isinstance(op, RunKernel)]) == 2
    for local, func in kernels[0]._plans()[0].kernels.values():
        assert tw.target("cpu:threads=1").build(local, func).setups
    with pytest.raises(tw.TargetError, match="bind them after loading"):
        kernels[0].export(tmp_path / "export")
    tw.target("mpi:2").close()
    np.testing.assert_allclose(kernels[0](a), a @ b, atol=1e-4)
    with pytest.raises(tw.TargetError, match="the constant B was lost"):
        kernels[3](a)


def test_held_constants_count_against_the_memory_limit():
    sch = rows_of_a_product()
    limit = tw.compile(sch, "mpi:2", check=False).plan.script(0).peak_bytes
    with pytest.raises(tw.TargetError, match=f"the limit is {limit:,}"):
        tw.compile(sch, f"mpi:2,memory={limit}").bind(B=np.ones((64, 96), "float32"))


def test_a_constant_scalar_and_a_bad_constant_index():
    text = """
@T.prim_func
def main(Table: T.Buffer((8,), "float32"), Rows: T.Buffer((6,), "int32"), scale: T.float32,
         Y: T.Buffer((6,), "float32")):
    for i in range(6):
        Y[i] = Table[Rows[i]] * scale
"""
    table, rows = np.arange(8, dtype="float32"), np.array([7, 0, 3, 3, 1, 5], "int32")
    kernel = tw.compile(tw.parse(text), "mpi:2", constants={"Table": table, "scale": 2})
    np.testing.assert_array_equal(kernel(rows), 2 * rows)
    with pytest.raises(tw.TargetError, match=r"an index into Table\[8\] is out of range"):
        kernel.bind(Rows=rows + 1)()


@pytest.mark.usefixtures("always_by_regions")
@pytest.mark.parametrize(
    "spec", [s for s in catalogue.RAGGED if s.startswith(("int8", "att", "conv"))]
)
def test_a_check_by_regions_passes(spec):
    workload = tw.workloads.from_spec(spec)
    kernel = tw.compile(workload, GRID)
    assert kernel.is_checked
    catalogue.assert_matches_numpy(spec, kernel, random_inputs(workload))


@pytest.mark.usefixtures("always_by_regions")
@pytest.mark.parametrize(
    ("statement", "message"),
    [
        (
            "Y[i, j] = X[i, j] * T.if_then_else(i == 149, 2.001, 2.0)",
            r"Y\[149, \d+\] is .* sampled",
        ),
        ("Y[i, j] = T.if_then_else(X[i, j] != X[i, j], 0.0, X[i, j] * 2.0)", "with NaN"),
        ("if i != 70 or j != 900:\n    Y[i, j] = X[i, j] * 2.0", "left a part of Y unwritten"),
    ],
)
def test_a_check_by_regions_finds_a_fault(statement, message, monkeypatch):
    right, wrong = (
        tw.Schedule(program("X[300, 2000] Y[300, 2000]", "", ("y", "i=300, j=2000", text)))
        for text in ("Y[i, j] = X[i, j] * 2.0", statement)
    )
    wrong.distribute(wrong.get_loops("y")[0], [0])
    target = type(tw.target("mpi:2"))
    build = target.build
    monkeypatch.setattr(target, "build", lambda self, p, _: build(self, p, wrong.mod["main"]))
    with pytest.raises(tw.Error, match=message):
        tw.compile(right, "mpi:2")


@pytest.mark.usefixtures("always_by_regions")
def test_tuning_by_regions_with_constants_and_given_inputs(db):
    workload = tw.workloads.dense_gelu(m=24, n=64, k=48)
    x, w, bias = random_inputs(workload)
    first, second, _, _ = (argument.name for argument in workload.arguments)
    options = {"constants": {second: w}, "inputs": {first: x}, "db": db, "progress": False}
    result = tw.tune(workload, "mpi:2", trials=5, **options)
    assert (result.trials, result.failures, result.kernel.is_checked) == (5, {}, True)
    np.testing.assert_allclose(result.kernel(x, bias), catalogue.gelu(x @ w.T + bias), atol=1e-4)
    (group,) = tw.explain(result.kernel, db=db).groups
    assert group.seconds > 0
    assert group.vectorized


def test_the_same_under_a_launcher(tmp_path):
    done = on_this_host("mpich", 3).run(
        sys.executable, ROOT / "tests/targets/mpi/ranks/shards.py", tmp_path, timeout=200
    )
    assert (done.returncode, done.stderr, done.stdout) == (0, "", "done\n" * 3)
