"""Building many groups at once, in worker processes, and by a deadline if there is one.

The groups that matter most get their schedules first. Once the time left would only just do to
compile the rest as they are, those are left unscheduled.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from multiprocessing.connection import wait

from tilewright.programs import ir
from tilewright.programs.errors import Error, warn

from ..measuring.local_workers import MAX_WORKERS
from ..measuring.outcome import Outcome
from ..measuring.processes import WorkerProcess
from .cache import KernelCache
from .group import BuildRequest, BuiltGroup, build_group

_MIN_GROUPS_FOR_WORKERS = 4
_SECONDS_FOR_A_GROUP = 1800.0
_FIRST_COST_RATIO = 12
"""Until a group is timed, scheduling one is taken to cost this many times compiling it."""
_SAFETY_FACTOR = 1.3
_POLL_SECONDS = 0.02


def _build_in_worker(_: None, request: BuildRequest) -> BuiltGroup | None:
    """Returns None after a user's error, which the caller then meets itself, with its context."""
    try:
        return build_group(request, KernelCache())
    except Error:
        return None


def _size(request: BuildRequest) -> int:
    """What building a request costs, in blocks. Any kernel has a fixed cost of about one."""
    return 1 + len(ir.blocks_in(request.program.func.body.block.body))


class _Cost:
    """The measured seconds for each unit of ``_size``."""

    def __init__(self, guess: float = 0.0) -> None:
        self._seconds, self._size = guess, 1

    def add(self, size: int, seconds: float) -> None:
        self._seconds, self._size = self._seconds + seconds, self._size + size

    def of(self, size: int) -> float:
        return size * self._seconds / self._size


class ManyGroups:
    """Builds some requests, which come with the most important first.

    ``build_here`` builds one in this process. ``deadline`` is asked again after each group.
    """

    def __init__(
        self,
        requests: Sequence[BuildRequest],
        cache: KernelCache,
        build_here: Callable[[BuildRequest], BuiltGroup],
        deadline: Callable[[], float] = lambda: math.inf,
        min_for_workers: int = _MIN_GROUPS_FOR_WORKERS,
    ) -> None:
        self._min_for_workers = min_for_workers
        self._requests, self._build_here, self._deadline = requests, build_here, deadline
        self.built = {n: b for n, r in enumerate(requests) if (b := cache.get(r.cache_key))}
        """The results so far, by the number of the request."""
        self.hurried: set[int] = set()
        """The requests that were left unscheduled for lack of time."""
        self._pending = deque(n for n in range(len(requests)) if n not in self.built)
        self._sizes = {n: _size(requests[n]) for n in self._pending}
        self._unfinished_size = sum(self._sizes.values())
        self._busy: dict[WorkerProcess, tuple[int, float]] = {}
        self._workers: list[WorkerProcess] = []
        self._plain, self._full = _Cost(), _Cost()

    def _spare_seconds(self) -> float:
        """The time that is left after compiling all the unfinished groups as they are."""
        started = sum(worker.has_started() for worker in self._workers)
        needed = _SAFETY_FACTOR * self._plain.of(self._unfinished_size) / max(started, 1)
        return self._deadline() - time.monotonic() - needed

    def _request(self, n: int) -> BuildRequest:
        return self._requests[n].unscheduled() if n in self.hurried else self._requests[n]

    def _finish(self, n: int, built: BuiltGroup, start: float) -> None:
        self.built[n] = built
        self._unfinished_size -= self._sizes[n]
        cost = self._plain if n in self.hurried else self._full
        cost.add(self._sizes[n], time.monotonic() - start)

    def _next(self) -> int:
        """Takes the most important request if there is time to schedule it, or else the least."""
        first = self._pending[0]
        if first not in self.hurried and self._full.of(self._sizes[first]) < self._spare_seconds():
            return self._pending.popleft()
        self.hurried.add(self._pending[-1])
        return self._pending.pop()

    def _calibrate(self) -> None:
        """Times how long compiling takes here, on the least important group."""
        request, start = self._requests[self._pending[-1]].unscheduled(), time.monotonic()
        request.target.build(request.program, request.program.func)
        seconds = (time.monotonic() - start) / self._sizes[self._pending[-1]]
        self._plain, self._full = _Cost(seconds), _Cost(_FIRST_COST_RATIO * seconds)

    def _work_here(self) -> None:
        """Builds a group in this process, while no worker can."""
        start, unfinished = time.monotonic(), self._full.of(self._unfinished_size)
        if self._workers and self._deadline() < math.inf:
            # Work here cannot be cut short, so it takes only what will be hurried anyway.
            if unfinished / len(self._workers) < 2 * self._spare_seconds():
                self._workers[0].has_started(_POLL_SECONDS)
                return
            self.hurried.add(n := self._pending.pop())
        else:
            n = self._next()
        self._finish(n, self._build_here(self._request(n)), start)

    def _collect(self, worker: WorkerProcess) -> None:
        (n, start), reply = self._busy.pop(worker), worker.answer(math.inf)
        if isinstance(reply, Outcome):
            self._workers.remove(worker)
            warn(f"{self._requests[n].program.name} is compiled again: {reply.message}.")
        is_built = isinstance(reply, BuiltGroup)
        self._finish(n, reply if is_built else self._build_here(self._request(n)), start)

    def _abandon_slow_groups(self) -> None:
        for worker, (n, _) in list(self._busy.items()):
            if n not in self.hurried and self._spare_seconds() < 0:
                del self._busy[worker]
                worker.stop()
                self._workers[self._workers.index(worker)] = WorkerProcess(modules=[__name__])
                self.hurried.add(n)
                self._pending.append(n)

    def _step(self) -> None:
        for worker in self._workers:
            if self._pending and worker not in self._busy and worker.has_started():
                self._busy[worker] = (n := self._next()), time.monotonic()
                worker.ask(_build_in_worker, [self._request(n)], _SECONDS_FOR_A_GROUP)
        if not self._busy:
            self._work_here()
            return
        ready = wait([worker.connection for worker in self._busy], _POLL_SECONDS)
        for worker in list(self._busy):
            if worker.connection in ready or worker.due < time.monotonic():
                self._collect(worker)
        self._abandon_slow_groups()

    def _stop_workers(self) -> None:
        for worker in self._workers:
            worker.stop()

    def run(self, on_progress: Callable[[int], object] = lambda count: None) -> list[BuiltGroup]:
        """Returns each request's result. ``on_progress`` gets the number that are finished."""
        with ExitStack() as stack:
            stack.callback(self._stop_workers)
            is_timed = self._deadline() < math.inf
            if self._pending and (is_timed or len(self._pending) >= self._min_for_workers):
                count = min(self._requests[0].target.cores, MAX_WORKERS, len(self._pending))
                for _ in range(count if count > 1 or is_timed else 0):
                    self._workers.append(WorkerProcess(modules=[__name__]))
            if self._pending and is_timed:
                self._calibrate()
            while self._pending or self._busy:
                self._step()
                on_progress(len(self.built))
        return [self.built[n] for n in range(len(self._requests))]
