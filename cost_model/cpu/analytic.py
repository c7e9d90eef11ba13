"""Estimates the time of a CPU tiling from first principles, in cycles of a typical wide core.

The estimate only has to rank candidates. It picks the first ones to be measured, and the learned
models correct it. The argument ``f`` always holds the result of ``features.describe``.
"""

from dataclasses import dataclass

import numpy as np

from tilewright.programs.dtypes import Array

from ..loop_nest import Features

_PORTS = 2
"""For arithmetic, and as many for loads."""
_WAYS = 8
_AMOUNTS = (
    *("iterations", "tiles", "runs", "pieces", "copied", "copy_moves", "copy_arithmetic"),
    *(
        "misses_l1",
        "misses_l2",
        "misses_l3",
        "restarts_l1",
        "restarts_l2",
        "copy_guards",
        "cold_bytes",
        "speedup",
    ),
)
"""These grow with the program, so the pretrained model sees their fractions of the time instead."""


@dataclass(frozen=True)
class Costs:
    """In cycles, unless they say otherwise. ``pretraining.py costs`` fits them to the timings.

    The fit takes the overheads of loops, tiles, runs and restarts to almost nothing, and the search
    then picks tiny blocks. So those are set by hand, and the others are only near the fit's.
    """

    latency: float = 2.2
    """Of one update of an accumulator."""
    integer_latency: float = 1.5
    other_arithmetic: float = 0.5
    """An instruction beyond the one of each instance. Some go to other ports."""
    settled_guard: float = 2
    """The instructions of a guard that partitioning takes out of the innermost loop."""
    copy_guard: float = 8
    """For each move of a copy that pads."""
    move: float = 0.18
    exposed_loads: float = 0.35
    """The fraction of the loads that arithmetic does not hide, as they share the front end."""
    repeated_load: float = 0.2
    """The fraction that is made of the loads which another row or tap of a tile also makes."""
    spill: float = 1.5
    aliased_row: float = 0.13
    """The fraction that a row adds, of those that compete for a full set of the cache."""
    crowded_set: float = 0.025
    """The same for each time that the loop fills such a set."""
    iteration: float = 0.22
    loop_entry: float = 2
    tile: float = 3
    run: float = 40
    accumulator: float = 3.1
    reloaded_accumulator: float = 1
    lane_sum: float = 1.1
    partial_vector: float = 0.42
    result_move: float = 0.54
    epilogue: float = 0.52
    copied_byte: float = 0.09
    copy_move: float = 0.1
    byte_from_l2: float = 0.03
    byte_from_l3: float = 0.045
    byte_from_memory: float = 0.17
    lone_stream: float = 0.6
    """The fraction that reading one row at a time adds, as too few lines are then on their way."""
    piece: float = 1.2
    restart_from_l2: float = 1
    restart_from_l3: float = 5
    """The wait at the start of a row, until the prefetcher follows it. Nothing hides it."""
    exposed_l2: float = 0.1
    """The same as the next, for the bytes that come from L2."""
    exposed_memory: float = 0.18
    """Compute and memory time overlap, except for this fraction of the shorter one."""
    launch: float = 4300


_COSTS = Costs()
_CYCLES_FOR_A_COLD_BYTE = 0.2


def cold_cycles(f: Features) -> Array:
    """Returns the wait for constants, which the other layers of a model push out of the caches.

    Trials repeat one kernel and do not show it, so it stays apart from what is fitted to them.
    """
    return np.asarray(f["cold_bytes"] * _CYCLES_FOR_A_COLD_BYTE / f["speedup"])


def _iteration_cycles(f: Features, costs: Costs) -> Array:
    instances = f["accumulators"] * f["unrolled"]
    others = np.maximum(f["arithmetic"] - instances, 0) + f["shared_arithmetic"]
    others = others - costs.settled_guard * f["guards"]
    arithmetic = instances / _PORTS + others * costs.other_arithmetic + f["moves"] * costs.move
    loads = f["loads"] - f["repeated_loads"] * (1 - costs.repeated_load)
    loading = np.maximum(loads / _PORTS, f["stores"])
    latency = np.where(f["is_float"], costs.latency, costs.integer_latency)
    latency = latency * f["unrolled"] * f["has_reduction"]
    bound = np.maximum(np.maximum(arithmetic, loading), latency) + costs.exposed_loads * loading
    overhead = costs.iteration + costs.loop_entry / f["trips"] * (f["trips"] > 1)
    overhead += costs.partial_vector * f["partial_vectors"] * (f["loads"] + f["stores"])
    spills = costs.spill * f["spilled"] * f["unrolled"]
    aliasing = 1 + costs.aliased_row * np.maximum(f["aliased_rows"] - 6, 0)
    aliasing += costs.crowded_set * np.clip(f["lines_in_a_set"] / _WAYS - 1, 0, 4)
    return np.asarray((bound + overhead + spills) * aliasing)


