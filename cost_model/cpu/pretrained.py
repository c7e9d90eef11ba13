"""A model that outlasts one run: it corrects the analytic time of each CPU stage.

Its features are shares of that time, or are relative to the machine's vectors, registers and
caches, so that what it learned carries over to other programs, shapes and CPUs.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xgboost

from tilewright.programs.errors import Error
from tilewright.programs.files import too_new, write_whole

from ..loop_nest import Array
from .features import Features

FORMAT_VERSION = 1
_ROUNDS = 500
_PARAMETERS = {
    "max_depth": 4,
    "eta": 0.06,
    "min_child_weight": 10,
    "lambda": 3,
    "colsample_bytree": 0.6,
    "base_score": 0,
    "seed": 0,
}


@dataclass(frozen=True)
class Stages:
    """The stages of some candidates, one in each row."""

    features: Features
    cycles: Array
    """By the analytic estimate."""
    owners: Array
    """The candidate of each row."""

    @classmethod
    def joined(cls, parts: Sequence["Stages"]) -> "Stages":
        features = {
            name: np.concatenate([p.features[name] for p in parts]) for name in parts[0].features
        }
        return cls(
            features,
            *(np.concatenate([getattr(p, f) for p in parts]) for f in ("cycles", "owners")),
        )

    def matrix(self, names: Sequence[str]) -> Array:
        """A feature that this release no longer has counts as missing."""
        missing = np.full(len(self.cycles), np.nan)
        return np.array([self.features.get(name, missing) for name in names], np.float32).T.copy()


class Model:
    def __init__(self, trees: Any) -> None:
        self._trees, self._names = trees, json.loads(trees.attr("features"))
        # More threads would spin after each call, and disturb the timing that follows.
        trees.set_param("nthread", 1)

    def corrected(self, stages: Stages) -> Array:
        """The cycles of each stage."""
        # Most candidates of a generation differ from another in some other stage alone.
        matrix = stages.matrix(self._names)
        rows = matrix.view(f"V{matrix.itemsize * len(self._names)}").ravel()
        _, firsts, places = np.unique(rows, return_index=True, return_inverse=True)
        margins = self._trees.inplace_predict(matrix[firsts], predict_type="margin")
        return np.asarray(stages.cycles * np.exp(margins[places]))

    @classmethod
    def trained(cls, stages: Stages, latencies: Array, pools: Array) -> "Model":
        """Only the times within one pool are compared: those of one program on one machine.

        A candidate's time is the sum of its stages', so each gets its share of the error. Fast
        candidates count most, since the search has to tell those apart.
        """
        best = np.full(pools.max() + 1, np.inf)
        np.minimum.at(best, pools, latencies)
        weights, owners = (best[pools] / latencies) ** 0.75, stages.owners

        def objective(margins: Array, _: Any) -> tuple[Array, Array]:
            each = stages.cycles * np.exp(margins)
            totals = np.bincount(owners, each, len(latencies)) + 1
            errors = np.log(totals / latencies)
            errors -= (np.bincount(pools, errors * weights) / np.bincount(pools, weights))[pools]
            shares = each / totals[owners] * weights[owners]
            return np.clip(errors, -0.5, 0.5)[owners] * shares, shares

        names = list(stages.features)
        trees = xgboost.train(
            _PARAMETERS, xgboost.DMatrix(stages.matrix(names)), _ROUNDS, obj=objective
        )
        trees.set_attr(tilewright=str(FORMAT_VERSION), features=json.dumps(names))
        return cls(trees)

    def write(self, path: Path) -> None:
        write_whole({path: self._trees.save_raw("ubj")})

    @classmethod
    def read(cls, path: Path) -> "Model":
        try:
            trees = xgboost.Booster(model_file=bytearray(path.read_bytes() or b"?"))
            version = int(trees.attr("tilewright"))
        except OSError as error:
            raise Error(f"the model {path} cannot be read: {error.strerror}.") from None
        except (ValueError, TypeError):
            raise Error(f"{path} is damaged, or is no Tilewright model.") from None
        if version > FORMAT_VERSION:
            raise Error(too_new(f"the model {path}", version, FORMAT_VERSION))
        return cls(trees)
