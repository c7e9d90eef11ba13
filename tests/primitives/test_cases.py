"""Schedules on which TVM's own primitives are silently wrong, refuse a legal step, or crash.

Each file in ``cases/`` has a program, its steps, what happens ``in_tvm``, and whether we may refuse
the last step. Random sequences of steps follow.
"""

import ast
import tomllib

import pytest
from support import ROOT, assert_matches_reference

import tilewright as tw
from benchmarks.correctness.schedule_fuzzing.sequences import SEQUENCES_PER_PROGRAM, failure_of

CASES = sorted((ROOT / "tests/primitives/cases").glob("*.toml"))


def test_no_case_is_missing():
    assert len(CASES) == 36


@pytest.mark.parametrize("file", CASES, ids=lambda file: file.stem)
def test_a_case_is_right_or_is_refused_where_allowed(file):
    case = tomllib.loads(file.read_text())
    sch = tw.Schedule(tw.parse(case["program"]))
    *steps, last = map(ast.unparse, ast.parse(case["steps"]).body)
    names = {"sch": sch}
    exec("\n".join(steps), names)
    try:
        exec(last, names)
    except tw.ScheduleError as error:
        assert case["expect"] == "refuse_or_correct", error
        assert not hasattr(error, "__notes__")
    assert_matches_reference(sch)
    replayed = tw.Schedule.from_trace(sch.program, sch.trace.to_json())
    assert str(replayed) == str(sch)


@pytest.mark.parametrize("number", range(15))
def test_random_sequences_keep_the_results(number):
    seeds = range(number * SEQUENCES_PER_PROGRAM, (number + 1) * SEQUENCES_PER_PROGRAM)
    assert list(filter(None, map(failure_of, seeds))) == []


@pytest.mark.parametrize("seed", [590, 2253, 4509, 4921, 5055, 6287, 6721, 15393, 18349, 19032])
def test_sequences_that_once_found_a_bug(seed):
    assert failure_of(seed) is None
