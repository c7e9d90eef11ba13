"""Runs under mpiexec: rank 1 ends in the given way while the others wait for it."""

import os
import signal
import sys
import time

import tilewright as tw

grid = tw.Grid(3)
if grid.rank == 1:
    print(f"{time.time()}\n", end="", flush=True)
    if sys.argv[1] == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    raise {"raises": ValueError("as asked"), "exits": SystemExit(0)}[sys.argv[1]]
grid.all_reduce(1.0)
