"""Runs the node tests of the package onnx through ``tw.load`` and ``tw.compile``.

    python -m benchmarks.models.onnx_nodes [PATTERN]

A test is right, refused with an error that names the cause, or wrong. A crash counts as wrong.
"""

import argparse
import re
import tempfile
import warnings
from collections import Counter
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator

import tilewright as tw
from benchmarks.correctness.isolation import results_in_children


@cache
def node_tests() -> dict[str, object]:
    with warnings.catch_warnings(action="ignore"):
        return {test.name: test for test in load_model_tests(kind="node")}


def _as_array(value: object) -> np.ndarray:
    is_proto = isinstance(value, onnx.TensorProto)
    return np.array(onnx.numpy_helper.to_array(value) if is_proto else value, order="C")


def _with_initializers(
    model: onnx.ModelProto, inputs: list[np.ndarray]
) -> tuple[onnx.ModelProto, list[np.ndarray]]:
    """Makes the small inputs after the first constant, as a real model's shapes and axes are."""
    fixed, kept = onnx.ModelProto.FromString(model.SerializeToString()), inputs[:1]
    for info, array in zip(model.graph.input[1:], inputs[1:], strict=True):
        if array.ndim < 2 and array.size <= 16:
            fixed.graph.initializer.append(onnx.numpy_helper.from_array(array, info.name))
        else:
            kept.append(array)
    return fixed, kept


def _kernel(model: onnx.ModelProto, schedules: bool) -> tw.Kernel:
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder, "node.onnx"))
        program = tw.load(path)
    return tw.compile(program) if schedules else tw.compile(tw.Schedule(program), check=False)


def _fault(results: list[np.ndarray], expected: list[object], test: object) -> str | None:
    for result, wanted in zip(results, map(_as_array, expected), strict=True):
        if (result.shape, result.dtype) != (wanted.shape, wanted.dtype):
            return f"{result.dtype}{result.shape}, not {wanted.dtype}{wanted.shape}"
        # The expected values of 16-bit floats are rounded at other places, so they get 2 ulps.
        rtol = max(test.rtol, {"bfloat16": 2**-6, "float16": 2**-9}.get(str(wanted.dtype), 0))
        wide = result.astype(float), wanted.astype(float)
        is_close = np.allclose(*wide, rtol, test.atol, equal_nan=True)
        if not (np.array_equal(result, wanted) if wanted.dtype.kind in "iub" else is_close):
            return f"off by {np.abs(wide[0] - wide[1]).max():.3g}"
    return None


def outcome(name: str, schedules: bool = True) -> str:
    """Returns a line that starts with "right", "refused" or "wrong"."""
    test, verdict = node_tests()[name], "right"
    ((given, expected),) = test.data_sets
    try:
        try:
            kernel, inputs = _kernel(test.model, schedules), list(map(_as_array, given))
        except tw.ProgramError as error:
            if "depends on data" not in str(error):
                raise
            model, inputs = _with_initializers(test.model, list(map(_as_array, given)))
            kernel, verdict = _kernel(model, schedules), "right with constants"
        found = kernel(*inputs)
    except tw.Error as error:
        return f"refused {name}: {str(error).partition('supported: ')[2] or error}"
    results = list(found) if isinstance(found, tuple) else [found]
    if (fault := _fault(results, expected, test)) is None:
        return verdict
    # A few tests expect more than their own graph can give, such as log(1 + 1e-18) > 0.
    names = (info.name for info in test.model.graph.input)
    evaluated = ReferenceEvaluator(test.model).run(None, dict(zip(names, given, strict=True)))
    is_unattainable = _fault(evaluated, expected, test) and not _fault(results, evaluated, test)
    return "right as onnx evaluates it" if is_unattainable else f"wrong {name}: {fault}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for names")
    parser.add_argument("--unscheduled", action="store_true", help="test only the importer")
    parser.add_argument("--jobs", type=int, default=2)
    options, counts = parser.parse_args(), Counter()
    names = [name for name in node_tests() if re.search(options.pattern, name)]
    tw.load, tw.compile  # noqa: B018  # The children then need not import TVM.
    for line in results_in_children(
        partial(outcome, schedules=not options.unscheduled), names, options.jobs
    ):
        counts[
            line
            if line.startswith("right")
            else "refused"
            if line.startswith("refused")
            else "wrong"
        ] += 1
        if not line.startswith("right"):
            print(line[:300], flush=True)
    print(f"\nonnx {onnx.__version__}, {len(names):,} tests: {dict(counts)}")
    raise SystemExit(int(counts["wrong"] > 0))


if __name__ == "__main__":
    main()
