"""The layer over mpi4py: loading it, waiting for requests, and noticing ranks that have exited.

A rank that closes a channel sends every peer a goodbye message. A peer that still waits for that
rank then aborts the job instead of hanging. A rank that is killed or cut off sends none, and its
neighbours notice that through their lifelines.
"""

import atexit
import json
import os
import pickle
import signal
import sys
import time
import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np

from tilewright.programs.dtypes import Array
from tilewright.programs.errors import TargetError

from .jobs.launcher import is_launched as is_launched
from .jobs.launcher import start_mpi
from .jobs.lifelines import Ending
from .jobs.neighbours import ABORTING, FINISHED, NeighbourWatch, watch_neighbours
from .jobs.processes import end_launcher_after_this_rank

if TYPE_CHECKING:
    from mpi4py import MPI

Communicator: TypeAlias = "MPI.Comm"
MpiRequest: TypeAlias = "MPI.Request"
Messages: TypeAlias = Sequence[tuple[Array, int]]
"""Contiguous arrays, each with the rank that it goes to or comes from."""

MAX_PIECE_BYTES = 1 << 30
"""Longer arrays travel in pieces, since counts and offsets before MPI 4 are 32-bit integers."""

_DATA, _GOODBYE, _HELLO = range(3)
_SECONDS_TO_ABORT = 2
_SECONDS_TO_FORWARD_OUTPUT = 0.5
_SECONDS_TO_SPIN = 0.05
_MAX_SLEEP = 0.01
_SECONDS_OF_GRACE = 3.0
"""A rank may finish a collective and exit while another is still finishing the same one."""
_SECONDS_TO_FLUSH_OUTPUT = 1.0
_MESSAGE_BYTES = 512
_EMPTY = np.empty(0, np.uint8)

_open_channels: "weakref.WeakSet[Channel]" = weakref.WeakSet()
_pending_goodbyes: list[MpiRequest] = []
_watches: dict[frozenset[int], NeighbourWatch] = {}
"""For each set of the job's ranks that has opened a channel. They last until this rank exits."""


class CollectiveError(TargetError):
    """An error that all ranks of a collective raise, so that none is left waiting.

    Users see it as a plain ``TargetError``.
    """

    __module__, __qualname__ = "tilewright", "TargetError"

    def __reduce__(self) -> tuple[object, ...]:
        return TargetError, self.args


@cache
def load_mpi() -> ModuleType:
    """Returns ``mpi4py.MPI``. The first call imports it, and initializes MPI."""
    mpi = start_mpi()
    atexit.register(_shut_down, os.getpid())
    return mpi


def _release_neighbours(farewell: bytes) -> None:
    for watch in _watches.values():
        watch.lifelines.release(farewell)


def _spans_hosts() -> bool:
    return any(watch.spans_hosts for watch in _watches.values())


def _shut_down(process: int) -> None:
    """At exit, closes the channels, or aborts the job if this rank is ending with an exception."""
    if os.getpid() != process:
        return
    if not load_mpi().Is_finalized():
        # After an uncaught exception, MPI_Finalize would wait for ranks that wait for this one.
        if hasattr(sys, "last_value") and not hasattr(sys, "ps1") and is_launched():
            time.sleep(_SECONDS_TO_FLUSH_OUTPUT)
            abort("")
        for channel in list(_open_channels):
            channel.close()
        wait(_pending_goodbyes, lambda: None)
    _release_neighbours(FINISHED)


def abort(message: str) -> NoReturn:
    """Ends every rank of the job with a non-zero exit status."""
    try:
        print(f"tilewright: {message}\n" * bool(message), end="", file=sys.stderr, flush=True)
        sys.stdout.flush()
        if is_launched() and _spans_hosts():
            end_launcher_after_this_rank()
    finally:
        _release_neighbours(ABORTING)
        # The launcher drops any output that it has not yet forwarded when the job aborts.
        time.sleep(_SECONDS_TO_FORWARD_OUTPUT)
        # MPI_Abort may wait for an answer from a launcher that cannot be reached.
        signal.alarm(_SECONDS_TO_ABORT)
        load_mpi().COMM_WORLD.Abort(1)
        os._exit(1)


