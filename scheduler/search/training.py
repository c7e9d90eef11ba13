"""Training the CPU's model on a database's trials, and judging how it ranks them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np
import tvm

from tilewright.cost_model.cpu.pretrained import Model, Stages
from tilewright.cost_model.loop_nest import Array
from tilewright.programs.errors import Error
from tilewright.programs.program import Program
from tilewright.targets.cpu.target import CpuTarget

from ..records.database import Database
from ..spaces.cpu.space import CpuSpace

_FEWEST_TRIALS = 8
_PICKS = (1, 5)


@dataclass(frozen=True)
class TrialSet:
    """The timed candidates of one program on one machine."""

    stages: Stages
    latencies: Array

    @classmethod
    def of(
        cls, program: Program, machine: str, trials: Iterable[tuple[Any, float]]
    ) -> "TrialSet | None":
        """From each trial's decisions and latency. Those outside today's space are left out."""
        space = CpuSpace(program, CpuTarget.as_on(machine), is_pretrained=False)
        known = [(v, t) for decisions, t in trials if (v := space.vector_of(decisions)) is not None]
        if len(known) < _FEWEST_TRIALS:
            return None
        vectors, latencies = map(np.array, zip(*known, strict=True))
        stages = space.stages(vectors)
        return None if stages is None else cls(stages, latencies)

    def estimates(self, model: Model | None) -> Array:
        cycles = self.stages.cycles if model is None else model.corrected(self.stages)
        return np.bincount(self.stages.owners, cycles, len(self.latencies))


def timings_in(database: Database) -> Iterator[tuple[Program, str, list[tuple[Any, float]]]]:
    """Each program on each CPU, with the decisions and latency of its timed trials."""
    query = (
        "SELECT key, machine, name, ir, decisions, latency FROM trials JOIN programs "
        "ON program = key WHERE space = ? AND latency IS NOT NULL ORDER BY key, machine, id"
    )
    for (_, machine, name, text), rows in groupby(
        database.rows(query, CpuSpace.name), lambda row: row[:4]
    ):
        try:
            # Parsing its script instead would run it.
            program = Program(tvm.ir.load_json(text), name)
        except (RuntimeError, ValueError, TypeError, KeyError):
            continue  # Another release of TVM wrote it.
        yield program, machine, [(database.parsed(row[4]), row[5]) for row in rows]


def pools_in(db: Any) -> list[TrialSet]:
    with Database(db, writes=False) as database:
        pools = [TrialSet.of(*recorded) for recorded in timings_in(database)]
        if not any(pools):
            raise Error(
                f"the database {database.path} has no program with {_FEWEST_TRIALS} or more timed "
                "trials on a CPU. Tune some programs first."
            )
    return list(filter(None, pools))


def train(pools: Sequence[TrialSet]) -> Model:
    counts = [len(pool.latencies) for pool in pools]
    starts = np.cumsum([0, *counts])
    stages = [
        replace(p.stages, owners=p.stages.owners + n) for p, n in zip(pools, starts, strict=False)
    ]
    latencies = np.concatenate([pool.latencies for pool in pools])
    return Model.trained(Stages.joined(stages), latencies, np.repeat(range(len(pools)), counts))


def _ranked(pool: TrialSet, model: Model | None, picks: int) -> float:
    first = np.argsort(pool.estimates(model), kind="stable")[:picks]
    return float(pool.latencies.min() / pool.latencies[first].min())


def _at_random(pool: TrialSet, picks: int) -> float:
    """The expected value: each candidate, by the chance that it is the best of those picked."""
    ordered, count = np.sort(pool.latencies), len(pool.latencies)
    chances = [math.comb(count - 1 - n, picks - 1) / math.comb(count, picks) for n in range(count)]
    return float(ordered[0] / ordered @ chances)


def evaluate(pools: Sequence[TrialSet], model: Model | None) -> dict[str, dict[int, float]]:
    """The best latency over the best among the first picks, as a mean over the pools."""
    ways = {
        "model": lambda pool, picks: _ranked(pool, model, picks),
        "analytic estimate": lambda pool, picks: _ranked(pool, None, picks),
        "random picks": _at_random,
    }
    return {
        name: {picks: float(np.mean([way(pool, picks) for pool in pools])) for picks in _PICKS}
        for name, way in ways.items()
    }


def table(scores: dict[str, dict[int, float]]) -> str:
    rows = [["Ranked by", *(f"First {picks}" for picks in _PICKS)], ["---"] * (1 + len(_PICKS))]
    rows += [
        [name, *(f"{score:.3f}" for score in found.values())] for name, found in scores.items()
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
