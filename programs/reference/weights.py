"""Scaling the random weights of a deep chain of sums, so that its results still tell something.

With weights between -1 and 1, each layer multiplies the size of its data and of every rounding
error. Some dozens of layers then overflow, or, with ``tanh`` between them, are chaotic. So the
first evaluation scales each layer's weights as it reaches them, to give sums of a moderate size.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping

import numpy as np

from .. import ir
from ..dtypes import Array
from .nests import Nests

_MAX_DEPTH_UNSCALED = 3
_SIZE_OF_SUMS = 0.5
"""At this root mean square, ``tanh`` neither loses a signal nor amplifies errors by much."""
_GAIN_OF_SHARED_WEIGHTS = 1.2
"""Weights that several nests use cannot suit each. Data that grows slowly is better than none."""
_SCALE_OF_BIASES = 1 / 32
"""Larger biases drown what comes from the layers before, and with it their faults."""
_MAX_SCALE = 8
_SAMPLE = 4096


def is_deep(program: Nests) -> bool:
    """Whether a program has a long chain of sums, each of which uses the one before."""
    depths: dict[int, int] = {}
    for nest in program.nests:
        before = max((depths.get(variable, 0) for variable in nest.operands), default=0)
        for n in nest.template.written:
            depths[nest.operands[n]] = before + (n in nest.template.summed)
    return max(depths.values(), default=0) > _MAX_DEPTH_UNSCALED


def scales_from_shapes(program: Nests) -> dict[str, float]:
    """Returns factors for the random inputs of a deep chain, where no evaluation sees them whole.

    Weights between -1 and 1 have a variance of 1/3, so these keep the size of each layer's data.
    """
    scales: dict[str, float] = {}
    for nest in program.nests if is_deep(program) else ():
        factors = {nest.operands[n]: dims for n, dims in nest.template.reduced}
        inputs = [variable for variable in factors if variable not in program.written]
        if inputs and len(factors) == 2 and nest.template.summed:
            weights = program.variables[inputs[-1]]
            terms = math.prod(weights.shape_given({})[dim] for dim in factors[inputs[-1]])
            scales.setdefault(weights.name, math.sqrt(3 / max(terms, 3)))
        if not program.summed.isdisjoint(nest.operands):
            for variable in {nest.operands[n] for n in nest.template.addends} - factors.keys():
                scales.setdefault(program.variables[variable].name, _SCALE_OF_BIASES)
    return {
        v.name: scales[v.name]
        for v in program.variables
        if v.name in scales and ir.is_float(v.dtype)
    }


def _typical_size(values: Array) -> float:
    """Returns a root mean square. Zeros are left out, since they may be what sampling skipped."""
    flat = values.reshape(-1)
    # Above the limit, squares could overflow. NaN fails the test too.
    sizes = np.abs(flat[:: flat.size // _SAMPLE | 1].astype(np.float64))
    sizes = sizes[(sizes > 0) & (sizes < 1e100)]
    return math.sqrt(float(np.square(sizes).sum()) / max(1, sizes.size))


class WeightScaler:
    """Scales the ``drawn`` inputs in place, when it is called before each nest of an evaluation."""

    def __init__(self, program: Nests, drawn: Mapping[str, Array]) -> None:
        self._program = program
        drawn = drawn if is_deep(program) else {}
        self._unused = {
            n: drawn[v.name]
            for n, v in enumerate(program.variables)
            if v.name in drawn and ir.is_float(v.dtype) and n not in program.written
        }
        self._uses = Counter(variable for nest in program.nests for variable in nest.operands)

    def __call__(self, number: int, values_of: Callable[[int], Array]) -> None:
        if not self._unused:
            return
        nest = self._program.nests[number]
        factors = {nest.operands[n]: dims for n, dims in nest.template.reduced}
        candidates = [variable for variable in factors if variable in self._unused]
        if candidates and len(factors) == 2 and nest.template.summed:
            weights, dims = self._unused[candidates[-1]], factors.pop(candidates[-1])
            terms = math.prod(weights.shape[dim] for dim in dims)
            gain = _typical_size(weights) * math.sqrt(terms)
            if self._uses[candidates[-1]] == 1:
                gain *= _typical_size(values_of(*factors)) / _SIZE_OF_SUMS
            else:
                gain /= _GAIN_OF_SHARED_WEIGHTS
            if 0 < gain < math.inf:
                weights *= weights.dtype.type(min(1 / gain, _MAX_SCALE))
        follows_sum = not self._program.summed.isdisjoint(nest.operands)
        for n, variable in enumerate(nest.operands):
            array = self._unused.pop(variable, None)
            is_added = follows_sum and variable not in factors and n in nest.template.addends
            if array is not None and is_added:
                array *= array.dtype.type(_SCALE_OF_BIASES)
