"""A pool of long-lived workers, so that a crash or a hang costs one trial.

Workers compile side by side, and then one at a time runs kernels while the others rest.
"""

import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from multiprocessing.connection import Pipe, wait
from typing import Any, Self

from ..programs.errors import TargetError
from ..programs.ir import Func
from ..programs.program import Program
from ..programs.reference import Reference
from ..targets.base import Target
from .outcome import Outcome

SECONDS_TO_COMPILE = 30.0
SECONDS_FOR_A_FIRST_RUN = 120.0
SECONDS_FOR_ANY_RUN = 5.0
_SECONDS_TO_START = 120.0
_SECONDS_BETWEEN_TIMINGS = 3.0
"""Where compiling is slow, the deadline could otherwise come before a batch's first timing."""
_MOST_WORKERS = 4
_MEMORY_FOR_WORKERS = 1200 << 20
_MEMORY_OF_A_BARE_WORKER = 250 << 20

# Not multiprocessing: its children import the user's script again, or inherit dead threads.
# TVM imports PyTorch if it can, which a worker would pay for with a second and 200 MB.
_BOOTSTRAP = """
import json, sys
sys.path[:] = json.loads(sys.argv[1])
sys.modules["torch"] = None
from tilewright.scheduler.worker import serve
serve(int(sys.argv[2]), int(sys.argv[3]))
"""


class OutOfTimeError(Exception):
    """The run's deadline came while a worker was busy."""


class _Worker:
    def __init__(self) -> None:
        self.connection, theirs = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        arguments = [json.dumps(sys.path), str(theirs.fileno()), str(os.getpid())]
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOTSTRAP, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            pass_fds=[theirs.fileno()],
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,
        )
        theirs.close()
        self.is_ready = False
        self.pacer: tuple[Func, float] | None = None
        self.due = math.inf

    def ask(self, message: Any, seconds: float) -> None:
        self.due = time.monotonic() + seconds
        try:
            self.connection.send(message)
        except ConnectionError:
            self.process.wait()

    def answer(self, deadline: float) -> Any:
        """Its reply. If it dies or is late, it is stopped, and the reply is that outcome."""
        if not self.connection.poll(max(0, min(self.due, deadline) - time.monotonic())):
            if time.monotonic() < self.due:
                raise OutOfTimeError
            self.stop()
            return Outcome("timeout", message="the worker did not answer in time")
        try:
            return self.connection.recv()
        except (EOFError, ConnectionError):
            code = self.process.wait()
            self._log.seek(0)
            last_words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            self.stop()
            cause = signal.strsignal(-code) if code < 0 else last_words or f"exit status {code}"
            return Outcome("crash", message=f"the worker died: {cause}")

    @property
    def is_stopped(self) -> bool:
        return self.connection.closed

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self.connection.close()
        self._log.close()


