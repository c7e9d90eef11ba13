"""The pretrained model, which corrects the analytic time of each CPU stage.

Unlike the ranker, it is kept in a file between runs. Its features are fractions of the analytic
time, or are relative to the machine's vectors, registers and caches, so what it has learned carries
over to other programs, shapes and CPUs.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xgboost

from tilewright.programs.dtypes import Array
from tilewright.programs.errors import Error
from tilewright.programs.files import too_new_message, write_atomically

from ..loop_nest import Features
from . import analytic

FORMAT_VERSION = 2
_ROUNDS = 60
"""More fit the timings better, but the search then follows their noise to slow candidates."""
_TRIALS_OF_FULL_WEIGHT = 30
_SMALLEST_LEAF = 1 / 400
"""As a fraction of all weight, so that a small database can still teach something."""
_PARAMETERS = {
    "max_depth": 6,
    "eta": 0.06,
    "colsample_bytree": 0.3,
    "base_score": 0,
    "seed": 0,
}


def _joined(parts: Sequence[Features]) -> Features:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


@dataclass(frozen=True)
class StageFeatures:
    """The model's input: one row for each stage of each of some candidates."""

    features: Features
    cycles: Array
    """The analytic estimate of each row."""
    candidate_indices: Array
    """The index of the candidate to which each row belongs."""

    @classmethod
    def of(cls, stages: Sequence[Features], candidates: Sequence[Array]) -> "StageFeatures":
        """Takes the results of ``features.describe``, each with the indices of its candidates."""
        return cls(*analytic.estimate(_joined(stages)), np.concatenate(candidates))

    @classmethod
    def concatenate(cls, parts: Sequence["StageFeatures"]) -> "StageFeatures":
        cycles, owners = (
            np.concatenate([p.cycles for p in parts]),
            [p.candidate_indices for p in parts],
        )
        return cls(_joined([p.features for p in parts]), cycles, np.concatenate(owners))

    def matrix(self, names: Sequence[str]) -> Array:
        """Returns the named features as columns. One that is no longer computed is NaN."""
        missing = np.full(len(self.cycles), np.nan)
        return np.array([self.features.get(name, missing) for name in names], np.float32).T.copy()


def trial_weights(latencies: Array, sets: Array, full: int = _TRIALS_OF_FULL_WEIGHT) -> Array:
    """Fast candidates weigh most, because the search has to tell those apart.

    A large set, which a search has drawn from one corner, counts no more than a small one.
    """
    best, counts = np.full(sets.max() + 1, np.inf), np.bincount(sets)
    np.minimum.at(best, sets, latencies)
    return np.asarray((best[sets] / latencies) ** 0.75 * np.minimum(full / counts, 1)[sets])


class PretrainedModel:
    """Gradient-boosted trees that predict the log of a factor on each stage's analytic time."""

    def __init__(self, trees: xgboost.Booster) -> None:
        self._trees, self._feature_names = trees, json.loads(trees.attr("features"))
        self.is_current = int(trees.attr("tilewright")) == FORMAT_VERSION
        """Whether it was trained on today's features. An older model ranks poorly."""
        # XGBoost's extra threads would keep spinning after a call, and disturb the next timing.
        trees.set_param("nthread", 1)

    def attribute(self, name: str) -> str | None:
        return self._trees.attr(name)

    def set_attribute(self, name: str, text: str) -> None:
        self._trees.set_attr(**{name: text})

    def corrected_cycles(self, stages: StageFeatures) -> Array:
        """Returns the predicted cycles of each row."""
        # Candidates of one generation have many stages in common, so predict each row only once.
        matrix = stages.matrix(self._feature_names)
        rows = matrix.view(f"V{matrix.itemsize * len(self._feature_names)}").ravel()
        _, firsts, inverse = np.unique(rows, return_index=True, return_inverse=True)
        margins = self._trees.inplace_predict(matrix[firsts], predict_type="margin")
        return np.asarray(stages.cycles * np.exp(margins[inverse]))

    @classmethod
    def trained(
        cls,
        stages: StageFeatures,
        latencies: Array,
        sets: Array,
        rounds: int = _ROUNDS,
        trials_of_full_weight: int = _TRIALS_OF_FULL_WEIGHT,
    ) -> "PretrainedModel":
        """Trains a model on the measured latencies of candidates.

        ``sets`` holds the number of each candidate's trial set, which is one program on one
        machine. Only times within a set are compared. A candidate's time is the sum of its stages'
        times, so each stage takes its fraction of the error.
        """
        weights = trial_weights(latencies, sets, trials_of_full_weight)
        owners = stages.candidate_indices

        def objective(margins: Array, _: xgboost.DMatrix) -> tuple[Array, Array]:
            cycles = stages.cycles * np.exp(margins)
            totals = np.bincount(owners, cycles, len(latencies)) + 1
            errors = np.log(totals / latencies)
            # Only ranking matters, so the mean error of each trial set is ignored.
            errors -= (np.bincount(sets, errors * weights) / np.bincount(sets, weights))[sets]
            fractions = cycles / totals[owners] * weights[owners]
            return np.clip(errors, -0.5, 0.5)[owners] * fractions, fractions

        names = list(stages.features)
        smallest = _SMALLEST_LEAF * weights.sum()
        # A leaf is shrunk towards no correction, by half if it has the weight of one program.
        shrinking = 2 * smallest + _TRIALS_OF_FULL_WEIGHT
        parameters = _PARAMETERS | {"min_child_weight": smallest, "lambda": shrinking}
        trees = xgboost.train(
            parameters, xgboost.DMatrix(stages.matrix(names)), rounds, obj=objective
        )
        trees.set_attr(tilewright=str(FORMAT_VERSION), features=json.dumps(names))
        return cls(trees)

    def write(self, path: Path) -> None:
        write_atomically({path: self._trees.save_raw("ubj")})

    @classmethod
    def read(cls, path: Path) -> "PretrainedModel":
        try:
            trees = xgboost.Booster(model_file=bytearray(path.read_bytes() or b"?"))
            version = int(trees.attr("tilewright"))
        except OSError as error:
            raise Error(f"the model {path} cannot be read: {error.strerror}.") from None
        except (ValueError, TypeError):
            raise Error(f"{path} is damaged, or is not a Tilewright model.") from None
        if version > FORMAT_VERSION:
            raise Error(too_new_message(f"the model {path}", version, FORMAT_VERSION))
        return cls(trees)