def _compute_cycles(f: Features, costs: Costs) -> Features:
    """Returns the cycles in the innermost loop, in entering and leaving tiles, and in epilogues."""
    # Each accumulator is stored, and loaded again for a later block. Its lanes may be summed too.
    moves = costs.accumulator + f["result_moves"] * (2 - 1 / f["depth_blocks"]) * costs.result_move
    moves = np.where(f["lanes_hold_terms"], costs.lane_sum, moves)
    moves = moves + costs.reloaded_accumulator * (1 - 1 / f["depth_blocks"])
    edges = f["tiles"] * (f["accumulators"] * moves + costs.tile) * f["has_reduction"]
    epilogues = f["tiles"] / f["depth_blocks"] * f["epilogue_instructions"]
    return {
        "in_steps": f["iterations"] * _iteration_cycles(f, costs),
        "in_edges": edges + costs.run * f["runs"],
        "in_epilogue": epilogues * costs.epilogue,
    }


def _exposed_cycles(f: Features, costs: Costs) -> Features:
    # A packed copy that outgrows L2 is evicted to L3 and fetched again, which costs up to double.
    eviction = np.clip(f["packed_in_l2"], 1, 2)
    return {
        "in_copies": f["copied"] * costs.copied_byte * eviction,
        "in_copy_moves": f["copy_moves"] * costs.copy_move,
        "in_copy_arithmetic": f["copy_arithmetic"] * costs.other_arithmetic
        + f["copy_guards"] * costs.copy_guard,
        "in_restarts_l1": f["restarts_l1"] * costs.restart_from_l2,
        "in_restarts_l2": f["restarts_l2"] * costs.restart_from_l3,
    }


def _memory_cycles(f: Features, costs: Costs) -> Features:
    lone_stream = 1 + costs.lone_stream / np.maximum(f["streams"], 1)
    return {
        "in_misses_l1": f["misses_l1"] * costs.byte_from_l2,
        "in_misses_l2": f["misses_l2"] * costs.byte_from_l3,
        "in_misses_l3": f["misses_l3"] * costs.byte_from_memory * lone_stream,
        "in_pieces": f["pieces"] * costs.piece,
    }


def estimate(f: Features, costs: Costs = _COSTS) -> tuple[Features, Array]:
    """Returns the pretrained model's features, and the cycles of all the runs of each stage.

    These features mean the same for any program and CPU. Each one named ``in_...`` is the fraction
    of the time that one cost takes.
    """
    parts = [cycles(f, costs) for cycles in (_compute_cycles, _memory_cycles, _exposed_cycles)]
    compute, memory, waiting = (np.sum(list(part.values()), axis=0) for part in parts)
    near = parts[1]["in_misses_l1"] / np.maximum(memory, 1e-9)
    share = near * costs.exposed_l2 + (1 - near) * costs.exposed_memory
    exposed = share * np.minimum(compute, memory)
    serial, launching = (
        np.maximum(compute, memory) + exposed + waiting,
        costs.launch * f["launches"],
    )
    total = serial / f["speedup"] + launching
    size = sum(f[name] for name in ("arithmetic", "shared_arithmetic", "loads", "stores", "moves"))
    return {
        **{name: cycles / serial for part in parts for name, cycles in part.items()},
        **{name: column for name, column in f.items() if name not in _AMOUNTS},
        "in_launches": launching / total,
        "in_memory": memory / serial,
        "cycles_a_run": serial / f["runs"],
        "cycles_a_tile": serial / f["tiles"],
        "port_use": f["arithmetic"] * f["iterations"] / _PORTS / parts[0]["in_steps"],
        "loop_size": size,
    }, total
