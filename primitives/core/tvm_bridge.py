"""Running one of TVM's own primitives on a function, and normalizing its result."""

import re
from typing import Any

import tvm
from tvm import s_tir, tirx

from tilewright.programs import ir
from tilewright.programs.errors import ScheduleError, last_line
from tilewright.programs.ir import Buffer, Func, SBlock, Stmt

from .cursor import Cursor, blocks_inside, update_regions
from .data_expressions import HiddenData


class TvmRefusalError(ScheduleError):
    """TVM declined a step, or failed in it. That does not mean that the step is illegal."""


def _tvm_argument(sch: s_tir.Schedule, argument: object) -> object:
    """Returns an argument with each cursor replaced by TVM's handle on that block or loop."""
    if isinstance(argument, list):
        return [_tvm_argument(sch, item) for item in argument]
    if not isinstance(argument, Cursor):
        return argument
    if isinstance(argument.node, ir.BlockRealize):
        return sch.get_sblock(argument.name)
    blocks = blocks_inside(argument)
    if not blocks:
        raise TvmRefusalError(f"needs a loop around a block, and {argument.name} is inside one.")
    return sch.get_loops(sch.get_sblock(blocks[0].name))[len(argument.loops)]


def _reason(error: Exception) -> str:
    """Returns TVM's error as the rest of a sentence that starts with the call."""
    if not isinstance(error, s_tir.ScheduleError):
        return f"does not apply to loops and accesses of this form. TVM says: {last_line(error)}"
    text = str(error).rpartition("ScheduleError:")[2].strip().rstrip(".")
    text = re.sub(r"\s+", " ", text)
    return f"does not apply here: {text[:1].lower()}{text[1:]}."


def run(func: Func, primitive: str, *args: object) -> tuple[Func, Any]:
    """Returns the function after one of TVM's primitives, and what that primitive returned.

    Pass blocks and loops as cursors. A block comes back as its name and a loop as its variable,
    alone or in a list. The function keeps its arithmetic on data, which TVM never sees. That it
    keeps its results is not proved.
    """
    hidden = HiddenData(func)
    result, returned = run_in_plain_sight(hidden.func, primitive, *args)
    return hidden.restored(result), returned


def run_in_plain_sight(func: Func, primitive: str, *args: object) -> tuple[Func, Any]:
    """Like ``run``, for a primitive that has to see the arithmetic, as ``tensorize`` does."""
    try:
        sch = s_tir.Schedule._create_non_traced(func, error_render_level="fast")
        returned = getattr(sch, primitive)(*(_tvm_argument(sch, arg) for arg in args))
    except (RuntimeError, ValueError) as error:
        # Beside its ScheduleError, TVM declines many steps by failing an internal check.
        raise TvmRefusalError(_reason(error)) from None
    is_list = isinstance(returned, list | tvm.ir.Array)
    made = [sch.get(item) for item in (returned if is_list else [returned]) if item is not None]
    blocks = [node for node in made if isinstance(node, s_tir.SBlock)]
    result, names = _normalize(sch.mod["main"], func, blocks)
    found = [node.loop_var if isinstance(node, tirx.For) else names.pop(0) for node in made]
    return result, found if is_list else next(iter(found), None)


def _normalize(func: Func, before: Func, made: list[SBlock]) -> tuple[Func, list[str]]:
    """Restore the normal form: unique names, and every temporary allocated in the root block.

    Returns the function, and the final names of the blocks that the primitive made.
    """
    old_blocks = set(map(ir.name_of, ir.blocks_in(before.body)))
    names = [str(block.name_hint) for block in made]
    allocated, blocks = ir.temporaries(func), ir.blocks_in(func.body)
    allocates_inside = any(realize.block.alloc_buffers for realize in blocks[1:])
    if not made and not allocates_inside and set(allocated) <= set(ir.temporaries(before)):
        return func, names
    others = {ir.name_of(r) for r in blocks if not any(r.block.same_as(block) for block in made)}
    for n, name in enumerate(names):
        names[n] = ir.unique_name(name, others if name in old_blocks else others - {name})
        others.add(names[n])

    def rename_and_hoist(stmt: Stmt) -> Stmt:
        rebuilt = ir.map_children(stmt, rename_and_hoist)
        if not isinstance(stmt, ir.BlockRealize):
            return rebuilt
        allocated.extend(stmt.block.alloc_buffers)
        renamed = [name for name, b in zip(names, made, strict=True) if stmt.block.same_as(b)]
        if not renamed and not stmt.block.alloc_buffers:
            return rebuilt
        name = renamed[0] if renamed else ir.name_of(stmt)
        return ir.replace_block(rebuilt, name_hint=name, alloc_buffers=[])

    body = rename_and_hoist(func.body.block.body)
    if len(allocated) > len(ir.temporaries(func)):
        body = update_regions(body)
    old = set(ir.temporaries(before))
    taken = {str(buffer.name) for buffer in (*func.params, *(b for b in allocated if b in old))}
    for n, buffer in enumerate(allocated):
        if buffer not in old:
            name = ir.unique_name(re.sub(r"\W", "_", str(buffer.name)), taken)
            taken.add(name)
            if name != buffer.name:
                allocated[n] = ir.new_buffer(
                    name, buffer.shape, ir.dtype_of(buffer), buffer.scope()
                )
                body = _with_buffer(body, buffer, allocated[n])
    return ir.with_root(func, body, allocated), names


def _with_buffer(stmt: Stmt, old: Buffer, new: Buffer) -> Stmt:
    return ir.rewrite(stmt, tirx.Var, lambda var: new if var.same_as(old) else var)
