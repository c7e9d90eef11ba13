"""Chooses the axis that the lanes of a vector run along, and the instruction that adds terms."""

from collections.abc import Sequence

import numpy as np

from tilewright.cost_model.cpu.instructions import MAX_SHUFFLED_STRIDE
from tilewright.cost_model.cpu.tilings import Tilings
from tilewright.cost_model.loop_nest import at_axis
from tilewright.programs import ir
from tilewright.targets.cpu.micro_kernels import dot_instructions
from tilewright.targets.cpu.passes.vectors.dot_factors import narrow_factors

from ...base import Knob
from ...staged_space import KnobReader
from .base import Context, Rule


class InstructionsRule(Rule):
    def __init__(self, context: Context, number: int) -> None:
        super().__init__(context, number)
        stage, narrow = self.stage, narrow_factors(self.stage.body) or []
        usable = (
            dot_instructions([factor.dtype for factor in narrow], context.isa) if narrow else []
        )
        last = stage.reduction_axes[-1] if stage.reduction_axes else None
        dot = next((x for x in usable if last is not None and x.terms <= stage.extents[last]), None)
        packable = [f.operands[0] for f in stage.factors if f.is_packable]
        are_loads = all(isinstance(factor.value, ir.Load) for factor in narrow)
        self._packed_dot = (
            dot if packable == [0, 1] and len(stage.operands) == 3 and are_loads else None
        )
        """The instruction for lanes along a spatial axis, whose operands are packed for it."""
        self._lane_terms = np.ones(len(stage.extents), np.int64)
        """For lanes along each axis, the terms that each lane takes straight from the operands."""
        for axis in stage.reduction_axes if dot else ():
            strides = [
                int(operand.strides[axis]) for operand in stage.operands if operand.uses[axis]
            ]
            self._lane_terms[axis] = dot.terms if dot and strides == [1, 1] else 1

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
        return sum(1 if s > MAX_SHUFFLED_STRIDE else 0.01 * (s > 1) for s in strides)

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
        dot = self._packed_dot
        tilings.dot_length = np.where(is_spatial, dot.terms if dot else 1, 1)
        tilings.lane_terms = at_axis(self._lane_terms, tilings.vector_axis, 1)
        for n, factor in enumerate(stage.factors):
            # A constant is read from memory in every call, so it stays as small as it is.
            if stage.operands[factor.operands[0]].is_constant:
                continue
            if dot is None and factor.dtype in ("float16", "bfloat16"):
                tilings.packed_types[n] = "float32"
            elif dot is not None and dot.operands[0] == "int16" != factor.dtype:
                tilings.packed_types[n] = "int16"
