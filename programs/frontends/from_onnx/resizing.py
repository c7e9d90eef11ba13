"""ONNX's ``Resize``, as gathers along one axis after another."""

from collections.abc import Callable

import numpy as np

from ... import ir
from ...dtypes import Array
from ..graphs import movement
from ..graphs.dimensions import UnsupportedError, is_empty
from ..graphs.movement import along, axis_of
from .registry import Listed, NodeContext, Tensor, dims_in, lowers, numbers_in
from .shapes import floats_in

_MAX_RESIZED_LENGTH = 1 << 24


def _source_positions(old: int, new: int, scale: float, mode: str) -> Array:
    """Returns where each element of a resized axis lies on the original one."""
    at, exact = np.arange(new, dtype="float64"), old * scale
    positions = {
        "asymmetric": at / scale,
        "half_pixel": (at + 0.5) / scale - 0.5,
        "half_pixel_symmetric": old / 2 * (1 - new / exact) + (at + 0.5) / scale - 0.5,
        "pytorch_half_pixel": (at + 0.5) / scale - 0.5 if new > 1 else at * 0,
        "align_corners": at * (old - 1) / max(new - 1, 1),
    }
    if mode not in positions:
        raise UnsupportedError(f"it has the coordinate transformation {mode}")
    return np.asarray(np.clip(positions[mode], 0, old - 1))


_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _resized(x: Tensor, axis: int, positions: Array, rounding: str | None) -> Tensor:
    """Takes the nearest elements along an axis, or with no ``rounding`` interpolates linearly."""

    def taken(at: Array) -> Tensor:
        return movement.take(x, axis, x.graph.constant("positions", at.astype("int32")))

    if rounding is not None:
        return taken(_ROUNDINGS[rounding](positions))
    shares = along(x.graph.constant("shares", (positions % 1).astype(x.dtype)), axis, len(x.shape))
    return (
        taken(np.floor(positions)) * (shares.apply("neg") + 1) + taken(np.ceil(positions)) * shares
    )


@lowers("Resize")
def _resize(
    node: NodeContext,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    mode: str = "nearest",
    axes: Listed = None,
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    antialias: int = 0,
    keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:
    if node.version < 11 or mode == "cubic" or antialias or keep_aspect_ratio_policy != "stretch":
        raise UnsupportedError("only its plain nearest and linear modes are, from version 11 on")
    if mode == "linear" and not ir.is_float(x.dtype):
        raise UnsupportedError("it interpolates integers")
    has_sizes, result = sizes is not None and not is_empty(sizes.shape), x.widened()
    given = dims_in(sizes) if has_sizes else floats_in(scales)  # type: ignore[arg-type]
    for axis, wanted in zip(
        [axis_of(x, n) for n in numbers_in(axes)] or range(len(x.shape)), given, strict=True
    ):
        old = x.shape[axis]
        if str(wanted) == str(old if has_sizes else 1.0):
            continue
        if not isinstance(old, int) or not isinstance(wanted, int | float):
            raise UnsupportedError("it resizes an axis of symbolic length")
        new, scale = (int(wanted), wanted / old) if has_sizes else (int(old * wanted), wanted)
        if new > _MAX_RESIZED_LENGTH:
            raise UnsupportedError(f"it makes an axis longer than {_MAX_RESIZED_LENGTH:,}")
        positions = _source_positions(old, new, scale, coordinate_transformation_mode)
        result = _resized(result, axis, positions, nearest_mode if mode == "nearest" else None)
    return result.astype(x.dtype)
