"""Compiles and tunes the twelve workloads on some targets, at their default and at ragged shapes.

Each kernel is compared with the unscheduled program, and a wrong one ends the run with an error.
For MPI targets, the table also has the busiest rank's arithmetic, as a multiple of an even share.
"""

import argparse
import tempfile
from pathlib import Path

import tilewright as tw
from benchmarks.gpu.cases import SIXTEEN, program_named
from tilewright.programs.catalogue.workloads import CATALOGUE
from tilewright.targets.mpi.runtime.kernel import MpiKernel

RAGGED = [
    "matmul:m=197,n=301,k=173",
    "matmul_prime:m=131,n=127,k=257",
    "matmul_f64:m=101,n=151,k=199",
    "int8_matmul_add:m=97,n=211,k=131",
    "dense_gelu:m=43,n=331,k=157",
    "batch_matmul:batch=7,m=53,n=61,k=37",
    "gemv:m=1009,k=773",
    "conv_relu:height=23,width=29,channels=19,filters=37",
    "depthwise:height=41,width=37,channels=29",
    "softmax:rows=331,cols=277",
    "layer_norm:rows=211,cols=401",
    "attention:heads=5,length=83,width=41",
]


def verdict(kernel: tw.Kernel) -> str:
    """Returns the table entry for a kernel, with the load imbalance of an MPI one."""
    if not kernel.is_checked:
        return "unchecked"
    if not isinstance(kernel, MpiKernel):
        return f"correct, {kernel.origin}"
    plan = kernel.plan
    loads = [
        sum(p.operations for p in plan.local_programs(r).values()) for r in range(plan.grid.count)
    ]
    return f"correct, busiest rank {max(loads) * len(loads) / plan.program.operations:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="+")
    parser.add_argument("--trials", type=int, default=8, help="0 checks only the untuned kernels")
    parser.add_argument("--sixteen", action="store_true", help="in place of the ragged shapes")
    options = parser.parse_args()
    print("| Target | Workload | Untuned | Failed trials |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        db = Path(folder, "tuning.db")
        for target in options.targets:
            for spec in (*CATALOGUE, *(SIXTEEN if options.sixteen else RAGGED)):
                program, failures = program_named(spec), ""
                try:
                    kernel = tw.compile(program, target, db=db)
                except tw.TargetError as error:
                    if "wrong result" in str(error):
                        raise
                    print(f"| `{target}` | `{spec}` | refused: {error} | |", flush=True)
                    continue
                if options.trials:
                    result = tw.tune(program, target, trials=options.trials, db=db, progress=False)
                    failures = f"{result.failures or 'none'} of {result.trials}"
                print(f"| `{target}` | `{spec}` | {verdict(kernel)} | {failures} |", flush=True)


if __name__ == "__main__":
    main()
