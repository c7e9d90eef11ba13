"""A long-lived subprocess that runs calls on request, and reports a crash or hang as an outcome."""

import math
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from tilewright.programs.errors import Error, TargetError, last_line, warn
from tilewright.programs.files import cause_of
from tilewright.targets.cpu.runtime.cores import allowed_cpus

from .fork_server import ForkServer, shared_server, worker_environment
from .outcome import Outcome

SECONDS_TO_START = 120.0


class OutOfTimeError(Exception):
    """The caller's deadline passed while a worker was busy and not yet overdue."""


class WorkerProcess:
    """A subprocess that holds one object, and calls its methods on request.

    Each ``ask`` must be followed by an ``answer``. In between, the caller is free to do other work.
    """

    def __init__(
        self, environment: Mapping[str, str] | None = None, modules: Sequence[str] = ()
    ) -> None:
        """Asks for the process, without waiting for it.

        It is forked from the shared server, which first imports ``modules``. Libraries read their
        settings as they load, so a worker with an ``environment`` gets a server of its own.
        """
        try:
            self._own_server = None if environment is None else ForkServer(environment)
            self.connection, child_end = Pipe()
            self._log = tempfile.TemporaryFile()  # noqa: SIM115
            with child_end:
                descriptors = child_end.fileno(), self._log.fileno()
                self.process = (self._own_server or shared_server()).fork(descriptors, modules)
        except OSError as error:
            raise TargetError(f"a worker process could not start: {cause_of(error)}.") from None
        variables = worker_environment() if environment is None else dict(environment)
        self._settings: object = variables, list(map(os.path.abspath, sys.path)), allowed_cpus()
        self.due = math.inf
        """When the open request times out, on the monotonic clock. Infinite if none is open."""

    def has_started(self, timeout: float = 0) -> bool:
        """Whether, within some seconds, the worker has started or has failed to."""
        return self.process.has_started(timeout)

    def ask(
        self, function: Callable[..., object], arguments: Sequence[object], seconds: float
    ) -> None:
        """Sends a request, which times out after ``seconds``.

        If ``function`` is a class, the worker constructs it and keeps the object. Otherwise it is a
        method of that class, which the worker calls on the object.
        """
        self.due = time.monotonic() + seconds
        try:
            if self._settings:
                self.connection.send((self._settings, Path.cwd()))
                self._settings = None
            self.connection.send((function, arguments))
        except ConnectionError:
            self.process.wait()

    def answer(self, deadline: float) -> Any:
        """Waits for the open request, and returns what the method returned, or None for a class.

        A worker that dies or times out is stopped, and an ``Outcome`` that says so is returned. If
        ``deadline`` comes first, ``OutOfTimeError`` is raised and the request stays open. The
        worker's warnings are given again here, and so is the traceback of an internal error.
        """
        if not self.connection.poll(max(0, min(self.due, deadline) - time.monotonic())):
            if time.monotonic() < self.due:
                raise OutOfTimeError
            self.stop()
            return Outcome("timeout", message="the worker did not answer in time")
        try:
            (reply, failure, messages), self.due = self.connection.recv(), math.inf
        except (EOFError, OSError):
            code = self.process.wait()
            log = self._log if self.process.pid > 0 else self.process.server_log
            log.seek(0)
            last_line = log.read().decode(errors="replace").strip().rpartition("\n")[2]
            self.stop()
            is_signal = code < 0 and (log is self._log or not last_line)
            cause = signal.strsignal(-code) if is_signal else last_line or f"exit status {code}"
            return Outcome("crash", message=f"the worker died: {cause}")
        if failure:
            self.stop()
        for message in messages:
            warn(message)
        return Outcome("crash", message=f"the worker died: {failure}") if failure else reply

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Keeps the worker off the CPU for a while, which does not count towards its timeout."""
        start = time.monotonic()
        try:
            self.process.send_signal(signal.SIGSTOP)
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)
            self.due += time.monotonic() - start

    @property
    def is_stopped(self) -> bool:
        return self.connection.closed

    def stop(self) -> None:
        self.process.close()
        self.connection.close()
        self._log.close()
        if self._own_server:
            self._own_server.close()


def _adopt_settings(connection: Connection) -> None:
    """Takes on the owner's settings as they are now, which may differ from the server's."""
    (environment, sys.path[:], cpus), folder = connection.recv()
    os.environ.clear()
    os.environ.update(environment)
    os.sched_setaffinity(0, cpus)
    os.chdir(folder)


def serve(descriptor: int) -> None:
    """The worker's main loop, which answers the requests that arrive on a pipe until it closes."""
    connection, instance, messages = Connection(descriptor), None, list[str]()
    warnings.showwarning = lambda message, *_, **__: messages.append(str(message))
    try:
        _adopt_settings(connection)
        while True:
            request, reply, failure = connection.recv_bytes(), None, ""
            try:
                function, arguments = pickle.loads(request)
                if isinstance(function, type):
                    instance = None  # Free the old object's memory before the new one allocates.
                    instance = function(*arguments)
                else:
                    reply = function(instance, *arguments)
            except Exception as error:
                failure = f"{type(error).__name__}: {last_line(error)}"
                if not isinstance(error, Error | MemoryError):
                    messages.append(f"a worker process failed:\n{traceback.format_exc()}")
            connection.send((reply, failure, messages))
            messages.clear()
    except (EOFError, ConnectionError):
        os._exit(0)
