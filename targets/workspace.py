"""Plans one workspace for the temporaries that pass from one group's kernel to another's."""

import math
from collections.abc import Sequence

from tilewright.programs import ir
from tilewright.programs.dtypes import numpy_type
from tilewright.programs.ir import Buffer, Func

_NOMINAL_SIZE = 64
"""Stands for a symbolic dimension when slots are matched. It affects only how well they fit."""


def nominal_bytes(buffer: Buffer) -> int:
    sizes = (_NOMINAL_SIZE if n is None else n for n in map(ir.constant_int, buffer.shape))
    return math.prod(sizes) * numpy_type(ir.dtype_of(buffer)).itemsize


def plan_slots(func: Func, calls: Sequence[Sequence[str]]) -> list[list[Buffer]]:
    """Returns the slots of the workspace, each as the temporaries that take turns in it.

    ``calls`` has the names of each call's arguments. A temporary is live from the first call that
    takes it to the last, and gets the free slot that fits it best.
    """
    temporaries = {str(buffer.name): buffer for buffer in ir.temporaries(func)}
    last_call = {name: n for n, names in enumerate(calls) for name in names}
    slots: list[list[Buffer]] = []
    slot_of, free_by_size, sizes = dict[str, int](), dict[int, list[int]](), list[int]()
    for n, names in enumerate(calls):
        used = [name for name in names if name in temporaries]
        for name in (name for name in used if name not in slot_of):
            size = nominal_bytes(temporaries[name])
            if free_by_size:
                # If no free slot is large enough, the largest grows.
                best = min((s for s in free_by_size if s >= size), default=max(free_by_size))
                slot = free_by_size[best].pop()
                if not free_by_size[best]:
                    del free_by_size[best]
            else:
                slot = len(slots)
                slots.append([])
                sizes.append(0)
            slots[slot].append(temporaries[name])
            slot_of[name], sizes[slot] = slot, max(sizes[slot], size)
        for slot in (slot_of[name] for name in used if last_call[name] == n):
            free_by_size.setdefault(sizes[slot], []).append(slot)
    return slots
