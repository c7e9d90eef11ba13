"""The catalogue: the benchmark suite's workloads, at any shape and type.

Each default is the suite's own shape. A size that is given as None is symbolic, under its own name.
"""

import inspect
import math
from collections.abc import Callable, Collection
from functools import wraps
from numbers import Integral
from typing import Any, ParamSpec

from tvm import te, tirx
from tvm.te import Tensor

from .. import ir
from ..dtypes import SUPPORTED
from ..errors import ProgramError, unknown_name
from ..frontends.normalize import normalize
from ..ir import Expr, IterVar
from ..limits import MAX_ELEMENTS
from ..program import Program

_Options = ParamSpec("_Options")

_NEVER_SYMBOLIC = ("dtype", "kernel", "stride", "padding", "dilation")

CATALOGUE: dict[str, Callable[..., Program]] = {}


def _workload(tensors_of: Callable[_Options, list[Tensor]]) -> Callable[_Options, Program]:
    """Turns a function that lists TE tensors into a catalogue entry, which returns a program."""
    name, signature = tensors_of.__name__, inspect.signature(tensors_of)

    @wraps(tensors_of)
    def make(*args: _Options.args, **kwargs: _Options.kwargs) -> Program:
        for option in kwargs.keys() - signature.parameters.keys():
            raise ProgramError(f"{name}: {unknown_name('option', option, signature.parameters)}")
        given = signature.bind(*args, **kwargs).arguments
        options = {option: _checked_option(name, option, value) for option, value in given.items()}
        tensors = tensors_of(**options)  # type: ignore[call-arg, arg-type]
        return Program(normalize(_with_block_names(te.create_prim_func(tensors)), {}), name)

    CATALOGUE[name] = make
    return make


def _with_block_names(func: ir.Func) -> ir.Func:
    """Gives each block the name that ``_stage`` chose. TVM would name it after its buffer."""

    def rename(stmt: ir.Stmt) -> ir.Stmt:
        if not isinstance(stmt, ir.BlockRealize):
            return stmt
        name = str(stmt.block.annotations["block_name"])
        return ir.replace_block(stmt, name_hint=name, annotations={})

    return ir.with_root(func, ir.transform(func.body.block.body, rename))


def _checked_option(name: str, option: str, value: object) -> int | str | Expr:
    if value is None and option not in _NEVER_SYMBOLIC:
        return tirx.Var(option, "int32")
    if option == "dtype":
        dtype = str(getattr(value, "__name__", value))
        if dtype not in SUPPORTED[:-1]:
            raise ProgramError(f"{name}: {unknown_name('dtype', dtype, SUPPORTED[:-1])}")
        return dtype
    minimum = 0 if option == "padding" else 1
    if not isinstance(value, Integral) or not minimum <= int(value) <= MAX_ELEMENTS:
        limits = f"from {minimum} to {MAX_ELEMENTS:,}"
        raise ProgramError(f"{name}: {option} must be an integer {limits}, not {value!r}.")
    return int(value)


def parsed_spec(spec: str) -> tuple[str, dict[str, Any]]:
    """Splits a text such as ``matmul:m=64,n=64`` into the workload's name and its options."""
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
    """Returns the text that names a workload with these options, such as ``matmul:m=64``."""
    return f"{name}:{','.join(f'{key}={value}' for key, value in options.items())}".rstrip(":")


def from_spec(spec: str, symbolic: Collection[str] = ()) -> Program:
    """Returns the program that a text such as ``matmul:m=64,n=64,dtype=float64`` names.

    ``symbolic`` names options that stay open.
    """
    name, options = parsed_spec(spec)
    for option in options.keys() & symbolic:
        raise ProgramError(f"{name}: {option} is given both a value and a range.")
    return CATALOGUE[name](**options, **dict.fromkeys(symbolic))


def is_matmul(program: Program) -> bool:
    """Whether a program has the structure of a float matrix product, whatever its names."""
    shapes: list[Any] = [argument.shape for argument in program.arguments]
    dtype = program.arguments[0].dtype
    if program.sizes or list(map(len, shapes)) != [2, 2, 2] or dtype not in ("float32", "float64"):
        return False
    (m, k), (_, n) = shapes[:2]
    return shapes[2] == (m, n) and program.key == matmul(m, n, k, dtype).key


