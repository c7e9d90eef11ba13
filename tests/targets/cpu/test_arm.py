"""AArch64 exports under QEMU, which is a sample of ``benchmarks.cpu.arm``, and their assembly."""

import re
from dataclasses import replace

import numpy as np
import pytest
from support import chain, output_of, random_inputs
from test_arithmetic import elementwise, operator_cases
from vector_support import needs_arm_tools

import tilewright as tw
from benchmarks.cpu import arm
from benchmarks.cpu.emulation import (
    TARGET,
    WITH_DOTPROD,
    WITHOUT_DOTPROD,
    RemoteKernel,
    emulated,
    qemu,
)
from tilewright.targets.cpu import linking
from tilewright.targets.cpu import target as cpu_target
from tilewright.targets.cpu.c_compiler import find_c_compiler
from tilewright.targets.cpu.machine import this_machine
from tilewright.targets.cpu.runtime import jit

pytestmark = pytest.mark.filterwarnings("ignore:(overflow|invalid value|divide by zero)")
BOTH = {WITHOUT_DOTPROD: None, WITH_DOTPROD: None}


@needs_arm_tools
@pytest.mark.parametrize(
    "spec",
    [
        "conv_relu:height=9,width=11,channels=5,filters=19",
        "dense_gelu:m=11,n=43,k=27,dtype=float16",
        "softmax:rows=21,cols=45",
    ],
)
def test_an_export_matches_the_reference_and_numpy(spec):
    assert arm.check(arm.named(spec), hard_sets=6)[1] == {WITHOUT_DOTPROD: None}


@needs_arm_tools
@pytest.mark.parametrize(
    ("a", "b", "rows", "instruction"),
    [
        ("int8", "int8", 13, "sdot"),
        ("uint8", "int8", 13, "sdot"),
        ("int8", "uint8", 1, "sdot"),
        ("uint8", "uint8", 13, "udot"),
    ],
)
def test_products_of_bytes_are_exact_with_dot_products_and_without(a, b, rows, instruction):
    case = replace(arm.byte_product(a, b, rows, 35, 71), constants=("B",) * (rows > 1))
    kernel, faults = arm.check(case, hard_sets=6)
    assert faults == BOTH and f"\t{instruction}\t" in kernel.source("asm")


@needs_arm_tools
def test_each_group_of_a_long_program_picks_its_version():
    kernel, faults = arm.check(arm.layers(12, "int8"), hard_sets=2)
    assert faults == BOTH and re.search(r"_dotprod_group\d+:", kernel.source("asm"))


@needs_arm_tools
def test_sdot_runs_just_on_the_cpu_that_has_it(monkeypatch):
    compile_rightly = tw.compile

    def compile_wrongly(*args, **options):
        kernel = compile_rightly(*args, **options)
        kernel.code = replace(kernel.code, assembly=kernel.code.assembly.replace("sdot", "udot"))
        return kernel

    monkeypatch.setattr(tw, "compile", compile_wrongly)
    faults = arm.check(arm.named("int8_matmul_add:m=13,n=35,k=47"), hard_sets=0)[1]
    assert faults[WITHOUT_DOTPROD] is None and faults[WITH_DOTPROD]


@needs_arm_tools
def test_an_export_has_threads_and_keeps_large_constants_after_its_data(tmp_path, monkeypatch):
    monkeypatch.setattr(linking, "_MAX_BYTES_BESIDE_CODE", 1000)
    program = tw.workloads.matmul(96, 160, 64)
    a, b = random_inputs(program)
    tw.compile(program, TARGET, check=False, constants={"B": b}).export(tmp_path)
    with RemoteKernel(tmp_path, qemu(WITHOUT_DOTPROD)) as remote:
        np.testing.assert_allclose(remote(a), a @ b, atol=1e-4)
        assert remote.threads == 3 + 1, "QEMU has one of its own"
    sections = output_of("readelf", "--sections", "-W", tmp_path / "libtw_matmul.so")
    addresses = dict(re.findall(r"\] (\.\S+) +\w+ +([0-9a-f]{16}) ", sections))
    assert max(addresses, key=addresses.get) == ".lrodata"


@needs_arm_tools
@pytest.mark.parametrize("is_vectorized", [True, False])
def test_float_operators_follow_numpy_where_arms_instructions_do_not(is_vectorized):
    # These include maxima with NaN, casts that Arm saturates, and a product that it could fuse.
    cases, x, y = operator_cases("float32")
    cases["X[i] * Y[i] - Z[i]"] = (z := x * y) - z
    results = [(text, wanted.dtype.name) for text, wanted in cases.items()]
    sch = elementwise(results, len(x), is_vectorized, **dict.fromkeys("XYZ", "float32"))
    with emulated(tw.compile(sch, TARGET, check=False)) as remotes:
        outputs = remotes[WITHOUT_DOTPROD](x, y, z)
    for (text, wanted), found in zip(cases.items(), outputs, strict=True):
        np.testing.assert_array_equal(found, wanted, err_msg=text)


@needs_arm_tools
def test_random_programs_match_numpy_on_hard_data():
    assert [failure for seed in range(4) if (failure := arm.fuzz_failure(seed))] == []


