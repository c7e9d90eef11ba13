"""The steps of all ranks at once: what each computes, and the boxes that move between them.

Gathers, halos and reshardings are all one step: each rank fetches the box that it needs from
those that hold its cells.
"""

import math
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np
from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.footprints import INDEPENDENT, REDUCES, BufferFootprint, Footprint
from tilewright.programs.grid_axes import Axes, GridAxis
from tilewright.programs.signature import Argument

from .mapping import Cuts, Spread, cut_further, layouts_for, touched
from .regions import Array, RankGrid, Regions, shape_of

OWN_START, NEUTRAL_START, NO_START = range(3)
"""How a rank begins a reduction: from its ``init``, from the identity, or from what is there."""
_UFUNCS = {
    tirx.Add: "add",
    tirx.Mul: "multiply",
    tirx.Max: "maximum",
    tirx.Min: "minimum",
    tirx.And: "logical_and",
    tirx.Or: "logical_or",
    tirx.BitwiseAnd: "bitwise_and",
    tirx.BitwiseOr: "bitwise_or",
    tirx.BitwiseXor: "bitwise_xor",
}


@dataclass(eq=False)
class Slot:
    """An array on each rank, for one box of a buffer."""

    name: str
    dtype: str
    boxes: Regions
    is_argument: bool = False
    home: "Slot | None" = None
    """The argument in which it may lie, to save the last copy."""


@dataclass(frozen=True, eq=False)
class Layer:
    """Current values of a buffer, in boxes that do not overlap along some axes of the grid."""

    slot: Slot
    boxes: Regions
    axes: Axes
    """The ranks along these are a team, and each team has all the values."""


@dataclass(frozen=True, eq=False)
class Move:
    source: Layer
    target: Slot
    wanted: Regions
    may_share: bool = False
    """Whether a rank that holds all that it wants may use that in place."""
    combine: str | None = None
    """The NumPy function that joins partial results, where the source's boxes do overlap."""


@dataclass(frozen=True)
class Arrival:
    """Waits for a move, which began where it stands itself."""

    move: Move


@dataclass(frozen=True, eq=False)
class Neutral:
    """Fills a slot with a reduction's identity, on some ranks."""

    slot: Slot
    ranks: Array
    value: float


@dataclass(frozen=True, eq=False)
class Compute:
    """Nests that run as one kernel."""

    nests: tuple[Footprint, ...]
    ranges: tuple[Regions, ...]
    slots: dict[str, Slot]
    scratch: dict[str, Slot]
    """Buffers that live only within the kernel."""
    starts: Array

    @property
    def operations(self) -> Array:
        pairs = zip(self.nests, self.ranges, strict=True)
        return np.asarray(sum(n.operations / math.prod(n.extents) * r.volumes for n, r in pairs))


Step: TypeAlias = Move | Arrival | Neutral | Compute


@dataclass
class _Group:
    """Successive nests between which nothing has to move."""

    members: list[tuple[Footprint, Spread, Regions]] = field(default_factory=list)
    reach: dict[str, Regions] = field(default_factory=dict)
    written: dict[str, tuple[Regions, Axes]] = field(default_factory=dict)
    first_uses: dict[str, BufferFootprint] = field(default_factory=dict)

    def admits(self, nest: Footprint, ranges: Regions, axes: Axes) -> bool:
        for name in nest.uses.keys() & self.reach.keys():
            use, earlier = nest.uses[name], self.reach[name]
            reach = touched(use, ranges)
            if name not in self.written:
                if (earlier.joined(reach).volumes > earlier.volumes + reach.volumes).any():
                    return False
                continue
            boxes, own_axes = self.written[name]
            if not boxes.hold(reach) or (
                use.writes
                and not (touched(use, ranges, True).hold(boxes) and set(axes) == set(own_axes))
            ):
                return False
        return True

    def add(self, nest: Footprint, spread: Spread, ranges: Regions, axes: Axes) -> None:
        self.members.append((nest, spread, ranges))
        for name, use in nest.uses.items():
            reach = touched(use, ranges)
            self.reach[name] = self.reach.get(name, reach).joined(reach)
            self.first_uses.setdefault(name, use)
            if use.writes:
                self.written.setdefault(name, (touched(use, ranges, True), axes))


