"""Polynomial approximations, from which every target builds its math functions."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial, chebyshev

LN2_PARTS = (0.693359375, -2.1219444005469057e-4)
"""Two numbers that sum to ln 2. The first has so few bits that its small multiples are exact."""


@cache
def fit_polynomial(
    function: Callable[[float], float],
    low: float,
    high: float,
    degree: int,
    weight: Callable[[float], float] = lambda _: 1,
) -> Chebyshev:
    """Returns a weighted least-squares fit of ``function`` on ``[low, high]``."""
    points = low + (chebyshev.chebpts1(8 * degree) + 1) * (high - low) / 2
    values, weights = (np.array(list(map(f, points))) for f in (function, weight))
    # LAPACK rounds differently on different CPUs. Refitting the residual, computed in long doubles,
    # makes the coefficients the same everywhere.
    series = Chebyshev(np.zeros(1, np.longdouble), np.array([low, high], np.longdouble))
    for _ in range(3):
        residual = (values - series(points.astype(np.longdouble))).astype(float)
        series += Chebyshev.fit(points, residual, degree, [low, high], w=weights)
    return series


def power_coefficients(series: Chebyshev, origin: float = 0, scale: float = 1) -> list[float]:
    """Returns the coefficients of the powers of ``(x - origin) / scale``, lowest first."""
    variable = Polynomial(np.array([origin, scale], np.longdouble))
    return list(map(float, series(variable).coef))


def erf_over_root(square: float) -> float:
    """Returns ``erf(x) / x`` as a function of ``x * x``, since erf has only odd powers."""
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def tanh_over_root(square: float) -> float:
    """Returns ``tanh(x) / x`` as a function of ``x * x``, since tanh has only odd powers."""
    return math.tanh(math.sqrt(square)) / math.sqrt(square)
