"""Helpers for testing one rule of a space: building the candidates that make some decisions."""

import numpy as np
from support import random_inputs

import tilewright as tw
from tilewright.scheduler.search.evolution import EvolutionarySearch
from tilewright.scheduler.spaces.cpu.space import CpuSpace

TARGET = "cpu:threads=2"


def space_of(program):
    """Returns the space with its analytic estimate, which does not change with training."""
    return CpuSpace(program, tw.target(TARGET), model_source=lambda: None)


def structures_of(program):
    return list(space_of(program).knobs[0].values)


def first_pick(program):
    """Returns the proved schedule that the estimate ranks first, and its decisions."""
    space = space_of(program)
    (vector,) = EvolutionarySearch(space, 0).propose(1)
    return tw.Schedule.from_trace(program, space.build(vector).trace), space.decisions(vector)


def schedules_with(program, count=3, structure="fused", **knobs):
    """Returns proved random candidates. A knob such as ``pack_0="block"`` is set in every stage."""
    space, schedules = space_of(program), []
    assert structure in space.knobs[0].values
    wanted = {name.replace("_", " "): value for name, value in knobs.items()}
    settings = {k.name: wanted.get(k.name.partition(": ")[2]) for k in space.knobs}
    settings = {name: value for name, value in settings.items() if value is not None}
    assert {name.partition(": ")[2] for name in settings} == set(wanted)
    for vector in space.sample(np.random.default_rng(0), count):
        chosen = space.closest_vector({**settings, "structure": structure}, vector)
        schedules.append(tw.Schedule.from_trace(program, space.build(chosen).trace))
    return schedules


def primitives_in(sch):
    return [step.primitive for step in sch.trace]


def assert_all_match(schedules, oracle, inputs=None):
    """Asserts that each schedule's kernel returns what a NumPy function of its inputs does."""
    inputs = inputs or random_inputs(schedules[0].program)
    for sch in schedules:
        found, expected = tw.compile(sch, TARGET, check=False)(*inputs), oracle(*inputs)
        pairs = zip(found, expected, strict=True) if type(found) is tuple else [(found, expected)]
        for ours, theirs in pairs:
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-3, err_msg=str(sch.trace))
