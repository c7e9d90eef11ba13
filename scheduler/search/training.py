"""Training a cost model on a database's trials, and scoring how well it ranks them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright.cost_model.cpu.pretrained import PretrainedModel, StageFeatures
from tilewright.cost_model.gpu.pretrained import GpuModel
from tilewright.cost_model.loop_nest import Features
from tilewright.programs.dtypes import Array
from tilewright.programs.errors import Error, TargetError
from tilewright.programs.files import FileName, JsonObject, cause_of
from tilewright.programs.program import Program
from tilewright.targets.cpu.target import CpuTarget
from tilewright.targets.spirv.target import VulkanTarget

from ..records.database import Database
from ..records.stored_programs import load_programs
from ..spaces.cpu.space import CpuSpace
from ..spaces.gpu.space import GpuSpace

_MIN_TRIALS = 8
_PICKS = (1, 5)
"""A ranking is scored by the best latency among its first so many candidates."""
Model = PretrainedModel | GpuModel
_Timing = tuple[JsonObject, float]
"""A trial's decisions and its latency."""


@dataclass(frozen=True)
class TrialSet:
    """The timed candidates of one program on one machine."""

    stages: StageFeatures
    latencies: Array
    described: Sequence[Features]
    """What the analytic estimate was made from."""

    @classmethod
    def of(cls, program: Program, machine: str, trials: Iterable[_Timing]) -> "TrialSet | None":
        """Returns the set for some trials, or None if there are too few or they have no features.

        Trials whose decisions are not in the current search space are left out.
        """
        space = CpuSpace(program, CpuTarget.from_record(machine), model_source=lambda: None)
        space = space.at(program.focus) if program.focus else space
        known = [(v, t) for decisions, t in trials if (v := space.vector_of(decisions)) is not None]
        if len(known) < _MIN_TRIALS:
            return None
        vectors, latencies = map(np.array, zip(*known, strict=True))
        if not (described := space.described_stages(vectors)):
            return None
        stages, rows = zip(*described, strict=True)
        return cls(StageFeatures.of(stages, rows), latencies, stages)

    @classmethod
    def on_vulkan(
        cls, program: Program, target: VulkanTarget, trials: Iterable[_Timing]
    ) -> "TrialSet | None":
        """Like ``of``. A record does not hold its device's profile, so the target is given."""
        space = GpuSpace(program, target, model_source=lambda _: None)
        space = space.at(program.focus) if program.focus else space
        known = [(v, t) for decisions, t in trials if (v := space.vector_of(decisions)) is not None]
        if len(known) < _MIN_TRIALS:
            return None
        vectors, latencies = map(np.array, zip(*known, strict=True))
        stages = space.described_stages(vectors)
        return cls(StageFeatures.concatenate(stages), latencies, ()) if stages else None

    def estimates(self, model: Model | None) -> Array:
        """Returns each candidate's cycles as the model predicts them, or else the analytic
        estimate.
        """
        cycles = self.stages.cycles if model is None else model.corrected_cycles(self.stages)
        return np.bincount(self.stages.candidate_indices, cycles, len(self.latencies))


def timings_in(
    database: Database, space: str = CpuSpace.name
) -> Iterator[tuple[Program, str, list[_Timing]]]:
    """Yields each program on each machine, with the decisions and latency of its timed trials."""
    # All is read first, since a tuner cannot write while a query is open, and features take long.
    timings = defaultdict[tuple[str, str], list[_Timing]](list)
    with database.transaction(writes=False):
        stored = {row["key"]: row for row in database.select("programs")}
        query = "WHERE space = ? AND latency IS NOT NULL ORDER BY id"
        for row in database.select("trials", query, space):
            timings[row["program"], row["machine"]].append((row["decisions"], row["latency"]))
    keys = {key for key, _ in timings}
    if not keys <= stored.keys():
        database.report_damage("trials", "belongs to no known program")
    programs = load_programs(database, (row for key, row in stored.items() if key in keys))
    for (key, machine), trials in sorted(timings.items()):
        try:
            if space == CpuSpace.name:
                CpuTarget.from_record(machine)
        except TargetError as error:
            database.report_damage("trials", f"has a bad machine ({cause_of(error)})")
            continue
        if key in programs:
            yield programs[key], machine, trials


def trial_sets_in(db: FileName | None, target: VulkanTarget | None = None) -> list[TrialSet]:
    """Returns the sets of trials in a database that are large enough. Raises if there are none.

    They are those on a Vulkan target's device, or else those on any CPU.
    """
    with Database(db, writes=False) as database:
        if target is None:
            trial_sets = [TrialSet.of(*recorded) for recorded in timings_in(database)]
        else:
            own = (x for x in timings_in(database, GpuSpace.name) if x[1] == target.machine)
            trial_sets = [TrialSet.on_vulkan(program, target, trials) for program, _, trials in own]
        if not any(trial_sets):
            raise Error(
                f"the database {database.path} has no program with {_MIN_TRIALS} or more timed "
                f"trials on {target.machine if target else 'a CPU'}. Tune some programs first."
            )
    return list(filter(None, trial_sets))


def joined(trial_sets: Sequence[TrialSet]) -> tuple[StageFeatures, Array, Array]:
    """Returns the stages and the latencies of all candidates, and the number of each one's set."""
    counts = [len(trials.latencies) for trials in trial_sets]
    stages = [
        replace(trials.stages, candidate_indices=trials.stages.candidate_indices + offset)
        for trials, offset in zip(trial_sets, np.cumsum([0, *counts]), strict=False)
    ]
    latencies = np.concatenate([trials.latencies for trials in trial_sets])
    return StageFeatures.concatenate(stages), latencies, np.repeat(range(len(counts)), counts)


def train(trial_sets: Sequence[TrialSet]) -> PretrainedModel:
    return PretrainedModel.trained(*joined(trial_sets))


def _model_score(trials: TrialSet, model: Model | None, picks: int) -> float:
    """Returns the best latency of all, divided by the best among the model's first ``picks``."""
    first = np.argsort(trials.estimates(model), kind="stable")[:picks]
    return float(trials.latencies.min() / trials.latencies[first].min())


def _random_score(trials: TrialSet, picks: int) -> float:
    """Returns the expected score of ``picks`` random candidates.

    Each candidate is weighted by the chance that it is the best of those picked.
    """
    ordered, count = np.sort(trials.latencies), len(trials.latencies)
    chances = [math.comb(count - 1 - n, picks - 1) / math.comb(count, picks) for n in range(count)]
    return float(ordered[0] / ordered @ chances)


def evaluate(trial_sets: Sequence[TrialSet], model: Model | None) -> dict[str, dict[int, float]]:
    """Returns the mean score of each way of ranking, by the number of picks.

    A score is the best latency of all, divided by the best among the picks. 1 is perfect.
    """
    scorers = {
        "model": lambda trials, picks: _model_score(trials, model, picks),
        "analytic estimate": lambda trials, picks: _model_score(trials, None, picks),
        "random picks": _random_score,
    }
    return {
        name: {picks: float(np.mean([score(s, picks) for s in trial_sets])) for picks in _PICKS}
        for name, score in scorers.items()
    }


def format_scores(scores: dict[str, dict[int, float]]) -> str:
    """Returns the result of :func:`evaluate` as a Markdown table."""
    rows = [["Ranked by", *(f"First {picks}" for picks in _PICKS)], ["---"] * (1 + len(_PICKS))]
    rows += [[name, *(f"{score:.3f}" for score in row.values())] for name, row in scores.items()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
