"""The ranks of the user's own launcher, each of which runs the user's script."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from tilewright.programs.errors import Error, TargetError

from ...cpu.runtime.cores import allowed_cpus, usable_cores
from .peers import or_abort
from .rank_group import RankGroup
from .rank_server import Host
from .transport import Channel, binding

_Result = TypeVar("_Result")


class LaunchedCrew(RankGroup):
    def __init__(self) -> None:
        mpi = binding()
        super().__init__(mpi.COMM_WORLD.size)
        self.channel, self.is_led = Channel(mpi.COMM_WORLD), False
        self.host, comm = Host(self.channel), self.channel.comm
        neighbours, allowed = comm.Split_type(mpi.COMM_TYPE_SHARED), set(allowed_cpus())
        rivals = sum(not allowed.isdisjoint(cpus) for cpus in neighbours.allgather(allowed))
        self._hosts = comm.allreduce(int(neighbours.rank == 0))
        neighbours.Free()
        self._cores = comm.allreduce(usable_cores() / rivals, mpi.MIN)

    @property
    def rank(self) -> int:
        return int(self.channel.rank)

    @property
    def cores_each(self) -> int:
        return max(1, int(self._cores))

    @property
    def placement(self) -> str:
        return f"{self._hosts} hosts, {self._cores:.3g} cores a rank"

    def _meet(self) -> None:
        self.channel.wait_for(self.channel.everyone, [self.channel.comm.Ibarrier()])

    def _order(self, orders: list[Any] | None, seconds: float) -> Any:
        comm = self.channel.comm
        with or_abort(self.rank):
            self._meet()
            order = comm.scatter(orders)
            answer = None if order is None else self.host.serve(*order)
            self._meet()
            answers = comm.gather(answer)
        return answers if self.rank == 0 else order is not None

    def together(self, work: Callable[[], _Result], subject: str) -> _Result:
        """Rank 0 does some work while the others serve it. All get its result, or its error."""
        if self.is_led:
            return work()
        subjects = self.channel.agree(self.channel.everyone, subject)
        if others := [rank for rank, theirs in enumerate(subjects) if theirs != subjects[0]]:
            raise TargetError(f"ranks 0 and {others[0]} have different programs.")
        self.is_led, outcome, failure = True, None, None
        if self.rank:
            while self._order(None, 0):
                pass
        else:
            try:
                outcome = work()
            except BaseException as error:
                failure = error
            self._order([None] * self.count, 0)
        self.is_led = False
        self.kept.clear()
        self.host.clear()
        is_plain = isinstance(failure, Error | None)
        told = failure if is_plain else TargetError(f"rank 0 raised {failure!r}.")
        with or_abort(self.rank):
            theirs, told = self.channel.comm.bcast((outcome, told))
        if failure or told:
            raise failure or told
        return theirs if self.rank else outcome  # type: ignore[return-value]


@cache
def launched_crew() -> LaunchedCrew:
    return LaunchedCrew()
