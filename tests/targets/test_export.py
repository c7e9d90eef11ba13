"""Exported CPU and MPI kernels, from C and from a Python that has no compiler."""

import json
import re
import sys
from functools import partial

import numpy as np
import pytest
from support import ROOT, chain, output_of, program, random_inputs, run_cli, run_python
from tvm import te

import tilewright as tw
from tilewright.programs.reference.checking import Reference
from tilewright.scheduler.building.checks import find_mismatch
from tilewright.targets.cpu import instruction_sets
from tilewright.targets.mpi.runtime.spawned import find_mpiexec

SCALE_SCRIPT = """
@T.prim_func
def main(x: T.handle, y: T.handle, alpha: T.float32, half: T.float16, step: T.int8, on: T.bool):
    n = T.int32()
    X = T.match_buffer(x, (n, 2 * n + 1), "float32")
    Y = T.match_buffer(y, (n, 2 * n + 1), "float32")
    for i, j in T.grid(n, 2 * n + 1):
        with T.block("scale"):
            vi, vj = T.axis.remap("SS", [i, j])
            Y[vi, vj] = T.Select(on, X[vi, vj] * alpha + T.float32(half) + T.float32(step), 0.0)
"""
THREADED_CALLER = """
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>
#include <dirent.h>
#include "tw_first.h"
#include "tw_second.h"
#define N (40 * 2000)
static void *work(void *seed) {
    float *x = (float *)malloc(N * 4), *y = (float *)malloc(N * 4);
    for (int round = 0; round < 200; round++) {
        float value = (float)(long)seed + round;
        for (int n = 0; n < N; n++) x[n] = value, y[n] = NAN;
        if (tw_first(x, y) || y[0] != 2 * value + 1 || y[N - 1] != y[0]) exit(3);
        if (tw_second(y, x) || x[0] != 4 * value + 3 || x[N - 1] != x[0]) exit(4);
        if (round % 50 == 0) usleep(3000);
    }
    if (!tw_first(x, x + 1) || !tw_first(NULL, y)) exit(5);
    free(x), free(y);
    return NULL;
}
int main(void) {
    pthread_t threads[3];
    for (long n = 0; n < 3; n++) pthread_create(threads + n, NULL, work, (void *)n);
    for (int n = 0; n < 3; n++) pthread_join(threads[n], NULL);
    int status, tasks = -2;
    if (!fork()) _exit(work(NULL) != NULL);
    wait(&status);
    for (DIR *listed = opendir("/proc/self/task"); readdir(listed);) tasks++;
    printf("%d threads", tasks);
    return status != 0;
}
"""


def build_executable(tmp_path, source, *names, compiler="gcc"):
    """Compiles a C program against the exports in the named subfolders of ``tmp_path``."""
    paths = [f"{flag}{tmp_path / n}" for n in names for flag in ("-I", "-L", "-Wl,-rpath,")]
    libs = [f"-ltw_{name}" for name in names]
    output_of(compiler, "-Wall", "-Werror", "-pthread", source, *paths, *libs, "-o", tmp_path / "a")
    return tmp_path / "a"


def export_twice(folder):
    """Exports a kernel with two parallel stages, under the names ``first`` and ``second``."""
    sch = tw.Schedule(chain(40, 2000))
    sch.transform_layout("scale", ("write", 0), lambda i, j: (j, i))
    for block in ("scale", "shift"):
        sch.parallel(sch.get_loops(block)[0])
    kernel = tw.compile(sch, "cpu:threads=2")
    for name in ("first", "second"):
        kernel.export(folder / name, name=name)


def test_the_c_example(tmp_path, capsys):
    status, out, _ = run_cli(capsys, "export", "matmul:m=64,n=48,k=32", "-o", tmp_path / "matmul")
    assert (status, ": checked.\n" in out) == (0, True)
    executable = build_executable(tmp_path, ROOT / "examples/call_from_c.c", "matmul")
    assert output_of(executable, env={}) == f"{sum(k * k for k in range(32))}\n"


