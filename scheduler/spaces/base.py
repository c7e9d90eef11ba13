"""The interface between the search and a space of schedules.

A candidate is a vector that holds, for each knob, the index of the chosen value.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tilewright.primitives.schedule import Schedule
from tilewright.programs.dtypes import Array
from tilewright.programs.files import JsonObject

KnobValue: TypeAlias = int | str
Decisions: TypeAlias = Mapping[str, Any]
"""The value of each knob by its name, as a trial records it."""


@dataclass(frozen=True)
class Knob:
    """One decision that the search makes, and the values that it can choose from."""

    name: str
    values: tuple[KnobValue, ...]
    """Mutation moves to adjacent values, so those should give similar schedules."""
    divided_extent: int | None = None
    """For a knob that counts blocks, the extent that they divide. It lets another shape reuse
    the size of the blocks instead of their number."""
    default: KnobValue | None = None
    """The value that trials stand for which were recorded before the knob existed."""


class Space(ABC):
    """The candidate schedules of one program on one target."""

    name: str | None
    """The name under which trials are recorded, so that a later run can turn them back into
    vectors. It is None if a later run could not tell what the decisions mean."""
    knobs: Sequence[Knob]
    trends: Sequence[int] = ()
    """For each feature, whether more of it is better (1), worse (-1), or not known to be (0)."""

    @property
    def sizes(self) -> Array:
        """The number of values of each knob."""
        return np.array([len(knob.values) for knob in self.knobs], dtype=np.int64)

    def at(self, sizes: Mapping[str, int]) -> "Space":
        """Returns the space of a symbolic program with tiles and estimates for some sizes."""
        return self

    def estimates_at(self, vectors: Array, sizes: Mapping[str, int]) -> Array | None:
        """Returns the estimated times of the same schedules at other sizes, if it has any."""
        return self.describe(vectors)[1]

    def constant_layouts(self, vectors: Array) -> list[Hashable]:
        """Returns keys that are equal for candidates which prepare the constants alike."""
        return [()] * len(vectors)

    def sample(self, rng: np.random.Generator, count: int) -> Array:
        """Returns ``count`` random candidates, one in each row."""
        return rng.integers(0, self.sizes, (count, len(self.knobs)))

    def seeds(self, rng: np.random.Generator) -> list[Array]:
        """Returns what its own estimate ranks first: for each promising design, a sorted array.

        The best design comes first. A space with no quicker way than evolution returns none.
        """
        return []

    def _columns_in_use(self, first: int) -> Mapping[str, int]:
        """Returns by name the columns that matter, given the value's index in the first column."""
        return {knob.name: column for column, knob in enumerate(self.knobs)}

    def decisions(self, vector: Array) -> JsonObject:
        """Returns a candidate's knob values by name, and the extents that block counts divide."""
        columns = self._columns_in_use(vector[0]).values() if self.knobs else ()
        chosen = {self.knobs[n].name: self.knobs[n].values[vector[n]] for n in columns}
        knobs = (self.knobs[n] for n in columns)
        return chosen | {f"{k.name} of": k.divided_extent for k in knobs if k.divided_extent}

    def _knobs_of(self, decisions: Decisions, fallback: Array) -> list[tuple[int, Knob]]:
        """Returns the columns and the knobs that matter for some decisions."""
        if not self.knobs:
            return []
        values, value = self.knobs[0].values, decisions.get(self.knobs[0].name)
        columns = self._columns_in_use(values.index(value) if value in values else fallback[0])
        return [(column, self.knobs[column]) for column in columns.values()]

    def closest_vector(self, decisions: Decisions, fallback: Array) -> Array:
        """Returns the vector closest to decisions that were made for another shape.

        A knob that the decisions do not settle takes its value from ``fallback``.
        """
        vector = fallback.copy()
        for n, knob in self._knobs_of(decisions, fallback):
            value, extent = decisions.get(knob.name), decisions.get(f"{knob.name} of")
            if knob.divided_extent and extent and value and value > 1:
                # Keep the size of the blocks, but do not turn an even count into an odd one,
                # because threads share an even count better.
                counts = np.array(knob.values)
                distances = np.abs(np.log(counts * extent / (value * knob.divided_extent)))
                vector[n] = np.argmin(distances + (counts % 2 > value % 2))
            elif value in knob.values:
                vector[n] = knob.values.index(value)
        return vector

    def vector_of(self, decisions: Decisions) -> Array | None:
        """Returns the vector for recorded decisions, or None if this space lacks one of them."""
        vector = np.zeros(len(self.knobs), np.int64)
        for n, knob in self._knobs_of(decisions, vector):
            if (value := decisions.get(knob.name, knob.default)) not in knob.values:
                return None
            vector[n] = knob.values.index(value)
        return vector

    @abstractmethod
    def schedule_keys(self, vectors: Array) -> list[bytes]:
        """Returns a key for each vector. Vectors that build the same schedule have equal keys."""

    def family_keys(self, vectors: Array) -> list[bytes]:
        """Returns a key for each vector that is equal among similar candidates.

        The search keeps candidates of several families, so that one design cannot crowd out the
        rest.
        """
        return self.schedule_keys(vectors)

    @abstractmethod
    def describe(self, vectors: Array) -> tuple[Array, Array | None]:
        """Returns the candidates' features, and analytic estimates of their times if it has any."""

    @abstractmethod
    def build(self, vector: Array) -> Schedule:
        """Returns a candidate's schedule. Raises ``ScheduleError`` if a step is refused."""
