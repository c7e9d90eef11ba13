"""Estimates the time of a CPU tiling from first principles, in cycles of a typical wide core.

The estimate only has to rank candidates. It picks the first ones to be measured, and the learned
models correct it. The argument ``f`` always holds the result of ``features.describe``.
"""

import numpy as np

from tilewright.programs.dtypes import Array

from ..loop_nest import Features, LoopNest
from .hardware import CpuHardware
from .instructions import instructions_in

_ARITHMETIC_PORTS = _LOAD_PORTS = 2
_ACCUMULATOR_LATENCY = 4
_LOOP_ENTRY_CYCLES, _TILE_CYCLES, _RUN_CYCLES = 4, 12, 20
_PARALLEL_LAUNCH_CYCLES = 4000
_BYTES_PER_CYCLE = {"misses_l1": 40, "misses_l2": 16, "misses_l3": 5}
_CYCLES_FOR_A_PIECE = 25
_COPIED_BYTES_PER_CYCLE = 10
_AMOUNTS = ("iterations", "tiles", "runs", "pieces", "copied", "copy_moves", "copy_arithmetic")
"""These grow with the program, so the pretrained model sees their fractions of the time instead."""
_EXPOSED_LOAD_FRACTION = 0.3
"""Arithmetic never hides loads entirely, because they share the front end and often the core."""
_EXPOSED_OVERLAP_FRACTION = 0.25
"""Compute and memory time overlap, except for this fraction of the shorter one."""


def _iteration_cycles(nest: LoopNest, f: Features) -> Array:
    arithmetic = (f["arithmetic"] + f["shared_arithmetic"] + f["moves"]) / _ARITHMETIC_PORTS
    loading = np.maximum(f["loads"] / _LOAD_PORTS, f["stores"])
    latency = _ACCUMULATOR_LATENCY * f["unrolled"] * nest.has_reduction
    bound = np.maximum(np.maximum(arithmetic, loading), latency)
    overhead = 0.5 + _LOOP_ENTRY_CYCLES / f["trips"] * (f["trips"] > 1)
    spills = 1.5 * f["spilled"] * f["unrolled"]
    aliasing = 1 + 0.01 * np.maximum(f["aliased_rows"] - 6, 0)
    return np.asarray((bound + _EXPOSED_LOAD_FRACTION * loading + overhead + spills) * aliasing)


def _compute_costs(nest: LoopNest, f: Features) -> Features:
    """Returns the cycles in the innermost loop, in entering and leaving tiles, and in epilogues."""
    # Each accumulator is loaded and stored. If its lanes hold terms, they are also summed.
    moves = np.where(
        f["lanes_hold_terms"], 4, 2 + f["result_moves"] * (2 - 1 / f["depth_blocks"]) / 2
    )
    edges = f["tiles"] * (f["accumulators"] * moves + _TILE_CYCLES) * nest.has_reduction
    results = np.where(
        f["lanes_hold_terms"], f["accumulators"] / f["tile_vectors"], f["accumulators"]
    )
    epilogue = (instructions_in(nest.epilogue_work, f["lanes"]) + f["epilogue_moves"]) * results
    return {
        "in_steps": f["iterations"] * _iteration_cycles(nest, f),
        "in_edges": edges + _RUN_CYCLES * f["runs"],
        "in_epilogue": f["tiles"] / f["depth_blocks"] * epilogue / _ARITHMETIC_PORTS,
    }


def _packing_costs(f: Features) -> Features:
    # A packed copy that outgrows L2 is evicted to L3 and fetched again, which costs up to double.
    eviction = np.clip(f["packed_in_l2"], 1, 2)
    return {
        "in_copies": f["copied"] / _COPIED_BYTES_PER_CYCLE * eviction,
        "in_copy_moves": f["copy_moves"] * 0.7,
        "in_copy_arithmetic": f["copy_arithmetic"] / _ARITHMETIC_PORTS,
    }


def estimate(nest: LoopNest, f: Features, cpu: CpuHardware) -> tuple[Features, Array]:
    """Returns the pretrained model's features, and the cycles of all the runs of the nest.

    These features mean the same for any program and CPU. Each one named ``in_...`` is the fraction
    of the time that one cost takes.
    """
    compute_costs, packing_costs = _compute_costs(nest, f), _packing_costs(f)
    memory_costs = {f"in_{name}": f[name] / rate for name, rate in _BYTES_PER_CYCLE.items()}
    memory_costs["in_pieces"] = f["pieces"] * _CYCLES_FOR_A_PIECE
    compute, memory = sum(compute_costs.values()), sum(memory_costs.values())
    exposed = _EXPOSED_OVERLAP_FRACTION * np.minimum(compute, memory)
    serial = np.maximum(compute, memory) + exposed + sum(packing_costs.values())
    launching = _PARALLEL_LAUNCH_CYCLES * f["launches"]
    cycles = serial / (f["balance"] * cpu.threads) + launching
    costs = compute_costs | memory_costs | packing_costs
    size = sum(f[name] for name in ("arithmetic", "shared_arithmetic", "loads", "stores", "moves"))
    return {
        **{name: cost / serial for name, cost in costs.items()},
        **{name: f[name] for name in f if name not in (*_AMOUNTS, *_BYTES_PER_CYCLE)},
        "in_launches": launching / cycles,
        "in_memory": memory / serial,
        "cycles_a_run": serial / f["runs"],
        "cycles_a_tile": serial / f["tiles"],
        "port_use": f["arithmetic"] * f["iterations"] / _ARITHMETIC_PORTS / costs["in_steps"],
        "loop_size": size,
        "has_reduction": np.full(cycles.shape, nest.has_reduction),
        "itemsize": np.full(cycles.shape, cpu.vector_bytes / nest.lanes),
    }, cycles
