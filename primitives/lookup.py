"""Finding a schedule's blocks and loops."""

from typing import Any

from tilewright.programs import ir
from tilewright.programs.errors import ScheduleError, unknown_name

from .core.cursor import Cursor, blocks_of
from .core.handles import Block, Loop
from .core.state import Core, primitive


def _siblings(site: Cursor) -> tuple[list[Cursor], list[Cursor]]:
    """The blocks of the same scope that come before a block, and those after it."""
    peers = [other for other in blocks_of(site.scope) if other.scope.name == site.scope.name]
    place = [other.name for other in peers].index(site.name)
    return peers[:place], peers[place + 1 :]


def producers_of(site: Cursor) -> list[Cursor]:
    touched = {*site.read, *site.written}
    return [other for other in _siblings(site)[0] if not touched.isdisjoint(other.written)]


def consumers_of(site: Cursor) -> list[Cursor]:
    written = set(site.written)
    later = _siblings(site)[1]
    return [other for other in later if not written.isdisjoint((*other.read, *other.written))]


class Lookup(Core):
    @primitive
    def get_block(self, name: str, func_name: str | None = None) -> Block:
        """The block with a name. A name also serves wherever a block does."""
        if func_name is not None:
            self.work_on(func_name)
        return self._block_handle(self._block(name).name)

    def work_on(self, func_name: str) -> None:
        """Check a function's name. A schedule has one function, since calls are inlined."""
        known = dict.fromkeys(("main", self.program.name))
        if func_name not in known:
            raise ScheduleError(f"names an {unknown_name('function', func_name, known)}")

    def get_sblock(self, name: str, func_name: str | None = None) -> Block:
        """TVM's newer name for :meth:`get_block`."""
        return self.get_block(name) if func_name is None else self.get_block(name, func_name)

    @primitive
    def get_loops(self, block: Block | str) -> list[Loop]:
        """The loops around a block, outermost first, up to the block that encloses it."""
        return [self._loop_handle(loop.loop_var) for loop in self._block(block).loops]

    @primitive
    def get_child_blocks(self, block_or_loop: Block | Loop | str) -> list[Block]:
        """The outermost blocks inside a block or a loop."""
        site = self._block_or_loop(block_or_loop)
        scope = site if isinstance(site.node, ir.BlockRealize) else site.scope
        return [self._block_handle(s.name) for s in blocks_of(site) if s.scope.name == scope.name]

    @primitive
    def get_producers(self, block: Block | str) -> list[Block]:
        """The earlier blocks that write what a block reads or writes."""
        return [self._block_handle(site.name) for site in producers_of(self._inner_block(block))]

    @primitive
    def get_consumers(self, block: Block | str) -> list[Block]:
        """The later blocks that read or write what a block writes."""
        return [self._block_handle(site.name) for site in consumers_of(self._inner_block(block))]

    @primitive
    def get_output_blocks(self, scope_block: Block | str) -> list[Block]:
        """The blocks inside a block that write one of the program's arguments."""
        arguments = set(self._func.params)
        inside = blocks_of(self._block(scope_block))
        return [self._block_handle(s.name) for s in inside if not arguments.isdisjoint(s.written)]

    def get(self, rand_var_or_sref: Block | Loop | int) -> Any:
        """TVM's node for a block or a loop, or the value of a sample."""
        if isinstance(rand_var_or_sref, int):
            return int(rand_var_or_sref)
        try:
            site = self._block_or_loop(rand_var_or_sref)
        except ScheduleError as error:
            raise ScheduleError(f"get({rand_var_or_sref!r}) {error}") from None
        return site.block if isinstance(site.node, ir.BlockRealize) else site.node
