"""Candidates reuse the code of the nests that earlier ones had."""

import numpy as np
import pytest
from support import chain, random_inputs

import tilewright as tw
from tilewright.primitives.core.cursor import leaf_blocks
from tilewright.programs.reference.checking import Reference
from tilewright.scheduler.measuring import local_workers
from tilewright.targets.cpu import target as cpu
from tilewright.targets.cpu.pieces import pieces_of


def split(workload, factor):
    sch = tw.Schedule(workload)
    sch.split(sch.get_loops("shift")[0], [None, factor])
    return sch.mod["main"]


def test_only_a_nest_that_changed_is_compiled_again(monkeypatch):
    monkeypatch.setattr(cpu, "MIN_OPERATIONS_FOR_A_THREAD", 0)
    workload, pieces, counts = chain(), {}, []
    (x,) = random_inputs(workload)
    for factor in (2, 3, 2):
        kernel = tw.target("cpu").build_candidate(workload, split(workload, factor), pieces)
        np.testing.assert_array_equal(kernel(x), x * 2 + 1)
        counts.append(len(pieces))
    assert counts == [2, 3, 3]


def test_a_small_program_stays_whole():
    workload, pieces = chain(), {}
    tw.target("cpu").build_candidate(workload, split(workload, 2), pieces)
    assert len(pieces) == 1


@pytest.mark.parametrize(
    ("dtype", "is_padded", "count"),
    [("float32", False, 2), ("float32", True, 1), ("int8", False, 1)],
)
def test_the_users_of_a_padded_or_biased_copy_stay_together(dtype, is_padded, count):
    workload = tw.workloads.int8_matmul_add if dtype == "int8" else tw.workloads.matmul
    sch = tw.Schedule(workload(8, 16, 8))
    others = len(pieces_of(sch.mod["main"])) - 1
    copy = sch.cache_read(leaf_blocks(sch.mod["main"])[0].name, 1, "global")
    if is_padded:
        sch.storage_align(copy, 0, 0, 32, 8)
    assert len(pieces_of(sch.mod["main"])) == others + count


def test_workers_pass_on_the_pieces_that_they_compile():
    workload, target = chain(1500, 1500), tw.target("cpu:threads=1")
    if target.cores < 2:
        pytest.skip("needs two workers")
    with local_workers.LocalWorkers(workload, target, np.inf, max_workers=2) as workers:
        workers.check_against(Reference(workload))
        assert workers.retime("first", split(workload, 2), 1).status == "ok"
        first, second = workers._workers
        assert (len(first.unsent), len(second.unsent)) == (0, 2)
        workers._last_worker["second"] = second
        assert workers.retime("second", split(workload, 3), 1).status == "ok"
        assert (len(first.unsent), len(second.unsent)) == (1, 0)
