"""An estimate of a GPU stage's time from first principles, and the features that a model gets.

The constants are round figures for latencies and instruction counts. What timings teach beyond them
is in the trained model.
"""

import numpy as np

from tilewright.programs.dtypes import Array

from ..loop_nest import Features, LoopNest
from .hardware import GpuHardware
from .mappings import ACROSS_THREADS, IN_DOTS, ON_MATRICES, VECTOR

TRENDS = {
    **dict.fromkeys(("reuse", "lanes_used"), 1),
    **dict.fromkeys(("tail_waste", "bytes_per_term", "pipe_per_term", "spills"), -1),
}
"""The features of which more is never slower (1) or never faster (-1)."""
INSTRUCTIONS_PER_CALL = 25
_LAUNCH_CYCLES = 6000
_STORAGE_LATENCY, _SHARED_LATENCY, _BARRIER_CYCLES = 400, 30, 30
_LOADS_IN_FLIGHT = 16
_CACHE_BYTES_PER_CYCLE = 32
"""From the device's cache to one core."""
_MATRIX_SPEEDUP = 8
_LOOP_INSTRUCTIONS, _THREAD_INSTRUCTIONS = 4, 30
_COPIED = (
    *("mode", "rows", "columns", "tile", "tile_x", "tile_y", "width_x", "width_y", "unroll"),
    *("depth", "staged", "staged_x", "is_prefetched", "fill_run", "lanes_x", "lanes_used"),
    *("subgroups", "tail_waste", "shared", "spills", "resident", "occupancy"),
)


def _arithmetic(nest: LoopNest, f: Features) -> tuple[Array, Array, Array]:
    """Returns the instructions in one step and at the end of a pass, and the results of a pass."""
    results = np.where(f["mode"] == ACROSS_THREADS, f["rows"], f["tile"]) * nest.has_reduction
    step = f["tile"] * nest.work.instructions(INSTRUCTIONS_PER_CALL)
    step = np.where(f["mode"] == IN_DOTS, f["tile"] / VECTOR, step)
    return step, results * nest.epilogue_work.instructions(INSTRUCTIONS_PER_CALL), results


def _software_cycles(nest: LoopNest, f: Features, gpu: GpuHardware) -> Array:
    """A software driver runs each subgroup as the vectors of one CPU thread."""
    step, ending, results = _arithmetic(nest, f)
    step = np.where(f["mode"] == IN_DOTS, 3 * f["tile"], step)
    # The driver checks the bounds of loads from storage buffers, but not from shared memory.
    broadcasts = 2 * f["uniform_loads"] - 1.7 * f["shared_broadcasts"]
    memory = 7 * f["divergent_loads"] + broadcasts + 10 * f["copies"]
    step = np.where(
        f["mode"] == ON_MATRICES, step / 2 + 10 * f["copies"], step + memory + 8 / f["unroll"]
    )
    per_thread = f["steps"] * step + f["passes"] * (ending + 10 * results)
    per_thread += f["barriers"] * (100 + f["registers"]) + 100 * f["launches"]
    groups = np.maximum(f["groups"], 2 * gpu.host_cores)
    return np.asarray(groups * (f["subgroups"] * per_thread + 150 * f["launches"]))


def _bounds(nest: LoopNest, f: Features, gpu: GpuHardware) -> Features:
    """Returns the cycles that a stage would take if only one resource limited it, for each."""
    step, ending, results = _arithmetic(nest, f)
    is_matrix, steps, passes = f["mode"] == ON_MATRICES, f["steps"], f["passes"]
    step = np.where(is_matrix, f["tile"] / gpu.subgroup / _MATRIX_SPEEDUP, step)
    ending = np.where(is_matrix, (ending + 4 * results) / gpu.subgroup, ending)
    arithmetic = steps * step + passes * ending
    # Each level of a reduction across threads exchanges all the results of a pass.
    exchanges = (
        (f["mode"] == ACROSS_THREADS) * (f["barriers"] - 2 * f["fills"]).clip(0) * results * 8
    )
    others = steps * (f["accesses"] + _LOOP_INSTRUCTIONS / f["unroll"] + f["spills"] / 2)
    others += passes * f["end_accesses"] + exchanges + 2 * f["barriers"]
    others += _THREAD_INSTRUCTIONS * (0.3 + 0.7 * f["launches"])
    lanes = gpu.float64_lanes if nest.operands[-1].dtype == "float64" else gpu.lanes
    issue = gpu.subgroup * (arithmetic / lanes + others / gpu.lanes)
    pipe = steps * (f["pipe"] + f["spills"] / 2) + passes * f["end_pipe"] + exchanges / 2
    traffic = steps * f["traffic"] + passes * f["end_traffic"]
    # A thread issues the loads of its unrolled steps together, and then waits for them.
    batches = np.ceil(f["direct_loads"] * f["unroll"] / _LOADS_IN_FLIGHT) * steps / f["unroll"]
    hidden = f["is_prefetched"] * np.minimum(f["depth"] * step, _STORAGE_LATENCY)
    waits = (batches + passes * (f["end_direct_loads"] > 0) + f["launches"]) * _STORAGE_LATENCY
    waits += f["fills"] * (_STORAGE_LATENCY - hidden) + f["barriers"] * _BARRIER_CYCLES
    waits += _SHARED_LATENCY * (f["staged"] > 0) * steps / f["unroll"]
    per_core = np.ceil(f["groups"] / gpu.cores)
    return {
        "issue": per_core * f["subgroups"] * issue,
        "pipe": per_core * f["subgroups"] * pipe,
        "cache": per_core * traffic / _CACHE_BYTES_PER_CYCLE,
        "memory": f["footprint"] / gpu.bytes_per_cycle,
        "latency": np.ceil(per_core / f["resident"]) * (2 * (arithmetic + others) + waits),
    }


def estimate(nest: LoopNest, f: Features, gpu: GpuHardware) -> tuple[Features, Array]:
    """Returns a model's features, which are relative to the device, and the estimated cycles."""
    bounds = _bounds(nest, f, gpu)
    # The resources work at the same time, but never overlap perfectly.
    busy = np.cbrt(sum(cycles**3 for cycles in bounds.values()))
    cycles = (
        _software_cycles(nest, f, gpu) if gpu.is_software else busy + _LAUNCH_CYCLES * f["launches"]
    )
    terms = f["tile_x"] * f["tile_y"]
    features = {
        **{name: f[name] for name in _COPIED},
        **{f"{name}_share": bound / busy for name, bound in bounds.items()},
        "kind": 4 * f["mode"] + 2 * f["is_member"] + f["is_product"],
        "reuse": f["tile"] / np.maximum(f["divergent_loads"] + f["uniform_loads"], 1),
        "aspect": f["columns"] / f["rows"],
        "registers": f["registers"] / gpu.thread_registers,
        "accesses_per_term": f["accesses"] / f["tile"],
        "direct_per_term": f["direct_loads"] / f["tile"],
        "pipe_per_term": f["pipe"] / f["tile"],
        "bytes_per_term": f["traffic"] / terms,
        "copies_per_fill": f["copies"] * f["depth"],
        "barriers_per_term": f["barriers"] / (f["steps"] * f["tile"]),
        "waves": np.minimum(f["groups"] / (gpu.cores * f["resident"]), 2),
    }
    return features, np.asarray(cycles, float)
