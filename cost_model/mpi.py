"""The time of a rank's steps from the speeds of its links and cores, and features of plans."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.targets.mpi.planning.regions import shape_of
from tilewright.targets.mpi.runtime.operations import Copy, Fill, Run, Script, Transfer, Wait

TRENDS = dict.fromkeys(("compute", "waiting", "copying", "bytes", "messages", "operations"), -1)
_SECONDS_FOR_A_STEP = 4e-6
_VECTOR = 16


@dataclass(frozen=True)
class Rates:
    """Of one rank. The defaults are typical; tuning measures them."""

    latency: float = 5e-6
    """Seconds for a message."""
    bandwidth: float = 5e9
    copying: float = 10e9
    """Bytes a second, between ranks and within one."""
    hidden: float = 0.0
    """How much of a transfer goes on while the rank computes."""
    flops: float = 50e9


@dataclass(frozen=True)
class Price:
    compute: float
    waiting: float
    copying: float

    @property
    def seconds(self) -> float:
        return self.compute + self.waiting + self.copying


def run_seconds(run: Run, rates: Rates) -> float:
    """Its arithmetic, and one pass over its operands."""
    return run.operations / rates.flops + sum(view.size for view in run.views) / rates.copying / 2


def _transfer_seconds(transfer: Transfer, rates: Rates) -> float:
    """A rank sends and receives at once, and one message at a time each way."""
    return max(
        len(side) * rates.latency + sum(view.size for view, _ in side) / rates.bandwidth
        for side in (transfer.sends, transfer.receives)
    )


def price(script: Script, rates: Rates) -> Price:
    compute = waiting = spare = 0.0
    copying = len(script.steps) * _SECONDS_FOR_A_STEP
    for step in script.steps:
        match step:
            case Run():
                spare = run_seconds(step, rates)
                compute += spare
            case Copy():
                copying += step.target.size / rates.copying * (1.5 if step.combine else 1)
            case Fill():
                copying += step.target.size / rates.copying / 2
            case Transfer():
                spare = 0
            case Wait():
                seconds = _transfer_seconds(step.transfer, rates)
                hidden = min(rates.hidden * seconds, spare)
                waiting, spare = waiting + seconds - hidden, spare - hidden
    return Price(compute, waiting, copying)


def describe(scripts: Sequence[Script], rates: Rates) -> dict[str, float]:
    """Those of the slowest of some ranks: its transfers, and the shape of its largest kernel."""
    script = max(scripts, key=lambda script: price(script, rates).seconds)
    runs = [step for step in script.steps if isinstance(step, Run)]
    largest = max(runs, key=lambda run: run.operations, default=Run(0, (), (), 0, 0))
    sizes = [shape_of(view.box) for view in largest.views] or [(1,)]
    touched, cost = sum(view.size for view in largest.views), price(script, rates)
    return {
        **vars(cost),
        "bytes": sum(view.size for view in script.received),
        "messages": len(script.received),
        "peak": script.peak_bytes,
        "kernels": len(runs),
        "operations": sum(run.operations for run in runs),
        "touched": touched,
        "intensity": largest.operations / max(touched, 1),
        "shortest_rows": min(size[-1] for size in sizes),
        "fewest_rows": min(math.prod(size[:-1]) for size in sizes),
        "lanes_used": min(size[-1] / (math.ceil(size[-1] / _VECTOR) * _VECTOR) for size in sizes),
    }
