"""Tests of the sharding primitives, plans and the simulator. No rank is started."""

from itertools import permutations

import numpy as np
import pytest
from catalogue import RAGGED
from support import ROOT, chain, program, refusal
from unusual_programs import UNUSUAL_PROGRAMS

import tilewright as tw
from benchmarks.mpi.rank_cases import chain_of_gathers, lower_bound, stencil_in_time
from tilewright.cli import main
from tilewright.cost_model.mpi import Rates, estimate_time
from tilewright.programs import ir
from tilewright.scheduler.building.local_schedules import LocalSchedules, _scratch_bytes
from tilewright.scheduler.search import over_ranks
from tilewright.scheduler.spaces.mpi.space import MpiSpace
from tilewright.targets.mpi import target as mpi_target
from tilewright.targets.mpi.planning.regions import RankGrid
from tilewright.targets.mpi.runtime.exported import script_as_json, script_from_json
from tilewright.targets.mpi.runtime.operations import views_of


def plan_of(source, target="mpi:2"):
    return tw.compile(source, target, check=False).plan


def collectives(plan, rank=0):
    return [transfer.collective for transfer in plan.script(rank).transfers]


def matmul(*sizes):
    sch = tw.Schedule(tw.workloads.matmul(*sizes or (8, 8, 8)))
    return sch, *sch.get_loops("matmul")


def test_a_loop_that_carries_values_is_refused_with_the_legal_ones():
    sch = tw.Schedule(tw.parse(UNUSUAL_PROGRAMS["a running sum"][0]))
    assert refusal(sch, "distribute", sch.get_loops("rest")[0], [0]).endswith("Legal loops: j_.")


def test_a_dependence_that_an_outer_loop_carries_counts_too():
    sch = tw.Schedule(program("Y[9, 9]", "", ("wave", "i=8, j=8", "Y[i + 1, j + 1] = Y[i, j]")))
    i, j = sch.get_loops("wave")
    sch.copy().parallel(j)
    assert "slab of Y" in refusal(sch, "distribute", i, [0])
    sch.distribute(j, [0])
    assert len(plan_of(sch).script(1).received) >= 7, "each row needs the neighbour's last one"


def test_bad_steps_are_explained():
    sch, i, j, k = matmul()
    sch.distribute(i, [0])
    sch.shard("A", 0, [1])
    assert "grid axis 0 twice" in refusal(sch, "distribute", j, [0])
    assert "twice" in refusal(sch, "distribute", j, [(0, 2, 1)])
    assert "already" in refusal(sch, "distribute", i, [1])
    assert "not -1" in refusal(sch, "distribute", j, [-1])
    assert "overlap to be an integer from 0 up" in refusal(sch, "stream", k, 2, -1)
    assert "limit is 256" in refusal(sch, "stream", k, 1000)
    assert "grid axis 1 twice for A" in refusal(sch, "shard", "A", 1, [1])
    assert "A has 2" in refusal(sch, "shard", "A", 2, [0])
    assert "Known: A, B, C" in refusal(sch, "shard", "Z", 0, [0])
    assert "spread over ranks" in refusal(sch, "fuse", i, j)
    with pytest.raises(tw.TargetError, match="grid axis 1, which the grid 2 lacks"):
        plan_of(sch)


def test_a_later_step_cannot_undo_a_distribution():
    sch = tw.Schedule(chain())
    sch.distribute(sch.get_loops("scale")[1], [0])
    assert "spread over ranks" in refusal(sch, "compute_inline", "scale")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mpi:0", "a grid is written"),
        ("mpi:2x", "a grid is written"),
        ("mpi:1000x1000", "65,536 ranks"),
        ("mpi:2,memory=lots", "a size such as"),
        ("mpi:2,thread=1", "Did you mean 'threads'"),
        ("mpi:2,isa=avx3", "Did you mean 'avx2'"),
        ("mpi:2,isa=neon", "cannot run neon code"),
        ("mpi:4096", "at most 256 ranks"),
    ],
)
def test_a_bad_target_is_explained(text, message):
    with pytest.raises(tw.TargetError, match=message):
        tw.compile(chain(), text)


