"""The evolutionary search, which chooses the candidates to measure.

A candidate is a vector with one index for each knob of a space. This module knows nothing of
targets, compilers or clocks.
"""

import math
from collections import Counter
from collections.abc import Container, Sequence

import numpy as np

from tilewright.cost_model.ranker import Ranker
from tilewright.programs.dtypes import Array
from tilewright.programs.files import JsonObject

from ..spaces.base import Space
from ..spaces.descent import mutated

_POPULATION = 384
_GENERATIONS = 6
"""How many are bred from random candidates. Seeds and earlier survivors need only one."""
_ELITE = 8
"""How many of the fastest measured candidates are bred into each new population."""
_PARENTS_PER_FAMILY = 8
_EXPLORED_FRACTION = 1 / 8
"""The fraction of each batch that is picked at random instead of by score."""
_MAX_SLOWDOWN_OF_A_SUGGESTION = 1.5
"""As estimated. Below this, a measurement at another shape is trusted more than the estimate."""
_MIN_TRIALS_TO_LEARN, _MAX_TRIALS_TO_LEARN = 4, 600


class EvolutionarySearch:
    """Breeds candidates under the cost model, proposes the best, and learns from their latencies.

    A family is a set of candidates that agree in their most important knobs. Early batches draw on
    many families, and later ones narrow to the best as the budget runs out.
    """

    def __init__(
        self, space: Space, seed: int, *, learns: bool = True, estimates: bool = True
    ) -> None:
        """``learns`` enables the online ranker, and ``estimates`` the space's own estimate.

        Benchmarks switch them off to measure what each adds.
        """
        self._space = space
        self._rng = np.random.default_rng(seed)
        self._learns, self._estimates = learns, estimates
        self._seen: set[bytes] = set()
        """The keys of all candidates that were proposed or observed."""
        self._index_of: dict[bytes, int] = {}
        """By key, each observed candidate's index in ``_vectors`` and ``_latencies``."""
        self._vectors: list[Array] = []
        self._latencies: list[float] = []
        self._ranker: Ranker | None = None
        self._survivors = np.zeros((0, len(space.knobs)), np.int64)
        """The best of the latest generation, from which the next evolution continues."""
        self._suggested: list[JsonObject] = []
        self._untried_designs: list[Array] = []
        """The best seed of each design but the first, until it is proposed."""

    def observe(self, vector: Array, latency: float | None) -> None:
        """Records a candidate's latency, or replaces an earlier one. None means that it failed."""
        self.observe_all([vector], [latency])

    def observe_all(self, vectors: Sequence[Array], latencies: Sequence[float | None]) -> None:
        keys = self._space.schedule_keys(np.array(vectors)) if vectors else []
        for key, vector, latency in zip(keys, vectors, latencies, strict=True):
            self._seen.add(key)
            index = self._index_of.setdefault(key, len(self._vectors))
            self._vectors[index : index + 1] = [vector]
            self._latencies[index : index + 1] = [math.inf if latency is None else latency]

    def suggest(self, decisions: JsonObject) -> None:
        """Puts the closest match to what won for another shape into the next batch."""
        self._suggested.append(decisions)

    def propose(self, count: int, progress: float = 0.0) -> list[Array]:
        """Returns up to ``count`` new candidates, best first, or none if the space is exhausted.

        ``progress`` is the fraction of the budget that has been spent, from 0 to 1.
        """
        self._train_ranker()
        chosen: list[Array] = []
        if self._suggested:
            self._take(chosen, self._suggestions_and_prediction(), count)
        if len(chosen) < count:
            ranked = self._evolve()
            explored = int(count * _EXPLORED_FRACTION + self._rng.random()) if self._vectors else 0
            unseen = self._distinct(ranked[: 3 * _POPULATION], self._seen)
            diverse = self._best_per_family(unseen, max(1, round(count * (0.25 + progress / 2))))
            distance = min(2, len(self._space.knobs))
            # The estimate errs most between designs, so each promising one is measured early.
            self._take(chosen, diverse, (count + 1) // 2, distance)
            while self._untried_designs and len(chosen) < count - explored:
                self._take(chosen, self._untried_designs.pop(0)[None], count)
            self._take(chosen, diverse, count - explored, distance)
            # The rest of the batch explores the better half at random.
            self._take(chosen, self._rng.permutation(ranked[: len(ranked) // 2]), count)
            self._take(chosen, ranked, count)
        return chosen

    def _suggestions_and_prediction(self) -> Array:
        """What won for another shape may not suit this one. If so, it follows the prediction."""
        prediction, suggested, self._suggested = self._evolve()[0], self._suggested, []
        closest = np.array([self._space.closest_vector(own, prediction) for own in suggested])
        if (estimates := self._describe(np.vstack([prediction, closest]))[1]) is None:
            return closest
        suits = estimates[1:] <= _MAX_SLOWDOWN_OF_A_SUGGESTION * estimates[0]
        return np.vstack([closest[suits], prediction, closest[~suits]])

    def best_estimated(self, count: int) -> Array:
        """Returns up to ``count`` distinct candidates, best first, with nothing measured."""
        return self._distinct(self._evolve()[:_POPULATION])[:count]

    def scores(self, vectors: Array) -> Array:
        """Returns a score for each candidate: higher if it should be faster, random if unknown."""
        noise = self._rng.random(len(vectors))
        if self._ranker is None and not self._estimates:
            return noise
        features, estimate = self._describe(vectors)
        if self._ranker is not None:
            return self._ranker.scores(features, estimate) + 1e-3 * noise
        return noise if estimate is None else -np.log(estimate)

    def _describe(self, vectors: Array) -> tuple[Array, Array | None]:
        """Returns the candidates' features, and their estimated times unless those are disabled."""
        features, estimate = self._space.describe(vectors)
        return features, estimate if self._estimates else None

    def _train_ranker(self) -> None:
        """Trains a new ranker on all latencies so far, once there are enough of them."""
        latencies = np.array(self._latencies)
        if self._learns and np.isfinite(latencies).sum() >= _MIN_TRIALS_TO_LEARN:
            seed = int(self._rng.integers(2**31))
            # Of a long history, it learns from the fastest and from a sample of the rest.
            order, half = np.argsort(latencies), _MAX_TRIALS_TO_LEARN // 2
            chosen = np.sort([*order[:half], *self._rng.permutation(order[half:])[:half]])
            described = self._describe(np.array(self._vectors)[chosen])
            self._ranker = Ranker(*described, latencies[chosen], self._space.trends, seed)

    def _elite(self) -> Array:
        order = np.argsort(self._latencies)[:_ELITE]
        best = [self._vectors[n] for n in order if math.isfinite(self._latencies[n])]
        return np.array(best, np.int64).reshape(len(best), len(self._space.knobs))

    def _evolve(self) -> Array:
        """Breeds some generations, and returns all the candidates in them, best first."""
        is_first = not len(self._survivors)
        seeds = self._space.seeds(self._rng) if is_first and self._estimates else []
        if seeds:
            self._survivors = np.concatenate(seeds)
            self._untried_designs = [design[0] for design in seeds[1:]]
        generations = _GENERATIONS if is_first and not seeds else 1
        # With no ranker, breeding is pointless if the scores are random, or the seeds are the best.
        if self._ranker is None and (seeds or not self._estimates):
            generations = 0
        random_count = _POPULATION if generations > 1 else _POPULATION // 3
        parts, elite = [self._survivors, self._space.sample(self._rng, random_count)], self._elite()
        if len(elite):
            parts.append(self._breed(elite))
        population = np.concatenate(parts)
        scores = self.scores(population)
        for _ in range(generations):
            best = self._distinct(population[np.argsort(-scores)[: 2 * _POPULATION]])
            self._survivors = self._best_per_family(best, _PARENTS_PER_FAMILY)[:_POPULATION]
            children = self._breed(self._survivors[: _POPULATION // 8])
            population = np.concatenate([population, children])
            scores = np.concatenate([scores, self.scores(children)])
        ranked = population[np.argsort(-scores)]
        if generations:
            self._survivors = np.concatenate([self._survivors, ranked[: _POPULATION // 8]])
        return ranked

    def _best_per_family(self, ranked: Array, limit: int) -> Array:
        """Keeps the first ``limit`` of each family, so that one cannot crowd out a better one."""
        counts: Counter[bytes] = Counter()
        kept = []
        for n, family in enumerate(self._space.family_keys(ranked) if len(ranked) else ()):
            counts[family] += 1
            kept += [n] * (counts[family] <= limit)
        return ranked[kept]

    def _distinct(self, vectors: Array, without: Container[bytes] = ()) -> Array:
        """Keeps the first vector for each schedule, except those whose key is in ``without``."""
        firsts = {
            key: n for n, key in reversed(list(enumerate(self._space.schedule_keys(vectors))))
        }
        return vectors[sorted(n for key, n in firsts.items() if key not in without)]

    def _breed(self, parents: Array) -> Array:
        """Returns children by crossover and mutation. The parents come sorted, best first.

        Better parents are picked more often. A mutated knob moves to a nearby value or is drawn
        anew.
        """
        rng, sizes = self._rng, self._space.sizes
        shape = (_POPULATION, len(sizes))
        mothers, fathers = parents[(rng.random((2, _POPULATION)) ** 2 * len(parents)).astype(int)]
        is_crossed = (rng.random((_POPULATION, 1)) < 0.3) & (rng.random(shape) < 0.5)
        children = np.where(is_crossed, fathers, mothers)
        rate = max(2 / max(len(sizes), 1), 0.04)
        return mutated(children, rate, self._space.sample(rng, _POPULATION), sizes, rng)

    def _take(self, chosen: list[Array], ranked: Array, count: int, min_distance: int = 0) -> None:
        """Appends unseen candidates to ``chosen``, in order, until it has ``count``.

        Each must differ from those already chosen in ``min_distance`` knobs, since measuring nearly
        equal candidates teaches the ranker little.
        """
        if len(chosen) >= count or not len(ranked):
            return
        for vector, key in zip(ranked, self._space.schedule_keys(ranked), strict=True):
            if key not in self._seen and all(
                (vector != other).sum() >= min_distance for other in chosen
            ):
                self._seen.add(key)
                chosen.append(vector)
                if len(chosen) == count:
                    return
