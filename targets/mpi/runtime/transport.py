"""MPI itself: loading it, waiting for it, and never waiting for a rank that has left."""

import atexit
import json
import os
import sys
import time
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NoReturn

import numpy as np

from tilewright.programs.errors import TargetError

_DATA, _GOODBYE, _HELLO = range(3)
_SECONDS_TO_SPIN = 0.05
_LONGEST_NAP = 0.01
_SECONDS_OF_GRACE = 3.0
"""A rank may finish a step and leave while another is still finishing the same step."""
_SECONDS_FOR_LAST_WORDS = 1.0
_BYTES_OF_FACTS = 512
_NOTHING = np.empty(0, np.uint8)

_open: "weakref.WeakSet[Channel]" = weakref.WeakSet()
_goodbyes: list[Any] = []


class SharedError(TargetError):
    """An error that every rank of a step raises, so none is left waiting."""

    __module__, __qualname__ = "tilewright", "TargetError"

    def __reduce__(self) -> tuple[Any, ...]:
        return TargetError, self.args


def is_launched() -> bool:
    """Whether this process is a rank of a job that the user's launcher started."""
    names = ("PMI_SIZE", "PMIX_RANK", "OMPI_COMM_WORLD_SIZE")
    return any(map(os.environ.get, names)) or os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1"


def missing_mpi(cause: object) -> TargetError:
    return TargetError(f"MPI is not available ({cause}): pip install 'tilewright[mpi]'.")


@cache
def binding() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise missing_mpi(str(error).partition("\n")[0]) from None
    atexit.register(_leave, os.getpid())
    return MPI


def _leave(process: int) -> None:
    mpi = binding()
    if mpi.Is_finalized() or os.getpid() != process:
        return
    # After an uncaught exception, MPI_Finalize would wait for ranks that wait for this one.
    if hasattr(sys, "last_value") and not hasattr(sys, "ps1") and is_launched():
        time.sleep(_SECONDS_FOR_LAST_WORDS)
        abort("")
    for channel in list(_open):
        channel.close()
    wait(_goodbyes)


def abort(message: str) -> NoReturn:
    """End every rank of the job, with a non-zero exit."""
    sys.stdout.flush()
    print(f"tilewright: {message}\n" * bool(message), end="", file=sys.stderr, flush=True)
    binding().COMM_WORLD.Abort(1)
    os._exit(1)


def wait(requests: Sequence[Any], watch: Callable[[], None] | None = None) -> None:
    """MPI's own waits keep a core busy, which starves the awaited rank if cores are short."""
    test, start = binding().Request.Testall, time.monotonic()
    while not test(requests):
        if watch is None or (waited := time.monotonic() - start) < _SECONDS_TO_SPIN:
            os.sched_yield()
        else:
            time.sleep(min(waited / 100, _LONGEST_NAP))
            watch()


def as_bytes(array: Any) -> Any:
    """The memory of a contiguous array. MPI knows neither float16 nor bfloat16."""
    return array.reshape(-1).view(np.uint8)


def _say_goodbye(comm: Any, groups: dict[tuple[int, ...], Any], process: int) -> None:
    if os.getpid() != process or binding().Is_finalized():
        return
    _goodbyes[:] = [request for request in _goodbyes if not request.Test()]
    for peer in set(range(comm.size)) - {comm.rank}:
        _goodbyes.extend(post(_NOTHING, peer, _GOODBYE) for post in (comm.Isend, comm.Irecv))
    while groups:
        groups.popitem()[1].Free()
    comm.Free()


class Channel:
    """A private communicator, and those of its groups. A group is a tuple of its ranks."""

    def __init__(self, comm: Any) -> None:
        self.comm, request = comm.Idup()
        wait([request], lambda: None)
        self.rank, self.everyone = self.comm.rank, tuple(range(self.comm.size))
        self._groups: dict[tuple[int, ...], Any] = {}
        self._closer = weakref.finalize(self, _say_goodbye, self.comm, self._groups, os.getpid())
        self._closer.atexit = False
        _open.add(self)

    def close(self) -> None:
        # At exit, calling the finalizer itself may do nothing any more.
        if pending := self._closer.detach():
            _say_goodbye(*pending[2])

    def wait_for(self, members: Sequence[int], requests: Sequence[Any]) -> None:
        """For the start of a step, to which a rank that has left will never come."""
        missed: dict[int, float] = {}
        status = binding().Status()

        def watch() -> None:
            if self.comm.Iprobe(tag=_GOODBYE, status=status):
                for peer in (p for p in members if self.comm.Iprobe(p, _GOODBYE)):
                    if (
                        time.monotonic() - missed.setdefault(peer, time.monotonic())
                        > _SECONDS_OF_GRACE
                    ):
                        abort(f"rank {peer} has ended, and rank {self.rank} still waits for it.")

        wait(requests, watch)

    def group(self, members: tuple[int, ...]) -> Any:
        if not self._closer.alive:
            raise TargetError("the grid is closed.")
        if members == self.everyone:
            return self.comm
        if members not in self._groups:
            # Making one blocks, so its members first show that they are all there.
            posts = (self.comm.Isend, self.comm.Irecv)
            self.wait_for(members, [post(_NOTHING, p, _HELLO) for p in members for post in posts])
            part = (whole := self.comm.Get_group()).Incl(members)
            self._groups[members] = self.comm.Create_group(part)
            part.Free()
            whole.Free()
        return self._groups[members]

    def agree(self, members: tuple[int, ...], facts: Any, complaint: str = "") -> list[Any]:
        """Every member's facts. If one has a complaint, all raise it."""
        comm, text = self.group(members), json.dumps([complaint, facts])
        while len(text) > _BYTES_OF_FACTS:
            text = json.dumps([complaint := complaint[: len(complaint) * 3 // 4] or "?", None])
        gathered = np.empty(len(members), f"S{_BYTES_OF_FACTS}")
        own = np.array([text], gathered.dtype)
        self.wait_for(members, [comm.Iallgather(as_bytes(own), as_bytes(gathered))])
        answers = list(map(json.loads, gathered))
        for rank, (said, _) in zip(members, answers, strict=True):
            if said:
                raise SharedError(f"on rank {rank}, {said}")
        return [theirs for _, theirs in answers]


def post(comm: Any, sends: Sequence[tuple[Any, int]], receives: Sequence[tuple[Any, int]]) -> Any:
    """Start to move contiguous arrays, each with its peer. Gives the requests."""
    return [
        *(comm.Irecv(as_bytes(array), peer, _DATA) for array, peer in receives),
        *(comm.Isend(as_bytes(array), peer, _DATA) for array, peer in sends),
    ]
