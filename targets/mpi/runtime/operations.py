"""The steps of one rank, as plain data. Importing this module does not import TVM."""

import math
from dataclasses import dataclass
from typing import TypeAlias

from tilewright.programs.dtypes import numpy_type

from ..planning.regions import Box, shape_of


@dataclass(eq=False)
class Block:
    """Memory for a box of a buffer: an argument's shard, or a part of the rank's workspace."""

    name: str
    dtype: str
    box: Box
    is_argument: bool = False
    offset: int = 0

    @property
    def size(self) -> int:
        return View(self, self.box).size


@dataclass(frozen=True)
class View:
    block: Block
    box: Box

    def __str__(self) -> str:
        return f"{self.block.name}[{', '.join(f'{start}:{end}' for start, end in self.box)}]"

    @property
    def cells(self) -> int:
        return math.prod(shape_of(self.box))

    @property
    def size(self) -> int:
        return self.cells * numpy_type(self.block.dtype).itemsize

    @property
    def slices(self) -> tuple[slice, ...]:
        pairs = zip(self.box, self.block.box, strict=True)
        return tuple(slice(start - base, end - base) for (start, end), (base, _) in pairs)

    @property
    def fits(self) -> bool:
        pairs = zip(self.box, self.block.box, strict=True)
        return all(first <= start and end <= last for (start, end), (first, last) in pairs)

    @property
    def is_contiguous(self) -> bool:
        own, whole = shape_of(self.box), shape_of(self.block.box)
        first = next((dim for dim, size in enumerate(own) if size > 1), len(own))
        return own[first + 1 :] == whole[first + 1 :]


@dataclass(frozen=True)
class Copy:
    source: View
    target: View
    combine: str | None = None
    """The NumPy function that joins it with what is there."""


@dataclass(frozen=True)
class Fill:
    target: View
    value: float


@dataclass(frozen=True, eq=False)
class Transfer:
    """Starts to send and receive contiguous boxes. Each comes with the other rank."""

    collective: str
    sends: tuple[tuple[View, int], ...]
    receives: tuple[tuple[View, int], ...]


@dataclass(frozen=True)
class Wait:
    transfer: Transfer


@dataclass(frozen=True)
class Run:
    number: int
    """Which of the outline's computations it is."""
    blocks: tuple[str, ...]
    views: tuple[View, ...]
    operations: float
    scratch: int
    """The bytes of the temporaries within the kernel, before its schedule shrinks them."""


RankStep: TypeAlias = Copy | Fill | Transfer | Wait | Run


def views_of(step: RankStep) -> list[View]:
    """The memory that must be alive at a step."""
    match step:
        case Copy():
            return [step.source, step.target]
        case Fill():
            return [step.target]
        case Transfer():
            return [view for view, _ in (*step.sends, *step.receives)]
        case Wait():
            return views_of(step.transfer)
        case Run():
            return list(step.views)


@dataclass(frozen=True)
class Script:
    steps: tuple[RankStep, ...]
    arguments: dict[str, Block]
    workspace: int
    """Bytes. Blocks whose lifetimes do not overlap share them."""

    @property
    def transfers(self) -> list[Transfer]:
        return [step for step in self.steps if isinstance(step, Transfer)]

    @property
    def sent(self) -> list[View]:
        return [view for transfer in self.transfers for view, _ in transfer.sends]

    @property
    def received(self) -> list[View]:
        return [view for transfer in self.transfers for view, _ in transfer.receives]

    @property
    def peak_bytes(self) -> int:
        scratch = max((step.scratch for step in self.steps if isinstance(step, Run)), default=0)
        return sum(block.size for block in self.arguments.values()) + self.workspace + scratch

    def __str__(self) -> str:
        sent, received = (sum(view.size for view in views) for views in (self.sent, self.received))
        held = ", ".join(str(View(block, block.box)) for block in self.arguments.values())
        totals = f"sends {sent:,} bytes, receives {received:,} bytes"
        return "\n".join(
            [
                f"holds {held}",
                *map(_describe, self.steps),
                f"{totals}, peak memory {self.peak_bytes:,} bytes",
            ]
        )


def _describe(step: RankStep) -> str:
    match step:
        case Copy():
            return f"{step.combine or 'copy'} {step.source}"
        case Fill():
            return f"fill {step.target} with {step.value}"
        case Transfer():
            parts = [f"{view} to rank {peer}" for view, peer in step.sends]
            parts += [f"{view} from rank {peer}" for view, peer in step.receives]
            return f"start {step.collective}: {', '.join(parts)}"
        case Wait():
            return f"finish {step.transfer.collective} of {views_of(step)[0].block.name}"
        case Run():
            return f"compute {', '.join(step.blocks)} on {', '.join(map(str, step.views))}"
