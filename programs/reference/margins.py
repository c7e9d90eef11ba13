"""How far a kernel's results may be from the reference's, given an evaluation's error bounds."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from .. import ir
from ..dtypes import roundoff
from ..signature import Argument
from .evaluation import Evaluation
from .expectations import Expected


def expected_from(
    arguments: Sequence[Argument], result: Evaluation, tolerance: float | None, is_hard: bool
) -> dict[str, Expected]:
    """Returns the values and the margins of the arguments that are written."""
    expected = {}
    for argument in (argument for argument in arguments if argument.is_written):
        values, margin = result.values[argument.name], result.errors[argument.name]
        if tolerance is not None and ir.is_float(argument.dtype):
            sizes = np.nan_to_num(np.abs(values.astype(np.float64)), nan=0, posinf=0)
            allowed = tolerance * (1 + sizes)
            # The tolerance was chosen with tame data in mind, so on hard data it only widens.
            allowed = np.maximum(allowed, margin) if is_hard else allowed
            margin = np.where(np.isfinite(margin), allowed, margin)
        expected[argument.name] = Expected(argument.dtype, values, margin)
    return expected


def is_loose(name: str, expected: Expected, result: Evaluation) -> bool:
    """Whether most margins have grown so wide, over many operations, that anything passes."""
    if not ir.is_float(expected.dtype):
        return False
    known = np.isfinite(result.errors[name]) if result.is_sampled else np.True_
    known = known & np.isfinite(expected.values)
    if not (count := np.count_nonzero(known)):
        return False
    chosen = known if count < known.size else ...
    typical = np.abs(expected.values[chosen]).mean(dtype=np.float64)
    limit = math.sqrt(roundoff(expected.dtype)) * typical
    return bool(np.count_nonzero(expected.margin[chosen] > limit) > count / 2)


def calibrate(results: Mapping[str, Expected], perturbed: Evaluation) -> None:
    """Fit the margins to what a kernel's roundings really do to the results.

    Bounds multiply along a deep chain of sums while real errors do not, so loose margins are
    capped. Regular data can defeat a typical bound, so margins that the unscheduled program
    would miss are widened.
    """
    for name, expected in results.items():
        if not ir.is_float(expected.dtype):
            continue
        with np.errstate(all="ignore"):
            gap = np.abs(perturbed.values[name].astype(np.float64) - expected.values)
            usable = np.isfinite(gap) & np.isfinite(perturbed.errors[name])
            if not usable.any():
                continue
            margin = expected.margin
            if is_loose(name, expected, perturbed):
                sizes = np.abs(expected.values.astype(np.float64))
                unit = roundoff(expected.dtype)
                floor = min(math.sqrt(unit), 4096 * unit) * (sizes + sizes[usable].mean())
                cap = np.fmax(4 * gap[usable].max(), floor) + perturbed.errors[name]
                margin = np.where(usable, np.minimum(margin, cap), margin)
            excess = np.nan_to_num(gap[usable] / margin[usable], posinf=0).max()
            expected.set_margin(margin * max(1, 2 * excess))
