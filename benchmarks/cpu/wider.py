"""Times kernels beyond the catalogue, untuned and tuned, beside the fastest of their peers.

    python -m benchmarks.cpu.wider NAME ...

A NAME is that of one program, or of one of these groups:

sixteen      programs from language models, vision and simulation
held_back    ten more kinds, on which nothing is developed or trained
long         causal attention at two lengths, with its GFLOP/s and its scratch memory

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
from typing import NamedTuple

# If these are set, OpenBLAS may use slower code than the CPU can run.
os.environ.pop("OPENBLAS_L2_SIZE", None)
os.environ.pop("OPENBLAS_CORETYPE", None)

import numpy as np
import torch
from tvm import tirx

import tilewright as tw
from benchmarks.cpu import programs
from benchmarks.cpu.cases import Case
from benchmarks.cpu.held_back import HELD_BACK
from benchmarks.cpu.sixteen import SIXTEEN, causal_attention
from tilewright.programs import ir
from tilewright.programs.reference.checking import Reference
from tilewright.scheduler.building.provenance import provenance_of
from tilewright.scheduler.measuring.timing import format_seconds, median_turns
from tilewright.targets.cpu.lowering import lower
from tilewright.targets.cpu.target import CpuTarget
from tilewright.targets.workspace import nominal_bytes

_MAX_RATIO_IN_A_MEAN = 3
_HEADS, _WIDTH, _LENGTHS = 2, 64, (1024, 8192)
LONG = {
    f"causal_{n}": lambda n=n: Case(programs.causal_attention(_HEADS, n, _WIDTH), causal_attention)
    for n in _LENGTHS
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


class Measured(NamedTuple):
    """The lists but the first have a value for the kernel with no trials, and for the tuned one."""

    cells: list[str]
    ratios: list[float]
    seconds: list[float]
    kernels: list[tw.Kernel]


def scratch_bytes(kernel: tw.Kernel, target: CpuTarget) -> int:
    """Returns the heap that a call takes in all its threads, and between its groups."""
    provenance = provenance_of(kernel)
    funcs = [built.func.value for built in provenance.built]
    bodies = [lower(func, target.instructions, target.threads).body for func in funcs]
    total = 0
    for path in (path for body in bodies for path in ir.walk(body)):
        if isinstance(path[-1], tirx.AllocBuffer) and path[-1].buffer.scope() != "local":
            is_private = any(loop.kind == ir.PARALLEL for loop in ir.loops_on(path))
            total += nominal_bytes(path[-1].buffer) * (target.threads if is_private else 1)
    passed = {str(param.name): param for group in provenance.groups for param in group.func.params}
    arguments = {argument.name for argument in provenance.program.arguments}
    return total + sum(nominal_bytes(passed[name]) for name in passed.keys() - arguments)


def print_scaling(short: Measured, long: Measured, columns: list[str], target: CpuTarget) -> None:
    """Counts the operations of the two products, on and below the diagonal."""
    for n, column in enumerate(columns):
        speeds = [
            4 * _HEADS * _WIDTH * length * (length + 1) / 2 / measured.seconds[n] / 1e9
            for length, measured in zip(_LENGTHS, (short, long), strict=True)
        ]
        scratch, scores = scratch_bytes(long.kernels[n], target), 4 * _HEADS * _LENGTHS[1] ** 2
        print(
            f"\n{column}: {speeds[1]:.0f} GFLOP/s at {_LENGTHS[1]:,}, {speeds[1] / speeds[0]:.0%} "
            f"of that at {_LENGTHS[0]:,}. Scratch memory is {scratch / 2**20:.1f} MiB, where the "
            f"scores would take {scores / 2**20:.0f}."
        )


def measure(case: Case, options: argparse.Namespace, db: Path) -> Measured:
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
    cells += [*(f"{ratio:.2f}" for ratio in ratios), *filter(None, [trials])]
    return Measured(cells, ratios, times[: len(ours)], kernels)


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
    found = {}
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        for name in (name for given in options.names for name in GROUPS.get(given, [given])):
            db = Path(options.keep or folder, f"{name}.db")
            found[name] = measure(known[name](), options, db)
            print(f"| `{name}` | {' | '.join(found[name].cells)} |", flush=True)
    for n, column in enumerate(columns):
        ratios = [measured.ratios[n] for measured in found.values()]
        mean = statistics.geometric_mean(min(ratio, _MAX_RATIO_IN_A_MEAN) for ratio in ratios)
        print(f"\n{column}: geometric mean {mean:.2f}, lowest {min(ratios):.2f}")
    if found.keys() >= LONG.keys():
        print_scaling(*(found[name] for name in LONG), columns, target)


if __name__ == "__main__":
    main()
