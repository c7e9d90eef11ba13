"""Tune workloads, and time each kernel beside the fastest library.

    python benchmarks/suite.py twelve         the twelve workloads
    python benchmarks/suite.py ragged         the same kinds of work, at shapes that no tile divides
    python benchmarks/suite.py matmuls        six matrix products
    python benchmarks/suite.py gemv:m=1000    any workloads

Needs PyTorch: ``pip install '.[bench]'``. Nothing else should run meanwhile.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

# These make OpenBLAS use slower code than the CPU can run.
os.environ.pop("OPENBLAS_L2_SIZE", None)
os.environ.pop("OPENBLAS_CORETYPE", None)
if "cpu:isa=avx2" in sys.argv:
    os.environ.update(OPENBLAS_CORETYPE="Haswell", ATEN_CPU_CAPABILITY="avx2")
    os.environ.update(MKL_ENABLE_INSTRUCTIONS="AVX2", ONEDNN_MAX_CPU_ISA="AVX2")

import libraries
import numpy as np
import torch

import tilewright as tw
from tilewright.programs.reference import Reference
from tilewright.scheduler.timing import contest, format_seconds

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
GROUPS = {"twelve": list(libraries.BY_WORKLOAD), "ragged": RAGGED, "matmuls": MATMULS}


def measure(spec: str, options: argparse.Namespace, db: Path) -> float:
    program, start = tw.workloads.from_spec(spec), time.monotonic()
    if options.seconds:
        result = tw.tune(program, options.target, seconds=options.seconds, db=db, progress=False)
        kernel, trials = result.kernel, result.trials
    else:
        kernel, trials = tw.compile(program, options.target, db=db), 0
    spent, reference = time.monotonic() - start, Reference(program)
    inputs = [np.array(reference.inputs[a.name]) for a in program.arguments if a.role == "input"]
    calls = {"ours": lambda: kernel(*inputs), **libraries.BY_WORKLOAD[program.name](*inputs)}
    ours, output = calls["ours"](), program.arguments[-1].name
    if fault := reference.compare({output: ours}):
        sys.exit(f"{spec}: {fault}")
    for name, call in calls.items():
        np.testing.assert_allclose(np.asarray(call()), ours, rtol=1e-3, atol=1e-3, err_msg=name)
    seconds = dict(zip(calls, contest(list(calls.values()), rounds=9, turn=0.15), strict=True))
    own = seconds.pop("ours")
    library = min(seconds, key=lambda name: seconds[name])
    cells = [f"`{spec}`", format_seconds(own), f"{format_seconds(seconds[library])} ({library})"]
    cells += [f"{seconds[library] / own:.2f}", str(trials), f"{spent:.1f} s"]
    print(f"| {' | '.join(cells)} |", flush=True)
    return seconds[library] / own


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workloads", nargs="+")
    parser.add_argument("--seconds", type=float, default=60, help="0 compiles with no trial")
    parser.add_argument("--target", default="cpu", help="cpu:isa=avx2 limits the libraries too")
    parser.add_argument("--db", type=Path, help="keep the records here; by default they are new")
    options = parser.parse_args()
    target = tw.target(options.target)
    torch.set_num_threads(target.cores)
    print(f"{target.machine}; NumPy {np.__version__}, PyTorch {torch.__version__}\n")
    print(
        "| Workload | Ours | Fastest library | Speed ratio | Trials | Tuning |\n" + "|---" * 6 + "|"
    )
    specs = [spec for name in options.workloads for spec in GROUPS.get(name, [name])]
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        ratios = [
            measure(spec, options, options.db or Path(folder) / "tuning.db") for spec in specs
        ]
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}")


if __name__ == "__main__":
    main()
