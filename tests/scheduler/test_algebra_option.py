"""Algebra in trials, records and linked groups, and the option that turns it off."""

import pytest
from algebra_programs import triangular_product
from support import program, run_cli

import tilewright as tw
from tilewright.programs.groups import groups_of
from tilewright.scheduler.measuring.outcome import Outcome
from tilewright.scheduler.records.trials import Records


def record(db, sch, latency, space="cpu"):
    with Records(db, sch.program, tw.target("cpu").machine, writes=True) as records:
        records.set_winner(records.add(sch.trace, space, {}, Outcome("ok", latency)), latency)


def test_records_that_use_algebra_are_passed_over_on_request(tmp_path):
    plain, db = tw.Schedule(triangular_product()), tmp_path / "records.db"
    skipping = plain.copy()
    plain.parallel(plain.get_loops("C")[0])
    skipping.skip_masked("C")
    record(db, plain, 2.0)
    record(db, skipping, 1.0)
    kernel = tw.compile(plain.program, db=db)
    assert tw.explain(kernel).groups[0].algebra == ["masked terms are skipped in C (skip_masked)"]
    assert tw.compile(plain.program, db=db, algebra=False).source("schedule") in str(plain.trace)
    with pytest.raises(tw.ScheduleError, match=r"algebra is turned off.*skip_masked"):
        tw.compile(skipping, algebra=False)
    with pytest.raises(tw.Error, match="True or False"):
        tw.compile(plain, algebra="no")


def test_the_command_line_turns_algebra_off(tmp_path, capsys):
    source, steps = tmp_path / "program.py", tmp_path / "steps.py"
    source.write_text(triangular_product().script())
    steps.write_text('def schedule(sch):\n    sch.skip_masked("C")\n')
    assert run_cli(capsys, "show", source, "--schedule", steps)[0] == 0
    assert "turned off" in run_cli(capsys, "show", source, "--schedule", steps, "--no-algebra")[2]


def test_linked_groups_are_checked_with_their_own_identities(tmp_path):
    def layer(n, source, result):
        term = f"T.if_then_else(k <= i, A[i, k], 0.0) * {source}[k, j]"
        at = f"{result}[i, j]"
        return f"layer{n}", "i=24, j=24, k=24R", f"{at} += {term}", f"{at} = 0.0"

    layers = layer(0, "X", "Y"), layer(1, "Z", "W")
    whole = program("A[24, 24] X[24, 24] Z[24, 24] Y[24, 24] W[24, 24]", "", *layers)
    first, second = groups_of(whole)
    assert first.program is second.program
    sch = tw.Schedule(first.program)
    sch.skip_masked("layer0")
    record(db := tmp_path / "records.db", sch, 1.0)
    kernel = tw.compile(whole, db=db)
    assert kernel.is_checked and kernel.source("schedule").count("skip_masked") == 2


def test_a_trial_is_judged_with_its_allowance(tmp_path):
    """The weights all equal their zero point, so the program's terms are exactly zero."""
    term = "X[k] * (T.Cast('float32', T.max(T.min(W[j, k], T.uint8(7)), T.uint8(7))) * 0.1 - 0.7)"
    block = ("a", "j=8, k=64R", f"Y[j] += {term}", "Y[j] = 0.0")
    workload = program("X[64] W[8, 64]:uint8 Y[8]", "", block)

    def space(sch):
        sch.factor_out("a", sch.sample_categorical([16, 32], [0.5, 0.5]), True)

    result = tw.tune(workload, trials=1, space=space, db=tmp_path / "records.db", progress=False)
    assert result.failures == {}
