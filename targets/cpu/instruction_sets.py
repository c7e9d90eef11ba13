"""The instruction sets that kernels are compiled for. This module does not import TVM."""

import platform
from dataclasses import dataclass


@dataclass(frozen=True)
class InstructionSet:
    """The vector width, register count and CPU features of one value of the ``isa`` option."""

    architecture: str
    vector_bytes: int
    registers: int
    features: tuple[str, ...]
    """LLVM's names of the features that kernels may use beyond the architecture's minimum."""
    generic_cpu: str
    """LLVM's name of the generic CPU to compile for, when not tuning for the host's model."""
    optional_features: tuple[str, ...] = ()
    """A kernel that uses these has a second version of its code, for CPUs that lack them."""

    def has(self, feature: str) -> bool:
        base = X86_BASE_FEATURES if self.architecture == "x86_64" else ()
        return feature in (*base, *self.features, *self.optional_features)


_EAX, _EBX, _ECX = range(3)
_YMM, _ZMM = 0x6, 0xE6
CPUID = {
    "sse3": (1, 0, _ECX, 0, 0),
    "ssse3": (1, 0, _ECX, 9, 0),
    "cx16": (1, 0, _ECX, 13, 0),
    "sse4.1": (1, 0, _ECX, 19, 0),
    "sse4.2": (1, 0, _ECX, 20, 0),
    "movbe": (1, 0, _ECX, 22, 0),
    "popcnt": (1, 0, _ECX, 23, 0),
    "sahf": (0x80000001, 0, _ECX, 0, 0),
    "lzcnt": (0x80000001, 0, _ECX, 5, 0),
    "bmi": (7, 0, _EBX, 3, 0),
    "bmi2": (7, 0, _EBX, 8, 0),
    "fma": (1, 0, _ECX, 12, _YMM),
    "avx": (1, 0, _ECX, 28, _YMM),
    "f16c": (1, 0, _ECX, 29, _YMM),
    "avx2": (7, 0, _EBX, 5, _YMM),
    "avxvnni": (7, 1, _EAX, 4, _YMM),
    "avx512f": (7, 0, _EBX, 16, _ZMM),
    "avx512dq": (7, 0, _EBX, 17, _ZMM),
    "avx512cd": (7, 0, _EBX, 28, _ZMM),
    "avx512bw": (7, 0, _EBX, 30, _ZMM),
    "avx512vl": (7, 0, _EBX, 31, _ZMM),
    "avx512vnni": (7, 0, _ECX, 11, _ZMM),
    "avx512bf16": (7, 1, _EAX, 5, _ZMM),
}
"""Each feature's CPUID leaf, subleaf, register and bit, and the XCR0 bits that the OS must set."""
X86_BASE_FEATURES = ("64bit", "cmov", "cx8", "fxsr", "mmx", "sse", "sse2")

_AVX2 = tuple(name for name in CPUID if "512" not in name and "vnni" not in name)
_AVX512 = (*_AVX2, "avx512f", "avx512dq", "avx512cd", "avx512bw", "avx512vl")
INSTRUCTION_SETS = {
    "avx512vnni": InstructionSet("x86_64", 64, 32, (*_AVX512, "avx512vnni"), "x86-64-v4"),
    # It flushes some subnormal numbers, so it comes after a set that every such CPU can run.
    "avx512bf16": InstructionSet(
        "x86_64", 64, 32, (*_AVX512, "avx512vnni", "avx512bf16"), "x86-64-v4"
    ),
    "avx512": InstructionSet("x86_64", 64, 32, _AVX512, "x86-64-v4"),
    "avxvnni": InstructionSet("x86_64", 32, 16, (*_AVX2, "avxvnni"), "x86-64-v3"),
    "avx2": InstructionSet("x86_64", 32, 16, _AVX2, "x86-64-v3"),
    "sse2": InstructionSet("x86_64", 16, 16, (), "x86-64"),
    "neon": InstructionSet("aarch64", 16, 32, (), "generic", optional_features=("dotprod",)),
}
"""Best first: the default is the first one that the host can run."""


def this_architecture() -> str:
    name = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)
