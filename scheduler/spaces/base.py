"""What the search needs of a space. A candidate is a vector with one index for each knob."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.cost_model.loop_nest import Array
from tilewright.primitives.schedule import Schedule


@dataclass(frozen=True)
class Knob:
    name: str
    values: tuple[Any, ...]
    """Neighbours in this order should behave alike."""
    divides: int | None = None
    """The extent that it cuts into so many blocks. At another shape, they keep their size."""


class Space(ABC):
    name: str | None
    """Under this name, records of earlier runs can be read back as vectors."""
    knobs: Sequence[Knob]
    trends: Sequence[int] = ()
    """For each feature, whether more of it is better (1) or worse (-1), where that is known."""

    @property
    def sizes(self) -> Array:
        return np.array([len(knob.values) for knob in self.knobs], dtype=np.int64)

    def sample(self, rng: np.random.Generator, count: int) -> Array:
        return rng.integers(0, self.sizes, (count, len(self.knobs)))

    def decisions(self, vector: Array) -> dict[str, Any]:
        chosen = {k.name: k.values[index] for k, index in zip(self.knobs, vector, strict=True)}
        return chosen | {f"{knob.name} of": knob.divides for knob in self.knobs if knob.divides}

    def adapted(self, decisions: Mapping[str, Any], fallback: Array) -> Array:
        """The closest vector to the decisions that were taken for another shape."""
        vector = fallback.copy()
        for n, knob in enumerate(self.knobs):
            value, extent = decisions.get(knob.name), decisions.get(f"{knob.name} of")
            if knob.divides and extent and value and value > 1:
                # Threads need an even count more than blocks need their old size.
                counts = np.array(knob.values)
                misses = np.abs(np.log(counts * extent / (value * knob.divides)))
                vector[n] = np.argmin(misses + (counts % 2 > value % 2))
            elif value in knob.values:
                vector[n] = knob.values.index(value)
        return vector

    def vector_of(self, decisions: Mapping[str, Any]) -> Array | None:
        """The vector for recorded decisions, if this space still has them all."""
        if not all(decisions.get(knob.name) in knob.values for knob in self.knobs):
            return None
        return np.array([knob.values.index(decisions[knob.name]) for knob in self.knobs], np.int64)

    @abstractmethod
    def identify(self, vectors: Array) -> list[bytes]:
        """Equal for vectors that give the same schedule."""

    def families(self, vectors: Array) -> list[bytes]:
        """Equal for candidates that agree in what matters most. The search keeps several alive."""
        return self.identify(vectors)

    @abstractmethod
    def describe(self, vectors: Array) -> tuple[Array, Array | None]:
        """The features of candidates, and an analytic estimate of their time if there is one."""

    @abstractmethod
    def build(self, vector: Array) -> Schedule:
        """A candidate's schedule. Raises ``ScheduleError`` if it has none."""
