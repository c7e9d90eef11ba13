"""The rank group of a job that the user started with mpiexec or srun."""

from collections.abc import Callable, Sequence
from functools import cache

from tilewright.programs.errors import Error, TargetError

from .jobs.placement import RankPlacement, survey
from .peers import abort_on_error
from .rank_group import RankGroup, RankRequest, Reply, Result
from .rank_server import RankServer
from .transport import Channel, load_mpi


class LaunchedRanks(RankGroup):
    """Ranks that all run the user's script. Within ``run_on_lead``, they serve rank 0."""

    def __init__(self) -> None:
        self.channel, self.is_serving_lead = Channel(load_mpi().COMM_WORLD), False
        self.server, comm = RankServer(self.channel), self.channel.comm
        super().__init__(comm.size, comm.rank)
        self._surveyed, _ = survey(comm)

    @property
    def _placement(self) -> RankPlacement:
        return self._surveyed

    def _dispatch(self, requests: Sequence[RankRequest | None] | None, seconds: float) -> Reply:
        """Scatters rank 0's requests, serves this rank's own, and gathers the replies.

        Rank 0 gets the replies. The other ranks pass None, and get whether to keep serving: a
        request of None tells them to stop.
        """
        with abort_on_error(self.rank):
            request = self.channel.scatter(requests)
            answers = self.channel.gather(None if request is None else self.server.serve(*request))
        return answers if self.rank == 0 else request is not None

    def run_on_lead(self, work: Callable[[], Result], key: str) -> Result:
        """Runs ``work`` on rank 0 while the others serve it. All get its result or its error."""
        if self.is_serving_lead:
            return work()
        keys = self.channel.exchange(self.channel.all_ranks, key)
        if others := [rank for rank, theirs in enumerate(keys) if theirs != keys[0]]:
            raise TargetError(f"ranks 0 and {others[0]} have different programs.")
        self.is_serving_lead, outcome, failure = True, None, None
        if self.rank:
            while self._dispatch(None, 0):
                pass
        else:
            try:
                outcome = work()
            except BaseException as error:
                failure = error
            self._dispatch([None] * self.count, 0)
        self.is_serving_lead = False
        self.live_keys.clear()
        self.server.stored.clear()
        can_send = isinstance(failure, Error | None)
        shared_error = failure if can_send else TargetError(f"rank 0 raised {failure!r}.")
        with abort_on_error(self.rank):
            outcome, shared_error = self.channel.broadcast((outcome, shared_error))
        if failure or shared_error:
            raise failure or shared_error
        return outcome


launched_ranks = cache(LaunchedRanks)
"""Returns this job's one rank group. Every rank must make the first call."""