def hot_loop(text, instruction):
    """Returns the loop of one basic block that has the most of an instruction."""
    loop = r"(\.L\w*BB\w+):\n((?:\t.*\n|\.L\w*tmp.*\n)*?)\tb\.\w+\t\1\n"
    return max((body for _, body in re.findall(loop, text)), key=lambda x: x.count(instruction))


@pytest.mark.parametrize(
    ("spec", "instruction"),
    [
        ("matmul", r"fmla\t(v\d+)\.4s"),
        ("matmul_f64", r"fmla\t(v\d+)\.2d"),
        ("batch_matmul", r"fmla\t(v\d+)\.4s"),
        ("int8_matmul_add", r"sdot\t(v\d+)\.4s"),
    ],
)
def test_a_product_keeps_a_wide_tile_in_registers(spec, instruction):
    text = tw.compile(tw.workloads.from_spec(spec), TARGET, check=False).source("asm")
    loop = hot_loop(text, instruction[:4])
    sums = re.findall(instruction, loop)
    assert len(set(sums)) >= 20, "a tile for 16 registers would have at most 15"
    assert 2 * len(sums) > len(re.findall(r"^\t[a-z]", loop, re.MULTILINE))
    assert not re.search(r"\[(sp|x29)\b|\tst[rp1u]|\tfmul\t|mull", loop)


JIT_RUNTIME_CALLER = """
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
typedef struct { int64_t type; const void *value; } Value;
typedef struct { void *team; int32_t count; } Group;
typedef int Task(int, Group *, void *);
static struct {
    int (*launch)(Task *, void *, int), (*barrier)(int, Group *);
    void *(*allocate)(int, int, uint64_t, int, int);
    int (*release)(int, int, void *);
} runtime;
int __tvm_ffi_main(void *, const Value *, int32_t, Value *);
static int errors;
int TVMFFIErrorCreate() { return errors++, 1; }
void TVMFFIErrorSetRaised() {}
void TVMFFIObjectDecRef() {}

static int add_neighbours(int number, Group *group, void *closure) {
    long *cells = closure;
    for (int round = 0; round < 10; round++) {
        long *sum = runtime.allocate(1, 0, 1000 * (round + 1), 0, 64);
        *sum = cells[number] + cells[(number + 1) % group->count];
        runtime.barrier(number, group);
        cells[number] = *sum;
        runtime.barrier(number, group);
        runtime.release(1, 0, sum);
    }
    return 0;
}
int main(void) {
    static _Alignas(64) char pool[1 << 17], process[1 << 17];
    Value arguments[] = {{4, pool}, {4, process}, {1, (void *)4}, {4, &runtime}};
    long cells[] = {1, 0, 0, 0};
    if (__tvm_ffi_main(NULL, arguments, 4, NULL)) abort();
    if (runtime.launch(add_neighbours, cells, 0)) abort();
    if (runtime.allocate(1, 0, UINT64_MAX, 0, 64)) abort();
    printf("%ld %ld %ld %ld, %d error", cells[0], cells[1], cells[2], cells[3], errors);
}
"""


@needs_arm_tools
def test_the_runtime_of_compiled_kernels_runs_on_arm(tmp_path):
    jit.runtime_module("aarch64").write_to_file(str(tmp_path / "runtime.o"), "o")
    (tmp_path / "a.c").write_text(JIT_RUNTIME_CALLER)
    find_c_compiler("aarch64").run(["a.c", "runtime.o", "-pthread", "-o", "a"], tmp_path)
    cells = np.array([1, 0, 0, 0])
    for _ in range(10):
        cells += np.roll(cells, -1)
    expected = f"{' '.join(map(str, cells))}, 1 error"
    assert output_of(*qemu(WITHOUT_DOTPROD), tmp_path / "a") == expected


def test_an_arm_host_picks_neon_and_compiles_for_x86_with_all_features(monkeypatch):
    # LLVM lists only a few features of an Arm CPU, and never its dot products.
    features = (("aes", True), ("neon", True), ("sve", False))
    host = replace(this_machine(), architecture="aarch64", llvm_cpu="a64fx", features=features)
    monkeypatch.setattr(cpu_target, "this_machine", lambda: host)
    assert tw.target("cpu").isa == "neon" and not tw.target("cpu:isa=sse2").runs_here
    kernel = tw.compile(tw.workloads.int8_matmul_add(16, 32, 64), "cpu:isa=avxvnni", check=False)
    assert "vpdpbusd" in kernel.source("asm")


@pytest.mark.skipif(this_machine().architecture == "aarch64", reason="needs no cross compiler")
def test_a_missing_or_wrong_cross_compiler_is_explained(tmp_path, monkeypatch):
    kernel = tw.compile(chain(), TARGET, check=False)
    monkeypatch.setenv("CC", "gcc")
    with pytest.raises(
        tw.TargetError, match=r"for aarch64\. gcc compiles for another architecture"
    ):
        kernel.export(tmp_path / "out")
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(tw.TargetError, match=r"cannot be run.*gcc-aarch64-linux-gnu"):
        kernel.export(tmp_path / "out")
    assert not (tmp_path / "out").exists()
