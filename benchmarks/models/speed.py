"""Times whole models beside eager PyTorch, torch.compile with freezing, and ONNX Runtime.

    python -m benchmarks.models.speed NAME ...

A NAME is that of a model in ``pretrained.py``, or ``lengths`` for MiniLM tuned once for 1 to 512
tokens. It needs ``pip install '.[bench]'``, a C++ compiler, the Hugging Face Hub, and an
otherwise idle machine.
"""

import argparse
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch

import tilewright as tw
from benchmarks.models.pretrained import MODELS, ModelCase, encoder, tokens
from tilewright.scheduler.measuring.timing import format_seconds, median_turns

_LENGTHS = (1, 3, 8, 17, 37, 64, 127, 200, 331, 512)
Call = Callable[..., Sequence[object]]


def onnx_file(case: ModelCase, path: Path, dynamic_shapes: object = None) -> Path:
    if not path.exists():
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                case.module, case.inputs, path, dynamic_shapes=dynamic_shapes, verbose=False
            )
    return path


def runtime_call(path: Path, threads: int) -> Call:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options)
    names = [info.name for info in session.get_inputs()]
    return lambda *xs: session.run(None, dict(zip(names, map(np.asarray, xs), strict=True)))


def _ready(make: Callable[[], Call], inputs: Sequence[torch.Tensor]) -> tuple[Call, float]:
    """Returns a model's call, and the seconds from nothing to its first result."""
    start = time.monotonic()
    (call := make())(*inputs)
    return call, time.monotonic() - start


def relative_error(found: object, expected: Sequence[torch.Tensor]) -> float:
    pairs = zip([found] if isinstance(found, np.ndarray) else found, expected, strict=True)
    return max(float(np.abs(np.asarray(a) - b.numpy()).max() / b.abs().max()) for a, b in pairs)


def _row(
    label: str, ours: dict[str, Call], peers: dict[str, Call], inputs: Sequence[torch.Tensor]
) -> list[float]:
    """Prints the times of one call, and returns our speed ratios."""
    expected, calls = peers["eager"](*inputs), ours | peers
    errors = {name: relative_error(call(*inputs), expected) for name, call in calls.items()}
    if max(errors.values()) > 1e-3:
        raise SystemExit(f"{label}: these differ from eager PyTorch by {errors}.")
    times = median_turns([partial(call, *inputs) for call in calls.values()], rounds=5, turn=0.15)
    ratios = [min(times[len(ours) :]) / own for own in times[: len(ours)]]
    cells = [*map(format_seconds, times[len(ours) :]), *(f"{ratio:.2f}" for ratio in ratios)]
    print(f"| {label} | {' | '.join(cells)} | {max(map(errors.get, ours)):.0e} |", flush=True)
    return ratios


def _fixed(name: str, seconds: float, folder: Path) -> list[float]:
    """Our kernels run through torch.compile, as the peer's do."""
    case, compiled = MODELS[name](), {}
    path = onnx_file(case, folder / f"{name}.onnx")
    torch.compiler.reset()
    budgets = {"none": {"db": folder / "none.db"}}
    if seconds:
        budgets["tuned"] = {"seconds": seconds, "db": folder / f"{name}.db", "progress": False}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Tilewright leaves")
        for key, options in budgets.items():
            make = partial(torch.compile, case.module, backend="tilewright", options=options)
            compiled[key] = _ready(make, case.inputs)
    inductor, cold = _ready(
        partial(torch.compile, case.module, options={"freezing": True}), case.inputs
    )
    peers = {
        "eager": case.module,
        "inductor": inductor,
        "runtime": runtime_call(path, torch.get_num_threads()),
    }
    label = f"`{name}`, ready in {compiled['none'][1]:.0f} s against {cold:.0f} s"
    return _row(label, {key: call for key, (call, _) in compiled.items()}, peers, case.inputs)


def _over_lengths(seconds: float, folder: Path) -> list[list[float]]:
    case, length = encoder(), torch.export.Dim("n", max=_LENGTHS[-1])
    shapes, sizes = [{1: length}] * 2, {"n": range(1, _LENGTHS[-1] + 1)}
    program = tw.from_torch(case.module, case.inputs, shapes)
    kernels = {"none": tw.compile(program, sizes=sizes, db=folder / "none.db")}
    if seconds:
        budget = {"seconds": seconds, "db": folder / "lengths.db", "progress": False}
        kernels["tuned"] = tw.tune(program, sizes=sizes, **budget).kernel
    torch.compiler.reset()
    inductor = torch.compile(case.module, dynamic=True, options={"freezing": True})
    runtime = runtime_call(
        onnx_file(case, folder / "lengths.onnx", shapes), torch.get_num_threads()
    )
    peers = {"eager": case.module, "inductor": inductor, "runtime": runtime}
    return [
        _row(
            f"MiniLM, {n} tokens", kernels, peers, (tokens(n), torch.ones(1, n, dtype=torch.int64))
        )
        for n in _LENGTHS
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="+", choices=[*MODELS, "lengths"])
    parser.add_argument("--seconds", type=float, default=300, help="0 leaves out tuning")
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="keep the records and ONNX files"
    )
    options, target = parser.parse_args(), tw.target("cpu")
    torch.set_num_threads(target.threads)
    print(
        f"{target.machine}; PyTorch {torch.__version__}, ONNX Runtime {onnxruntime.__version__}\n"
    )
    columns = ["No trials", *[f"{options.seconds:g} s"] * bool(options.seconds)]
    header = ["Model", "Eager", "torch.compile", "ONNX Runtime", *columns, "Error"]
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    rows = []
    with tempfile.TemporaryDirectory() as temporary, torch.no_grad():
        # Both compilers start with empty caches.
        os.environ["XDG_CACHE_HOME"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = temporary
        folder = options.keep or Path(temporary)
        for name in options.names:
            rows += (
                _over_lengths(options.seconds, folder)
                if name == "lengths"
                else [_fixed(name, options.seconds, folder)]
            )
    for column, ratios in zip(columns, zip(*rows, strict=True), strict=True):
        mean = statistics.geometric_mean(ratios)
        print(f"\n{column}: geometric mean {mean:.2f}, lowest {min(ratios):.2f}")


if __name__ == "__main__":
    main()
