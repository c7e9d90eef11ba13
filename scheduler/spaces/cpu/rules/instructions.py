"""Chooses the axis that the lanes of a vector run along, and the instruction that adds terms."""

from collections.abc import Sequence

import numpy as np

from tilewright.cost_model.cpu.tilings import Tilings
from tilewright.cost_model.loop_nest import at_axis
from tilewright.targets.cpu.passes.dot_products import PAIRS, narrow_factors, terms_per_instruction

from ...base import Knob
from ...staged_space import KnobReader
from .base import Context, Rule

_MAX_SHUFFLED_STRIDE = 4


class InstructionsRule(Rule):
    def __init__(self, context: Context, number: int) -> None:
        super().__init__(context, number)
        stage, self._dot_length = self.stage, 1
        self._packable = [f.operands[0] for f in stage.factors if f.is_packable]
        if self._packable == [0, 1] and len(stage.operands) == 3 and narrow_factors(stage.body):
            length = terms_per_instruction(stage.dtypes[:2], context.isa)
            if stage.reduction_axes and length <= stage.extents[stage.reduction_axes[-1]]:
                self._dot_length = length

    def _gathers(self, axis: int) -> float:
        """Counts the operands that would be gathered. One that can be shuffled counts less."""
        stage = self.stage
        # Packing makes an operand contiguous, and a reduction's result stays in registers.
        packed = {n for factor in stage.factors if factor.is_packable for n in factor.operands}
        strides = [
            abs(int(operand.strides[axis]))
            for n, operand in enumerate(stage.operands)
            if not (
                stage.reduction_axes
                and (n in packed or (operand.is_written and stage.reduces_in_lanes))
            )
        ]
        return sum(1 if s > _MAX_SHUFFLED_STRIDE else 0.01 * (s > 1) for s in strides)

    def knobs(self) -> list[Knob]:
        stage = self.stage
        axes = (
            stage.spatial_axes
            + stage.reduction_axes[0 if stage.commutes else -1 :] * stage.reduces_in_lanes
        )
        axes = [axis for axis in axes if 2 * stage.extents[axis] >= stage.lanes] or axes
        gathers = {axis: self._gathers(axis) for axis in axes}
        fewest = min(gathers.values(), default=1)
        # Where every axis gathers, scalar code may be as fast.
        chosen = [axis for axis in axes if gathers[axis] < int(fewest) + 1] + [-1] * (fewest >= 1)
        return [Knob("vector axis", tuple(chosen))]

    def decide(self, knob: KnobReader, tilings: Tilings, others: Sequence[Tilings]) -> None:
        stage, tilings.vector_axis = self.stage, knob("vector axis", -1)
        is_spatial = at_axis(stage.is_spatial, tilings.vector_axis, False)
        tilings.dot_length = np.where(is_spatial, self._dot_length, 1)
        for n, factor in enumerate(stage.factors):
            if (
                factor.dtype in ("float16", "bfloat16")
                and not stage.operands[factor.operands[0]].is_constant
            ):
                tilings.packed_types[n] = "float32"
            elif self._dot_length == PAIRS and factor.dtype != "int16":
                tilings.packed_types[n] = "int16"
