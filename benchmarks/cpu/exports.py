"""Times CPU kernels as compiled in this process and as exported, and times loading an export."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from functools import partial

import numpy as np

import tilewright as tw
from tilewright.programs.reference.checking import Reference
from tilewright.scheduler.measuring.timing import format_seconds, time_turns

WORKLOADS = ["matmul:m=64,n=64,k=64", "matmul_prime", "conv_relu", "layer_norm", "attention"]
LOADING_SCRIPT = """
import sys, time
start = time.perf_counter()
import tilewright
tilewright.load_kernel(sys.argv[1])
print(time.perf_counter() - start)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS)
    specs = parser.parse_args().workloads
    print("| Workload | Compiled | Exported ÷ compiled | Imports and loading |\n|---|---|---|---|")
    for spec in specs:
        program = tw.workloads.from_spec(spec)
        with tempfile.TemporaryDirectory() as folder:
            kernel = tw.compile(program)
            kernel.export(folder)
            command = [sys.executable, "-c", LOADING_SCRIPT, folder]
            loading = statistics.median(float(subprocess.check_output(command)) for _ in range(3))
            values = Reference(program).guarded_arguments().values
            calls = [partial(k, *values) for k in (kernel, tw.load_kernel(folder))]
        compiled, exported = np.array(time_turns(calls, 41, 0.02))
        times = (
            format_seconds(np.median(compiled)),
            f"{np.median(exported / compiled):.3f}",
            f"{loading:.2f} s",
        )
        print(f"| `{spec}` | {' | '.join(times)} |", flush=True)


if __name__ == "__main__":
    main()
