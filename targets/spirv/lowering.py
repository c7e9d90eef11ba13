"""From a scheduled function to shaders, and the order in which the host dispatches them.

Each nest at the top is a dispatch. Serial loops around ``blockIdx`` loops run on the host.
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
    IMPLEMENTATION,
    flatten,
    lower_blocks,
    shrink,
)

from .passes.cross_thread_reduction import Folder
from .passes.storage_classes import Placer
from .passes.unrolled_code import straighten
from .passes.workgroups import is_group_loop, is_thread_loop, settle_threads, spread
from .profile import Profile
from .shader import MATRIX, Shader

MOST_DISPATCHES = 20_000


@dataclass(frozen=True)
class LoweredShaders:
    buffers: list[Buffer]
    """Flat: one for each argument, and then the temporaries in storage memory."""
    shaders: list[Shader]
    dispatches: list[tuple[int, tuple[int, ...]]]
    """A shader's number, and the values of its constants."""


@dataclass(frozen=True, eq=False)
class _Nest:
    body: Stmt
    hosts: tuple[Loop, ...]


def _has_groups(stmt: Stmt) -> bool:
    return any(map(is_group_loop, ir.collect(stmt, tirx.For)))


def _nests(
    stmt: Stmt, hosts: tuple[Loop, ...] = (), tests: tuple[Expr, ...] = ()
) -> Iterator[_Nest]:
    is_plain_loop = isinstance(stmt, tirx.For) and stmt.kind != ir.THREAD_BINDING
    if isinstance(stmt, tirx.SeqStmt):
        for part in stmt.seq:
            yield from _nests(part, hosts, tests)
    elif is_plain_loop and _has_groups(stmt) and ir.constant_int(stmt.extent):
        yield from _nests(stmt.body, (*hosts, stmt), tests)
    elif (
        isinstance(stmt, tirx.IfThenElse)
        and _has_groups(stmt)
        and not ir.collect(stmt.condition, ir.Load)
    ):
        for side, test in zip(
            ir.children(stmt), (stmt.condition, tirx.Not(stmt.condition)), strict=False
        ):
            yield from _nests(side, hosts, (*tests, test))
    else:
        yield _Nest(ir.guarded(tests, stmt), hosts)


def _in_order(nests: Sequence[_Nest]) -> list[tuple[int, tuple[int, ...]]]:
    count = sum(math.prod(int(loop.extent) for loop in nest.hosts) for nest in nests)
    if count > MOST_DISPATCHES:
        raise TargetError(
            f"the schedule needs {count:,} dispatches, and the limit is {MOST_DISPATCHES:,}. "
            "Move its blockIdx loops outside its serial ones."
        )

    def run(numbers: list[int], values: tuple[int, ...]) -> Iterator[tuple[int, tuple[int, ...]]]:
        while numbers:
            hosts = nests[numbers[0]].hosts[len(values) :]
            inside = [n for n in numbers if hosts and any(map(hosts[0].same_as, nests[n].hosts))]
            if not inside:
                yield numbers[0], values
            for value in range(int(hosts[0].extent) if hosts else 0):
                yield from run(inside, (*values, value))
            numbers = numbers[len(inside) or 1 :]

    return list(run(list(range(len(nests))), ()))


def _without_groups(stmt: Stmt, groups: dict[str, tuple[Var, int]], profile: Profile) -> Stmt:
    """Take out the outermost ``blockIdx`` loops, and list them. A parallel loop serves as one."""
    if isinstance(stmt, tirx.For):
        extent = ir.constant_int(stmt.extent) or 0
        is_parallel = stmt.kind == ir.PARALLEL and not groups and not _has_groups(stmt)
        axis = "x" if is_parallel and extent <= profile.limits["groups_x"] else ""
        axis = ir.thread_axis(stmt)[-1] if is_group_loop(stmt) else axis
        if axis and extent and axis not in groups:
            groups[axis] = stmt.loop_var, extent
            return _without_groups(stmt.body, groups, profile)
    if not _has_groups(stmt):
        return stmt
    is_test = isinstance(stmt, tirx.IfThenElse) and stmt.else_case is None
    if is_test or (
        isinstance(stmt, tirx.For)
        and not is_group_loop(stmt)
        and (is_thread_loop(stmt) or ir.constant_int(stmt.extent) == 1)
    ):
        return ir.map_children(stmt, lambda child: _without_groups(child, groups, profile))
    loop = next(filter(is_group_loop, reversed(ir.collect(stmt, tirx.For))))
    raise TargetError(
        f"loop {loop.loop_var.name} is bound to {ir.thread_axis(loop)}, and workgroups cannot wait "
        "for each other. Make the blockIdx loops the outermost, of constant extents, one an axis."
    )


