"""Lowering a scheduled function to shaders, and to the order in which the host dispatches them.

Each top-level loop nest becomes one shader. Serial loops around ``blockIdx`` loops run on the host,
which passes their variables as push constants.

Before::

    for i in range(5):
        for b in thread_binding(9, "blockIdx.x"):
            for t in thread_binding(32, "threadIdx.x"):
                Y[i + 1, b * 32 + t] = Y[i, b * 32 + t] + 1

After, as a shader that is dispatched for i = 0 to 4, on 9 workgroups of 32 invocations::

    Y[(i + 1) * 288 + b * 32 + thread_x] = Y[i * 288 + b * 32 + thread_x] + 1
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.dataflow import Dataflow
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.errors import TargetError
from tilewright.programs.ir import Buffer, Expr, Func, Loop, Stmt, Var
from tilewright.programs.lowering.block_lowering import (
    TENSORIZED_BODY,
    compact_buffer,
    flatten_accesses,
    lower_blocks,
)
from tilewright.programs.lowering.wrapping import with_wrapping_hidden

from ..passes.bounds_checks import with_bounds_checks
from .passes.bindings import share_bindings
from .passes.cross_thread_reduction import CrossThreadReducer
from .passes.storage_classes import StorageAllocator
from .passes.unrolled_code import limit_unrolling, simplify_loops
from .passes.workgroups import (
    ThreadLowering,
    branches_of,
    is_group_loop,
    is_thread_loop,
    legalize_threads,
)
from .profile import Profile
from .runtime.dispatch_plan import Dispatch
from .shader import COOPERATIVE_MATRIX, Axes, LoweredShaders, Shader, is_guard, is_matrix_loop

_MAX_DISPATCHES = 20_000


@dataclass(frozen=True, eq=False)
class _ShaderNest:
    """A loop nest that becomes one shader, with the serial loops that the host runs around it."""

    body: Stmt
    host_loops: tuple[Loop, ...]


def _unless_empty(stmt: Stmt) -> Stmt | None:
    """Drop a loop that has no iterations, since no workgroup or register tile can be empty."""
    extent = ir.constant_int(stmt.extent) if isinstance(stmt, tirx.For) else None
    return None if extent is not None and extent <= 0 else stmt


def _has_group_loops(stmt: Stmt) -> bool:
    return any(map(is_group_loop, ir.collect(stmt, tirx.For)))


def _shader_nests(
    stmt: Stmt, host_loops: tuple[Loop, ...] = (), guards: tuple[Expr, ...] = ()
) -> Iterator[_ShaderNest]:
    """Split a statement into the nests that become shaders. Guards around them move inside."""
    is_plain_loop = isinstance(stmt, tirx.For) and stmt.kind != ir.THREAD_BINDING
    if isinstance(stmt, tirx.SeqStmt):
        for part in stmt.seq:
            yield from _shader_nests(part, host_loops, guards)
    elif isinstance(stmt, tirx.Evaluate):
        return
    elif is_plain_loop and _has_group_loops(stmt) and ir.constant_int(stmt.extent):
        yield from _shader_nests(stmt.body, (*host_loops, stmt), guards)
    elif (
        isinstance(stmt, tirx.IfThenElse)
        and _has_group_loops(stmt)
        and not ir.collect(stmt.condition, ir.Load)
    ):
        for case, test in branches_of(stmt):
            yield from _shader_nests(case, host_loops, (*guards, test))
    else:
        yield _ShaderNest(ir.guarded(guards, stmt), host_loops)


def _dispatch_order(nests: Sequence[_ShaderNest]) -> list[Dispatch]:
    """Return every dispatch in the order in which it runs, by unrolling the host's loops."""
    count = sum(math.prod(int(loop.extent) for loop in nest.host_loops) for nest in nests)
    if count > _MAX_DISPATCHES:
        raise TargetError(
            f"the schedule needs {count:,} dispatches, and the limit is {_MAX_DISPATCHES:,}. "
            "Move its blockIdx loops outside its serial ones."
        )

    def unroll(numbers: list[int], values: tuple[int, ...]) -> Iterator[Dispatch]:
        """Yield the dispatches of some nests, given the values of their outermost host loops."""
        while numbers:
            loops = nests[numbers[0]].host_loops[len(values) :]
            inside = [
                n for n in numbers if loops and any(map(loops[0].same_as, nests[n].host_loops))
            ]
            if not inside:
                yield numbers[0], values
            for value in range(int(loops[0].extent) if loops else 0):
                yield from unroll(inside, (*values, value))
            numbers = numbers[len(inside) or 1 :]

    return list(unroll(list(range(len(nests))), ()))


