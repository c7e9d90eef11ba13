"""Reading and checking how a function is distributed over MPI ranks.

``distribute`` and ``stream`` annotate loops, and ``shard`` tags buffers. A streamed loop runs in
*panels*: consecutive ranges of its iterations, whose operands are fetched one range at a time.
"""

import json
from collections import Counter
from weakref import WeakSet

from .analysis.footprints import GRID_AXES, PANELS, Footprint, distributed_loops, footprints_of
from .analysis.nests import top_level_nests
from .encodings import SHARDINGS, buffers_of, tags
from .errors import ScheduleError
from .grid_axes import Axes, grid_axes_from, reused_axis
from .ir import Func, Loop

IS_DISTRIBUTED = "tilewright.is_spread"
"""The attribute of a function that a step has distributed. Every later step is then checked."""
_CHECKED = WeakSet[Footprint]()
"""The nests that have passed, so that a step pays only for those that it changes."""


def grid_axes_of(loop: Loop) -> Axes | None:
    """Returns the grid axes that a loop is distributed over, or None if it is not distributed."""
    text = loop.annotations.get(GRID_AXES)
    return None if text is None else grid_axes_from(json.loads(str(text)))


def panels_of(loop: Loop) -> tuple[int, int] | None:
    """Returns a streamed loop's panel count, and by how many panels fetches run ahead; or None."""
    text = loop.annotations.get(PANELS)
    return None if text is None else tuple(json.loads(str(text)))


def pinned_layouts(func: Func) -> dict[str, tuple[Axes, ...]]:
    """Returns the layouts that ``shard`` fixed: by buffer name, each dimension's grid axes."""
    texts = tags(func, SHARDINGS)
    return {name: tuple(map(grid_axes_from, json.loads(text))) for name, text in texts.items()}


def _check_nest(nest: Footprint) -> None:
    distributed = distributed_loops(nest.stmt)
    for loop in distributed:
        name = loop.loop_var.name
        level = next((n for n, outer in enumerate(nest.loops) if outer.same_as(loop)), None)
        if level is None:
            raise ScheduleError(
                f"cannot spread {name} over ranks: it needs a constant extent, and must hold "
                "its whole nest."
            )
        if obstacle := nest.obstacles[level]:
            raise ScheduleError(f"cannot spread {name} over ranks: {obstacle}")
        if PANELS in loop.annotations and not nest.can_stream(level):
            reason = "it is no loop of a reduction"
            if nest.update is not None:
                reason = "it neither adds terms nor indexes a dimension of the result by itself"
            raise ScheduleError(f"cannot run {name} in panels: {reason}.")
    if sum(PANELS in loop.annotations for loop in distributed) > 1:
        raise ScheduleError("cannot run two loops of one nest in panels.")
    if axis := reused_axis(grid_axes_of(loop) or () for loop in distributed):
        raise ScheduleError(f'would use grid axis {axis} twice for "{nest.block}".')


def check_sharding(func: Func) -> None:
    """Raise ``ScheduleError`` unless the distribution keeps the results on every grid.

    The messages have no subject, because the caller puts the refused step in front of them.
    """
    dimensions = {str(buffer.name): len(buffer.shape) for buffer in buffers_of(func)}
    for name, dims in pinned_layouts(func).items():
        if len(dims) != dimensions.get(name, len(dims)):
            raise ScheduleError(f"would change the dimensions of {name}, which is sharded.")
        if axis := reused_axis(dims):
            raise ScheduleError(f"would use grid axis {axis} twice for {name}.")
    for nest in footprints_of(func) if distributed_loops(func.body) else ():
        if nest not in _CHECKED:
            _check_nest(nest)
            _CHECKED.add(nest)


def check_sharding_kept(before: Func, after: Func) -> None:
    """Raise ``ScheduleError`` if a step lost a distributed loop or made one illegal."""

    def annotations(func: Func, other: Func) -> Counter[str]:
        changed = set(top_level_nests(func)).difference(top_level_nests(other))
        found = (
            loop.annotations.items() for nest in changed for loop in distributed_loops(nest.stmt)
        )
        return Counter(str(v) for items in found for k, v in items if k in (GRID_AXES, PANELS))

    if annotations(before, after) - annotations(after, before):
        raise ScheduleError("would remove a loop that is spread over ranks. Take this step first.")
    check_sharding(after)
