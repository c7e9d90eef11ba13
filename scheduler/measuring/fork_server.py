"""A process that imports the compiler once, and then forks a worker for each request.

Importing TVM takes seconds and a fork takes milliseconds, so only a script's first run waits. The
user's own process is never forked, since it has threads, and perhaps PyTorch. ``multiprocessing``
has a fork server too, but its children import the user's script again.
"""

import atexit
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import IO, NoReturn

from tilewright.targets.cpu.runtime.cores import on_allowed_cpus

# TVM imports PyTorch and ml_dtypes if it finds them, which takes seconds, and needs neither.
_BOOTSTRAP = """
import json, sys
sys.path[:] = json.loads(sys.argv[1])
sys.modules["torch"] = sys.modules["ml_dtypes"] = None
import tvm
del sys.modules["ml_dtypes"]
from tilewright.scheduler.measuring import fork_server, processes
fork_server.serve(int(sys.argv[2]), processes.serve)
"""
_MAX_REQUEST_BYTES = 4096


class ForkedProcess:
    """A worker as its owner sees it. A supervisor process reports its id and its exit status."""

    def __init__(self, supervisor: Connection, server_log: IO[bytes]) -> None:
        self.supervisor, self.server_log = supervisor, server_log
        self._pid: int | None = None
        self._status: int | None = None

    def _receive(self) -> int:
        """Returns the supervisor's next number. If it has gone, the worker counts as killed."""
        try:
            return int(self.supervisor.recv())
        except (EOFError, OSError):
            return -signal.SIGKILL

    def has_started(self, timeout: float | None = 0) -> bool:
        """Whether the server has forked the worker, or has died, within some seconds."""
        if self._pid is None and self.supervisor.poll(timeout):
            self._pid = self._receive()
        return self._pid is not None

    @property
    def pid(self) -> int:
        """The worker's process id. It is negative if the server died before the fork."""
        self.has_started(None)
        assert self._pid is not None
        return self._pid

    def poll(self) -> int | None:
        is_over = self._status is not None or (self.has_started() and self.supervisor.poll())
        return self.wait() if is_over else None

    def wait(self) -> int:
        """Returns the exit status, or minus the number of the signal that ended the worker."""
        if self._status is None:
            self.has_started(None)
            self._status = self._receive()
        return self._status

    def send_signal(self, number: int) -> None:
        if self.has_started() and self.pid > 0 and self.poll() is None:
            with suppress(ProcessLookupError):  # It has ended just now.
                os.kill(self.pid, number)

    def kill(self) -> None:
        with suppress(OSError):  # The worker has ended already.
            self.supervisor.send(None)

    def close(self) -> None:
        """Ends the worker, and waits for that unless it has yet to be forked."""
        if not self.supervisor.closed:
            self.kill()
            if self.has_started():
                self.wait()
            self.supervisor.close()


class ForkServer:
    """The owner's end of a server. The server ends when this is closed, or with its owner."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs, on_allowed_cpus():
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-c",
                    _BOOTSTRAP,
                    json.dumps(sys.path),
                    str(theirs.fileno()),
                ],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,
            )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def fork(self, descriptors: Sequence[int], modules: Sequence[str]) -> ForkedProcess:
        """Asks for a worker, without waiting for it. The server first imports ``modules``.

        ``descriptors`` are the worker's connection and its log.
        """
        ours, theirs = Pipe()
        with theirs, suppress(ConnectionError):  # A dead server shows as a dead worker.
            request = json.dumps(modules).encode()
            socket.send_fds(self._socket, [request], [theirs.fileno(), *descriptors])
        return ForkedProcess(ours, self._log)

    def disown(self) -> None:
        """Lets go of the server without ending it, as a forked child of its owner must."""
        self._socket.close()
        self._process.returncode = 0

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._socket.close()


_shared: dict[str, ForkServer] = {}
"""This process's server, under the settings of the dynamic linker that it started with."""
_lock = threading.Lock()


def worker_environment() -> dict[str, str]:
    """Returns this process's environment, less what would start or pin a library's threads."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("OMP_", "GOMP_", "KMP_"))}
    return kept | {"OPENBLAS_NUM_THREADS": "1"}


def shared_server() -> ForkServer:
    """Returns the server that all of this process's runs share, and starts it if need be."""
    linker_settings = repr(sorted(item for item in os.environ.items() if item[0].startswith("LD_")))
    with _lock:
        if linker_settings not in _shared or not _shared[linker_settings].is_alive:
            _close_shared()
            _shared[linker_settings] = ForkServer(worker_environment())
        return _shared[linker_settings]


@atexit.register
def _close_shared() -> None:
    while _shared:
        _shared.popitem()[1].close()


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    while _shared:
        _shared.popitem()[1].disown()


os.register_at_fork(after_in_child=_after_fork)


def _supervise(
    owner: Connection, descriptors: Sequence[int], work: Callable[[int], None]
) -> NoReturn:
    """Forks a worker, kills it if its owner asks or disappears, and reports how it ended."""
    connection, log = descriptors
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if not (worker := os.fork()):
        owner.close()
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log, stream.fileno())
        work(connection)
        os._exit(0)
    os.close(connection)

    def kill_on_request() -> None:
        with suppress(OSError):
            owner.poll(None)
        with suppress(ProcessLookupError):
            os.kill(worker, signal.SIGKILL)

    with suppress(ConnectionError):  # The owner has gone, and the worker is killed next.
        owner.send(worker)
    threading.Thread(target=kill_on_request, daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
    with suppress(ConnectionError):
        owner.send(status)
    os._exit(0)


def serve(descriptor: int, work: Callable[[int], None]) -> NoReturn:
    """The server's main loop. ``work`` is a worker's, and takes its connection's descriptor."""
    requests = socket.socket(fileno=descriptor)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The system then reaps the supervisors.
    while True:
        modules, descriptors, _, _ = socket.recv_fds(requests, _MAX_REQUEST_BYTES, 3)
        if not modules:
            os._exit(0)
        for module in json.loads(modules):
            importlib.import_module(module)
        if not os.fork():
            requests.close()
            _supervise(Connection(descriptors[0]), descriptors[1:], work)
        for received in descriptors:
            os.close(received)