def _strip_group_loops(stmt: Stmt, groups: dict[str, tuple[Var, int]], profile: Profile) -> Stmt:
    """Return a nest without its ``blockIdx`` loops, and enter those in ``groups``.

    In a nest that has none, an outermost parallel loop serves as ``blockIdx.x``.
    """
    if isinstance(stmt, tirx.For):
        extent = ir.constant_int(stmt.extent) or 0
        is_parallel = stmt.kind == ir.PARALLEL and not groups and not _has_group_loops(stmt)
        axis = "x" if is_parallel and extent <= profile.limits["groups_x"] else ""
        axis = ir.thread_axis(stmt)[-1] if is_group_loop(stmt) else axis
        if axis and extent and axis not in groups:
            groups[axis] = stmt.loop_var, extent
            return _strip_group_loops(stmt.body, groups, profile)
    if not _has_group_loops(stmt):
        return stmt
    if is_guard(stmt) or (
        isinstance(stmt, tirx.For)
        and not is_group_loop(stmt)
        and (is_thread_loop(stmt) or ir.constant_int(stmt.extent) == 1)
    ):
        return ir.map_children(stmt, lambda child: _strip_group_loops(child, groups, profile))
    loop = next(filter(is_group_loop, reversed(ir.collect(stmt, tirx.For))))
    raise TargetError(
        f"loop {loop.loop_var.name} is bound to {ir.thread_axis(loop)}, and workgroups cannot wait "
        "for each other. Make the blockIdx loops outermost, with constant extents, one per axis."
    )


def _thread_axes(body: Stmt, ranges: Ranges, profile: Profile) -> Axes:
    """Return an id for each thread axis. Its extent is that of the longest loop bound to it."""
    loops, sizes = ir.collect(body, tirx.For), dict[str, int]()
    for loop in filter(is_thread_loop, loops):
        axis = ir.thread_axis(loop)[-1]
        sizes[axis] = max(sizes.get(axis, 1), int(loop.extent))
    if any(map(is_matrix_loop, loops)):
        # Cooperative matrices need whole subgroups.
        sizes["x"] = -(-sizes.get("x", 1) // profile.subgroup_size) * profile.subgroup_size
    axes = {axis: (tirx.Var(f"thread_{axis}", "int32"), size) for axis, size in sizes.items()}
    for var, size in axes.values():
        ranges.bind(var, size)
    return axes


def _flat_buffer(buffer: Buffer) -> Buffer:
    """Return a one-dimensional buffer for a buffer's elements, or for one scalar argument."""
    shape = buffer.shape if tirx.is_buffer_var(buffer) else ()
    return ir.new_buffer(buffer.name, [math.prod(map(int, shape))], ir.dtype_of(buffer))


def lower(func: Func, profile: Profile) -> LoweredShaders:
    """Return a function's shaders. Raise ``TargetError`` if one of its nests cannot be one."""
    if TENSORIZED_BODY in func.attrs:
        raise TargetError(
            f"tensor intrinsics run on the CPU alone. Annotate a loop with {COOPERATIVE_MATRIX!r}."
        )
    dataflow, ranges = Dataflow(func), Ranges()
    code = lower_blocks(with_wrapping_hidden(func.body, func), ranges, {}) or ir.no_op()
    checked = with_bounds_checks(ir.transform(code, _unless_empty) or ir.no_op(), func, ranges)
    status = checked.status
    nests = list(_shader_nests(limit_unrolling(checked.body, set(func.params))))
    allocator = StorageAllocator(func, dataflow, ranges, [nest.body for nest in nests])
    reducer = CrossThreadReducer(dataflow, ranges, profile, allocator)
    flat = {param: _flat_buffer(param) for param in func.params}
    bound_buffers, shaders = list(flat.values()), []
    flat[status] = status
    for nest in nests:
        groups: dict[str, tuple[Var, int]] = {}
        body = _strip_group_loops(nest.body, groups, profile)
        cooperative = allocator.cooperative_buffers(body)
        body = reducer.rewrite(legalize_threads(body, cooperative))
        allocations, body = allocator.allocate(body, nest.host_loops, groups, cooperative)
        spaces, double_buffered = {}, {}
        for buffer, allocation in allocations.items():
            if allocation.window is not None:
                body, shrunk = compact_buffer(
                    body, buffer, allocation.window, ranges, allocation.copies
                )
                flat[buffer] = flat[shrunk] = _flat_buffer(shrunk)
            elif buffer not in flat:
                flat[buffer] = _flat_buffer(buffer)
            spaces[flat[buffer]] = allocation.space
            double_buffered[flat[buffer]] = allocation.double_buffer_var
            if allocation.space == "storage" and flat[buffer] not in {*bound_buffers, status}:
                bound_buffers.append(flat[buffer])
        scalars = {
            p: flat[p] for p in func.params if not tirx.is_buffer_var(p) and ir.uses(body, {p})
        }
        spaces.update(dict.fromkeys(scalars.values(), "storage"))
        body = simplify_loops(flatten_accesses(body, flat, ranges), ranges)
        threads = _thread_axes(body, ranges, profile)
        cooperative = {flat[buffer] for buffer in cooperative}
        body = ThreadLowering(threads, spaces, cooperative, double_buffered, status).lower(body)
        speculative = {
            flat[b] for b, allocation in allocations.items() if allocation.is_speculative
        }
        shaders.append(
            Shader(
                body,
                ranges,
                groups,
                threads,
                [loop.loop_var for loop in nest.host_loops],
                spaces,
                scalars,
                speculative,
                status,
            )
        )
    lowered = LoweredShaders(bound_buffers, shaders, _dispatch_order(nests), status, checked.errors)
    return share_bindings(lowered, len(func.params), profile)
