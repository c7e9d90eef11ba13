"""``tw.simulate``: the price of a plan on a grid that is not at hand."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

from tilewright.cost_model.mpi import Rates, price
from tilewright.primitives.schedule import Schedule, function_of, with_pinned_layouts
from tilewright.programs.errors import Error
from tilewright.programs.frontends.loading import load
from tilewright.targets.mpi.planning.sharded_program import ShardedProgram
from tilewright.targets.mpi.target import bytes_from, grid_from

from .measuring.timing import format_seconds
from .spaces.mpi.space import MpiSpace

_RANKS_PRICED = 16


@dataclass(frozen=True)
class Simulation:
    """Simulated figures: nothing was run. Each is the largest among a sample of the ranks."""

    schedule: Schedule
    grid: tuple[int, ...]
    seconds: float
    efficiency: float
    """The time of the arithmetic alone, evenly shared, as a share of ``seconds``."""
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
    program: Any,
    grid: int | str | tuple[int, ...],
    *,
    latency: float = 2e-6,
    bandwidth: float = 10e9,
    flops: float = 50e9,
    overlap: float = 0,
    memory: int | str | None = None,
) -> Simulation:
    """Price a schedule, or the best plan for a program, on a grid such as ``"64x64"``.

    ``latency`` is the seconds of a message. ``bandwidth``, in bytes a second, ``flops`` and
    ``memory``, in bytes, are those of one rank. ``overlap`` is the share of a transfer that can go
    on while a rank computes. Links are taken not to contend.
    """
    for name, value in (("latency", latency), ("bandwidth", bandwidth), ("flops", flops)):
        if not (isinstance(value, Real) and 0 < value < math.inf):
            raise Error(f"{name} must be a positive number, not {value!r}.")
    if not (isinstance(overlap, Real) and 0 <= overlap <= 1):
        raise Error(f"overlap must be a number from 0 to 1, not {overlap!r}.")
    ranks = grid_from("x".join(map(str, grid)) if isinstance(grid, tuple | list) else str(grid))
    rates = Rates(
        latency, bandwidth, max(Rates.copying, 3 * bandwidth), hidden=overlap, flops=flops
    )
    sch = program = with_pinned_layouts(program)
    if not isinstance(sch, Schedule):
        limit = None if memory is None else bytes_from(str(memory))
        sch = MpiSpace(load(program), ranks, limit, rates).likeliest()
    plan, count = ShardedProgram(sch.program, function_of(sch), ranks), ranks.count
    sample = {(count - 1) * n // (_RANKS_PRICED - 1) for n in range(_RANKS_PRICED)}
    scripts = list(map(plan.script, sample))
    seconds = max(price(script, rates).seconds for script in scripts)
    words = max(sum(v.cells for v in side) for s in scripts for side in (s.sent, s.received))
    even = sch.program.operations / count / flops
    peak = max(script.peak_bytes for script in scripts)
    return Simulation(sch, ranks.shape, seconds, even / seconds, words, peak)
