"""The knobs, the mappings and the steps of stages that share one dispatch.

Rows lie along y in every stage, and x takes what is left of a row: its columns, or its terms. So
the same thread has the same elements in each stage, and keeps them in registers if the row is
short enough to be *held* in unrolled code. Any other buffer between two stages is in shared memory
if it fits, and else in storage, with a copy for each workgroup.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright.cost_model.gpu.mappings import (
    ACROSS_THREADS,
    BANKS,
    IN_REGISTERS,
    IN_SHARED,
    IN_STORAGE,
    IN_THREAD,
    VECTOR,
    Mappings,
    SharedDispatch,
    padded,
    registers_of,
    staged_bytes,
)
from tilewright.cost_model.loop_nest import Operand, ceildiv
from tilewright.primitives.core.cursor import leaf_blocks
from tilewright.primitives.schedule import Schedule, scheduled_func
from tilewright.programs.dtypes import Array
from tilewright.targets.spirv.passes.storage_classes import MAX_DEFAULT_SHARED_BYTES
from tilewright.targets.spirv.profile import Profile

from ..base import Knob
from ..staged_space import KnobReader
from ..stages import Stage
from .building import map_to_threads
from .limits import (
    MAX_TILE_INSTRUCTIONS,
    POWERS_OF_TWO,
    ceil_pow2,
    epilogue_length,
    floor_pow2,
    instance_length,
    smallest,
)
from .loops import bind_workgroups
from .mapping import unroll_knob, unrolled_terms
from .row_groups import Cut, RowGroup, reads_of, writes_of
from .staging import StagingRule

_MAX_HELD = 64
"""The elements of one buffer that a thread may keep in registers."""
_ROUNDING_BYTES = 32
"""Each array in shared memory may grow by this much, to whole vectors."""


class _Member:
    """One stage, as it is inside the shared loops."""

    def __init__(
        self, stage: Stage, cuts: Sequence[Cut], rows: int, profile: Profile, local: Collection[str]
    ) -> None:
        self.stage, self.cuts, self.y_axis = stage, cuts, rows
        self.staging = StagingRule(stage, profile, local)
        self._tiles = {axis: length for axis, length in cuts if length > 1}
        self.shared_axes = {axis for axis, length in cuts if length == 1}
        spatial = [axis for axis in stage.spatial_axes if axis not in self.shared_axes]
        self.reduces = stage.is_one_update and bool({*stage.reduction_axes} - self.shared_axes)
        is_across = self.reduces and not spatial and stage.extents[-1] > 1
        self.mode = ACROSS_THREADS if is_across else IN_THREAD
        self.x_axis = len(stage.extents) - 1 if is_across else max(spatial, default=-1)
        self.is_product = self.reduces and not is_across

    def lengths(self, extents: Sequence[int]) -> tuple[int, ...]:
        return tuple(self._tiles.get(axis, extent) for axis, extent in enumerate(extents))

    @property
    def width(self) -> int:
        return self.lengths(self.stage.extents_in_focus)[self.x_axis] if self.x_axis >= 0 else 1

    def is_fixed(self, axis: int) -> bool:
        return axis < 0 or axis in self._tiles or not self.stage.is_symbolic[axis]

    def own_axes(self, operand: Operand) -> list[int]:
        """Returns the axes along which one row has several elements of an operand."""
        axes = np.flatnonzero(operand.uses & (np.array(self.stage.extents) > 1)).tolist()
        return [axis for axis in axes if axis not in self.shared_axes]

    def follows_x(self, operand: Operand) -> bool:
        """Whether each thread uses just the elements of its own columns."""
        is_plain = not operand.is_irregular.any() and not operand.lowest.any()
        return (
            is_plain
            and self.own_axes(operand) == [self.x_axis]
            and operand.strides[self.x_axis] == 1
        )


@dataclass(frozen=True)
class _LocalBuffer:
    """A temporary that no other dispatch uses."""

    users: Sequence[int]
    row_length: float
    """Its elements for one row, with any padding. It is infinite if that is symbolic."""
    itemsize: int
    may_be_held: bool
    is_padded: bool


@dataclass(frozen=True)
class GroupMappings:
    members: list[Mappings]
    spaces: dict[str, Array]
    shared_bytes: Array
    held_registers: Array


class RowGroupMapper:
    """The last member has the knobs that all share, and each product has some of its own."""

    def __init__(
        self, group: RowGroup, stages: Sequence[Stage], profile: Profile, visible: Collection[str]
    ) -> None:
        """``visible`` names the buffers that anything but these stages uses."""
        self.group, self._profile = group, profile
        written = {
            o.buffer: (k, o) for k, n in enumerate(group.members) for o in writes_of(stages[n])
        }
        self._members = [
            _Member(stages[n], group.cuts(n), group.rows[n].axis, profile, written)
            for n in group.members
        ]
        self._length = max(
            max(instance_length(x.stage), epilogue_length(x.stage)) for x in self._members
        )
        self._local: dict[str, _LocalBuffer] = {}
        for name, (writer, store) in written.items():
            if name not in visible and (found := self._describe_buffer(writer, store)):
                self._local[name] = found

    def _describe_buffer(self, writer: int, store: Operand) -> _LocalBuffer | None:
        loads = [
            (n, operand)
            for n, member in enumerate(self._members)
            for operand in reads_of(member.stage)
            if operand.buffer == store.buffer and n != writer
        ]
        if not loads:
            return None
        uses, member = [(writer, store), *loads], self._members[writer]
        axes, lengths = member.own_axes(store), member.lengths(member.stage.extents)
        length = math.prod(lengths[axis] if member.is_fixed(axis) else math.inf for axis in axes)
        tile = self.group.tiles.get(self.group.members[writer])
        is_read_later = any(self.group.members[n] not in self.group.tiles for n, _ in loads)
        if tile and store.uses[tile.axis] and is_read_later:
            length *= -(-member.stage.extents[tile.axis] // tile.length)
        # The threads of a product read different rows at once, which must lie in different banks.
        is_padded = (
            len(axes) == 1
            and math.isfinite(length)
            and any(self._members[n].is_product for n, _ in loads)
        )
        length = float(padded(int(length), BANKS, VECTOR)) if is_padded else length
        is_alike = len({self._members[n].width for n, _ in uses}) == 1
        may_be_held = is_alike and all(self._members[n].follows_x(operand) for n, operand in uses)
        return _LocalBuffer(
            [n for n, _ in uses], length, max(store.itemsize, 4), may_be_held, is_padded
        )

    def knobs(self, number: int) -> list[Knob]:
        """Returns the knobs of a member, by its number in the structure."""
        member, knobs = self._members[self.group.members.index(number)], []
        if member.is_product:
            knobs += [unroll_knob(self._profile), *member.staging.knobs()]
        if number == self.group.members[-1]:
            knobs += [
                Knob("threads along rows", POWERS_OF_TWO),
                Knob("threads across rows", POWERS_OF_TWO[:7]),
                Knob("rows of a thread", POWERS_OF_TWO[:4]),
                Knob("vector", POWERS_OF_TWO[:3]),
                Knob("hold rows", (0, 1)),
            ]
        return knobs

    def _columns(
        self, member: _Member, holds: Array, threads_x: Array, vector: Array, rows: Array
    ) -> tuple[Array, Array]:
        """Returns a thread's columns, and whether they cover the row."""
        count = (
            ceil_pow2(member.width / (threads_x * vector))
            if member.is_product
            else ceildiv(member.width, threads_x * vector)
        )
        most = min(_MAX_HELD, MAX_TILE_INSTRUCTIONS / self._length)
        is_held = (count == 1) | (holds & (rows * vector * count <= most))
        is_held &= member.is_fixed(member.x_axis)
        return np.where(is_held, count, 1) * vector, is_held

    def _block_of_rows(self, knob: KnobReader) -> tuple[Array, Array, Array, Array]:
        """Returns the threads along x and y, the width of a vector, and the rows of a thread."""
        limits, last = self._profile.limits, self._members[-1]
        widest, height = (
            max(x.width for x in self._members),
            last.stage.extents_in_focus[last.y_axis],
        )
        most = floor_pow2(MAX_TILE_INSTRUCTIONS / self._length)
        vector = smallest(knob("vector", 1), ceil_pow2(widest), most)
        max_x = floor_pow2(min(limits["invocations"], limits["workgroup_x"]))
        threads_x = smallest(knob("threads along rows", 1), ceil_pow2(widest / vector), max_x)
        rows = smallest(knob("rows of a thread", 1), ceil_pow2(height), most // vector)
        max_y = floor_pow2(np.minimum(limits["invocations"] // threads_x, limits["workgroup_y"]))
        threads_y = smallest(knob("threads across rows", 1), ceil_pow2(height / rows), max_y)
        return threads_x, threads_y, vector, rows

    def mappings(self, knobs: Sequence[KnobReader]) -> GroupMappings:
        """``knobs`` has a reader for each member."""
        threads_x, threads_y, vector, rows = self._block_of_rows(knobs[-1])
        holds, ones = knobs[-1]("hold rows", 0) == 1, np.ones_like(rows)
        columns, held = zip(
            *(self._columns(x, holds, threads_x, vector, rows) for x in self._members), strict=True
        )
        spaces, per_row, registers = {}, 0.0 * ones, 0 * ones
        room = self._profile.limits["shared_bytes"] - _ROUNDING_BYTES * 2 * len(self._members)
        for member in (member for member in self._members if member.mode == ACROSS_THREADS):
            per_row += threads_x * max(member.stage.operands[-1].itemsize, 4)
        for name, buffer in sorted(self._local.items(), key=lambda item: item[1].row_length):
            is_held = buffer.may_be_held & np.all([held[n] for n in buffer.users], axis=0)
            size = buffer.row_length * buffer.itemsize
            fits = (per_row + size <= room) | (size <= MAX_DEFAULT_SHARED_BYTES)
            spaces[name] = np.select([is_held, fits], [IN_REGISTERS, IN_SHARED], IN_STORAGE)
            per_row += np.where(spaces[name] == IN_SHARED, size, 0)
            registers = np.maximum(
                registers, is_held * columns[buffer.users[0]] * buffer.itemsize // 4
            )
        most = floor_pow2(room / np.maximum(per_row, 1))
        rows = np.minimum(rows, most)
        threads_y = np.minimum(threads_y, most // rows)
        shared, members = (per_row * rows * threads_y).astype(np.int64), []
        for member, knob, own in zip(self._members, knobs, columns, strict=True):
            has_x, stage = member.x_axis >= 0, member.stage
            m = Mappings.direct(
                stage,
                mode=member.mode * ones,
                x_axis=member.x_axis * ones,
                y_axis=member.y_axis * ones,
                threads_x=threads_x,
                threads_y=threads_y,
                columns=own if has_x else ones,
                rows=rows,
                unroll=unrolled_terms(knob, stage, self._profile, rows * own)
                if member.is_product
                else ones,
            )
            m = replace(m, width_x=vector if has_x else ones)
            members.append(
                member.staging.decide(knob, m, room - shared) if member.is_product and has_x else m
            )
            shared = shared + staged_bytes(stage, members[-1])
        return GroupMappings(members, spaces, shared, registers * rows)

    def dispatches(
        self, mapped: GroupMappings, sized: Sequence[Stage], subgroup: int
    ) -> list[SharedDispatch]:
        """Returns what each member has around it. ``sized`` has the members at the call's sizes."""
        last, extents = self._members[-1], sized[-1].extents
        batch = (loop[self.group.members[-1]] for loop in self.group.batch)
        groups = ceildiv(extents[last.y_axis], mapped.members[-1].tile_y) * 1.0
        groups *= math.prod(-(-extents[axis] // length) for axis, length in batch)
        own = [registers_of(s, m, subgroup) for s, m in zip(sized, mapped.members, strict=True)]
        registers, found, cached = np.max(own, axis=0) + mapped.held_registers, [], set[str]()
        for member, stage in zip(self._members, sized, strict=True):
            lengths = member.lengths(stage.extents)
            found.append(
                SharedDispatch(
                    groups,
                    lengths,
                    mapped.shared_bytes,
                    registers,
                    mapped.spaces,
                    {*cached},
                    member is last,
                )
            )
            cached |= {operand.buffer for operand in (*reads_of(stage), *writes_of(stage))}
        return found

    def _place_buffers(self, sch: Schedule, spaces: Mapping[str, Array]) -> None:
        for name, buffer in self._local.items():
            if spaces[name][0] == IN_SHARED and buffer.row_length > 1:
                blocks = leaf_blocks(scheduled_func(sch))
                writer = next(c.name for c in blocks if name in (str(b.name) for b in c.written))
                if buffer.is_padded:
                    sch.storage_align(writer, name, -2, BANKS, VECTOR)
                sch.set_scope(writer, name, "shared")

    def build(self, sch: Schedule, mapped: GroupMappings) -> None:
        pairs = zip(self._members, mapped.members, strict=True)
        outer = [map_to_threads(sch, member.stage, m, member.cuts) for member, m in pairs]
        depth, name = len(self.group.batch), self.group.members
        merged = sch.merge(*(loops[depth] for loops in outer))
        if tiles := [
            loops[-1] for n, loops in zip(name, outer, strict=True) if n in self.group.tiles
        ]:
            sch.merge(*tiles)
        loops = sch.get_loops(sch.get_child_blocks(merged)[0])
        bind_workgroups(sch, loops[: depth + 1], self._profile)
        self._place_buffers(sch, mapped.spaces)
