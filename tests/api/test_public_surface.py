"""A program that was written against a released version keeps working."""

import json
from pathlib import Path

import pytest
from public_surface import surface

RELEASED = json.loads(Path(__file__).with_name("released_surface.json").read_text())


def breaks(released, current):
    """The released parameters that changed, and the new ones that a caller would have to pass."""
    positional = [p for p in released if not p.startswith("keyword-only")]
    moved = [old for old, new in zip(positional, current, strict=False) if old != new]
    missing = [p for p in released if p not in current]
    required = [p for p in current if p not in released and "=" not in p]
    return moved + missing + required


def test_released_names_and_flags_remain():
    current = surface()
    assert set(RELEASED["names"]) <= set(current["names"])
    for command, flags in RELEASED["flags"].items():
        assert set(flags) <= set(current["flags"][command]), command


def test_released_calls_still_bind():
    current = surface()["parameters"]
    found = {name: breaks(old, current[name]) for name, old in RELEASED["parameters"].items()}
    assert {name: changes for name, changes in found.items() if changes} == {}


@pytest.mark.parametrize(
    ("current", "is_compatible"),
    [
        (["positional a", "positional b=1", "keyword-only c=2", "keyword-only d=3"], True),
        (["positional b=1", "positional a", "keyword-only c=2"], False),
        (["positional a", "positional b=0", "keyword-only c=2"], False),
        (["positional a", "positional b=1"], False),
        (["positional a", "positional b=1", "keyword-only c=2", "keyword-only d"], False),
    ],
)
def test_only_a_new_optional_parameter_is_compatible(current, is_compatible):
    released = ["positional a", "positional b=1", "keyword-only c=2"]
    assert (not breaks(released, current)) == is_compatible
