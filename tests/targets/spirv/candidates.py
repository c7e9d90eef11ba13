"""Building the candidates of the Vulkan space that make some decisions."""

import numpy as np

import tilewright as tw
from tilewright.scheduler.search.evolution import EvolutionarySearch
from tilewright.scheduler.spaces.target_rules import space_for

SMALL_TILES = {
    "threads_x": 4,
    "threads_y": 2,
    "columns": 4,
    "rows": 2,
    "unroll": 1,
    "mode": 0,
    "threads_along_rows": 4,
    "threads_across_rows": 2,
    "rows_of_a_thread": 2,
    "vector": 4,
    **dict.fromkeys(("stage_0", "stage_1", "prefetch", "subgroup_tile"), 0),
}


def candidate(workload, target="vulkan", structure="fused", **knobs):
    """Return a candidate with small tiles and the given knobs, with each of its steps proved."""
    space, wanted = space_for(workload, tw.target(target)), SMALL_TILES | knobs
    vector = space.sample(np.random.default_rng(0), 1)[0]
    vector[0] = space.knobs[0].values.index(structure)
    for n, knob in enumerate(space.knobs):
        name = knob.name.partition(": ")[2].replace(" ", "_")
        if wanted.get(name) in knob.values:
            vector[n] = knob.values.index(wanted[name])
        elif name == "x_axis":
            vector[n] = len(knob.values) - 1
        elif name == "y_axis":
            vector[n] = 0
    return tw.Schedule.from_trace(workload, space.build(vector).trace)


def predicted(workload, target):
    """Return the schedule that the cost model ranks first, without proofs."""
    space = space_for(workload, tw.target(target))
    return space.build(EvolutionarySearch(space, 0).propose(1)[0])
