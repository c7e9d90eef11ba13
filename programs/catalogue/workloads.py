"""The catalogue: the benchmark suite's workloads, at any shape and type.

Each default is the suite's own shape.
"""

import inspect
import math
from collections.abc import Callable
from functools import wraps
from numbers import Integral
from typing import Any, ParamSpec

from tvm import te, tirx

from .. import ir
from ..dtypes import SUPPORTED
from ..errors import ProgramError, unknown_name
from ..frontends.normalize import normalize
from ..limits import MOST_ELEMENTS
from ..program import Program

_Options = ParamSpec("_Options")
_MAY_BE_ZERO = ("padding",)

CATALOGUE: dict[str, Callable[..., Program]] = {}


def _workload(tensors_of: Callable[_Options, list[Any]]) -> Callable[_Options, Program]:
    name, signature = tensors_of.__name__, inspect.signature(tensors_of)

    @wraps(tensors_of)
    def make(*args: _Options.args, **kwargs: _Options.kwargs) -> Program:
        for option in kwargs.keys() - signature.parameters.keys():
            raise ProgramError(f"{name}: {unknown_name('option', option, signature.parameters)}")
        given = signature.bind(*args, **kwargs).arguments
        options = {option: _checked(name, option, value) for option, value in given.items()}
        tensors = tensors_of(**options)  # type: ignore[call-arg]
        return Program(normalize(_named_blocks(te.create_prim_func(tensors)), {}), name)

    CATALOGUE[name] = make
    return make


def _named_blocks(func: ir.Func) -> ir.Func:
    """TVM names a block after its buffer; each stage carries a name that says what it does."""

    def rename(stmt: ir.Stmt) -> ir.Stmt:
        if not isinstance(stmt, ir.BlockRealize):
            return stmt
        return ir.replace_block(
            stmt, name_hint=str(stmt.block.annotations["block_name"]), annotations={}
        )

    return ir.with_root(func, ir.transform(func.body.block.body, rename))


def _checked(name: str, option: str, value: Any) -> Any:
    if option == "dtype":
        dtype = str(getattr(value, "__name__", value))
        if dtype not in SUPPORTED[:-1]:
            raise ProgramError(f"{name}: {unknown_name('dtype', dtype, SUPPORTED[:-1])}")
        return dtype
    least = 0 if option in _MAY_BE_ZERO else 1
    if not isinstance(value, Integral) or not least <= int(value) <= MOST_ELEMENTS:
        limits = f"from {least} to {MOST_ELEMENTS:,}"
        raise ProgramError(f"{name}: {option} must be an integer {limits}, not {value!r}.")
    return int(value)


def parsed_spec(spec: str) -> tuple[str, dict[str, Any]]:
    name, _, listed = (part.strip() for part in spec.lower().partition(":"))
    if name not in CATALOGUE:
        raise ProgramError(unknown_name("workload", name, CATALOGUE))
    options: dict[str, Any] = {}
    for item in filter(str.strip, listed.split(",")):
        option, equals, value = (part.strip() for part in item.partition("="))
        if not equals or option in options:
            problem = "is given twice" if equals else "should have the form name=value"
            raise ProgramError(f"{name}: {option!r} {problem}.")
        options[option] = int(value) if value.isdecimal() and len(value) < 20 else value
    return name, options


def spec_of(name: str, options: dict[str, Any]) -> str:
    return f"{name}:{','.join(f'{key}={value}' for key, value in options.items())}".rstrip(":")


def from_spec(spec: str) -> Program:
    """The entry that a text such as ``matmul:m=64,n=64,dtype=float64`` names."""
    name, options = parsed_spec(spec)
    return CATALOGUE[name](**options)


def is_matmul(program: Program) -> bool:
    """Whether a program has the structure of a float matrix product, whatever its names."""
    shapes: list[Any] = [argument.shape for argument in program.arguments]
    dtype = program.arguments[0].dtype
    if program.sizes or list(map(len, shapes)) != [2, 2, 2] or dtype not in ("float32", "float64"):
        return False
    (m, k), (_, n) = shapes[:2]
    return shapes[2] == (m, n) and program.key == matmul(m, n, k, dtype).key