def _sum_type(dtype: str) -> str:
    """The type in which products of a type are summed."""
    if ir.is_float(dtype):
        return "float64" if dtype == "float64" else "float32"
    return dtype if dtype.endswith(("32", "64")) else "int32"


def _result_type(dtype: str) -> str:
    return dtype if ir.is_float(dtype) else _sum_type(dtype)


def _float_sum_type(name: str, dtype: str) -> str:
    """Like ``_sum_type``, for a workload that refuses integer types."""
    if not ir.is_float(dtype):
        raise ProgramError(f"{name} needs a float dtype, not {dtype}.")
    return _sum_type(dtype)


def _stage(name: str, block: str, shape: tuple[int, ...], element: Callable[..., Expr]) -> Tensor:
    """Returns a computed tensor, whose buffer and block each have a name of their own."""
    return te.compute(shape, element, name=name, attrs={"block_name": block})


def _product(a: Expr, b: Expr) -> Expr:
    sum_type = _sum_type(ir.dtype_of(a))
    return ir.cast(a, sum_type) * ir.cast(b, sum_type)


def _contraction(
    name: str, block: str, shape: tuple[int, ...], dtype: str, element: Callable[..., Expr]
) -> Tensor:
    """A sum of products, rounded to a narrow float type only at its end."""
    if _result_type(dtype) == _sum_type(dtype):
        return _stage(name, block, shape, element)
    total = _stage("total", block, shape, element)
    return _stage(name, "narrow", shape, lambda *at: ir.cast(total(*at), dtype))


def _matmul(m: int, n: int, k: int, dtype: str) -> list[Tensor]:
    a, b = te.placeholder((m, k), dtype, "A"), te.placeholder((k, n), dtype, "B")
    r = te.reduce_axis((0, k), "k")
    c = _contraction(
        "C", "matmul", (m, n), dtype, lambda i, j: te.sum(_product(a(i, r), b(r, j)), r)
    )
    return [a, b, c]


@_workload
def matmul(m: int = 1024, n: int = 1024, k: int = 1024, dtype: str = "float32") -> list[Tensor]:
    """``C[m, n] = A[m, k] @ B[k, n]``"""
    return _matmul(m, n, k, dtype)


@_workload
def matmul_prime(m: int = 509, n: int = 521, k: int = 503, dtype: str = "float32") -> list[Tensor]:
    """``matmul`` at sizes that no tile divides."""
    return _matmul(m, n, k, dtype)


@_workload
def matmul_f64(m: int = 768, n: int = 768, k: int = 768, dtype: str = "float64") -> list[Tensor]:
    """``matmul`` in double precision."""
    return _matmul(m, n, k, dtype)


@_workload
def int8_matmul_add(m: int = 512, n: int = 512, k: int = 512, dtype: str = "int8") -> list[Tensor]:
    """``D[m, n] = A[m, k] @ B[n, k].T + C``, with C and D in the wider type of the sum."""
    a, b = te.placeholder((m, k), dtype, "A"), te.placeholder((n, k), dtype, "B")
    c, r = te.placeholder((m, n), _sum_type(dtype), "C"), te.reduce_axis((0, k), "k")
    temp = _stage("temp", "multiply", (m, n), lambda i, j: te.sum(_product(a(i, r), b(j, r)), r))
    return [a, b, c, _stage("D", "add", (m, n), lambda i, j: temp(i, j) + c(i, j))]


@_workload
def dense_gelu(m: int = 128, n: int = 3072, k: int = 768, dtype: str = "float32") -> list[Tensor]:
    """``Y[m, n] = gelu(X[m, k] @ W[n, k].T + bias)``, with erf."""
    sum_type = _float_sum_type("dense_gelu", dtype)
    x, w = te.placeholder((m, k), dtype, "X"), te.placeholder((n, k), dtype, "W")
    bias, r = te.placeholder((n,), dtype, "bias"), te.reduce_axis((0, k), "k")
    total = _stage("total", "dense", (m, n), lambda i, j: te.sum(_product(x(i, r), w(j, r)), r))

    def gelu(i: Expr, j: Expr) -> Expr:
        value = total(i, j) + ir.cast(bias(j), sum_type)
        half, one, scale = (tirx.const(number, sum_type) for number in (0.5, 1, math.sqrt(0.5)))
        return ir.cast(half * value * (one + tirx.erf(value * scale)), dtype)

    return [x, w, bias, _stage("Y", "gelu", (m, n), gelu)]


