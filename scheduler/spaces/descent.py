"""Finds the candidates that a space's own estimate ranks first, in few calls of that estimate.

A program's time is the sum of its stages' times. So one batch of mutants tries new knobs for all
the stages at once, and each stage keeps the best that it saw. Evolution, which sees only the sum,
needs many more generations for the same.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.programs.dtypes import Array

_CHAINS, _MUTANTS = 6, 64
"""Each structure starts from this many candidates, and a round tries this many changes to each."""
STARTING_COUNT = _CHAINS * _MUTANTS
_MARGINS = (4, 2, 1.5, 1.25, 1.15, 1.1, 1.05, 1.02, 1)
"""For each round, how much slower than the best a structure may be and still take part."""
_KNOBS_CHANGED = 2.2
_PLAIN_FRACTION = 0.35


@dataclass(frozen=True)
class StageTimes:
    """Both arrays are ``[stage, candidate]``."""

    times: Array
    hosts: Array
    """The stage in whose loops each stage runs, which may be itself."""


def mutated(
    vectors: Array, rates: Array | float, fresh: Array, sizes: Array, rng: np.random.Generator
) -> Array:
    """Changes knobs at some rates, each to a nearby value or to its value in ``fresh``."""
    steps = np.array((-2, -1, -1, 1, 1, 2))[rng.integers(6, size=vectors.shape)]
    nearby, draws = np.clip(vectors + steps, 0, sizes - 1), rng.random(vectors.shape)
    return np.where(draws < rates, np.where(draws < rates / 2, nearby, fresh), vectors)


def _often_plain(vectors: Array, rng: np.random.Generator) -> Array:
    """Sets some knobs to their first value, such as one block or no unrolling.

    It is the best value far more often than any other, and many of the others mean the same.
    """
    return np.asarray(vectors * (rng.random(vectors.shape) >= _PLAIN_FRACTION))


class Descent:
    """The search within one structure."""

    def __init__(
        self,
        start: Array,
        stage_columns: Sequence[Sequence[int]],
        sizes: Array,
        estimate: Callable[[Array], StageTimes],
    ) -> None:
        """``start`` holds random candidates, and ``stage_columns`` the knobs of each stage."""
        self._sizes, self._estimate = sizes, estimate
        self._owned = np.zeros((len(stage_columns), len(sizes)), bool)
        for owned, columns in zip(self._owned, stage_columns, strict=True):
            owned[list(columns)] = sizes[list(columns)] > 1
        self.vectors, self.totals = start[:0], np.zeros(0)
        """All the candidates that it has estimated."""
        found = self._estimated(start)
        best = np.argmin(found.times.sum(axis=0).reshape(_CHAINS, -1), axis=1)
        best += np.arange(_CHAINS) * (len(start) // _CHAINS)
        self._parents, self._hosts = start[best], found.hosts[:, best]
        self._fallbacks = self._parents.copy()

    def _estimated(self, vectors: Array) -> StageTimes:
        found = self._estimate(vectors)
        self.vectors = np.concatenate([self.vectors, vectors])
        self.totals = np.concatenate([self.totals, found.times.sum(axis=0)])
        return found

    def improve(self, rng: np.random.Generator) -> None:
        stages = np.arange(len(self._owned))
        is_guest = np.repeat(self._hosts != stages[:, None], _MUTANTS, axis=1)
        # A host's knobs change its guests' times, so a mutant changes either hosts or guests.
        changes_guests = is_guest.any(axis=0) & (np.arange(is_guest.shape[1]) % 2 == 0)
        rates = (
            self._owned * np.minimum(_KNOBS_CHANGED / self._owned.sum(axis=1).clip(1), 0.5)[:, None]
        )
        parents = np.repeat(self._parents, _MUTANTS, axis=0)
        fresh = _often_plain(rng.integers(0, self._sizes, parents.shape), rng)
        vectors = mutated(parents, (is_guest == changes_guests).T @ rates, fresh, self._sizes, rng)
        vectors[::_MUTANTS], vectors[1::_MUTANTS] = self._parents, self._fallbacks
        found = self._estimated(vectors)
        for chain in range(_CHAINS):
            rows = slice(chain * _MUTANTS, (chain + 1) * _MUTANTS)
            own = StageTimes(found.times[:, rows], found.hosts[:, rows])
            self._recombine(chain, vectors[rows], own, changes_guests[rows])

    def _recombine(
        self, chain: int, vectors: Array, found: StageTimes, changes_guests: Array
    ) -> None:
        """Makes a chain's next parent from its mutants, of which the first two are unchanged."""
        totals, hosts = found.times.sum(axis=0), found.hosts[:, 0]
        combined, expected = vectors[0].copy(), totals[0]
        for stage, host in enumerate(hosts):
            members = hosts == stage if host == stage else np.arange(len(hosts)) == stage
            is_alike = ((found.hosts == host) == (hosts == host)[:, None]).all(axis=0)
            is_alike &= changes_guests == (host != stage)
            is_alike[1] = False
            times = found.times[members].sum(axis=0)
            best = np.argmin(np.where(is_alike, times, np.inf))
            if is_alike[best] and times[best] < times[0]:
                combined[self._owned[stage]] = vectors[best, self._owned[stage]]
                expected -= times[0] - times[best]
        best = np.argmin(totals)
        # Changes that were each good alone may be bad together. The next round then goes back.
        is_combined = expected < totals[best] and totals[0] <= 1.05 * totals[1]
        self._parents[chain], self._fallbacks[chain] = (
            combined if is_combined else vectors[best],
            vectors[best],
        )
        self._hosts[:, chain] = hosts if is_combined else found.hosts[:, best]


def race(descents: Sequence[Descent], rng: np.random.Generator) -> None:
    """Improves the structures in rounds, and drops those that fall behind."""
    for margin in _MARGINS:
        limit = margin * min(descent.totals.min() for descent in descents)
        for descent in descents:
            if descent.totals.min() <= limit:
                descent.improve(rng)
