"""Keeps another library's OpenMP threads off the cores while a kernel runs.

After each parallel region, OpenMP's workers spin for milliseconds, which can halve a kernel's
speed. So the kernel runs inside an OpenMP region in which the workers only wait on a semaphore.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

_SEMAPHORE = ctypes.c_int64 * 4
"""Storage for a POSIX ``sem_t``."""
_FORKED_WITHOUT_EXEC = 0x40
"""Linux's ``PF_FORKNOEXEC``, among the flags of a process."""


@cache
def _is_forked(process: int) -> bool:
    """Whether this process is a fork, even of one that had not imported this module.

    ``process`` is this process's id, and only keys the cache.
    """
    flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)


class OpenMpRuntime:
    """The OpenMP runtime, if any, that the shared library at ``path`` uses.

    It is driven through GNU's interface, which LLVM's and Intel's runtimes also provide.
    """

    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path)

    @contextmanager
    def workers_blocked(self, threads: int) -> Iterator[None]:
        """Blocks the workers of a team of ``threads`` for the duration of the context."""
        library, semaphore = self._library, _SEMAPHORE()
        # A forked child would wait for threads that it does not have.
        if threads == 1 or not hasattr(library, "GOMP_parallel_start") or _is_forked(os.getpid()):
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
