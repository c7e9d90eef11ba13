"""Tests of the spaces, the cost model and the search. None starts a worker or times a kernel."""

import catalogue
import numpy as np
import pytest
import unusual_programs
from support import assert_matches_reference, program, random_inputs

import tilewright as tw
from tilewright.scheduler.measuring import timing
from tilewright.scheduler.search.evolution import EvolutionarySearch
from tilewright.scheduler.spaces.cpu.space import CpuSpace
from tilewright.scheduler.spaces.target_rules import space_for
from tilewright.targets.cpu.passes.loop_fitting import lanes_for


def candidates(workload, count):
    """Returns the best schedule by the estimate, then random ones. Replay proves their steps."""
    space = space_for(workload, tw.target("cpu:threads=2"))
    vectors = [
        *EvolutionarySearch(space, 0).propose(1),
        *space.sample(np.random.default_rng(0), count - 1),
    ]
    return [tw.Schedule.from_trace(workload, space.build(vector).trace) for vector in vectors]


@pytest.mark.parametrize("spec", catalogue.RAGGED)
def test_candidates_of_each_workload_match_numpy(spec):
    workload = tw.workloads.from_spec(spec)
    for sch in candidates(workload, 3):
        kernel = tw.compile(sch, check=False)
        catalogue.assert_matches_numpy(spec, kernel, random_inputs(workload))


@pytest.mark.parametrize("name", unusual_programs.UNUSUAL_PROGRAMS)
def test_candidates_of_odd_programs_match_numpy(name):
    odd = tw.parse(unusual_programs.UNUSUAL_PROGRAMS[name][0])
    for sch in candidates(odd, 3):
        unusual_programs.assert_matches_numpy(
            name, assert_matches_reference(sch), random_inputs(odd)
        )


def test_candidates_keep_an_in_out_buffers_contents():
    update = ("dot", "i=13, j=21, k=70R", "Y[i, j] += X[i, k] * W[k, j]")
    workload = program("X[13, 70] W[70, 21] Y[13, 21]", "", update)
    for sch in candidates(workload, 4):
        x, w, y = random_inputs(workload)
        expected = y + x @ w
        tw.compile(sch, check=False)(x, w, y)
        np.testing.assert_allclose(y, expected, atol=1e-5)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int16", "uint8", "int64"])
def test_workloads_take_any_type(dtype):
    assert_matches_reference(candidates(tw.workloads.matmul(9, 35, 21, dtype), 1)[0])


def test_the_space_follows_structure_and_not_names():
    workload = tw.workloads.matmul(64, 64, 64)
    renamed = tw.parse(workload.script().replace('"matmul"', '"mine"'))
    ours, theirs = (str(candidates(p, 1)[0].trace) for p in (workload, renamed))
    assert "mine" in theirs
    assert ours.replace("matmul", "mine") == theirs


def first_primitives(is_pretrained):
    """Returns the primitives in the first candidate for a product with an epilogue."""
    target = tw.target("cpu:threads=2")
    options = {} if is_pretrained else {"model_source": lambda: None}
    space = CpuSpace(tw.workloads.dense_gelu(), target, **options)
    return {
        step.primitive for step in space.build(EvolutionarySearch(space, 0).propose(1)[0]).trace
    }


@pytest.mark.parametrize("is_pretrained", [False, True])
def test_the_first_candidate_is_already_packed_vectorized_unrolled_and_parallel(is_pretrained):
    assert first_primitives(is_pretrained) >= {"pack", "vectorize", "unroll", "parallel"}


def test_the_analytic_estimate_keeps_an_epilogue_in_the_products_loops():
    assert {"fuse_blocks", "compute_nest_at"} & first_primitives(is_pretrained=False)


@pytest.mark.parametrize(
    ("dtype", "lanes"), [("float16", 8), ("bfloat16", 8), ("float32", 8), ("int16", 16)]
)
def test_the_search_and_lowering_agree_on_the_lanes_of_a_vector(dtype, lanes):
    """Half floats are computed in float32, so 8 of them fill a vector of 32 bytes, and not 16."""
    double = ("double", "i=256", "Y[i] = X[i] + X[i]")
    workload = program(f"X[256]:{dtype} Y[256]:{dtype}", "", double)
    space = CpuSpace(workload, tw.target("cpu:isa=avx2"))
    sch = space.build(space.closest_vector({"block 0: vectors": 1}, space.sizes * 0))
    loop = sch.get(sch.get_loops("double")[-1])
    assert int(loop.extent) == lanes_for(loop.body, 32) == lanes


def simulated_search(seed, **switches):
    """Returns the best latency that a search finds, when the analytic estimate is the truth."""
    space = space_for(tw.workloads.matmul(512, 512, 512), tw.target("cpu:threads=2,isa=avx2"))
    search, seen = EvolutionarySearch(space, seed, estimates=False, **switches), {}
    for _ in range(6):
        for vector in search.propose(8):
            key = space.schedule_keys(vector[None])[0]
            assert key not in seen
            seen[key] = space.describe(vector[None])[1][0]
            search.observe(vector, seen[key])
    return min(seen.values())


def test_the_learned_model_guides_the_search():
    learned, unguided = (
        np.median([simulated_search(seed, learns=learns) for seed in range(5)])
        for learns in (True, False)
    )
    assert learned < unguided


def test_a_seed_repeats_its_proposals():
    assert simulated_search(5) == simulated_search(5)


def test_the_reference_kernel_cancels_drift_and_its_own_slowdown_makes_no_false_best():
    slowdown = {"candidate": 1, "reference": 1}

    def timer(name, seconds):
        return lambda count: seconds * slowdown[name]

    reference = timing.ReferenceKernel(timer("reference", 4), latency=1)
    assert reference.latency_of(timer("candidate", 3), best_so_far=1) == 0.75
    # When the whole machine slows down, the ratio to the reference kernel stays the same.
    slowdown.update(candidate=2, reference=2)
    assert reference.latency_of(timer("candidate", 36), best_so_far=1) == 9
    assert reference.latency_of(timer("candidate", 3), best_so_far=0.5) == 0.75
    # When only the reference kernel slows down, a slower candidate can at best tie.
    slowdown.update(candidate=1, reference=4)
    assert reference.latency_of(timer("candidate", 5), best_so_far=1) == 1
    assert reference.latency_of(timer("candidate", 7), best_so_far=1) > 1


def test_one_interrupted_run_does_not_change_a_candidates_latency(monkeypatch):
    monkeypatch.setattr(timing, "_SECONDS_FOR_A_SHORT_TURN", 0)
    times = iter([0.5])
    reference = timing.ReferenceKernel(lambda _: 0.1, 0.1)
    latency = reference.latency_of(lambda _: next(times, 0.1), best_so_far=0.1)
    assert latency == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("calls", "latency"), [([0.15], 0.15), ([0.1, 0.1], 0.1), ([0.1, 0.13, 0.1], 0.1)]
)
def test_a_slow_candidate_runs_only_until_its_rank_is_clear(calls, latency, monkeypatch):
    monkeypatch.setattr(timing, "_SECONDS_FOR_A_SHORT_TURN", 0)
    monkeypatch.setattr(timing, "_SECONDS_FOR_A_TRIAL", 0)
    times, reference = iter(calls), timing.ReferenceKernel(lambda _: 0.1, 0.1)
    found = reference.latency_of(lambda _: next(times), best_so_far=0.1, first_call=0.2)
    assert (found, list(times)) == (pytest.approx(latency), [])