def test_a_sharding_propagates_and_nothing_moves():
    sch = tw.Schedule(tw.workloads.softmax(8, 6))
    sch.shard("X", dim=0, grid_axes=[0])
    plan = plan_of(sch)
    assert plan.layout["Y"].slices(1) == (slice(4, 8), slice(0, 6))
    assert [op.blocks for op in plan.script(1).operations] == [("max", "exp", "sum", "divide")]


def test_the_needed_collectives_are_inserted():
    sch, _, _, k = matmul()
    sch.distribute(k, [0])
    assert collectives(plan_of(sch)) == ["reduce-scatter"]
    sch = tw.Schedule(tw.workloads.depthwise(height=16, width=4, channels=2))
    sch.shard("X", dim=1, grid_axes=[0])
    assert collectives(plan_of(sch)) == ["halo exchange"]
    sch = tw.Schedule(chain())
    sch.distribute(sch.get_loops("scale")[0], [0])
    sch.distribute(sch.get_loops("shift")[1], [0])
    assert collectives(plan_of(sch)) == ["all-to-all"]


def test_shards_keep_their_encodings():
    plan = plan_of(tw.workloads.matmul(8, 8, 8).with_encoding("B", "constant"))
    assert [local.encodings for local in plan.local_programs(1).values()] == [{"B": "constant"}]


def test_a_local_program_has_the_key_of_the_same_program_at_its_size():
    sch, i, _, _ = matmul(8, 6, 5)
    sch.distribute(i, [0])
    assert plan_of(sch).local_programs(1)[0].key == tw.workloads.matmul(4, 6, 5).key


def test_a_chain_of_gathers_needs_no_more_memory_as_it_grows():
    short, long = (plan_of(chain_of_gathers(count, 64)) for count in (3, 10))
    assert collectives(long) == ["all-gather"] * 10
    assert long.script(0).peak_bytes == short.script(0).peak_bytes


def test_memory_is_not_reused_while_a_transfer_is_pending():
    sch, i, j, k = matmul(32, 32, 32)
    sch.distribute(i, [0])
    sch.distribute(j, [1])
    sch.stream(k, 8)
    script, uses = plan_of(sch, "mpi:2x2").script(3), {}
    for time, op in enumerate(script.operations):
        for view in views_of(op):
            uses.setdefault(view.allocation, []).append(time)
    pairs = permutations([allocation for allocation in uses if not allocation.is_argument], 2)
    sharing = [(a, b) for a, b in pairs if a.offset <= b.offset < a.offset + a.nbytes]
    assert sharing
    assert all(uses[a][-1] < uses[b][0] or uses[b][-1] < uses[a][0] for a, b in sharing)


@pytest.mark.parametrize("spec", RAGGED)
def test_every_plan_balances_the_arithmetic(spec):
    workload = tw.workloads.from_spec(spec)
    for shape in ((2,), (3,), (2, 2), (2, 3)):
        grid = RankGrid(shape)
        for candidate in MpiSpace(workload, grid, None, Rates()).candidates:
            flops = candidate.global_plan.flop_counts
            assert flops.max() <= 1.5 * flops.sum() / grid.count


def test_a_memory_limit_brings_panels_or_a_refusal():
    workload = tw.workloads.matmul(512, 512, 512)
    roomy, tight = (plan_of(workload, f"mpi:4{limit}") for limit in ("", ",memory=1MB"))
    assert tight.script(0).peak_bytes <= 1e6 < roomy.script(0).peak_bytes
    with pytest.raises(tw.TargetError, match=r"needs at least [\d,]+ bytes .* limit is 500,000"):
        plan_of(workload, "mpi:4,memory=500kB")


@pytest.mark.parametrize(("size", "room"), [(4096, 8 / 3), (501, 1.2)])
def test_a_matmul_fits_eight_ranks_down_to_little_more_than_its_shards(size, room):
    limit = int(room * 3 * size * size * 4 / 8)
    plan = plan_of(tw.workloads.matmul(size, size, size), f"mpi:8,memory={limit}")
    assert max(plan.script(rank).peak_bytes for rank in range(8)) <= limit


