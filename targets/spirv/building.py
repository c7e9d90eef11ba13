"""Emitting lowered shaders into a dispatch plan, and working out what it needs of a device."""

import math
from dataclasses import replace

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.ir import Buffer, Stmt
from tilewright.programs.program import Program

from ..passes.tails import is_straight_line
from ..staging import Routine
from .codegen.emitter import emit, target_version
from .codegen.memory import LANES
from .passes.storage_classes import local_bytes
from .profile import MatrixShape, Profile
from .runtime.arrays import padded_size
from .runtime.dispatch_plan import DispatchPlan, Pipeline
from .shader import AXES, LoweredShaders, Shader, bytes_of, extents


def _workgroup_bytes(buffer: Buffer) -> int:
    """Return a buffer's size in workgroup memory, rounded up to whole vectors."""
    return local_bytes(buffer, [-(-int(buffer.shape[0]) // LANES), LANES])


def _limits_needed(shader: Shader) -> dict[str, int]:
    """Return how much a shader uses of each device limit, under the keys of a profile."""
    needs = {"invocations": math.prod(extents(shader.threads))}
    for kind, axes in (("workgroup", shader.threads), ("groups", shader.groups)):
        needs |= {f"{kind}_{axis}": n for axis, n in zip(AXES, extents(axes), strict=True)}
    shared = (buffer for buffer, space in shader.spaces.items() if space == "workgroup")
    needs["shared_bytes"] = sum(map(_workgroup_bytes, shared))
    for space in ("storage", "uniform"):
        sizes = [padded_size(bytes_of(b)) for b, own in shader.bindings.items() if own == space]
        needs[f"{space}_bytes"], needs[f"{space}_buffers"] = max(sizes, default=0), len(sizes)
    return needs


def _loop_iterations(stmt: Stmt, ranges: Ranges) -> int:
    """Return a bound on the iterations of all the loops that one invocation runs in a statement.

    Unrolled loops add none of their own. A loop whose trip count depends on data, as that of a
    ``while`` does, is assumed to run its body once.
    """
    inside = sum(_loop_iterations(child, ranges) for child in ir.children(stmt))
    if not isinstance(stmt, tirx.For):
        return inside
    is_bounded = not ir.collect(stmt.extent, ir.Load)
    trip_count = ranges.bounds(ranges.linear(stmt.extent))[1] if is_bounded else 1
    return trip_count * (inside + (not is_straight_line(stmt)))


def max_loop_iterations(lowered: LoweredShaders) -> int:
    """Return the most loop iterations that an invocation of any of the shaders runs."""
    return max((_loop_iterations(s.body, s.ranges) for s in lowered.shaders), default=0)


def build_plan(
    program: Program | Routine, lowered: LoweredShaders, profile: Profile
) -> DispatchPlan:
    """Emit each shader. The plan's ``needs`` is the smallest profile that can run them all."""
    numbers = {buffer: n for n, buffer in enumerate([*lowered.buffers, lowered.status])}
    pipelines, limits, features, matrices = [], dict[str, int](), set[str](), set[MatrixShape]()
    for shader in lowered.shaders:
        code, new_features, new_matrices = emit(shader, profile)
        bindings = tuple((numbers[buffer], space) for buffer, space in shader.bindings.items())
        pipelines.append(Pipeline(code, bindings, extents(shader.groups)))
        features, matrices = features | new_features, matrices | new_matrices
        limits = {key: max(n, limits.get(key, 0)) for key, n in _limits_needed(shader).items()}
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
