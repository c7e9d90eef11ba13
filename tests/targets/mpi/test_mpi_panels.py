"""Tests of reductions that run in panels: the order of their transfers, and their results."""

import numpy as np
import pytest
from support import chain, program, random_inputs, refusal

import tilewright as tw
from tilewright.cost_model.mpi import Rates
from tilewright.primitives.schedule import scheduled_func, with_pinned_layouts
from tilewright.scheduler.spaces.mpi.space import MpiSpace
from tilewright.targets.mpi.planning.regions import RankGrid
from tilewright.targets.mpi.runtime.operations import Copy, RunKernel, Transfer, Wait

pytestmark = pytest.mark.xdist_group("ranks")
LETTERS = {Transfer: "T", Wait: "W", RunKernel: "K", Copy: "c"}


@pytest.fixture(scope="module", autouse=True)
def stop_the_ranks():
    yield
    tw.target("mpi:3").close()


def pinned_matmul(sizes, dims):
    sch = tw.Schedule(tw.workloads.matmul(*sizes))
    for name, dim in zip("ABC", dims, strict=True):
        sch.shard(name, dim, [0])
    return sch


def spelled(script):
    return "".join(LETTERS[type(op)] for op in script.operations)


def spelled_on_two_ranks(sch):
    plan = tw.compile(sch, "mpi:2", check=False).plan
    (text,) = {spelled(plan.script(rank)) for rank in range(2)}
    return text


def test_remote_panels_are_in_flight_from_before_the_first_local_one():
    sch = pinned_matmul((16, 16, 16), (0, 0, 0))
    sch.stream(sch.get_loops("matmul")[2], 8, overlap=4)
    assert spelled_on_two_ranks(sch).replace("c", "") == "TK" * 4 + "WK" * 4


def test_a_rank_sends_the_other_part_of_a_sum_while_it_computes_its_own():
    sch = pinned_matmul((16, 16, 16), (1, 0, 0))
    i, _, k = sch.get_loops("matmul")
    sch.distribute(k, [0])
    sch.stream(i, 2)
    assert spelled_on_two_ranks(sch) == "KTKWc"


def test_half_of_each_row_of_a_tall_operand_is_read_in_place():
    sch = pinned_matmul((64, 8, 16), (0, 0, 0))
    sch.stream(sch.get_loops("matmul")[2], 2)
    assert spelled_on_two_ranks(sch) == "TKWK"


def test_a_sum_is_scattered_straight_to_a_pinned_layout():
    sch = pinned_matmul((16, 16, 16), (1, 0, 1))
    sch.distribute(sch.get_loops("matmul")[2], [0])
    assert spelled_on_two_ranks(sch).count("T") == 1


def test_only_a_loop_of_a_reduction_that_leaves_no_gaps_is_streamed():
    sch = tw.Schedule(chain())
    assert "no loop of a reduction" in refusal(sch, "stream", sch.get_loops("scale")[0], 2)
    sch = tw.Schedule(program("X[4, 3] Y[8]", "", ("sum", "i=4, k=3R", "Y[2 * i] += X[i, k]")))
    assert refusal(sch, "stream", sch.get_loops("sum")[0], 2).endswith("Legal loops: k_.")


@pytest.mark.parametrize(
    ("sizes", "dims"),
    [((1024,) * 3, (0, 0, 0)), ((1024,) * 3, (1, 0, 0)), ((256, 256, 8192), (0, 0, 0))],
)
def test_the_space_has_a_plan_that_hides_a_slow_link(sizes, dims):
    space = MpiSpace(with_pinned_layouts(pinned_matmul(sizes, dims)), RankGrid((2,)), None, Rates())
    least = min(candidate.moved_bytes for candidate in space.candidates)
    arithmetic = np.prod(sizes) / Rates.flops
    space.set_rates(Rates(bandwidth=least / arithmetic, overlap=1))
    overlaps = np.array([c.mappings[0].lookahead > 0 for c in space.candidates])
    assert space.estimates[~overlaps].min() > 1.5 * space.estimates[overlaps].min()


@pytest.mark.parametrize(("level", "overlap"), [(0, 2), (1, False), (2, 3)])
@pytest.mark.parametrize("init", [(), ("C[i, j] = 3",)])
def test_panels_of_any_loop_give_the_right_sums(level, overlap, init):
    block = ("dot", "i=13, j=7, k=11R", "C[i, j] += A[i, k] * B[k, j]", *init)
    sch = tw.Schedule(program("A[13, 11]:int32 B[11, 7]:int32 C[13, 7]:int32", "", block))
    loops = sch.get_loops("dot")
    sch.distribute(loops[2], [0])
    sch.stream(loops[level], 3, overlap)
    kernel, (a, b, *old) = (
        tw.target("mpi:3").build(sch.program, scheduled_func(sch)),
        random_inputs(sch.program),
    )
    expected = a @ b + (old[0] if old else 3)
    result = kernel(a, b, *old)
    np.testing.assert_array_equal(old[0] if old else result, expected)
