"""Runs PyTorch's own operator samples, in float32, through the back end for ``torch.compile``.

    python -m benchmarks.models.op_db [PATTERN]

An entry is compiled if some sample of it ran wholly in our kernels, and wrong if any differs from
eager PyTorch. One that the back end's own check hands back to PyTorch is counted apart.
"""

import argparse
import re
import warnings
from collections import Counter
from functools import cache, partial
from unittest import mock

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_map_only

import tilewright as tw
from benchmarks.correctness.isolation import results_in_children
from tilewright.pytorch import backend, segment_kernels

VERDICTS = ("wrong", "caught", "compiled", "left")
"""An entry gets the first of these that any of its samples has."""
_UNDEFINED = ("empty", "new_empty", "resize")
"""The results of operators that start so are whatever was in memory."""


@cache
def entries() -> dict[str, object]:
    return {op.full_name: op for op in op_db}


def _unscheduled(program: tw.Program, *_: object, **__: object) -> tw.Kernel:
    return tw.compile(tw.Schedule(program), check=False)


def _verdict(op: object, sample: object) -> str:
    def run(function: object) -> object:
        torch.manual_seed(0)
        first, args, kwargs = tree_map_only(
            torch.Tensor, torch.clone, (sample.input, sample.args, sample.kwargs)
        )
        return function(first, *args, **kwargs)

    def call(*args: object, **kwargs: object) -> object:
        return op.op(*args, **kwargs)

    try:
        expected = run(call)
    except (RuntimeError, AssertionError):
        return "left: eager PyTorch does not run a copy of its sample here"
    torch.compiler.reset()
    build = mock.patch.object(backend, "SegmentKernel", wraps=segment_kernels.SegmentKernel)
    with warnings.catch_warnings(record=True) as caught, build as built:
        warnings.simplefilter("always")
        try:
            found = run(torch.compile(call, backend=backend.compile_graph, dynamic=False))
            if not op.name.startswith(_UNDEFINED):
                torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4, equal_nan=True)
        except Exception as error:
            torch.compiler.reset()
            try:
                traced = run(torch.compile(call, backend="aot_eager", dynamic=False))
                torch.testing.assert_close(traced, expected, rtol=1e-3, atol=1e-4, equal_nan=True)
            except Exception:
                return "left: PyTorch's own tracing fails"
            return f"wrong: {type(error).__name__}: {' '.join(str(error).split())[:200]}"
    left = [
        str(w.message).partition(": ")[2] for w in caught if "Tilewright leaves" in str(w.message)
    ]
    if any("differs from PyTorch" in text for text in left) and not op.name.startswith(_UNDEFINED):
        return f"caught: {left[0]}"
    return (
        "compiled"
        if built.called and not left
        else f"left: {''.join(left[:1]) or 'nothing to compute'}"
    )


def outcome(name: str, samples: int, schedules: bool = True) -> str:
    """Returns a line that starts with one of ``VERDICTS``. The samples are spread over all."""
    op = entries()[name]
    if torch.float32 not in op.supported_dtypes("cpu"):
        return f"left: no float32 [{name}]"
    found = list(op.sample_inputs("cpu", torch.float32))
    chosen = found[:: -max(len(found) // samples, 1)][:samples]
    with (
        torch.no_grad(),
        mock.patch.object(segment_kernels, "compile", tw.compile if schedules else _unscheduled),
    ):
        verdicts = [_verdict(op, sample) for sample in chosen] or ["left: no samples"]
    return f"{min(verdicts, key=lambda line: VERDICTS.index(line.partition(':')[0]))} [{name}]"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for names")
    parser.add_argument("--samples", type=int, default=3, help="for each entry")
    parser.add_argument("--unscheduled", action="store_true", help="test only the importer")
    parser.add_argument("--jobs", type=int, default=2)
    options, counts = parser.parse_args(), Counter()
    names = [name for name in entries() if re.search(options.pattern, name)]
    torch.set_num_threads(1)
    judge = partial(outcome, samples=options.samples, schedules=not options.unscheduled)
    for line in results_in_children(judge, names, options.jobs):
        verdict = next((own for own in VERDICTS if line.startswith(own)), "wrong")
        counts[verdict] += 1
        if verdict != "compiled":
            print(line, flush=True)
    print(f"\nPyTorch {torch.__version__}, {len(names)} entries: {dict(counts)}")
    raise SystemExit(int(counts["wrong"] > 0))


if __name__ == "__main__":
    main()
