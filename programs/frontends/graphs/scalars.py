"""The functions of single elements that operators are made of.

Operands have one type. Nodes are built directly, since TVM's operators fold ``x * 0.0`` to zero.
"""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np
from tvm import tirx

from ... import ir
from ...analysis.linear import INDEX_TYPES
from ...dtypes import numpy_type
from ...ir import Expr
from ..validation import MATH_FUNCTIONS
from .dimensions import Dim, UnsupportedError, canonical

_MAX_MULTIPLIED_POWER = 8
_MAX_NARROWED = 1 << 24


def wide_type(dtype: str) -> str:
    """The type in which a type's arithmetic is done."""
    return "float32" if dtype.endswith("float16") else dtype


def constant(value: float | Expr, dtype: str) -> Expr:
    """Returns a number, or an expression of sizes, as a type."""
    if not isinstance(value, int | float | np.generic):
        return cast(value, dtype)
    with np.errstate(all="ignore"):
        number = np.asarray(value).astype(numpy_type(dtype)).item()
    if not ir.is_float(dtype):
        return tirx.IntImm(dtype, int(number))
    return cast(tirx.FloatImm(wide_type(dtype), float(number)), dtype)


def cast(x: Expr, dtype: str) -> Expr:
    if isinstance(x, tirx.IntImm) and dtype == wide_type(dtype):
        return constant(x.value, dtype)
    return x if ir.dtype_of(x) == dtype else tirx.Cast(dtype, x)


def _like(x: Expr, value: float) -> Expr:
    return constant(value, ir.dtype_of(x))


def _is_float(x: Expr) -> bool:
    return ir.is_float(ir.dtype_of(x))


def _math(name: str, *operands: Expr) -> Expr:
    if not _is_float(operands[0]):
        raise UnsupportedError(f"it takes {name} of integers")
    if name in ("ceil", "log2"):
        return getattr(tirx, name)(*operands)  # TVM registers these under another prefix.
    return tirx.call_intrin(ir.dtype_of(operands[0]), f"tirx.{name}", *operands)


def _rounding(name: str, x: Expr) -> Expr:
    return _math(name, x) if _is_float(x) else x


def _negative(x: Expr) -> Expr:
    return tirx.Mul(x, _like(x, -1)) if _is_float(x) else tirx.Sub(_like(x, 0), x)


def _absolute(x: Expr) -> Expr:
    if _is_float(x):
        return _math("fabs", x)
    return tirx.Max(x, _negative(x)) if ir.dtype_of(x).startswith("int") else x


def _sign(x: Expr) -> Expr:
    """Zero and NaN are their own signs."""
    if not _is_float(x) and not ir.dtype_of(x).startswith("int"):
        return tirx.Min(x, _like(x, 1))
    below = tirx.Select(tirx.LT(x, _like(x, 0)), _like(x, -1), x)
    return tirx.Select(tirx.GT(x, _like(x, 0)), _like(x, 1), below)


def _power(x: Expr, exponent: Expr) -> Expr:
    known = exponent.value if isinstance(exponent, tirx.IntImm | tirx.FloatImm) else None
    if known in range(_MAX_MULTIPLIED_POWER + 1):
        return reduce(tirx.Mul, [x] * int(known or 0) or [_like(x, 1)])
    if known in (-1, -2) and _is_float(x):
        return tirx.Div(_like(x, 1), _power(x, _like(x, -(known or 0))))
    return _math("pow", x, exponent)


def _expm1(x: Expr) -> Expr:
    """This form cancels nothing near zero, where ``exp(x) - 1`` would."""
    half = _math("tanh", tirx.Mul(x, _like(x, 0.5)))
    return tirx.Mul(half, tirx.Add(_math("exp", x), _like(x, 1)))


def _both(a: Expr, b: Expr) -> Expr:
    return b if ir.constant_int(a) else a if ir.constant_int(b) else tirx.And(a, b)


def _bitwise(on_bool: Callable[..., Expr], on_integers: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda *xs: (on_bool if ir.dtype_of(xs[0]) == "bool" else on_integers)(*xs)


def _is_infinite(x: Expr) -> Expr:
    return tirx.EQ(_absolute(x), _like(x, np.inf)) if _is_float(x) else constant(False, "bool")


def narrowed(index: Expr) -> Expr:
    """Returns an int64 that only adds up axes, sizes and small numbers as an int32 index.

    Frameworks count positions in int64, and the analyses of masks and accesses look for indices.
    """

    def is_sum(x: Expr) -> bool:
        if type(x) is tirx.IntImm:
            return bool(abs(x.value) < _MAX_NARROWED)
        if type(x) is tirx.Var:
            return ir.dtype_of(x) == "int32"
        is_exact = type(x) in (tirx.Add, tirx.Sub, tirx.Cast) and ir.dtype_of(x) in INDEX_TYPES
        return is_exact and all(map(is_sum, ir.operands(x)))

    return ir.cast(canonical(index), "int32") if is_sum(index) else index


def _compare(kind: type[Expr], a: Expr, b: Expr) -> Expr:
    narrow = [narrowed(x) if ir.dtype_of(x) == "int64" else x for x in (a, b)]
    return kind(*narrow) if set(map(ir.dtype_of, narrow)) == {"int32"} else kind(a, b)


def _select(condition: Expr, yes: Expr, no: Expr) -> Expr:
    if (known := ir.constant_int(condition)) is not None:
        return yes if known else no
    return tirx.if_then_else(condition, yes, no)


FUNCTIONS: dict[str, Callable[..., Expr]] = {
    **{name: partial(_math, name) for name in MATH_FUNCTIONS},
    **{name: partial(_rounding, name) for name in ("ceil", "floor", "round", "trunc")},
    **{kind.__name__.lower(): partial(_compare, kind) for kind in ir.COMPARISONS},
    **{kind.__name__.lower(): kind for kind in (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div)},
    "minimum": tirx.Min,
    "maximum": tirx.Max,
    "floor_divide": tirx.FloorDiv,
    "remainder": tirx.FloorMod,
    "fmod": lambda a, b: _math("fmod", a, b) if _is_float(a) else tirx.Mod(a, b),
    "pow": _power,
    "neg": _negative,
    "abs": _absolute,
    "sign": _sign,
    "reciprocal": lambda x: tirx.Div(_like(x, 1), x),
    "expm1": _expm1,
    "relu": lambda x: tirx.Max(x, _like(x, 0)),
    "isnan": lambda x: tirx.NE(x, x),
    "isinf": _is_infinite,
    "bitwise_and": _bitwise(_both, tirx.BitwiseAnd),
    "bitwise_or": _bitwise(tirx.Or, tirx.BitwiseOr),
    "bitwise_xor": _bitwise(tirx.NE, tirx.BitwiseXor),
    "bitwise_not": _bitwise(tirx.Not, tirx.BitwiseNot),
    "shift_left": tirx.LShift,
    "shift_right": tirx.RShift,
    "where": _select,
}
"""By name. ``div`` of integers truncates."""


def is_multiple(index: Dim, step: int) -> bool | Expr:
    return index % step == 0 if isinstance(index, int) else step == 1 or tirx.EQ(index % step, 0)


def choose(conditions: list[bool | Expr], yes: Callable[[], Expr], no: Callable[[], Expr]) -> Expr:
    """Selects by conditions on indices. A side that constant ones rule out is never built."""
    if any(ir.constant_int(condition) == 0 for condition in conditions):
        return no()
    unknown = [condition for condition in conditions if ir.constant_int(condition) is None]
    return _select(ir.all_of(unknown), yes(), no()) if unknown else yes()