@pytest.mark.parametrize("compiler", ["gcc", "g++"])
def test_two_kernels_share_threads_among_callers_and_after_a_fork(compiler, tmp_path):
    export_twice(tmp_path)
    (tmp_path / "a.c").write_text(THREADED_CALLER)
    executable = build_executable(tmp_path, tmp_path / "a.c", "first", "second", compiler=compiler)
    assert output_of(executable) == f"{min(2, tw.target('cpu').cores)} threads"


@pytest.mark.parametrize(
    "spec",
    [
        "attention:heads=3,length=37,width=24",
        "int8_matmul_add:m=33,n=65,k=70",
        "dense_gelu:m=9,n=33,k=17,dtype=float16",
        "softmax:rows=7,cols=3000,dtype=bfloat16",
    ],
)
def test_a_loaded_kernel_matches_the_reference(spec, tmp_path):
    workload = tw.workloads.from_spec(spec)
    tw.compile(workload, "cpu:threads=3").export(tmp_path)
    kernel = tw.load_kernel(tmp_path)
    assert kernel.is_checked
    assert find_mismatch(kernel, Reference(workload), tw.target("cpu")) is None


def test_loading_imports_no_compiler_and_starts_one_pool(tmp_path):
    export_twice(tmp_path)
    code = """
        import os, sys, numpy as np, tilewright as tw
        count = lambda: len(os.listdir("/proc/self/task"))
        before, y = count(), np.ones((40, 2000), "float32")
        for name in ("first", "second"):
            y = tw.load_kernel(name)(y)
        print(y.min(), y.max(), count() - before, {"tvm", "tvm_ffi", "xgboost"} & set(sys.modules))
    """
    assert run_python(code, cwd=tmp_path) == f"7.0 7.0 {min(2, tw.target('cpu').cores) - 1} set()\n"


def test_symbolic_sizes_and_scalars(tmp_path):
    tw.compile(tw.parse(SCALE_SCRIPT)).export(tmp_path)
    kernel, x = tw.load_kernel(tmp_path), np.arange(21, dtype="float32").reshape(3, 7)
    np.testing.assert_array_equal(kernel(x, 0.5, 1.5, -3, True), x * 0.5 - 1.5)
    assert not kernel(x[:1, :3], 1, 1, 1, False).any()
    assert "out_Y: float32[value_n, 2*value_n + 1]" in (tmp_path / "tw_main.h").read_text()
    with pytest.raises(tw.TargetError, match="argument X must have shape"):
        kernel(x[:2], 1, 1, 1, True)


LOOK_UP_SCRIPT = """
@T.prim_func
def main(t: T.handle, r: T.handle, y: T.handle, mask: T.uint64):
    n, m = T.int32(), T.int32()
    Table = T.match_buffer(t, (n + 1,), "uint64")
    Row = T.match_buffer(r, (m,), "int32")
    Y = T.match_buffer(y, (m,), "uint64")
    for i in range(m):
        Y[i] = Table[Row[i]] ^ mask
"""
LOOK_UP_CALLER = """
#include <stdio.h>
#include "tw_main.h"
#define SHOW(call) puts(tw_main_error(call))
int main(void) {
    uint64_t table[] = {1, 2, 3}, y[2];
    int32_t rows[] = {2, 0, 3};
    SHOW(tw_main(table, rows, y, UINT64_MAX, 2, 2));
    if (y[0] != ~table[2] || y[1] != ~table[0]) return 1;
    SHOW(tw_main(table, NULL, NULL, 0, 2, 0));
    SHOW(tw_main(table, rows, table + 1, 0, 2, 0));
    SHOW(tw_main(table, rows + 1, y, 0, 2, 2));
    SHOW(tw_main(table, NULL, y, 0, 2, 2));
    SHOW(tw_main(table, rows, y, 0, 2, -1));
    SHOW(tw_main(table, rows, y, 0, -1, 0));
    SHOW(tw_main(table, rows, y, 0, INT32_MAX, 0));
    SHOW(tw_main(table, rows, y, 0, 2, INT64_C(1) << 32));
    SHOW(-1), SHOW(99);
}
"""


