"""Takes fused parallel loops apart for an analysis, and puts them together again.

    for f in parallel(12): body(f // 4, f % 4)    <->    for a in parallel(3):
                                                             for b in parallel(4): body(a, b)

Quotients make isl slow, and leave constraints in its answers that always hold.
"""

from itertools import pairwise

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges, reads_data
from tilewright.programs.ir import Expr, Loop, Stmt, Var


def _weight(expr: Expr, var: Var) -> int:
    """Returns the weight in a variable of the digits that an expression takes from it, or 0."""
    if type(expr) in (tirx.FloorDiv, tirx.FloorMod):
        divisor = max(ir.constant_int(expr.b) or 0, 0)
        return _weight(expr.a, var) * (divisor if type(expr) is tirx.FloorDiv else 1)
    return int(expr.same_as(var))


def _digit_weights(loop: Loop) -> list[int]:
    """Returns the extent, and then the weight of each digit down to 1."""
    values = [block.iter_values for block in ir.blocks_in(loop)]
    divisions = ir.collect(values, (tirx.FloorDiv, tirx.FloorMod))
    cuts = {_weight(x.a, loop.loop_var) * (ir.constant_int(x.b) or 0) for x in divisions}
    weights = [ir.constant_int(loop.extent) or 0]
    for cut in sorted(cuts, reverse=True):
        weights += [cut] * (1 < cut < weights[-1] and weights[-1] % cut == 0)
    return [*weights, 1]


class UnfusedNest:
    """``nest`` has a parallel loop for each digit of a fused one."""

    def __init__(self, nest: Stmt) -> None:
        self._fused: dict[Var, tuple[Loop, dict[Var, Expr]]] = {}
        """By the first of its new loops, each old loop and the values of the new variables."""
        self.nest = ir.transform(nest, self._unfused)
        if self._fused:
            self._ranges = Ranges(reversed(ir.collect(self.nest, tirx.For)))
            self.nest = ir.transform(self.nest, self._simplified)

    def _unfused(self, loop: Stmt) -> Stmt:
        if type(loop) is not tirx.For or loop.kind != ir.PARALLEL or ir.constant_int(loop.min) != 0:
            return loop
        if len(weights := _digit_weights(loop)) < 3:
            return loop
        old, digits = loop.loop_var, {}
        loops, value = [], ir.cast(0, ir.dtype_of(old))
        for above, weight in pairwise(weights):
            var = tirx.Var(old.name, ir.dtype_of(old))
            digits[var] = (old if above == weights[0] else old % above) // weight
            loops.append(ir.loop(var, above // weight, ir.no_op(), ir.PARALLEL))
            value += var * weight
        self._fused[loops[0].loop_var] = loop, digits
        return ir.nest(loops, ir.substitute(loop.body, {old: value}))

    def _simplified(self, stmt: Stmt) -> Stmt:
        def rule(expr: Expr) -> Expr:
            return expr if reads_data(expr) else self._ranges.simplify(expr)

        if type(stmt) is not ir.BlockRealize:
            return stmt
        head = ir.rewrite([stmt.iter_values, stmt.predicate], (tirx.FloorDiv, tirx.FloorMod), rule)
        return ir.replace(stmt, iter_values=head[0], predicate=head[1])

    def fused_again(self, nest: Stmt) -> Stmt:
        """Undoes the change in a nest that may have gained conditions between the new loops."""

        def rule(stmt: Stmt) -> Stmt:
            if type(stmt) is not tirx.For or stmt.loop_var not in self._fused:
                return stmt
            loop, digits = self._fused[stmt.loop_var]
            body = ir.transform(
                stmt, lambda s: s.body if type(s) is tirx.For and s.loop_var in digits else s
            )
            return ir.replace(loop, body=ir.substitute(body, digits))

        return ir.transform(nest, rule)
