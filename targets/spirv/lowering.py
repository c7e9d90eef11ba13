"""Lowering a scheduled function to shaders, and to the order in which the host dispatches them.

Each top-level loop nest becomes one shader. Serial loops around ``blockIdx`` loops run on the host,
which passes their variables, and the sizes of the call, as push constants.

Before::

    for i in range(5):
        for b in thread_binding(9, "blockIdx.x"):
            for t in thread_binding(32, "threadIdx.x"):
                Y[i + 1, b * 32 + t] = Y[i, b * 32 + t] + 1

After, as a shader that is dispatched for i = 0 to 4, on 9 workgroups of 32 invocations::

    Y[(i + 1) * 288 + b * 32 + thread_x] = Y[i * 288 + b * 32 + thread_x] + 1
"""

import itertools
from collections.abc import Collection

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.dataflow import Dataflow
from tilewright.programs.analysis.linear import Ranges, reads_data
from tilewright.programs.errors import TargetError
from tilewright.programs.ir import Buffer, Expr, Func, Stmt, Var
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
from .passes.host_control import HostValues, ShaderNest, plan_steps
from .passes.pipelining import Pipeliner
from .passes.storage_classes import StorageAllocator
from .passes.unrolled_code import limit_unrolling, simplify_loops
from .passes.whole_tiles import WholeTiles
from .passes.workgroups import (
    ThreadLowering,
    has_group_loops,
    is_group_loop,
    is_thread_loop,
    legalize_threads,
)
from .profile import Profile
from .shader import (
    COOPERATIVE_MATRIX,
    FIRST_ERROR,
    SUBGROUP_COUNT,
    SUBGROUP_ID,
    Axes,
    LoweredShaders,
    Shader,
    flat_buffer,
    is_guard,
    is_matrix_loop,
    written_buffers,
)


def _unless_empty(stmt: Stmt) -> Stmt | None:
    """Drop a loop that has no iterations, since no workgroup or register tile can be empty."""
    extent = ir.constant_int(stmt.extent) if isinstance(stmt, tirx.For) else None
    return None if extent is not None and extent <= 0 else stmt


