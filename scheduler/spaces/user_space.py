"""A user's function ``schedule(sch)`` as a space: each decision that it samples is a knob."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewright.cost_model.loop_nest import Array
from tilewright.primitives.schedule import Schedule
from tilewright.programs.errors import ScheduleError
from tilewright.programs.program import Program

from .base import Knob, Space

_SURVEY_RUNS = 6


class UserSpace(Space):
    name = None

    def __init__(self, program: Program, function: Callable[[Schedule], Any]) -> None:
        self._start = Schedule(program)
        self._function = function
        self._options: list[Sequence[Any]] = []
        self._weights: list[Sequence[float] | None] = []
        # Which decisions a function takes, and among what, can depend on its earlier ones.
        rng = np.random.default_rng(0)
        for _ in range(_SURVEY_RUNS):
            try:
                self._run(lambda position, count: int(rng.integers(count)), survey=True)
            except ScheduleError:
                if not self._options:
                    raise
        self.knobs = [
            Knob(f"decision {n}", tuple(range(len(o)))) for n, o in enumerate(self._options)
        ]

    def _run(self, pick: Callable[[int, int], int], survey: bool = False) -> Schedule:
        sch, position = self._start.copy(), -1

        def choose(options: Sequence[Any], weights: Sequence[float] | None) -> int:
            nonlocal position
            position += 1
            if survey and position == len(self._options):
                self._options.append(options)
                self._weights.append(weights)
            elif survey and len(options) > len(self._options[position]):
                self._options[position], self._weights[position] = options, weights
            return pick(position, len(options))

        sch._chooser = choose
        returned = self._function(sch)
        return returned if isinstance(returned, Schedule) else sch

    def sample(self, rng: np.random.Generator, count: int) -> Array:
        vectors = super().sample(rng, count)
        for n, weights in enumerate(self._weights):
            if weights is not None:
                vectors[:, n] = rng.choice(len(weights), count, p=np.divide(weights, sum(weights)))
        return vectors

    def identify(self, vectors: Array) -> list[bytes]:
        return [vector.tobytes() for vector in vectors]

    def describe(self, vectors: Array) -> tuple[Array, None]:
        tables = [np.array(options, float).reshape(len(options), -1) for options in self._options]
        columns = [table[vectors[:, n]] for n, table in enumerate(tables)]
        return np.column_stack([np.zeros(len(vectors)), *columns]), None

    def build(self, vector: Array) -> Schedule:
        return self._run(
            lambda position, count: (
                int(vector[position % len(vector)]) % count if len(vector) else 0
            )
        )