@_workload
def batch_matmul(
    batch: int = 12, m: int = 128, n: int = 128, k: int = 64, dtype: str = "float32"
) -> list[Tensor]:
    """``C[batch, m, n] = A[batch, m, k] @ B[batch, n, k].T``"""
    a, b = te.placeholder((batch, m, k), dtype, "A"), te.placeholder((batch, n, k), dtype, "B")
    r = te.reduce_axis((0, k), "k")

    def element(h: Expr, i: Expr, j: Expr) -> Expr:
        return te.sum(_product(a(h, i, r), b(h, j, r)), r)

    return [a, b, _contraction("C", "matmul", (batch, m, n), dtype, element)]


@_workload
def gemv(m: int = 4096, k: int = 4096, dtype: str = "float32") -> list[Tensor]:
    """``y[m] = W[m, k] @ x[k]``"""
    w, x = te.placeholder((m, k), dtype, "W"), te.placeholder((k,), dtype, "x")
    r = te.reduce_axis((0, k), "k")
    y = _contraction("y", "gemv", (m,), dtype, lambda i: te.sum(_product(w(i, r), x(r)), r))
    return [w, x, y]


def _windows(
    x: Tensor, kernel: int, stride: int, padding: int, dilation: int
) -> tuple[Callable[..., Expr], tuple[int, int, int], list[IterVar]]:
    """Pads an NHWC tensor for a convolution, and returns three things.

    They are a function from an output position and a channel to the input element under the window,
    the output's batch size, height and width, and the window's two reduction axes.
    """
    batch, height, width, channels = (ir.constant_int(size) or size for size in x.shape)
    span = (kernel - 1) * dilation + 1
    if any(isinstance(size, int) and span > size + 2 * padding for size in (height, width)):
        raise ProgramError(f"a window of {span} is larger than the padded {height}x{width} image.")

    def pad(n: Expr, h: Expr, w: Expr, c: Expr) -> Expr:
        inside = tirx.all(h >= padding, h < height + padding, w >= padding, w < width + padding)
        return tirx.if_then_else(inside, x(n, h - padding, w - padding, c), tirx.const(0, x.dtype))

    shape = (batch, height + 2 * padding, width + 2 * padding, channels)
    padded = _stage("padded", "pad", shape, pad) if padding else x
    r, s = te.reduce_axis((0, kernel), "r"), te.reduce_axis((0, kernel), "s")

    def window_element(n: Expr, h: Expr, w: Expr, c: Expr) -> Expr:
        return padded(n, h * stride + r * dilation, w * stride + s * dilation, c)

    rows, columns = ((size - span) // stride + 1 for size in shape[1:3])
    return window_element, (batch, rows, columns), [r, s]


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
) -> list[Tensor]:
    """``Y = relu(conv2d(X, W[filters, kernel, kernel, channels]) + bias)``, in NHWC."""
    x = te.placeholder((batch, height, width, channels), dtype, "X")
    weights = te.placeholder((filters, kernel, kernel, channels), dtype, "W")
    bias = te.placeholder((filters,), _result_type(dtype), "bias")
    window_element, image, (r, s) = _windows(x, kernel, stride, padding, dilation)
    c, sum_type = te.reduce_axis((0, channels), "c"), _sum_type(dtype)

    def convolve(n: Expr, h: Expr, w: Expr, f: Expr) -> Expr:
        return te.sum(_product(window_element(n, h, w, c), weights(f, r, s, c)), [r, s, c])

    def relu(n: Expr, h: Expr, w: Expr, f: Expr) -> Expr:
        value = total(n, h, w, f) + ir.cast(bias(f), sum_type)
        return ir.cast(tirx.max(value, tirx.const(0, sum_type)), _result_type(dtype))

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
) -> list[Tensor]:
    """``Y = conv2d(X, W[channels, kernel, kernel])``, each channel on its own, in NHWC."""
    x = te.placeholder((batch, height, width, channels), dtype, "X")
    weights = te.placeholder((channels, kernel, kernel), dtype, "W")
    window_element, image, (r, s) = _windows(x, kernel, stride, padding, dilation)

    def convolve(n: Expr, h: Expr, w: Expr, c: Expr) -> Expr:
        return te.sum(_product(window_element(n, h, w, c), weights(c, r, s)), [r, s])

    return [x, weights, _contraction("Y", "depthwise", (*image, channels), dtype, convolve)]


