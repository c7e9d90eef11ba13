"""The CPU's lowering pipeline: from a scheduled function to loops over flat buffers.

``lower`` lists the passes in order. TVM's vectorizer and LLVM take over from its result.
"""

import math
from dataclasses import dataclass

import tvm
from tvm import tirx

from tilewright.primitives.intrinsics.replacement import INTRINSIC
from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.analysis.statements import size_variables
from tilewright.programs.errors import TargetError
from tilewright.programs.ir import Buffer, Func, Stmt, Var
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

from ..passes.bounds_checks import with_bounds_checks
from ..passes.homes import Homes
from ..passes.tails import peel
from ..staging import held_inputs
from .instruction_sets import InstructionSet
from .passes.allocation import allocate, flat_temporary, with_size_checks
from .passes.arithmetic import with_explicit_arithmetic
from .passes.base_addresses import with_base_addresses
from .passes.check_loops import with_checks_as_reductions
from .passes.index_hoisting import with_hoisted_indices
from .passes.let_bindings import with_bindings_in_buffers
from .passes.loop_fitting import LoopFitter, serialize_shared_lanes, with_collapsed_loops
from .passes.math_functions import with_vector_functions
from .passes.partitioning import with_partitioned_loops
from .passes.prefetching import with_prefetches
from .passes.registers.accumulators import (
    SPARE_LANES,
    accumulate_in_registers,
    with_own_accumulators,
)
from .passes.registers.reloads import with_reloads
from .passes.selects import with_eager_selects
from .passes.storage_types import with_storage_types
from .passes.vectors.bit_fields import with_simple_remainders
from .passes.vectors.dot_factors import NARROW_INTEGERS
from .passes.vectors.dot_products import (
    store_sign_flipped,
    with_dot_products,
    with_imported_instructions,
)
from .passes.vectors.flipped_constants import flipped_constants
from .passes.vectors.shuffles import with_shuffles
from .passes.vectors.strided_accesses import with_strided_accesses
from .passes.vectors.vector_loops import with_vector_instructions, without_conditions
from .passes.wide_indices import needs_wide_indices, with_wide_indices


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
    finder, ranges = Homes(func), Ranges()
    code = func.attrs.get(TENSORIZED_BODY, func.body)
    body = with_wrapping_hidden(code, func)
    body = lower_blocks(body, ranges, {}) or ir.no_op()
    is_wide = needs_wide_indices(func, ranges)
    # A tensor intrinsic may take addresses and rely on the strides that it was matched with, so
    # in a function that has one, no buffer is shrunk or stored differently.
    has_intrinsics = not code.same_as(func.body)
    if has_intrinsics:
        _check_intrinsics_in_range(func)
    checked = with_bounds_checks(body, func, ranges)
    body = checked.body
    # A temporary's home is the loops that carry none of its values. It shrinks to the region
    # that one iteration of them touches.
    homes: dict[Buffer, set[Var]] = {}
    for buffer in ir.temporaries(func):
        if has_intrinsics:
            homes[buffer] = {loop.loop_var for loop in finder.exact(buffer)}
        elif ir.uses(body, [buffer]):
            home = finder.find(buffer, body, ranges)
            window = with_alignment(window_of(buffer, body, home, ranges), buffer, func)
            body, buffer = compact_buffer(body, buffer, window, ranges)
            homes[buffer] = {loop.loop_var for loop in home}
    for param in () if has_intrinsics else filter(tirx.is_buffer_var, func.params):
        # Simplify away redundant modulos now. Once a vectorized loop is rounded up to whole
        # vectors, its range no longer proves that they are redundant.
        if ir.collect([access.indices for access in ir.accesses(body, param)], tirx.FloorMod):
            body = ir.redirect(body, param, param, lambda at: [ranges.linear(i).expr() for i in at])
    body = with_eager_selects(with_simple_remainders(body, ranges), ranges)
    fitter, registers = LoopFitter(ranges, isa, homes, not has_intrinsics), list[Buffer]()
    body = fitter.fit(body, threads > 1)
    # All threads share the status. One that wrote back an old value would erase another's error.
    body = accumulate_in_registers(body, ranges, {*fitter.scratch, checked.status}, registers)
    body = serialize_shared_lanes(body, ranges)
    flat = {b: flat_temporary(b, is_register=b not in homes) for b in (*homes, *registers)}
    for param in filter(tirx.is_buffer_var, func.params):
        flat[param] = llvm.flat_argument(param.name, math.prod(param.shape), ir.dtype_of(param))
    params = [flat.get(param, param) for param in func.params]
    flat[checked.status] = llvm.flat_argument("status", 1, "int32")
    body, new_vars = with_storage_types(
        flatten_accesses(body, flat, ranges), [*params, *flat.values()]
    )
    names = flipped_constants(func)
    prepared = {new_vars[flat[buffer]] for buffer in flat if buffer.name in names}
    tiles, flipped = list[Buffer](), set(prepared)
    registers = [new_vars[flat[buffer]] for buffer in registers]
    body = with_own_accumulators(with_partitioned_loops(peel(body) or ir.no_op()), registers)
    owned = {new_vars[flat[b]]: home for b, home in homes.items()} | dict.fromkeys(registers)
    has_bfloat16 = any(ir.dtype_of(buffer) == "bfloat16" for buffer in new_vars)
    if has_bfloat16 or any(ir.dtype_of(buffer) in NARROW_INTEGERS for buffer in new_vars):
        body = with_dot_products(body, isa, tiles, flipped)
    body = with_shuffles(body, isa.vector_bytes, tiles, Ranges())
    body = store_sign_flipped(body, set() if has_intrinsics else flipped & owned.keys() | prepared)
    private = [*registers, *(new_vars[flat[buffer]] for buffer in fitter.scratch)]
    spare = [buffer for buffer in registers if buffer.name == SPARE_LANES]
    body = without_conditions(body, private, spare, tiles)
    body = with_strided_accesses(body, isa.vector_bytes, tiles)
    body = with_vector_instructions(body, isa, tiles)
    passed, names = [p for p in func.params if p in flat], held_inputs(func)
    held = [new_vars[flat[p]] for p in passed if p.name in names]
    others = [new_vars[flat[p]] for p in passed if p.name not in names]
    body = body if has_intrinsics else with_prefetches(body, held, others)
    body = allocate(with_collapsed_loops(with_hoisted_indices(body)), owned | dict.fromkeys(tiles))
    errors = list(checked.errors)
    body = with_checks_as_reductions(body, flat[checked.status]) if errors else body
    body = with_size_checks(body, homes, flat[checked.status], errors)
    body = with_wide_indices(body) if is_wide else body
    body = with_bindings_in_buffers(with_vector_functions(with_explicit_arithmetic(body)))
    body = body if has_intrinsics else with_reloads(with_base_addresses(body), isa.registers)
    body = with_imported_instructions(body) if has_bfloat16 else body
    for realize in ir.blocks_in(code) if has_intrinsics else ():
        if imported := realize.block.annotations.get("pragma_import_llvm"):
            body = tirx.AttrStmt(
                "default", "pragma_import_llvm", tvm.ir.StringImm(str(imported)), body
            )
    sizes = [var for var in size_variables(func) if var not in set(func.params)]
    is_parallel = any(loop.kind == ir.PARALLEL for loop in ir.collect(body, tirx.For))
    status = [flat[checked.status]] if errors else []
    params = [*(new_vars[param] for param in params), *sizes, *status]
    return LoweredFunction(params, body, is_parallel, [str(var.name) for var in sizes], errors)


def _check_intrinsics_in_range(func: Func) -> None:
    """Refuses a tensorized block that needs a bounds check, which its intrinsic would not make."""

    def tensorized(stmt: Stmt) -> Stmt | None:
        if isinstance(stmt, ir.BlockRealize) and INTRINSIC in stmt.block.annotations:
            return stmt
        return ir.map_children(stmt, tensorized) if ir.children(stmt) else None

    ranges, blocks = Ranges(), tensorized(func.body) or ir.no_op()
    body = lower_blocks(with_wrapping_hidden(blocks, func), ranges, {}) or ir.no_op()
    for error in with_bounds_checks(body, func, ranges).errors:
        raise TargetError(
            f"a tensor intrinsic cannot check at run time whether {error}. "
            "Gather that operand into a temporary, and tensorize the block that reads it."
        )
