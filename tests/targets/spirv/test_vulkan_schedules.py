"""Tests of schedules on a real Vulkan driver: the tuner's candidates, and those written by hand."""

import catalogue
import numpy as np
import pytest
import unusual_programs
from candidates import candidate
from support import assert_matches_reference, chain, program, random_inputs

import tilewright as tw
from benchmarks.correctness.schedule_fuzzing.sequences import failure_of
from tilewright.primitives.schedule import scheduled_func
from tilewright.scheduler.spaces.target_rules import space_for
from tilewright.targets.spirv import target as vulkan

pytestmark = pytest.mark.usefixtures("validated")


@pytest.mark.parametrize(
    "knobs", [{}, {"stage_0": 1, "stage_1": 1, "depth": 8}, {"mode": 1}], ids=str
)
@pytest.mark.parametrize("spec", catalogue.RAGGED)
def test_each_workload_matches_numpy(spec, knobs):
    workload = tw.workloads.from_spec(spec)
    kernel = tw.compile(candidate(workload, **knobs), "vulkan", check=False)
    catalogue.assert_matches_numpy(spec, kernel, random_inputs(workload))


@pytest.mark.parametrize("name", unusual_programs.UNUSUAL_PROGRAMS)
def test_odd_programs_match_numpy(name):
    odd = tw.parse(unusual_programs.UNUSUAL_PROGRAMS[name][0])
    unusual_programs.assert_matches_numpy(name, tw.compile(odd, "vulkan"), random_inputs(odd))


@pytest.mark.parametrize("seed", range(100, 130))
def test_random_sequences_of_steps_match_the_reference(seed):
    failure = failure_of(seed, "vulkan")
    assert failure is None or "workgroups cannot wait" in failure


def checked_spirv(sch, target="vulkan"):
    """Assert that a schedule's results are right, and return its disassembled SPIR-V."""
    return assert_matches_reference(sch, target).source("spirv")


def test_staging_fetches_vectors_between_barriers():
    knobs = {"stage_0": 1, "stage_1": 1, "depth": 16, "pad": 1, "x_axis": 1}
    single, double = (
        checked_spirv(candidate(tw.workloads.matmul(24, 32, 48), **knobs, double=n)) for n in (0, 1)
    )
    assert "OpLoad %v4float" in single
    assert (single.count("OpControlBarrier"), double.count("OpControlBarrier")) == (2, 1)


def test_threads_share_a_reduction_through_subgroups_only_where_there_are_some():
    knobs, gemv = {"mode": 1, "threads_x": 64, "threads_y": 1}, tw.workloads.gemv(5, 700)
    assert "OpGroupNonUniformFAdd" in checked_spirv(candidate(gemv, **knobs))
    minimum = "vulkan:profile=minimum"
    plain = checked_spirv(candidate(gemv, minimum, **knobs), minimum)
    assert [line.split()[-1] for line in plain.splitlines() if "OpCapability" in line] == ["Shader"]


def test_a_long_reduction_is_split_among_workgroups():
    sch = candidate(tw.workloads.gemv(3, 5000), structure="split")
    assert "rfactor" in str(sch.trace)
    assert_matches_reference(sch, "vulkan")


@pytest.mark.parametrize("dtype", ["bfloat16", "int16", "uint8", "int64"])
def test_less_common_types_match_the_reference(dtype):
    assert_matches_reference(candidate(tw.workloads.matmul(5, 12, 7, dtype)), "vulkan")


def test_a_schedule_in_tvms_style():
    sch = tw.Schedule(tw.workloads.matmul(20, 20, 20))
    local = sch.cache_write("matmul", 0, "local")
    i, j, k = sch.get_loops("matmul")
    (by, ty), (bx, tx), (k0, _) = (sch.split(loop, [None, 8]) for loop in (i, j, k))
    sch.reorder(by, bx, ty, tx)
    for loop, axis in (
        (by, "blockIdx.y"),
        (bx, "blockIdx.x"),
        (ty, "threadIdx.y"),
        (tx, "threadIdx.x"),
    ):
        sch.bind(loop, axis)
    sch.reverse_compute_at(local, tx)
    for operand in "AB":
        shared = sch.cache_read("matmul", operand, "shared")
        sch.compute_at(shared, k0)
        for loop, axis in zip(sch.get_loops(shared)[-2:], "yx", strict=True):
            sch.bind(loop, f"threadIdx.{axis}")
    sch.decompose_reduction("matmul", k0)
    assert (
        assert_matches_reference(sch, "vulkan").plan.needs.limits["shared_bytes"] == 2 * 8 * 8 * 4
    )


def test_a_serial_loop_around_workgroups_runs_on_the_host():
    wave = ("wave", "i=5, j=9", "Y[i + 1, j] = Y[i, j + 1] + 1.0")
    sch = tw.Schedule(program("Y[6, 10]", "", wave))
    sch.bind(sch.get_loops("wave")[1], "blockIdx.x")
    assert len(assert_matches_reference(sch, "vulkan").plan.at({})) == 5


@pytest.mark.parametrize("profile", ["minimum", "mobile", "desktop"])
def test_the_search_stays_within_a_profile(profile):
    """``target.plan`` raises an error for a candidate that exceeds any limit."""
    target = tw.target(f"vulkan:profile={profile}")
    for workload in (tw.workloads.matmul(4096, 4096, 512), tw.workloads.softmax(200_000, 40)):
        space = space_for(workload, target)
        for vector in space.sample(np.random.default_rng(0), 4):
            target.plan(workload, scheduled_func(space.build(vector)))


def test_a_schedule_past_a_limit_is_refused_with_both_numbers():
    sch = tw.Schedule(chain(10, 256))
    sch.bind(sch.get_loops("scale")[1], "threadIdx.x")
    with pytest.raises(
        tw.TargetError, match="256 invocations in a workgroup, and the limit of mobile is 128"
    ):
        tw.compile(sch, "vulkan:profile=mobile")


def test_float64_is_never_demoted():
    with pytest.raises(tw.TargetError, match="float64, which mobile lacks"):
        tw.compile(tw.workloads.matmul_f64(4, 4, 4), "vulkan:profile=mobile")


def test_a_driver_that_truncates_long_loops_raises_an_error(monkeypatch):
    monkeypatch.setattr(vulkan, "truncates_long_loops", lambda device: True)
    with pytest.raises(tw.TargetError, match="silently stops after 65,535"):
        tw.compile(tw.Schedule(tw.workloads.matmul(64, 64, 64)), "vulkan", check=False)


def test_nan_and_infinity_are_preserved_where_the_device_can():
    for name, is_declared in (("desktop", True), ("minimum", False)):
        kernel = tw.compile(tw.workloads.softmax(2, 8), f"vulkan:profile={name}", check=False)
        assert ("inf_nan_preserve" in kernel.plan.needs.features) == is_declared