def _on_lost_neighbour(ending: Ending) -> None:
    if ending.farewell != FINISHED and not load_mpi().Is_finalized():
        abort("" if ending.farewell == ABORTING else ending.message)


def wait(requests: Sequence[MpiRequest], watch: Callable[[], None] | None = None) -> None:
    """Waits for requests, and yields the core meanwhile.

    MPI's own waits spin, which starves the awaited rank when ranks share cores. With ``watch``, a
    long wait sleeps between polls, and calls ``watch`` after each sleep.
    """
    test, start = load_mpi().Request.Testall, time.monotonic()
    while not test(requests):
        if watch is None or (waited := time.monotonic() - start) < _SECONDS_TO_SPIN:
            os.sched_yield()
        else:
            time.sleep(min(waited / 100, _MAX_SLEEP))
            watch()


def least_of_all(comm: Communicator, number: int) -> int:
    """Returns the least of the numbers that the ranks pass."""
    least, mpi = np.array([number], np.int64), load_mpi()
    wait([comm.Iallreduce(mpi.IN_PLACE, least, mpi.MIN)])
    return int(least[0])


def as_bytes(array: Array) -> Array:
    """Returns a contiguous array's memory as bytes, since MPI has no float16 or bfloat16."""
    return array.reshape(-1).view(np.uint8)


def pieces_of(array: Array) -> list[Array]:
    """Returns a contiguous array's memory in pieces that any MPI can count, and at least one."""
    memory = as_bytes(array)
    if len(memory) <= MAX_PIECE_BYTES:
        return [memory]
    return [memory[at : at + MAX_PIECE_BYTES] for at in range(0, len(memory), MAX_PIECE_BYTES)]


def _disconnect(comm: Communicator, groups: dict[Sequence[int], Communicator], pid: int) -> None:
    """Sends every peer a goodbye, and frees a channel's communicators."""
    if os.getpid() != pid or load_mpi().Is_finalized():
        return
    _pending_goodbyes[:] = [request for request in _pending_goodbyes if not request.Test()]
    for peer in set(range(comm.size)) - {comm.rank}:
        _pending_goodbyes.extend(post(_EMPTY, peer, _GOODBYE) for post in (comm.Isend, comm.Irecv))
    while groups:
        groups.popitem()[1].Free()
    comm.Free()


