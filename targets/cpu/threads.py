"""Sizing TVM's thread pool, without letting it pin anything.

TVM keeps a pool for each calling thread. Left alone, it takes half the machine's cores whatever
the limits, and pins its workers and the caller, whose later threads and children inherit that.
"""

import os
import threading

import tvm

from .machine import allowed_cpus

_SHARE_ALL_CORES = -3
_SPINS_BEFORE_SLEEP = "3000"
"""About a millisecond. TVM's default keeps the cores busy for a hundred times as long."""


class _Pool(threading.local):
    threads = 0
    is_dead = False


pool = _Pool()
_environment_lock = threading.Lock()


def use_threads(threads: int) -> None:
    """Make this thread's parallel loops run on that many threads."""
    cpus = [str(cpu) for cpu in allowed_cpus()]
    # The pool gets one thread for each listed CPU when first configured, and never grows.
    listed = cpus[:1] if pool.is_dead else (cpus * threads)[: max(threads, len(cpus))]
    with _environment_lock:
        os.environ.setdefault("TVM_THREAD_POOL_SPIN_COUNT", _SPINS_BEFORE_SLEEP)
        binding = os.environ.get("TVM_BIND_THREADS")
        os.environ["TVM_BIND_THREADS"] = "0"
        try:
            tvm.get_global_func("runtime.config_threadpool")(_SHARE_ALL_CORES, threads, listed)
        finally:
            del os.environ["TVM_BIND_THREADS"]
            if binding is not None:
                os.environ["TVM_BIND_THREADS"] = binding
    pool.threads = threads


def _after_fork() -> None:
    """A forked child has the pool but not its threads, so it runs parallel loops in order."""
    global _environment_lock
    _environment_lock = threading.Lock()
    pool.is_dead, pool.threads = pool.is_dead or pool.threads > 0, 0


os.register_at_fork(after_in_child=_after_fork)
