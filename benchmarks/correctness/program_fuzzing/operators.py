"""Each operator as TVMScript spells it and as NumPy computes it. docs/semantics.md is the law."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .data import DTYPES, FLOATS, INTEGERS, register_type, storage_type

NUMBERS, BITS = (*FLOATS, *INTEGERS), (*INTEGERS, "bool")


@dataclass(frozen=True)
class Operator:
    spelling: str
    compute: Callable[..., np.ndarray]
    dtypes: tuple[str, ...]
    """The types of its operands."""
    sees_sign_of_zero: bool = False

    @property
    def arity(self) -> int:
        return self.spelling.count("{}")


def _power(base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    """NumPy takes a square root for a scalar exponent of 0.5, which differs from pow at -inf."""
    base, exponent = np.broadcast_arrays(base, exponent)
    padded = (np.append(array, array.dtype.type(1)) for array in (base, exponent))
    return np.power(*padded)[:-1].reshape(base.shape)


def _truncated_remainder(a, b):
    return np.fmod(a, np.where(b == -1, np.ones_like(b), b) if b.dtype.kind == "i" else b)


def _truncated_quotient(a, b):
    return (a - _truncated_remainder(a, b)) // b


def _set_bits(a):
    return np.bitwise_count(a.view(f"u{a.itemsize}")).astype(a.dtype)


def _elementwise(function: Callable[[float], float]) -> Callable[..., np.ndarray]:
    return np.vectorize(function, otypes=["float64"])


ADD = Operator("({} + {})", np.add, DTYPES)
SUBTRACT = Operator("({} - {})", np.subtract, NUMBERS)
MULTIPLY = Operator("({} * {})", np.multiply, DTYPES)
MAXIMUM = Operator("T.max({}, {})", np.maximum, DTYPES)
MINIMUM = Operator("T.min({}, {})", np.minimum, DTYPES)
REMAINDER = Operator("({} % {})", np.remainder, NUMBERS)
TRUNCATE = Operator("T.trunc({})", np.trunc, FLOATS)
COPY_SIGN = Operator("T.copysign({}, {})", np.copysign, FLOATS, sees_sign_of_zero=True)
BITWISE = (
    Operator("({} & {})", np.bitwise_and, BITS),
    Operator("({} | {})", np.bitwise_or, BITS),
    Operator("({} ^ {})", np.bitwise_xor, BITS),
)
LOGICAL = (
    Operator("({} and {})", np.logical_and, ("bool",)),
    Operator("({} or {})", np.logical_or, ("bool",)),
)
DIVISIONS = (
    REMAINDER,
    Operator("({} // {})", np.floor_divide, NUMBERS, sees_sign_of_zero=True),
    Operator("({} / {})", np.divide, FLOATS, sees_sign_of_zero=True),
    Operator("T.truncdiv({}, {})", _truncated_quotient, INTEGERS),
    Operator("T.truncmod({}, {})", _truncated_remainder, NUMBERS),
    Operator("T.fmod({}, {})", np.fmod, FLOATS),
)
SHIFTS = (
    Operator("({} << {})", np.left_shift, INTEGERS),
    Operator("({} >> {})", np.right_shift, INTEGERS),
)
EXACT = (
    *[ADD, SUBTRACT, MULTIPLY] * 3,
    *(MAXIMUM, MINIMUM, TRUNCATE, COPY_SIGN, *BITWISE, *LOGICAL, *DIVISIONS, *SHIFTS),
    Operator("(-{})", np.negative, NUMBERS),
    Operator("T.abs({})", np.abs, NUMBERS),
    Operator("(~{})", np.invert, BITS),
    Operator("(not {})", np.logical_not, ("bool",)),
    Operator("T.popcount({})", _set_bits, INTEGERS),
    Operator("T.sqrt({})", np.sqrt, FLOATS),
    Operator("T.floor({})", np.floor, FLOATS),
    Operator("T.ceil({})", np.ceil, FLOATS),
    Operator("T.round({})", np.rint, FLOATS),
    Operator("T.nearbyint({})", np.rint, FLOATS),
)
"""Their results have their operands' type, and must equal NumPy's bit for bit."""

TESTS = (
    Operator("({} < {})", np.less, DTYPES),
    Operator("({} <= {})", np.less_equal, DTYPES),
    Operator("({} > {})", np.greater, DTYPES),
    Operator("({} >= {})", np.greater_equal, DTYPES),
    Operator("({} == {})", np.equal, DTYPES),
    Operator("({} != {})", np.not_equal, DTYPES),
    Operator("T.isnan({})", np.isnan, ("bfloat16", "float32", "float64")),
    Operator("T.isinf({})", np.isinf, FLOATS),
    Operator("T.isfinite({})", np.isfinite, FLOATS),
)

_SAME_NAME = "exp exp2 log log2 log10 log1p sin cos tan sinh cosh tanh"
_INVERSES = "asin acos atan asinh acosh atanh"
APPROXIMATE = (
    *(Operator(f"T.{name}({{}})", getattr(np, name), FLOATS) for name in _SAME_NAME.split()),
    *(Operator(f"T.{name}({{}})", getattr(np, name), FLOATS) for name in _INVERSES.split()),
    Operator("T.exp10({})", lambda x: 10.0**x, FLOATS),
    Operator("T.sigmoid({})", lambda x: 1 / (1 + np.exp(-x)), FLOATS),
    Operator("T.erf({})", _elementwise(math.erf), FLOATS),
    Operator("T.rsqrt({})", lambda x: 1 / np.sqrt(x), FLOATS, sees_sign_of_zero=True),
    Operator("T.pow({}, {})", _power, FLOATS, sees_sign_of_zero=True),
    Operator("T.atan2({}, {})", np.arctan2, FLOATS, sees_sign_of_zero=True),
    Operator("T.hypot({}, {})", np.hypot, FLOATS),
)
"""NumPy computes these in float64, and a kernel's result must be within a few ulps."""


def converted(values: np.ndarray, dtype: str) -> np.ndarray:
    """A cast, or a store. From a float to an integer, it is what NumPy does on x86-64."""
    if values.dtype.kind != "f" or dtype not in INTEGERS:
        return values.astype(storage_type(dtype)).astype(register_type(dtype))
    carrier = np.iinfo("int64" if dtype in ("uint32", "int64", "uint64") else "int32")
    wide = values.astype("float64")
    fits = np.abs(wide) < -float(carrier.min)
    whole = np.where(fits, wide, carrier.min).astype(carrier.dtype).astype(dtype)
    is_past_int64 = (wide >= 2.0**63) & (wide < 2.0**64) & (dtype == "uint64")
    return np.where(is_past_int64, wide.astype(dtype), whole)