def _strip_group_loops(
    stmt: Stmt, groups: dict[str, tuple[Var, Expr]], host: HostValues, profile: Profile
) -> Stmt:
    """Return a nest without its ``blockIdx`` loops, and enter those in ``groups``.

    In a nest that has none, an outermost parallel loop serves as ``blockIdx.x``.
    """
    if isinstance(stmt, tirx.For):
        fits = (ir.constant_int(stmt.extent) or 0) <= profile.limits["groups_x"]
        is_parallel = stmt.kind == ir.PARALLEL and not groups and not has_group_loops(stmt)
        axis = ir.thread_axis(stmt)[-1] if is_group_loop(stmt) else "x" * (is_parallel and fits)
        if axis and axis not in groups and host.knows_extent(stmt.extent):
            groups[axis] = stmt.loop_var, stmt.extent
            return _strip_group_loops(stmt.body, groups, host, profile)
    if not has_group_loops(stmt):
        return stmt
    if is_guard(stmt) or (
        isinstance(stmt, tirx.For)
        and not is_group_loop(stmt)
        and (is_thread_loop(stmt) or ir.constant_int(stmt.extent) == 1)
    ):
        return ir.map_children(stmt, lambda child: _strip_group_loops(child, groups, host, profile))
    loop = next(filter(is_group_loop, reversed(ir.collect(stmt, tirx.For))))
    raise TargetError(
        f"loop {loop.loop_var.name} is bound to {ir.thread_axis(loop)}, and workgroups cannot wait "
        "for each other. Make the blockIdx loops outermost, one for each axis, with extents that "
        "are constant or follow from the sizes."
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


def _rejoined(code: Stmt, params: Collection[Buffer], ranges: Ranges) -> Stmt:
    """Turn ``i // 14 * 14 + i % 14`` into ``i`` where a temporary is read.

    An epilogue reads sums over merged axes that way, which would hide that a thread has only a few.
    """

    def rejoin(index: Expr) -> Expr:
        if not (ir.collect(index, tirx.FloorDiv) and ir.collect(index, tirx.FloorMod)):
            return index
        simple = index if reads_data(index) else ranges.analyzer.simplify(index)
        return index if ir.collect(simple, (tirx.FloorDiv, tirx.FloorMod)) else simple

    def move(load: ir.Load) -> Expr:
        if (buffer := ir.buffer_of(load)) in params:
            return load
        return tirx.BufferLoad(buffer, list(map(rejoin, ir.listed(load.indices))))

    return ir.rewrite(code, ir.Load, move)


def lower(func: Func, profile: Profile) -> LoweredShaders:
    """Return a function's shaders. Raise ``TargetError`` if one of its nests cannot be one."""
    if TENSORIZED_BODY in func.attrs:
        raise TargetError(
            f"tensor intrinsics run on the CPU alone. Annotate a loop with {COOPERATIVE_MATRIX!r}."
        )
    dataflow, ranges = Dataflow(func), Ranges()
    ranges.bind(SUBGROUP_ID, profile.limits["invocations"])
    ranges.bind(SUBGROUP_COUNT, profile.limits["invocations"], 1)
    host = HostValues(func, ranges)
    code = with_wrapping_hidden(host.with_lengths_as_sizes(), func)
    code = lower_blocks(code, ranges, {}) or ir.no_op()
    checked = with_bounds_checks(ir.transform(code, _unless_empty) or ir.no_op(), func, ranges)
    status = checked.status
    code = limit_unrolling(_rejoined(checked.body, params := set(func.params), ranges), params)
    nests = list(host.nests(code, ShaderNest(code)))
    allocator = StorageAllocator(func, dataflow, ranges, [nest.body for nest in nests])
    reducer = CrossThreadReducer(dataflow, ranges, profile, allocator)
    flat = {param: flat_buffer(param) for param in func.params}
    bound_buffers, shaders = list(flat.values()), []
    flat[status] = status
    for nest in nests:
        groups: dict[str, tuple[Var, Expr]] = {}
        body = _strip_group_loops(nest.body, groups, host, profile)
        cooperative = allocator.cooperative_buffers(body)
        body = reducer.rewrite(legalize_threads(body, cooperative))
        allocations, body = allocator.allocate(body, nest.host_loops, groups, cooperative)
        spaces, double_buffered = {}, {}
        for buffer, allocation in allocations.items():
            if allocation.window is not None:
                body, shrunk = compact_buffer(
                    body, buffer, allocation.window, ranges, allocation.copies
                )
                flat[buffer] = flat[shrunk] = flat_buffer(shrunk)
            elif buffer not in flat:
                flat[buffer] = flat_buffer(buffer)
            spaces[flat[buffer]] = allocation.space
            double_buffered[flat[buffer]] = allocation.double_buffer_var
            if allocation.space == "storage" and flat[buffer] not in {*bound_buffers, status}:
                bound_buffers.append(flat[buffer])
        body = simplify_loops(flatten_accesses(body, flat, ranges), ranges)
        pushed = {FIRST_ERROR: 0} if status in spaces else {}
        constants = {**pushed, **host.push_constants(nest, body)}
        used = ir.variables(body) - constants.keys()
        scalars = {p: flat[p] for p in func.params if not tirx.is_buffer_var(p) and p in used}
        spaces.update(dict.fromkeys(scalars.values(), "storage"))
        threads = _thread_axes(body, ranges, profile)
        cooperative = {flat[buffer] for buffer in cooperative}
        body = ThreadLowering(threads, spaces, cooperative, double_buffered, status).lower(body)
        speculative = {
            flat[b] for b, allocation in allocations.items() if allocation.is_speculative
        }
        body = Pipeliner(spaces, speculative, written_buffers(body)).rewrite(body)
        body = WholeTiles(ranges, [var for var, _ in threads.values()], spaces).rewrite(body)
        shaders.append(
            Shader(
                body,
                ranges,
                groups,
                threads,
                constants,
                spaces,
                scalars,
                speculative,
                status,
            )
        )
    runs, bound_buffers = share_bindings(shaders, bound_buffers, len(func.params), profile)
    numbers = itertools.count()
    steps = plan_steps(nests, [[(next(numbers), shader) for shader in run] for run in runs])
    shaders = [shader for run in runs for shader in run]
    return LoweredShaders(bound_buffers, shaders, steps, status, checked.errors)
