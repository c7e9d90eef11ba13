"""The base of the CPU and GPU spaces.

The first knob picks a structure (see ``structures.py``), and each stage of that structure has knobs
of its own. A candidate ignores the knobs of the other structures.
"""

import copy
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple, Self, TypeAlias

import numpy as np

from tilewright.cost_model.loop_nest import Features
from tilewright.programs.dtypes import Array

from .base import Knob, Space
from .descent import STARTING_COUNT, Descent, StageTimes, race
from .stages import Stage
from .structures import Structure

_MAX_DESCRIBED_STAGES = 4
_MAX_KEPT_DESCRIPTIONS = 10_000
_SEEDS = 200
_CYCLES_OF_A_CALL = 5000.0
"""With this added, the tiniest sizes do not seem to deserve a schedule of their own."""
_MAX_PROMISING_STRUCTURES, _PROMISING_MARGIN = 5, 2.0

KnobReader: TypeAlias = Callable[[str, int], Array]
"""``knob(name, default)`` returns each candidate's value, or the default if there is no such knob.
A value that is a string is returned as its index among the knob's values."""


class DescribedStages(NamedTuple):
    features: list[Features]
    times: StageTimes
    key_columns: Callable[[], list[Array]]
    """Returns columns of integers that are equal for candidates with the same schedule."""


class _Description(NamedTuple):
    features: Array
    time: float
    key: bytes
    family: bytes


