"""Estimates the time of a CPU tiling from first principles, in cycles of a typical wide core.

The estimate only has to rank candidates. It picks the first ones to be measured, and the learned
models correct it. The argument ``f`` always holds the result of ``features.describe``.
"""

import numpy as np

from tilewright.programs.dtypes import Array
from tilewright.targets.cpu.passes.math_functions import INSTRUCTION_COUNTS

from ..loop_nest import Features, LoopNest, Work
from .features import CpuHardware

_ARITHMETIC_PORTS = _LOAD_PORTS = 2
_ACCUMULATOR_LATENCY = 4
_SCALAR_CALL_CYCLES = 25
_LOOP_EXIT_CYCLES = 20
_PARALLEL_LAUNCH_CYCLES = 5000
_BYTES_PER_CYCLE = {"misses_l1": 40, "misses_l2": 16, "misses_l3": 5}
_COPIED_BYTES_PER_CYCLE = 10
_SIZE_DEPENDENT_FEATURES = ("steps", "copied", "shuffled", "transposed", *_BYTES_PER_CYCLE)
"""These grow with the program, so the pretrained model sees their fractions of the time instead."""
_EXPOSED_LOAD_FRACTION = 0.3
"""Arithmetic never hides loads entirely, because they share the front end and often the core."""
_EXPOSED_OVERLAP_FRACTION = 0.15
"""Compute and memory time overlap, except for this fraction of the shorter one."""


def _vector_instructions(work: Work) -> float:
    """Counts the instructions, including those of math functions that lowering vectorizes."""
    return work.operations + sum(INSTRUCTION_COUNTS.get(name, 0) for name in work.calls)


def _cycles_per_vector(work: Work, lanes: int) -> float:
    """Code with branches, and math functions that have no vector form, run one lane at a time."""
    instructions = _vector_instructions(work) * (lanes if work.has_branches else 1)
    scalar_calls = sum(name not in INSTRUCTION_COUNTS for name in work.calls)
    return instructions / _ARITHMETIC_PORTS + scalar_calls * lanes * _SCALAR_CALL_CYCLES


def _compute_costs(nest: LoopNest, f: Features) -> Features:
    """Returns the cycles in the innermost loop, in entering and leaving tiles, and in epilogues."""
    arithmetic = f["accumulators"] * _cycles_per_vector(nest.work, nest.lanes)
    loading = (f["loads"] + f["gathers"] * nest.lanes * 1.5) / _LOAD_PORTS
    bound = np.maximum(np.maximum(arithmetic, loading), _ACCUMULATOR_LATENCY * nest.has_reduction)
    spilled = f["spilled"] * nest.has_reduction
    iteration = bound + _EXPOSED_LOAD_FRACTION * loading + 2 * spilled + 0.5 / f["unrolled"]
    aliasing = 1 + 0.01 * np.maximum(f["aliased_rows"] - 6, 0)
    tiles = f["steps"] / (f["tile_steps"] * f["unrolled"])
    if nest.has_reduction:
        # Each accumulator is loaded and stored. If its lanes hold terms, they are also summed.
        moves = np.where(f["scatters"], nest.lanes, 1) * np.where(f["vector_is_step"], 6, 2)
        edges = tiles * (f["accumulators"] * moves + _LOOP_EXIT_CYCLES)
    else:
        edges = tiles * f["scatters"] * nest.lanes * f["accumulators"]
    results = np.where(f["vector_is_step"], f["rows"] / nest.lanes, f["accumulators"])
    epilogues = tiles / f["depth_blocks"] * results
    return {
        "in_steps": f["steps"] * (iteration * aliasing),
        "in_edges": edges,
        "in_epilogue": epilogues * _cycles_per_vector(nest.epilogue_work, nest.lanes),
    }


def _packing_costs(f: Features) -> Features:
    """Returns the cycles spent on packing by plain copies, by shuffles and element by element."""
    # A packed copy that outgrows L2 is evicted to L3 and fetched again, which costs up to double.
    eviction = np.clip(f["packed_in_l2"], 1, 2)
    return {
        "in_copies": f["copied"] / _COPIED_BYTES_PER_CYCLE * eviction,
        "in_shuffles": f["shuffled"] * 0.4 * eviction,
        "in_gathers": f["transposed"] * 1.5 * eviction,
    }


def estimate(nest: LoopNest, f: Features, cpu: CpuHardware) -> tuple[Features, Array]:
    """Returns the pretrained model's features, and the cycles of all the runs of the nest.

    These features mean the same for any program and CPU. Each one named ``in_...`` is the fraction
    of the time that one cost takes.
    """
    compute_costs, packing_costs = _compute_costs(nest, f), _packing_costs(f)
    memory_costs = {f"in_{name}": f[name] / rate for name, rate in _BYTES_PER_CYCLE.items()}
    compute, memory = sum(compute_costs.values()), sum(memory_costs.values())
    exposed = _EXPOSED_OVERLAP_FRACTION * np.minimum(compute, memory)
    serial = np.maximum(compute, memory) + exposed + sum(packing_costs.values()) + _LOOP_EXIT_CYCLES
    launching = _PARALLEL_LAUNCH_CYCLES * f["launches"]
    cycles = serial * f["repeats"] / (f["balance"] * cpu.threads) + launching
    constants = {
        "operations": _vector_instructions(nest.work),
        "epilogue_operations": _vector_instructions(nest.epilogue_work),
        "step_axes": len(nest.extents) - nest.spatial_count,
        "operands": len(nest.operands),
        "itemsize": cpu.vector_bytes / nest.lanes,
    }
    costs = compute_costs | memory_costs | packing_costs
    return {
        **{name: cost / serial for name, cost in costs.items()},
        **{name: column for name, column in f.items() if name not in _SIZE_DEPENDENT_FEATURES},
        "in_launches": launching / cycles,
        "cycles_a_share": serial,
        "cycles_a_step": costs["in_steps"] / f["steps"],
        **{name: np.full(cycles.shape, value) for name, value in constants.items()},
    }, cycles
