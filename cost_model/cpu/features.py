"""Features of CPU tilings, relative to the machine's vectors and caches.

They are computed from the tilings alone, without lowering anything. Trained models store the
features' names, so a change of their meaning raises the models' format version.
"""

from collections.abc import Collection, Sequence

import numpy as np

from ..loop_nest import Features
from . import instructions, memory
from .hardware import CpuHardware
from .tilings import NO_HOST, PACKED_WHOLE, UNPACKED, Tilings

TRENDS = {
    **dict.fromkeys(("reuse", "lanes_used", "balance"), 1),
    **dict.fromkeys(("tail_waste", "aliased_rows", "result_moves", "launches", "spilled"), -1),
    **dict.fromkeys(("misses_l1", "misses_l2", "misses_l3", "copied", "copy_moves"), -1),
}
"""The features of which more is never slower (1) or never faster (-1)."""


def _parallelism(tilings: Tilings, cpu: CpuHardware) -> Features:
    """Returns the tasks per thread, how evenly they load the threads, and the parallel launches."""
    tasks, share = tilings.tasks, tilings.largest_share
    threads = np.where(tilings.is_parallel, cpu.threads, 1)
    # The slowest thread gets mostly full blocks. Threads with partial blocks finish early.
    fullness = np.where(tasks > threads, np.sqrt(1 / (tasks * share)), 1)
    slowest = np.clip(
        np.ceil(tasks / threads) * share * fullness * tilings.imbalance, 1 / threads, 1
    )
    copies = sum(
        (tilings.packing[:, n] == PACKED_WHOLE)
        * (not tilings.nest.operands[f.operands[0]].is_constant)
        for n, f in enumerate(tilings.nest.factors)
    )
    return {
        "tasks": tasks / cpu.threads,
        "speedup": 1 / slowest,
        "balance": 1 / (slowest * cpu.threads),
        "launches": tilings.launches + tilings.is_parallel * copies,
        "is_parallel": tilings.is_parallel,
    }


def describe(
    stages: Sequence[Tilings], cpu: CpuHardware, arguments: Collection[str]
) -> list[Features]:
    """Returns the features of each stage. Amounts are for all the runs of its nest together."""
    described = []
    for tilings, around in zip(stages, memory.surroundings_of(stages, arguments), strict=True):
        loop, data = instructions.describe(tilings, cpu), memory.describe(tilings, cpu, around)
        loop |= {
            name: loop[name] * tilings.repeats * tilings.unmasked
            for name in ("iterations", "tiles")
        }
        amounts = "misses_l1 misses_l2 misses_l3 pieces copied copy_moves copy_arithmetic".split()
        amounts += ["copy_guards", "restarts_l1", "restarts_l2"]
        data |= {name: data[name] * around.runs * tilings.unmasked for name in amounts}
        placement = {
            "runs": around.runs,
            "is_guest": tilings.host != NO_HOST,
            "unmasked": tilings.unmasked,
            "is_host": around.is_host,
            "packed": (tilings.packing != UNPACKED).sum(axis=1),
            "packed_whole": (tilings.packing == PACKED_WHOLE).sum(axis=1),
        }
        described.append(loop | data | _parallelism(tilings, cpu) | placement)
    return described
