"""Emitting lowered shaders into a dispatch plan, and working out what it needs of a device."""

import math
from collections.abc import Mapping
from dataclasses import replace

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Linear
from tilewright.programs.analysis.size_expressions import as_size
from tilewright.programs.dtypes import numpy_type
from tilewright.programs.ir import Buffer, Expr, Stmt, Var
from tilewright.programs.program import Program
from tilewright.programs.sizes import Extent, apply_operator

from ..passes.tails import is_straight_line
from ..staging import Routine
from .codegen.emitter import emit, narrow_buffers, target_version
from .codegen.memory import LANES
from .profile import MatrixShape, Profile
from .runtime.arrays import padded_size
from .runtime.dispatch_plan import SAFE_ITERATIONS, DispatchPlan, Pipeline
from .shader import AXES, LoweredShaders, Shader, bytes_of, extent_of, extents


def _workgroup_bytes(buffer: Buffer, is_narrow: bool) -> int:
    """Return a buffer's size in workgroup memory, rounded up to whole vectors."""
    elements = -(-int(buffer.shape[0]) // LANES) * LANES
    return elements * max(numpy_type(ir.dtype_of(buffer)).itemsize, 1 if is_narrow else 4)


def _grid(shader: Shader) -> tuple[Extent, ...]:
    return tuple(extent_of(shader.groups[a][1]) if a in shader.groups else 1 for a in AXES)


def _least(extent: Extent) -> int:
    """What is symbolic meets the device's limits, or is checked against them, in each call."""
    return extent if isinstance(extent, int) else 1


def _limits_needed(shader: Shader, profile: Profile) -> dict[str, int]:
    """Return how much a shader uses of each device limit, under the keys of a profile."""
    needs = {"invocations": math.prod(extents(shader.threads))}
    for axis, threads, groups in zip(AXES, extents(shader.threads), _grid(shader), strict=True):
        needs |= {f"workgroup_{axis}": threads, f"groups_{axis}": _least(groups)}
    shared = (buffer for buffer, space in shader.spaces.items() if space == "workgroup")
    narrow = narrow_buffers(shader, profile)
    needs["shared_bytes"] = sum(_workgroup_bytes(buffer, buffer in narrow) for buffer in shared)
    for space in ("storage", "uniform"):
        sizes = [
            padded_size(_least(bytes_of(b))) for b, own in shader.bindings.items() if own == space
        ]
        needs[f"{space}_bytes"], needs[f"{space}_buffers"] = max(sizes, default=0), len(sizes)
    return needs


def _upper_bound(extent: Expr, shader: Shader, counts: Mapping[Var, Extent]) -> Extent:
    """Return a bound on a loop's extent. ``counts`` has one for each variable of an outer loop."""
    form = shader.ranges.linear(extent)
    if (highest := shader.ranges.bounds(form)[1]) <= SAFE_ITERATIONS:
        return max(highest, 0)
    total: Extent = form.offset
    for term, factor in form.terms.items():
        expr = Linear({term: 1}).expr()
        sizes = {var for var, value in shader.push_constants.items() if value == extent_of(var)}
        if ir.variables(expr) <= sizes and (size := as_size(expr)) is not None:
            total += size * factor
        else:
            known = [counts.get(var, 1) for var in ir.variables(expr)]
            total += sum(known, 0) * max(factor, 0)
    return apply_operator("max", total, 0)


def _loop_iterations(stmt: Stmt, shader: Shader, counts: Mapping[Var, Extent]) -> Extent:
    """Return a bound on the iterations of all the loops that one invocation runs in a statement.

    Unrolled loops add none of their own. A loop whose trip count depends on data, as that of a
    ``while`` does, is assumed to run its body once.
    """
    if not isinstance(stmt, tirx.For):
        return sum((_loop_iterations(child, shader, counts) for child in ir.children(stmt)), 0)
    trip_count = (
        1 if ir.collect(stmt.extent, ir.Load) else _upper_bound(stmt.extent, shader, counts)
    )
    inside = _loop_iterations(stmt.body, shader, {**counts, stmt.loop_var: trip_count})
    return trip_count * (inside + int(not is_straight_line(stmt)))


def loop_iterations(shader: Shader) -> Extent:
    groups = {var: extent_of(count) for var, count in shader.groups.values()}
    return _loop_iterations(shader.body, shader, {**shader.push_constants, **groups})


def build_plan(
    program: Program | Routine, lowered: LoweredShaders, profile: Profile
) -> DispatchPlan:
    """Emit each shader. The plan's ``needs`` is the smallest profile that can run them all."""
    numbers = {buffer: n for n, buffer in enumerate([*lowered.buffers, lowered.status])}
    pipelines, limits, features, matrices = [], dict[str, int](), set[str](), set[MatrixShape]()
    for shader in lowered.shaders:
        code, new_features, new_matrices = emit(shader, profile)
        bindings = tuple((numbers[buffer], space) for buffer, space in shader.bindings.items())
        pipelines.append(Pipeline(code, bindings, _grid(shader)))
        features, matrices = features | new_features, matrices | new_matrices
        limits = {
            key: max(n, limits.get(key, 0)) for key, n in _limits_needed(shader, profile).items()
        }
    needs = replace(
        profile,
        name=program.name,
        spirv_version=target_version(profile, bool(matrices)),
        features=tuple(sorted(features)),
        matrices=tuple(sorted(matrices)),
        limits=limits,
    )
    temporaries = tuple(map(bytes_of, lowered.buffers[len(program.arguments) :]))
    return DispatchPlan(
        program.name,
        program.arguments,
        temporaries,
        tuple(pipelines),
        tuple(lowered.dispatches),
        needs,
        tuple(lowered.errors),
    )
