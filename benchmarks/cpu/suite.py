"""Tunes workloads on the CPU, and times each kernel beside the fastest library.

    python -m benchmarks.cpu.suite WORKLOAD ...

A WORKLOAD is one such as gemv:m=1000, or one of these groups:

twelve     the twelve workloads at their default shapes
ragged     the same workloads, at shapes that no tile size divides
matmuls    six matrix products
tenfold    three workloads, and each again at ten times the work

``--metaschedule FOLDER`` adds TVM's MetaSchedule, whose kernels are kept there for the next run.

It needs PyTorch (``pip install '.[bench]'``) and an otherwise idle machine.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

# If these are set, OpenBLAS may use slower code than the CPU can run.
os.environ.pop("OPENBLAS_L2_SIZE", None)
os.environ.pop("OPENBLAS_CORETYPE", None)
# The libraries read these on import, so they are set before the arguments are parsed.
if "cpu:isa=avx2" in sys.argv:
    os.environ.update(OPENBLAS_CORETYPE="Haswell", ATEN_CPU_CAPABILITY="avx2")
    os.environ.update(MKL_ENABLE_INSTRUCTIONS="AVX2", ONEDNN_MAX_CPU_ISA="AVX2")

import numpy as np
import torch

import tilewright as tw
from benchmarks.cpu.beside_metaschedule import seconds_to_reach, tuned_baseline
from benchmarks.memory import sampled_memory
from tilewright.programs.catalogue.library_calls import LIBRARIES
from tilewright.programs.reference.checking import Reference
from tilewright.scheduler.measuring.timing import format_seconds, median_turns
from tilewright.scheduler.sweeps.baselines import checked_baselines
from tilewright.targets.cpu import roofline_probes
from tilewright.targets.cpu.micro_kernels import byte_dot_factor
from tilewright.targets.roofline import Roofline

MATMULS = [
    "matmul",
    "matmul_prime",
    "matmul_f64",
    "matmul:m=250,n=900,k=300",
    "matmul:m=67,n=2051,k=769",
    "matmul:m=1500,n=83,k=1201",
]
RAGGED = [
    "matmul:m=1000,n=1100,k=900",
    "matmul_prime:m=397,n=683,k=457",
    "matmul_f64:m=601,n=555,k=703",
    "int8_matmul_add:m=555,n=701,k=603",
    "dense_gelu:m=197,n=2050,k=770",
    "batch_matmul:batch=14,m=150,n=170,k=75",
    "gemv:m=3001,k=5003",
    "conv_relu:height=45,width=51,channels=70,filters=90",
    "depthwise:height=131,width=149,channels=44",
    "softmax:rows=1777,cols=601",
    "layer_norm:rows=1999,cols=1001",
    "attention:heads=7,length=301,width=72",
]
TENFOLD = [
    *("matmul", "matmul:m=2208,n=2208,k=2208"),
    *("conv_relu", "conv_relu:batch=10"),
    *("attention", "attention:length=810"),
]
GROUPS = {
    "twelve": list(tw.workloads.CATALOGUE),
    "ragged": RAGGED,
    "matmuls": MATMULS,
    "tenfold": TENFOLD,
}


def kernel_for(
    program: tw.Program, options: argparse.Namespace, db: Path
) -> tuple[tw.Kernel, dict[str, str]]:
    """Returns a kernel, tuned unless ``db`` exists, and table columns on what getting it cost."""
    start = time.monotonic()
    if db.exists():
        return tw.compile(program, options.target, db=db), {}
    if not options.seconds:
        kernel = tw.compile(program, options.target, db=db)
        return kernel, {"Compiling and checking": f"{time.monotonic() - start:.1f} s"}
    with sampled_memory() as samples:
        result = tw.tune(program, options.target, seconds=options.seconds, db=db, progress=False)
    columns = {"Trials": str(result.trials)}
    if options.memory:
        buffers = sum(argument.size for argument in program.arguments)
        columns["Arguments"] = f"{buffers / 1e6:.1f} MB"
        columns["Peak memory"] = f"{max(samples) / 1e6:,.0f} MB"
    return result.kernel, columns


def measure(spec: str, options: argparse.Namespace, db: Path) -> tuple[dict, dict]:
    """Returns a workload's row of the table, by column, and its ratios for the summary."""
    program, target = tw.workloads.from_spec(spec), tw.target(options.target)
    metaschedule = options.metaschedule and tuned_baseline(spec, options.metaschedule)
    (kernel, columns), reference = kernel_for(program, options, db), Reference(program)
    inputs = [np.array(reference.inputs[a.name]) for a in program.arguments if a.role == "input"]
    ours, output = kernel(*inputs), program.arguments[-1]
    if fault := reference.compare({output.name: ours}):
        sys.exit(f"{spec}: {fault}")
    workload = tw.workloads.parsed_spec(spec)
    libraries = checked_baselines(LIBRARIES, program, workload, inputs, [ours])[0]
    size = sum(argument.size for argument in program.arguments)
    peak, operations = roofline_probes.arithmetic_probe(target)
    stream, streamed = roofline_probes.bandwidth_probe(target, size)
    calls = {"ours": lambda: kernel(*inputs), **libraries, "peak": peak, "stream": stream}
    for n in (n for n, a in enumerate(program.arguments) if n and a.name in ("B", "W")):
        bound = kernel.bind(**{program.arguments[n].name: inputs[n]})
        calls["bound"] = partial(bound, *inputs[:n], *inputs[n + 1 :])
    if metaschedule:
        calls["metaschedule"] = metaschedule.checked_call(inputs, reference)
    seconds = dict(zip(calls, median_turns(list(calls.values()), rounds=9, turn=0.1), strict=True))
    own, library = seconds["ours"], min(libraries, key=seconds.get)
    rates = operations / seconds["peak"], [size], [streamed / seconds["stream"]]
    roofline = Roofline(*rates, byte_dot_factor(target.instructions))
    roofline_seconds = roofline.seconds(program.operations, size, program.arguments[0].dtype)
    ratios = {"library": seconds[library] / own}
    row = {
        "Workload": f"`{spec}`",
        "Ours": format_seconds(own),
        "GFLOP/s": f"{program.operations / own / 1e9:.0f}",
        "Share of roofline": f"{roofline_seconds / own:.0%}",
        "Fastest library": f"{format_seconds(seconds[library])} ({library})",
        "Speed ratio": f"{ratios['library']:.2f}",
        "With `bind`": f"{seconds[library] / seconds['bound']:.2f}" if "bound" in calls else "",
        **columns,
    }
    if options.metaschedule:
        row |= {
            "Speed ÷ MetaSchedule's": "It failed",
            "Its tuning time": "",
            "Our time to match it": "",
        }
    if metaschedule:
        reached = seconds_to_reach(calls["metaschedule"], program, target, db, inputs)
        speedup, time_share = seconds["metaschedule"] / own, reached / metaschedule.seconds
        ratios |= {"MetaSchedule": speedup, "time": time_share}
        row |= {
            "Speed ÷ MetaSchedule's": f"{speedup:.2f}",
            "Its tuning time": f"{metaschedule.seconds:.0f} s",
            "Our time to match it": f"{reached:.1f} s",
        }
    return row, ratios


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workloads", nargs="+")
    parser.add_argument("--seconds", type=float, default=60, help="0 compiles with no trial")
    parser.add_argument("--target", default="cpu", help="cpu:isa=avx2 limits the libraries too")
    parser.add_argument("--metaschedule", type=Path, metavar="FOLDER")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep or reuse the records")
    options = parser.parse_args()
    options.memory, target = "tenfold" in options.workloads, tw.target(options.target)
    torch.set_num_threads(target.threads)
    print(f"{target.machine}; NumPy {np.__version__}, PyTorch {torch.__version__}\n")
    specs, found = [spec for name in options.workloads for spec in GROUPS.get(name, [name])], []
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        for spec in specs:
            # Each workload has its own database, so that none starts from another's winner.
            row, ratios = measure(spec, options, Path(options.keep or folder, f"{spec}.db"))
            if not found:
                print(f"| {' | '.join(row)} |\n{'|---' * len(row)}|")
            print(f"| {' | '.join(row.values())} |", flush=True)
            found.append(ratios)
    for name in max(found, key=len):
        each = [ratios[name] for ratios in found if name in ratios]
        mean = f"geometric mean {statistics.geometric_mean(each):.2f}, lowest {min(each):.2f}"
        share = f"Median time to match MetaSchedule: {statistics.median(each):.3f} of its own"
        print(f"\n{share}" if name == "time" else f"\n÷ {name}, {len(each)} workloads: {mean}")


if __name__ == "__main__":
    main()
