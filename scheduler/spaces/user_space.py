"""A user's function ``schedule(sch)`` as a space: each decision that it samples is a knob."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from tilewright.primitives.schedule import Schedule
from tilewright.programs.dtypes import Array
from tilewright.programs.errors import ScheduleError
from tilewright.programs.program import Program

from .base import Knob, Space

_DISCOVERY_RUNS = 6


class UserSpace(Space):
    """The schedules that a user's function can produce. The features are the sampled values."""

    name = None

    def __init__(self, program: Program, function: Callable[[Schedule], object]) -> None:
        self._unscheduled = Schedule(program)
        self._function = function
        self._choices: dict[int, tuple[Sequence[object], Sequence[float] | None]] = {}
        """The options and weights of each decision, by its position."""
        # A function's later decisions, and their options, can depend on its earlier ones. So it is
        # run several times at random, and each knob gets the longest list of options seen.
        rng = np.random.default_rng(0)
        for _ in range(_DISCOVERY_RUNS):
            try:
                self._run(lambda position, count: int(rng.integers(count)), discover=True)
            except ScheduleError:
                if not self._choices:
                    raise
        self.knobs = [
            Knob(f"decision {n}", tuple(range(len(o)))) for n, (o, _) in self._choices.items()
        ]

    def _run(self, pick: Callable[[int, int], int], discover: bool = False) -> Schedule:
        """Runs the function, and lets ``pick(position, option_count)`` make each decision.

        With ``discover``, it also records the options that each decision offers.
        """
        sch, positions = self._unscheduled.copy(), itertools.count()

        def choose(options: Sequence[object], weights: Sequence[float] | None) -> int:
            position = next(positions)
            known = self._choices.get(position)
            if discover and (known is None or len(options) > len(known[0])):
                self._choices[position] = options, weights
            return pick(position, len(options))

        sch._chooser = choose
        returned = self._function(sch)
        return returned if isinstance(returned, Schedule) else sch

    def sample(self, rng: np.random.Generator, count: int) -> Array:
        vectors = super().sample(rng, count)
        for n, (_, weights) in self._choices.items():
            if weights is not None:
                vectors[:, n] = rng.choice(len(weights), count, p=np.divide(weights, sum(weights)))
        return vectors

    def schedule_keys(self, vectors: Array) -> list[bytes]:
        return [vector.tobytes() for vector in vectors]

    def describe(self, vectors: Array) -> tuple[Array, None]:
        tables = [np.array(o, float).reshape(len(o), -1) for o, _ in self._choices.values()]
        columns = [table[vectors[:, n]] for n, table in enumerate(tables)]
        return np.column_stack([np.zeros(len(vectors)), *columns]), None

    def build(self, vector: Array) -> Schedule:
        # A run may meet more decisions than there are knobs, or fewer options, so indices wrap.
        indices = vector.tolist() or [0]
        return self._run(lambda position, count: indices[position % len(indices)] % count)
