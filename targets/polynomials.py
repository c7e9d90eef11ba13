"""Polynomials that stand for smooth functions, for the math functions of every target."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.polynomial import chebyshev

LN2_PARTS = (0.693359375, -2.1219444005469057e-4)
"""The first has so few bits that its multiples are exact."""


@cache
def fit(
    function: Callable[[float], float],
    low: float,
    high: float,
    degree: int,
    weight: Callable[[float], float] = lambda _: 1,
) -> list[float]:
    """Coefficients, lowest first, in a variable that runs from -1 to 1 over the interval."""
    nodes = chebyshev.chebpts1(8 * degree)
    points = low + (nodes + 1) * (high - low) / 2
    values, weights = (np.array(list(map(f, points))) for f in (function, weight))
    series = chebyshev.chebfit(nodes, values, degree, w=weights)
    # A second fit, of what the first missed, removes most of its rounding.
    series += chebyshev.chebfit(nodes, values - chebyshev.chebval(nodes, series), degree, w=weights)
    return list(map(float, chebyshev.cheb2poly(series)))


def erf_over_root(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def tanh_over_root(square: float) -> float:
    return math.tanh(math.sqrt(square)) / math.sqrt(square)
