"""A pool of long-lived workers, so that a crash or a hang costs one trial.

Workers compile side by side, and then one at a time runs kernels while the others rest.
"""

import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from multiprocessing.connection import wait
from typing import Any, Self

from tilewright.programs.errors import TargetError
from tilewright.programs.ir import Func
from tilewright.programs.program import Program
from tilewright.programs.reference.checking import Reference
from tilewright.targets.base import Target

from .outcome import Outcome
from .processes import SECONDS_TO_START, Process
from .worker import Bench

SECONDS_TO_COMPILE = 30.0
SECONDS_FOR_A_FIRST_RUN = 120.0
SECONDS_FOR_ANY_RUN = 5.0
_SECONDS_BETWEEN_TIMINGS = 3.0
"""Where compiling is slow, the deadline could otherwise come before a batch's first timing."""
_MOST_WORKERS = 4
_MEMORY_FOR_WORKERS = 1200 << 20
_MEMORY_OF_A_BARE_WORKER = 250 << 20

_spare: list["_Worker"] | None = None


def keep_workers() -> None:
    """From now on, a run leaves its workers to the next, which saves seconds of importing."""
    global _spare
    _spare = []


class _Worker(Process):
    def __init__(self) -> None:
        super().__init__({**os.environ, "OPENBLAS_NUM_THREADS": "1"})
        self.is_ready = False
        self.pacer: tuple[Func, float] | None = None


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


class LocalWorkers(Measurer):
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
        self._workers = [_spare.pop() if _spare else _Worker() for _ in range(count)]

    def close(self) -> None:
        for worker in self._workers:
            if _spare is None or worker.is_stopped or worker.due < math.inf:
                worker.stop()
            else:
                worker.is_ready, worker.pacer = False, None
                _spare.append(worker)

    def check_against(self, reference: Reference) -> None:
        self._reference = reference

    def _revive(self) -> None:
        for n, worker in enumerate(self._workers):
            if worker.is_stopped or (worker.is_ready and worker.process.poll() is not None):
                worker.stop()
                self._workers[n] = _Worker()
        starting = [worker for worker in self._workers if not worker.is_ready]
        for worker in starting:
            worker.ask((Bench, (self._program, self._target, self._reference)), SECONDS_TO_START)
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
