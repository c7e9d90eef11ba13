"""``tw.simulate``: estimates a plan's time and traffic on a grid, without starting any rank."""

import math
from dataclasses import dataclass, replace
from numbers import Integral, Real

from tilewright.cost_model.mpi import Rates, estimate_time
from tilewright.primitives.schedule import Schedule, scheduled_func, with_pinned_layouts
from tilewright.programs.errors import Error
from tilewright.programs.frontends.loading import ProgramLike, load
from tilewright.targets.mpi.planning.sharded_program import ShardedProgram
from tilewright.targets.mpi.runtime.links import Link
from tilewright.targets.mpi.target import parse_bytes, parse_grid

from .measuring.timing import format_seconds
from .spaces.mpi.space import MpiSpace

_RANKS_SAMPLED = 16


@dataclass(frozen=True)
class Simulation:
    """Simulated figures: nothing was run. Each is the largest among a sample of the ranks."""

    schedule: Schedule
    grid: tuple[int, ...]
    seconds: float
    efficiency: float
    """The time of the arithmetic alone, if evenly divided, as a fraction of ``seconds``."""
    words: int
    """The elements that a rank receives, or those that it sends if they are more."""
    peak_bytes: int

    def __repr__(self) -> str:
        return (
            f"Simulated, not measured: {self.schedule.program.name} on the grid "
            f"{'x'.join(map(str, self.grid))} takes {format_seconds(self.seconds)} at "
            f"{self.efficiency:.0%} efficiency. A rank moves {self.words:,} words, and needs "
            f"{self.peak_bytes:,} bytes."
        )


def simulate(
    program: ProgramLike | Schedule,
    grid: int | str | tuple[int, ...],
    *,
    latency: float = 2e-6,
    bandwidth: float = 10e9,
    flops: float = 50e9,
    overlap: float = 0,
    memory: int | str | None = None,
    hosts: int = 1,
    network_latency: float = 20e-6,
    network_bandwidth: float = 1.25e9,
) -> Simulation:
    """Estimates the cost of a schedule, or of a program's best plan, on a grid like ``"64x64"``.

    ``latency`` is the seconds that a message takes. ``bandwidth`` (bytes per second), ``flops`` and
    ``memory`` (bytes) are those of one rank. ``overlap`` is the fraction of a transfer that can
    proceed while a rank computes.

    With several ``hosts``, each has an equal run of the ranks, and ``latency`` and ``bandwidth``
    hold within it. Its ranks share evenly its link to the others, of ``network_bandwidth``.
    """
    speeds = {"latency": latency, "bandwidth": bandwidth, "flops": flops}
    speeds |= {"network_latency": network_latency, "network_bandwidth": network_bandwidth}
    for name, value in speeds.items():
        if not (isinstance(value, Real) and 0 < value < math.inf):
            raise Error(f"{name} must be a positive number, not {value!r}.")
    if not (isinstance(overlap, Real) and 0 <= overlap <= 1):
        raise Error(f"overlap must be a number from 0 to 1, not {overlap!r}.")
    ranks = parse_grid("x".join(map(str, grid)) if isinstance(grid, tuple | list) else str(grid))
    rates = Rates(latency, bandwidth, max(Rates.copy_bandwidth, 3 * bandwidth), overlap, flops)
    if not (isinstance(hosts, Integral) and hosts > 0 and ranks.count % hosts == 0):
        raise Error(f"hosts must be an integer that divides {ranks.count} ranks, not {hosts!r}.")
    if (each := ranks.count // hosts) < ranks.count:
        link = Link(network_latency, network_bandwidth / each, overlap)
        rates = replace(rates, hosts=tuple((ranks.ranks // each).tolist()), between_hosts=link)
    sch = program = with_pinned_layouts(program)
    if not isinstance(sch, Schedule):
        limit = None if memory is None else parse_bytes(str(memory))
        sch = MpiSpace(load(program), ranks, limit, rates).predicted_best()
    plan, count = ShardedProgram(sch.program, scheduled_func(sch), ranks), ranks.count
    sample = {(count - 1) * n // (_RANKS_SAMPLED - 1) for n in range(_RANKS_SAMPLED)}
    scripts = [plan.script(rank).holding(sch.program.constant_names) for rank in sample]
    pairs = zip(scripts, sample, strict=True)
    seconds = max(estimate_time(script, rates, rank).seconds for script, rank in pairs)
    words = max(sum(v.elements for v in side) for s in scripts for side in (s.sent, s.received))
    even = sch.program.operations / count / flops
    peak = max(script.peak_bytes for script in scripts)
    return Simulation(sch, ranks.shape, seconds, even / seconds, words, peak)
