"""Allocates the temporaries, once their symbolic sizes are known to be within the limits.

Before, with a temporary ``S`` of shape ``(n, n)``::

    body

After::

    if n * n > 2**31 - 1:
        status[0] = 1
    else:
        S = allocate(max(n * n, 1))
        body
"""

import math
from collections.abc import Iterable, Mapping
from functools import reduce

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.dtypes import numpy_type
from tilewright.programs.ir import Buffer, Expr, Stmt, Var
from tilewright.programs.limits import MAX_BYTES, MAX_ELEMENTS
from tilewright.programs.lowering import llvm

from .loop_fitting import merge_parallel_regions
from .wide_indices import widened

_MAX_STACK_BYTES = 4096


def flat_temporary(buffer: Buffer, is_register: bool) -> Buffer:
    """Returns a 1-D version of a temporary. Small ones and accumulators go on the stack.

    An empty one gets an element, because an allocation of no bytes may look as if it had failed.
    """
    dtype, fixed = ir.dtype_of(buffer), list(map(ir.constant_int, buffer.shape))
    if None in fixed:
        size = tirx.max(math.prod(tirx.max(widened(size), 0) for size in buffer.shape), 1)
        return ir.new_buffer(buffer.name, [size], dtype)
    count = max(math.prod(map(int, buffer.shape)), 1)
    is_small = count * numpy_type(dtype).itemsize <= _MAX_STACK_BYTES
    return ir.new_buffer(
        buffer.name, [count], dtype, "local" if is_small or is_register else "global"
    )


def allocate(body: Stmt, homes: Mapping[Buffer, set[Var] | None]) -> Stmt:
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


def _as_float(size: Expr) -> Expr:
    """A size as a float64, in which no product of sizes overflows."""
    if isinstance(size, tirx.Mul):
        return tirx.Mul(_as_float(size.a), _as_float(size.b))
    return tirx.Cast("float64", widened(size))


def with_size_checks(
    body: Stmt, temporaries: Iterable[Buffer], status: Buffer, errors: list[str]
) -> Stmt:
    """Skips the body if the sizes take a temporary past a limit. Appends to ``errors``."""
    total, checks = tirx.const(0, "float64"), []
    for buffer in temporaries:
        if not ir.variables(buffer.shape):
            continue
        sizes = (tirx.Max(_as_float(size), tirx.const(0, "float64")) for size in buffer.shape)
        count = reduce(tirx.Mul, sizes)
        total = total + count * numpy_type(ir.dtype_of(buffer)).itemsize
        subject = f"these sizes give the temporary {buffer.name}"
        checks.append((count > MAX_ELEMENTS, f"{subject} more than {MAX_ELEMENTS:,} elements"))
        if len(checks) > 1:
            too_many = total > tirx.const(MAX_BYTES, "float64")
            checks.append((too_many, f"{subject} and those before it over {MAX_BYTES:,} bytes"))
    for is_past_limit, error in reversed(checks):
        errors.append(error)
        report = tirx.BufferStore(status, ir.cast(len(errors), "int32"), [0])
        body = tirx.IfThenElse(is_past_limit, report, body)
    return body
