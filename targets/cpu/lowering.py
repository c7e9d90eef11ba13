"""The CPU's lowering pipeline: from a scheduled function to loops over flat buffers.

``lower`` lists the passes in order. TVM's vectorizer and LLVM take over from its result.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import tvm
from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.dataflow import Dataflow
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.analysis.statements import size_variables
from tilewright.programs.dtypes import numpy_type
from tilewright.programs.ir import Buffer, Expr, Func, Stmt, Var
from tilewright.programs.lowering import llvm
from tilewright.programs.lowering.block_lowering import (
    TENSORIZED_BODY,
    compact_buffer,
    flatten_accesses,
    lower_blocks,
    window_of,
    with_alignment,
)
from tilewright.programs.lowering.wrapping import with_wrapping_hidden

from ..passes import narrow_floats
from ..passes.accumulators import accumulate_in_registers
from ..passes.bounds_checks import with_bounds_checks
from ..passes.tails import peel
from .instruction_sets import InstructionSet
from .passes.dot_products import store_sign_flipped, with_dot_products
from .passes.loop_fitting import fit_loops, merge_parallel_regions, serialize_shared_lanes
from .passes.math_functions import with_vector_functions
from .passes.shuffles import with_shuffles

_MAX_STACK_BYTES = 4096


@dataclass(frozen=True)
class LoweredFunction:
    """A function without blocks, over flat buffers, in the form that ``llvm.build`` takes."""

    params: list[Buffer | Var]
    """The program's arguments, then its symbolic sizes, then the status if there are ``errors``."""
    body: Stmt
    is_parallel: bool
    size_names: list[str]
    errors: list[str]
    """The caller zeroes the int32 status. After a call, ``n > 0`` stands for ``errors[n - 1]``."""


def lower(func: Func, isa: InstructionSet, threads: int) -> LoweredFunction:
    dataflow, ranges = Dataflow(func), Ranges()
    code = func.attrs.get(TENSORIZED_BODY, func.body)
    body = lower_blocks(with_wrapping_hidden(code, func), ranges, {}) or ir.no_op()
    # A tensor intrinsic may take addresses and rely on the strides that it was matched with, so
    # in a function that has one, no buffer is shrunk or stored differently.
    has_intrinsics = not code.same_as(func.body)
    checked = with_bounds_checks(body, func, ranges)
    body = checked.body
    # A temporary's home is the loops that carry none of its values. It shrinks to the region
    # that one iteration of them touches.
    homes: dict[Buffer, set[Var]] = {}
    for buffer in ir.temporaries(func):
        if has_intrinsics or ir.accesses(body, buffer):
            home = dataflow.allocation_loops(buffer)
            if not has_intrinsics:
                window = with_alignment(window_of(buffer, body, home, ranges), buffer, func)
                body, buffer = compact_buffer(body, buffer, window, ranges)
            homes[buffer] = {loop.loop_var for loop in home}
    for param in () if has_intrinsics else filter(tirx.is_buffer_var, func.params):
        # Simplify away redundant modulos now. Once a vectorized loop is rounded up to whole
        # vectors, its range no longer proves that they are redundant.
        if ir.collect([access.indices for access in ir.accesses(body, param)], tirx.FloorMod):
            body = ir.redirect(body, param, param, lambda at: [ranges.linear(i).expr() for i in at])
    body = _with_eager_selects(body, ranges)
    body = fit_loops(body, ranges, isa.vector_bytes, threads > 1, set().union(*homes.values()))
    registers: list[Buffer] = []
    body = serialize_shared_lanes(accumulate_in_registers(body, ranges, registers), ranges)
    flat = {b: _flat_temporary(b, is_register=b not in homes) for b in (*homes, *registers)}
    for param in filter(tirx.is_buffer_var, func.params):
        flat[param] = llvm.flat_argument(param.name, math.prod(param.shape), ir.dtype_of(param))
    params = [flat.get(param, param) for param in func.params]
    flat[checked.status] = llvm.flat_argument("status", 1, "int32")
    body, new_vars = narrow_floats.widen(
        flatten_accesses(body, flat, ranges), [*params, *flat.values()]
    )
    owned = {new_vars[flat[buffer]]: homes.get(buffer) for buffer in (*homes, *registers)}
    tiles, flipped = list[Buffer](), set[Buffer]()
    body = with_dot_products(peel(body) or ir.no_op(), isa, tiles, flipped)
    body = with_shuffles(body, isa.vector_bytes, tiles, Ranges())
    body = store_sign_flipped(body, set() if has_intrinsics else flipped & owned.keys())
    body = with_vector_functions(llvm.with_wrapping(body))
    body = _allocate(body, owned | dict.fromkeys(tiles))
    for realize in ir.blocks_in(code) if has_intrinsics else ():
        if imported := realize.block.annotations.get("pragma_import_llvm"):
            body = tirx.AttrStmt(
                "default", "pragma_import_llvm", tvm.ir.StringImm(str(imported)), body
            )
    sizes = [var for var in size_variables(func) if var not in set(func.params)]
    is_parallel = any(loop.kind == ir.PARALLEL for loop in ir.collect(body, tirx.For))
    status = [flat[checked.status]] if checked.errors else []
    params = [*(new_vars[param] for param in params), *sizes, *status]
    return LoweredFunction(
        params, body, is_parallel, [str(var.name) for var in sizes], checked.errors
    )


