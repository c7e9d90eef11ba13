"""Tests of training the model on recorded timings, and of reusing schedules across shapes."""

import shutil

import numpy as np
import pytest
from support import ROOT

import tilewright as tw
from tilewright.cli import main
from tilewright.cost_model.cpu.pretrained import PretrainedModel
from tilewright.primitives.core.trace import Step, Trace
from tilewright.scheduler.measuring.outcome import Outcome
from tilewright.scheduler.records.trials import Records
from tilewright.scheduler.search import evolution, training
from tilewright.scheduler.spaces.cpu import model_files
from tilewright.scheduler.spaces.cpu.space import CpuSpace


def is_lucky(space, vectors):
    """Whether candidates have a property that the analytic estimate has no liking for."""
    lucky = np.zeros(len(vectors), bool)
    for features, rows in space.described_stages(vectors):
        lucky[rows] = features["tile_rows"] == 2
    return lucky


def record_timings(db, size):
    """Records made-up timings: the analytic estimate, times ten unless the candidate is lucky."""
    workload, target = tw.workloads.matmul(size, size, size), tw.target("cpu:threads=2")
    space = CpuSpace(workload, target, model_source=lambda: None)
    vectors = space.sample(np.random.default_rng(size), 150)
    latencies = space.describe(vectors)[1] * np.where(is_lucky(space, vectors), 1e-9, 1e-8)
    with Records(db, workload, target.machine, writes=True) as records:
        for n, (vector, latency) in enumerate(zip(vectors, latencies.tolist(), strict=True)):
            decisions, trace = space.decisions(vector), Trace((Step("unroll", (n,), (), None),))
            records.add(trace, "cpu", decisions, Outcome("ok", latency))


def test_a_trained_model_corrects_the_estimate_and_tuning_uses_it(tmp_path, db, capsys):
    for size in (64, 100, 200):
        record_timings(db, size)
    record_timings(unseen := tmp_path / "unseen.db", 144)
    assert main(["model", "train", "--db", str(db)]) == 0
    assert "450 trials of 3 programs" in capsys.readouterr().out
    scores = training.evaluate(training.trial_sets_in(unseen), model_files.current_model())
    assert scores["model"][1] > 0.7 > max(scores["analytic estimate"][1], scores["random picks"][1])
    assert main(["model", "eval", "--db", str(unseen)]) == 0
    assert f"| model | {scores['model'][1]:.3f} |" in capsys.readouterr().out
    space = CpuSpace(tw.workloads.matmul(90, 90, 90), tw.target("cpu:threads=2"))
    vectors = space.sample(np.random.default_rng(0), 500)
    assert is_lucky(space, vectors)[space.describe(vectors)[1].argmin()]


def test_an_empty_database_or_a_damaged_model_is_explained(tmp_path, db, capsys):
    assert main(["model", "train", "--db", str(db)]) == 2
    assert "Tune some programs first" in capsys.readouterr().err
    for content in (b"", b"{not a model"):
        (tmp_path / "bad.ubj").write_bytes(content)
        with pytest.raises(tw.Error, match="damaged"):
            PretrainedModel.read(tmp_path / "bad.ubj")


def record_winner(db, settings):
    """Records a schedule of a small product as its winner, with the other knobs at their first."""
    workload, target = tw.workloads.matmul(60, 64, 64), tw.target("cpu")
    space = CpuSpace(workload, target)
    vector = space.closest_vector(settings, space.sizes * 0)
    with Records(db, workload, target.machine, writes=True) as records:
        trace, decisions = space.build(vector).trace, space.decisions(vector)
        records.set_winner(records.add(trace, "cpu", decisions, Outcome("ok", 1)), 1)
    return str(trace).rstrip()


def chosen_trace(db, *sizes):
    return tw.compile(tw.workloads.matmul(*sizes), db=db, check=False).source("schedule")


def test_the_best_schedule_of_a_similar_shape_is_reused_but_not_that_of_a_distant_one(
    db, monkeypatch
):
    monkeypatch.setattr(evolution, "_MAX_SLOWDOWN_OF_A_SUGGESTION", np.inf)
    trace = record_winner(db, {"block 0: rows": 7, "block 0: vector axis": 1})
    assert chosen_trace(db, 70, 80, 64) == trace
    assert chosen_trace(db, 700, 800, 64) != trace


def test_a_winner_that_does_not_suit_the_next_shape_gives_way_to_the_prediction(db, tmp_path):
    record_winner(db, {"block 0: rows": 1, "block 0: vector axis": 0})
    assert chosen_trace(db, 70, 80, 64) == chosen_trace(tmp_path / "empty.db", 70, 80, 64)


def test_a_model_for_an_older_space_is_passed_over_with_a_warning():
    model_files.user_model_path().parent.mkdir(parents=True)
    shutil.copy(ROOT / "tests/formats/1/model.ubj", model_files.user_model_path())
    with pytest.warns(RuntimeWarning, match="older search space"):
        assert model_files.current_model().is_current
