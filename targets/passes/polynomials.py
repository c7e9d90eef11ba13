"""Polynomials that stand for smooth functions, for the math functions of every target."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial, chebyshev

LN2_PARTS = (0.693359375, -2.1219444005469057e-4)
"""The first has so few bits that its multiples are exact."""


@cache
def fit(
    function: Callable[[float], float],
    low: float,
    high: float,
    degree: int,
    weight: Callable[[float], float] = lambda _: 1,
) -> Chebyshev:
    points = low + (chebyshev.chebpts1(8 * degree) + 1) * (high - low) / 2
    values, weights = (np.array(list(map(f, points))) for f in (function, weight))
    # LAPACK's rounding differs between CPUs. Fitting what was missed, in long doubles, removes it.
    series = Chebyshev(np.zeros(1, np.longdouble), np.array([low, high], np.longdouble))
    for _ in range(3):
        missed = (values - series(points.astype(np.longdouble))).astype(float)
        series += Chebyshev.fit(points, missed, degree, [low, high], w=weights)
    return series


def powers(series: Chebyshev, origin: float = 0, scale: float = 1) -> list[float]:
    """The coefficients, lowest first, in the variable ``(x - origin) / scale``."""
    variable = Polynomial(np.array([origin, scale], np.longdouble))
    return list(map(float, series(variable).coef))


def erf_over_root(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def tanh_over_root(square: float) -> float:
    return math.tanh(math.sqrt(square)) / math.sqrt(square)