def test_overlap_hides_transfers_only_where_links_allow():
    def waiting(overlap, hidden):
        sch, i, _, k = matmul(512, 512, 512)
        sch.distribute(i, [0])
        sch.stream(k, 2, overlap)
        return estimate_time(plan_of(sch).script(0), Rates(overlap=hidden)).waiting

    assert waiting(True, 1) == 0 < waiting(True, 0) == pytest.approx(waiting(False, 1))


@pytest.mark.parametrize(
    ("sizes", "ranks"),
    [
        ((4096,) * 3, 64),
        ((65536, 256, 256), 64),
        ((256, 256, 65536), 64),
        ((4096,) * 3, 4096),
    ],
)
def test_simulated_plans_come_close_to_the_lower_bound(sizes, ranks):
    simulated = tw.simulate(tw.workloads.matmul(*sizes), ranks)
    assert 0.99 <= simulated.words / lower_bound(sizes, ranks) <= 1.15
    assert str(simulated).startswith("Simulated")


def test_scripts_are_written_as_released_exports_store_them():
    stored = (ROOT / "tests/formats/1/mpi/rank0.json").read_bytes()
    assert script_as_json(script_from_json(stored)) == stored


def test_the_plan_is_shown(capsys):
    assert main(["show", "gemv:m=8,k=8", "--target", "mpi:2", "--as", "plan"]) == 0
    out = capsys.readouterr().out
    assert "rank 1\n  holds W[4:8, 0:8]" in out
    assert "sends 0 bytes, receives 0 bytes, peak memory 176 bytes" in out


def test_the_plan_changes_with_the_link_between_hosts():
    """Eight ranks share two hosts, so a plan can keep most of its traffic within them."""
    workload = tw.workloads.matmul(1024, 4096, 2048)
    slow = {"hosts": 2, "network_bandwidth": 1e8}
    near, far = tw.simulate(workload, 8), tw.simulate(workload, 8, **slow)
    assert far.words > near.words
    assert far.seconds < 0.8 * tw.simulate(near.schedule, 8, **slow).seconds
    with pytest.raises(tw.Error, match="hosts must be an integer that divides 8 ranks, not 3"):
        tw.simulate(workload, 8, hosts=3)


def test_constants_move_for_free_but_take_memory():
    workload = tw.workloads.matmul(512, 512, 512)
    layer = workload.with_constants({"B": np.zeros((512, 512), "float32")})
    roomy = tw.simulate(layer, 4, bandwidth=1e8)
    assert roomy.words == 0 < tw.simulate(workload, 4, bandwidth=1e8).words
    assert tw.simulate(layer, 4, bandwidth=1e8, memory=roomy.peak_bytes - 1).words > 0


def test_a_time_loop_that_is_too_long_to_share_gets_a_warning():
    with pytest.warns(RuntimeWarning, match="every rank repeats .* 5,000 times in all"):
        tw.simulate(stencil_in_time(16, 5000), 2)


@pytest.mark.parametrize("isa", ["avx2", "avx512"])
def test_a_rank_with_little_memory_packs_no_operand_whole(isa, db):
    local, cpu = tw.workloads.matmul(2048, 2048, 22889), tw.target(f"cpu:threads=1,isa={isa}")
    func = LocalSchedules(cpu, db, rank_memory=400 << 20)(local, True)
    assert not ir.same(func, local.func)
    assert _scratch_bytes(func) == 0


def test_a_plan_that_cannot_fit_this_machine_gets_a_warning(monkeypatch):
    for module in (over_ranks, mpi_target):
        monkeypatch.setattr(module, "usable_memory", lambda *_: 1000)
    with pytest.warns(RuntimeWarning, match="fits the 1,000 bytes that a rank may use here"):
        over_ranks.space_of(tw.workloads.matmul(64, 64, 64), tw.target("mpi:2"))