def _thread_axes(body: Stmt, ranges: Ranges, profile: Profile) -> dict[str, tuple[Var, int]]:
    loops, sizes = ir.collect(body, tirx.For), dict[str, int]()
    for loop in filter(is_thread_loop, loops):
        axis = ir.thread_axis(loop)[-1]
        sizes[axis] = max(sizes.get(axis, 1), int(loop.extent))
    if any(MATRIX in loop.annotations for loop in loops):
        sizes["x"] = -(-sizes.get("x", 1) // profile.subgroup_size) * profile.subgroup_size
    axes = {axis: (tirx.Var(f"thread_{axis}", "int32"), size) for axis, size in sizes.items()}
    for var, size in axes.values():
        ranges.bind(var, size)
    return axes


def _flat(buffer: Buffer) -> Buffer:
    shape = buffer.shape if tirx.is_buffer_var(buffer) else ()
    return ir.new_buffer(buffer.name, [math.prod(map(int, shape))], ir.dtype_of(buffer))


def lower(func: Func, profile: Profile) -> LoweredShaders:
    if IMPLEMENTATION in func.attrs:
        raise TargetError(
            f"tensor intrinsics run on the CPU alone. Annotate a loop with {MATRIX!r}."
        )
    dataflow, ranges = Dataflow(func), Ranges()
    opened = lower_blocks(func.body, ranges, {}) or ir.no_op()
    nests = list(_nests(opened))
    placer = Placer(func, dataflow, ranges, [nest.body for nest in nests])
    flat = {param: _flat(param) for param in func.params}
    shared = list(flat.values())
    shaders = []
    for nest in nests:
        groups: dict[str, tuple[Var, int]] = {}
        body = _without_groups(nest.body, groups, profile)
        uniform = placer.uniform_buffers(body)
        folder = Folder(dataflow, ranges, profile, placer)
        body = folder.fold(settle_threads(body, uniform))
        places, body = placer.place(body, nest.hosts, list(groups.values()), uniform)
        spaces = {}
        for buffer, place in places.items():
            if place.window is not None:
                body, small = shrink(body, buffer, place.window, ranges, place.copies)
                flat[buffer] = flat[small] = _flat(small)
            elif buffer not in flat:
                flat[buffer] = _flat(buffer)
            spaces[flat[buffer]] = place.space
            if place.space == "storage" and flat[buffer] not in set(shared):
                shared.append(flat[buffer])
        scalars = {
            p: flat[p] for p in func.params if not tirx.is_buffer_var(p) and ir.uses(body, {p})
        }
        spaces.update(dict.fromkeys(scalars.values(), "storage"))
        body = straighten(flatten(body, flat, ranges), ranges)
        threads = _thread_axes(body, ranges, profile)
        doubled = {
            flat[b]: place.doubled_at for b, place in places.items() if place.doubled_at is not None
        }
        body = spread(body, threads, spaces, {flat[b] for b in uniform}, doubled)
        speculative = {flat[b] for b, place in places.items() if place.is_speculative}
        constants = [loop.loop_var for loop in nest.hosts]
        shaders.append(
            Shader(body, ranges, groups, threads, constants, spaces, scalars, speculative)
        )
    return LoweredShaders(shared, shaders, _in_order(nests))
