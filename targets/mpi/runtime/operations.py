"""The operations of one rank, as plain data. Importing this module does not import TVM.

Exports store these classes field by field. If you add or reorder a field, update the table in
``exported.py``.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from tilewright.programs.dtypes import numpy_type
from tilewright.programs.regions import Region, shape_of, slices_within


@dataclass(eq=False)
class Allocation:
    """Memory for a region of a buffer: an argument's shard, or a part of the rank's workspace."""

    name: str
    dtype: str
    region: Region
    is_argument: bool = False
    offset: int = 0
    """The position in the workspace, in bytes."""

    @property
    def nbytes(self) -> int:
        return View(self, self.region).nbytes


@dataclass(frozen=True)
class View:
    """A region of an allocation, in the coordinates of the whole buffer."""

    allocation: Allocation
    region: Region

    def __str__(self) -> str:
        return f"{self.allocation.name}[{', '.join(f'{low}:{high}' for low, high in self.region)}]"

    @property
    def elements(self) -> int:
        return math.prod(shape_of(self.region))

    @property
    def nbytes(self) -> int:
        return self.elements * numpy_type(self.allocation.dtype).itemsize

    @property
    def slices(self) -> Any:
        """The index of this view in the allocation's array."""
        return slices_within(self.region, self.allocation.region)

    @property
    def fits(self) -> bool:
        """Whether the region lies within the allocation."""
        pairs = zip(self.region, self.allocation.region, strict=True)
        return all(first <= start and end <= last for (start, end), (first, last) in pairs)

    @property
    def is_contiguous(self) -> bool:
        own, whole = shape_of(self.region), shape_of(self.allocation.region)
        first = next((dim for dim, size in enumerate(own) if size > 1), len(own))
        return own[first + 1 :] == whole[first + 1 :]


@dataclass(frozen=True)
class Copy:
    source: View
    target: View
    combine: str | None = None
    """A NumPy ufunc that combines the source with the target. With None, it is overwritten."""


@dataclass(frozen=True)
class Fill:
    target: View
    value: float


@dataclass(frozen=True, eq=False)
class Transfer:
    """Starts to send and receive contiguous views, each of which is paired with the peer's rank."""

    collective: str
    """A name such as ``"all-gather"``, which is only for the printed plan."""
    sends: tuple[tuple[View, int], ...]
    receives: tuple[tuple[View, int], ...]


@dataclass(frozen=True)
class Wait:
    transfer: Transfer


@dataclass(frozen=True)
class RunKernel:
    """Calls the kernel of a local program on some views."""

    compute_index: int
    """The position of its ``Compute`` among those of the global plan."""
    blocks: tuple[str, ...]
    views: tuple[View, ...]
    flop_count: float
    scratch_bytes: int
    """The bytes of the temporaries within the kernel, before its schedule shrinks them."""


@dataclass(frozen=True)
class Agree:
    """All ranks learn whether a kernel has failed on any, and then run no more kernels.

    It precedes a loop whose length depends on data, which undefined results could make endless.
    """


Operation: TypeAlias = Copy | Fill | Transfer | Wait | RunKernel | Agree


def total_bytes(memory: Iterable[Allocation | View]) -> int:
    return sum(item.nbytes for item in memory)


def views_of(op: Operation) -> list[View]:
    """Returns the views whose memory an operation needs."""
    match op:
        case Copy():
            return [op.source, op.target]
        case Fill():
            return [op.target]
        case Transfer():
            return [view for view, _ in (*op.sends, *op.receives)]
        case Wait():
            return views_of(op.transfer)
        case RunKernel():
            return list(op.views)
        case Agree():
            return []


@dataclass(frozen=True)
class RankScript:
    """Everything that one rank does in a call, and the memory that it needs for that."""

    operations: tuple[Operation, ...]
    arguments: dict[str, Allocation]
    workspace_bytes: int
    """Allocations whose lifetimes do not overlap share the same bytes."""

    @property
    def transfers(self) -> list[Transfer]:
        return [op for op in self.operations if isinstance(op, Transfer)]

    @property
    def sent(self) -> list[View]:
        return [view for transfer in self.transfers for view, _ in transfer.sends]

    @property
    def received(self) -> list[View]:
        return [view for transfer in self.transfers for view, _ in transfer.receives]

    @property
    def kernel_runs(self) -> list[RunKernel]:
        return [op for op in self.operations if isinstance(op, RunKernel)]

    @property
    def peak_bytes(self) -> int:
        scratch = max((run.scratch_bytes for run in self.kernel_runs), default=0)
        return total_bytes(self.arguments.values()) + self.workspace_bytes + scratch

    def split(self, constants: Collection[str]) -> tuple[list[Operation], "RankScript"]:
        """Returns the operations on some constant inputs, and the script of a call without them.

        A kernel run is in both, each time with only its views of that side.
        """
        sides: dict[bool, list[Operation]] = {True: [], False: []}
        for op in self.operations:
            if isinstance(op, RunKernel):
                for is_setup, side in sides.items():
                    own = (v for v in op.views if (v.allocation.name in constants) == is_setup)
                    side.append(replace(op, views=tuple(own)))
            else:
                sides[any(v.allocation.name in constants for v in views_of(op)[:1])].append(op)
        return sides[True], replace(self, operations=tuple(sides[False]))

    def holding(self, constants: Collection[str]) -> "RankScript":
        """Returns a call's script for estimates, which counts the kernels' copies of constants."""
        if not constants:
            return self
        setup, call = self.split(constants)
        held = sum(total_bytes(op.views) for op in setup if isinstance(op, RunKernel))
        runs = {run.compute_index: run for run in self.kernel_runs}
        ops = (
            runs[op.compute_index] if isinstance(op, RunKernel) else op for op in call.operations
        )
        return replace(self, operations=tuple(ops), workspace_bytes=self.workspace_bytes + held)

    def __str__(self) -> str:
        sent, received = total_bytes(self.sent), total_bytes(self.received)
        shards = ", ".join(str(View(shard, shard.region)) for shard in self.arguments.values())
        traffic = f"sends {sent:,} bytes, receives {received:,} bytes"
        totals = f"{traffic}, peak memory {self.peak_bytes:,} bytes"
        return "\n".join([f"holds {shards}", *map(_format_operation, self.operations), totals])


def _format_operation(op: Operation) -> str:
    match op:
        case Copy():
            return f"{op.combine or 'copy'} {op.source}"
        case Fill():
            return f"fill {op.target} with {op.value}"
        case Transfer():
            parts = [f"{view} to rank {peer}" for view, peer in op.sends]
            parts += [f"{view} from rank {peer}" for view, peer in op.receives]
            return f"start {op.collective}: {', '.join(parts)}"
        case Wait():
            return f"finish {op.transfer.collective} of {views_of(op)[0].allocation.name}"
        case RunKernel():
            return f"compute {', '.join(op.blocks)} on {', '.join(map(str, op.views))}"
        case Agree():
            return "stop if a kernel has failed on any rank"
