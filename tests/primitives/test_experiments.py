"""Experimenting with schedules: copying, undoing, replaying traces, comparing and sampling."""

import json
import runpy

import pytest
from support import ROOT, assert_matches_reference, chain

import tilewright as tw


def tile_and_vectorize(sch):
    i, j, k = sch.get_loops("matmul")
    j0, j1 = sch.split(j, sch.sample_perfect_tile(j, 2))
    sch.reorder(i, j0, k, j1)
    sch.vectorize(j1)


def test_a_copy_is_independent_and_shares_handles():
    sch = tw.Schedule(chain())
    i, _ = sch.get_loops("scale")
    clone = sch.copy()
    clone.parallel(i)
    assert str(sch) == str(tw.Schedule(chain()))
    assert "+    for i_ in T.parallel(10):" in sch.diff(clone)
    assert sch.diff(sch.copy()) == ""


def test_undo_takes_back_a_step_and_skips_lookups():
    sch = tw.Schedule(chain())
    start, (i, _) = str(sch), sch.get_loops("scale")
    sch.split(i, [None, 3])
    sch.get_loops("shift")
    sch.undo()
    assert str(sch) == start
    sch.parallel(i)
    sch.undo()
    with pytest.raises(tw.ScheduleError, match="no step"):
        sch.undo()


def test_a_trace_replays_on_another_shape():
    sch = tw.Schedule(tw.workloads.matmul(8, 32, 8), seed=1)
    tile_and_vectorize(sch)
    other = tw.Schedule.from_trace(tw.workloads.matmul(5, 37, 11), sch.trace)
    assert "vectorized" in str(other)
    assert_matches_reference(other)


def test_a_replay_that_is_refused_leaves_the_schedule_alone():
    sch = tw.Schedule(chain())
    sch.parallel(sch.get_loops("scale")[0])
    sch.compute_inline("scale")
    trace = tw.Trace.from_json(
        sch.trace.to_json().replace('["scale"],{},null', '["shift"],{},null')
    )
    fresh = tw.Schedule(chain())
    with pytest.raises(tw.ScheduleError, match="unwritten"):
        trace.apply_to_schedule(fresh)
    assert len(fresh.trace) == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[", "not a trace"),
        (json.dumps({"version": 99, "steps": []}), "Upgrade"),
        (json.dumps({"version": 1, "steps": [["show", [], {}, None]]}), "unknown primitive"),
    ],
)
def test_a_bad_trace_is_explained(text, message):
    with pytest.raises(tw.ScheduleError, match=message):
        tw.Schedule.from_trace(chain(), text)


def test_names_stay_text_in_a_printed_trace():
    sch = tw.Schedule(chain())
    sch.annotate("scale", 'a"); raise SystemExit("', "\n")
    names, again = {}, tw.Schedule(chain())
    exec(str(sch.trace), names)
    names["schedule"](again)
    assert again.trace == sch.trace


def test_compare_returns_one_table():
    plain = tw.Schedule(tw.workloads.matmul(16, 16, 16))
    vectors = plain.copy()
    tile_and_vectorize(vectors)
    table = tw.compare({"plain": plain, "vectors": vectors})
    assert list(table) == ["plain", "vectors"]
    assert min(table.values()) > 0
    assert str(table).splitlines()[1].endswith("1.00x")


def test_a_function_with_samples_is_a_space(db):
    result = tw.tune(tw.workloads.matmul(8, 32, 8), space=tile_and_vectorize, trials=20, db=db)
    assert result.trials == 5, "the divisors of 32 up to 16"
    assert "sample_perfect_tile" in str(result.schedule.trace)
    assert_matches_reference(result.schedule)


@pytest.mark.parametrize("lesson", sorted(ROOT.glob("examples/lesson*.py")), ids=lambda p: p.stem)
def test_a_lesson_runs_and_its_schedule_is_right(lesson, capsys):
    names = runpy.run_path(str(lesson), run_name="__main__")
    assert_matches_reference(names["sch"])
    assert "Speed" in capsys.readouterr().out
