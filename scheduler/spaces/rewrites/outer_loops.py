"""Gives threads and vectors to the loops that no stage owns.

Those are the loops that hold several statements, and those whose length varies.
"""

from collections.abc import Iterator

from tvm import tirx

from tilewright.primitives.core.cursor import Cursor, blocks_inside, find_again
from tilewright.primitives.schedule import Schedule, scheduled_func
from tilewright.programs import ir

from ..nests import fuse_all, is_perfect, nests_of, own_loops, try_steps
from ..structures import Alternatives, Rewrite

_TASKS_FOR_BALANCE = 8
"""With this many iterations for each thread, it hardly matters how they are divided."""


def _blocks_in_other_nests(sch: Schedule) -> Iterator[Cursor]:
    nests = (nest for nest in nests_of(sch) if not is_perfect(nest))
    return (block for nest in nests for block in nest if not blocks_inside(block))


def _parallelize(sch: Schedule, block: str, first: int, count: int) -> None:
    sch.parallel(fuse_all(sch, sch.get_loops(block)[first : first + count]))


def _with_threads(sch: Schedule, block: Cursor, threads: int, refused: set[ir.Var]) -> Schedule:
    """Makes parallel the outermost loop around a block that can be, unless one already is."""
    if any(loop.kind == ir.PARALLEL for loop in block.all_loops):
        return sch
    loops = block.loops[: len(block.loops) - len(own_loops(block))]
    for first, loop in enumerate(loops):
        extent = ir.constant_int(loop.extent)
        if loop.loop_var in refused or extent == 1:
            continue
        is_uneven = (
            extent is not None and extent % threads and extent < _TASKS_FOR_BALANCE * threads
        )
        may_fuse = is_uneven and first + 1 < len(loops) and isinstance(loop.body, tirx.For)
        for count in (2, 1) if may_fuse else (1,):
            if parallel := try_steps(sch, _parallelize, block.name, first, count):
                return parallel
        refused.add(loop.loop_var)
    return sch


def parallelize_outer_loops(threads: int) -> Rewrite:
    """Returns the rule for a CPU with some number of threads."""

    def rewrite(sch: Schedule) -> Alternatives:
        parallel, refused = sch, set[ir.Var]()
        for block in _blocks_in_other_nests(sch) if threads > 1 else ():
            block = find_again(scheduled_func(parallel), block)
            parallel = _with_threads(parallel, block, threads, refused)
        yield "", parallel
        yield "serial", sch

    return rewrite


def _vectorize(sch: Schedule, block: str) -> None:
    sch.vectorize(sch.get_loops(block)[-1])


def vectorize_outer_loops(sch: Schedule) -> Alternatives:
    vector, tried = sch, set()
    for block in _blocks_in_other_nests(sch):
        loop = block.loops[-1] if block.loops and not own_loops(block) else None
        if loop is not None and loop.kind == ir.SERIAL and loop.loop_var not in tried:
            tried.add(loop.loop_var)
            if not ir.collect(loop.body, (tirx.For, tirx.While)):
                vector = try_steps(vector, _vectorize, block.name) or vector
    yield "", vector
    yield "scalar", sch