class StagedSpace(Space):
    """A space of structures and stages. In its methods, ``number`` is a structure's index."""

    _TRENDS: ClassVar[Mapping[str, int]]
    _FAMILY_FEATURES: ClassVar[Sequence[str]]
    """A family is the candidates that share a structure and these features of its largest stage."""

    def __init__(self, structures: Sequence[Structure]) -> None:
        self._structures = structures
        self._promising = list(range(len(structures)))
        self._sizes: Mapping[str, int] | None = None
        """For a symbolic program, the sizes at which candidates are described."""
        self._block_numbers: dict[str, int] = {}
        self._family_columns: list[int] = []
        self._descriptions: dict[bytes, _Description] = {}
        """By vector. The search asks about the same ones many times."""
        first = Knob("structure", tuple(structure.name for structure in structures))
        # Structures share a column where their knobs are equal.
        columns = {first: 0}
        self._columns: list[dict[str, int]] = []
        """For each structure, the column of the vector that holds each of its knobs."""
        for number, structure in enumerate(structures):
            knobs = [
                replace(knob, name=self._prefix(stage.block) + knob.name)
                for n, stage in enumerate(structure.stages)
                for knob in self._stage_knobs(number, n)
            ]
            self._columns.append(
                {k.name: columns.setdefault(k, len(columns)) for k in (first, *knobs)}
            )
        self.knobs = list(columns)
        self._value_tables = [
            np.array([n if isinstance(v, str) else v for n, v in enumerate(knob.values)])
            for knob in self.knobs
        ]
        # Describing one candidate of the longest structure fixes the width of the feature matrix.
        longest = np.argmax([len(structure.stages) for structure in structures])
        self.describe(np.where(np.arange(len(self.knobs)) == 0, longest, 0)[None])

    @abstractmethod
    def _stage_knobs(self, number: int, stage: int) -> Sequence[Knob]:
        """Returns the knobs of one stage of a structure."""

    def _sized(self, stage: Stage) -> Stage:
        return stage if self._sizes is None else stage.at(self._sizes)

    def _describing_at(self, sizes: Mapping[str, int] | None) -> Self:
        other = copy.copy(self)
        other._sizes, other._descriptions = sizes, {}
        return other

    def at(self, sizes: Mapping[str, int]) -> Self:
        other = self._describing_at(sizes)
        other._promising = list(range(len(self._structures)))
        other._structures = [
            replace(own, stages=tuple(replace(stage, focus=sizes) for stage in own.stages))
            for own in self._structures
        ]
        return other

    def estimates_at(self, vectors: Array, sizes: Mapping[str, int]) -> Array:
        other, times = self._describing_at(sizes), np.full(len(vectors), _CYCLES_OF_A_CALL)
        for number, rows in self._by_structure(vectors):
            times[rows] += other._describe_stages(number, vectors[rows]).times.times.sum(axis=0)
        return times

    def _columns_in_use(self, first: int) -> Mapping[str, int]:
        return self._columns[first]

    @abstractmethod
    def _describe_stages(self, number: int, vectors: Array) -> DescribedStages:
        """Describes candidates that all have one structure."""

    def _prefix(self, block: str) -> str:
        """Returns the prefix of a block's knobs.

        It holds the block's number and not its name, so that records also serve a program whose
        blocks are named differently.
        """
        return f"block {self._block_numbers.setdefault(block, len(self._block_numbers))}: "

    def _knob_reader(self, number: int, vectors: Array, block: str) -> KnobReader:
        """Returns a reader of the knobs of one stage of a structure."""
        prefix = self._prefix(block)

        def knob(name: str, default: int) -> Array:
            if (column := self._columns[number].get(prefix + name)) is None:
                return np.full(len(vectors), default)
            return self._value_tables[column][vectors[:, column]]

        return knob

    def _by_structure(self, vectors: Array) -> Iterator[tuple[int, Array]]:
        """Yields the number of each structure that occurs, and the rows that choose it."""
        for number in np.unique(vectors[:, 0]).tolist():
            yield number, np.flatnonzero(vectors[:, 0] == number)

    def sample(self, rng: np.random.Generator, count: int) -> Array:
        vectors = super().sample(rng, count)
        vectors[:, 0] = rng.choice(self._promising, count)
        return vectors

    def _descent(self, number: int, rng: np.random.Generator) -> Descent:
        start, columns = self.sample(rng, STARTING_COUNT), self._columns[number]
        start[:, 0] = number
        prefixes = (self._prefix(stage.block) for stage in self._structures[number].stages)
        owned = [[n for name, n in columns.items() if name.startswith(p)] for p in prefixes]
        return Descent(start, owned, self.sizes, lambda v: self._describe_stages(number, v).times)

    def seeds(self, rng: np.random.Generator) -> list[Array]:
        """From here on, random candidates have only the structures of the seeds."""
        descents = [self._descent(number, rng) for number in range(len(self._structures))]
        race(descents, rng)
        times = np.array([descent.totals.min() for descent in descents])
        order = np.argsort(times, kind="stable")[:_MAX_PROMISING_STRUCTURES].tolist()
        self._promising = [n for n in order if times[n] <= _PROMISING_MARGIN * times.min()]
        kept = (descents[number] for number in self._promising)
        # Many vectors stand for one schedule, and so have the same estimate.
        return [d.vectors[np.unique(d.totals, return_index=True)[1][:_SEEDS]] for d in kept]

    def _add_descriptions(self, number: int, vectors: Array) -> None:
        described, stages = self._describe_stages(number, vectors), self._structures[number].stages
        work = [math.prod((*s.extents, *s.outer_extents, s.work.operations)) for s in stages]
        largest = np.argsort(np.negative(work), kind="stable")[:_MAX_DESCRIBED_STAGES]
        names = [name for n in largest for name in described.features[n]]
        if len(names) + 1 > len(self.trends):
            self.trends = [0, *(self._TRENDS.get(name, 0) for name in names)]
            self._family_columns = [1 + names.index(f) for f in self._FAMILY_FEATURES if names]
        matrix = np.full((len(self.trends), len(vectors)), np.nan, np.float32)
        columns = (column for n in largest for column in described.features[n].values())
        matrix[: len(names) + 1] = [vectors[:, 0], *columns]
        keys = np.column_stack([vectors[:, 0], *described.key_columns()]).astype(np.int32)
        rows = matrix.T.copy()
        families, estimates = rows[:, [0, *self._family_columns]], described.times.times.sum(axis=0)
        for n, vector in enumerate(vectors):
            own = _Description(rows[n], 1 + estimates[n], keys[n].tobytes(), families[n].tobytes())
            self._descriptions[vector.tobytes()] = own

    def _described(self, vectors: Array) -> list[_Description]:
        if len(self._descriptions) > _MAX_KEPT_DESCRIPTIONS:
            self._descriptions.clear()
        keys = [vector.tobytes() for vector in vectors]
        new = vectors[[n for n, key in enumerate(keys) if key not in self._descriptions]]
        for number, rows in self._by_structure(new) if len(new) else ():
            self._add_descriptions(number, new[rows])
        return [self._descriptions[key] for key in keys]

    def schedule_keys(self, vectors: Array) -> list[bytes]:
        return [own.key for own in self._described(vectors)]

    def family_keys(self, vectors: Array) -> list[bytes]:
        return [own.family for own in self._described(vectors)]

    def describe(self, vectors: Array) -> tuple[Array, Array]:
        found = self._described(vectors)
        return np.array([own.features for own in found]), np.array([own.time for own in found])
