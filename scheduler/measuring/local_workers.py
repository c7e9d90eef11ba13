"""Measuring candidates in long-lived local processes, so that a crash or a hang costs one trial.

The workers compile in parallel. Each runs its kernel as soon as it has one, and the others are
suspended meanwhile, so that they do not disturb the timing.
"""

import math
import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack
from multiprocessing.connection import wait

from tilewright.programs.dtypes import numpy_type
from tilewright.programs.errors import TargetError
from tilewright.programs.ir import Func
from tilewright.programs.program import Program
from tilewright.programs.reference.checking import Reference
from tilewright.targets import registry
from tilewright.targets.base import Pieces, Target

from .outcome import Outcome
from .processes import SECONDS_TO_START, OutOfTimeError, WorkerProcess
from .worker import CandidateRunner

SECONDS_TO_COMPILE = 30.0
SECONDS_FOR_A_FIRST_RUN = 120.0
SECONDS_FOR_ANY_RUN = 5.0
MAX_WORKERS = 4
_ATTEMPTS_TO_START = 3
"""A worker may be killed from outside while it starts, which should not end the run."""
_MEMORY_LIMIT = 1200 << 20
"""The bytes that all workers together should stay within."""
_BARE_WORKER_BYTES = 250 << 20


def _modules_for(target: Target) -> list[str]:
    return [CandidateRunner.__module__, registry.module_of(target.kind)]


def start_workers_early(target: Target) -> None:
    """Has the fork server import the compiler now, while the caller prepares its run."""
    WorkerProcess(modules=_modules_for(target)).stop()


class _PoolWorker(WorkerProcess):
    """A worker process, with what has been set up in it for the current run."""

    def __init__(self, target: Target) -> None:
        super().__init__(modules=_modules_for(target))
        self.is_ready = False
        self.reference_kernel: tuple[Func, float] | None = None
        self.compiling: str | None = None
        """The key of the candidate that it has been asked to compile, until it answers."""
        self.unsent: Pieces = {}
        """What the other workers have compiled since its last request."""

    def compile(self, key: str, func: Func) -> None:
        self.ask(CandidateRunner.compile_sharing, (key, func, self.unsent), SECONDS_TO_COMPILE)
        self.compiling, self.unsent = key, {}


