"""Keeps transfers moving while a kernel runs. Importing this module does not import TVM.

Over TCP, and for large messages on most other networks, MPI moves data only while the process is
in one of its calls. So a thread makes those calls, and sleeps in between.
"""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

from tilewright.programs.errors import warn

from .transport import MpiRequest, load_mpi

_SECONDS_BETWEEN_POLLS = 0.001
"""A socket's buffer lasts longer than this up to about 25 Gbit/s."""
_SECONDS_OF_AN_IDLE_POLL = 15e-6
_IDLE_POLLS = 3


class _ProgressThread:
    def __init__(self) -> None:
        self._lock, self._has_work = threading.Lock(), threading.Event()
        self._requests: Sequence[MpiRequest] = ()
        self._error: Exception | None = None
        threading.Thread(target=self._run, name="tilewright progress", daemon=True).start()

    def _poll(self) -> bool:
        """Calls MPI until it has nothing to do, since one call may move only a few kilobytes."""
        idle = 0
        while idle < _IDLE_POLLS and self._has_work.is_set():
            start = time.perf_counter()
            if load_mpi().Request.Testall(self._requests):
                return True
            idle = idle + 1 if time.perf_counter() - start < _SECONDS_OF_AN_IDLE_POLL else 0
        return False

    def _run(self) -> None:
        while self._has_work.wait():
            with self._lock:
                try:
                    is_done = self._poll()
                except Exception as error:
                    self._error, is_done = error, True
                if is_done:
                    self._has_work.clear()
            if not is_done:
                time.sleep(_SECONDS_BETWEEN_POLLS)

    @contextmanager
    def polling(self, requests: Sequence[MpiRequest]) -> Iterator[None]:
        with self._lock:
            self._requests = requests
            self._has_work.set()
        try:
            yield
        finally:
            self._has_work.clear()
            with self._lock:
                self._requests, error, self._error = (), self._error, None
        if error:
            raise error


@cache
def _progress_thread() -> _ProgressThread | None:
    mpi = load_mpi()
    if mpi.Query_thread() < mpi.THREAD_SERIALIZED:
        warn("MPI was started without support for threads, so transfers may not overlap kernels.")
        return None
    return _ProgressThread()


@contextmanager
def making_progress(requests: Sequence[MpiRequest]) -> Iterator[None]:
    """Polls some requests in the background. The caller must make no MPI call meanwhile."""
    if load_mpi().Request.Testall(requests) or (thread := _progress_thread()) is None:
        yield
    else:
        with thread.polling(requests):
            yield
