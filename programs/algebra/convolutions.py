"""Recognizing a 3x3 convolution of stride 1, and the matrices of Winograd's algorithm for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations, product
from typing import NamedTuple, TypeAlias

from tvm import tirx

from .. import ir
from ..ir import Expr, Var
from .definitions import Axes, Definition, with_axes
from .factors import float_term

Matrix: TypeAlias = Sequence[Sequence[float]]
TAPS = 3


class Transforms(NamedTuple):
    """A row of outputs is ``output @ ((filter @ g) * (image @ d))``, for taps g and inputs d."""

    image: Matrix
    filter: Matrix
    output: Matrix


TRANSFORMS = {
    2: Transforms(
        [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]],
        [[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]],
        [[1, 1, 1, 0], [0, 1, -1, -1]],
    ),
    4: Transforms(
        [
            [4, 0, -5, 0, 1, 0],
            [0, -4, -4, 1, 1, 0],
            [0, 4, -4, -1, 1, 0],
            [0, -2, -1, 2, 1, 0],
            [0, 2, -1, -2, 1, 0],
            [0, 4, 0, -5, 0, 1],
        ],
        [
            [1 / 4, 0, 0],
            [-1 / 6, -1 / 6, -1 / 6],
            [-1 / 6, 1 / 6, -1 / 6],
            [1 / 24, 1 / 12, 1 / 6],
            [1 / 24, -1 / 12, 1 / 6],
            [0, 0, 1],
        ],
        [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]],
    ),
}
"""By the number of outputs in a row of a tile. They interpolate at 0, ±1, perhaps ±2, and ∞."""


@dataclass(frozen=True)
class Direction:
    """One direction of a convolution: the image is read at ``position = output + tap``."""

    output: Var
    length: int
    """The number of outputs."""
    tap: Var
    position: Var


@dataclass(frozen=True)
class Convolution:
    """A sum of ``image * filter``. The image uses positions, and the filter taps."""

    image: Expr
    filter: Expr
    windows: tuple[Direction, Direction]
    spatial: Axes
    """The other spatial axes, such as the batch and the output's channels."""
    channels: Axes
    """The other reduction axes."""

    def image_at(self, row: Expr, column: Expr) -> Expr:
        first, second = self.windows
        return ir.substitute(self.image, {first.position: row, second.position: column})

    def filter_at(self, row: int, column: int) -> Expr:
        first, second = self.windows
        return ir.substitute(self.filter, {first.tap: row, second.tap: column})


def _slide(block: Definition, image: Expr, kernel: Expr) -> Convolution | None:
    axes, windows = [*block.spatial, *block.reducing], list[Direction]()
    taps = [var for var, extent in block.reducing if extent == TAPS]
    for (output, length), tap, is_flipped in product(block.spatial, taps, (False, True)):
        if ir.uses(kernel, {output}) or not all(ir.uses(image, {v}) for v in (output, tap)):
            continue
        position = tirx.Var("position", ir.dtype_of(output))
        flip = {tap: TAPS - 1 - tap} if is_flipped else {}
        values = {output: position - ir.cast(tap, ir.dtype_of(output))}
        known = [*axes, (position, length + TAPS - 1)]
        slid = with_axes(ir.substitute(image, flip), values, known)
        if len(windows) < 2 and not ir.uses(slid, {tap}):
            image, kernel, axes = slid, ir.substitute(kernel, flip), known
            windows.append(Direction(output, length, tap, position))
    if len(windows) < 2:
        return None
    used = {var for window in windows for var in (window.output, window.tap)}
    units = {var: 0 for var, extent in axes if extent == 1 and var not in used}
    spatial, channels = (
        [axis for axis in some if axis[0] not in used and axis[1] > 1]
        for some in (block.spatial, block.reducing)
    )
    image, kernel = ir.substitute([image, kernel], units)
    return Convolution(image, kernel, (windows[0], windows[1]), spatial, channels)


def as_convolution(block: Definition) -> Convolution | None:
    if (term := float_term(block)) is None or type(term) is not tirx.Mul:
        return None
    found = (_slide(block, *operands) for operands in permutations((term.a, term.b)))
    return next(filter(None, found), None)