def test_checks_empty_arrays_and_wide_scalars_from_c_and_python(tmp_path):
    compiled = tw.compile(tw.parse(LOOK_UP_SCRIPT))
    compiled.export(tmp_path / "main")
    (tmp_path / "a.c").write_text(LOOK_UP_CALLER)
    lines = output_of(build_executable(tmp_path, tmp_path / "a.c", "main")).splitlines()
    assert lines[:3] == ["no error"] * 3 and lines[9:] == ["unknown status"] * 2
    assert "Table" in lines[3] and "out of range" in lines[3]
    assert all(line.startswith("a size is negative or too large") for line in lines[4:9])
    table, rows, mask = np.arange(3, dtype="uint64"), np.array([2, 0, 3], "int32"), 2**64 - 5
    for kernel in (compiled, tw.load_kernel(tmp_path / "main")):
        for call in (partial(kernel, table), kernel.bind(Table=table)):
            assert call(rows[:2], mask).tolist() == [2 ^ mask, mask]
            assert call(rows[:0], mask).shape == (0,)
            with pytest.raises(tw.TargetError, match=f"^main: {re.escape(lines[3])}.$"):
                call(rows, mask)
        kernel(table, rows[:0], table[1:][:0], mask)


def test_a_buffers_name_is_escaped_in_the_status_text(tmp_path):
    name = 'grö"ße\\n */ ??/ %s\n'
    table, rows = te.placeholder((4,), name=name), te.placeholder((2,), "int32", name="rows")
    taken = te.compute((2,), lambda i: table[rows[i]], name="taken")
    tw.compile(te.create_prim_func([table, rows, taken])).export(tmp_path)
    with pytest.raises(tw.TargetError, match=re.escape(name)):
        tw.load_kernel(tmp_path)(np.ones(4, "float32"), np.array([0, 4], "int32"))


def test_an_export_that_cannot_write_its_files_is_an_error(tmp_path):
    code = """
        import resource, tempfile, tilewright as tw
        kernel = tw.compile(tw.workloads.matmul(8, 8, 8), check=False)
        def try_export():
            try:
                kernel.export("out")
            except tw.TargetError as error:
                print("cannot write its temporary files" in str(error))
        tempfile.tempdir = "missing"
        try_export()
        tempfile.tempdir = "."
        resource.setrlimit(resource.RLIMIT_FSIZE, (512, 512))
        try_export()
    """
    assert run_python(code, cwd=tmp_path) == "True\nTrue\n"
    assert [path.name for path in tmp_path.iterdir()] == ["cache"]


def test_an_export_replaces_the_last_one_even_in_a_process_that_loaded_it(tmp_path):
    for factor in (2, 3):
        tw.compile(program("X[4] Y[4]", "", ("b", "i=4", f"Y[i] = X[i] * {factor}.0"))).export(
            tmp_path
        )
        assert tw.load_kernel(tmp_path)(np.ones(4, "float32")).tolist() == [factor] * 4


def test_unusual_names_are_sanitized_in_the_c_code(tmp_path):
    unusual = program("int[4] größe[4] grüße[4]", "", ("b", "i=4", "grüße[i] = int[i] + größe[i]"))
    unusual.name = '*/ #error "x"\n'
    kernel = tw.compile(unusual)
    kernel.export(tmp_path)
    output_of("gcc", "-fsyntax-only", tmp_path / "tw_error_x.h")
    assert tw.load_kernel(tmp_path)(*np.ones((2, 4), "float32")).tolist() == [2] * 4
    with pytest.raises(tw.TargetError, match="not such a name"):
        kernel.export(tmp_path, name="../up")


