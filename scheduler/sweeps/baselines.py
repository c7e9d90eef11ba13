"""Baselines: library calls that are timed beside a kernel, once their results match its own."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from tilewright.programs import ir
from tilewright.programs.catalogue.library_calls import Calls, as_array, calls_of
from tilewright.programs.catalogue.workloads import is_matmul
from tilewright.programs.dtypes import Array, roundoff
from tilewright.programs.errors import Error, last_line
from tilewright.programs.files import JsonObject
from tilewright.programs.frontends.loading import is_file_name
from tilewright.programs.frontends.user_scripts import read_script, run_script
from tilewright.programs.program import Program
from tilewright.programs.signature import ArgumentValue


def load_baseline(path: Path) -> Callable[..., object]:
    """Runs a user's Python file, and returns its function ``baseline``."""
    function = run_script(read_script(path), str(path), Error).get("baseline")
    if not callable(function):
        raise Error(f"{path} must define a function baseline(*inputs).")
    return function


def _check_results(call: Callable[[], object], expected: Sequence[Array]) -> None:
    """Raises if a baseline's results differ from the kernel's.

    The tolerance is loose, since this only has to detect a different computation.
    """
    found = call()
    results = found if isinstance(found, tuple) else (found,)
    if len(results) != len(expected):
        raise Error(f"it returns {len(results)} results, and the program {len(expected)}")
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
    workload: tuple[str | None, JsonObject],
    inputs: Sequence[ArgumentValue],
    expected: Sequence[Array],
    folder: Path = Path(),
) -> tuple[Calls, dict[str, str]]:
    """Returns the baselines' calls that can be timed, and the reason why each other one cannot.

    ``names`` are libraries, or Python files in ``folder``. ``workload`` is the program's name in
    the catalogue, if it has one, and its options. ``expected`` holds the kernel's results on
    ``inputs``. A library may offer several calls for one workload, each under its own name.
    """
    name, options = workload
    name = name or ("matmul" if is_matmul(program) else "")
    read = [argument for argument in program.arguments if argument.role != "output"]
    calls: Calls = {}
    reasons = {}
    for baseline in names:
        values = [np.array(x) if a.is_written else x for a, x in zip(read, inputs, strict=True)]
        variants: Calls = (
            {baseline: partial(load_baseline(folder / baseline), *values)}
            if is_file_name(baseline)
            else calls_of(baseline, name, options, values)
            if name
            else {}
        )
        if not variants:
            reasons[baseline] = "it has no such operation"
        for variant, call in variants.items():
            try:
                _check_results(call, expected)
                calls[variant] = call
            except Exception as error:
                # A library may not support the data type, and a user's code may raise anything.
                reasons[variant] = last_line(error)
    return calls, reasons
