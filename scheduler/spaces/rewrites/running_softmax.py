"""Runs a softmax and its products a tile of keys at a time, where whole rows outgrow the cache.

    for rows in parallel(...):
        for tile in range(...):
            scores, their maximum, their powers, and the partial sums of those
        the maximum of all tiles, each tile's weight, and the results

Each of those blocks is then a stage in loops of its own. The scores shrink to one tile.
"""

import math

from tilewright.primitives.algebra.softmax import sums_of_powers
from tilewright.primitives.core.cursor import leaf_blocks
from tilewright.primitives.schedule import Schedule, scheduled_func
from tilewright.programs import ir
from tilewright.programs.algebra.definitions import Definition, Definitions
from tilewright.programs.algebra.identities import identities_of
from tilewright.programs.dtypes import numpy_type
from tilewright.programs.errors import ScheduleError

from ..nests import cursor_on, fuse_all, readers_of, try_steps
from ..structures import Alternatives, Rewrite
from ..work import work_of

_ROWS = 192
"""Register tiles of 6 rows and vectors of 16 divide it, and packing a tile of keys pays off."""
_FEWEST_ROWS = 16
"""A product needs this many rows at once, or it waits for its other operand."""
_KEYS = (256, 128, 192, 384, 320, 512)


def _producers(sch: Schedule, names: set[str]) -> list[str]:
    """Returns, last first, the top-level blocks whose values only some others use."""
    found: list[str] = []
    for cursor in reversed(leaf_blocks(func := scheduled_func(sch))):
        readers = {reader.name for reader in readers_of(cursor)}
        is_private = bool(readers) and set(cursor.written).isdisjoint(func.params)
        if cursor.name not in names and is_private and readers <= names.union(found):
            found.append(cursor.name)
    return found


def _share_loops(sch: Schedule, maximum: Definition, size: int, threads: int) -> None:
    """Applies the identity, and puts the blocks that hold whole rows into the two shared loops."""
    rows = math.prod(extent for _, extent in maximum.spatial) * maximum.reducing[0][1]
    before = {cursor.name for cursor in leaf_blocks(scheduled_func(sch))}
    sch.tile_softmax(maximum.name, size)
    added = [c.name for c in leaf_blocks(scheduled_func(sch)) if c.name not in before]
    per_tile = [name for name in added if ir.trip_count(cursor_on(sch, name).loops) >= rows]
    sums = {x.block for x in identities_of(scheduled_func(sch)) if x.step == "tile_softmax"}
    scores = [
        name
        for name in _producers(sch, {*per_tile})
        if math.prod(map(int, cursor_on(sch, name).written[0].shape)) >= rows
    ]
    for name in scores[:]:
        cursor = cursor_on(sch, name)
        if not cursor.axes(ir.REDUCE) and not work_of(cursor.block.body).calls:
            sch.compute_inline(name)
            scores.remove(name)
    # The host is the last sum, or the block that divides it by another.
    *others, host = (c for c in leaf_blocks(scheduled_func(sch)) if c.name in sums)
    host = next((r for r in readers_of(host) if any(other.feeds(r) for other in others)), host)
    members = {*added, *sums, maximum.name}
    # The host's leading loops must be those over the rows. The proof refuses any other order.
    extents, loops = [n for _, n in maximum.spatial], sch.get_loops(host.name)
    if [int(loop.extent) for loop in host.loops[: len(extents)]] != extents or not extents:
        raise ScheduleError("the product does not have the rows of the softmax.")
    *batch, last = loops[: len(extents)]
    block = min(_ROWS, -(-extents[-1] // max(threads // math.prod(extents[:-1]), 1)))
    outer = [*batch, sch.split(last, [None, block])[0]]
    if math.prod(extents[:-1]) % threads and extents[-1] > threads * block:
        # A mask makes later rows heavier, so each thread takes every n-th block.
        turn, thread = sch.split(outer[-1], [None, threads])
        sch.reorder(*(outer := [thread, *batch, turn]))
    for cursor in reversed(leaf_blocks(scheduled_func(sch))):
        if cursor.name in members - {host.name}:
            sch.compute_nest_at(cursor.name, outer[-1])
    tiles = []
    for name in per_tile:
        own = sch.get_loops(name)[len(outer) :]
        count = -(-maximum.reducing[0][1] // size)
        at = next(n for n, loop in enumerate(own) if int(sch.get(loop).extent) == count)
        sch.reorder(own[at], *own[:at])
        tiles.append(own[at])
    tile = sch.merge(*tiles)
    for name in scores:
        sch.compute_nest_at(name, tile)
    if threads > 1:
        sch.parallel(fuse_all(sch, sch.get_loops(host.name)[: len(outer)]))


def run_softmax_in_tiles(cache_bytes: int, threads: int) -> Rewrite:
    """Returns the rule for a machine whose threads each have a cache of some size."""

    def rewrite(sch: Schedule) -> Alternatives:
        yield "", sch
        definitions = Definitions(scheduled_func(sch), only_plain=True)
        for block in (block for block in definitions.blocks if len(block.reducing) == 1):
            length, dtype = block.reducing[0][1], ir.dtype_of(block.store.buffer)
            rows = min(block.spatial[-1][1] if block.spatial else 1, _FEWEST_ROWS)
            # A row is held twice, as scores and as powers.
            is_long = 2 * rows * length * numpy_type(dtype).itemsize >= cache_bytes
            if is_long and len(sums_of_powers(definitions, block)) > 1:
                size = next((size for size in _KEYS if length % size == 0), _KEYS[0])
                sch = try_steps(sch, _share_loops, block, size, threads) or sch
        yield "running softmax", sch

    return rewrite
