"""What a kernel is timed beside. A baseline counts only if its results are the kernel's."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.programs import ir
from tilewright.programs.catalogue.library_calls import Calls, as_array, calls_of
from tilewright.programs.catalogue.workloads import is_matmul
from tilewright.programs.dtypes import roundoff
from tilewright.programs.errors import Error, last_line
from tilewright.programs.frontends.loading import is_file_name
from tilewright.programs.frontends.user_scripts import read_script, run_script
from tilewright.programs.program import Program


def load_baseline(path: Path) -> Callable[..., Any]:
    function = run_script(read_script(path), str(path), Error).get("baseline")
    if not callable(function):
        raise Error(f"{path} must define a function baseline(*inputs).")
    return function


def _check(call: Callable[[], Any], expected: Sequence[Any]) -> None:
    """Loosely: this tells another computation from the same one, and does not judge rounding."""
    found = call()
    results = found if isinstance(found, tuple) else (found,)
    if len(results) != len(expected):
        raise Error(f"it gives {len(results)} results, and the program {len(expected)}")
    for result, wanted in zip(results, expected, strict=True):
        got = np.asarray(as_array(result) if hasattr(result, "detach") else result)
        if got.shape != wanted.shape:
            raise Error(f"its result has shape {got.shape}, not {wanted.shape}")
        is_same = np.array_equal(got, wanted)
        if ir.is_float(dtype := str(wanted.dtype)):
            got, wanted = got.astype(float), wanted.astype(float)
            slack = roundoff(dtype) ** 0.5 * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            is_same = np.allclose(got, wanted, 0, slack, equal_nan=True)
        if not is_same:
            raise Error("its result differs from the program's")


def checked_baselines(
    names: Iterable[str],
    program: Program,
    workload: tuple[str | None, Mapping[str, Any]],
    inputs: Sequence[Any],
    expected: Sequence[Any],
    folder: Path = Path(),
) -> tuple[Calls, dict[str, str]]:
    """The calls that can be timed, and why each of the others cannot."""
    name, options = workload
    name = name or ("matmul" if is_matmul(program) else "")
    taken = [argument for argument in program.arguments if argument.role != "output"]
    calls: Calls = {}
    reasons = {}
    for baseline in names:
        own = [np.array(x) if a.is_written else x for a, x in zip(taken, inputs, strict=True)]
        ways: Calls = (
            {baseline: partial(load_baseline(folder / baseline), *own)}
            if is_file_name(baseline)
            else calls_of(baseline, name, options, own)
            if name
            else {}
        )
        if not ways:
            reasons[baseline] = "it has no such operation"
        for way, call in ways.items():
            try:
                _check(call, expected)
                calls[way] = call
            except (
                Exception
            ) as error:  # A library may lack a type, and a user's code may be faulty.
                reasons[way] = last_line(error)
    return calls, reasons