class Measurer(ABC):
    """Compiles, checks and times candidates for a run."""

    batch = 8
    """How many it should be given at a time."""
    pacer: tuple[Func, float] | None = None
    """A candidate and its latency, beside which the others are timed."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:  # noqa: B027
        """End any processes of its own."""

    @abstractmethod
    def check_against(self, reference: Reference) -> None: ...

    @abstractmethod
    def measure(
        self, jobs: Iterable[tuple[str, Func]], best_so_far: float
    ) -> Iterator[tuple[str, Outcome]]:
        """The outcome of each function, under its key, as each is known."""

    @abstractmethod
    def retime(self, key: str, func: Func, best_so_far: float) -> Outcome: ...


class Workers(Measurer):
    def __init__(
        self, program: Program, target: Target, deadline: float, most: int = _MOST_WORKERS
    ) -> None:
        """Start the processes. They import TVM while the caller works out the reference."""
        self._program, self._target, self.deadline = program, target, deadline
        self._reference: Reference | None = None
        self._holders: dict[str, _Worker] = {}
        # A worker holds the arguments, the inputs again, and float64 limits for each result.
        sizes = [(math.prod(map(int, a.shape)), a.is_written) for a in program.arguments]  # type: ignore[arg-type]
        each = _MEMORY_OF_A_BARE_WORKER + sum(
            size * (32 if written else 8) for size, written in sizes
        )
        count = max(1, min(target.cores, most, _MEMORY_FOR_WORKERS // each))
        self._workers = [_Worker() for _ in range(count)]

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()

    def check_against(self, reference: Reference) -> None:
        self._reference = reference

    def _revive(self) -> None:
        for n, worker in enumerate(self._workers):
            if worker.is_stopped or (worker.is_ready and worker.process.poll() is not None):
                worker.stop()
                self._workers[n] = _Worker()
        starting = [worker for worker in self._workers if not worker.is_ready]
        for worker in starting:
            worker.ask((self._program, self._target, self._reference), _SECONDS_TO_START)
        for worker in starting:
            if failure := worker.answer(self.deadline):
                raise TargetError(f"a worker process could not start: {failure.message}")
            worker.is_ready = True
        behind = [w for w in self._workers if self.pacer and w.pacer is not self.pacer]
        for worker in behind:
            worker.ask(("pace_by", self.pacer), SECONDS_TO_COMPILE)
        for worker in behind:
            worker.pacer = self.pacer
            if worker.answer(self.deadline):
                self.pacer = None

    def _compile(
        self, jobs: Iterable[tuple[str, Func]], workers: Sequence[_Worker]
    ) -> Iterator[tuple[str, Any]]:
        """For each job, its failure, or the worker that now holds its kernel."""
        pending, busy = iter(jobs), dict[_Worker, str]()
        job, cutoff = next(pending, None), time.monotonic() + _SECONDS_BETWEEN_TIMINGS
        while job is not None or busy:
            idle = [worker for worker in workers if worker not in busy and not worker.is_stopped]
            if job is not None and idle and time.monotonic() < cutoff:
                idle[0].ask(("compile", job), SECONDS_TO_COMPILE)
                busy[idle[0]], job = job[0], next(pending, None)
            elif not busy:
                return
            else:
                worker = min(busy, key=lambda worker: worker.due)
                patience = max(0, min(worker.due, self.deadline) - time.monotonic())
                ready = wait([worker.connection for worker in busy], patience)
                worker = next((other for other in busy if other.connection in ready), worker)
                yield busy.pop(worker), worker.answer(self.deadline) or worker

    def _run(self, holder: _Worker, key: str, best_so_far: float) -> Outcome:
        patience = min(SECONDS_FOR_A_FIRST_RUN, SECONDS_FOR_ANY_RUN + 50 * best_so_far)
        holder.ask(("measure", (key, best_so_far)), patience)
        self._holders[key] = holder
        return holder.answer(self.deadline)

    def measure(
        self, jobs: Iterable[tuple[str, Func]], best_so_far: float
    ) -> Iterator[tuple[str, Outcome]]:
        unfinished: dict[str, Func] = {}
        fresh = ((key, unfinished.setdefault(key, func)) for key, func in jobs)
        queue: Iterable[tuple[str, Func]] = fresh
        while True:
            self._revive()
            for key, holder in list(self._compile(queue, self._workers)):
                outcome = holder
                if isinstance(holder, _Worker):
                    if holder.is_stopped:
                        continue
                    outcome = self._run(holder, key, best_so_far)
                    best_so_far = min(best_so_far, outcome.latency or math.inf)
                del unfinished[key]
                yield key, outcome
            # Kernels that a dead worker held are not to blame, and go with those left over.
            list(fresh)
            if not (queue := list(unfinished.items())):
                return

    def retime(self, key: str, func: Func, best_so_far: float) -> Outcome:
        """Measure a function again, in the worker that may still hold its kernel."""
        self._revive()
        alive = [worker for worker in self._workers if not worker.is_stopped]
        preferred = [worker for worker in alive if worker is self._holders.get(key)] or alive
        for _, holder in self._compile([(key, func)], preferred):
            return self._run(holder, key, best_so_far) if isinstance(holder, _Worker) else holder
        return self.retime(key, func, best_so_far)
