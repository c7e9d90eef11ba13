"""Calling CPU kernels, and what the CPU target detects and generates."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import tvm
from support import assert_matches_reference, program

import tilewright as tw
from tilewright.primitives.schedule import scheduled_func
from tilewright.programs import ir
from tilewright.targets.cpu.instruction_sets import INSTRUCTION_SETS
from tilewright.targets.cpu.lowering import lower
from tilewright.targets.cpu.machine import CpuKey, read_caches
from tilewright.targets.cpu.runtime.cores import quota_cores


def tiled(m=50, n=70, k=30):
    sch = tw.Schedule(tw.workloads.matmul(m, n, k))
    i, j, k = sch.get_loops("matmul")
    (i0, i1), (j0, j1) = sch.split(i, [None, 6]), sch.split(j, [None, 16])
    sch.reorder(i0, j0, k, i1, j1)
    sch.unroll(i1)
    sch.vectorize(j1)
    sch.parallel(i0)
    return sch


@pytest.fixture(scope="module")
def kernel():
    return tw.compile(tiled())


@pytest.fixture
def arrays():
    rng = np.random.default_rng(0)
    return [rng.random(shape, "float32") for shape in ((50, 30), (30, 70), (50, 70))]


@pytest.mark.parametrize("offset", [1, 4, 20])
def test_any_alignment_without_a_copy(kernel, arrays, offset):
    moved = [np.ndarray(x.shape, "float32", bytearray(x.nbytes + 64), offset) for x in arrays]
    for new, old in zip(moved, arrays, strict=True):
        new[...] = old
    assert kernel(*moved) is None
    np.testing.assert_allclose(moved[2], arrays[0] @ arrays[1], rtol=1e-5)


def test_dlpack_tensors_are_written_in_place(kernel, arrays):
    tensors = list(map(tvm.runtime.tensor, arrays))
    kernel(*tensors)
    np.testing.assert_allclose(tensors[2].numpy(), arrays[0] @ arrays[1], rtol=1e-5)


def test_read_only_inputs_are_accepted(kernel, arrays):
    a, b, _ = arrays
    np.testing.assert_allclose(kernel(read_only(a), b), a @ b, rtol=1e-5)


def test_the_callers_affinity_is_kept(kernel, arrays):
    # A pool is configured at its thread's first call, so this needs a new, unpinned thread.
    unpin = partial(os.sched_setaffinity, 0, range(os.cpu_count()))
    with ThreadPoolExecutor(1, initializer=unpin) as thread:
        before = thread.submit(os.sched_getaffinity, 0).result()
        thread.submit(kernel, *arrays).result()
        assert thread.submit(os.sched_getaffinity, 0).result() == before


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a, b, c: (a,), r"3 arguments \(A, B, C\).*got 1"),
        (lambda a, b, c: (a, b.T.copy(), c), r"B must have shape \(30, 70\)"),
        (lambda a, b, c: (a.astype("float64"), b, c), "A must have type float32"),
        (lambda a, b, c: (a.astype(">f4"), b, c), "A must have type float32"),
        (lambda a, b, c: (a, np.asfortranarray(b), c), "B must be C-contiguous"),
        (lambda a, b, c: (a, b, read_only(c)), "C is written, but the array is read-only"),
        (lambda a, b, c: (c.reshape(-1)[9:1509].reshape(50, 30), b, c), "C .* not overlap A"),
        (lambda a, b, c: (a.tolist(), b, c), "A must be a NumPy array"),
    ],
)
def test_a_bad_argument_is_named(kernel, arrays, change, message):
    with pytest.raises(tw.TargetError, match=message):
        kernel(*change(*arrays))


def test_in_out_buffers_and_scalar_arguments():
    axpy = tw.compile(
        tw.parse("""
        @T.prim_func
        def main(alpha: T.float32, X: T.Buffer((5,), "float32"), Y: T.Buffer((5,), "float32")):
            for i in range(5):
                Y[i] += alpha * X[i]
        """)
    )
    y = np.ones(5, "float32")
    axpy(2.0, np.arange(5, dtype="float32"), y)
    assert y.tolist() == [1, 3, 5, 7, 9]


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64"])
def test_integers_wrap_around(dtype):
    square = program(
        f"X[9]:{dtype} Y[9]:bool", "", ("b", "i=9", f"Y[i] = X[i] * X[i] + X[i] < T.{dtype}(9)")
    )
    x = np.iinfo(dtype).max - np.arange(9, dtype=dtype) * 46341
    assert tw.compile(square, inputs=[x])(x).tolist() == (x * x + x < 9).tolist()


def test_ragged_sizes_leave_no_guard_in_the_hot_loop():
    body = lower(scheduled_func(tiled()), INSTRUCTION_SETS["avx2"], 1).body
    reduction_loops = [o for o in ir.collect(body, tvm.tirx.For) if ir.constant_int(o.extent) == 30]
    assert len(reduction_loops) == 4, "whole tiles, and three kinds of edge"
    assert not ir.collect(reduction_loops, tvm.tirx.IfThenElse)
    assert_matches_reference(tiled())


@pytest.mark.parametrize(
    ("isa", "instruction"),
    [
        ("avx2", r"vfmadd\d+ps.*%ymm"),
        ("avx512", r"vfmadd\d+ps.*%zmm"),
        ("neon", r"fmla\s+v\d+\.4s"),
    ],
)
def test_each_instruction_set_gets_its_own_vectors(isa, instruction):
    kernel = tw.compile(tw.workloads.matmul(96, 128, 64), f"cpu:isa={isa}", check=False)
    assert len(re.findall(instruction, kernel.source("asm"))) >= 8


def test_a_kernel_for_another_cpu_is_never_run():
    foreign = "cpu:isa=" + ("avx2" if tw.target().isa == "neon" else "neon")
    with pytest.raises(tw.TargetError, match="check=False"):
        tw.compile(tiled(), foreign)
    with pytest.raises(tw.TargetError, match="this CPU lacks"):
        tw.compile(tiled(2, 2, 2), foreign, check=False)(*np.ones((2, 2, 2), "float32"))


@pytest.mark.parametrize(
    ("text", "message"),
    [("cpuu", "mean 'cpu'"), ("cpu:thread=1", "mean 'threads'"), ("cpu:threads=0", "from 1")],
)
def test_a_bad_target_is_explained(text, message):
    with pytest.raises(tw.TargetError, match=message):
        tw.target(text)


def test_the_stored_form_of_a_cpu_is_unchanged():
    text = "cpu: EPYC (znver3), avx2, caches 32K/512K/32768K, 4 threads on 2 cores"
    key = CpuKey("EPYC (znver3)", "avx2", (32 << 10, 512 << 10, 32 << 20), 4, 2)
    assert (key.encode(), CpuKey.decode(text)) == (text, key)


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_cgroup_quotas(tmp_path):
    write_files(tmp_path, {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000"})
    write_files(tmp_path, {"cpu/c/cpu.cfs_quota_us": "400000", "cpu/c/cpu.cfs_period_us": "100000"})
    assert quota_cores(tmp_path, "0::/a/b") == 1.5
    assert quota_cores(tmp_path, "3:cpu:/c\n4:memory:/a") == 4
    assert quota_cores(tmp_path, "0::/") == float("inf")


def test_sibling_threads_share_their_caches(tmp_path):
    for n, (size, shared) in enumerate([("48K", "0,8"), ("2048K", "0,8"), ("96M", "0-15")], 1):
        files = {"level": str(n), "size": size, "shared_cpu_list": shared, "type": "Unified"}
        write_files(tmp_path / f"cache/index{n}", files)
    assert read_caches(tmp_path) == (24 << 10, 1 << 20, 96 << 20)
