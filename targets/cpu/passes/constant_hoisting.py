"""Cutting a function in two: what depends on constant arguments alone, and the rest."""

from collections.abc import Collection
from dataclasses import dataclass

from tvm import tirx

from tilewright.primitives.core.cursor import leaf_blocks
from tilewright.primitives.core.legality import prove
from tilewright.primitives.core.value_flow import ValueFlow
from tilewright.programs import ir
from tilewright.programs.analysis.integer_sets import TooComplexError, bounded_effort
from tilewright.programs.errors import ScheduleError
from tilewright.programs.ir import Buffer, Func, Stmt
from tilewright.programs.lowering.block_lowering import IMPLEMENTATION


@dataclass(frozen=True)
class Halves:
    once: Func
    """It takes the constants, and then writes the prepared buffers."""
    rest: Func
    """It takes the original arguments, and then the prepared buffers."""
    prepared: list[Buffer]


def _only(func: Func, blocks: Collection[str]) -> Stmt:
    leaves = {site.name for site in leaf_blocks(func)}.difference(blocks)

    def rule(stmt: Stmt) -> Stmt | None:
        return None if isinstance(stmt, ir.BlockRealize) and ir.name_of(stmt) in leaves else stmt

    return ir.transform(func.body.block.body, rule)


def _in_order(stmt: Stmt) -> Stmt:
    """Threads that each packed a panel for themselves would now all write the same one."""
    is_shared = isinstance(stmt, tirx.For) and stmt.kind in (ir.PARALLEL, ir.THREAD_BINDING)
    return ir.replace(stmt, kind=ir.SERIAL, thread_binding=None) if is_shared else stmt


def halves_of(func: Func, names: Collection[str]) -> Halves | None:
    """None if nothing can be done ahead, or that is not proved to keep the results."""
    constants = [param for param in func.params if param.name in names]
    sites, temporaries, prepared = leaf_blocks(func), set(ir.temporaries(func)), list[Buffer]()
    unknown = set(func.params).difference(constants)
    early: set[str] = set()
    for site in sites:
        written = set(site.written)
        is_sole = sum(not written.isdisjoint(other.written) for other in sites) == 1
        is_known = {*site.read} <= {*constants, *prepared, *written} and not ir.uses(
            site.node, unknown
        )
        tests = [s.condition for s in site.path if isinstance(s, tirx.IfThenElse | tirx.While)]
        is_sure = not ir.uses(
            [*tests, *(loop.extent for loop in site.all_loops)], unknown | temporaries
        )
        if written <= temporaries and is_sole and is_known and is_sure and site.read:
            early.add(site.name)
            prepared += site.written
    if not early or IMPLEMENTATION in func.attrs:
        return None
    once = ir.with_fresh_variables(ir.transform(_only(func, early), _in_order))
    rest = _only(func, {site.name for site in sites} - early)
    try:
        with bounded_effort():
            prove(ValueFlow(func), ValueFlow(ir.with_root(func, ir.sequence([once, rest]))))
    except (ScheduleError, TooComplexError):
        return None

    def taking(params: list[Buffer], body: Stmt) -> Func:
        left = [buffer for buffer in ir.temporaries(func) if buffer not in set(prepared)]
        return ir.with_root(
            tirx.PrimFunc([*params, *prepared], func.body, attrs=func.attrs), body, left
        )

    return Halves(taking(constants, once), taking(list(func.params), rest), prepared)
