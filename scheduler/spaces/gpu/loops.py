"""Splitting and binding loops. One that would have a single iteration is not made, and is None."""

from collections.abc import Sequence

from tilewright.primitives.core.handles import Block, Loop
from tilewright.primitives.schedule import Schedule
from tilewright.programs import ir
from tilewright.targets.spirv.profile import Profile

from ..nests import fuse_all


def split_by(sch: Schedule, loop: Loop | None, factors: Sequence[int]) -> list[Loop | None]:
    """Returns an outer loop, and then one loop for each factor, or None for a factor of 1."""
    kept = [int(factor) for factor in factors if factor > 1]
    if loop is None or not kept:
        return [loop, *[None] * len(factors)]
    new_loops = iter(sch.split(loop, [None, *kept]))
    return [next(new_loops), *(next(new_loops) if factor > 1 else None for factor in factors)]


def existing(*loops: Loop | None) -> list[Loop]:
    return [loop for loop in loops if loop is not None]


def bind_threads(sch: Schedule, *loops: Loop | None) -> None:
    """Binds loops to ``threadIdx``, in the order x, y, z."""
    for loop, axis in zip(loops, "xyz", strict=False):
        if loop is not None:
            sch.bind(loop, f"threadIdx.{axis}")


def bind_workgroups(sch: Schedule, loops: list[Loop], profile: Profile) -> None:
    """Binds loops to ``blockIdx``, fusing and splitting them to fit the device's grid.

    The runtime divides a symbolic extent that does not fit, and runs any loops that are left over.
    """
    counts = [ir.constant_int(sch.get(loop).extent) for loop in loops]
    limit = min(profile.limits[f"groups_{axis}"] for axis in "xyz")
    is_too_long = any(count and count > limit for count in counts)
    symbolic = [loop for loop, count in zip(loops, counts, strict=True) if count is None]
    if symbolic and (len(loops) > 3 or is_too_long):
        constant = [loop for loop, count in zip(loops, counts, strict=True) if count is not None]
        sch.reorder(*symbolic, *constant)
        loops = [*symbolic[:-1], fuse_all(sch, [symbolic[-1], *constant])]
    elif not symbolic:
        if len(loops) > 3:
            loops = [sch.fuse(*loops[:-2]), *loops[-2:]]
        if any(int(sch.get(loop).extent) > limit for loop in loops):
            whole = fuse_all(sch, loops)
            loops = sch.split(whole, [-(-int(sch.get(whole).extent) // limit), None])
    for loop, axis in zip(reversed(loops), "xyz", strict=False):
        sch.bind(loop, f"blockIdx.{axis}")


def hoist_init(sch: Schedule, block: Block, loop: Loop) -> None:
    if sch.get(block).init is not None:
        sch.decompose_reduction(block, loop)
