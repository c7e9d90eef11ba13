"""Moves an array from one layout to another. Importing this module does not import TVM."""

import numpy as np

from tilewright.programs.dtypes import Array
from tilewright.programs.errors import TargetError
from tilewright.programs.regions import Region, intersection, shape_of, slices_within, volume_of

from ....runtime.kernel import aligned_empty
from ..layout import Layout
from ..transport import Communicator, post, wait


def check_compatible(name: str, source: object, target: Layout) -> None:
    if not isinstance(source, Layout):
        raise TargetError(
            f"reshard needs the layout that the shard has now, such as other.layout[name], not "
            f"{type(source).__name__}."
        )
    have, need = (f"{o.dtype}{list(o.shape)} on {o.rank_count} ranks" for o in (source, target))
    if have != need:
        raise TargetError(f"argument {name} is {need}, and these shards are {have}.")


def _supplied(source: Layout, target: Layout, sender: int, receiver: int) -> Region | None:
    """Returns the region that one rank supplies to another, if there is one.

    Ranks that hold the same region share the work, but none fetches what it holds itself.
    """
    common = intersection(source.regions[sender], target.regions[receiver])
    if not volume_of(common):
        return None
    holders = source.holders(sender)
    chosen = receiver if receiver in holders else holders[receiver % len(holders)]
    return common if chosen == sender else None


def reshard(comm: Communicator, shard: Array, source: Layout, target: Layout) -> Array:
    """Returns this rank's shard in the target layout. All ranks must call this.

    It exchanges with one pair of peers at a time, so it needs little besides the two shards.
    """
    rank, count = comm.rank, comm.size
    held, wanted = source.regions[rank], target.regions[rank]
    old, new = shard.reshape(shape_of(held)), aligned_empty(shape_of(wanted), shard.dtype)
    if own := _supplied(source, target, rank, rank):
        new[slices_within(own, wanted)] = old[slices_within(own, held)]
    for step in range(1, count):
        to, origin, sends, receives = (rank + step) % count, (rank - step) % count, [], []
        if region := _supplied(source, target, rank, to):
            sends.append((np.ascontiguousarray(old[slices_within(region, held)]), to))
        if region := _supplied(source, target, origin, rank):
            place = new[slices_within(region, wanted)]
            receives.append((place if place.flags.c_contiguous else np.empty_like(place), origin))
        wait(post(comm, sends, receives))
        for arrived, _ in receives:
            if arrived is not place:
                place[...] = arrived
    return new.reshape(target.local_shape(rank))
