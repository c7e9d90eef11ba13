"""Tunes on an NVIDIA GPU in batches, and times the best kernels beside PyTorch with TF32 off.

    python -m benchmarks.gpu.beside_cublas COMMAND FOLDER [WORKLOAD ...]

write    writes the next candidates of each workload; needs TVM
run      checks and times them; needs the GPU, PyTorch and the Vulkan binding, but not TVM
read     records the timings; needs TVM
all      does four rounds of these three on one machine

Every candidate is compared with PyTorch's result in float64. Both sides work on arrays that stay on
the device, and are timed by its clock. PyTorch's calls are replayed from a CUDA graph.
"""

import argparse
import json
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import tilewright as tw

TARGET = f"vulkan:profile={Path(__file__).with_name('nvidia.toml')},remote=nvidia"
MATMUL = "matmul:m=4096,n=4096,k=4096"
TOLERANCES = {"float32": 2e-5, "float64": 1e-12, "int32": 0}
"""The error allowed for each output type, as a fraction of the largest expected value."""


def write(folder: Path, specs: list[str], options: argparse.Namespace) -> None:
    """Writes each workload's next candidates, and exports its best kernel so far beside them."""
    from tilewright.scheduler.batches import write_candidates

    for spec in specs:
        program = tw.workloads.from_spec(spec)
        write_candidates(program, tw.target(TARGET), folder / spec, options.trials, options.db, 0)
        best = tw.compile(program, TARGET, db=options.db, check=False)
        best.export(folder / spec / "best")


def read(folder: Path, db: Path) -> None:
    for results in sorted(folder.glob("*/results.json")):
        spec = results.parent.name
        print(spec, tw.read_batch(tw.workloads.from_spec(spec), results.parent, db=db))


def library_timer(call: Callable[[], object]) -> Callable[[], float]:
    """Returns a function that times a PyTorch call by the GPU's clock, in seconds."""
    import torch

    graph, calls = torch.cuda.CUDAGraph(), 5
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            call()

    def timer() -> float:
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / calls

    return timer


def run_batch(folder: Path) -> None:
    """Checks and times one workload's candidates, writes results.json, and prints a table row."""
    import torch

    from tilewright.programs.catalogue.library_calls import calls_of
    from tilewright.targets.spirv.runtime import driver
    from tilewright.targets.spirv.runtime.arrays import upload

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    batch, device = json.loads((folder / "batch.json").read_text()), driver.devices()[0]
    kernels = [tw.load_kernel(folder / "best")]
    with ThreadPoolExecutor() as pool:  # The driver takes up to a second to compile each.
        kernels += pool.map(
            tw.load_kernel, (folder / str(n) for n in range(len(batch["candidates"])))
        )
    rng, (*inputs, output) = np.random.default_rng(0), kernels[0].arguments
    arrays = [
        (rng.uniform(-1, 1, a.shape) * (127 if "int" in a.dtype else 1)).astype(a.dtype)
        for a in inputs
    ]
    tensors = [torch.as_tensor(array).cuda() for array in arrays]
    library = partial(calls_of, "torch", folder.name.partition(":")[0], {})
    expected = library([t.double() if t.is_floating_point() else t for t in tensors])["torch"]()
    resident = [upload(device, array) for array in arrays]

    def timer_of(kernel: tw.Kernel) -> Callable[[], float] | None:
        """Returns a function that times the kernel, or None if its result is wrong."""
        poison = np.full(output.shape, -1 if "int" in output.dtype else np.nan, output.dtype)
        kernel(*resident, result := upload(device, poison))
        error = (torch.as_tensor(result.numpy()).cuda() - expected).abs().max()
        if not error <= TOLERANCES[output.dtype] * expected.abs().max():
            return None
        return lambda: (kernel(*resident, result), kernel.seconds)[1]

    timers, outcomes = list(map(timer_of, kernels)), []
    for timer in timers:
        latency = timer and statistics.median(timer() for _ in range(9))
        status = "ok" if timer else "wrong"
        outcomes.append({"status": status, "latency": latency, "message": device.identity})
    results = {"format": "tilewright results", "version": 1, "batch": batch["id"]}
    (folder / "results.json").write_text(json.dumps({**results, "outcomes": outcomes[1:]}))
    best = min(range(len(timers)), key=lambda n: outcomes[n]["latency"] or np.inf)
    theirs = library_timer(library(tensors)["torch"])
    rounds = [
        [statistics.median(timer() for _ in range(5)) for timer in (timers[best], theirs)]
        for _ in range(9)
    ]
    ours, other = np.median(rounds, axis=0) * 1e6
    wrong = f"{timers.count(None)} of {len(timers)}"
    print(f"| `{folder.name}` | {ours:,.1f} µs | {other:,.1f} µs | {other / ours:.2f} | {wrong} |")


def run(folder: Path) -> None:
    print("| Workload | Ours | PyTorch | Speed ratio | Wrong candidates |\n" + "|---" * 5 + "|")
    for batch in sorted(folder.glob("*/batch.json")):
        run_batch(batch.parent)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=("write", "run", "read", "all"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("workloads", nargs="*", default=[MATMUL])
    parser.add_argument("--trials", type=int, default=32, help="in each batch")
    parser.add_argument("--db", type=Path, default=Path("gpu.db"))
    options = parser.parse_args()
    is_all = options.command == "all"
    for folder in [options.folder / str(n) for n in range(4)] if is_all else [options.folder]:
        if is_all or options.command == "write":
            write(folder, options.workloads, options)
        if is_all or options.command == "run":
            run(folder)
        if is_all or options.command == "read":
            read(folder, options.db)


if __name__ == "__main__":
    main()
