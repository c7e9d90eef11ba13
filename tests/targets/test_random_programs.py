"""A sample of ``benchmarks.correctness.fuzz_programs``, whose oracle is NumPy."""

import pytest

import tilewright as tw
from benchmarks.correctness.program_fuzzing import judging
from benchmarks.correctness.program_fuzzing.judging import Route, failure_of

pytestmark = pytest.mark.usefixtures("validated")


@pytest.mark.parametrize("first", range(0, 120, 20))
def test_kernels_match_numpy_on_hard_data(first):
    assert [failure for seed in range(first, first + 20) if (failure := failure_of(seed))] == []


@pytest.mark.parametrize(
    ("right", "wrong"), [("T.max(", "T.min("), (" // ", " % "), ("] != ", "] == ")]
)
def test_the_oracle_notices_a_wrong_operator(right, wrong, monkeypatch):
    parse = tw.parse
    monkeypatch.setattr(tw, "parse", lambda text: parse(text.replace(right, wrong)))
    seeds = [seed for seed in range(400) if right in judging.random_program(seed).text][:12]
    failures = (failure_of(seed, Route("cpu", "unscheduled", checks=False)) for seed in seeds)
    assert any(failure and ", not " in failure for failure in failures)


FOUND = {
    "a uint64 constant above the int64 range": 916,
    "a fused loop at a size of 0": 805,
    "a guarded tile of a symbolic buffer": 5674,
    "inlining a block that overwrites its elements": 6513,
    "a copy at an unsigned index": 10987,
    "rfactor where the terms go into several elements": 11545,
    "a copy that merges the elements of a scatter": 14251,
    "an argument that its reader needs only a part of": 15830,
}


@pytest.mark.parametrize("fault", FOUND)
def test_a_program_that_once_failed(fault):
    assert failure_of(FOUND[fault]) is None
