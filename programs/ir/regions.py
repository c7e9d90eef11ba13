"""Deriving the regions that a block reads and writes, even where an index may overflow."""

import math
from collections.abc import Sequence

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from .expressions import (
    all_of,
    call_name,
    conjuncts,
    constant_int,
    leaves_of,
    operands,
    with_leaves,
    with_operands,
)
from .nodes import (
    DIVISIONS,
    BlockRealize,
    Buffer,
    Call,
    Expr,
    Load,
    Node,
    SBlock,
    Tree,
    buffer_of,
    dtype_of,
    new_buffer,
    replace,
)
from .traversal import accesses, collect, rewrite


def _derived_constant(expr: Expr) -> float:
    """Bounds the constants that TVM's simplifier may derive. For data, there is no bound."""
    if isinstance(expr, Load) or dtype_of(expr) not in ("int32", "int64", "bool"):
        return math.inf
    if not (parts := operands(expr)):
        return abs(constant_int(expr) or 1)
    if isinstance(expr, DIVISIONS) and constant_int(parts[1]) == 0:
        return math.inf  # A size of 0 leaves this behind, and TVM refuses to analyze it.
    combine = math.prod if isinstance(expr, (tirx.Mul, *DIVISIONS)) else sum
    return combine(map(_derived_constant, parts))


def _may_overflow(expr: Expr) -> bool:
    return not isinstance(expr, tirx.Var | tirx.IntImm | Load) and _derived_constant(expr) >= 2**31


_ANALYZED = (Load, tirx.BufferStore, tirx.For, tvm.ir.Range, tirx.IfThenElse, BlockRealize, Call)


def _analyzed(node: Node) -> Sequence[Expr]:
    """Returns the indices, bounds and conditions from which TVM derives a block's regions."""
    if isinstance(node, Load | tirx.BufferStore):
        return node.indices
    if isinstance(node, tirx.For | tvm.ir.Range):
        return node.min, node.extent
    if isinstance(node, BlockRealize):
        return *node.iter_values, *conjuncts(node.predicate)
    if isinstance(node, tirx.IfThenElse):
        return conjuncts(node.condition)
    return conjuncts(node.args[0]) if call_name(node) == "if_then_else" else ()


def _with_analyzed(node: Node, new: Sequence[Expr]) -> Node:
    if isinstance(node, Load | tirx.BufferStore):
        return with_operands(node, new) if isinstance(node, Load) else replace(node, indices=new)
    if isinstance(node, tirx.For):
        return replace(node, min=new[0], extent=new[1])
    if isinstance(node, tvm.ir.Range):
        return type(node).from_min_extent(*new)
    if isinstance(node, BlockRealize):
        axes = len(node.iter_values)
        return BlockRealize(new[:axes], all_of(new[axes:]), node.block)
    if isinstance(node, tirx.IfThenElse):
        return replace(node, condition=all_of(new))
    return with_operands(node, [all_of(new), *node.args[1:]]) if new else node


def regions_may_overflow(node: Tree) -> bool:
    """Whether TVM could fail to derive the regions of a block with this body.

    It simplifies the indices, and raises an error if a constant that it derives overflows.
    """
    return any(_may_overflow(e) for part in collect(node, _ANALYZED) for e in _analyzed(part))


def with_regions(block: SBlock) -> SBlock:
    """Returns the block with its declared read and write regions recomputed from its body.

    While TVM derives them, an index that may overflow is a load from a buffer of its own, at an
    opaque call of the index's leaves.
    """
    tables: dict[tvm_ffi.StructuralKey, Buffer] = {}

    def hide(expr: Expr) -> Expr:
        if not _may_overflow(expr):
            return expr
        table = new_buffer("hidden", [1], dtype_of(expr))
        position = tirx.call_pure_extern("int32", "position", *leaves_of(expr))
        return tirx.BufferLoad(tables.setdefault(tvm_ffi.StructuralKey(expr), table), [position])

    def reveal(load: Expr) -> Expr:
        hidden = next((key.key for key, t in tables.items() if t.same_as(load.source)), None)
        return load if hidden is None else with_leaves(hidden, iter(load.indices[0].args[1:]))

    buffers = {buffer: buffer for buffer in map(buffer_of, accesses(block))}
    bare = replace(block, reads=[], writes=[])
    if regions_may_overflow(bare):
        bare = rewrite(bare, _ANALYZED, lambda n: _with_analyzed(n, list(map(hide, _analyzed(n)))))
    regions = s_tir.analysis.get_sblock_read_write_region(bare, buffers)
    reads, writes = rewrite(regions, Load, reveal) if tables else regions
    return replace(block, reads=reads, writes=writes)
