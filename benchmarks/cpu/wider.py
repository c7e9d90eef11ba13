"""Times kernels beyond the catalogue, untuned and tuned, beside the fastest of their peers.

    python -m benchmarks.cpu.wider NAME ...

A NAME is that of one program, or of one of these groups:

sixteen      programs from language models, vision and simulation
held_back    ten more kinds, on which nothing is developed or trained
long         causal attention at two lengths

The peers are NumPy, PyTorch, torch.compile and ONNX Runtime. It needs those
(``pip install '.[bench]'``), a C++ compiler for torch.compile, and an otherwise idle machine.
"""

import argparse
import os
import statistics
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

# If these are set, OpenBLAS may use slower code than the CPU can run.
os.environ.pop("OPENBLAS_L2_SIZE", None)
os.environ.pop("OPENBLAS_CORETYPE", None)

import numpy as np
import torch

import tilewright as tw
from benchmarks.cpu import programs
from benchmarks.cpu.cases import Case
from benchmarks.cpu.held_back import HELD_BACK
from benchmarks.cpu.sixteen import SIXTEEN, causal_attention
from tilewright.programs.reference.checking import Reference
from tilewright.scheduler.measuring.timing import format_seconds, median_turns

_MAX_RATIO_IN_A_MEAN = 3
LONG = {
    "causal_1024": lambda: Case(programs.causal_attention(2, 1024, 64), causal_attention),
    "causal_8192": lambda: Case(programs.causal_attention(2, 8192, 64), causal_attention),
}
GROUPS = {"sixteen": SIXTEEN, "held_back": HELD_BACK, "long": LONG}


def peers_of(case: Case, inputs: Sequence[np.ndarray]) -> dict[str, Callable[[], object]]:
    tensors = list(map(torch.from_numpy, inputs))
    torch.compiler.reset()
    peers = {
        "torch": partial(case.torch, *tensors),
        "torch.compile": partial(torch.compile(case.torch, dynamic=False), *tensors),
    }
    if case.numpy:
        peers["numpy"] = partial(case.numpy, *inputs)
    return peers | ({"onnxruntime": case.runtime(*inputs)} if case.runtime else {})


def assert_same(name: str, found: object, expected: np.ndarray) -> None:
    """A nearly tied argmin may differ, so a few elements may be wrong in an integer result."""
    found, scale = np.reshape(found, expected.shape), np.abs(expected).max()
    is_float = expected.dtype.kind == "f"
    wrong = ~(np.abs(found - expected) <= 1e-3 * scale * is_float)
    if wrong.mean() > (0 if is_float else 1e-3):
        raise SystemExit(f"{name} differs from PyTorch in {wrong.sum()} elements.")


def measure(case: Case, options: argparse.Namespace, db: Path) -> tuple[list[str], list[float]]:
    """Returns a program's cells of the table, and its speed ratios with no trials and tuned."""
    program, data = case.program, Reference(case.program).inputs
    inputs = {a.name: np.array(data[a.name]) for a in program.arguments if a.role == "input"}
    constants = {name: inputs[name] for name in case.prepacked}
    given = {"constants": constants} if constants else {}
    kernels, trials = [tw.compile(program, options.target, db=db.with_suffix(".none"), **given)], ""
    if options.seconds:
        budget = {"seconds": options.seconds, "progress": False}
        result = tw.tune(program, options.target, db=db, **budget, **given)
        kernels, trials = [*kernels, result.kernel], str(result.trials)
    passed = [array for name, array in inputs.items() if name not in constants]
    peers = peers_of(case, list(inputs.values()))
    ours = {f"kernel {n}": partial(kernel, *passed) for n, kernel in enumerate(kernels)}
    expected = np.asarray(peers["torch"]())
    for name, call in (ours | peers).items():
        assert_same(name, np.asarray(call()), expected)
    times = median_turns([*ours.values(), *peers.values()], rounds=7, turn=0.05)
    fastest, peer = min(zip(times[len(ours) :], peers, strict=True))
    ratios = [fastest / own for own in times[: len(ours)]]
    cells = [f"{format_seconds(fastest)} ({peer})", format_seconds(times[len(ours) - 1])]
    return [*cells, *(f"{ratio:.2f}" for ratio in ratios), *filter(None, [trials])], ratios


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="+")
    parser.add_argument("--seconds", type=float, default=30, help="0 leaves out tuning")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the records")
    options, known = parser.parse_args(), SIXTEEN | HELD_BACK | LONG
    torch.set_num_threads((target := tw.target(options.target)).threads)
    print(f"{target.machine}; NumPy {np.__version__}, PyTorch {torch.__version__}\n")
    columns = ["No trials", *[f"{options.seconds:g} s"] * bool(options.seconds)]
    header = ["Program", "Fastest peer", "Ours", *columns, *["Trials"] * bool(options.seconds)]
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    found = []
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        for name in (name for given in options.names for name in GROUPS.get(given, [given])):
            db = Path(options.keep or folder, f"{name}.db")
            cells, ratios = measure(known[name](), options, db)
            print(f"| `{name}` | {' | '.join(cells)} |", flush=True)
            found.append(ratios)
    for column, ratios in zip(columns, zip(*found, strict=True), strict=True):
        mean = statistics.geometric_mean(min(ratio, _MAX_RATIO_IN_A_MEAN) for ratio in ratios)
        print(f"\n{column}: geometric mean {mean:.2f}, lowest {min(ratios):.2f}")


if __name__ == "__main__":
    main()
