"""Running the unscheduled program in the calls that a schedule's proofs do not cover.

The proofs assume that every size is positive, and that index arithmetic on scalars does not wrap.
A call that would index out of range runs unscheduled too, and is reported there.

Before::

    for i in parallel(m): Y[i] = 0
    for i in parallel(m):
        for k in range(n): Y[i] += X[i, k]

After::

    if m > 0 and n > 0: ...           # The two scheduled nests.
    else:
        for i in range(m):            # The unscheduled program, less what cannot run here.
            if n <= 0: Y[i] = 0
"""

from collections.abc import Collection, Iterator

from tvm import tirx

from . import ir
from .analysis.dataflow import Dataflow
from .analysis.roles import role_of
from .analysis.size_expressions import as_size
from .analysis.statements import HAS_EDGE_CASES, assumed_lengths, integer_scalars, size_variables
from .encodings import buffers_of
from .frontends.empty_reductions import has_no_iterations, initial_values
from .frontends.normalize import UniqueNames, finish_blocks
from .frontends.views import BufferView, redirect_all
from .ir import Buffer, Expr, Func, Stmt, Var
from .lowering.block_lowering import TENSORIZED_BODY
from .size_ranges.valid_calls import size_constraints
from .sizes import Size

_MAX_LENGTH = 2**30
"""A split may round up a scalar length to this without an overflow."""


def with_edge_cases(original: Func, scheduled: Func) -> Func:
    """Returns a function that runs ``scheduled`` where it is proved, and ``original`` elsewhere.

    The result has no loop of constant extent zero, so that lowering need not expect one.
    """
    if size_variables(original) or integer_scalars(original):
        scheduled = _with_parameters_of(original, scheduled)
    if any(map(has_no_iterations, ir.collect(original.body, tirx.For))):
        original, scheduled = _without_empty_loops(original), _without_empty_loops(scheduled)
    lengths, on_scalars = assumed_lengths(scheduled), _limits_on_scalars(original, scheduled)
    on_scalars += [test for var in lengths for test in (_is_positive(var), var <= _MAX_LENGTH)]
    conditions = [*on_scalars, *map(_is_positive, _assumed_positive(original))]
    if conditions and not scheduled.same_as(original):
        # The scheduled loops then need no checks, which would keep them from being vectorized.
        followed = {*size_variables(original), *lengths}
        conditions += [
            test for test in size_constraints(original) if ir.variables(test) <= followed
        ]
    if not conditions:
        return scheduled
    is_proved = ir.all_of(conditions)
    edge = _edge_function(original, tirx.Not(is_proved), can_wrap=bool(on_scalars))
    names = UniqueNames(str(buffer.name) for buffer in buffers_of(scheduled))
    added = {
        buffer: ir.new_buffer(names.take(str(buffer.name)), buffer.shape, ir.dtype_of(buffer))
        for buffer in ir.temporaries(edge)
    }
    edge_body = redirect_all(
        edge.body.block.body, {old: BufferView(new) for old, new in added.items()}
    )
    edge_body = finish_blocks(edge_body, map(ir.name_of, ir.blocks_in(scheduled.body)))
    edge_nests = [nest for nest in ir.statements_of(edge_body) if ir.blocks_in(nest)]

    def merged(root: Stmt) -> Stmt:
        nests = [ir.guarded([is_proved], nest) for nest in ir.statements_of(root.block.body)]
        buffers = [*root.block.alloc_buffers, *added.values()]
        return ir.replace_block(
            root, body=ir.sequence([*nests, *edge_nests]), alloc_buffers=buffers
        )

    result = scheduled.with_body(merged(scheduled.body)).with_attr(HAS_EDGE_CASES, True)
    if TENSORIZED_BODY in scheduled.attrs:
        return result.with_attr(TENSORIZED_BODY, merged(scheduled.attrs[TENSORIZED_BODY]))
    return result


def _with_parameters_of(original: Func, scheduled: Func) -> Func:
    """A function that came from another process or from the cache has variables of its own."""
    if all(old.same_as(new) for old, new in zip(scheduled.params, original.params, strict=True)):
        return scheduled
    ours, theirs = ([*size_variables(f), *integer_scalars(f)] for f in (original, scheduled))
    func = ir.substitute(scheduled, dict(zip(theirs, ours, strict=True)))
    params = dict(zip(func.params, original.params, strict=True))
    return ir.rewrite(func, tirx.Var, lambda var: params.get(var, var))


def _without_empty_loops(func: Func) -> Func:
    body = ir.transform(func.body.block.body, lambda s: None if has_no_iterations(s) else s)
    return ir.with_root(func, body)


def _is_positive(size: Expr) -> Expr:
    return tirx.GT(size, ir.cast(0, ir.dtype_of(size)))


def _reduces_over_sizes(stmt: Stmt, sizes: set[Var]) -> bool:
    """Whether a statement is a reduction loop whose extent follows from the sizes alone."""
    if not isinstance(stmt, tirx.For):
        return False
    return set() < ir.variables(stmt.extent) <= sizes and initial_values(stmt) is not None


def _assumed_positive(func: Func) -> list[Expr]:
    """Returns the sizes, and the extents of the reductions that they may leave with no terms."""
    found = size_variables(func)
    sizes = set(found)
    for loop in ir.collect(func.body, tirx.For) if sizes else ():
        if _reduces_over_sizes(loop, sizes) and not any(ir.same(loop.extent, x) for x in found):
            found.append(loop.extent)
    return found


