"""Measuring through an executor whose workers lie on many machines, such as mpi4py.futures'.

Only the process that tunes writes the database. Each worker measures in a process of its own, so
a crash costs one trial and not the job.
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

_MOST_TRIES = 4
_state = threading.local()


@contextmanager
def _the_host_to_itself() -> Iterator[None]:
    """Workers that share a host take turns, since each would disturb the other's timings."""
    path = Path(tempfile.gettempdir(), f"tilewright-{os.getuid()}.lock")
    with os.fdopen(os.open(path, os.O_CREAT | os.O_RDONLY | os.O_NOFOLLOW, 0o600)) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _trial(
    run: str, setting: bytes | None, func: Func, pacer: tuple[Func, float] | None, best: float
) -> Outcome | None:
    """Runs on a worker. None asks for the setting, which is too large to send every time."""
    with _the_host_to_itself():
        if getattr(_state, "run", None) != run:
            if setting is None:
                return None
            _forget(getattr(_state, "run", ""))
            program, text, machine, reference = pickle.loads(setting)
            target = registry.target(text)
            target.check_runnable()
            _state.other = "" if target.machine == machine else target.machine
            _state.workers, _state.run = LocalWorkers(program, target, math.inf, most=1), run
            _state.workers.check_against(reference)
        workers = _state.workers
        # The pacer's latency, and the best so far, hold only for the tuner's own kind of machine.
        if pacer and not _state.other and pacer[1] != (workers.pacer or (None, 0))[1]:
            workers.pacer = pacer
        outcome = workers.retime(uuid.uuid4().hex, func, math.inf if _state.other else best)
        return replace(outcome, machine=_state.other)


def _forget(run: str) -> None:
    if run and getattr(_state, "run", None) == run:
        _state.workers.close()
        vars(_state).clear()


class ExecutorWorkers(Measurer):
    def __init__(
        self, executor: Executor, program: Program, target: Target, deadline: float
    ) -> None:
        self._executor, self._program, self._target = executor, program, target
        self._deadline, self._run, self._setting = deadline, uuid.uuid4().hex, b""
        self._pending: dict[Future[Outcome | None], tuple[str, Func, int]] = {}
        self.batch = max(self.batch, 2 * getattr(executor, "num_workers", 0))

    def check_against(self, reference: Reference) -> None:
        where = self._target.text, self._target.machine
        self._setting = pickle.dumps((self._program, *where, reference))

    def close(self) -> None:
        for future in self._pending:
            future.cancel()
        # A worker that misses this ends its process at the next run, or at its own exit.
        for _ in range(self.batch):
            self._executor.submit(_forget, self._run)

    def measure(
        self, jobs: Iterable[tuple[str, Func]], best_so_far: float
    ) -> Iterator[tuple[str, Outcome]]:
        """One that lands on another kind of machine is reported as such, and sent out again."""

        def submit(key: str, func: Func, tries: int, setting: bytes | None = None) -> None:
            future = self._executor.submit(
                _trial, self._run, setting, func, self.pacer, best_so_far
            )
            self._pending[future] = key, func, tries

        for key, func in jobs:
            submit(key, func, 1)
        while self._pending:
            left = None if self._deadline == math.inf else self._deadline - time.monotonic()
            if not (done := wait(self._pending, left, FIRST_COMPLETED).done):
                raise OutOfTimeError
            for future in done:
                key, func, tries = self._pending.pop(future)
                if error := future.exception():
                    raise TargetError(f"a worker of the executor failed: {error}")
                if (outcome := future.result()) is None:
                    submit(key, func, tries, self._setting)
                    continue
                if outcome.machine and tries < _MOST_TRIES:
                    submit(key, func, tries + 1)
                yield key, outcome

    def retime(self, key: str, func: Func, best_so_far: float) -> Outcome:
        return list(self.measure([(key, func)], best_so_far))[-1][1]
