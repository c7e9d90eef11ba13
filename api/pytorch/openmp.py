"""Keeping another library's OpenMP threads off the cores while a kernel runs.

After each parallel region they spin for milliseconds, which can halve a kernel's speed. So the
kernel runs within a region of theirs, in which they do nothing but wait on a semaphore.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

_SEMAPHORE = ctypes.c_int64 * 4


class OpenMp:
    def __init__(self, library: str) -> None:
        """The runtime that a loaded library uses, if any. GNU's, LLVM's and Intel's all serve."""
        self._calls, self._process = ctypes.CDLL(library), os.getpid()
        self._exists = hasattr(self._calls, "GOMP_parallel_start")

    @contextmanager
    def asleep(self, threads: int) -> Iterator[None]:
        # A forked child would wait for threads that it does not have.
        if threads == 1 or not self._exists or os.getpid() != self._process:
            yield
            return
        calls, semaphore = self._calls, _SEMAPHORE()
        calls.sem_init(semaphore, 0, 0)
        calls.GOMP_parallel_start(calls.sem_wait, semaphore, threads)
        try:
            yield
        finally:
            for _ in range(threads - 1):
                calls.sem_post(semaphore)
            calls.GOMP_parallel_end()