def _power(size: int | Expr, exponent: float, dtype: str) -> Expr:
    """One over a size, or over its root if the exponent is -0.5."""
    if isinstance(size, int):
        return tirx.const(1 / size if exponent == -1 else size**exponent, dtype)
    value = ir.cast(size, dtype)
    return tirx.const(1, dtype) / (value if exponent == -1 else tirx.sqrt(value))


def _exponentials(value: Callable[..., Expr], shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """``exp(value - its maximum)`` along the last axis, and its sums."""
    r, s = te.reduce_axis((0, shape[-1]), "k"), te.reduce_axis((0, shape[-1]), "k")
    peak = _stage("peak", "max", shape[:-1], lambda *i: te.max(value(*i, r), r))
    powers = _stage("powers", "exp", shape, lambda *i: tirx.exp(value(*i) - peak(*i[:-1])))
    return powers, _stage("total", "sum", shape[:-1], lambda *i: te.sum(powers(*i, s), s))


@_workload
def softmax(rows: int = 2048, cols: int = 512, dtype: str = "float32") -> list[Tensor]:
    """``Y = softmax(X)`` along each row."""
    sum_type, x = _float_sum_type("softmax", dtype), te.placeholder((rows, cols), dtype, "X")
    powers, total = _exponentials(lambda i, j: ir.cast(x(i, j), sum_type), (rows, cols))
    y = _stage("Y", "divide", (rows, cols), lambda i, j: ir.cast(powers(i, j) / total(i), dtype))
    return [x, y]


@_workload
def layer_norm(rows: int = 1024, cols: int = 768, dtype: str = "float32") -> list[Tensor]:
    """``Y = (X - mean) / sqrt(variance + 1e-5) * scale + shift`` along each row."""
    sum_type, x = _float_sum_type("layer_norm", dtype), te.placeholder((rows, cols), dtype, "X")
    scale, shift = (te.placeholder((cols,), dtype, name) for name in ("scale", "shift"))
    r, s = te.reduce_axis((0, cols), "k"), te.reduce_axis((0, cols), "k")
    inverse_count, epsilon = _power(cols, -1, sum_type), tirx.const(1e-5, sum_type)
    total = _stage("total", "sum", (rows,), lambda i: te.sum(ir.cast(x(i, r), sum_type), r))

    def centred(i: Expr, j: Expr) -> Expr:
        return ir.cast(x(i, j), sum_type) - total(i) * inverse_count

    def normalised(i: Expr, j: Expr) -> Expr:
        value = centred(i, j) * tirx.rsqrt(squares(i) * inverse_count + epsilon)
        return ir.cast(value * ir.cast(scale(j), sum_type) + ir.cast(shift(j), sum_type), dtype)

    squares = _stage(
        "squares", "variance", (rows,), lambda i: te.sum(centred(i, s) * centred(i, s), s)
    )
    return [x, scale, shift, _stage("Y", "normalise", (rows, cols), normalised)]


@_workload
def attention(
    heads: int = 12, length: int = 256, width: int = 64, dtype: str = "float32"
) -> list[Tensor]:
    """``O = softmax(Q @ K.T / sqrt(width)) @ V`` for each head."""
    sum_type, shape = _float_sum_type("attention", dtype), (heads, length, width)
    q, k, v = (te.placeholder(shape, dtype, name) for name in "QKV")
    d, r = te.reduce_axis((0, width), "k"), te.reduce_axis((0, length), "k")
    square, scale = (heads, length, length), _power(width, -0.5, sum_type)
    scores = _stage(
        "S", "scores", square, lambda h, i, j: te.sum(_product(q(h, i, d), k(h, j, d)), d)
    )
    powers, total = _exponentials(lambda h, i, j: scores(h, i, j) * scale, square)
    mixed = _stage(
        "mixed", "mix", shape, lambda h, i, j: te.sum(_product(powers(h, i, r), v(h, r, j)), r)
    )
    out = _stage("O", "divide", shape, lambda h, i, j: ir.cast(mixed(h, i, j) / total(h, i), dtype))
    return [q, k, v, out]
