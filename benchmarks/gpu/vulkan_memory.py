"""Whether memory stays flat over many calls, and over many kernels made and dropped. Linux only."""

import gc
from collections.abc import Callable
from pathlib import Path

import numpy as np
from overheads import resident_bytes

import tilewright as tw


def growth(name: str, action: Callable[[], object], count: int) -> None:
    marks = []
    for _ in range(5):
        for _ in range(count // 5):
            action()
        gc.collect()
        marks.append(f"{resident_bytes(Path('/proc/self')) / 1e6:.1f}")
    print(f"| {count:,} {name} | {', '.join(marks)} |", flush=True)


def main() -> None:
    sch, target = tw.Schedule(tw.workloads.matmul(4, 4, 4)), tw.target("vulkan")
    kernel, x = tw.compile(sch, target), np.ones((4, 4), np.float32)
    print(f"{target.machine}\n\n| What | MB resident after each fifth |\n|---|---|")
    growth("calls", lambda: kernel(x, x), 10_000)
    growth("kernels", lambda: tw.compile(sch, target, check=False)(x, x), 1000)


if __name__ == "__main__":
    main()
