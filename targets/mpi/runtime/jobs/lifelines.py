"""Idle connections whose end tells that a process has died, or that its host cannot be reached.

The operating systems probe each other with TCP keepalives, and no process takes part. So a rank
that computes or compiles for hours, or is suspended, is never taken for lost, and watching takes no
time from a kernel. Data has other connections, so a probe never waits for a long message to end.
"""

import fcntl
import os
import select
import signal
import socket
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from tilewright.programs.errors import TargetError

TIMEOUT_VARIABLE = "TILEWRIGHT_MPI_TIMEOUT"
_DEFAULT_TIMEOUT, _LEAST_TIMEOUT, _GREATEST_TIMEOUT = 60, 2, 86400
_PROBES = 20
"""So many probes in a row must go unanswered, if the timeout has a second for each."""

_watches: "weakref.WeakSet[Lifelines]" = weakref.WeakSet()


def timeout_seconds() -> int:
    """Returns how long a host may be silent before it counts as lost."""
    text = os.environ.get(TIMEOUT_VARIABLE) or str(_DEFAULT_TIMEOUT)
    if not text.isdecimal() or not _LEAST_TIMEOUT <= int(text) <= _GREATEST_TIMEOUT:
        raise TargetError(
            f"{TIMEOUT_VARIABLE} must be a whole number of seconds from {_LEAST_TIMEOUT} to "
            f"{_GREATEST_TIMEOUT}, not {text!r}."
        )
    return int(text)


def _start_probes(line: socket.socket, timeout: int) -> None:
    if line.family != socket.AF_UNIX:
        for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
            line.setsockopt(socket.IPPROTO_TCP, option, max(1, timeout // _PROBES))
        line.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * timeout)
        line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)


def die_with(line: socket.socket) -> None:
    """Has the system kill this process as soon as a lifeline ends, whatever it is doing then."""
    _start_probes(line, timeout_seconds())
    fcntl.fcntl(line, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(line, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(line, fcntl.F_SETFL, fcntl.fcntl(line, fcntl.F_GETFL) | os.O_ASYNC)
    if has_hung_up(line.detach(), 0):
        os._exit(1)


def has_hung_up(descriptor: int, seconds: float) -> bool:
    """Whether the other end of a connection is closed or lost, or is within some seconds."""
    hangups = select.poll()
    hangups.register(descriptor, select.POLLRDHUP)
    return bool(hangups.poll(max(seconds, 0) * 1000))


@dataclass(frozen=True)
class Ending:
    """How a lifeline ended."""

    farewell: bytes
    """The byte that the other process sent, if it had the chance."""
    is_unreachable: bool
    message: str


class Lifelines:
    """Watches some lifelines from a thread that sleeps until one ends, and then calls ``react``."""

    def __init__(
        self, names: Mapping[socket.socket, str], react: Callable[[Ending], None], timeout: int
    ) -> None:
        """``names`` gives each lifeline the name of the rank at its other end."""
        self.names, self._react, self._timeout = dict(names), react, timeout
        # A launcher kills the other ranks as soon as one dies, but epoll lists events in order.
        self._events = select.epoll()
        for line in names:
            _start_probes(line, timeout)
            self._events.register(line, select.EPOLLIN | select.EPOLLONESHOT)
        self._is_released = False
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()
        _watches.add(self)

    def _ending_of(self, line: socket.socket) -> Ending:
        try:
            farewell = line.recv(1)
        except ConnectionError:
            farewell = b""
        except OSError:
            silence = f"its host has not answered for {self._timeout} s ({TIMEOUT_VARIABLE})"
            return Ending(b"", True, f"{self.names[line]} cannot be reached: {silence}.")
        return Ending(farewell, False, f"{self.names[line]} was killed or crashed.")

    def _watch(self) -> None:
        watched = {line.fileno(): line for line in self.names}
        while watched and not self._is_released:
            for descriptor, _ in self._events.poll():
                ending = self._ending_of(watched.pop(descriptor))
                if not self._is_released:
                    self._react(ending)

    def hang_up(self) -> None:
        """Ends this side of every lifeline, and goes on watching for the other side to end."""
        for line in self.names:
            with suppress(OSError):  # That line has ended already.
                line.shutdown(socket.SHUT_WR)

    def release(self, farewell: bytes = b"") -> None:
        """Stops reacting, and ends every lifeline, after a last byte if one is given."""
        self._is_released = True
        for line in self.names:
            with suppress(OSError):  # That line has ended already.
                line.send(farewell, socket.MSG_NOSIGNAL)
            with suppress(OSError):
                line.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.release()
        if self._thread is not threading.current_thread():
            self._thread.join()
        self._close_files()

    def _close_files(self) -> None:
        self._events.close()
        for line in self.names:
            line.close()


def _disown() -> None:
    """In a forked child, closes the lifelines, which would otherwise outlive their process."""
    for watch in _watches:
        watch._close_files()


os.register_at_fork(after_in_child=_disown)
