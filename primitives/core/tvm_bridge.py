"""Running one of TVM's own primitives on a function, and normalizing its result."""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import tvm
from tvm import s_tir, tirx

from tilewright.programs import ir
from tilewright.programs.analysis.declarations import params_of, temporaries_of, with_root_block
from tilewright.programs.analysis.nests import (
    TopLevelNest,
    body_of,
    nest_of,
    top_level_nests,
    used_by,
    written_by,
)
from tilewright.programs.errors import ScheduleError, last_line
from tilewright.programs.ir import Buffer, Func, SBlock, Stmt

from .cursor import Cursor, block_names, blocks_inside, update_regions, with_temporaries
from .data_expressions import HiddenData

_FEW_NESTS = 16
"""TVM sees all of a function this small. It declines some steps for the sake of a distant nest, and
a stored trace expects the loops that our own primitive then makes."""
_REDIRECTING_ALL_READERS = "cache_read", "transform_layout"


class TvmRefusalError(ScheduleError):
    """TVM declined a step, or failed in it. That does not mean that the step is illegal."""


class _Excerpt:
    """The top-level nests that TVM must see for a step, with a marker for each run of others."""

    def __init__(self, whole: Func, primitive: str, args: Sequence[object]) -> None:
        self.func = self._whole = whole
        self._gaps: dict[Stmt, list[TopLevelNest]] = {}
        if len(nests := top_level_nests(whole)) <= _FEW_NESTS:
            return
        names = {name for argument in args for name in _block_names(argument)}
        named = [nest for nest in nests if not names.isdisjoint(nest.blocks)]
        used = used_by(named)
        changed = used if primitive in _REDIRECTING_ALL_READERS else written_by(named)
        shown = {
            n for n in nests if not (changed.isdisjoint(n.used) and used.isdisjoint(n.written))
        }
        shown.update(named)
        body = []
        for is_shown, group in groupby(nests, shown.__contains__):
            if is_shown:
                body += [nest.stmt for nest in group]
            else:
                body.append(tirx.Evaluate(tirx.call_extern("int32", "tilewright.other_nests")))
                self._gaps[body[-1]] = list(group)
        known = temporaries_of(whole).by_address
        own = {at: known[at] for n in nests if n in shown for at in n.buffers if at in known}
        self.func = with_root_block(whole, body=ir.sequence(body), alloc_buffers=[*own.values()])

    def spliced(self, result: Func) -> Func:
        """Returns the whole function, given a rewrite of the excerpt."""
        if self.func is self._whole:
            return result
        stmts = ir.statements_of(result.body.block.body)
        assert sum(stmt in self._gaps for stmt in stmts) == len(self._gaps)
        nests = [nest for stmt in stmts for nest in self._gaps.get(stmt) or [nest_of(stmt)]]
        func = with_root_block(self._whole, body=body_of(nests))
        return with_temporaries(func, *ir.temporaries(result))


def _block_names(argument: object) -> list[str]:
    """Returns the names of the blocks that an argument's cursors point at or around."""
    if isinstance(argument, list):
        return [name for item in argument for name in _block_names(item)]
    if not isinstance(argument, Cursor):
        return []
    return list(map(ir.name_of, ir.blocks_in(argument.node)))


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
    excerpt = _Excerpt(func, primitive, args)
    hidden = HiddenData(excerpt.func)
    result, returned = _run_on(hidden.func, func, primitive, args)
    return excerpt.spliced(hidden.restored(result)), returned


def run_in_plain_sight(func: Func, primitive: str, *args: object) -> tuple[Func, Any]:
    """Like ``run``, for a primitive that has to see the arithmetic, as ``tensorize`` does."""
    return _run_on(func, func, primitive, args)


def _run_on(excerpt: Func, whole: Func, primitive: str, args: Sequence[object]) -> tuple[Func, Any]:
    try:
        sch = s_tir.Schedule._create_non_traced(excerpt, error_render_level="fast")
        returned = getattr(sch, primitive)(*(_tvm_argument(sch, arg) for arg in args))
    except (RuntimeError, ValueError, TypeError) as error:
        # Beside its ScheduleError, TVM declines many steps by failing an internal check.
        if isinstance(error, TypeError) and "Check failed" not in str(error):
            raise
        raise TvmRefusalError(_reason(error)) from None
    is_list = isinstance(returned, list | tvm.ir.Array)
    made = [sch.get(item) for item in (returned if is_list else [returned]) if item is not None]
    blocks = [node for node in made if isinstance(node, s_tir.SBlock)]
    result, names = _normalize(sch.mod["main"], excerpt, whole, blocks)
    found = [node.loop_var if isinstance(node, tirx.For) else names.pop(0) for node in made]
    return result, found if is_list else next(iter(found), None)


def _normalize(func: Func, before: Func, whole: Func, made: list[SBlock]) -> tuple[Func, list[str]]:
    """Restore the normal form: unique names, and every temporary allocated in the root block.

    ``before`` is what TVM was given of ``whole``. Returns the function, and the final names of the
    blocks that the primitive made.
    """
    names = [str(block.name_hint) for block in made]
    allocated, blocks = ir.temporaries(func), ir.blocks_in(func.body)
    allocates_inside = any(realize.block.alloc_buffers for realize in blocks[1:])
    if not made and not allocates_inside and set(allocated) <= set(ir.temporaries(before)):
        return func, names
    old_blocks = block_names(whole)
    others = {ir.name_of(r) for r in blocks if not any(r.block.same_as(block) for block in made)}
    others |= old_blocks.difference(map(ir.name_of, ir.blocks_in(before.body)))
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
    dropped = {str(buffer.name) for buffer in old.difference(allocated)}
    taken = {*params_of(whole).names.values(), *temporaries_of(whole).names.values()} - dropped
    for n, buffer in enumerate(allocated):
        if buffer not in old:
            name = ir.unique_name(re.sub(r"\W", "_", str(buffer.name)), taken)
            taken.add(name)
            if name != buffer.name:
                allocated[n] = ir.new_buffer(
                    name, buffer.shape, ir.dtype_of(buffer), buffer.scope()
                )
                body = _with_buffer(body, buffer, allocated[n])
    used = {hash(ir.buffer_of(access)) for access in ir.accesses(body)}
    kept = [buffer for buffer in allocated if hash(buffer) in used]
    return with_root_block(func, body=body, alloc_buffers=kept), names


def _with_buffer(stmt: Stmt, old: Buffer, new: Buffer) -> Stmt:
    return ir.rewrite(stmt, tirx.Var, lambda var: new if var.same_as(old) else var)