class Channel:
    """A private copy of a communicator, and its sub-communicators, keyed by their ranks."""

    def __init__(self, comm: Communicator, has_lifelines: bool = False) -> None:
        """``has_lifelines`` says that something else already notices when a rank is lost."""
        self.comm, request = comm.Idup()
        wait([request], lambda: None)
        self.rank, self.all_ranks = self.comm.rank, tuple(range(self.comm.size))
        self._groups: dict[Sequence[int], Communicator] = {}
        self._closer = weakref.finalize(self, _disconnect, self.comm, self._groups, os.getpid())
        self._closer.atexit = False
        _open_channels.add(self)
        if not has_lifelines and self.comm.size > 1:
            self._watch_neighbours()

    def _watch_neighbours(self) -> None:
        world = load_mpi().COMM_WORLD
        own, whole = self.comm.Get_group(), world.Get_group()
        members = frozenset(own.Translate_ranks(self.all_ranks, whole))
        own.Free()
        whole.Free()
        if members not in _watches:
            exchange, name = partial(self.exchange, self.all_ranks), f"rank {world.rank}"
            _watches[members] = watch_neighbours(exchange, self.rank, name, _on_lost_neighbour)

    def close(self) -> None:
        # During interpreter exit, calling a finalizer may do nothing, so run its function here.
        if pending := self._closer.detach():
            _disconnect(*pending[2])

    def wait_for(self, members: Sequence[int], requests: Sequence[MpiRequest]) -> None:
        """Waits for the requests that open a collective. Aborts the job if a member has exited."""
        first_noticed: dict[int, float] = {}
        status = load_mpi().Status()

        def watch() -> None:
            if self.comm.Iprobe(tag=_GOODBYE, status=status):
                now = time.monotonic()
                for peer in (p for p in members if self.comm.Iprobe(p, _GOODBYE)):
                    if now - first_noticed.setdefault(peer, now) > _SECONDS_OF_GRACE:
                        abort(f"rank {peer} has ended, and rank {self.rank} still waits for it.")

        wait(requests, watch)

    def group(self, members: tuple[int, ...]) -> Communicator:
        """Returns the communicator of some ranks. All of them must make the first call."""
        if not self._closer.alive:
            raise TargetError("the grid is closed.")
        if members == self.all_ranks:
            return self.comm
        if members not in self._groups:
            # Creating a communicator blocks, so first check that no member has exited.
            posts = (self.comm.Isend, self.comm.Irecv)
            self.wait_for(members, [post(_EMPTY, p, _HELLO) for p in members for post in posts])
            part = (whole := self.comm.Get_group()).Incl(members)
            self._groups[members] = self.comm.Create_group(part)
            part.Free()
            whole.Free()
        return self._groups[members]

    def exchange(self, members: tuple[int, ...], value: object, error: str = "") -> list[Any]:
        """Returns every member's small JSON value. If any passes an error, all raise it."""
        comm, text = self.group(members), json.dumps([error, value])
        while len(text) > _MESSAGE_BYTES:
            text = json.dumps([error := error[: len(error) * 3 // 4] or "?", None])
        gathered = np.empty(len(members), f"S{_MESSAGE_BYTES}")
        own = np.array([text], gathered.dtype)
        self.wait_for(members, [comm.Iallgather(as_bytes(own), as_bytes(gathered))])
        answers = list(map(json.loads, gathered))
        for rank, (message, _) in zip(members, answers, strict=True):
            if message:
                raise CollectiveError(f"on rank {rank}, {message}")
        return [theirs for _, theirs in answers]

    def scatter(self, values: Sequence[object] | None) -> Any:
        """Returns this rank's own among rank 0's values, of any size. The others pass None."""
        pickles = [_pickled(value) for value in values or ()]
        sizes, size = np.array([len(p) for p in pickles], np.int64), np.zeros(1, np.int64)
        self.wait_for(self.all_ranks, [self.comm.Iscatter(None if self.rank else sizes, size)])
        own = np.empty(size[0], np.uint8) if self.rank else pickles[0]
        sends = [(pickled, rank) for rank, pickled in enumerate(pickles) if rank]
        wait(post(self.comm, sends, [(own, 0)] if self.rank else []))
        return pickle.loads(own.data)

    def gather(self, value: object) -> list[Any]:
        """Returns all ranks' values, of any size, on rank 0, and none on the others."""
        own, sizes = _pickled(value), np.zeros(0 if self.rank else self.comm.size, np.int64)
        size = np.array([len(own)], np.int64)
        # Every rank learns that all have arrived, so none spins below while another still works.
        self.wait_for(self.all_ranks, [self.comm.Ibarrier()])
        wait([self.comm.Igather(size, None if self.rank else sizes)])
        receives = [(np.empty(n, np.uint8), rank) for rank, n in enumerate(sizes) if rank]
        wait(post(self.comm, [(own, 0)] if self.rank else [], receives))
        return [] if self.rank else [value, *(pickle.loads(p.data) for p, _ in receives)]

    def broadcast(self, value: object) -> Any:
        """Returns rank 0's value, of any size."""
        pickled = _EMPTY if self.rank else _pickled(value)
        size = np.array([len(pickled)], np.int64)
        self.wait_for(self.all_ranks, [self.comm.Ibcast(size)])
        pickled = np.empty(size[0], np.uint8) if self.rank else pickled
        wait([self.comm.Ibcast(piece) for piece in pieces_of(pickled)])
        return pickle.loads(pickled.data) if self.rank else value


def _pickled(value: object) -> Array:
    return np.frombuffer(pickle.dumps(value, pickle.HIGHEST_PROTOCOL), np.uint8)


def post(comm: Communicator, sends: Messages, receives: Messages) -> list[MpiRequest]:
    """Starts to send and receive arrays, and returns the requests to wait for.

    Messages between two ranks match in the order of posting, and so do the pieces of a long one.
    """
    return [
        start(piece, peer, _DATA)
        for start, messages in ((comm.Irecv, receives), (comm.Isend, sends))
        for array, peer in messages
        for piece in pieces_of(array)
    ]