class Measurer(AbstractContextManager["Measurer"]):
    """Compiles, checks and times candidates for a run.

    A job is a candidate's key and its scheduled function. ``best_so_far`` is the run's best
    latency, which decides how much time a candidate is worth.
    """

    batch_size = 8
    """How many candidates to pass to ``measure`` at a time."""
    reference_kernel: tuple[Func, float] | None = None
    """A candidate and its latency. The others are timed in turns with it, to cancel drift."""
    deadline = math.inf
    """When, on the monotonic clock, to abandon a measurement and raise ``OutOfTimeError``."""
    seconds_to_compile = 0.0
    """How long a recent candidate took to compile, or 0 if that is not known."""

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends any processes that it started."""

    @abstractmethod
    def check_against(self, reference: Reference) -> None:
        """Sets the inputs and the results to check candidates with. Call it before measuring."""

    @abstractmethod
    def measure(
        self, jobs: Iterable[tuple[str, Func]], best_so_far: float
    ) -> Iterator[tuple[str, Outcome]]:
        """Yields the key and the outcome of each job, as soon as that is known."""

    @abstractmethod
    def retime(self, key: str, func: Func, best_so_far: float) -> Outcome:
        """Measures a candidate that was measured before."""


class LocalWorkers(Measurer):
    """Measures in a pool of processes on this machine."""

    def __init__(
        self, program: Program, target: Target, deadline: float, max_workers: int = MAX_WORKERS
    ) -> None:
        """Asks for the processes, which start while the caller computes the reference."""
        self._program, self._target, self.deadline = program, target, deadline
        self._reference: Reference | None = None
        self._last_worker: dict[str, _PoolWorker] = {}
        """By key, the worker that last measured a candidate, and so may still hold its kernel."""
        # A worker holds the arguments, the inputs again, and float64 limits for each result.
        data_bytes = sum(
            a.size // numpy_type(a.dtype).itemsize * (32 if a.is_written else 8)
            for a in program.arguments
        )
        count = max(
            1, min(target.cores, max_workers, _MEMORY_LIMIT // (_BARE_WORKER_BYTES + data_bytes))
        )
        self._workers = [_PoolWorker(target) for _ in range(count)]

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()

    def check_against(self, reference: Reference) -> None:
        self._reference = reference

    def _start_workers(self) -> list[Outcome]:
        """Replaces dead workers, and sends the program to new ones. Returns their failures."""
        for n, worker in enumerate(self._workers):
            # If a busy one has died, its answer says so.
            is_idle = worker.is_ready and worker.compiling is None
            if worker.is_stopped or (is_idle and worker.process.poll() is not None):
                worker.stop()
                self._workers[n] = _PoolWorker(self._target)
        starting = [worker for worker in self._workers if not worker.is_ready]
        for worker in starting:
            if not worker.has_started(
                min(max(self.deadline - time.monotonic(), 0), SECONDS_TO_START)
            ):
                if time.monotonic() >= self.deadline:
                    raise OutOfTimeError
                return [Outcome("timeout", message="it did not answer in time")]
            worker.ask(
                CandidateRunner, (self._program, self._target, self._reference), SECONDS_TO_START
            )
        failures = []
        for worker in starting:
            if failure := worker.answer(self.deadline):
                failures.append(failure)
            worker.is_ready = not failure
        return failures

    def _prepare_workers(self) -> None:
        """Replaces dead workers, and sends each the program and reference kernel that it lacks."""
        for attempts_left in reversed(range(_ATTEMPTS_TO_START)):
            if not (failures := self._start_workers()):
                break
            if not attempts_left or failures[0].status == "timeout":
                raise TargetError(f"a worker process could not start: {failures[0].message}")
        if kernel := self.reference_kernel:
            outdated = [worker for worker in self._idle() if worker.reference_kernel is not kernel]
            for worker in outdated:
                worker.ask(CandidateRunner.set_reference_kernel, kernel, SECONDS_TO_COMPILE)
            for worker in outdated:
                worker.reference_kernel = self.reference_kernel
                if worker.answer(self.deadline):
                    self.reference_kernel = None

    def _idle(self) -> list[_PoolWorker]:
        return [w for w in self._workers if w.compiling is None and not w.is_stopped]

    def _busy(self) -> list[_PoolWorker]:
        return [worker for worker in self._workers if worker.compiling is not None]

    def _next_outcome(self, best_so_far: float) -> tuple[str, Outcome]:
        """Waits for any worker to finish compiling, and has it check and time that kernel."""
        worker = min(busy := self._busy(), key=lambda worker: worker.due)
        timeout = max(0, min(worker.due, self.deadline) - time.monotonic())
        ready = wait([worker.connection for worker in busy], timeout)
        answered = (other for other in busy if other.connection in ready)
        worker = min(answered, key=lambda worker: worker.due, default=worker)
        key, seconds = worker.compiling, SECONDS_TO_COMPILE - (worker.due - time.monotonic())
        assert key is not None
        reply, worker.compiling = worker.answer(self.deadline), None
        self.seconds_to_compile = max(seconds, 0.9 * self.seconds_to_compile)
        if isinstance(reply, Outcome):
            return key, reply
        for other in self._workers:
            other.unsent |= {} if other is worker else reply
        return key, self._run(worker, key, best_so_far)

    def _run(self, worker: _PoolWorker, key: str, best_so_far: float) -> Outcome:
        timeout = min(SECONDS_FOR_A_FIRST_RUN, SECONDS_FOR_ANY_RUN + 50 * best_so_far)
        self._last_worker[key] = worker
        with ExitStack() as stack:
            for other in self._busy():
                stack.enter_context(other.suspended())
            worker.ask(CandidateRunner.measure, (key, best_so_far), timeout)
            outcome: Outcome = worker.answer(self.deadline)
        return outcome

    def _idle_worker(self, preferred: _PoolWorker | None = None) -> _PoolWorker:
        """Returns a worker that is ready for a job. Not all of them may be busy."""
        while True:
            self._prepare_workers()
            if idle := self._idle():
                return preferred if preferred in idle else idle[0]

    def measure(
        self, jobs: Iterable[tuple[str, Func]], best_so_far: float
    ) -> Iterator[tuple[str, Outcome]]:
        # Drawing a job makes the caller build it, which it does while the workers compile.
        for job in jobs:
            if len(self._busy()) < len(self._workers):
                self._idle_worker().compile(*job)
                continue
            key, outcome = self._next_outcome(best_so_far)
            best_so_far = min(best_so_far, outcome.latency or math.inf)
            # Storing the outcome waits for the disk, so the worker gets its next job first.
            if idle := self._idle():
                idle[0].compile(*job)
            yield key, outcome
            if not idle:
                self._idle_worker().compile(*job)
        while self._busy():
            key, outcome = self._next_outcome(best_so_far)
            best_so_far = min(best_so_far, outcome.latency or math.inf)
            yield key, outcome

    def retime(self, key: str, func: Func, best_so_far: float) -> Outcome:
        """Measures a candidate again, if possible in the worker that still holds its kernel."""
        self._idle_worker(self._last_worker.get(key)).compile(key, func)
        return self._next_outcome(best_so_far)[1]
