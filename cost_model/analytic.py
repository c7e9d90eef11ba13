"""The time of a CPU tiling from first principles, in cycles of a typical wide core.

It only has to rank. It picks the first candidates, and the learned model corrects it.
"""

import numpy as np

from .cpu_features import Features
from .nests import Array, Hardware, Nest, Work

_ARITHMETIC_PORTS = _LOAD_PORTS = 2
_LATENCY = 4
_CALL = 25
_LOOP_EXIT = 20
_LAUNCH = 5000
_BYTES_PER_CYCLE = {"misses_l1": 40, "misses_l2": 16, "misses_l3": 5}
_COPIED_BYTES_PER_CYCLE = 10
_EXPOSED_LOADS = 0.3
"""Loads share the front end, and often the core, so they are never quite free."""
_EXPOSED_MEMORY = 0.15
"""The share of the shorter of arithmetic and memory time that the longer does not hide."""


def _per_vector(work: Work, lanes: int) -> float:
    operations = (work.operations + work.call_operations) * (lanes if work.has_branches else 1)
    return operations / _ARITHMETIC_PORTS + work.scalar_calls * lanes * _CALL


def cycles(nest: Nest, features: Features, hardware: Hardware) -> Array:
    f = features
    has_steps = nest.independent < len(nest.extents)
    arithmetic = f["accumulators"] * _per_vector(nest.work, nest.lanes)
    loading = (f["loads"] + f["gathers"] * nest.lanes * 1.5) / _LOAD_PORTS
    spilled = np.maximum(f["register_pressure"] - 1, 0) * hardware.registers * has_steps
    step = (
        np.maximum(np.maximum(arithmetic, loading), _LATENCY * has_steps) + _EXPOSED_LOADS * loading
    )
    step = (step + 2 * spilled + 0.5 / f["unrolled"]) * (
        1 + 0.01 * np.maximum(f["aliased_rows"] - 6, 0)
    )
    tiles = f["steps"] / (f["tile_steps"] * f["unrolled"])
    moved = np.where(f["scatters"], nest.lanes, 1) * np.where(f["vector_is_step"], 6, 2)
    edges = (
        tiles * (f["accumulators"] * moved + _LOOP_EXIT)
        if has_steps
        else tiles * f["scatters"] * nest.lanes * f["accumulators"]
    )
    epilogue = (
        tiles
        / f["depth_blocks"]
        * np.where(f["vector_is_step"], f["rows"] / nest.lanes, f["accumulators"])
    )
    compute = f["steps"] * step + edges + epilogue * _per_vector(nest.epilogue, nest.lanes)
    memory = sum(f[name] / rate for name, rate in _BYTES_PER_CYCLE.items())
    # A copy that outgrows a core's own cache goes out to the shared one, and comes back.
    packing = (
        f["copied"] / _COPIED_BYTES_PER_CYCLE + f["shuffled"] * 0.4 + f["transposed"] * 1.5
    ) * np.clip(f["packed_in_l2"], 1, 2)
    serial = np.maximum(compute, memory) + _EXPOSED_MEMORY * np.minimum(compute, memory) + packing
    return (serial + _LOOP_EXIT) * f["repeats"] / (f["balance"] * hardware.threads) + _LAUNCH * f[
        "launches"
    ]
