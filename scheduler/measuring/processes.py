"""A long-lived process that works on request, and whose crash or hang is an outcome."""

import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from multiprocessing.connection import Connection, Pipe
from typing import Any

from .outcome import Outcome

# Not multiprocessing: its children import the user's script again, or inherit dead threads.
# TVM imports PyTorch if it can, which a worker would pay for with a second and 200 MB.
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
    """The run's deadline came while a worker was busy."""


class Process:
    """A request is a class and its arguments, or a method's name of the last object so made."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.connection, theirs = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        arguments = [json.dumps(sys.path), str(theirs.fileno()), str(os.getpid())]
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOTSTRAP, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            pass_fds=[theirs.fileno()],
            env=environment,
            start_new_session=True,
        )
        theirs.close()
        self.due = math.inf
        """When the answer to the open request is late; infinite with none open."""

    def ask(self, message: tuple[Any, Any], seconds: float) -> None:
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
            reply, self.due = self.connection.recv(), math.inf
        except (EOFError, ConnectionError):
            code = self.process.wait()
            self._log.seek(0)
            last_words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            self.stop()
            cause = signal.strsignal(-code) if code < 0 else last_words or f"exit status {code}"
            return Outcome("crash", message=f"the worker died: {cause}")
        return reply

    @property
    def is_stopped(self) -> bool:
        return self.connection.closed

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self.connection.close()
        self._log.close()


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def serve(descriptor: int, parent: int) -> None:
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    connection, subject = Connection(descriptor), None
    try:
        while True:
            request, arguments = connection.recv()
            if isinstance(request, str):
                connection.send(getattr(subject, request)(*arguments))
            else:
                subject = None  # The old one's memory goes before the new one's comes.
                subject = request(*arguments)
                connection.send(None)
    except (EOFError, ConnectionError):
        os._exit(0)
