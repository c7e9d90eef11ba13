"""Only isl's limit on operations makes a question too complex."""

import islpy as isl
import pytest

from tilewright.programs.analysis import integer_sets
from tilewright.programs.analysis.integer_sets import TooComplexError, bounded_effort

TRIANGLE = "{ [i, j] : 0 <= i < 9 and 0 <= j < i }"


def test_the_limit_on_operations_is_reported_and_then_lifted(monkeypatch):
    monkeypatch.setattr(integer_sets, "_MAX_OPERATIONS", 10)
    with pytest.raises(TooComplexError), bounded_effort():
        isl.Set(TRIANGLE).lexmax()
    assert isl.Set(TRIANGLE).lexmax() == isl.Set("{ [8, 7] }")


def test_any_other_error_of_isl_stays_what_it_is():
    with pytest.raises(isl.Error, match="spaces don't match"), bounded_effort():
        isl.Set(TRIANGLE).intersect(isl.Set("{ [i] }"))