def _wide(dtype: str) -> str:
    """The type in which products of a type are summed."""
    if ir.is_float(dtype):
        return "float64" if dtype == "float64" else "float32"
    return dtype if dtype.endswith(("32", "64")) else "int32"


def _result_type(dtype: str) -> str:
    return dtype if ir.is_float(dtype) else _wide(dtype)


def _need_float(name: str, dtype: str) -> str:
    if not ir.is_float(dtype):
        raise ProgramError(f"{name} needs a float dtype, not {dtype}.")
    return _wide(dtype)


def _stage(name: str, block: str, shape: tuple[int, ...], cell: Callable[..., Any]) -> Any:
    """A tensor whose buffer and block have names of their own."""
    return te.compute(shape, cell, name=name, attrs={"block_name": block})


def _product(a: Any, b: Any) -> Any:
    wide = _wide(ir.dtype_of(a))
    return ir.cast(a, wide) * ir.cast(b, wide)


def _contraction(
    name: str, block: str, shape: tuple[int, ...], dtype: str, cell: Callable[..., Any]
) -> Any:
    """A sum of products, rounded to a narrow float type only at its end."""
    if _result_type(dtype) == _wide(dtype):
        return _stage(name, block, shape, cell)
    total = _stage("total", block, shape, cell)
    return _stage(name, "narrow", shape, lambda *at: ir.cast(total(*at), dtype))


def _matmul(m: int, n: int, k: int, dtype: str) -> list[Any]:
    a, b = te.placeholder((m, k), dtype, "A"), te.placeholder((k, n), dtype, "B")
    r = te.reduce_axis((0, k), "k")
    c = _contraction(
        "C", "matmul", (m, n), dtype, lambda i, j: te.sum(_product(a(i, r), b(r, j)), r)
    )
    return [a, b, c]


@_workload
def matmul(m: int = 1024, n: int = 1024, k: int = 1024, dtype: str = "float32") -> list[Any]:
    """``C[m, n] = A[m, k] @ B[k, n]``"""
    return _matmul(m, n, k, dtype)


@_workload
def matmul_prime(m: int = 509, n: int = 521, k: int = 503, dtype: str = "float32") -> list[Any]:
    """``matmul`` at sizes that no tile divides."""
    return _matmul(m, n, k, dtype)


@_workload
def matmul_f64(m: int = 768, n: int = 768, k: int = 768, dtype: str = "float64") -> list[Any]:
    """``matmul`` in double precision."""
    return _matmul(m, n, k, dtype)


@_workload
def int8_matmul_add(m: int = 512, n: int = 512, k: int = 512, dtype: str = "int8") -> list[Any]:
    """``D[m, n] = A[m, k] @ B[n, k].T + C``, with C and D in the wider type of the sum."""
    a, b = te.placeholder((m, k), dtype, "A"), te.placeholder((n, k), dtype, "B")
    c, r = te.placeholder((m, n), _wide(dtype), "C"), te.reduce_axis((0, k), "k")
    temp = _stage("temp", "multiply", (m, n), lambda i, j: te.sum(_product(a(i, r), b(j, r)), r))
    return [a, b, c, _stage("D", "add", (m, n), lambda i, j: temp(i, j) + c(i, j))]


@_workload
def dense_gelu(m: int = 128, n: int = 3072, k: int = 768, dtype: str = "float32") -> list[Any]:
    """``Y[m, n] = gelu(X[m, k] @ W[n, k].T + bias)``, with erf."""
    wide = _need_float("dense_gelu", dtype)
    x, w = te.placeholder((m, k), dtype, "X"), te.placeholder((n, k), dtype, "W")
    bias, r = te.placeholder((n,), dtype, "bias"), te.reduce_axis((0, k), "k")
    total = _stage("total", "dense", (m, n), lambda i, j: te.sum(_product(x(i, r), w(j, r)), r))

    def gelu(i: Any, j: Any) -> Any:
        value = total(i, j) + ir.cast(bias(j), wide)
        half, one, scale = (tirx.const(number, wide) for number in (0.5, 1, math.sqrt(0.5)))
        return ir.cast(half * value * (one + tirx.erf(value * scale)), dtype)

    return [x, w, bias, _stage("Y", "gelu", (m, n), gelu)]


