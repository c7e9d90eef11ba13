"""Calls a kernel on virtual arrays, whose shards the ranks make and inspect where they lie."""

from dataclasses import dataclass

from tilewright.programs.reference.by_regions.contents import Contents, VirtualArray
from tilewright.programs.regions import intersection, slices_within, volume_of

from ..layout import Layout
from ..rank_group import RankGroup
from .handles import Shards

_MAX_BYTES_IN_TWO_LAYOUTS = 16 << 20
"""A shard up to this size is kept in two layouts, since two kernels are often timed in turns."""


@dataclass
class _PlacedShards:
    shards: Shards
    contents: Contents | None = None
    """What they hold, if that is known."""


def placed(array: VirtualArray, group: RankGroup, layout: Layout, is_checked: bool) -> Shards:
    """Returns a virtual array's shards in a layout, and makes them if they are not there.

    A call that ``is_checked`` needs an in-out argument as it was at first.
    """
    known, key = array.placements, layout.digest
    placement = known.pop(key, None)
    if placement is None or not placement.shards._is_alive:
        is_small = array.argument.size / group.count <= _MAX_BYTES_IN_TWO_LAYOUTS
        for old in list(known)[: -1 if is_small else None]:
            del known[old]
        placement = _PlacedShards(Shards(group, layout)._create("allocate", array.argument))
    known[key], shards, contents = placement, placement.shards, array.contents
    is_stale = placement.contents is not contents or (is_checked and array.argument.is_written)
    if contents is not None and is_stale:
        if contents.given is None:
            shards._create("draw", contents)
        else:
            shards._send(contents.read)
        placement.contents = contents
    return shards


def collect_samples(array: VirtualArray, shards: Shards) -> None:
    """Leaves on a written array what each rank holds of the regions that are to be compared."""
    regions = list(map(shards.layout.region, range(shards._group.count)))
    samples = array.choose_samples(regions)
    parts = [
        [(sample, part) for sample in samples if volume_of(part := intersection(sample, region))]
        for region in regions
    ]
    requests = [
        (shards._key, [slices_within(part, region) for _, part in own])
        for own, region in zip(parts, regions, strict=True)
    ]
    array.pieces = [
        (sample, part, values)
        for own, reply in zip(parts, shards._group.call_all("fetch", requests), strict=True)
        for (sample, part), values in zip(own, reply, strict=True)
    ]
