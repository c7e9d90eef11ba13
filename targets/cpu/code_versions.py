"""Generates a lowered function's code, in two versions if it has Arm's dot products.

``sdot`` and ``udot`` are an extension, which Cortex-A72 and A64FX lack, among others. So a function
that uses them is compiled again with base instructions in their place, and each call asks Linux
which version can run. The two share a schedule and all layouts, and so also the prepared constants.
"""

from collections.abc import Mapping, Sequence

import tvm
from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.ir import Buffer, Expr, Stmt, Var
from tilewright.programs.lowering import llvm

from .instruction_sets import InstructionSet
from .micro_kernels import SDOT, UDOT
from .passes.vectors.vector_code import shuffle
from .runtime.assembly import ENTRY, self_contained, with_suffix

_SIGNS = {SDOT: "s", UDOT: "u"}
_AT_HWCAP, _HWCAP_ASIMDDP_BIT = 16, 20
_DISPATCH = f"""\
\t.text
\t.p2align\t2
\t.type\t{ENTRY},@function
{ENTRY}:
\tstp\tx29, x30, [sp, #-48]!
\tstp\tx0, x1, [sp, #16]
\tstp\tx2, x3, [sp, #32]
\tmov\tx0, #{_AT_HWCAP}
\tbl\tgetauxval
\ttst\tx0, #{1 << _HWCAP_ASIMDDP_BIT:#x}
\tldp\tx2, x3, [sp, #32]
\tldp\tx0, x1, [sp, #16]
\tldp\tx29, x30, [sp], #48
\tb.eq\t.Lwithout_dotprod
\tb\t{ENTRY}_dotprod
.Lwithout_dotprod:
\tb\t{ENTRY}_portable
\t.arch_extension\tdotprod
"""
"""Passes its four arguments on to one of the versions. ``getauxval`` makes no system call."""


def _portable_dot(sign: str, total: Expr, a: Expr, b: Expr) -> Expr:
    """Returns a dot product in base instructions. A product of bytes fits 16 bits, but no sum."""

    def neon(name: str, dtype: str, *operands: Expr) -> Expr:
        return tirx.call_llvm_pure_intrin(dtype, f"llvm.aarch64.neon.{name}", *operands)

    def pair_sums(half: range) -> Expr:
        products = neon(f"{sign}mull", "int16x8", shuffle([a], half), shuffle([b], half))
        return neon(f"{sign}addlp", "int32x4", products)

    return tirx.Add(total, neon("addp", "int32x4", pair_sums(range(8)), pair_sums(range(8, 16))))


def _without_dot_instructions(body: Stmt) -> Stmt:
    number_of = tvm.target.codegen.llvm_lookup_intrinsic_id
    signs = {int(number_of(dot.intrinsics[4])): sign for dot, sign in _SIGNS.items()}

    def rule(call: Expr) -> Expr:
        if ir.call_name(call) != "call_llvm_pure_intrin" or int(call.args[0]) not in signs:
            return call
        return _portable_dot(signs[int(call.args[0])], *ir.operands(call)[1:])

    return ir.rewrite(body, ir.Call, rule)


def generate_code(
    params: Sequence[Buffer | Var], body: Stmt, isa: InstructionSet, options: Mapping[str, object]
) -> tuple[str, str]:
    """Returns a function's LLVM IR and its assembly. ``options`` are those of the LLVM target."""

    def texts(body: Stmt, options: Mapping[str, object]) -> tuple[str, str]:
        module = llvm.build(params, body, options)
        return module.inspect_source("ll"), module.inspect_source("asm")

    if not isa.has("dotprod") or (portable := _without_dot_instructions(body)).same_as(body):
        return texts(body, options)
    # Only the one version may have the feature, since LLVM also selects these instructions itself.
    versions = {
        "_dotprod": texts(body, {**options, "mattr": ["+dotprod"]}),
        "_portable": texts(portable, options),
    }
    parts = (with_suffix(self_contained(text), suffix) for suffix, (_, text) in versions.items())
    return "\n".join(llvm_ir for llvm_ir, _ in versions.values()), "".join([_DISPATCH, *parts])
