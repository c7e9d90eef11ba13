"""A block or a description as a list of stores, in which only what they compute is left.

    for i, j in T.grid(1, 8):
        with T.sblock("double"):                      ->      for j in range(8):
            vj, vi = T.axis.remap("SS", [j, i])                   B[0, j] = A[0, j] * 2
            B[vi, vj] = A[vi, vj] * 2

Names and orders of axes, declared regions, kinds of loops and loops of one iteration are all gone.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.errors import ScheduleError
from tilewright.programs.ir import Expr, Loop, Stmt, Store, Var

_WIDEST_LINE = 120


@dataclass(frozen=True)
class FlatStore:
    """A store in terms of loop variables, with the loops and the conditions around it."""

    loops: tuple[Loop, ...] = ()
    conditions: tuple[Expr, ...] = ()
    is_init: bool = False
    store: Store = None

    @property
    def target(self) -> Expr:
        """The element that it writes, as a load."""
        return tirx.BufferLoad(self.store.buffer, self.store.indices)


def flattened(stmt: Stmt) -> list[FlatStore]:
    """Returns the stores in a statement, in program order. Their values are simplified."""
    simplify = Ranges().analyzer.simplify

    def visit(node: Stmt, at: FlatStore, values: Mapping[Var, Expr]) -> Iterator[FlatStore]:
        def under(condition: Expr, known: Mapping[Var, Expr]) -> FlatStore:
            tests = ir.conjuncts(ir.substitute(condition, known))
            return replace(at, conditions=(*at.conditions, *tests))

        if isinstance(node, tirx.BufferStore):
            # This arithmetic never runs, so TVM's simplifier may settle how it is spelled.
            store = ir.substitute(ir.replace(node, value=simplify(node.value)), values)
            yield replace(at, store=store)
        elif isinstance(node, tirx.SeqStmt):
            for part in node.seq:
                yield from visit(part, at, values)
        elif isinstance(node, tirx.For):
            start, extent = ir.substitute([node.min, node.extent], values)
            if ir.constant_int(extent) != 1:
                at = replace(at, loops=(*at.loops, ir.replace(node, extent=extent)))
                start = node.loop_var + start
            yield from visit(node.body, at, {**values, node.loop_var: start})
        elif isinstance(node, tirx.IfThenElse):
            tests = node.condition, tirx.Not(node.condition)
            for test, branch in zip(tests, ir.children(node), strict=False):
                yield from visit(branch, under(test, values), values)
        elif isinstance(node, ir.BlockRealize):
            own = {var: ir.substitute(value, values) for var, value in ir.bindings(node).items()}
            at, inner = under(node.predicate, values), {**values, **own}
            if node.block.init is not None:
                first = under(ir.all_of(ir.init_conditions(node.block)), inner)
                yield from visit(node.block.init, replace(first, is_init=True), inner)
            yield from visit(node.block.body, at, inner)
        else:
            raise ScheduleError(
                f"can match only loops, conditions and stores, and found a {type(node).__name__}."
            )

    return list(visit(stmt, FlatStore(), {}))


def _lines(stores: Sequence[FlatStore]) -> Iterator[str]:
    entered: list[Var] = []
    for flat in stores:
        for depth, loop in enumerate(flat.loops):
            if depth >= len(entered) or not entered[depth].same_as(loop.loop_var):
                entered[depth:] = [loop.loop_var]
                yield f"{'  ' * depth}for {loop.loop_var.name} in range({loop.extent}):"
        indent = "  " * len(flat.loops)
        if flat.conditions:
            yield f"{indent}if {ir.all_of(flat.conditions)}:{'  # init' * flat.is_init}"
        yield f"{indent}{'  ' * bool(flat.conditions)}{flat.target} = {flat.store.value}"


def side_by_side(description: Sequence[FlatStore], block: Sequence[FlatStore]) -> str:
    """Returns both as Python loops, in two columns unless those would be too wide."""
    left, right = ["The description:", *_lines(description)], ["The block:", *_lines(block)]
    width = max(map(len, left)) + 4
    if width + max(map(len, right)) > _WIDEST_LINE:
        return "\n".join([*left, *right])
    rows = zip_longest(left, right, fillvalue="")
    return "\n".join(f"{theirs:<{width}}{ours}".rstrip() for theirs, ours in rows)
