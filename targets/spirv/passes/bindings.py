"""Fitting each dispatch into the storage bindings that a device has, which may be only four.

The temporaries of a crowded dispatch move into an *arena*, which takes one binding for them all. If
that is not enough, its smallest arguments are copied into the arena by dispatches of their own.

Before, with a limit of four::

    dispatch(X, scale, shift, mean, variance, Y)

After::

    dispatch(scale, arena)                  # copies scale
    dispatch(X, shift, arena, Y)            # the arena holds mean, variance and the copy
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.ir import Buffer

from ..profile import Profile
from ..runtime.arrays import padded_size
from ..shader import LoweredShaders, Shader, bytes_of, written_buffers

_COPYING_THREADS, _MAX_COPYING_GROUPS = 64, 4096


def _in_storage(shader: Shader) -> list[Buffer]:
    return [buffer for buffer, space in shader.spaces.items() if space == "storage"]


def _copying_shader(source: Buffer, target: Buffer, status: Buffer) -> Shader:
    size, ranges = int(source.shape[0]), Ranges()
    groups = min(max(-(-size // _COPYING_THREADS), 1), _MAX_COPYING_GROUPS)
    rounds = max(-(-size // (groups * _COPYING_THREADS)), 1)
    group, thread, turn = (tirx.Var(name, "int32") for name in ("group", "thread_x", "turn"))
    for var, extent in ((group, groups), (thread, _COPYING_THREADS), (turn, rounds)):
        ranges.bind(var, extent)
    at = (turn * groups + group) * _COPYING_THREADS + thread
    copy = ir.guarded([at < size], tirx.BufferStore(target, tirx.BufferLoad(source, [at]), [at]))
    return Shader(
        body=ir.loop(turn, rounds, copy),
        ranges=ranges,
        groups={"x": (group, groups)},
        threads={"x": (thread, _COPYING_THREADS)},
        push_constants=[],
        spaces={source: "storage", target: "storage"},
        scalars={},
        speculative=set(),
        status=status,
    )


def _moved(
    shader: Shader, packed: Collection[Buffer], arguments: Collection[Buffer], limit: int
) -> list[Buffer]:
    """Return the buffers that must join the arena for a shader: temporaries, and the smallest."""
    bound = [buffer for buffer in _in_storage(shader) if buffer not in packed]
    has_arena = len(bound) < len(_in_storage(shader))
    if len(bound) + has_arena <= limit:
        return []
    written = written_buffers(shader.body)
    movable = [buffer for buffer in bound if not buffer.same_as(shader.status)]
    movable.sort(key=lambda b: (b in arguments, bytes_of(b) * (1 + (b in written))))
    return movable[: len(bound) + 1 - limit]


def _arena_for(buffers: Sequence[Buffer]) -> tuple[Buffer, dict[Buffer, int]]:
    offsets, size = {}, 0
    for buffer in buffers:
        offsets[buffer], size = size, size + padded_size(bytes_of(buffer))
    return ir.new_buffer("arena", [size // 4], "uint32"), offsets


def share_bindings(
    lowered: LoweredShaders, argument_count: int, profile: Profile
) -> LoweredShaders:
    """Return shaders that are within the profile's limit on storage bindings."""
    arguments, limit = set(lowered.buffers[:argument_count]), profile.limits["storage_buffers"]
    packed: dict[Buffer, None] = {}
    copies: list[dict[Buffer, Buffer]] = []
    for shader in lowered.shaders:
        moved = _moved(shader, packed, arguments, limit)
        packed |= dict.fromkeys(buffer for buffer in moved if buffer not in arguments)
        twins = (ir.new_buffer(b.name, b.shape, ir.dtype_of(b)) for b in moved)
        copies.append({b: twin for b, twin in zip(moved, twins, strict=True) if b in arguments})
    if not packed and not any(copies):
        return lowered
    arena, offsets = _arena_for([*packed, *(twin for own in copies for twin in own.values())])
    places = {buffer: (arena, offset) for buffer, offset in offsets.items()}
    shaders: list[Shader] = []
    runs: list[tuple[range, int]] = []
    """For each old shader, the numbers of those that replace it, and its own among them."""
    for shader, own in zip(lowered.shaders, copies, strict=True):
        written, status, first = written_buffers(shader.body), lowered.status, len(shaders)
        # A written argument is copied in as well, since the shader may leave some of it alone.
        before = [_copying_shader(buffer, twin, status) for buffer, twin in own.items()]
        after = [_copying_shader(own[b], b, status) for b in own if b in written]
        shaders += [replace(copy, places=places) for copy in before]
        shaders.append(replace(shader, places=places | {b: places[own[b]] for b in own}))
        shaders += [replace(copy, places=places) for copy in after]
        runs.append((range(first, len(shaders)), first + len(before)))
    dispatches = [
        (new, constants if new == runs[old][1] else ())
        for old, constants in lowered.dispatches
        for new in runs[old][0]
    ]
    buffers = [*(buffer for buffer in lowered.buffers if buffer not in packed), arena]
    return replace(lowered, buffers=buffers, shaders=shaders, dispatches=dispatches)
