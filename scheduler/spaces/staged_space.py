"""What the built-in spaces share: the first knob picks a structure, and each stage has its own."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar, Generic, Protocol, TypeVar

import numpy as np

from tilewright.cost_model.cpu.features import Features
from tilewright.cost_model.loop_nest import Array

from .base import Knob, Space
from .stages import Stage
from .structures import Structure

_STAGES_IN_FEATURES = 4
_MOST_FAMILIES_KEPT = 20_000


class StageRules(Protocol):
    knobs: list[Knob]


_Rules = TypeVar("_Rules", bound=StageRules)


class StagedSpace(Space, Generic[_Rules]):
    _TRENDS: ClassVar[Mapping[str, int]]
    _FAMILY: ClassVar[Sequence[str]]
    """The features of the largest stage that, with the structure, make a family."""

    def __init__(self, structures: Sequence[Structure]) -> None:
        self._structures = structures
        self._numbers: dict[str, int] = {}
        self._family_columns = [0]
        self._families: dict[bytes, bytes] = {}
        """Those of the vectors last described, which the search asks for next."""
        self._rules = [
            [self._rules_for(s, stage, self._prefix(stage.block)) for stage in s.stages]
            for s in structures
        ]
        columns = {Knob("structure", tuple(structure.name for structure in structures)): 0}
        self._columns = [
            {
                knob.name: columns.setdefault(knob, len(columns))
                for knob in (
                    *(k for rules in self._rules[n] for k in rules.knobs),
                    *self._more_knobs(n),
                )
            }
            for n in range(len(structures))
        ]
        # Structures share a knob where it means the same; where it does not, it is numbered.
        names = [knob.name for knob in columns]
        self.knobs = [
            replace(knob, name=f"{knob.name} ({n})") if names.index(knob.name) < n else knob
            for n, knob in enumerate(columns)
        ]
        # A value that is a text stands for its place in the list.
        self._tables = [
            np.array([n if isinstance(v, str) else v for n, v in enumerate(knob.values)])
            for knob in self.knobs
        ]
        # One candidate of each structure settles how many features there are.
        self.describe(np.outer(range(len(structures)), np.arange(len(self.knobs)) == 0))

    @abstractmethod
    def _rules_for(self, structure: Structure, stage: Stage, prefix: str) -> _Rules:
        """A stage's knobs, whose names start with the prefix, and what they stand for."""

    def _more_knobs(self, number: int) -> list[Knob]:
        """Those of a structure as a whole."""
        return []

    @abstractmethod
    def _identity(self, number: int, vectors: Array) -> list[Array]:
        """Columns of integers that are equal for candidates with the same schedule."""

    @abstractmethod
    def _described(self, number: int, vectors: Array) -> tuple[list[Features], Array]:
        """The features of each stage of a structure, and the estimate of the whole."""

    def _prefix(self, block: str) -> str:
        """Knobs are named by position, so that records serve a program whose names differ."""
        return f"block {self._numbers.setdefault(block, len(self._numbers))}: "

    def _values(self, number: int, vectors: Array) -> Callable[[str], Array]:
        columns = self._columns[number]
        return lambda name: self._tables[columns[name]][vectors[:, columns[name]]]

    def _groups(self, vectors: Array) -> Iterator[tuple[int, Array]]:
        for number in np.unique(vectors[:, 0]).tolist():
            yield number, np.flatnonzero(vectors[:, 0] == number)

    def identify(self, vectors: Array) -> list[bytes]:
        keys = [b""] * len(vectors)
        for number, rows in self._groups(vectors):
            columns = [vectors[rows, 0], *self._identity(number, vectors[rows])]
            for row, key in zip(rows, np.column_stack(columns).astype(np.int32), strict=True):
                keys[row] = key.tobytes()
        return keys

    def families(self, vectors: Array) -> list[bytes]:
        keys = [vector.tobytes() for vector in vectors]
        if not all(key in self._families for key in keys):
            self.describe(vectors)
        return [self._families[key] for key in keys]

    def describe(self, vectors: Array) -> tuple[Array, Array]:
        estimate, parts = np.ones(len(vectors)), []
        for number, rows in self._groups(vectors):
            described, estimate[rows] = self._described(number, vectors[rows])
            work = [
                math.prod(s.extents) * s.work.operations for s in self._structures[number].stages
            ]
            largest = np.argsort(np.negative(work), kind="stable")[:_STAGES_IN_FEATURES]
            named = [entry for n in largest for entry in described[n].items()]
            value = self._values(number, vectors[rows])
            whole = sum(
                (value(k.name) * 2.0**n for n, k in enumerate(self._more_knobs(number))),
                np.zeros(len(rows)),
            )
            parts.append((rows, np.column_stack([vectors[rows, 0], whole, *(c for _, c in named)])))
            if len(named) + 2 > len(self.trends):
                self.trends = [0, 0, *(self._TRENDS.get(name, 0) for name, _ in named)]
                names = [name for name, _ in named]
                self._family_columns = [0, *(2 + names.index(f) for f in self._FAMILY if names)]
        matrix = np.full((len(vectors), len(self.trends)), np.nan, np.float32)
        for rows, part in parts:
            matrix[rows, : part.shape[1]] = part
        if len(self._families) > _MOST_FAMILIES_KEPT:
            self._families.clear()
        pairs = zip(vectors, matrix[:, self._family_columns], strict=True)
        self._families |= {vector.tobytes(): family.tobytes() for vector, family in pairs}
        return matrix, estimate
