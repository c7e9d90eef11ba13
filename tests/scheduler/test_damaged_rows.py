"""A database whose file is sound but whose rows are not, and the locks that readers hold."""

import json
import shutil
import sqlite3
import warnings
from contextlib import closing
from functools import partial

import pytest

import tilewright as tw
from tilewright.scheduler.measuring.outcome import Outcome
from tilewright.scheduler.records import maintenance
from tilewright.scheduler.records.database import Database, open_existing
from tilewright.scheduler.records.row_checks import COLUMNS
from tilewright.scheduler.records.trials import Records
from tilewright.scheduler.reports.explanation import Explanation
from tilewright.scheduler.reports.report_data import read_report_data
from tilewright.scheduler.search import training
from tilewright.scheduler.sweeps.results import EMPTY_ROW, Results
from tilewright.scheduler.sweeps.t4 import t4_of
from tilewright.targets.roofline import Roofline

PRODUCT, NEIGHBOUR = tw.workloads.matmul(8, 8, 8), tw.workloads.matmul(8, 8, 16)
MACHINE = tw.target("cpu").machine
POINT = EMPTY_ROW | {"program": "matmul", "options": {}, "target": "cpu", "schedule": "tuned"}
POINT |= {"status": "ok", "machine": MACHINE, "key": PRODUCT.key}
POINT |= dict.fromkeys(("latency", "low", "high", "gflops"), 1.0)


def split_trace(factor):
    sch = tw.Schedule(PRODUCT)
    sch.split(sch.get_loops(sch.get_child_blocks("root")[0])[1], [None, factor])
    return sch.trace


TRACES = {factor: split_trace(factor) for factor in (2, 4)}


@pytest.fixture
def intact(tmp_path):
    with Records(path := tmp_path / "intact.db", PRODUCT, MACHINE, writes=True) as records:
        for factor, trace in TRACES.items():
            trial = records.add(trace, "cpu", {"factor": factor}, Outcome("ok", 1 / factor), 1.0)
        records.set_winner(trial, 0.25)
        roofline = json.dumps(vars(Roofline(1.0, [1], [1.0], 1.0)))
        records.insert("rooflines", {"machine": MACHINE, "roofline": roofline})
        point = {"sweep": "s", "key": "k", "started": 1.0, "result": json.dumps(POINT)}
        records.insert("points", point)
        explanation = Explanation("matmul", "cpu", 1, [], []).to_json()
        where = {"program": PRODUCT.key, "machine": MACHINE}
        records.insert("explanations", where | {"explanation": explanation})
    return path


def change(db, statement):
    with closing(sqlite3.connect(db)) as connection, connection:
        connection.execute(statement)


def use_as_a_tuner(db):
    with Records(db, NEIGHBOUR, MACHINE, writes=False) as records:
        records.nearest_winners("cpu", 1)
    with Records(db, PRODUCT, MACHINE, writes=True) as records:
        for trial in records.best(5) + records.trials_of_space("cpu", 100):
            assert records.trace_of(trial) in TRACES.values()
        assert records.add(TRACES[4], "cpu", {}, Outcome("ok", 0.5)).outcome.latency > 0


def use_as_a_report(db):
    with open_existing(db, writes=False) as database:
        data = read_report_data(database, None)
        t4_of(database, POINT)
    str(Results("s", {}, data.points))
    assert all(tuning.gflops >= 0 for tuning in data.tunings)
    assert all(roofline.seconds(1, 1, "float32") > 0 for roofline in data.rooflines.values())


@pytest.mark.parametrize("table", COLUMNS)
def test_damage_to_any_column_is_survived_or_named(table, intact, db, tmp_path):
    def merge_into_a_new_file(db):
        (new := tmp_path / "new.db").unlink(missing_ok=True)
        maintenance.merge([db], new)

    uses = [
        use_as_a_report,
        merge_into_a_new_file,
        lambda db: json.dumps(maintenance.listing(db, None, None)),
    ]
    uses += [use_as_a_tuner, partial(maintenance.merge, [intact])]
    uses += [lambda db: maintenance.prune(db, 1, None, None, is_dry=True)]
    for column in COLUMNS[table].keys() - {"id"}:
        for value in ("x'ff'", "'[1]'", "-1", f"'x' || substr({column}, 2)"):
            shutil.copy(intact, db)
            change(db, f"UPDATE OR REPLACE {table} SET {column} = {value}")
            with warnings.catch_warnings(record=True, action="always") as caught:
                for use in uses:
                    use(db)
            assert all(str(db) in str(warning.message) for warning in caught)
            assert caught or value != "x'ff'", column


def test_a_damaged_trial_is_passed_over_and_measured_again(intact):
    change(intact, "UPDATE trials SET trace = replace(trace, '4', '5') WHERE latency < 0.3")
    with pytest.warns(RuntimeWarning, match=r"intact\.db is damaged"):
        assert tw.compile(PRODUCT, db=intact).source("asm") == tw.compile(
            tw.Schedule.from_trace(PRODUCT, TRACES[2])
        ).source("asm")
    with pytest.warns(RuntimeWarning, match="damaged"):
        use_as_a_tuner(intact)
    with Records(intact, PRODUCT, MACHINE, writes=False) as records:
        assert records.find(TRACES[4]).outcome.latency == 0.5


def test_a_missing_column_is_named(intact):
    change(intact, "ALTER TABLE trials RENAME COLUMN trace TO trice")
    with pytest.raises(tw.Error, match=r"intact\.db cannot be used: no such column"):
        tw.compile(PRODUCT, db=intact)


def test_a_timing_replaces_a_crash_of_the_same_trace(intact, db):
    with Records(db, PRODUCT, MACHINE, writes=True) as records:
        records.add(TRACES[2], "cpu", {}, Outcome("wrong"))
        records.add(TRACES[4], "cpu", {}, Outcome("crash"))
    maintenance.merge([intact], db)
    with Records(db, PRODUCT, MACHINE, writes=False) as records:
        assert [trial.outcome.latency for trial in records.best(5)] == [0.25]


def test_training_survives_damaged_programs_and_holds_no_lock_while_it_works(intact):
    for k in (16, 24, 32):
        with Records(intact, tw.workloads.matmul(8, 8, k), MACHINE, writes=True) as records:
            records.add(TRACES[2], "cpu", {}, Outcome("ok", 1.0))
            records.add(TRACES[4], "cpu", {}, Outcome("ok", 1.0, machine="no CPU"))
    change(intact, "UPDATE programs SET ir = substr(ir, 2) WHERE rowid = 3")
    change(intact, "UPDATE programs SET ir = (SELECT ir FROM programs LIMIT 1) WHERE rowid = 4")
    keys = set()
    with (
        Database(intact, writes=False) as database,
        closing(sqlite3.connect(intact, timeout=0)) as tuner,
        pytest.warns(RuntimeWarning, match=r"intact\.db") as caught,
    ):
        for program, _, _ in training.timings_in(database):
            keys.add(program.key)
            with tuner:
                assert tuner.execute("UPDATE trials SET spent = 1").rowcount == 8
    assert (keys, len(caught)) == ({PRODUCT.key, NEIGHBOUR.key}, 3)
