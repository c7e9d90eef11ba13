"""A long-lived subprocess that runs calls on request, and reports a crash or hang as an outcome."""

import json
import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection, Pipe
from typing import Any

from tilewright.programs.errors import Error, TargetError, last_line, warn
from tilewright.programs.files import cause_of
from tilewright.targets.cpu.runtime.cores import on_allowed_cpus

from .outcome import Outcome

# Workers are plain subprocesses. With multiprocessing, a spawned child would import the user's
# script again, and a forked one would inherit thread pools whose threads no longer exist.
# PyTorch is hidden from TVM, which would import it at a cost of a second and 200 MB per worker.
_BOOTSTRAP = """
import json, sys
sys.path[:] = json.loads(sys.argv[1])
sys.modules["torch"] = None
import tilewright.scheduler.measuring.worker
from tilewright.scheduler.measuring.processes import serve
serve(int(sys.argv[2]), int(sys.argv[3]))
"""
SECONDS_TO_START = 120.0


class OutOfTimeError(Exception):
    """The caller's deadline passed while a worker was busy and not yet overdue."""


class WorkerProcess:
    """A subprocess that holds one object, and calls its methods on request.

    Each ``ask`` must be followed by an ``answer``. In between, the caller is free to do other work.
    """

    def __init__(self, environment: Mapping[str, str]) -> None:
        try:
            with on_allowed_cpus():
                self._start(environment)
        except OSError as error:
            raise TargetError(f"a worker process could not start: {cause_of(error)}.") from None
        self.due = math.inf
        """When the open request times out, on the monotonic clock. Infinite if none is open."""

    def _start(self, environment: Mapping[str, str]) -> None:
        self.connection, child_end = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        arguments = [json.dumps(sys.path), str(child_end.fileno()), str(os.getpid())]
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOTSTRAP, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            pass_fds=[child_end.fileno()],
            env=environment,
            start_new_session=True,
        )
        child_end.close()

    def ask(
        self, function: Callable[..., object], arguments: Sequence[object], seconds: float
    ) -> None:
        """Sends a request, which times out after ``seconds``.

        If ``function`` is a class, the worker constructs it and keeps the object. Otherwise it is a
        method of that class, which the worker calls on the object.
        """
        self.due = time.monotonic() + seconds
        try:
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
            self._log.seek(0)
            last_line = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            self.stop()
            cause = signal.strsignal(-code) if code < 0 else last_line or f"exit status {code}"
            return Outcome("crash", message=f"the worker died: {cause}")
        if failure:
            self.stop()
        for message in messages:
            warn(message)
        return Outcome("crash", message=f"the worker died: {failure}") if failure else reply

    @property
    def is_stopped(self) -> bool:
        return self.connection.closed

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self.connection.close()
        self._log.close()


def _exit_with_parent(parent: int) -> None:
    """Exits this process once its parent is gone, even if a kernel is still running."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def serve(descriptor: int, parent: int) -> None:
    """The worker's main loop, which answers the requests that arrive on a pipe until it closes."""
    threading.Thread(target=_exit_with_parent, args=[parent], daemon=True).start()
    connection, instance, messages = Connection(descriptor), None, list[str]()
    warnings.showwarning = lambda message, *_, **__: messages.append(str(message))
    try:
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
