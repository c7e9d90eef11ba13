"""The types of the primitives' parameters, and the checks of arguments that primitives share."""

from collections.abc import Callable, Collection, Mapping, Sequence
from numbers import Integral
from typing import NamedTuple, TypeAlias, TypeVar

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.errors import ScheduleError, unknown_name
from tilewright.programs.ir import Buffer, Expr

from .cursor import Cursor
from .formulas import Formula
from .handles import Block, Loop

BlockLike: TypeAlias = Block | str
"""A block's handle, or its name."""
BlockOrLoop: TypeAlias = Block | Loop | str
"""A block's handle or name, or a loop's handle."""
BufferLike: TypeAlias = int | str | Buffer
"""A buffer, its name, or its index among the buffers that a block reads, or writes."""
AccessLike: TypeAlias = tuple[str, int] | str | Buffer
"""A buffer that a block uses, its name, or ``("read", index)`` or ``("write", index)``."""
Factors: TypeAlias = Sequence[int | None]
"""The extents of the loops that replace one loop. One may be None, to be inferred."""
IndexMapLike: TypeAlias = Callable[..., Expr | Sequence[Expr]] | tirx.IndexMap | Formula
"""A function of indices, such as ``lambda i, j: (j // 4, i, j % 4)``, or TVM's ``IndexMap``."""
GridAxesLike: TypeAlias = int | Sequence[int | tuple[int, int, int]]
"""Axes of a grid of ranks. Each is an axis's number, or a factor ``(number, size, stride)``."""
Annotation: TypeAlias = str | float | Sequence["Annotation"] | Mapping[str, "Annotation"]
"""The value of an annotation: a string, a number, or a list or a dict of those."""

ADDEND_READS = "tilewright.addend_reads"
"""The annotation of a sum whose addends are in its epilogue: how many buffers those add.

In a sum's initial value they would be its first reads. They keep those numbers, so that a stored
trace names the same operands wherever ``fuse_blocks`` puts the addends.
"""

_Item = TypeVar("_Item")
_STORAGE_SCOPES = ("global", "shared", "local", "warp", "wmma")


def checked_int(value: object, what: str, minimum: int = 1) -> int:
    """Returns an argument as an ``int`` below 2**31. ``what`` names it in the error."""
    number = value.value if isinstance(value, tirx.IntImm) else value
    if isinstance(number, Integral) and type(number) is not bool and minimum <= int(number) < 2**31:
        return int(number)
    raise ScheduleError(f"needs {what} to be an integer from {minimum} up, not {number!r}.")


def checked_list(value: Sequence[_Item], what: str) -> list[_Item]:
    """Returns an argument that is a list or a tuple. ``what`` names its items in the error."""
    if not isinstance(value, list | tuple):
        raise ScheduleError(f"needs a list of {what}, not {value!r}.")
    return list(value)


def check_known(kind: str, name: str, known: Collection[str]) -> None:
    """Refuse a name that is not among the known ones, and suggest the closest."""
    if not isinstance(name, str) or name not in known:
        raise ScheduleError(f"names an {unknown_name(kind, name, known)}")


def checked_scope(scope: object) -> str:
    """Returns a storage scope of TVM's, which may have a suffix, as ``shared.dyn`` has."""
    if not isinstance(scope, str) or scope.partition(".")[0] not in _STORAGE_SCOPES:
        raise ScheduleError(f"names an {unknown_name('storage scope', scope, _STORAGE_SCOPES)}")
    return scope


def constant_extent(loop: Cursor) -> int:
    """Returns a loop's extent, and refuses a loop whose extent is symbolic."""
    if (extent := ir.constant_int(loop.node.extent)) is None:
        raise ScheduleError(
            f"needs a loop of constant extent, and {loop.name} has {loop.node.extent}."
        )
    return extent


class BlockBuffer(NamedTuple):
    """A buffer of a block, with its position among the regions declared as read, or as written."""

    role: str
    position: int
    buffer: Buffer


def first_read_index(block: Cursor) -> int:
    """Returns the index by which steps name the first region that a block declares as read."""
    return 0 if block.block.init is None else int(block.block.annotations.get(ADDEND_READS, 0))


def find_buffer(block: Cursor, key: BufferLike | AccessLike, role: str = "") -> BlockBuffer:
    """Returns the buffer of a block that an argument names.

    A role of ``"read"`` or ``"write"`` limits the choice, and a bare index needs one. With no role,
    the name of a buffer that is both read and written means the write.
    """
    declared = {"read": block.block.reads, "write": block.block.writes}
    # A block may still declare a region that it no longer accesses.
    accessed = {"read": set(block.read), "write": set(block.written)}
    known = [
        BlockBuffer(kind, position, region.source)
        for kind in ([role] if role else declared)
        for position, region in enumerate(declared[kind])
        if region.source in accessed[kind]
    ]
    wanted = tuple(key) if isinstance(key, list | tuple) else (role, key)
    start = {"read": first_read_index(block), "write": 0}
    for entry in reversed(known):
        index = start[entry.role] + entry.position
        if (entry.role, index) == wanted or (isinstance(key, str) and entry.buffer.name == key):
            return entry
    listed = ", ".join(f"{b.name} ({kind} {start[kind] + n})" for kind, n, b in known) or "none"
    verb = f"{role}s" if role else "uses"
    raise ScheduleError(f'names no buffer that "{block.name}" {verb}. Known: {listed}.')
