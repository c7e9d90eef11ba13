"""Measuring through an executor whose workers may be on many machines, as in ``mpi4py.futures``.

Only the process that tunes writes the database. Each worker measures in a subprocess of its own, so
that a crash costs one trial and not the whole MPI job.
"""

import fcntl
import math
import os
import pickle
import tempfile
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from tilewright.programs.errors import TargetError
from tilewright.programs.ir import Func
from tilewright.programs.program import Program
from tilewright.programs.reference.checking import Reference
from tilewright.targets import registry
from tilewright.targets.base import Target

from .local_workers import LocalWorkers, Measurer
from .outcome import Outcome
from .processes import OutOfTimeError

_MAX_TRIES = 4
_state = threading.local()
"""In a worker: the id of its current ``run``, its ``workers``, and ``other``, which describes its
machine if that differs from the tuner's.
"""


@contextmanager
def _host_lock() -> Iterator[None]:
    """Makes the workers of one host take turns, since each would disturb the others' timings."""
    path = Path(tempfile.gettempdir(), f"tilewright-{os.getuid()}.lock")
    with os.fdopen(os.open(path, os.O_CREAT | os.O_RDONLY | os.O_NOFOLLOW, 0o600)) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _measure_in_worker(
    run: str, setup: bytes | None, func: Func, fixed: tuple[Func, float] | None, best: float
) -> Outcome | None:
    """Measures one candidate, in a worker of the executor. ``fixed`` is the reference kernel.

    ``setup`` is the pickled program, target and reference, which are too large to send with every
    trial. A worker that lacks them returns None, and is then sent the trial again with them.
    """
    with _host_lock():
        if getattr(_state, "run", None) != run:
            if setup is None:
                return None
            _end_run(getattr(_state, "run", ""))
            program, text, machine, reference = pickle.loads(setup)
            target = registry.target(text)
            target.check_runnable()
            _state.other = "" if target.machine == machine else target.machine
            _state.workers, _state.run = LocalWorkers(program, target, math.inf, max_workers=1), run
            _state.workers.check_against(reference)
        workers = _state.workers
        # The reference kernel's latency and the best so far hold only on the tuner's own machine.
        # Each trial brings a new copy of that kernel, so a change is detected by its latency.
        if fixed and not _state.other and fixed[1] != (workers.reference_kernel or (None, 0))[1]:
            workers.reference_kernel = fixed
        outcome = workers.retime(uuid.uuid4().hex, func, math.inf if _state.other else best)
        return replace(outcome, machine=_state.other)


def _end_run(run: str) -> None:
    """Stops this worker's subprocess, if it belongs to the given run."""
    if run and getattr(_state, "run", None) == run:
        _state.workers.close()
        vars(_state).clear()


class ExecutorWorkers(Measurer):
    """Measures by submitting each candidate to a ``concurrent.futures.Executor``."""

    def __init__(
        self, executor: Executor, program: Program, target: Target, deadline: float
    ) -> None:
        self._executor, self._program, self._target = executor, program, target
        self.deadline, self._run_id, self._setup = deadline, uuid.uuid4().hex, b""
        self._pending: dict[Future[Outcome | None], tuple[str, Func, int]] = {}
        self.batch_size = max(self.batch_size, 2 * getattr(executor, "num_workers", 0))

    def check_against(self, reference: Reference) -> None:
        where = self._target.text, self._target.machine
        self._setup = pickle.dumps((self._program, *where, reference))

    def close(self) -> None:
        for future in self._pending:
            future.cancel()
        # A task cannot be sent to a chosen worker. One that gets none of these ends its process
        # when the next run starts, or when it exits itself.
        for _ in range(self.batch_size):
            self._executor.submit(_end_run, self._run_id)

    def measure(
        self, jobs: Iterable[tuple[str, Func]], best_so_far: float
    ) -> Iterator[tuple[str, Outcome]]:
        """Yields the key and the outcome of each job, as soon as that is known.

        A job that ran on another kind of machine is yielded with ``outcome.machine`` set. It is
        also submitted again, a few times at most, so its key may be yielded more than once.
        """

        def submit(key: str, func: Func, tries: int, setup: bytes | None = None) -> None:
            future = self._executor.submit(
                _measure_in_worker, self._run_id, setup, func, self.reference_kernel, best_so_far
            )
            self._pending[future] = key, func, tries

        for key, func in jobs:
            submit(key, func, 1)
        while self._pending:
            left = None if self.deadline == math.inf else self.deadline - time.monotonic()
            if not (done := wait(self._pending, left, FIRST_COMPLETED).done):
                raise OutOfTimeError
            # Failures come last, so that the trials that ended with them are still recorded.
            for future in sorted(done, key=lambda future: future.exception() is not None):
                key, func, tries = self._pending.pop(future)
                if error := future.exception():
                    raise TargetError(f"a worker of the executor failed: {error}") from error
                if (outcome := future.result()) is None:
                    submit(key, func, tries, self._setup)
                else:
                    if outcome.machine and tries < _MAX_TRIES:
                        submit(key, func, tries + 1)
                    yield key, outcome

    def retime(self, key: str, func: Func, best_so_far: float) -> Outcome:
        return list(self.measure([(key, func)], best_so_far))[-1][1]