@pytest.mark.skipif(instruction_sets.this_architecture() != "x86_64", reason="CPUID is x86's")
def test_a_cpu_that_lacks_an_instruction_refuses_to_load(tmp_path, monkeypatch):
    kernel = tw.compile(chain(), "cpu:isa=avx2", check=False)
    # Point "fma" at the CPUID bit of AVX-512ER, which no current CPU has.
    monkeypatch.setitem(instruction_sets.CPUID, "fma", (7, 0, 1, 27, 0))
    kernel.export(tmp_path)
    with pytest.raises(tw.TargetError, match="needs avx2 instructions, which this CPU lacks"):
        tw.load_kernel(tmp_path)


@pytest.mark.parametrize("isa", ["avx512vnni", "avxvnni", "avx2", "sse2"])
def test_the_library_and_llvm_agree_on_what_this_cpu_runs(isa, tmp_path, capsys):
    target = f"cpu:isa={isa}"
    assert run_cli(capsys, "export", "gemv:m=8,k=8", "--target", target, "-o", tmp_path)[0] == 0
    if tw.target(target).runs_here:
        assert tw.load_kernel(tmp_path).is_checked
    else:
        with pytest.raises(tw.TargetError, match=f"needs {isa} instructions"):
            tw.load_kernel(tmp_path)


def test_a_damaged_export_and_a_missing_compiler_are_reported(tmp_path, monkeypatch):
    kernel = tw.compile(chain())
    kernel.export(tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.glob("*.*")}
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(tw.TargetError, match="needs a C compiler"):
        kernel.export(tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.glob("*.*")} == before
    (tmp_path / "libtw_main.so").write_bytes(b"half")
    with pytest.raises(tw.TargetError, match=r"libtw_main\.so is not the file that was exported"):
        tw.load_kernel(tmp_path)
    manifest = json.loads(before[tmp_path / "manifest.json"])
    (tmp_path / "manifest.json").write_text(json.dumps({**manifest, "version": 99}))
    with pytest.raises(tw.TargetError, match="format 99"):
        tw.load_kernel(tmp_path)


@pytest.mark.parametrize("isa", ["sse2", "avx512vnni"])
def test_an_mpi_kernel_is_exported_for_the_instructions_asked_for(isa, tmp_path):
    tw.compile(chain(), tw.target(f"mpi:2,isa={isa}").spec, check=False).export(tmp_path)
    local_programs = json.loads((tmp_path / "manifest.json").read_text())["shares"]
    assert {local["isa"] for local in local_programs} == {isa}


def test_an_mpi_kernel_runs_under_mpiexec_with_no_compiler(tmp_path):
    workload = tw.workloads.matmul(9, 10, 11).with_encoding("B", "weights")
    sch = tw.Schedule(workload)
    sch.shard("A", dim=0, grid_axes=[0])
    sch.distribute(sch.get_loops("matmul")[2], grid_axes=[0])
    tw.compile(sch, "mpi:3", check=False).export(tmp_path / "out")
    np.savez(tmp_path / "inputs", *random_inputs(workload))
    (tmp_path / "use.py").write_text(
        "import sys, numpy as np, tilewright as tw\n"
        "kernel, (a, b) = tw.load_kernel('out'), np.load('inputs.npz').values()\n"
        "np.testing.assert_allclose(kernel(a, b), a @ b, atol=1e-5)\n"
        "own = kernel.local(kernel.shard('A', a), kernel.shard('B', b))\n"
        "np.testing.assert_allclose(own, (a @ b)[kernel.layout['C'].slices()], atol=1e-5)\n"
        "sys.stdout.write(f\"{kernel.layout['B'].encoding} {'tvm' in sys.modules}\\n\")\n"
    )
    output = output_of(find_mpiexec(), "-n", 3, sys.executable, "use.py", cwd=tmp_path)
    assert output == "weights False\n" * 3
    without_launcher = (
        "import tilewright as tw\ntry: tw.load_kernel('out')\nexcept tw.Error as e: print(e)"
    )
    assert "mpiexec -n 3" in run_python(without_launcher, cwd=tmp_path)
