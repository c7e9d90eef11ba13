"""Ranks that a plain script starts once and then reuses. Each has a socket to the script."""

import json
import math
import os
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from contextlib import ExitStack, suppress
from functools import cache, partial
from multiprocessing.connection import Connection, wait
from typing import Any

from tilewright.programs.errors import Error, LostDeviceError, TargetError
from tilewright.programs.files import cause_of

from ...cpu.runtime.cores import on_allowed_cpus, usable_cores
from .jobs.lifelines import Ending, Lifelines, has_hung_up, timeout_seconds
from .jobs.mpiexec import find_mpiexec, may_use_other_hosts, mpiexec_command, mpiexec_environment
from .jobs.placement import RankPlacement
from .jobs.processes import children_of
from .jobs.script_link import INVITATION_VARIABLE
from .jobs.sockets import Listener
from .rank_group import RankGroup, RankRequest, Reply

MAX_SPAWNED_RANKS = 256
_SECONDS_TO_START = 300.0
_SECONDS_TO_STOP = 3.0
_SECONDS_TO_NOTICE = 0.25
"""A lifeline may end this much later than another sign of the same rank's death shows."""
_BOOTSTRAP = """
import json, sys
sys.path[:] = json.loads(sys.argv[1])
sys.modules["torch"] = None
from tilewright.targets.mpi.runtime.jobs.script_link import connect_to_script
link = connect_to_script()
from tilewright.targets.mpi.runtime.rank_main import serve
serve(link)
"""


class RankTimeoutError(LostDeviceError):
    """The ranks did not answer in time, and were stopped."""


class LostHostError(Error):
    """A host cannot be reached, or the ranks on several hosts cannot start.

    It is no ``TargetError``, since a search records those as the fault of a candidate, and goes on.
    """


def _stop_mpiexec(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(_SECONDS_TO_STOP)
    except subprocess.TimeoutExpired:
        # It waits for a lost host, and so does its ssh, which is in another process group.
        for child in children_of(process.pid):
            with suppress(ProcessLookupError):
                os.kill(child, signal.SIGKILL)
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _await_hangups(links: list[Connection]) -> None:
    deadline = time.monotonic() + _SECONDS_TO_STOP
    for link in links:
        has_hung_up(link.fileno(), deadline - time.monotonic())


def _note_ending(links: list[Connection], endings: list[Ending], ending: Ending) -> None:
    """Records how a lifeline ended. A lost host cannot hang up, so this then ends every wait."""
    endings.append(ending)
    for link in links if ending.is_unreachable else ():
        with suppress(OSError), socket.socket(fileno=os.dup(link.fileno())) as same:
            same.shutdown(socket.SHUT_RDWR)


def _stop_job(cleanup: ExitStack, owner: int) -> None:
    """Ends the ranks and mpiexec, and closes their files. A forked child does nothing."""
    if os.getpid() == owner:
        cleanup.close()


class _MpiexecJob:
    """A running mpiexec, with a connection for requests and a lifeline to each of its ranks."""

    def __init__(self, count: int) -> None:
        self._cleanup, self._is_spread = ExitStack(), may_use_other_hosts()
        self.stop = weakref.finalize(self, _stop_job, self._cleanup, os.getpid())
        self._log = self._cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._links: dict[int, Connection] = {}
        self._endings: list[Ending] = []
        """The lifelines that have ended, earliest first."""
        try:
            self._start(count)
        except BaseException:
            self.stop()
            raise

    def _start(self, count: int) -> None:
        self._timeout, self._deadline = timeout_seconds(), time.monotonic() + _SECONDS_TO_START
        files, links = self._cleanup.enter_context(ExitStack()), list[Connection]()
        self._cleanup.callback(_await_hangups, links)
        with Listener(is_public=self._is_spread) as listener:
            python = [sys.executable, "-P", "-c", _BOOTSTRAP, json.dumps(sys.path)]
            self._process = subprocess.Popen(
                [*mpiexec_command(count), *python],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env=mpiexec_environment({INVITATION_VARIABLE: json.dumps(listener.invitation)}),
                start_new_session=True,
            )
            self._cleanup.callback(_stop_mpiexec, self._process)
            sockets: dict[int, socket.socket] = {}
            while len(sockets) < 2 * count:
                self._check_start()
                with suppress(queue.Empty):
                    label, accepted = listener.accepted.get(timeout=0.1)
                    sockets[label] = files.enter_context(accepted)
        unidentified = {
            files.enter_context(Connection(sockets[label + 1].detach())): line
            for label, line in sockets.items()
            if label % 2 == 0
        }
        links += unidentified
        names = dict.fromkeys(unidentified.values(), "a rank")
        react = partial(_note_ending, links, self._endings)
        self._lifelines = Lifelines(names, react, self._timeout)
        self._cleanup.callback(self._lifelines.close)
        while unidentified:
            self._check_start()
            ready: list[Any] = wait(list(unidentified), 0.1)
            for link in ready:
                self._identify(link, unidentified.pop(link), count)

    def _identify(self, link: Connection, line: socket.socket, count: int) -> None:
        try:
            rank, host, self.placement = link.recv()
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):  # mpiexec will report why.
                self._process.wait(_SECONDS_TO_STOP)
            raise self._failed_start() from None
        if len(self.placement.hosts) != count:
            raise TargetError(f"{find_mpiexec()} belongs to another MPI than the one mpi4py loads.")
        self._links[rank] = link
        self._lifelines.names[line] = f"rank {rank}" + f" on {host}" * self._is_spread

    def _check_start(self) -> None:
        if self._process.poll() is not None or time.monotonic() > self._deadline:
            raise self._failed_start()

    def _failed_start(self) -> Error:
        self._log.seek(0)
        cause = " ".join(self._log.read().decode(errors="replace").split())[-400:] or "no message"
        cause = next((ending.message for ending in self._endings if ending.is_unreachable), cause)
        late = f" within {_SECONDS_TO_START:.0f} s" * (time.monotonic() > self._deadline)
        kind = LostHostError if self._is_spread else TargetError
        return kind(f"the ranks could not start{late}: {cause}")

    def _await_endings(self, count: int, seconds: float) -> Ending | None:
        """Waits for some lifelines to end, but returns at once any whose host was lost."""
        deadline = time.monotonic() + seconds
        while True:
            endings = list(self._endings)
            lost = next((ending for ending in endings if ending.is_unreachable), None)
            if lost or len(endings) >= count or time.monotonic() > deadline:
                return lost
            time.sleep(0.005)

    def _root_cause(self, symptom: Error) -> Error:
        """Ends the ranks, and returns the error of a lost host or rank if there was one."""
        self._await_endings(1, _SECONDS_TO_NOTICE)
        first = self._endings[:1]
        # MPI may give up on a host before the lifelines do. The others now hang up in reply.
        self._lifelines.hang_up()
        if lost := self._await_endings(len(self._links), self._timeout + _SECONDS_TO_STOP):
            return LostHostError(lost.message)
        return LostDeviceError(first[0].message) if first else symptom

    def dispatch(self, requests: list[RankRequest], seconds: float) -> list[Reply]:
        answers, deadline = {}, time.monotonic() + seconds
        try:
            for rank, request in enumerate(requests):
                self._links[rank].send(request)
            while waiting := {link: r for r, link in self._links.items() if r not in answers}:
                timeout = None if seconds == math.inf else max(deadline - time.monotonic(), 0)
                ready: list[Any] = wait(list(self._links.values()), timeout)
                if not ready:
                    late = f"rank {min(waiting.values())} did not answer in time."
                    raise self._root_cause(RankTimeoutError(late))
                for link in ready:
                    failure, answer = link.recv()
                    if failure:
                        raise self._root_cause(LostDeviceError(failure))
                    answers[waiting[link]] = answer
        except (EOFError, OSError) as error:
            raise self._root_cause(LostDeviceError(f"a rank was lost: {error}.")) from None
        return [answers[rank] for rank in range(len(requests))]


