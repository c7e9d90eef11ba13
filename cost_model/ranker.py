"""Gradient-boosted trees that learn, during a run, to rank candidates by speed."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.programs.dtypes import Array

_ROUNDS = 60
_PRIOR_WEIGHT = 4.0
"""Scores start at ``-_PRIOR_WEIGHT * log(estimate)``, and the trees learn corrections to that."""
_PARAMETERS = {
    "objective": "rank:pairwise",
    "lambdarank_pair_method": "mean",
    "lambdarank_num_pair_per_sample": 16,
    "lambdarank_normalization": False,
    "max_depth": 2,
    "eta": 0.1,
    "min_child_weight": 0.1,
    "colsample_bytree": 0.3,
    "tree_method": "hist",
    "max_bin": 64,
    # XGBoost's extra threads would keep spinning after a call, and disturb the next timing.
    "nthread": 1,
}


def _xgboost_input(features: Array, estimate: Array | None) -> Any:
    import xgboost  # It takes a while, and a kernel from the cache has no need of it.

    prior = np.zeros(len(features)) if estimate is None else -_PRIOR_WEIGHT * np.log(estimate)
    columns = features if estimate is None else np.column_stack([features, prior])
    return xgboost.DMatrix(columns, base_margin=prior, nthread=1)


class Ranker:
    """A pairwise ranking model, trained on the trials measured so far."""

    def __init__(
        self,
        features: Array,
        estimate: Array | None,
        latencies: Array,
        trends: Sequence[int],
        seed: int,
    ) -> None:
        """Learn from measured candidates. A failed one has an infinite latency.

        ``trends`` has 1 for each feature of which more is never slower, -1 where it is never
        faster, and 0 for the rest. With few trials, that keeps the trees from fitting noise.
        """
        import xgboost

        measured = _xgboost_input(features, estimate)
        measured.set_label(np.nan_to_num(latencies.min() / latencies))
        measured.set_group([len(latencies)])
        constraints = (*trends, *[0] * measured.num_col())[: measured.num_col()]
        parameters = {**_PARAMETERS, "seed": seed, "monotone_constraints": constraints}
        self._trees = xgboost.train(parameters, measured, _ROUNDS)

    def scores(self, features: Array, estimate: Array | None) -> Array:
        """Returns a score for each candidate. A higher score predicts a faster kernel."""
        return np.asarray(
            self._trees.predict(_xgboost_input(features, estimate), output_margin=True)
        )
