"""Sets the size of TVM's thread pool and pins its workers, but leaves the caller unpinned.

TVM keeps a pool for each calling thread. By default it takes half of the machine's cores, whatever
the process's limits, and pins the calling thread, whose later threads and child processes inherit
that pinning.
"""

import ctypes
import os
import threading
from collections.abc import Callable

import tvm

from .cores import allowed_cpus

_ONE_CORE_EACH, _SHARE_ALL_CORES = -2, -3
"""Two of the affinity modes of TVM's ``runtime.config_threadpool``."""
_SPINS_BEFORE_SLEEP = "3000"
"""About a millisecond. TVM's default keeps the cores busy for a hundred times as long."""

_current_cpu: Callable[[], int] = getattr(ctypes.PyDLL(None), "sched_getcpu", lambda: 0)


class _ThreadPoolState(threading.local):
    """How the calling thread's TVM pool was last configured."""

    threads = 0
    caller_cpu: int | None = None
    """The CPU that the caller was on when the workers were pinned to the others, if they were."""
    lost_in_fork = False


_pool = _ThreadPoolState()


def use_threads(threads: int) -> None:
    """Makes the calling thread's parallel loops run on that many threads."""
    if _pool.threads != threads or (
        _pool.caller_cpu is not None and _pool.caller_cpu != _current_cpu()
    ):
        _configure(threads)


def _configure(threads: int) -> None:
    os.environ.setdefault("TVM_THREAD_POOL_SPIN_COUNT", _SPINS_BEFORE_SLEEP)
    allowed, here = allowed_cpus(), _current_cpu()
    # With no core to spare, Linux can leave a worker on the caller's core for a second or more,
    # which halves the speed. So then each worker gets one of the other cores.
    pin = threads == len(allowed) and not _pool.lost_in_fork
    cpus = sorted(allowed, key=lambda cpu: cpu != here)
    # The pool gets a thread for each listed CPU when it is first configured, and never grows.
    pool_cpus = [here] if _pool.lost_in_fork else (cpus * threads)[: max(threads, len(cpus))]
    configure = tvm.get_global_func("runtime.config_threadpool")
    try:
        if _pool.lost_in_fork:
            os.environ["TVM_BIND_THREADS"] = "0"
        configure(_ONE_CORE_EACH if pin else _SHARE_ALL_CORES, threads, list(map(str, pool_cpus)))
    finally:
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, allowed)
    _pool.threads, _pool.caller_cpu = threads, here if pin else None


def _after_fork() -> None:
    """A forked child inherits the pool without its threads, so it must run loops serially."""
    _pool.lost_in_fork, _pool.threads = _pool.lost_in_fork or _pool.threads > 0, 0


os.register_at_fork(after_in_child=_after_fork)
