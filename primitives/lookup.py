"""Primitives that find a schedule's blocks and loops. They are traced, and change no loop."""

from collections.abc import Iterable

from tilewright.programs import ir
from tilewright.programs.errors import ScheduleError

from .core.arguments import BlockLike, BlockOrLoop, check_known
from .core.base import ScheduleBase
from .core.cursor import Cursor, blocks_inside, child_blocks, siblings_near
from .core.handles import Block, Loop
from .core.recording import primitive


def _siblings(cursor: Cursor) -> tuple[list[Cursor], list[Cursor]]:
    """Returns the blocks of its scope that may share buffers with a block, before and after it."""
    peers = siblings_near(cursor, [*cursor.read, *cursor.written])
    position = next((n for n, other in enumerate(peers) if other.name == cursor.name), 0)
    return peers[:position], peers[position + 1 :]


def _has_dependence(writer: Cursor, later: Cursor) -> bool:
    """Whether a later block reads or overwrites a buffer that a block writes."""
    return not set(writer.written).isdisjoint((*later.read, *later.written))


class Lookup(ScheduleBase):
    """The ``get_*`` methods of ``Schedule``."""

    def _handles(self, blocks: Iterable[Cursor]) -> list[Block]:
        return [self._block_handle(block.name) for block in blocks]

    @primitive
    def get_block(self, name: str, func_name: str | None = None) -> Block:
        """Returns a handle on the block of a name. Primitives also accept the name itself."""
        if func_name is not None:
            self.work_on(func_name)
        return self._block_handle(self._block(name).name)

    def work_on(self, func_name: str) -> None:
        """Check a function's name, as TVM does. Calls are inlined, so there is one function."""
        check_known("function", func_name, dict.fromkeys(("main", self.program.name)))

    def get_sblock(self, name: str, func_name: str | None = None) -> Block:
        """TVM's newer name for :meth:`get_block`."""
        return self.get_block(name) if func_name is None else self.get_block(name, func_name)

    @primitive
    def get_loops(self, block: BlockLike) -> list[Loop]:
        """Returns the loops around a block, outermost first, within its enclosing block."""
        return [self._loop_handle(loop.loop_var) for loop in self._block(block).loops]

    @primitive
    def get_child_blocks(self, block_or_loop: BlockOrLoop) -> list[Block]:
        """Returns the outermost blocks inside a block or a loop."""
        return self._handles(child_blocks(self._block_or_loop(block_or_loop)))

    @primitive
    def get_producers(self, block: BlockLike) -> list[Block]:
        """Returns the earlier blocks of the same scope that write a buffer that a block uses.

        Given::

            for i in range(8): P[i] = X[i] * 2       # block "P"
            for i in range(8): Y[i] = P[i] + 1       # block "Y"

        ``get_producers("Y")`` is ``["P"]``. Earlier writers of ``Y`` would count too.
        """
        cursor = self._inner_block(block)
        return self._handles(b for b in _siblings(cursor)[0] if _has_dependence(b, cursor))

    @primitive
    def get_consumers(self, block: BlockLike) -> list[Block]:
        """Returns the later blocks of the same scope that use a buffer that a block writes.

        Given::

            for i in range(8): P[i] = X[i] * 2       # block "P"
            for i in range(8): Y[i] = P[i] + 1       # block "Y"

        ``get_consumers("P")`` is ``["Y"]``. Later writers of ``P`` would count too.
        """
        cursor = self._inner_block(block)
        return self._handles(b for b in _siblings(cursor)[1] if _has_dependence(cursor, b))

    @primitive
    def get_output_blocks(self, scope_block: BlockLike) -> list[Block]:
        """Returns the blocks inside a block that write one of the program's arguments."""
        arguments = set(self._func.params)
        inside = blocks_inside(self._block(scope_block))
        return self._handles(inner for inner in inside if not arguments.isdisjoint(inner.written))

    def get(self, rand_var_or_sref: Block | Loop | int) -> ir.Node:
        """Returns TVM's node for a block or a loop, or the value of a sample."""
        if isinstance(rand_var_or_sref, int):
            return int(rand_var_or_sref)
        try:
            cursor = self._block_or_loop(rand_var_or_sref)
        except ScheduleError as error:
            raise ScheduleError(f"get({rand_var_or_sref!r}) {error}") from None
        return cursor.block if isinstance(cursor.node, ir.BlockRealize) else cursor.node
