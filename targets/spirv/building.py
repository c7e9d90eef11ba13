"""From a scheduled function to a plan, with what it needs of a device."""

import math
from dataclasses import replace

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.dtypes import numpy_type
from tilewright.programs.ir import Buffer, Stmt
from tilewright.programs.program import Program

from ..passes.tails import is_static
from .codegen.emitter import emit
from .codegen.memory import LANES
from .codegen.values import register_type
from .lowering import LoweredShaders
from .profile import Profile
from .runtime.arrays import padded
from .runtime.dispatch_plan import DispatchPlan, Pipeline
from .shader import AXES, Shader, extents


def _bytes(buffer: Buffer) -> int:
    return int(buffer.shape[0]) * numpy_type(ir.dtype_of(buffer)).itemsize


def workgroup_bytes(elements: int, dtype: str) -> int:
    return -(-elements // LANES) * LANES * max(numpy_type(register_type(dtype)).itemsize, 4)


def _limits_needed(shader: Shader) -> dict[str, int]:
    def within(space: str) -> list[Buffer]:
        return [buffer for buffer, own in shader.spaces.items() if own == space]

    needs = {"invocations": math.prod(extents(shader.threads))}
    for kind, axes in (("workgroup", shader.threads), ("groups", shader.groups)):
        needs |= {f"{kind}_{axis}": n for axis, n in zip(AXES, extents(axes), strict=True)}
    needs["shared_bytes"] = sum(
        workgroup_bytes(int(b.shape[0]), ir.dtype_of(b)) for b in within("workgroup")
    )
    for space in ("storage", "uniform"):
        needs[f"{space}_bytes"] = padded(max(map(_bytes, within(space)), default=0))
        needs[f"{space}_buffers"] = len(within(space))
    return needs


def _iterations(stmt: Stmt, ranges: Ranges) -> int:
    """The most that one invocation's loops make in all. A ``while`` counts as one."""
    inside = sum(_iterations(child, ranges) for child in ir.children(stmt))
    if not isinstance(stmt, tirx.For):
        return inside
    is_known = not ir.collect(stmt.extent, ir.Load)
    trips = ranges.bounds(ranges.linear(stmt.extent))[1] if is_known else 1
    return trips * (inside + (not is_static(stmt)))


def most_iterations(lowered: LoweredShaders) -> int:
    return max(_iterations(shader.body, shader.ranges) for shader in lowered.shaders)


def plan_of(program: Program, lowered: LoweredShaders, profile: Profile) -> DispatchPlan:
    numbers = {buffer: n for n, buffer in enumerate(lowered.buffers)}
    pipelines, features, limits, matrices = (
        [],
        set[str](),
        dict[str, int](),
        set[tuple[object, ...]](),
    )
    for shader in lowered.shaders:
        code, used, shapes = emit(shader, profile)
        bindings = tuple((numbers[buffer], shader.spaces[buffer]) for buffer in shader.bindings)
        pipelines.append(Pipeline(code, bindings, extents(shader.groups)))
        features, matrices = features | used, matrices | shapes
        limits = {key: max(n, limits.get(key, 0)) for key, n in _limits_needed(shader).items()}
    needs = replace(
        profile,
        name=program.name,
        spirv_version=min(profile.spirv_version, (1, 3)),
        features=tuple(sorted(features)),
        matrices=tuple(sorted(matrices)),
        limits=limits,
    )
    temporaries = tuple(map(_bytes, lowered.buffers[len(program.arguments) :]))
    return DispatchPlan(
        program.name,
        program.arguments,
        temporaries,
        tuple(pipelines),
        tuple(lowered.dispatches),
        needs,
    )
