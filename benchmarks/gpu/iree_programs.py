"""The twelve workloads written in StableHLO, so that IREE can compile them."""

import math
from collections.abc import Callable, Sequence

from tilewright.programs.dtypes import Array

_TYPES = {"float32": "f32", "float64": "f64", "int8": "i8", "int32": "i32"}


class HloValue:
    """An SSA value. Each method appends operations to ``lines``, which all values weight."""

    def __init__(self, lines: list[str], name: str, shape: Sequence[int], element: str) -> None:
        self.lines, self.name, self.shape, self.element = lines, name, tuple(shape), element

    @property
    def type(self) -> str:
        return f"tensor<{'x'.join([*map(str, self.shape), self.element])}>"

    def emit(
        self, text: str, operands: Sequence["HloValue"], shape: Sequence[int], element: str = ""
    ) -> "HloValue":
        """Appends one operation, and returns its result."""
        result = HloValue(self.lines, f"%v{len(self.lines)}", shape, element or self.element)
        types = ", ".join(operand.type for operand in operands)
        self.lines.append(f"{result.name} = {text} : ({types}) -> {result.type}")
        return result

    def apply(self, op: str, *others: "HloValue | float") -> "HloValue":
        """Applies an elementwise operation. Numbers are broadcast to this value's shape."""
        operands = [self] + [
            o if isinstance(o, HloValue) else self.constant(o).broadcast(self.shape, [])
            for o in others
        ]
        name = op if "." in op else f"stablehlo.{op}"
        return self.emit(f'"{name}"({", ".join(o.name for o in operands)})', operands, self.shape)

    def constant(self, value: float) -> "HloValue":
        return self.emit(
            f'"stablehlo.constant"() {{value = dense<{value:e}> : tensor<f32>}}', [], ()
        )

    def broadcast(self, shape: Sequence[int], dims: Sequence[int]) -> "HloValue":
        return self.emit(
            f"stablehlo.broadcast_in_dim {self.name}, dims = {list(dims)}", [self], shape
        )

    def along_rows(self, like: "HloValue") -> "HloValue":
        """Broadcasts this vector to every row of ``like``."""
        return self.broadcast(like.shape, [len(like.shape) - 1])

    def reduce_rows(self, op: str, start: float) -> "HloValue":
        """Reduces along the last axis, and broadcasts the result back to this value's shape."""
        last, init = len(self.shape) - 1, self.constant(start)
        text = f"stablehlo.reduce({self.name} init: {init.name}) applies stablehlo.{op} "
        text += f"across dimensions = [{last}]"
        return self.emit(text, [self, init], self.shape[:-1]).broadcast(self.shape, range(last))

    def dot(self, other: "HloValue", axis: int, element: str = "") -> "HloValue":
        """Contracts the last axis with ``axis`` of ``other``. Leading axes are batch axes."""
        batch = list(range(len(self.shape) - 2))
        kept = [size for n, size in enumerate(other.shape) if n != axis and n not in batch]
        dims = f"batching_dims = {batch} x {batch}, " * bool(batch)
        dims += f"contracting_dims = [{len(self.shape) - 1}] x [{axis}]"
        text = f"stablehlo.dot_general {self.name}, {other.name}, {dims}"
        return self.emit(text, [self, other], (*self.shape[:-1], *kept), element)

    def convolve(self, weights: "HloValue", groups: int) -> "HloValue":
        text = (
            f"stablehlo.convolution({self.name}, {weights.name}) "
            "dim_numbers = [b, 0, 1, f]x[o, 0, 1, i]->[b, 0, 1, f], "
            "window = {pad = [[1, 1], [1, 1]]} "
            f"{{batch_group_count = 1 : i64, feature_group_count = {groups} : i64}}"
        )
        return self.emit(text, [self, weights], (*self.shape[:-1], weights.shape[0]))


def softmax(x: HloValue) -> HloValue:
    powers = x.apply("subtract", x.reduce_rows("maximum", -3e38)).apply("exponential")
    return powers.apply("divide", powers.reduce_rows("add", 0))


def dense_gelu(x: HloValue, w: HloValue, bias: HloValue) -> HloValue:
    y = x.dot(w, 1)
    y = y.apply("add", bias.along_rows(y))
    erf = y.apply("multiply", 0.5**0.5).apply("chlo.erf")
    return erf.apply("add", 1).apply("multiply", y).apply("multiply", 0.5)


def conv_relu(x: HloValue, w: HloValue, bias: HloValue) -> HloValue:
    y = x.convolve(w, 1)
    return y.apply("add", bias.along_rows(y)).apply("maximum", 0)


def depthwise(x: HloValue, w: HloValue) -> HloValue:
    return x.convolve(w.emit(f"stablehlo.reshape {w.name}", [w], (*w.shape, 1)), w.shape[0])


def layer_norm(x: HloValue, scale: HloValue, shift: HloValue) -> HloValue:
    weight = 1 / x.shape[-1]
    centred = x.apply("subtract", x.reduce_rows("add", 0).apply("multiply", weight))
    variance = centred.apply("multiply", centred).reduce_rows("add", 0).apply("multiply", weight)
    normal = centred.apply("multiply", variance.apply("add", 1e-5).apply("rsqrt"))
    return normal.apply("multiply", scale.along_rows(x)).apply("add", shift.along_rows(x))


BY_WORKLOAD: dict[str, Callable[..., HloValue]] = {
    **dict.fromkeys(("matmul", "matmul_prime", "matmul_f64", "gemv"), lambda a, b: a.dot(b, 0)),
    "int8_matmul_add": lambda a, b, c: a.dot(b, 1, "i32").apply("add", c),
    "batch_matmul": lambda a, b: a.dot(b, 2),
    "attention": lambda q, k, v: softmax(
        q.dot(k, 2).apply("multiply", 1 / math.sqrt(q.shape[-1]))
    ).dot(v, 1),
    **{f.__name__: f for f in (softmax, dense_gelu, conv_relu, depthwise, layer_norm)},
}


def module_for(workload: str, inputs: Sequence[Array]) -> str:
    """Returns the MLIR text of a workload, for inputs of these shapes and types."""
    lines: list[str] = []
    tensors = [
        HloValue(lines, f"%in{n}", x.shape, _TYPES[x.dtype.name]) for n, x in enumerate(inputs)
    ]
    result = BY_WORKLOAD[workload](*tensors)
    signature = ", ".join(f"{tensor.name}: {tensor.type}" for tensor in tensors)
    body = "\n".join([*lines, f"return {result.name} : {result.type}"])
    return f"func.func @main({signature}) -> {result.type} {{\n{body}\n}}"