def _edge_function(original: Func, condition: Expr, can_wrap: bool) -> Func:
    """Returns the function that runs ``original`` in order, but only if the condition holds.

    Loading found that outputs and temporaries are written before they are read, which may not hold
    here. Those start from zero, so that a result never depends on what was in memory.
    """
    sizes = set(size_variables(original))

    def in_order(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, tirx.For):
            return stmt
        loop = ir.loop(stmt.loop_var, stmt.extent, stmt.body)
        if not _reduces_over_sizes(loop, sizes):
            return loop
        return ir.sequence([ir.guarded([loop.extent <= 0], initial_values(loop)), loop])

    def as_function(body: Stmt | None) -> Func:
        nests = [] if body is None else ir.statements_of(finish_blocks(body))
        func = ir.with_root(original, ir.sequence(ir.guarded([condition], n) for n in nests))
        return func.with_attr(HAS_EDGE_CASES, True)

    edge = as_function(ir.with_fresh_variables(ir.transform(original.body.block.body, in_order)))
    assumed, actual = Dataflow(original), Dataflow(edge)
    idle = {s.store for s in actual.statements if not can_wrap and not actual.ever_runs(s)}
    idle -= {s.store for s in actual.statements if actual.ever_runs(s)}
    fills = [
        _zero_fill(buffer)
        for buffer in assumed.written
        if (can_wrap or actual.first_unwritten_read(buffer))
        and (buffer not in assumed.arguments or role_of(buffer, assumed) == "output")
    ]
    kept = ir.transform(edge.body.block.body, lambda stmt: None if stmt in idle else stmt)
    nests = [] if kept is None else [nest.then_case for nest in ir.statements_of(kept)]
    return as_function(ir.sequence([*fills, *nests]))


def _zero_fill(buffer: Buffer) -> Stmt:
    loops = [(tirx.Var(f"i{n}", ir.dtype_of(size)), size) for n, size in enumerate(buffer.shape)]
    axes = [ir.new_axis(tirx.Var(f"v{var.name}", ir.dtype_of(var)), size) for var, size in loops]
    store = tirx.BufferStore(buffer, ir.cast(0, ir.dtype_of(buffer)), [axis.var for axis in axes])
    return ir.grid(loops, ir.new_block("zero", axes, [var for var, _ in loops], store))


def _limits_on_scalars(*functions: Func) -> list[Expr]:
    """Returns conditions on the scalars under which the arithmetic that isl sees cannot wrap."""
    sizes = set(size_variables(functions[0]))
    scalars = [var for var in integer_scalars(functions[0]) if var not in sizes]
    limits: dict[Var, int] = {}
    for func in functions if scalars else ():
        for expr in _analysed_expressions(func, set(scalars)):
            _gain(expr, set(scalars), limits)
    return [
        compare(var, ir.cast(sign * limits[var], ir.dtype_of(var)))
        for var in scalars
        if var in limits and limits[var] < 2 ** (var.ty.dtype.bits - 1)
        for compare, sign in ((tirx.GE, -1), (tirx.LE, 1))
    ]


def _analysed_expressions(func: Func, scalars: Collection[Var]) -> Iterator[Expr]:
    """Yields the expressions that decide which stores run, and which written elements they use."""
    written = {store.buffer for store in ir.collect(func.body, tirx.BufferStore)}
    for *_, stmt in ir.walk(func.body):
        if isinstance(stmt, tirx.For):
            yield stmt.extent
        elif isinstance(stmt, tirx.IfThenElse):
            yield stmt.condition
        elif isinstance(stmt, ir.BlockRealize):
            yield from (stmt.predicate, *stmt.iter_values)
    for access in ir.accesses(func.body):
        if ir.buffer_of(access) in written:
            yield from (index for index in access.indices if not _is_offset(index, scalars))
    for choice in ir.collect(func.body, (ir.Call, tirx.Select, tirx.And, tirx.Or)):
        if isinstance(choice, tirx.And | tirx.Or) or ir.select_operands(choice):
            condition, *sides = ir.operands(choice)
            if ir.uses(sides, written):
                yield condition


def _is_offset(index: Expr, scalars: Collection[Var]) -> bool:
    """Whether an index is like ``position + i``, which cannot wrap into its buffer's range."""
    size = as_size(index, lambda var: "scalar" if var in scalars else "loop")
    if not isinstance(size, Size) or any(not isinstance(term, str) for term, _ in size.terms):
        return False
    uses = [var for var in ir.collect(index, tirx.Var) if var in scalars]
    return len(uses) == 1 and ("scalar", 1) in size.terms and not ir.collect(index, tirx.Cast)


def _gain(expr: Expr, scalars: Collection[Var], limits: dict[Var, int]) -> int:
    """Returns by how much an affine expression can multiply the magnitude of the scalars.

    It lowers their ``limits`` so that they use at most half the range of any of its values.
    """
    if isinstance(expr, ir.Load) or not ir.uses(expr, scalars):
        return 0
    if isinstance(expr, tirx.Var):
        return 1
    gains = [_gain(operand, scalars, limits) for operand in ir.operands(expr)]
    if ir.dtype_of(expr) not in ("int32", "int64") or ir.collect(expr, ir.Load):
        return 0
    if isinstance(expr, tirx.Min | tirx.Max | tirx.FloorDiv | tirx.FloorMod):
        return max(gains)
    if isinstance(expr, tirx.Mul):
        gain = max(gains) * abs(ir.constant_int(expr.a) or ir.constant_int(expr.b) or 0)
    else:
        gain = sum(gains) if isinstance(expr, tirx.Add | tirx.Sub | tirx.Cast) else 0
    limit = 2 ** (expr.ty.dtype.bits - 2) // max(gain, 1)
    for var in ir.variables(expr) if gain else ():
        if var in scalars:
            limits[var] = min(limits.get(var, limit), limit)
    return gain