class SpawnedRanks(RankGroup):
    """Starts its ranks at the first request, and again after they were lost or closed."""

    def __init__(self, count: int) -> None:
        super().__init__(count)
        self._job: _MpiexecJob | None = None
        self._surveyed: RankPlacement | None = None
        self._lock, self._owner = threading.RLock(), os.getpid()

    @property
    def _placement(self) -> RankPlacement:
        """Where the ranks run. If mpiexec has a choice of hosts, only starting them tells."""
        if self._surveyed is None and may_use_other_hosts() and self.count <= MAX_SPAWNED_RANKS:
            with self._lock:
                self._running_job()
        return self._surveyed or RankPlacement((0,) * self.count, usable_cores() / self.count)

    def check(self) -> None:
        """Raises ``TargetError`` if this process cannot start the ranks."""
        if self.count > MAX_SPAWNED_RANKS:
            raise TargetError(
                f"a script starts at most {MAX_SPAWNED_RANKS} ranks itself, not {self.count:,}. "
                "Run it under mpiexec or srun, or use tw.simulate."
            )
        if os.getpid() != self._owner:
            raise TargetError("ranks cannot be used after a fork. Start the process with spawn.")
        find_mpiexec()

    def _running_job(self) -> _MpiexecJob:
        if self._job is None or os.getpid() != self._owner:
            self.check()
            try:
                with on_allowed_cpus():
                    self._job = _MpiexecJob(self.count)
            except OSError as error:
                raise TargetError(f"the ranks could not start: {cause_of(error)}.") from None
            self._surveyed = self._job.placement if may_use_other_hosts() else None
        return self._job

    def _dispatch(self, requests: list[RankRequest], seconds: float) -> list[Reply]:
        with self._lock:
            job = self._running_job()
            try:
                return job.dispatch(requests, seconds)
            except BaseException:
                # After any error, even Ctrl-C, the ranks are in a request that cannot be resumed.
                self.close()
                raise

    def close(self) -> None:
        with self._lock:
            if self._job is not None:
                self._job.stop()
            self._job = None
            self.live_keys.clear()


spawned_ranks = cache(SpawnedRanks)
"""Returns the one group with this many ranks, which all targets of that size share."""
