"""The CPU's runtime: one thread pool, scratch memory, pickling, and micro-kernels in C."""

import ctypes
import ctypes.util
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from intrinsics import tensorized_doubling
from support import ROOT, chain, output_of, program, run_python

import tilewright as tw
from tilewright.programs.constants import with_constant_names
from tilewright.targets.cpu import target as cpu_target
from tilewright.targets.cpu.instruction_sets import this_architecture
from tilewright.targets.cpu.machine import this_machine
from tilewright.targets.cpu.runtime import generate_assembly, jit
from tilewright.targets.cpu.runtime import kernel as cpu_kernel
from tilewright.targets.cpu.runtime.cores import usable_cores

RUNTIME = ROOT / "targets/cpu/runtime"
needs_two_cores = pytest.mark.skipif(usable_cores() < 2, reason="one core has no pool")
PRELUDE = """
        import ctypes, os, pickle, signal, sys, threading, time
        import numpy as np, tilewright as tw
        signal.alarm(120)
        tasks = lambda: set(map(int, os.listdir("/proc/self/task")))
        unpickled = lambda name: pickle.load(open(name, "rb"))
        x = np.ones((40, 2000), "float32")
"""


def two_stages(threads):
    """Returns a kernel with a barrier between two parallel loops, and a temporary on the heap."""
    sch = tw.Schedule(chain(40, 2000))
    sch.transform_layout("scale", ("write", 0), lambda i, j: (j, i))
    for block in ("scale", "shift"):
        sch.parallel(sch.get_loops(block)[0])
    return tw.compile(sch, f"cpu:threads={threads}")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds ``two_stages`` as pickles named by their thread counts, and as an export."""
    path = tmp_path_factory.mktemp("kernels")
    for threads in (1, 3, 2):
        (path / str(threads)).write_bytes(pickle.dumps(kernel := two_stages(threads)))
    kernel.export(path / "export")
    return path


@pytest.mark.parametrize("architecture", generate_assembly.ARCHITECTURES)
def test_the_generated_assembly_is_current_and_assembles(architecture, tmp_path):
    text = (RUNTIME / f"jit_{architecture}.s").read_text()
    is_current = text.startswith(generate_assembly.first_line(generate_assembly.source_text()))
    assert is_current, "run targets/cpu/runtime/generate_assembly.py"
    assert "%ymm" not in text and "__aarch64_" not in text
    jit.runtime_module(architecture).write_to_file(str(tmp_path / "runtime.o"), "o")
    assert b"pthread_create" in (tmp_path / "runtime.o").read_bytes()


@needs_two_cores
@pytest.mark.skipif(this_architecture() != "x86_64", reason="the stored export is for x86-64")
@pytest.mark.parametrize("order", ["compiled exported", "old exported compiled"])
def test_all_kernels_share_one_pool_whichever_comes_first(order, folder):
    code = """
        from tilewright.targets.cpu.runtime.symbols import shared_state
        old_pool = lambda: ctypes.c_char.in_dll(ctypes.CDLL(sys.argv[2]), "tilewright_pool_1")
        before, kernels = tasks(), []
        for kind in sys.argv[1].split():
            if kind == "old":
                old_pool()
                continue
            kernels.append(unpickled("2") if kind == "compiled" else tw.load_kernel("export"))
            assert (kernels[-1](x) == 3).all() and len(tasks() - before) == 1
        assert ctypes.addressof(old_pool()) == shared_state()[0].value
        if not (child := os.fork()):
            signal.alarm(60)
            assert all((kernel(x) == 3).all() for kernel in kernels)
            sys.exit(len(tasks()) != 2)
        print(os.waitpid(child, 0)[1])
    """
    old = ROOT / "tests/formats/1/cpu/libtw_dense_gelu.so"
    no_compiler = os.environ | {"CC": "missing", "PATH": ""}
    assert run_python(PRELUDE + code, order, old, cwd=folder, env=no_compiler) == "0\n"


def test_thread_counts_short_lived_callers_and_exits(folder):
    code = """
        kernels, before = [unpickled(name) for name in "123"], tasks()
        for kernel in kernels:
            assert (kernel(x) == 3).all() and kernel.is_checked
            print(len(tasks() - before), end=" ")
        pages = lambda: int(open("/proc/self/statm").read().split()[1])
        y = np.empty_like(x)
        for n in range(220):
            if n == 20:
                start = pages()
            (thread := threading.Thread(target=kernels[1], args=(x, y))).start()
            thread.join()
        time.sleep(0.1)
        # Each caller had 320 kB of scratch memory, which makes 64 MB in all.
        print(len(tasks() - before), (pages() - start) * os.sysconf("SC_PAGE_SIZE") < 10e6, end=" ")
        sys.stdout.flush()
        if not (child := os.fork()):
            signal.alarm(60)
            sys.exit(0)
        print(os.waitpid(child, 0)[1])
        kernels[2](x)  # The workers are still spinning while Python exits.
    """
    assert run_python(PRELUDE + code, cwd=folder) == "0 1 2 2 True 0\n"


def test_many_threads_call_at_once_and_drop_their_kernels(folder):
    def work(seed):
        for turn in range(3):
            kernel = pickle.loads((folder / "23"[seed % 2]).read_bytes())
            for value in range(seed + turn, 40):
                assert (kernel(np.full((40, 2000), value, "float32")) == 2 * value + 1).all()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))


def test_a_call_releases_the_gil():
    waiting = tw.parse("""
        @T.prim_func
        def main(X: T.Buffer((1,), "uint64"), Y: T.Buffer((1,), "uint64")):
            Y[0] = X[0]
            for i in range(200000000):
                Y[0] = (Y[0] * T.uint64(3)) ^ (Y[0] >> T.uint64(7))
    """)
    kernel, turns = tw.compile(tw.Schedule(waiting), check=False), 0
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(kernel, np.ones(1, "uint64"))
        while not call.done():
            turns += call.running()
            ctypes.CDLL(None).usleep(1000)
    assert turns > 10


@needs_two_cores
@pytest.mark.skipif(not ctypes.util.find_library("gomp"), reason="needs GNU OpenMP")
@pytest.mark.parametrize("is_confined", [False, True])
def test_openmps_pinning_does_not_count_but_a_mask_does(is_confined, folder):
    code = """
        from tilewright.targets.cpu.runtime.cores import allowed_cpus, on_allowed_cpus
        if sys.argv[1] == "True":
            os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
        given = os.sched_getaffinity(0)
        ctypes.CDLL("libgomp.so.1")
        assert len(pinned := os.sched_getaffinity(0)) == 1
        assert set(allowed_cpus()) == given
        with on_allowed_cpus():
            assert os.sched_getaffinity(0) == given
        def check(kernel):
            before = tasks()
            assert (kernel(x) == 3).all() and os.sched_getaffinity(0) == pinned
            masks = [os.sched_getaffinity(worker) for worker in tasks() - before]
            assert masks == [given - pinned] * (given != pinned), masks
        check(kernel := tw.load_kernel("export"))
        if not (child := os.fork()):
            check(kernel)
            sys.exit(0)
        print(os.waitpid(child, 0)[1])
    """
    environment = os.environ | {"OMP_PROC_BIND": "true", "OMP_PLACES": "threads"}
    assert run_python(PRELUDE + code, is_confined, cwd=folder, env=environment) == "0\n"


def test_a_failed_allocation_is_an_error_that_leaks_nothing(tmp_path):
    rows = program(
        "X[2] Y[2] Z[2]",
        "S[20000000] P[2, 100000000]",
        ("shared", "k=20000000", "S[k] = X[k % 2]"),
        ("private", "i=2, j=100000000", "P[i, j] = S[j % 20000000] + X[i]"),
        ("sum", "i=2, j=100000000R", "Y[i] += P[i, 99999999 - j]", "Y[i] = 0.0"),
        ("after", "i=2", "Z[i] = Y[1 - i]"),
    )
    sch = tw.Schedule(rows)
    sch.compute_at("private", sch.get_loops("sum")[0])
    for block in ("sum", "after"):
        sch.parallel(sch.get_loops(block)[0])
    kernel = tw.compile(sch, "cpu:threads=2", check=False)
    kernel.export(tmp_path)
    (tmp_path / "kernel").write_bytes(pickle.dumps(kernel))
    code = """
        import resource
        kernels = unpickled("kernel"), tw.load_kernel(".")
        size = lambda: int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
        start = size()
        # At first nothing fits. Then the shared 80 MB do, but not the 400 MB of each thread.
        for room in (40e6, 350e6):
            resource.setrlimit(resource.RLIMIT_AS, (start + int(room), -1))
            for kernel in kernels * 3:
                try:
                    kernel(np.ones(2, "float32"))
                except tw.TargetError as error:
                    print(error)
        print(80e6 < size() - start < 160e6)
    """
    message = "main cannot run: there is no memory for the kernel's temporaries.\n"
    environment = os.environ | {"MALLOC_ARENA_MAX": "1"}
    assert run_python(PRELUDE + code, cwd=tmp_path, env=environment) == message * 12 + "True\n"


def test_more_exports_than_descriptors_or_thread_keys_load(folder):
    code = """
        import resource
        from tilewright.targets.cpu.runtime.memory_files import open_library
        vars(os).pop("memfd_create", None)
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        code = open("export/libtw_main.so", "rb").read()
        libraries = [open_library(code) for _ in range(1100)]
        assert len({library._handle for library in libraries}) == 1100
        assert not any(library.tw_main_check() for library in libraries)
        print(tw.load_kernel("export")(x).max())
    """
    assert run_python(PRELUDE + code, cwd=folder) == "3.0\n"


def test_compiled_bound_and_loaded_kernels_are_pickled(tmp_path):
    sch = tw.Schedule(tw.workloads.matmul(96, 256, 128))
    sch.cache_read("matmul", "B", "global")
    compiled = tw.compile(sch)
    compiled.export(tmp_path / "export")
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-9, 9, shape).astype("float32") for shape in ((96, 128), (128, 256)))
    bound, loaded = compiled.bind(B=b), tw.load_kernel(tmp_path / "export")
    assert bound.source("llvm") != compiled.source("llvm"), "the packing of B is hoisted"
    compiled.origin = "tuned"
    kernels = [compiled, loaded, bound, loaded.bind(B=b)]
    copies = pickle.loads(pickle.dumps(kernels))
    assert [(k.is_checked, k.origin) for k in copies] == [(True, k.origin) for k in kernels]
    assert copies[0].source("asm") == compiled.source("asm")
    assert copies[0].bind(B=b).source("llvm") != compiled.source("llvm")
    (tmp_path / "all").write_bytes(pickle.dumps((kernels, a, b)))
    code = """
        (compiled, loaded, *bound), a, b = unpickled("all")
        compiled.export("again")
        again = tw.load_kernel("again")
        results = [k(a, b) for k in (compiled, loaded, again)] + [k(a) for k in bound]
        print([bool((c == a @ b).all()) for c in results], again.origin)
    """
    assert run_python(PRELUDE + code, cwd=tmp_path) == f"{[True] * 5} tuned\n"


@pytest.mark.skipif(this_architecture() != "x86_64", reason="AArch64 has one instruction set")
def test_a_pickled_kernel_does_not_run_on_a_cpu_without_its_instructions(monkeypatch):
    data = pickle.dumps(tw.compile(chain(), "cpu:isa=avx2", check=False))
    monkeypatch.setattr(cpu_kernel, "this_machine", lambda: replace(this_machine(), features=()))
    with pytest.raises(tw.TargetError, match="avx2 instructions, which this CPU lacks"):
        pickle.loads(data)(np.ones((10, 14), "float32"))


def test_a_wrong_hoisted_kernel_is_dropped_with_a_warning(monkeypatch):
    scaled = program(
        "X[8] W[8] Y[8]",
        "P[8]",
        ("double", "i=8", "P[i] = W[i] * 2.0"),
        ("add", "i=8", "Y[i] = X[i] + P[i]"),
    )
    kernel, w = tw.compile(tw.Schedule(scaled)), np.arange(8, dtype="float32")
    wrong = tw.parse(scaled.script().replace("2.0", "3.0")).func
    wrong = with_constant_names(wrong, ["W"])
    monkeypatch.setattr(cpu_target, "with_constant_blocks_lifted", lambda _: wrong)
    with pytest.warns(RuntimeWarning, match="repeats its work on W.*wrong result") as caught:
        bound = kernel.bind(W=w)
    assert caught[0].filename == __file__
    assert bound(w).tolist() == (3 * w).tolist()


def test_an_internal_error_is_not_reported_as_the_users(monkeypatch):
    def broken(*arguments):
        raise ValueError("a bug")

    monkeypatch.setattr(cpu_target, "generate_code", broken)
    with pytest.raises(ValueError, match="a bug"):
        tw.compile(chain(), check=False)


def calling(function, llvm=""):
    """Returns a schedule whose micro-kernel doubles each element with a function of that name."""
    annotations = {"pragma_import_llvm": llvm} if llvm else {}
    call = f'for i in range(4): C[i] = T.call_extern("float32", "{function}", A[i])'
    return tensorized_doubling(f"T.sblock_attr({annotations})", call)


def test_a_micro_kernel_needs_its_c_function_to_be_loaded(tmp_path):
    sch, x = calling("test_twice"), np.arange(16, dtype="float32")
    with pytest.raises(tw.TargetError, match="calls test_twice, which no loaded library defines"):
        tw.compile(sch, check=False)
    (tmp_path / "twice.c").write_text("float test_twice(float x) { return 2 * x; }")
    output_of("gcc", "-shared", "-fPIC", "twice.c", "-o", "twice.so", cwd=tmp_path)
    ctypes.CDLL(str(tmp_path / "twice.so"), ctypes.RTLD_GLOBAL)
    (kernel := tw.compile(sch)).export(tmp_path)
    assert kernel(x).tolist() == tw.load_kernel(tmp_path)(x).tolist() == (2 * x).tolist()
    (tmp_path / "kernel").write_bytes(pickle.dumps(kernel))
    code = """
        for load in (lambda: tw.load_kernel("."), lambda: unpickled("kernel")):
            try:
                load()
            except tw.TargetError as error:
                print("test_twice" in str(error))
    """
    assert run_python(PRELUDE + code, cwd=tmp_path) == "True\nTrue\n"


def test_an_export_names_a_missing_c_function(tmp_path, monkeypatch):
    # A kernel for instructions that the CPU lacks gets no machine code before it is exported.
    monkeypatch.setattr(
        cpu_kernel, "this_machine", lambda: replace(this_machine(), architecture="")
    )
    kernel = tw.compile(calling("test_nowhere"), check=False)
    with pytest.raises(tw.TargetError, match="calls test_nowhere, which no loaded library"):
        kernel.export(tmp_path)


def test_a_micro_kernel_may_bring_its_function_as_llvm_ir(tmp_path):
    head, x = "define float @test_imported(float %x) {\n", np.arange(16, dtype="float32")
    sch = calling("test_imported", head + "%y = fadd float %x, %x\nret float %y\n}")
    (kernel := tw.compile(sch)).export(tmp_path)
    assert kernel(x).tolist() == tw.load_kernel(tmp_path)(x).tolist() == (2 * x).tolist()
    indirect = "%y = call float @test_inner(float %x)\nret float %y\n}\n"
    with pytest.raises(tw.TargetError, match="calls test_inner, which no loaded library"):
        tw.compile(calling("test_imported", head + indirect + "declare float @test_inner(float)"))
    with pytest.raises(tw.TargetError, match="does not compile for the CPU with its micro-kernels"):
        tw.compile(calling("test_imported", "this is not LLVM"))