class GlobalPlan:
    def __init__(
        self,
        arguments: Sequence[Argument],
        nests: Sequence[Footprint],
        spreads: Sequence[Spread],
        pinned: Mapping[str, Cuts],
        grid: RankGrid,
    ) -> None:
        self.grid, self.steps = grid, list[Step]()
        self.layouts = layouts_for(arguments, nests, spreads, pinned, grid)
        self.arguments: dict[str, Slot] = {}
        self._layers: dict[str, list[Layer]] = {}
        """For each buffer, oldest first. A later one hides the cells that it has."""
        buffers = [argument for argument in arguments if argument.role != "scalar"]
        for argument in buffers:
            name, cuts = argument.name, self.layouts[argument.name]
            boxes = grid.shares(argument.shape or (1,), cuts)  # type: ignore[arg-type]
            slot = self.arguments[name] = Slot(name, argument.dtype, boxes, is_argument=True)
            if argument.role != "output":
                self._layers[name] = [Layer(slot, boxes, sum(cuts, ()))]
        group = _Group()
        for n, (nest, spread) in enumerate(zip(nests, spreads, strict=True)):
            ranges, axes = grid.shares(nest.extents, spread.cuts), spread.axes(nest)
            is_alone = spread.panels > 1 or any(
                grid.size(a) > 1 for a in spread.axes(nest, REDUCES)
            )
            if is_alone or not group.admits(nest, ranges, axes):
                self._run_together(group, nests[n:])
                group = _Group()
            if is_alone:
                self._run_reduction(nest, spread, ranges)
            else:
                group.add(nest, spread, ranges, axes)
        self._run_together(group, ())
        for argument in (a for a in buffers if a.is_written):
            slot, layers = self.arguments[argument.name], self._layers.get(argument.name, [])
            if argument.role == "output" and len(layers) == 1:
                layers[0].slot.home = slot
            self._now(list(self._moves(slot, slot.boxes, may_share=False)))

    @property
    def computes(self) -> list[Compute]:
        return [step for step in self.steps if isinstance(step, Compute)]

    @property
    def operations(self) -> Array:
        """Of each rank."""
        return np.asarray(sum(compute.operations for compute in self.computes))

    def _in_order(self, slots: dict[str, Slot]) -> dict[str, Slot]:
        """Arguments keep their order, so that a share has the records of a program like it."""
        return {name: slots[name] for name in self.arguments if name in slots} | slots

    def _moves(self, slot: Slot, wanted: Regions, may_share: bool = True) -> Iterator[Move]:
        layers = self._layers.get(slot.name, [])
        for layer in (layer for layer in layers if layer.slot is not slot):
            source = yield from self._first_rounds(layer, wanted)
            yield Move(source, slot, wanted, may_share and len(layers) == 1)

    def _first_rounds(self, layer: Layer, wanted: Regions) -> Generator[Move, None, Layer]:
        """Neighbours pool their boxes until few enough hold what a rank wants."""
        grid, axes = self.grid, list(self.grid.in_rounds(layer.axes))
        for axis in axes[::-1]:
            if wanted.volumes.max() <= grid.most_peers * layer.boxes.volumes.max():
                break
            pooled = grid.joined_along(layer.boxes, axis)
            if pooled is not None and wanted.hold(pooled):
                axes.remove(axis)
                slot = Slot(layer.slot.name, layer.slot.dtype, pooled)
                yield Move(replace(layer, axes=(axis,)), slot, pooled)
                layer = Layer(slot, pooled, tuple(axes))
        return layer

    def _now(self, moves: Sequence[Move]) -> None:
        waits = self._begin(moves)
        self.steps += waits

    def _begin(self, moves: Sequence[Move]) -> list[Arrival]:
        """Gives the waits that are left. Moves of one buffer take turns, in their order."""
        waits: dict[str, Arrival] = {}
        for move in moves:
            self.steps += filter(None, [waits.pop(move.target.name, None), move])
            waits[move.target.name] = Arrival(move)
        return list(waits.values())

    def _publish(self, layer: Layer) -> None:
        if not layer.boxes.exist.any():
            return
        hull = layer.boxes.hull
        volume = layer.boxes.volumes[self.grid.teams(layer.axes) == 0].sum()
        is_solid = volume == math.prod(shape_of(hull))
        older = [
            old
            for old in self._layers.get(layer.slot.name, [])
            if not (is_solid and old.boxes.within(hull).hold(old.boxes))
        ]
        self._layers[layer.slot.name] = [*older, layer]

    def _run_together(self, group: _Group, later: Sequence[Footprint]) -> None:
        lasting = {*self.arguments, *self._layers, *(name for n in later for name in n.uses)}
        if lasting.isdisjoint(group.written):
            return
        slots, scratch, moves = dict[str, Slot](), dict[str, Slot](), list[Move]()
        for name, boxes in group.reach.items():
            use = group.first_uses[name]
            slot = (slots if name in lasting else scratch)[name] = Slot(name, use.dtype, boxes)
            moves += [] if use.overwrites else self._moves(slot, boxes)
        self._now(moves)
        nests, _, ranges = zip(*group.members, strict=True)
        starts = np.full(self.grid.count, OWN_START)
        self.steps.append(Compute(nests, ranges, self._in_order(slots), scratch, starts))
        for name in (name for name in group.written if name in slots):
            self._publish(Layer(slots[name], *group.written[name]))

    def _panels(self, nest: Footprint, spread: Spread, ranges: Regions) -> list[Regions]:
        """Each rank starts at another panel, its own if it has one, so no holder is swamped."""
        if spread.streamed is None:
            return [ranges]
        count = min(spread.panels, int(ranges.sizes[ranges.exist, spread.streamed].min()))
        turn = np.zeros(self.grid.count, np.int64)
        for axes, role in zip(spread.cuts, nest.roles, strict=True):
            shares = count
            for axis in (
                axes if role == INDEPENDENT and (nest.is_plain or not nest.has_init) else ()
            ):
                turn += self.grid.places(axis) * shares // self.grid.size(axis)
                shares //= self.grid.size(axis)
        return [ranges.cut(spread.streamed, count, (turn + n) % count) for n in range(count)]

    def _run_reduction(self, nest: Footprint, spread: Spread, ranges: Regions) -> None:
        """In panels, or shared among ranks. Only the first of those counts the initial value."""
        assert nest.update is not None
        grid, sharing = self.grid, spread.axes(nest, REDUCES)
        result = next(use for use in nest.uses.values() if use.writes)
        is_first, cells = grid.teams(sharing) == grid.ranks, touched(result, ranges, True)
        partial = Slot(result.name, result.dtype, touched(result, ranges))
        if not result.overwrites:
            self._now(list(self._moves(partial, partial.boxes.only(is_first))))
            self.steps.append(Neutral(partial, ~is_first, _number(nest.update.identity)))
        starts = np.where(is_first, OWN_START, NEUTRAL_START if result.overwrites else NO_START)
        rounds = []
        for panel in self._panels(nest, spread, ranges):
            slots, moves = {result.name: partial}, list[Move]()
            for use in (use for use in nest.uses.values() if use is not result):
                boxes = touched(use, panel).only((starts == OWN_START) | (not use.is_only_initial))
                slots[use.name] = Slot(use.name, use.dtype, boxes)
                moves += self._moves(slots[use.name], boxes)
            rounds.append((moves, Compute((nest,), (panel,), self._in_order(slots), {}, starts)))
            starts = np.full(grid.count, NO_START)
        waits = None
        for n, (moves, compute) in enumerate(rounds, 1):
            waits = self._begin(moves) if waits is None else waits
            self.steps += waits
            waits = self._begin(rounds[n][0]) if spread.overlaps and n < len(rounds) else None
            self.steps.append(compute)
        total = self._combined(Layer(partial, cells, sharing), _UFUNCS[nest.update.operator])
        self._publish(replace(total, axes=spread.axes(nest)))

    def _combined(self, partial: Layer, combine: str) -> Layer:
        """Each of the ranks that share a reduction ends with one piece of its result."""
        grid, axes = self.grid, self.grid.in_rounds(partial.axes)
        first = grid.teams(axes)
        boxes = Regions(partial.boxes.low[first], partial.boxes.high[first])
        for axis in axes:
            boxes = grid.cut(boxes, cut_further(boxes.sizes[0].tolist(), (axis,), grid, ()))
            slot = Slot(partial.slot.name, partial.slot.dtype, boxes)
            self._now([Move(replace(partial, axes=(axis,)), slot, boxes, combine=combine)])
            partial = Layer(slot, boxes.only(self._has_terms(partial, axis)), axes)
        return partial

    def _has_terms(self, partial: Layer, axis: GridAxis) -> Array:
        """With more ranks than steps, all those along an axis may have had none."""
        teams = self.grid.teams([axis])
        return np.asarray(np.bincount(teams, partial.boxes.exist)[teams] > 0)


def _number(identity: ir.Expr) -> float:
    if isinstance(identity, tirx.FloatImm | tirx.IntImm):
        return identity.value
    # All bits are set: the identity of a bitwise and, or the largest uint64.
    dtype = ir.dtype_of(identity)
    return int(np.iinfo(dtype).max) if dtype.startswith("u") else -1
