"""The base of the CPU and GPU spaces.

The first knob picks a structure (see ``structures.py``), and each stage of that structure has knobs
of its own. A candidate ignores the knobs of the other structures.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar, Generic, Protocol, TypeAlias, TypeVar

import numpy as np

from tilewright.cost_model.loop_nest import Features
from tilewright.programs.dtypes import Array

from .base import Knob, Space
from .stages import Stage
from .structures import Structure

_MAX_DESCRIBED_STAGES = 4
_MAX_CACHED_FAMILIES = 20_000

KnobReader: TypeAlias = Callable[[str, int], Array]
"""``knob(name, default)`` returns each candidate's value, or the default if there is no such knob.
A value that is a string is returned as its index among the knob's values."""


class StageRules(Protocol):
    """A target's choices for one stage."""

    knobs: list[Knob]


_Rules = TypeVar("_Rules", bound=StageRules)


class StagedSpace(Space, Generic[_Rules]):
    """A space of structures and stages. In its methods, ``number`` is a structure's index."""

    _TRENDS: ClassVar[Mapping[str, int]]
    _FAMILY_FEATURES: ClassVar[Sequence[str]]
    """A family is the candidates that share a structure and these features of its largest stage."""

    def __init__(self, structures: Sequence[Structure]) -> None:
        self._structures = structures
        self._block_numbers: dict[str, int] = {}
        self._family_columns: list[int] = []
        self._family_cache: dict[bytes, bytes] = {}
        """The family keys of recently described vectors. The search asks for them next."""
        self._rules = [
            [self._rules_for(stage, self._prefix(stage.block)) for stage in s.stages]
            for s in structures
        ]
        columns = {Knob("structure", tuple(structure.name for structure in structures)): 0}
        self._columns: list[dict[str, int]] = []
        """For each structure, the column of the vector that holds each of its knobs."""
        for n, stages in enumerate(self._rules):
            knobs = [*(k for stage in stages for k in stage.knobs), *self._structure_knobs(n)]
            self._columns.append({k.name: columns.setdefault(k, len(columns)) for k in knobs})
        # Structures share a column where their knobs are equal. Different knobs with the same name
        # are told apart by the number of their column.
        names = [knob.name for knob in columns]
        self.knobs = [
            replace(knob, name=f"{knob.name} ({n})") if names.index(knob.name) < n else knob
            for n, knob in enumerate(columns)
        ]
        self._value_tables = [
            np.array([n if isinstance(v, str) else v for n, v in enumerate(knob.values)])
            for knob in self.knobs
        ]
        # Describing one candidate of each structure fixes the width of the feature matrix.
        self.describe(np.outer(range(len(structures)), np.arange(len(self.knobs)) == 0))

    @abstractmethod
    def _rules_for(self, stage: Stage, prefix: str) -> _Rules:
        """Returns a stage's choices. The names of its knobs start with ``prefix``."""

    def _structure_knobs(self, number: int) -> list[Knob]:
        """Returns the knobs of a structure that belong to none of its stages."""
        return []

    @abstractmethod
    def _key_columns(self, number: int, vectors: Array) -> list[Array]:
        """Returns columns of integers that are equal for candidates with the same schedule."""

    @abstractmethod
    def _describe_stages(self, number: int, vectors: Array) -> tuple[list[Features], Array]:
        """Returns the features of each stage, and the estimated time of the whole program."""

    def _prefix(self, block: str) -> str:
        """Returns the prefix of a block's knobs.

        It holds the block's number and not its name, so that records also serve a program whose
        blocks are named differently.
        """
        return f"block {self._block_numbers.setdefault(block, len(self._block_numbers))}: "

    def _knob_reader(self, number: int, vectors: Array, block: str | None = None) -> KnobReader:
        """Returns a reader of a structure's knobs. Given a block, it adds that block's prefix."""
        prefix = "" if block is None else self._prefix(block)

        def knob(name: str, default: int) -> Array:
            if (column := self._columns[number].get(prefix + name)) is None:
                return np.full(len(vectors), default)
            return self._value_tables[column][vectors[:, column]]

        return knob

    def _by_structure(self, vectors: Array) -> Iterator[tuple[int, Array]]:
        """Yields the number of each structure that occurs, and the rows that choose it."""
        for number in np.unique(vectors[:, 0]).tolist():
            yield number, np.flatnonzero(vectors[:, 0] == number)

    def schedule_keys(self, vectors: Array) -> list[bytes]:
        keys = [b""] * len(vectors)
        for number, rows in self._by_structure(vectors):
            columns = [vectors[rows, 0], *self._key_columns(number, vectors[rows])]
            for row, key in zip(rows, np.column_stack(columns).astype(np.int32), strict=True):
                keys[row] = key.tobytes()
        return keys

    def family_keys(self, vectors: Array) -> list[bytes]:
        keys = [vector.tobytes() for vector in vectors]
        if not all(key in self._family_cache for key in keys):
            self.describe(vectors)
        return [self._family_cache[key] for key in keys]

    def describe(self, vectors: Array) -> tuple[Array, Array]:
        estimate, parts = np.ones(len(vectors)), []
        for number, rows in self._by_structure(vectors):
            described, estimate[rows] = self._describe_stages(number, vectors[rows])
            stages = self._structures[number].stages
            work = [math.prod(stage.extents) * stage.work.operations for stage in stages]
            largest = np.argsort(np.negative(work), kind="stable")[:_MAX_DESCRIBED_STAGES]
            names = [name for n in largest for name in described[n]]
            # The first two features are the structure and, packed in one number, its own knobs.
            knob, packed = self._knob_reader(number, vectors[rows]), np.zeros(len(rows))
            for n, own in enumerate(self._structure_knobs(number)):
                packed += knob(own.name, 0) * 2.0**n
            columns = [column for n in largest for column in described[n].values()]
            parts.append((rows, np.column_stack([vectors[rows, 0], packed, *columns])))
            if len(names) + 2 > len(self.trends):
                self.trends = [0, 0, *(self._TRENDS.get(name, 0) for name in names)]
                self._family_columns = [2 + names.index(f) for f in self._FAMILY_FEATURES if names]
        matrix = np.full((len(vectors), len(self.trends)), np.nan, np.float32)
        for rows, part in parts:
            matrix[rows, : part.shape[1]] = part
        if len(self._family_cache) > _MAX_CACHED_FAMILIES:
            self._family_cache.clear()
        pairs = zip(vectors, matrix[:, [0, *self._family_columns]], strict=True)
        self._family_cache |= {vector.tobytes(): family.tobytes() for vector, family in pairs}
        return matrix, estimate
