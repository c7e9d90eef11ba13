"""From the outline to one rank's steps, with the lifetime and the place of each of its arrays."""

from collections.abc import Sequence

import numpy as np

from ..runtime.operations import (
    Block,
    Copy,
    Fill,
    RankStep,
    Run,
    Script,
    Transfer,
    View,
    Wait,
    views_of,
)
from .global_plan import Arrival, Compute, GlobalPlan, Move, Neutral, Slot
from .regions import Box, Regions

_CACHE_LINE = 64


def _collective(move: Move) -> str:
    """The usual name for what a move does."""
    held, wanted = move.source.boxes, move.wanted
    if move.combine:
        return "reduce-scatter"
    common = Regions(np.maximum(held.low, wanted.low), np.minimum(held.high, wanted.high))
    if (wanted.volumes < 2 * common.volumes)[wanted.exist].all():
        return "halo exchange"
    if wanted.hold(held):
        return "all-gather"
    return "all-to-all" if (common.volumes > 0)[wanted.exist].all() else "shift"


class _Scripter:
    def __init__(self, outline: GlobalPlan, rank: int) -> None:
        self._rank, self._grid, self.steps = rank, outline.grid, list[RankStep]()
        self._blocks = {
            slot: Block(name, slot.dtype, slot.boxes[rank], is_argument=True)
            for name, slot in outline.arguments.items()
        }
        self.arguments = {slot.name: block for slot, block in self._blocks.items()}
        self._endings: dict[Move, list[RankStep]] = {}

    def _view(self, slot: Slot, box: Box | None = None) -> View:
        whole = slot.boxes[self._rank]
        if slot not in self._blocks and not (slot.home and self._share(slot, slot.home)):
            self._blocks[slot] = Block(slot.name, slot.dtype, whole)
        return View(self._blocks[slot], box or whole)

    def _share(self, slot: Slot, host: Slot) -> bool:
        view = self._view(host, slot.boxes[self._rank])
        if view.fits and view.is_contiguous:
            self._blocks[slot] = view.block
        return slot in self._blocks

    def _overlaps(self, move: Move, boxes: Regions, own: Regions) -> dict[int, Box]:
        """Where the boxes of the rank's team meet its own."""
        teams, common = self._grid.teams(move.source.axes), boxes.within(own[self._rank])
        peers = np.flatnonzero(common.exist & (teams == teams[self._rank]))
        return {peer: common[peer] for peer in peers.tolist()}

    def begin(self, move: Move) -> None:
        rank, source, target = self._rank, move.source.slot, move.target
        outgoing = self._overlaps(move, move.wanted, move.source.boxes)
        incoming = self._overlaps(move, move.source.boxes, move.wanted)
        outgoing.pop(rank, None)
        if move.may_share and incoming.get(rank) == target.boxes[rank]:
            self._share(target, source)
        packed: dict[Box, View] = {}
        for box in dict.fromkeys(outgoing.values()):
            packed[box] = view = self._view(source, box)
            if not view.is_contiguous:
                packed[box] = View(Block(source.name, source.dtype, box), box)
                self.steps.append(Copy(view, packed[box]))
        receives, copies = [], list[RankStep]()
        for n, (peer, box) in enumerate(incoming.items()):
            view = origin = self._view(target, box)
            combine = move.combine if n else None
            if peer == rank:
                origin = self._view(source, box)
            else:
                if combine or not view.is_contiguous:
                    origin = View(Block(target.name, target.dtype, box), box)
                receives.append((origin, peer))
            copies += [Copy(origin, view, combine)] * (origin != view)
        sends = tuple((packed[box], peer) for peer, box in outgoing.items())
        if sends or receives:
            self.steps.append(transfer := Transfer(_collective(move), sends, tuple(receives)))
            copies.insert(0, Wait(transfer))
        self._endings[move] = copies

    def end(self, move: Move) -> None:
        self.steps += self._endings.pop(move)

    def fill(self, step: Neutral) -> None:
        if step.ranks[self._rank] and step.slot.boxes.exist[self._rank]:
            self.steps.append(Fill(self._view(step.slot), step.value))

    def run(self, compute: Compute, number: int) -> None:
        rank = self._rank
        nests = [n for n, r in zip(compute.nests, compute.ranges, strict=True) if r.exist[rank]]
        if any(use.writes and use.name in compute.slots for n in nests for use in n.uses.values()):
            views = tuple(self._view(s) for s in compute.slots.values() if s.boxes.exist[rank])
            scratch = sum(Block("", s.dtype, s.boxes[rank]).size for s in compute.scratch.values())
            blocks = tuple(nest.block for nest in nests)
            self.steps.append(Run(number, blocks, views, float(compute.operations[rank]), scratch))


def _place(steps: Sequence[RankStep]) -> int:
    """Give each block the lowest offset that is free for all its life. Gives the bytes needed."""
    lives: dict[Block, list[int]] = {}
    for time, step in enumerate(steps):
        for view in views_of(step):
            if not view.block.is_argument:
                lives.setdefault(view.block, [time, time])[1] = time
    # Columns: first step, last step, start and end in the workspace. Large blocks choose first.
    placed = np.zeros((len(lives), 4), np.int64)
    sizes = {block: -(-block.size // _CACHE_LINE) * _CACHE_LINE for block in lives}
    for n, block in enumerate(sorted(lives, key=lambda block: -sizes[block])):
        (first, last), others = lives[block], placed[:n]
        others = others[(others[:, 0] <= last) & (first <= others[:, 1])]
        others = others[np.argsort(others[:, 2])]
        starts = np.concatenate([[0], np.maximum.accumulate(others[:, 3])])
        has_room = np.append(others[:, 2] - starts[:-1] >= sizes[block], True)
        block.offset = int(starts[has_room.argmax()])
        placed[n] = first, last, block.offset, block.offset + sizes[block]
    return int(placed[:, 3].max(initial=0))


def script_of(outline: GlobalPlan, rank: int) -> Script:
    scripter, number = _Scripter(outline, rank), 0
    for step in outline.steps:
        match step:
            case Move():
                scripter.begin(step)
            case Arrival():
                scripter.end(step.move)
            case Neutral():
                scripter.fill(step)
            case Compute():
                scripter.run(step, number)
                number += 1
    return Script(tuple(scripter.steps), scripter.arguments, _place(scripter.steps))
