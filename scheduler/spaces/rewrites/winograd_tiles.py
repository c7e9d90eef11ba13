"""Computes a 3x3 convolution by Winograd's F(2x2, 3x3), in 4 products for each 9.

Larger tiles are left to hand-written schedules: they carry a NaN or a huge pixel to outputs whose
windows do not hold it.
"""

import math

from tilewright.primitives.schedule import Schedule, scheduled_func
from tilewright.programs import ir
from tilewright.programs.algebra.convolutions import Convolution, as_convolution
from tilewright.programs.algebra.definitions import Definitions
from tilewright.programs.constants import constant_buffers
from tilewright.programs.ir import Buffer

from ..nests import try_steps
from ..structures import Alternatives

_MIN_CHANNELS = 32
"""With fewer on either side, transforming the tiles costs what the products save."""
_MIN_PIXELS, _MIN_PIXELS_TO_TRANSFORM_FILTERS = 36, 512


def _may_pay(found: Convolution, constants: set[Buffer]) -> bool:
    features = math.prod(n for var, n in found.spatial if not ir.uses(found.image, {var}))
    batch = math.prod(n for var, n in found.spatial if not ir.uses(found.filter, {var}))
    pixels = batch * math.prod(window.length for window in found.windows)
    is_prepared = constants.issuperset(load.source for load in ir.collect(found.filter, ir.Load))
    return min(features, math.prod(n for _, n in found.channels)) >= _MIN_CHANNELS and pixels >= (
        _MIN_PIXELS if is_prepared else _MIN_PIXELS_TO_TRANSFORM_FILTERS
    )


def transform_convolutions(sch: Schedule) -> Alternatives:
    yield "", sch
    func = scheduled_func(sch)
    for block in Definitions(func, only_plain=True).blocks:
        if (found := as_convolution(block)) and _may_pay(found, set(constant_buffers(func))):
            sch = try_steps(sch, Schedule.winograd, block.name) or sch
    yield "Winograd", sch
