"""The workloads in StableHLO, for IREE. Each takes the shapes of its inputs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

_TYPES = {"float32": "f32", "float64": "f64", "int8": "i8", "int32": "i32"}


class Tensor:
    def __init__(self, lines: list[str], name: str, shape: Sequence[int], element: str) -> None:
        self.lines, self.name, self.shape, self.element = lines, name, tuple(shape), element

    @property
    def type(self) -> str:
        return f"tensor<{'x'.join([*map(str, self.shape), self.element])}>"

    def derive(
        self, text: str, operands: Sequence["Tensor"], shape: Sequence[int], element: str = ""
    ) -> "Tensor":
        made = Tensor(self.lines, f"%v{len(self.lines)}", shape, element or self.element)
        types = ", ".join(operand.type for operand in operands)
        self.lines.append(f"{made.name} = {text} : ({types}) -> {made.type}")
        return made

    def apply(self, op: str, *others: "Tensor | float") -> "Tensor":
        operands = [
            self,
            *(
                o if isinstance(o, Tensor) else self.number(o).spread(self.shape, [])
                for o in others
            ),
        ]
        name = op if "." in op else f"stablehlo.{op}"
        return self.derive(f'"{name}"({", ".join(o.name for o in operands)})', operands, self.shape)

    def number(self, value: float) -> "Tensor":
        return self.derive(
            f'"stablehlo.constant"() {{value = dense<{value:e}> : tensor<f32>}}', [], ()
        )

    def spread(self, shape: Sequence[int], dims: Sequence[int]) -> "Tensor":
        return self.derive(
            f"stablehlo.broadcast_in_dim {self.name}, dims = {list(dims)}", [self], shape
        )

    def along_rows(self, like: "Tensor") -> "Tensor":
        return self.spread(like.shape, [len(like.shape) - 1])

    def folded(self, op: str, start: float) -> "Tensor":
        """Reduced along the last axis, and spread over it again."""
        last, init = len(self.shape) - 1, self.number(start)
        text = f"stablehlo.reduce({self.name} init: {init.name}) applies stablehlo.{op} "
        text += f"across dimensions = [{last}]"
        return self.derive(text, [self, init], self.shape[:-1]).spread(self.shape, range(last))

    def dot(self, other: "Tensor", axis: int, element: str = "") -> "Tensor":
        """Its last axis with one of another's. Leading axes of both are a batch."""
        batch = list(range(len(self.shape) - 2))
        kept = [size for n, size in enumerate(other.shape) if n != axis and n not in batch]
        dims = f"batching_dims = {batch} x {batch}, " * bool(batch)
        dims += f"contracting_dims = [{len(self.shape) - 1}] x [{axis}]"
        text = f"stablehlo.dot_general {self.name}, {other.name}, {dims}"
        return self.derive(text, [self, other], (*self.shape[:-1], *kept), element)

    def convolved(self, weights: "Tensor", groups: int) -> "Tensor":
        text = (
            f"stablehlo.convolution({self.name}, {weights.name}) "
            "dim_numbers = [b, 0, 1, f]x[o, 0, 1, i]->[b, 0, 1, f], "
            "window = {pad = [[1, 1], [1, 1]]} "
            f"{{batch_group_count = 1 : i64, feature_group_count = {groups} : i64}}"
        )
        return self.derive(text, [self, weights], (*self.shape[:-1], weights.shape[0]))


def softmax(x: Tensor) -> Tensor:
    powers = x.apply("subtract", x.folded("maximum", -3e38)).apply("exponential")
    return powers.apply("divide", powers.folded("add", 0))


def dense_gelu(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
    y = x.dot(w, 1)
    y = y.apply("add", bias.along_rows(y))
    return (
        y.apply("multiply", 0.5**0.5)
        .apply("chlo.erf")
        .apply("add", 1)
        .apply("multiply", y)
        .apply("multiply", 0.5)
    )


def conv_relu(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
    y = x.convolved(w, 1)
    return y.apply("add", bias.along_rows(y)).apply("maximum", 0)


def depthwise(x: Tensor, w: Tensor) -> Tensor:
    return x.convolved(w.derive(f"stablehlo.reshape {w.name}", [w], (*w.shape, 1)), w.shape[0])


def layer_norm(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    share = 1 / x.shape[-1]
    centred = x.apply("subtract", x.folded("add", 0).apply("multiply", share))
    variance = centred.apply("multiply", centred).folded("add", 0).apply("multiply", share)
    normal = centred.apply("multiply", variance.apply("add", 1e-5).apply("rsqrt"))
    return normal.apply("multiply", scale.along_rows(x)).apply("add", shift.along_rows(x))


BY_WORKLOAD: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("matmul", "matmul_prime", "matmul_f64", "gemv"), lambda a, b: a.dot(b, 0)),
    "int8_matmul_add": lambda a, b, c: a.dot(b, 1, "i32").apply("add", c),
    "batch_matmul": lambda a, b: a.dot(b, 2),
    "attention": lambda q, k, v: softmax(
        q.dot(k, 2).apply("multiply", 1 / math.sqrt(q.shape[-1]))
    ).dot(v, 1),
    **{f.__name__: f for f in (softmax, dense_gelu, conv_relu, depthwise, layer_norm)},
}


def module_for(workload: str, inputs: Sequence[np.ndarray[Any, Any]]) -> str:
    lines: list[str] = []
    tensors = [
        Tensor(lines, f"%in{n}", x.shape, _TYPES[x.dtype.name]) for n, x in enumerate(inputs)
    ]
    result = BY_WORKLOAD[workload](*tensors)
    signature = ", ".join(f"{tensor.name}: {tensor.type}" for tensor in tensors)
    body = "\n".join([*lines, f"return {result.name} : {result.type}"])
    return f"func.func @main({signature}) -> {result.type} {{\n{body}\n}}"
