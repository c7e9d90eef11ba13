"""Ranks that a plain script starts once and then reuses. Each has a socket to the script."""

import contextlib
import importlib.util
import json
import math
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator
from functools import cache
from multiprocessing.connection import Connection, wait
from typing import Any

from tilewright.programs.errors import LostDeviceError, TargetError
from tilewright.programs.files import cause_of

from ...cpu.runtime.cores import on_allowed_cpus, usable_cores
from .rank_group import RankGroup, RankRequest, Reply
from .transport import missing_mpi

MAX_SPAWNED_RANKS = 256
_SECONDS_TO_START = 300.0
_SECONDS_TO_STOP = 3.0
_BOOTSTRAP = """
import json, sys
sys.path[:] = json.loads(sys.argv[1])
sys.modules["torch"] = None
from tilewright.targets.mpi.runtime.rank_main import serve
serve(sys.argv[2])
"""
_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    # Open MPI would refuse more ranks than cores, and would bind each rank to one core.
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}


class RankTimeoutError(LostDeviceError):
    """The ranks did not answer in time, and were stopped."""


def find_mpiexec() -> str:
    """Returns the path of mpiexec, preferably the one beside Python.

    That one belongs to the MPI library that mpi4py finds first.
    """
    folders = [sysconfig.get_path("scripts"), os.environ.get("PATH", "")]
    found = shutil.which("mpiexec", path=os.pathsep.join(folders))
    if found is None or importlib.util.find_spec("mpi4py") is None:
        raise missing_mpi("mpi4py was not found" if found else "mpiexec was not found")
    return found


@contextlib.contextmanager
def socket_address(folder: str) -> Iterator[str]:
    """Yields a name for the socket in a private folder, whose own path may be too long for one."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{descriptor}/ranks"
    finally:
        os.close(descriptor)


def _has_hung_up(link: Connection, seconds: float) -> bool:
    """Whether the rank at the other end has exited, or does so within some seconds."""
    hangups = select.poll()
    hangups.register(link, select.POLLRDHUP)
    return bool(hangups.poll(seconds * 1000))


def _stop_job(
    process: subprocess.Popen[bytes], pids: dict[Connection, int], files: list[Any], owner: int
) -> None:
    """Kills the ranks and mpiexec, and closes their files. A forked child does nothing."""
    if os.getpid() != owner:
        return
    for link, pid in pids.items():
        # While a rank holds its link open, its id cannot have passed to another process.
        if not _has_hung_up(link, 0):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    process.terminate()
    try:
        process.wait(_SECONDS_TO_STOP)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    for link in pids:
        _has_hung_up(link, _SECONDS_TO_STOP)
    for file in files:
        file.close()


class _MpiexecJob:
    """A running mpiexec, and a connection to each of its ranks."""

    def __init__(self, count: int) -> None:
        self._log, self._hangups = tempfile.TemporaryFile(), select.epoll()  # noqa: SIM115
        self._links: dict[int, Connection] = {}
        pids, files = dict[Connection, int](), [self._log, self._hangups]
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
            with socket_address(folder) as address:
                listener.bind(address)
            listener.listen(count)
            python = [sys.executable, "-P", "-c", _BOOTSTRAP, json.dumps(sys.path), folder]
            self._process = subprocess.Popen(
                [find_mpiexec(), "-n", str(count), *python],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env={**_ENVIRONMENT, **os.environ},
                start_new_session=True,
            )
            self.stop = weakref.finalize(self, _stop_job, self._process, pids, files, os.getpid())
            try:
                deadline, unidentified = time.monotonic() + _SECONDS_TO_START, list[Connection]()
                while len(self._links) < count:
                    if self._process.poll() is not None or time.monotonic() > deadline:
                        raise TargetError(f"the ranks could not start: {self._log_tail()}")
                    readable: list[Any] = wait([listener, *unidentified], 0.1)
                    for ready in readable:
                        if ready is listener:
                            unidentified.append(Connection(listener.accept()[0].detach()))
                            files.append(unidentified[-1])
                            continue
                        unidentified.remove(ready)
                        with contextlib.suppress(EOFError):  # mpiexec will report why.
                            rank, size, pids[ready] = ready.recv()
                            self._register(ready, rank, size, count)
            except BaseException:
                self.stop()
                raise

    def _register(self, link: Connection, rank: int, size: int, count: int) -> None:
        if size != count:
            raise TargetError(f"{find_mpiexec()} belongs to another MPI than the one mpi4py loads.")
        self._links[rank] = link
        self._hangups.register(link, select.EPOLLRDHUP)

    def _log_tail(self) -> str:
        self._log.seek(0)
        return " ".join(self._log.read().decode(errors="replace").split())[-400:] or "no message"

    def _first_lost_rank(self) -> LostDeviceError | None:
        """Returns an error that names the first rank to die, if any has.

        mpiexec kills the others as soon as one ends, but epoll lists hang-ups in their order.
        """
        for descriptor, _ in self._hangups.poll(0):
            rank = next(r for r, link in self._links.items() if link.fileno() == descriptor)
            return LostDeviceError(f"rank {rank} was killed or crashed.")
        return None

    def dispatch(self, requests: list[RankRequest], seconds: float) -> list[Reply]:
        answers, deadline = {}, time.monotonic() + seconds
        try:
            for rank, request in enumerate(requests):
                self._links[rank].send(request)
            while waiting := {link: r for r, link in self._links.items() if r not in answers}:
                timeout = None if seconds == math.inf else max(deadline - time.monotonic(), 0)
                ready: list[Any] = wait(list(self._links.values()), timeout)
                if not ready:
                    raise RankTimeoutError(f"rank {min(waiting.values())} did not answer in time.")
                for link in ready:
                    failure, answer = link.recv()
                    if failure:
                        raise self._first_lost_rank() or LostDeviceError(failure)
                    answers[waiting[link]] = answer
        except (EOFError, OSError) as error:
            raise self._first_lost_rank() or LostDeviceError(f"a rank was lost: {error}.") from None
        return [answers[rank] for rank in range(len(requests))]


class SpawnedRanks(RankGroup):
    """Starts its ranks at the first request, and again after they were lost or closed."""

    def __init__(self, count: int) -> None:
        super().__init__(count)
        self._job: _MpiexecJob | None = None
        self._lock, self._owner = threading.RLock(), os.getpid()

    @property
    def hosts(self) -> tuple[int, ...]:
        return (0,) * self.count

    @property
    def _cores(self) -> float:
        return usable_cores() / self.count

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

    def _dispatch(self, requests: list[RankRequest], seconds: float) -> list[Reply]:
        with self._lock:
            if self._job is None or os.getpid() != self._owner:
                self.check()
                try:
                    with on_allowed_cpus():
                        self._job = _MpiexecJob(self.count)
                except OSError as error:
                    raise TargetError(f"the ranks could not start: {cause_of(error)}.") from None
            try:
                return self._job.dispatch(requests, seconds)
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
