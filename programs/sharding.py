"""How a function says what is spread over ranks: notes on its loops, and tags on its buffers."""

import json
from collections import Counter

from tvm import tirx

from . import ir
from .analysis.footprints import REDUCES, Footprint, footprints_of
from .encodings import SHARDINGS, buffers_of, tags
from .errors import ScheduleError
from .grid_axes import Axes, grid_axes_from, reused_axis
from .ir import Func, Loop

GRID_AXES, PANELS = "tilewright.grid_axes", "tilewright.panels"
IS_SPREAD = "tilewright.is_spread"
"""A function's attribute: some step has spread it, so later steps must keep that legal."""


def grid_axes_of(loop: Loop) -> Axes | None:
    text = loop.annotations.get(GRID_AXES)
    return None if text is None else grid_axes_from(json.loads(str(text)))


def panels_of(loop: Loop) -> tuple[int, bool] | None:
    """How many panels a loop runs in, and whether the next is fetched during each."""
    text = loop.annotations.get(PANELS)
    return None if text is None else tuple(json.loads(str(text)))


def pinned_layouts(func: Func) -> dict[str, tuple[Axes, ...]]:
    """For each sharded buffer, the grid axes of each dimension."""
    texts = tags(func, SHARDINGS)
    return {name: tuple(map(grid_axes_from, json.loads(text))) for name, text in texts.items()}


def spread_loops(stmt: ir.Stmt) -> list[Loop]:
    loops = ir.collect(stmt, tirx.For)
    return [loop for loop in loops if GRID_AXES in loop.annotations or PANELS in loop.annotations]


def _check_nest(nest: Footprint) -> None:
    spread = spread_loops(nest.stmt)
    for loop in spread:
        name = loop.loop_var.name
        level = next((n for n, outer in enumerate(nest.loops) if outer.same_as(loop)), None)
        if level is None:
            raise ScheduleError(
                f"cannot spread {name} over ranks: it needs a constant extent, and must hold "
                "its whole nest."
            )
        if obstacle := nest.obstacles[level]:
            raise ScheduleError(f"cannot spread {name} over ranks: {obstacle}")
        if PANELS in loop.annotations and nest.roles[level] != REDUCES:
            raise ScheduleError(f"cannot run {name} in panels: it is no loop of a reduction.")
    if sum(PANELS in loop.annotations for loop in spread) > 1:
        raise ScheduleError("cannot run two loops of one nest in panels.")
    if axis := reused_axis(grid_axes_of(loop) or () for loop in spread):
        raise ScheduleError(f'would use grid axis {axis} twice for "{nest.block}".')


def check_sharding(func: Func) -> None:
    """Raise ``ScheduleError``, with the rest of a sentence, unless any grid keeps the results."""
    ranks = {str(buffer.name): len(buffer.shape) for buffer in buffers_of(func)}
    for name, dims in pinned_layouts(func).items():
        if len(dims) != ranks.get(name, len(dims)):
            raise ScheduleError(f"would change the dimensions of {name}, which is sharded.")
        if axis := reused_axis(dims):
            raise ScheduleError(f"would use grid axis {axis} twice for {name}.")
    for nest in footprints_of(func) if spread_loops(func.body) else ():
        _check_nest(nest)


def check_sharding_kept(before: Func, after: Func) -> None:
    def notes(func: Func) -> Counter[str]:
        found = (loop.annotations.items() for loop in spread_loops(func.body))
        return Counter(str(v) for items in found for k, v in items if k in (GRID_AXES, PANELS))

    if notes(before) - notes(after):
        raise ScheduleError("would remove a loop that is spread over ranks. Take this step first.")
    check_sharding(after)
