"""Fitting each dispatch into the storage bindings that a device has, which may be only four.

The temporaries of a crowded dispatch move into an *arena*, which takes one binding for them all. If
that is not enough, its smallest arguments are copied into the arena by dispatches of their own.

Before, with a limit of four::

    dispatch(X, scale, shift, mean, variance, Y)

After::

    dispatch(scale, arena)                  # copies scale
    dispatch(X, shift, arena, Y)            # the arena holds mean, variance and the copy
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.dtypes import numpy_type
from tilewright.programs.ir import Buffer, Var
from tilewright.programs.size_ranges.extents import nominal_value
from tilewright.programs.sizes import Extent

from ..profile import Profile
from ..runtime.arrays import SIZE_MULTIPLE
from ..runtime.dispatch_plan import MAX_SIZE
from ..shader import Shader, bytes_of, extent_of, written_buffers

_COPYING_THREADS, _MAX_COPYING_GROUPS = 64, 4096


def _in_storage(shader: Shader) -> list[Buffer]:
    return [buffer for buffer, space in shader.spaces.items() if space == "storage"]


def _nominal_bytes(flat: Buffer) -> int:
    return nominal_value(bytes_of(flat))


def _copying_shader(source: Buffer, target: Buffer, status: Buffer) -> Shader:
    ranges, count = Ranges(), extent_of(source.shape[0])
    groups = min(max(-(-nominal_value(count) // _COPYING_THREADS), 1), _MAX_COPYING_GROUPS)
    names = "group", "thread_x", "turn", "size"
    group, thread, turn, size = (tirx.Var(name, "int32") for name in names)
    ranges.bind(size, MAX_SIZE + 1)
    rounds = size // (groups * _COPYING_THREADS) + 1
    for var, extent in ((group, groups), (thread, _COPYING_THREADS), (turn, rounds)):
        ranges.bind(var, extent)
    at = (turn * groups + group) * _COPYING_THREADS + thread
    copy = ir.guarded([at < size], tirx.BufferStore(target, tirx.BufferLoad(source, [at]), [at]))
    return Shader(
        body=ir.loop(turn, rounds, copy),
        ranges=ranges,
        groups={"x": (group, groups)},
        threads={"x": (thread, _COPYING_THREADS)},
        push_constants={size: count},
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
    movable.sort(key=lambda b: (b in arguments, _nominal_bytes(b) * (1 + (b in written))))
    return movable[: len(bound) + 1 - limit]


def _arena_for(buffers: Sequence[Buffer]) -> tuple[Buffer, dict[Buffer, Extent]]:
    """Return the arena and the offsets. Those of buffers with a constant size are constant."""
    offsets, blocks = {}, ir.integer(0, "int64")
    for buffer in sorted(buffers, key=lambda buffer: ir.constant_int(buffer.shape[0]) is None):
        offsets[buffer] = extent_of(blocks) * SIZE_MULTIPLE
        per_block = SIZE_MULTIPLE // numpy_type(ir.dtype_of(buffer)).itemsize
        blocks += (tirx.max(ir.cast(buffer.shape[0], "int64"), 1) + (per_block - 1)) // per_block
    return ir.new_buffer("arena", [blocks * (SIZE_MULTIPLE // 4)], "uint32"), offsets


def _placed(shader: Shader, arena: Buffer, offsets: Mapping[Buffer, Extent]) -> Shader:
    places, constants = dict[Buffer, tuple[Buffer, int | Var]](), dict(shader.push_constants)
    for buffer in (buffer for buffer in shader.spaces if buffer in offsets):
        if isinstance(offset := offsets[buffer], int):
            places[buffer] = arena, offset
        else:
            places[buffer] = arena, (var := tirx.Var("offset", "int32"))
            constants[var] = offset
    return replace(shader, places=places, push_constants=constants)


def share_bindings(
    shaders: Sequence[Shader], buffers: Sequence[Buffer], argument_count: int, profile: Profile
) -> tuple[list[list[Shader]], list[Buffer]]:
    """Return for each shader those that replace it within the limit, and the buffers to bind."""
    arguments, limit = set(buffers[:argument_count]), profile.limits["storage_buffers"]
    packed: dict[Buffer, None] = {}
    copies: list[dict[Buffer, Buffer]] = []
    for shader in shaders:
        moved = _moved(shader, packed, arguments, limit)
        packed |= dict.fromkeys(buffer for buffer in moved if buffer not in arguments)
        twins = (ir.new_buffer(b.name, b.shape, ir.dtype_of(b)) for b in moved)
        copies.append({b: twin for b, twin in zip(moved, twins, strict=True) if b in arguments})
    if not packed and not any(copies):
        return [[shader] for shader in shaders], list(buffers)
    arena, offsets = _arena_for([*packed, *(twin for own in copies for twin in own.values())])
    runs = []
    for shader, own in zip(shaders, copies, strict=True):
        written, place = (
            written_buffers(shader.body),
            partial(_placed, arena=arena, offsets=offsets),
        )
        # A written argument is copied in as well, since the shader may leave some of it alone.
        before = [_copying_shader(buffer, twin, shader.status) for buffer, twin in own.items()]
        after = [_copying_shader(own[b], b, shader.status) for b in own if b in written]
        own_shader = _placed(shader, arena, offsets | {b: offsets[twin] for b, twin in own.items()})
        runs.append([*map(place, before), own_shader, *map(place, after)])
    return runs, [*(buffer for buffer in buffers if buffer not in packed), arena]
