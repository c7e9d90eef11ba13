"""Choosing which candidates to measure. It knows nothing of targets, compilers or clocks."""

import math
from collections import Counter
from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from tilewright.cost_model.loop_nest import Array
from tilewright.cost_model.ranker import Ranker

from ..spaces.base import Space

_POPULATION = 384
_GENERATIONS = 6
_ELITE = 8
_PARENTS_PER_FAMILY = 8
_EXPLORED_SHARE = 1 / 8
_FEWEST_TO_LEARN_FROM = 4


class Search:
    """Evolution under the cost model, which narrows to the best families as the budget runs out."""

    def __init__(
        self, space: Space, seed: int, *, learns: bool = True, estimates: bool = True
    ) -> None:
        """Each part can be switched off, to measure what it adds."""
        self._space = space
        self._rng = np.random.default_rng(seed)
        self._learns, self._estimates = learns, estimates
        self._seen: set[bytes] = set()
        self._places: dict[bytes, int] = {}
        self._vectors: list[Array] = []
        self._latencies: list[float] = []
        self._ranker: Ranker | None = None
        self._survivors = np.zeros((0, len(space.knobs)), np.int64)
        self._suggested: list[Mapping[str, Any]] = []

    def observe(self, vector: Array, latency: float | None) -> None:
        """Note a candidate's latency, or a better figure for it. One that failed has none."""
        (key,) = self._space.identify(vector[None])
        self._seen.add(key)
        place = self._places.setdefault(key, len(self._vectors))
        self._vectors[place : place + 1] = [vector]
        self._latencies[place : place + 1] = [math.inf if latency is None else latency]

    def suggest(self, decisions: Mapping[str, Any]) -> None:
        """Propose, before anything else, what was best for another shape."""
        self._suggested.append(decisions)

    def propose(self, count: int, progress: float = 0.0) -> list[Array]:
        """New candidates, best first; none once the space is used up. Progress runs from 0 to 1."""
        self._learn()
        chosen: list[Array] = []
        if self._suggested:
            fallback, suggested, self._suggested = self._evolve()[0], self._suggested, []
            self._take(
                chosen, np.array([self._space.adapted(d, fallback) for d in suggested]), count
            )
        if len(chosen) < count:
            ranked = self._evolve()
            explored = int(count * _EXPLORED_SHARE + self._rng.random()) if self._vectors else 0
            fresh = self._distinct(ranked[: 3 * _POPULATION], self._seen)
            varied = self._varied(fresh, max(1, round(count * (0.25 + progress / 2))))
            self._take(
                chosen, varied, count - explored, least_distance=min(2, len(self._space.knobs))
            )
            self._take(chosen, self._rng.permutation(ranked[: len(ranked) // 2]), count)
            self._take(chosen, ranked, count)
        return chosen

    def scores(self, vectors: Array) -> Array:
        """Higher for candidates that should be faster; random where nothing is known."""
        noise = self._rng.random(len(vectors))
        if self._ranker is None and not self._estimates:
            return noise
        features, estimate = self._describe(vectors)
        if self._ranker is not None:
            return self._ranker.scores(features, estimate) + 1e-3 * noise
        return noise if estimate is None else -np.log(estimate)

    def _describe(self, vectors: Array) -> tuple[Array, Array | None]:
        features, estimate = self._space.describe(vectors)
        return features, estimate if self._estimates else None

    def _learn(self) -> None:
        latencies = np.array(self._latencies)
        if self._learns and np.isfinite(latencies).sum() >= _FEWEST_TO_LEARN_FROM:
            seed = int(self._rng.integers(2**31))
            described = self._describe(np.array(self._vectors))
            self._ranker = Ranker(*described, latencies, self._space.trends, seed)

    def _elite(self) -> Array:
        order = np.argsort(self._latencies)[:_ELITE]
        best = [self._vectors[n] for n in order if math.isfinite(self._latencies[n])]
        return np.array(best, np.int64).reshape(len(best), len(self._space.knobs))

    def _evolve(self) -> Array:
        """Every candidate that some generations of breeding meet, best first."""
        population, elite = self._space.sample(self._rng, _POPULATION), self._elite()
        if len(elite):
            population = np.concatenate([population, self._breed(elite)])
        is_guided = self._ranker is not None or self._estimates
        # The first breeding starts from nothing, and each knob takes some of it to settle.
        generations = _GENERATIONS + (not len(self._survivors)) * min(
            len(self._space.knobs) // 3, 16
        )
        population = np.concatenate([population, self._survivors])
        scores = self.scores(population)
        for _ in range(generations if is_guided else 0):
            best = self._distinct(population[np.argsort(-scores)[: 2 * _POPULATION]])
            self._survivors = self._varied(best, _PARENTS_PER_FAMILY)[: _POPULATION // 8]
            children = self._breed(self._survivors)
            population = np.concatenate([population, children])
            scores = np.concatenate([scores, self.scores(children)])
        return population[np.argsort(-scores)]

    def _varied(self, ranked: Array, most: int) -> Array:
        """The best few of each family. Left alone, one family would crowd out a better one."""
        counts: Counter[bytes] = Counter()
        kept = []
        for n, family in enumerate(self._space.families(ranked) if len(ranked) else ()):
            counts[family] += 1
            kept += [n] * (counts[family] <= most)
        return ranked[kept]

    def _distinct(self, vectors: Array, without: Container[bytes] = ()) -> Array:
        firsts = {key: n for n, key in reversed(list(enumerate(self._space.identify(vectors))))}
        return vectors[sorted(n for key, n in firsts.items() if key not in without)]

    def _breed(self, parents: Array) -> Array:
        """Children of parents that are sorted best first, with a knob or two changed."""
        rng, sizes = self._rng, self._space.sizes
        shape = (_POPULATION, len(sizes))
        mothers, fathers = parents[(rng.random((2, _POPULATION)) ** 2 * len(parents)).astype(int)]
        is_crossed = (rng.random((_POPULATION, 1)) < 0.3) & (rng.random(shape) < 0.5)
        children = np.where(is_crossed, fathers, mothers)
        stepped = np.clip(children + rng.choice((-2, -1, -1, 1, 1, 2), shape), 0, sizes - 1)
        changed = np.where(rng.random(shape) < 0.5, stepped, self._space.sample(rng, _POPULATION))
        rate = max(2 / max(len(sizes), 1), 0.08)
        return np.where(rng.random(shape) < rate, changed, children)

    def _take(
        self, chosen: list[Array], ranked: Array, count: int, least_distance: int = 0
    ) -> None:
        """Add unseen candidates in order, up to a count. Near twins would teach little."""
        if len(chosen) >= count or not len(ranked):
            return
        for vector, key in zip(ranked, self._space.identify(ranked), strict=True):
            if key not in self._seen and all(
                (vector != other).sum() >= least_distance for other in chosen
            ):
                self._seen.add(key)
                chosen.append(vector)
                if len(chosen) == count:
                    return
