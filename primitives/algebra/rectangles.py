"""The step that prepares a triangular nest for tiling. Unlike its neighbours, it is proved."""

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.errors import ScheduleError
from tilewright.programs.ir import Expr, Stmt

from ..core.arguments import BlockLike
from ..core.base import ScheduleBase
from ..core.cursor import update_regions
from ..core.data_expressions import IndexArithmetic
from ..core.recording import primitive


class Rectangles(ScheduleBase):
    """The ``widen_loops`` method of ``Schedule``."""

    @primitive
    def widen_loops(self, block: BlockLike) -> None:
        """Give a block's own loops constant extents, and make all its conditions its predicate.

        Before::

            for i in range(8):
                for k in range(i + 1):
                    if k >= i - 2: Y[i] += A[i, k]

        After ``widen_loops("Y")``::

            for i, k in grid(8, 8): Y[i] += A[i, k]        # where k < i + 1 and k >= i - 2

        The nest can then be tiled in any way, and :meth:`skip_masked` trims its loops again.
        """
        cursor, arithmetic = self._inner_block(block), IndexArithmetic(self._func)
        ranges, outer = Ranges(cursor.all_loops), {o.loop_var for o in cursor.all_loops}

        def is_index_test(stmt: Stmt) -> bool:
            is_test = type(stmt) is tirx.IfThenElse and stmt.else_case is None
            return is_test and not arithmetic.uses_data(stmt.condition)

        def longest(extent: Expr) -> Expr | None:
            """Returns the bound of an extent that depends on other loops, and on nothing else."""
            if not (used := ir.variables(extent)) or not used <= outer:
                return None
            return ir.cast(max(ranges.bounds(ranges.linear(extent))[1], 1), ir.dtype_of(extent))

        node, tests, loops = cursor.node, list[Expr](), list[ir.Loop]()
        while is_index_test(body := node.block.body):
            tests.append(ir.substitute(body.condition, ir.bindings(node)))
            node = ir.replace_block(node, body=body.then_case)
        top = cursor.node
        for stmt in reversed(cursor.path[len(cursor.scope.path) : -1]):
            if type(stmt) is tirx.For:
                if (bound := longest(stmt.extent)) is not None:
                    tests.append(stmt.loop_var < stmt.min + stmt.extent)
                loops.insert(0, stmt if bound is None else ir.replace(stmt, extent=bound))
            elif is_index_test(stmt):
                tests.append(stmt.condition)
            else:
                break
            top = stmt
        if not tests:
            raise ScheduleError(
                f'finds no condition on indices around "{cursor.name}" alone, and no extent that '
                "depends on another loop."
            )
        axes = []
        for axis in node.block.iter_vars:
            bound = longest(ir.substitute(axis.dom.extent, ir.bindings(node)))
            span = (
                type(axis.dom).from_min_extent(axis.dom.min, bound) if bound is not None else None
            )
            axes.append(axis if span is None else tirx.IterVar(span, axis.var, axis.iter_type))
        node = ir.replace_block(node, iter_vars=axes)
        node = ir.replace(node, predicate=ir.all_of([node.predicate, *reversed(tests)]))
        self._commit(cursor.at(top).replaced_by(ir.nest(loops, update_regions(node))))
