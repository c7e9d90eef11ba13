"""The trained model that corrects the analytic time of GPU stages."""

import json
from pathlib import Path
from typing import Self

import numpy as np

from tilewright.programs.dtypes import Array
from tilewright.programs.errors import Error

from ..cpu.pretrained import PretrainedModel, StageFeatures

FEATURES_VERSION = 1
_ATTRIBUTE = "vulkan"
_ROUNDS, _TRIALS_OF_FULL_WEIGHT = 200, 1000
"""More than for the CPU, because a GPU's timings come in few sets, which are large and even."""


class GpuModel:
    """Trees that correct only the kinds of stage that they were trained on.

    Timings of products say nothing of a softmax, nor those of a software driver of a GPU.
    """

    def __init__(self, model: PretrainedModel) -> None:
        self._model, about = model, json.loads(model.attribute(_ATTRIBUTE) or "{}")
        if not about:
            raise Error("that model is for the CPU, and not for Vulkan.")
        self._kinds, self.is_software = about["kinds"], bool(about["is_software"])
        self.is_current = about["version"] == FEATURES_VERSION

    def corrected_cycles(self, stages: StageFeatures) -> Array:
        cycles, rows = stages.cycles.copy(), np.isin(stages.features["kind"], self._kinds)
        if rows.any():
            known = {name: column[rows] for name, column in stages.features.items()}
            cycles[rows] = self._model.corrected_cycles(StageFeatures(known, cycles[rows], rows))
        return cycles

    @classmethod
    def trained(
        cls, stages: StageFeatures, latencies: Array, sets: Array, is_software: bool
    ) -> Self:
        model = PretrainedModel.trained(stages, latencies, sets, _ROUNDS, _TRIALS_OF_FULL_WEIGHT)
        kinds = np.unique(stages.features["kind"]).astype(int).tolist()
        about = {"version": FEATURES_VERSION, "kinds": kinds, "is_software": is_software}
        model.set_attribute(_ATTRIBUTE, json.dumps(about))
        return cls(model)

    def write(self, path: Path) -> None:
        self._model.write(path)

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls(PretrainedModel.read(path))
