"""Keeps another library's OpenMP threads off the cores while a kernel runs.

After each parallel region, OpenMP's workers spin for milliseconds, which can halve a kernel's
speed. So the kernel runs inside an OpenMP region in which the workers only wait on a semaphore.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

_SEMAPHORE = ctypes.c_int64 * 4
"""Storage for a POSIX ``sem_t``."""


class OpenMpRuntime:
    """The OpenMP runtime, if any, that the shared library at ``path`` uses.

    It is driven through GNU's interface, which LLVM's and Intel's runtimes also provide.
    """

    def __init__(self, path: str) -> None:
        self._library, self._pid = ctypes.CDLL(path), os.getpid()

    @contextmanager
    def workers_blocked(self, threads: int) -> Iterator[None]:
        """Blocks the workers of a team of ``threads`` for the duration of the context."""
        library, semaphore = self._library, _SEMAPHORE()
        # A forked child would wait for threads that it does not have.
        if threads == 1 or not hasattr(library, "GOMP_parallel_start") or os.getpid() != self._pid:
            yield
            return
        library.sem_init(semaphore, 0, 0)
        library.GOMP_parallel_start(library.sem_wait, semaphore, threads)
        try:
            yield
        finally:
            for _ in range(threads - 1):
                library.sem_post(semaphore)
            library.GOMP_parallel_end()
