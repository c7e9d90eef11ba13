"""Reads the resident memory of a benchmark's process and of its workers. Linux only."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def resident_bytes(pid: str = "self") -> int:
    """Returns the resident memory of a process and its descendants, or 0 if it has exited."""
    try:
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        children = " ".join(f.read_text() for f in Path("/proc", pid).glob("task/*/children"))
    except OSError:
        return 0
    return pages * os.sysconf("SC_PAGE_SIZE") + sum(map(resident_bytes, children.split()))


@contextmanager
def sampled_memory() -> Iterator[list[int]]:
    """Yields a list that gets the resident bytes four times a second, until the block ends."""
    samples, done = [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.25):
            samples.append(resident_bytes())

    threading.Thread(target=watch, daemon=True).start()
    yield samples
    done.set()
