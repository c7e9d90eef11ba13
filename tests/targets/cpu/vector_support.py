"""Helpers for the tests that read a kernel's assembly, or run it on arrays at a page's edge."""

import ctypes
import dataclasses
import mmap
import os
import platform
import re
import shutil
from collections import Counter

import numpy as np
import pytest

import tilewright as tw
from tilewright.primitives.schedule import scheduled_func

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 assembly")
needs_arm_tools = pytest.mark.skipif(
    not all(map(shutil.which, ["qemu-aarch64", "aarch64-linux-gnu-gcc"]))
    and not os.environ.get("TILEWRIGHT_NO_SKIPS"),
    reason="needs qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross",
)


def assembly(sch, isa="avx2"):
    target = tw.target(f"cpu:isa={isa},threads=1")
    return target.build(sch.program, scheduled_func(sch)).source("asm")


def inner_loops(text):
    """Returns the instructions of each loop that is one basic block, counted by mnemonic."""
    bodies = re.findall(r"(\.LBB\w+):\n((?:\t.*\n|\.Ltmp.*\n)*?)\tj\w+\t\1\n", text)
    return [Counter(re.findall(r"^\t([a-z]\w+)", body, re.MULTILINE)) for _, body in bodies]


def hot_loop(text, mnemonic):
    """Returns the instructions of the inner loop that has the most with a given prefix."""
    loops = inner_loops(text)
    found = max(loops, key=lambda loop: count(loop, mnemonic))
    assert count(found, mnemonic), loops
    return found


def count(instructions, pattern):
    return sum(n for name, n in instructions.items() if re.match(pattern, name))


def built(sch, vector_bytes=None):
    """Returns a kernel for this CPU, perhaps lowered for wider vectors, which LLVM then splits."""
    target = tw.target("cpu:threads=2")
    if vector_bytes is not None:
        target.instructions = dataclasses.replace(target.instructions, vector_bytes=vector_bytes)
    return target.build(sch.program, scheduled_func(sch))


def at_page_edge(array, side):
    """Returns a copy that starts (side 0) or ends (side 1) beside a page which faults."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), "uint8")
    for offset in (0, size + mmap.PAGESIZE):
        address = ctypes.c_void_p(memory.ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(address, mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + side * (size - array.nbytes)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def assert_computes(kernel, inputs, *expected):
    """Asserts that a kernel gives exactly these outputs, and touches nothing beside its arrays."""
    for side in (0, 1):
        outputs = [at_page_edge(np.full_like(x, 77), side) for x in expected]
        kernel(*(at_page_edge(x, side) for x in inputs), *outputs)
        for output, wanted in zip(outputs, expected, strict=True):
            np.testing.assert_array_equal(output, wanted)


def small_integers(shape, dtype="float32", low=-9, high=9):
    """Returns seeded values whose sums and products are exact in any order."""
    return np.random.default_rng(sum(shape)).integers(low, high, shape).astype(dtype)
