"""Looks for leaks on Vulkan, over many calls and over many short-lived kernels. Linux only."""

import argparse
import gc
from collections.abc import Callable

import numpy as np

import tilewright as tw
from benchmarks.memory import resident_bytes


def print_memory_growth(name: str, action: Callable[[], object], count: int) -> None:
    """Repeats an action ``count`` times, and prints the resident memory after each fifth."""
    megabytes = []
    for _ in range(5):
        for _ in range(count // 5):
            action()
        gc.collect()
        megabytes.append(f"{resident_bytes() / 1e6:.1f}")
    print(f"| {count:,} {name} | {', '.join(megabytes)} |", flush=True)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    sch, target = tw.Schedule(tw.workloads.matmul(4, 4, 4)), tw.target("vulkan")
    kernel, x = tw.compile(sch, target), np.ones((4, 4), np.float32)
    print(f"{target.machine}\n\n| What | MB resident after each fifth |\n|---|---|")
    print_memory_growth("calls", lambda: kernel(x, x), 10_000)
    print_memory_growth("kernels", lambda: tw.compile(sch, target, check=False)(x, x), 1000)


if __name__ == "__main__":
    main()
