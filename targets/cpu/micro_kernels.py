"""The instructions that add several terms of a sum in each 32-bit lane.

Both the search space and instruction selection read this table.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .instruction_sets import InstructionSet


@dataclass(frozen=True, eq=False)
class DotInstruction:
    """Computes ``sum(a[n] * b[n] for n in range(terms))`` in each lane, without saturating."""

    operands: tuple[str, str]
    result: str
    terms: int
    features: tuple[str, ...]
    """A CPU needs any one of these."""
    intrinsics: Mapping[int, str]
    """LLVM's name of the instruction, by its number of lanes."""
    accumulates: bool
    """Whether it takes the sum so far as a first operand."""
    flushes_subnormals: bool = False

    def takes(self, a: str, b: str) -> bool:
        """Whether it can multiply factors of these types, in this order."""
        if self.operands == ("int16", "int16"):
            return {a, b} <= {"int8", "uint8", "int16"}
        # A first byte of the other signedness gets a bias, whose excess is subtracted later.
        is_biased = b == self.operands[1] == "int8" and a in ("int8", "uint8")
        return is_biased or (a, b) == self.operands


_BITS = {lanes: 32 * lanes for lanes in (4, 8, 16)}
VPDPBUSD = DotInstruction(
    ("uint8", "int8"),
    "int32",
    4,
    ("avx512vnni", "avxvnni"),
    {lanes: f"llvm.x86.avx512.vpdpbusd.{bits}" for lanes, bits in _BITS.items()},
    accumulates=True,
)
PMADDWD = DotInstruction(
    ("int16", "int16"),
    "int32",
    2,
    ("sse2",),
    {4: "llvm.x86.sse2.pmadd.wd", 8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"},
    accumulates=False,
)
VDPBF16PS = DotInstruction(
    ("bfloat16", "bfloat16"),
    "float32",
    2,
    ("avx512bf16",),
    {lanes: f"llvm.x86.avx512bf16.dpbf16ps.{bits}" for lanes, bits in _BITS.items()},
    accumulates=True,
    flushes_subnormals=True,
)
SDOT = DotInstruction(
    ("int8", "int8"), "int32", 4, ("dotprod",), {4: "llvm.aarch64.neon.sdot"}, accumulates=True
)
UDOT = DotInstruction(
    ("uint8", "uint8"), "int32", 4, ("dotprod",), {4: "llvm.aarch64.neon.udot"}, accumulates=True
)
DOT_INSTRUCTIONS = (VPDPBUSD, PMADDWD, VDPBF16PS, SDOT, UDOT)
"""Best first."""


def available(isa: InstructionSet) -> list[DotInstruction]:
    return [dot for dot in DOT_INSTRUCTIONS if any(map(isa.has, dot.features))]


def dot_instructions(factors: Sequence[str], isa: InstructionSet) -> list[DotInstruction]:
    """Returns the instructions that can sum the products of two types, best first."""
    a, b = factors
    return [dot for dot in available(isa) if dot.takes(a, b) or dot.takes(b, a)]


def byte_dot_factor(isa: InstructionSet) -> int:
    """Returns how many products of bytes one multiply instruction computes in each 32-bit lane."""
    # Any CPU has a multiplication of 16-bit lanes.
    return max((dot.terms for dot in dot_instructions(["int8", "int8"], isa)), default=2)
