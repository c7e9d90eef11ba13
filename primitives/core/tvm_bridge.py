"""Running one of TVM's own primitives on a function, and taking its result back."""

import re
from collections.abc import Callable
from typing import Any

import tvm
from tvm import s_tir, tirx

from tilewright.programs import ir
from tilewright.programs.errors import ScheduleError
from tilewright.programs.ir import Func, Stmt

from .cursor import Cursor, blocks_of, refreshed


class StockRefusalError(ScheduleError):
    """TVM declined a step, or failed in it. That does not mean that the step is illegal."""


def _handle(sch: Any, site: Any) -> Any:
    if isinstance(site, list):
        return [_handle(sch, item) for item in site]
    if not isinstance(site, Cursor):
        return site
    if isinstance(site.node, ir.BlockRealize):
        return sch.get_sblock(site.name)
    below = blocks_of(site)
    if not below:
        raise StockRefusalError(f"needs a loop around a block, and {site.name} is inside one.")
    return sch.get_loops(sch.get_sblock(below[0].name))[len(site.loops)]


def _reason(error: Exception) -> str:
    if not isinstance(error, s_tir.ScheduleError):
        return "does not apply to loops and accesses of this form."
    text = str(error).rpartition("ScheduleError:")[2].strip().rstrip(".")
    text = re.sub(r"\s+", " ", text)
    return f"does not apply here: {text[:1].lower()}{text[1:]}."


def run(func: Func, primitive: str, *args: Any, **options: Any) -> tuple[Func, Any]:
    """The function after the step, and what it gives: loop variables, block names or lists."""
    try:
        sch = s_tir.Schedule._create_non_traced(func, error_render_level="fast")
        given = getattr(sch, primitive)(*_handle(sch, list(args)), **options)
        is_many = isinstance(given, list | tvm.ir.Array)
        made = [sch.get(item) for item in (given if is_many else [given]) if item is not None]
    except ScheduleError:
        raise
    except Exception as error:
        raise StockRefusalError(_reason(error)) from None
    result, names = _tidy(sch.mod["main"], func, [m for m in made if isinstance(m, s_tir.SBlock)])
    found = [m.loop_var if isinstance(m, tirx.For) else names.pop(0) for m in made]
    return result, found if is_many else next(iter(found), None)


def _tidy(func: Func, before: Func, made: list[Any]) -> tuple[Func, list[str]]:
    """Restore the normal form: unique names, and every temporary in the root block."""
    old_blocks = set(map(ir.name_of, ir.blocks_in(before.body)))
    names = [str(block.name_hint) for block in made]
    allocated, paths = ir.temporaries(func), ir.blocks_in(func.body)
    allocates_inside = any(realize.block.alloc_buffers for realize in paths[1:])
    if not made and not allocates_inside and set(allocated) <= set(ir.temporaries(before)):
        return func, names
    others = {ir.name_of(r) for r in paths if not any(r.block.same_as(block) for block in made)}
    for n, name in enumerate(names):
        names[n] = ir.unique_name(name, others if name in old_blocks else others - {name})
        others.add(names[n])

    def visit(stmt: Stmt) -> Stmt:
        rebuilt = ir.map_children(stmt, visit)
        if not isinstance(stmt, ir.BlockRealize):
            return rebuilt
        allocated.extend(stmt.block.alloc_buffers)
        renamed = [name for name, b in zip(names, made, strict=True) if stmt.block.same_as(b)]
        if not renamed and not stmt.block.alloc_buffers:
            return rebuilt
        return ir.replace_block(
            rebuilt, name_hint=(*renamed, ir.name_of(stmt))[0], alloc_buffers=[]
        )

    body = visit(func.body.block.body)
    if len(allocated) > len(ir.temporaries(func)):
        body = refreshed(body)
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
                body = ir.rewrite(body, tirx.Var, _swap(buffer, allocated[n]))
    return ir.with_root(func, body, allocated), names


def _swap(old: Any, new: Any) -> Callable[[Any], Any]:
    return lambda var: new if var.same_as(old) else var
