"""A kernel says where its schedule came from, and no schedule is dropped in silence."""

import numpy as np
import pytest
from support import chain, program

import tilewright as tw
from tilewright.primitives.core.trace import Step, Trace
from tilewright.scheduler.measuring.outcome import Outcome
from tilewright.scheduler.records.trials import Records
from tilewright.targets.cpu.target import CpuTarget

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def record(db, trace):
    with Records(db, chain(), tw.target("cpu").machine, writes=True) as records:
        records.add(trace, None, {}, Outcome("ok", 1e-6))


def inlined():
    sch = tw.Schedule(chain())
    sch.compute_inline("scale")
    return sch


def sabotage(monkeypatch, change):
    """Makes the CPU target call ``change`` on the result of every kernel that has a schedule."""
    build = CpuTarget.build

    def faulty_build(self, workload, func):
        kernel = build(self, workload, func)
        if not func.same_as(workload.func):
            run = kernel._run
            kernel._run = lambda values, sizes: (run(values, sizes), change(values[-1]))
        return kernel

    monkeypatch.setattr(CpuTarget, "build", faulty_build)


def test_each_route_names_its_origin(db):
    assert tw.compile(inlined()).origin == "given"
    assert tw.compile(chain(), db=db).origin == "predicted"
    record(db, inlined().trace)
    assert tw.compile(chain(), db=db, check=False).origin == "tuned"


def test_a_recorded_schedule_that_no_longer_applies_is_dropped_aloud(db):
    record(db, Trace([Step("compute_inline", ("shift",), (), None)]))
    with pytest.warns(
        RuntimeWarning, match="a tuned schedule of main is dropped: .*compute_inline"
    ) as caught:
        assert tw.compile(chain(), db=db).origin == "predicted"
    assert [warning.filename for warning in caught] == [__file__]


def test_schedules_that_lose_a_nan_are_dropped_aloud(db, monkeypatch):
    sabotage(monkeypatch, lambda y: np.copyto(y, 0, where=np.isnan(y)))
    with pytest.warns(RuntimeWarning) as caught:
        kernel = tw.compile(chain(), db=db)
    assert (kernel.origin, kernel.is_checked) == ("unscheduled", True)
    assert "wrong result" in str(caught[0].message)
    assert "unscheduled, since none of the schedules" in str(caught[-1].message)
    with pytest.raises(tw.ScheduleError, match=r"step 1, .* with NaN"):
        tw.compile(inlined())


def test_the_winner_of_a_search_is_tried_on_hard_data(db, monkeypatch):
    sabotage(monkeypatch, lambda y: np.copyto(y, 0, where=np.isnan(y)))
    with pytest.warns(RuntimeWarning) as caught:
        result = tw.tune(chain(), trials=2, db=db, progress=False)
    assert (result.kernel.origin, result.failures) == ("unscheduled", {})
    assert "a tuned schedule of main is dropped: main gives a wrong result" in str(
        caught[0].message
    )
    monkeypatch.undo()
    assert tw.compile(chain(), db=db).origin == "tuned"


def test_an_internal_error_is_not_taken_for_a_bad_schedule(db, monkeypatch):
    sabotage(monkeypatch, lambda y: {}["bug"])
    with pytest.raises(KeyError, match="bug"):
        tw.compile(chain(), db=db)


def test_a_search_that_measured_nothing_is_not_tuned(db):
    with pytest.warns(RuntimeWarning, match="not tuned: 0.001 s were too few"):
        assert tw.tune(chain(), seconds=1e-3, db=db, progress=False).kernel.origin == "predicted"


def test_a_check_that_saw_only_nan_does_not_count():
    logarithm = program("X[8] Y[8]", "", ("log", "i=8", "Y[i] = T.log(X[i] * X[i] * -1.0 - 1.0)"))
    with pytest.warns(RuntimeWarning, match="not checked.*inputs="):
        assert not tw.compile(tw.Schedule(logarithm)).is_checked
