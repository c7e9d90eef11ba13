"""Joins the code of several groups, under a driver function that calls them in turn.

With a temporary ``H`` between two equal groups, the driver is::

    def main(X, W, Y):
        workspace = allocate(bytes of H)
        group_0(X, W, workspace)
        group_0(workspace, W, Y)

Each calling thread gets a workspace of its own from the runtime.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.statements import integer_scalars, size_variables
from tilewright.programs.dtypes import numpy_type
from tilewright.programs.ir import Buffer, Expr, Func, Stmt, Var
from tilewright.programs.lowering import llvm
from tilewright.programs.size_ranges.conditions import SizeCondition

from ..group_calls import condition_tests
from ..workspace import nominal_bytes, plan_slots
from .passes.allocation import with_size_checks
from .passes.wide_indices import widened
from .runtime.assembly import ENTRY, self_contained, with_suffix
from .runtime.jit import KernelCode, with_own_runtime

_CACHE_LINE = 64
_REDECLARED = re.compile(rf"({ENTRY}_group\d+)\.\d+")
"""TVM declares a function again for each call, and LLVM numbers those declarations."""


@dataclass(frozen=True)
class CodeCall:
    """One call of some code, with the names of its arguments and the messages of its checks."""

    code: KernelCode
    arguments: Sequence[str]
    errors: Sequence[str]
    condition: SizeCondition | None = None


def _int64(number: int) -> Expr:
    return tirx.const(number, "int64")


def _slot_bytes(tenants: Sequence[Buffer]) -> Expr:
    """Returns the size of a slot of the workspace, in whole cache lines."""
    fixed = [nominal_bytes(buffer) for buffer in tenants if not ir.variables(buffer.shape)]
    symbolic = {
        str(buffer.shape) + ir.dtype_of(buffer): numpy_type(ir.dtype_of(buffer)).itemsize
        * math.prod(tirx.max(widened(size), 0) for size in buffer.shape)
        for buffer in tenants
        if ir.variables(buffer.shape)
    }
    largest = reduce(tirx.max, symbolic.values(), _int64(max([1, *fixed])))
    return (largest + (_CACHE_LINE - 1)) // _CACHE_LINE * _CACHE_LINE


def _workspace(slots: Sequence[Sequence[Buffer]]) -> tuple[list[Stmt], dict[str, Expr]]:
    """Returns the statements that allocate the workspace, and each temporary's address by name."""
    ends = ir.new_buffer("ends", [len(slots) + 1], "int64", "local")
    statements, offsets = [llvm.allocation(ends)], [_int64(0)]
    for number, tenants in enumerate(slots):
        offsets.append(offsets[-1] + _slot_bytes(tenants))
        if ir.constant_int(offsets[-1]) is None:
            statements.append(tirx.BufferStore(ends, offsets[-1], [number]))
            offsets[-1] = ends[number]
    workspace = ir.new_buffer("workspace", [offsets[-1] + _CACHE_LINE], "uint8")
    addresses = {
        str(buffer.name): tirx.address_of(workspace[offset])
        for tenants, offset in zip(slots, offsets, strict=False)
        for buffer in tenants
    }
    return [*statements, llvm.allocation(workspace)], addresses


def _passed_type(param: Var) -> str:
    """TVM passes every scalar in 64 bits, and the group's code narrows it."""
    if tirx.is_buffer_var(param):
        return "handle"
    return "float64" if ir.is_float(ir.dtype_of(param)) else "int64"


def join(
    func: Func, calls: Sequence[CodeCall], options: Mapping[str, object], shares_slots: bool = True
) -> KernelCode:
    """Returns the code of a whole function, from calls that run its nests in order.

    ``options`` are those of the LLVM target. The first check that fails ends the call. Without
    ``shares_slots``, each temporary has memory of its own, as it does within one group.
    """
    given = set(func.params)
    sizes = [size for size in size_variables(func) if size not in given]
    arguments, params = tirx.Var("arguments", "handle"), [*func.params, *sizes]
    slots = plan_slots(func, [call.arguments for call in calls])
    slots = slots if shares_slots else [[buffer] for slot in slots for buffer in slot]
    statements, values = _workspace(slots)
    for n, param in enumerate(params):
        values[str(param.name)] = llvm.packed_argument(arguments, n, _passed_type(param))
    status, errors = llvm.flat_argument("status", 1, "int32"), list[str]()
    codes = {id(call.code): call.code for call in calls}
    suffixes = {identity: f"_group{number}" for number, identity in enumerate(codes)}
    for call in calls:
        passed = [values[name] for name in (*call.arguments, *call.code.size_names)]
        passed += [tirx.address_of(status[0])] * bool(call.errors)
        step = tirx.Evaluate(tirx.call_cpacked(ENTRY + suffixes[id(call.code)], *passed))
        if errors:
            renumbered = tirx.BufferStore(status, status[0] + len(errors), [0])
            renumbering = ir.guarded([status[0] != 0], renumbered) if call.errors else None
            step = ir.guarded([status[0] == 0], ir.sequence([step, renumbering]))
        if call.condition is not None:
            step = ir.guarded(condition_tests(call.condition, values), step)
        statements.append(step)
        errors += call.errors
    # Of temporaries with the same shape and type, one stands for all in the checks of sizes.
    variables = list(dict.fromkeys([*size_variables(func), *integer_scalars(func)]))
    symbolic = slots if variables else []
    kinds = ({(str(b.shape), ir.dtype_of(b)): b for b in reversed(slot)} for slot in symbolic)
    checked = [buffer for tenants in kinds for buffer in tenants.values()]
    body = with_size_checks(ir.sequence(statements), checked, status, errors)
    bindings = [
        tirx.Bind(size, ir.cast(values[str(size.name)], ir.dtype_of(size))) for size in variables
    ]
    if errors:
        address = llvm.packed_argument(arguments, len(params), "handle")
        bindings.append(tirx.DeclBuffer(status, data=address))
    first, body = calls[0].code, ir.sequence([*bindings, body])
    body = with_own_runtime(body, first.threads)
    module = llvm.build_unpacking(arguments, body, {**options, "opt-level": 0})
    parts = (with_suffix(self_contained(code.assembly), suffixes[n]) for n, code in codes.items())
    return KernelCode(
        "\n".join([module.inspect_source("ll"), *(code.llvm_ir for code in codes.values())]),
        "".join([_REDECLARED.sub(r"\1", self_contained(module.inspect_source("asm"))), *parts]),
        first.isa,
        first.threads,
        any(code.is_parallel for code in codes.values()),
        [str(size.name) for size in sizes],
        errors,
    )
