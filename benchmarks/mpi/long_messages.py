"""Sends one long message along every path between two ranks, under both MPIs, and checks it.

    python -m benchmarks.mpi.long_messages [--gib 3] [PATH ...]

The paths that pickle need four times the message's size in memory.
"""

import argparse
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np

import tilewright as tw
from benchmarks.mpi.hosts import MPIS, Launcher, environment_for, on_this_host
from tilewright.targets.mpi.runtime.transport import post, wait

_BLOCK = 1 << 22
_TAIL = 5


def numbered(start: int, stop: int) -> np.ndarray:
    """Returns data in which each element tells its place, so that a misplaced piece shows."""
    return np.arange(start, stop, dtype=np.uint32)


def is_numbered(array: np.ndarray, count: int) -> bool:
    blocks = ((at, min(at + _BLOCK, count)) for at in range(0, count, _BLOCK))
    return len(array) == count and all((array[a:b] == numbered(a, b)).all() for a, b in blocks)


def _posted(grid: tw.Grid, count: int) -> np.ndarray:
    array = np.zeros(count, np.uint32) if grid.rank else numbered(0, count)
    messages = [(array, 1 - grid.rank)]
    wait(post(grid._channel.comm, *(([], messages) if grid.rank else (messages, []))))
    return array


def _scattered(grid: tw.Grid, count: int) -> np.ndarray:
    return grid._channel.scatter(None if grid.rank else [None, numbered(0, count)])


def _from(rank: int, grid: tw.Grid, count: int) -> np.ndarray:
    return numbered(0, count * (grid.rank == rank))


def _all_but_the_tail(grid: tw.Grid, count: int) -> np.ndarray:
    """Returns shards of which the first has a large count, and the second a large offset."""
    return numbered(count - _TAIL, count) if grid.rank else numbered(0, count - _TAIL)


COLLECTIVES: dict[str, tuple[int, Callable[[tw.Grid, int], np.ndarray]]] = {
    "post": (1, _posted),
    "broadcast": (1, lambda grid, n: grid.broadcast(_from(0, grid, n))),
    "all_gather": (1, lambda grid, n: grid.all_gather(_all_but_the_tail(grid, n))),
    "gather": (1, lambda grid, n: grid.gather(_all_but_the_tail(grid, n), root=1)),
    "shift": (1, lambda grid, n: grid.shift(_from(0, grid, n))),
    "request": (1, _scattered),
    "reply": (0, lambda grid, n: (grid._channel.gather(_from(1, grid, n)) or [None])[-1]),
    "result": (1, lambda grid, n: grid._channel.broadcast(_from(0, grid, n))),
}
"""For each path under a launcher, the rank that gets the whole message, and how it does."""


def _through_sockets(count: int) -> np.ndarray:
    group = tw.target("mpi:2").rank_group
    # A rank's own methods take shards in blocks, so the message is stored as an attribute instead.
    group.call_all("__setattr__", [("message", None), ("message", numbered(0, count))])
    return group.call_all("__getattribute__", [["message"]] * 2)[1]


def _send(path: str, count: int) -> None:
    """Runs in the process of a rank, or of a plain script."""
    if path == "sockets":
        is_receiver, receive = True, _through_sockets
    else:
        grid, (receiver, collective) = tw.Grid(2), COLLECTIVES[path]
        is_receiver, receive = grid.rank == receiver, partial(collective, grid)
    received = receive(count)
    if is_receiver:
        print("right" if is_numbered(received, count) else "wrong")


def verdict(mpi: str, path: str, size: int) -> str:
    """Returns ``right``, ``wrong`` or the job's error, for a message of some bytes."""
    launcher = Launcher([], environment_for(mpi)) if path == "sockets" else on_this_host(mpi, 2)
    module = "benchmarks.mpi.long_messages"
    done = launcher.run(sys.executable, "-m", module, "--send", size // 4, path)
    return f"failed: {done.stderr}" if done.returncode else done.stdout.strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("paths", nargs="*", default=[*COLLECTIVES, "sockets"])
    parser.add_argument("--gib", type=float, default=3)
    parser.add_argument("--send", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.send:
        _send(*options.paths, options.send)
        return
    verdicts = []
    for mpi, path in ((mpi, path) for mpi in MPIS for path in options.paths):
        start = time.monotonic()
        verdicts.append(verdict(mpi, path, int(options.gib * 2**30)))
        print(f"{mpi} {path}: {verdicts[-1]} ({time.monotonic() - start:.0f} s)", flush=True)
    sys.exit(set(verdicts) != {"right"})


if __name__ == "__main__":
    main()
