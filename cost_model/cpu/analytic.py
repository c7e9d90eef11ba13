"""The time of a CPU tiling from first principles, in cycles of a typical wide core.

It only has to rank. It picks the first candidates, and the learned model corrects it.
"""

import numpy as np

from ..loop_nest import Array, Hardware, LoopNest, Work
from .features import Features

_ARITHMETIC_PORTS = _LOAD_PORTS = 2
_LATENCY = 4
_CALL = 25
_LOOP_EXIT = 20
_LAUNCH = 5000
_BYTES_PER_CYCLE = {"misses_l1": 40, "misses_l2": 16, "misses_l3": 5}
_COPIED_BYTES_PER_CYCLE = 10
_COUNTS = ("steps", "copied", "shuffled", "transposed", *_BYTES_PER_CYCLE)
"""They grow with the program, so the pretrained model gets their shares of the time instead."""
_EXPOSED_LOADS = 0.3
"""Loads share the front end, and often the core, so they are never quite free."""
_EXPOSED_MEMORY = 0.15
"""The share of the shorter of arithmetic and memory time that the longer does not hide."""


def _per_vector(work: Work, lanes: int) -> float:
    operations = (work.operations + work.call_operations) * (lanes if work.has_branches else 1)
    return operations / _ARITHMETIC_PORTS + work.scalar_calls * lanes * _CALL


def _terms(nest: LoopNest, f: Features) -> Features:
    """The cycles that one share of the nest spends on each thing."""
    has_steps = nest.independent < len(nest.extents)
    arithmetic = f["accumulators"] * _per_vector(nest.work, nest.lanes)
    loading = (f["loads"] + f["gathers"] * nest.lanes * 1.5) / _LOAD_PORTS
    spilled = f["spilled"] * has_steps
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
    # A copy that outgrows a core's own cache goes out to the shared one, and comes back.
    detour = np.clip(f["packed_in_l2"], 1, 2)
    return {
        "in_steps": f["steps"] * step,
        "in_edges": edges,
        "in_epilogue": epilogue * _per_vector(nest.epilogue, nest.lanes),
        **{f"in_{name}": f[name] / rate for name, rate in _BYTES_PER_CYCLE.items()},
        "in_copies": f["copied"] / _COPIED_BYTES_PER_CYCLE * detour,
        "in_shuffles": f["shuffled"] * 0.4 * detour,
        "in_gathers": f["transposed"] * 1.5 * detour,
    }


def portable(nest: LoopNest, f: Features, hardware: Hardware) -> tuple[Features, Array]:
    """Features that mean the same for any program and CPU, and the cycles of the whole nest."""
    terms = _terms(nest, f)
    compute, memory, packing = (sum(list(terms.values())[n : n + 3]) for n in (0, 3, 6))
    serial = np.maximum(compute, memory) + _EXPOSED_MEMORY * np.minimum(compute, memory) + packing
    serial, launching = serial + _LOOP_EXIT, _LAUNCH * f["launches"]
    cycles = serial * f["repeats"] / (f["balance"] * hardware.threads) + launching
    features = {
        **{name: term / serial for name, term in terms.items()},
        **{name: column for name, column in f.items() if name not in _COUNTS},
        "in_launches": launching / cycles,
        "cycles_a_share": serial,
        "cycles_a_step": terms["in_steps"] / f["steps"],
        "operations": nest.work.operations + nest.work.call_operations,
        "epilogue_operations": nest.epilogue.operations + nest.epilogue.call_operations,
        "step_axes": len(nest.extents) - nest.independent,
        "operands": len(nest.operands),
        "itemsize": hardware.vector_bytes / nest.lanes,
    }
    constants = {name: x for name, x in features.items() if np.ndim(x) == 0}
    return features | {name: np.full(cycles.shape, x) for name, x in constants.items()}, cycles