def _flat_temporary(buffer: Buffer, is_register: bool) -> Buffer:
    """Returns a 1-D version of a temporary. Small ones and accumulators go on the stack."""
    size, dtype = math.prod(buffer.shape), ir.dtype_of(buffer)
    is_small = (ir.constant_int(size) or math.inf) * numpy_type(dtype).itemsize <= _MAX_STACK_BYTES
    return ir.new_buffer(
        buffer.name, [size], dtype, "local" if is_small or is_register else "global"
    )


def _can_evaluate_both(condition: Expr, branches: list[Expr], ranges: Ranges) -> bool:
    """Whether evaluating the branch that is not taken can neither trap nor read out of bounds."""
    tested = ir.collect(condition, ir.Load)

    def is_safe(load: Expr) -> bool:
        bounds = [ranges.bounds(ranges.linear(index)) for index in load.indices]
        sizes = [ir.constant_int(size) or 0 for size in load.source.shape]
        is_inside = all(low >= 0 and high < n for (low, high), n in zip(bounds, sizes, strict=True))
        return is_inside or (
            not ir.collect(condition, ir.Call) and any(ir.same(load, x) for x in tested)
        )

    return not ir.may_divide_by_zero(branches) and all(map(is_safe, ir.collect(branches, ir.Load)))


def _with_eager_selects(body: Stmt, ranges: Ranges) -> Stmt:
    """Makes each conditional expression a ``Select`` if that is safe, else an ``if_then_else``.

    A ``Select`` evaluates both branches, so it vectorizes even where the lanes choose differently.
    """

    def rule(expr: Expr) -> Expr:
        if not (parts := ir.select_operands(expr)) or "x" in ir.dtype_of(expr):
            return expr
        is_eager = _can_evaluate_both(parts[0], parts[1:], ranges)
        return tirx.Select(*parts) if is_eager else tirx.if_then_else(*parts)

    return ir.rewrite(body, (ir.Call, tirx.Select), rule)


def _allocate(body: Stmt, homes: Mapping[Buffer, set[Var] | None]) -> Stmt:
    """Allocates a temporary in each iteration of a parallel loop that it is private to.

    Any other temporary is allocated once per call. A home of None marks a buffer that stands for
    registers, which is allocated in both places.
    """
    placed: set[Buffer] = set()

    def with_buffers(stmt: Stmt, buffers: list[Buffer]) -> Stmt:
        return ir.sequence([*map(llvm.allocation, buffers), stmt])

    def rule(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, tirx.For) or stmt.kind != ir.PARALLEL:
            return stmt
        used = ir.variables(stmt.body)
        private = [
            b for b, home in homes.items() if b in used and (home is None or stmt.loop_var in home)
        ]
        placed.update(private)
        return ir.replace(stmt, body=with_buffers(stmt.body, private))

    body = merge_parallel_regions(ir.transform(body, rule))
    return with_buffers(body, [b for b, home in homes.items() if b not in placed or home is None])
