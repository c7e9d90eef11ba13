"""Taking off a function the control flow that the host runs: tests of sizes, and outer loops.

Before::

    if n > 0:
        for t in range(n):
            for b in thread_binding((n + 31) // 32, "blockIdx.x"): ...

After, as the steps of a plan, around a shader that gets ``t`` and ``n`` as push constants::

    HostLoop("#0", n, [Dispatch(0, constants=(#0, n), conditions=(0 < n,))])
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.analysis.size_expressions import as_size
from tilewright.programs.analysis.statements import HAS_EDGE_CASES, integer_scalars, size_variables
from tilewright.programs.ir import Expr, Func, Loop, Stmt, Var
from tilewright.programs.size_ranges.extents import length_scalars
from tilewright.programs.sizes import Extent, Size

from ..runtime.dispatch_plan import MAX_SIZE, Dispatch, HostLoop, Step
from ..shader import Shader, extent_of
from .workgroups import branches_of, has_group_loops


@dataclass(frozen=True, eq=False)
class ShaderNest:
    """A loop nest that becomes one shader, with the loops and the tests that the host runs."""

    body: Stmt
    host_loops: tuple[Loop, ...] = ()
    conditions: tuple[Extent, ...] = ()


class HostValues:
    """The integers of a call that the host can compute with, and pass as push constants."""

    def __init__(self, func: Func, ranges: Ranges) -> None:
        self._func, self._ranges = func, ranges
        self._scalars, self._lengths = set(integer_scalars(func)), set(length_scalars(func))
        self.pushed = size_variables(func)
        """The variables that are known to fit an int32, and whose arithmetic does not wrap."""
        for var in self.pushed:
            ranges.bind(var, MAX_SIZE + 1)

    def with_lengths_as_sizes(self) -> Stmt:
        """Return the function's body, in which a scalar that sets a length is treated as a size.

        That is right inside the test of its limits that ``with_edge_cases`` adds. Elsewhere its
        arithmetic may wrap, so it stays data.
        """
        root, twins = self._func.body, dict[Var, Var]()
        if HAS_EDGE_CASES not in self._func.attrs or not self._lengths:
            return root
        nests = []
        for nest in ir.statements_of(root.block.body):
            tests = ir.conjuncts(nest.condition) if isinstance(nest, tirx.IfThenElse) else ()
            limited = [x for x in tests if isinstance(x, tirx.LE) and x.a in self._lengths]
            limited = [x for x in limited if ir.dtype_of(x.a) == "int32"]
            for test in (test for test in limited if test.a not in twins):
                twins[test.a] = twin = tirx.Var(test.a.name, "int32")
                self._ranges.bind(twin, ir.integer(2 * int(test.b) + 1, "int64"), -int(test.b))
                self.pushed.append(twin)
            if limited:
                body = ir.substitute(nest.then_case, {x.a: twins[x.a] for x in limited})
                nest = tirx.IfThenElse(nest.condition, body, None)
            nests.append(nest)
        return ir.replace_block(root, body=ir.sequence(nests))

    def knows_extent(self, extent: Expr) -> bool:
        """A loop that a schedule has changed runs only where its scalars cannot wrap."""
        return (
            ir.variables(extent) <= {*self.pushed, *self._lengths} and as_size(extent) is not None
        )

    def decides(self, condition: Expr) -> bool:
        """The host's integers never wrap, so it only compares scalars, with no arithmetic."""
        used, pushed = ir.variables(condition), set(self.pushed)
        sums = ir.collect(condition, (tirx.Add, tirx.Sub, tirx.Mul, tirx.LShift, tirx.BitwiseNot))
        casts = ir.collect(condition, tirx.Cast)
        is_exact = all(ir.variables(x) <= pushed and not isinstance(x, tirx.Mul) for x in sums)
        is_exact &= all(ir.dtype_of(x)[-2:] >= ir.dtype_of(x.value)[-2:] for x in casts)
        is_exact &= not any(
            ir.dtype_of(x.a)[0] == "u" for x in ir.collect(condition, ir.COMPARISONS)
        )
        is_known = bool(used) and used <= pushed | self._scalars and as_size(condition) is not None
        return is_known and is_exact

    def nests(
        self, stmt: Stmt, around: ShaderNest, guards: tuple[Expr, ...] = ()
    ) -> Iterator[ShaderNest]:
        """Split a statement into the nests that become shaders. Other guards move inside them."""
        is_plain_loop = isinstance(stmt, tirx.For) and stmt.kind != ir.THREAD_BINDING
        if isinstance(stmt, tirx.SeqStmt):
            for part in stmt.seq:
                yield from self.nests(part, around, guards)
        elif isinstance(stmt, tirx.Evaluate):
            return
        elif is_plain_loop and has_group_loops(stmt) and self.knows_extent(stmt.extent):
            inside = replace(around, host_loops=(*around.host_loops, stmt))
            yield from self.nests(stmt.body, inside, guards)
        elif (
            isinstance(stmt, tirx.IfThenElse)
            and not ir.collect(stmt.condition, ir.Load)
            and (has_group_loops(stmt) or any(map(self.decides, ir.conjuncts(stmt.condition))))
        ):
            for case, test in branches_of(stmt):
                decided = [extent_of(x) for x in ir.conjuncts(test) if self.decides(x)]
                rest = [x for x in ir.conjuncts(test) if not self.decides(x)]
                inside = replace(around, conditions=(*around.conditions, *decided))
                yield from self.nests(case, inside, (*guards, *rest))
        else:
            yield replace(around, body=ir.guarded(guards, stmt))

    def push_constants(self, nest: ShaderNest, body: Stmt) -> dict[Var, Extent]:
        """Return the variables that the host sets for a nest's lowered body, with their values."""
        counters = {o.loop_var: Size(((f"#{n}", 1),)) for n, o in enumerate(nest.host_loops)}
        used = ir.variables(body)
        return {**counters, **{var: extent_of(var) for var in self.pushed if var in used}}


def plan_steps(
    nests: Sequence[ShaderNest], runs: Sequence[Sequence[tuple[int, Shader]]]
) -> list[Step]:
    """Return the host's steps. ``runs`` has the numbered shaders that each nest became."""

    def steps(numbers: list[int], depth: int) -> Iterator[Step]:
        while numbers:
            nest = nests[numbers[0]]
            loops = nest.host_loops[depth:]
            inside = [
                n for n in numbers if loops and any(map(loops[0].same_as, nests[n].host_loops))
            ]
            if inside:
                yield HostLoop(
                    f"#{depth}", extent_of(loops[0].extent), (*steps(inside, depth + 1),)
                )
            for number, shader in () if inside else runs[numbers[0]]:
                yield Dispatch(number, tuple(shader.push_constants.values()), nest.conditions)
            numbers = numbers[len(inside) or 1 :]

    return list(steps(list(range(len(nests))), 0))
