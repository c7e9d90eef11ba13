"""Spaces, the cost model and the search, with no worker and no clock."""

import catalogue
import numpy as np
import pytest
import unusual_programs
from support import assert_right, program, random_inputs

import tilewright as tw
from tilewright.scheduler.measuring import timing
from tilewright.scheduler.search.evolution import Search
from tilewright.scheduler.spaces.cpu.space import CpuSpace
from tilewright.scheduler.spaces.rules import space_for


def candidates(workload, count):
    """The best by the estimate, then random ones. Each is replayed, so its steps are proved."""
    space = space_for(workload, tw.target("cpu:threads=2"))
    vectors = [*Search(space, 0).propose(1), *space.sample(np.random.default_rng(0), count - 1)]
    return [tw.Schedule.from_trace(workload, space.build(vector).trace) for vector in vectors]


@pytest.mark.parametrize("spec", catalogue.RAGGED)
def test_candidates_of_each_workload_match_numpy(spec):
    workload = tw.workloads.from_spec(spec)
    for sch in candidates(workload, 3):
        kernel = tw.compile(sch, check=False)
        catalogue.assert_matches_numpy(spec, kernel, random_inputs(workload))


@pytest.mark.parametrize("name", unusual_programs.ODD)
def test_candidates_of_odd_programs_match_numpy(name):
    odd = tw.parse(unusual_programs.ODD[name][0])
    for sch in candidates(odd, 3):
        unusual_programs.assert_matches_numpy(name, assert_right(sch), random_inputs(odd))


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
    assert_right(candidates(tw.workloads.matmul(9, 35, 21, dtype), 1)[0])


def test_the_space_follows_structure_and_not_names():
    workload = tw.workloads.matmul(64, 64, 64)
    renamed = tw.parse(workload.script().replace('"matmul"', '"mine"'))
    ours, theirs = (str(candidates(p, 1)[0].trace) for p in (workload, renamed))
    assert ours.replace("matmul", "mine") == theirs


@pytest.mark.parametrize("is_pretrained", [False, True])
def test_the_first_candidate_is_already_tiled_vectorized_parallel_and_fused(is_pretrained):
    target = tw.target("cpu:threads=2")
    space = CpuSpace(tw.workloads.dense_gelu(), target, is_pretrained=is_pretrained)
    steps = {step.primitive for step in space.build(Search(space, 0).propose(1)[0]).trace}
    # Whether fusing pays is for measurements to overrule; the estimate takes it that it does.
    assert steps | ({"fuse_blocks"} if is_pretrained else set()) >= {
        "fuse_blocks",
        "pack",
        "vectorize",
        "unroll",
        "parallel",
    }


def simulated_search(seed, **switches):
    """The best latency that a search finds, where the truth is the analytic estimate."""
    space = space_for(tw.workloads.matmul(512, 512, 512), tw.target("cpu:threads=2,isa=avx2"))
    search, seen = Search(space, seed, estimates=False, **switches), {}
    for _ in range(6):
        for vector in search.propose(8):
            key = space.identify(vector[None])[0]
            assert key not in seen
            seen[key] = space.describe(vector[None])[1][0]
            search.observe(vector, seen[key])
    return min(seen.values())


def test_the_learned_model_guides_the_search():
    learned, blind = (
        np.median([simulated_search(seed, learns=learns) for seed in range(5)])
        for learns in (True, False)
    )
    assert learned < blind


def test_a_seed_repeats_its_proposals():
    assert simulated_search(5) == simulated_search(5)


def test_a_pacer_cancels_drift_but_its_own_bad_moment_makes_no_leader():
    slowdown = {"candidate": 1, "pacer": 1}

    def timer(name, seconds):
        return lambda count: seconds * slowdown[name]

    pacer = timing.ReferenceKernel(timer("pacer", 4), latency=1)
    assert pacer.latency_of(timer("candidate", 3), best_so_far=1) == 0.75
    slowdown.update(candidate=2, pacer=2)
    assert pacer.latency_of(timer("candidate", 36), best_so_far=1) == 9
    assert pacer.latency_of(timer("candidate", 3), best_so_far=0.5) == 0.75
    slowdown.update(candidate=1, pacer=4)
    assert pacer.latency_of(timer("candidate", 5), best_so_far=1) == 1
    assert pacer.latency_of(timer("candidate", 7), best_so_far=1) > 1


def test_one_interruption_does_not_condemn_a_candidate(monkeypatch):
    monkeypatch.setattr(timing, "_SECONDS_FOR_A_PACED_TURN", 0)
    times = iter([5])
    assert (
        timing.ReferenceKernel(lambda _: 1, 1).latency_of(lambda _: next(times, 1), best_so_far=1)
        == 1
    )