@_workload
def batch_matmul(
    batch: int = 12, m: int = 128, n: int = 128, k: int = 64, dtype: str = "float32"
) -> list[Any]:
    """``C[batch, m, n] = A[batch, m, k] @ B[batch, n, k].T``"""
    a, b = te.placeholder((batch, m, k), dtype, "A"), te.placeholder((batch, n, k), dtype, "B")
    r = te.reduce_axis((0, k), "k")

    def cell(h: Any, i: Any, j: Any) -> Any:
        return te.sum(_product(a(h, i, r), b(h, j, r)), r)

    return [a, b, _contraction("C", "matmul", (batch, m, n), dtype, cell)]


@_workload
def gemv(m: int = 4096, k: int = 4096, dtype: str = "float32") -> list[Any]:
    """``y[m] = W[m, k] @ x[k]``"""
    w, x = te.placeholder((m, k), dtype, "W"), te.placeholder((k,), dtype, "x")
    r = te.reduce_axis((0, k), "k")
    return [
        w,
        x,
        _contraction("y", "gemv", (m,), dtype, lambda i: te.sum(_product(w(i, r), x(r)), r)),
    ]


def _windows(
    x: Any, kernel: int, stride: int, padding: int, dilation: int
) -> tuple[Callable[..., Any], tuple[int, int, int], list[Any]]:
    """For an NHWC tensor: the element under a window, the output's NHW, and the window's axes."""
    batch, height, width, channels = (int(size) for size in x.shape)
    span = (kernel - 1) * dilation + 1
    if span > min(height, width) + 2 * padding:
        raise ProgramError(f"a window of {span} is larger than the padded {height}x{width} image.")

    def pad(n: Any, h: Any, w: Any, c: Any) -> Any:
        inside = tirx.all(h >= padding, h < height + padding, w >= padding, w < width + padding)
        return tirx.if_then_else(inside, x(n, h - padding, w - padding, c), tirx.const(0, x.dtype))

    shape = (batch, height + 2 * padding, width + 2 * padding, channels)
    padded = _stage("padded", "pad", shape, pad) if padding else x
    r, s = te.reduce_axis((0, kernel), "r"), te.reduce_axis((0, kernel), "s")

    def under(n: Any, h: Any, w: Any, c: Any) -> Any:
        return padded(n, h * stride + r * dilation, w * stride + s * dilation, c)

    rows, columns = ((size - span) // stride + 1 for size in shape[1:3])
    return under, (batch, rows, columns), [r, s]


@_workload
def conv_relu(
    batch: int = 1,
    height: int = 56,
    width: int = 56,
    channels: int = 64,
    filters: int = 64,
    kernel: int = 3,
    stride: int = 1,
    padding: int = 1,
    dilation: int = 1,
    dtype: str = "float32",
) -> list[Any]:
    """``Y = relu(conv2d(X, W[filters, kernel, kernel, channels]) + bias)``, in NHWC."""
    x = te.placeholder((batch, height, width, channels), dtype, "X")
    weights = te.placeholder((filters, kernel, kernel, channels), dtype, "W")
    bias = te.placeholder((filters,), _result_type(dtype), "bias")
    under, image, (r, s) = _windows(x, kernel, stride, padding, dilation)
    c, wide = te.reduce_axis((0, channels), "c"), _wide(dtype)

    def convolve(n: Any, h: Any, w: Any, f: Any) -> Any:
        return te.sum(_product(under(n, h, w, c), weights(f, r, s, c)), [r, s, c])

    def relu(n: Any, h: Any, w: Any, f: Any) -> Any:
        value = total(n, h, w, f) + ir.cast(bias(f), wide)
        return ir.cast(tirx.max(value, tirx.const(0, wide)), _result_type(dtype))

    total = _stage("total", "conv", (*image, filters), convolve)
    return [x, weights, bias, _stage("Y", "relu", (*image, filters), relu)]


@_workload
def depthwise(
    batch: int = 1,
    height: int = 112,
    width: int = 112,
    channels: int = 32,
    kernel: int = 3,
    stride: int = 1,
    padding: int = 1,
    dilation: int = 1,
    dtype: str = "float32",
) -> list[Any]:
    """``Y = conv2d(X, W[channels, kernel, kernel])``, each channel on its own, in NHWC."""
    x = te.placeholder((batch, height, width, channels), dtype, "X")
    weights = te.placeholder((channels, kernel, kernel), dtype, "W")
    under, image, (r, s) = _windows(x, kernel, stride, padding, dilation)

    def convolve(n: Any, h: Any, w: Any, c: Any) -> Any:
        return te.sum(_product(under(n, h, w, c), weights(c, r, s)), [r, s])

    return [x, weights, _contraction("Y", "depthwise", (*image, channels), dtype, convolve)]


def _exponentials(value: Callable[..., Any], shape: tuple[int, ...]) -> tuple[Any, Any]:
    """``exp(value - its maximum)`` along the last axis, and its sums."""
    r, s = te.reduce_axis((0, shape[-1]), "k"), te.reduce_axis((0, shape[-1]), "k")
    peak = _stage("peak", "max", shape[:-1], lambda *i: te.max(value(*i, r), r))
    powers = _stage("powers", "exp", shape, lambda *i: tirx.exp(value(*i) - peak(*i[:-1])))
    return powers, _stage("total", "sum", shape[:-1], lambda *i: te.sum(powers(*i, s), s))


@_workload
def softmax(rows: int = 2048, cols: int = 512, dtype: str = "float32") -> list[Any]:
    """``Y = softmax(X)`` along each row."""
    wide, x = _need_float("softmax", dtype), te.placeholder((rows, cols), dtype, "X")
    powers, total = _exponentials(lambda i, j: ir.cast(x(i, j), wide), (rows, cols))
    y = _stage("Y", "divide", (rows, cols), lambda i, j: ir.cast(powers(i, j) / total(i), dtype))
    return [x, y]


@_workload
def layer_norm(rows: int = 1024, cols: int = 768, dtype: str = "float32") -> list[Any]:
    """``Y = (X - mean) / sqrt(variance + 1e-5) * scale + shift`` along each row."""
    wide, x = _need_float("layer_norm", dtype), te.placeholder((rows, cols), dtype, "X")
    scale, shift = (te.placeholder((cols,), dtype, name) for name in ("scale", "shift"))
    r, s = te.reduce_axis((0, cols), "k"), te.reduce_axis((0, cols), "k")
    share, epsilon = tirx.const(1 / cols, wide), tirx.const(1e-5, wide)
    total = _stage("total", "sum", (rows,), lambda i: te.sum(ir.cast(x(i, r), wide), r))

    def centred(i: Any, j: Any) -> Any:
        return ir.cast(x(i, j), wide) - total(i) * share

    def normalised(i: Any, j: Any) -> Any:
        value = centred(i, j) * tirx.rsqrt(squares(i) * share + epsilon)
        return ir.cast(value * ir.cast(scale(j), wide) + ir.cast(shift(j), wide), dtype)

    squares = _stage(
        "squares", "variance", (rows,), lambda i: te.sum(centred(i, s) * centred(i, s), s)
    )
    return [x, scale, shift, _stage("Y", "normalise", (rows, cols), normalised)]


@_workload
def attention(
    heads: int = 12, length: int = 256, width: int = 64, dtype: str = "float32"
) -> list[Any]:
    """``O = softmax(Q @ K.T / sqrt(width)) @ V`` for each head."""
    wide, shape = _need_float("attention", dtype), (heads, length, width)
    q, k, v = (te.placeholder(shape, dtype, name) for name in "QKV")
    d, r = te.reduce_axis((0, width), "k"), te.reduce_axis((0, length), "k")
    square, scale = (heads, length, length), tirx.const(width**-0.5, wide)
    scores = _stage(
        "S", "scores", square, lambda h, i, j: te.sum(_product(q(h, i, d), k(h, j, d)), d)
    )
    powers, total = _exponentials(lambda h, i, j: scores(h, i, j) * scale, square)
    mixed = _stage(
        "mixed", "mix", shape, lambda h, i, j: te.sum(_product(powers(h, i, r), v(h, r, j)), r)
    )
    out = _stage("O", "divide", shape, lambda h, i, j: ir.cast(mixed(h, i, j) / total(h, i), dtype))
    return [q, k, v, out]
