"""Sizing TVM's thread pool and placing its workers, while the caller stays free.

TVM keeps a pool for each calling thread. Left alone, it takes half the machine's cores whatever
the limits, and pins the caller, whose later threads and children inherit that.
"""

import ctypes
import os
import threading
from collections.abc import Callable

import tvm

from .cores import allowed_cpus

_ONE_CORE_EACH, _SHARE_ALL_CORES = -2, -3
_SPINS_BEFORE_SLEEP = "3000"
"""About a millisecond. TVM's default keeps the cores busy for a hundred times as long."""

_current_cpu: Callable[[], int] = getattr(ctypes.PyDLL(None), "sched_getcpu", lambda: 0)


class _Pool(threading.local):
    threads = 0
    cpu: int | None = None
    """Where the caller ran when the workers were pinned to the other cores."""
    is_dead = False


_pool = _Pool()


def use_threads(threads: int) -> None:
    """Make this thread's parallel loops run on that many threads."""
    if _pool.threads != threads or (_pool.cpu is not None and _pool.cpu != _current_cpu()):
        _configure(threads)


def _configure(threads: int) -> None:
    os.environ.setdefault("TVM_THREAD_POOL_SPIN_COUNT", _SPINS_BEFORE_SLEEP)
    allowed, here = allowed_cpus(), _current_cpu()
    # With no core to spare, Linux can leave a worker on the caller's core for a second or more,
    # which halves the speed. So then each worker gets one of the other cores.
    pins = threads == len(allowed) and not _pool.is_dead
    cpus = sorted(allowed, key=lambda cpu: cpu != here)
    # The pool gets a thread for each listed CPU when it is first configured, and never grows.
    listed = [here] if _pool.is_dead else (cpus * threads)[: max(threads, len(cpus))]
    configure = tvm.get_global_func("runtime.config_threadpool")
    try:
        if _pool.is_dead:
            os.environ["TVM_BIND_THREADS"] = "0"
        configure(_ONE_CORE_EACH if pins else _SHARE_ALL_CORES, threads, list(map(str, listed)))
    finally:
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, allowed)
    _pool.threads, _pool.cpu = threads, here if pins else None


def _after_fork() -> None:
    """A forked child has the pool but not its threads, so it runs parallel loops in order."""
    _pool.is_dead, _pool.threads = _pool.is_dead or _pool.threads > 0, 0


os.register_at_fork(after_in_child=_after_fork)
