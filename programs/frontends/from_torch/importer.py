"""Lowers the nodes of a functional ATen graph into a tensor graph.

PyTorch has already inferred every shape and type, as fake tensors. An operator with no lowering is
decomposed by running PyTorch's own decomposition on those, and lowering each call that it makes.
"""

import inspect
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any

import sympy
import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from tvm import tirx

from ... import ir
from ...catalogue.library_calls import as_array
from ...errors import last_line
from ...ir import Expr, Var
from ...limits import MAX_ELEMENTS
from ..graphs.dimensions import Dim, Shape, UnsupportedError, canonical, is_empty
from ..graphs.graph import GraphTensor, TensorGraph, checked_type
from ..graphs.movement import broadcast_to
from . import elementwise, networks, shapes  # noqa: F401
from .registry import LOWERINGS, Inferred

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_SETTLED_OPTIONS = {
    "dtype",
    "layout",
    "device",
    "pin_memory",
    "memory_format",
    "non_blocking",
    "requires_grad",
}
"""These only affect the result's description, which PyTorch has inferred."""
_MAX_RECURSION = 8
"""A decomposition may call its own operator, as one does for each further axis."""
_SIZE_OPERATORS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": tirx.max,
    "Min": tirx.min,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), tirx.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), tirx.floormod),
}
"""By the name of SymPy's class."""


def type_of(tensor: torch.Tensor) -> str:
    """Returns a tensor's type, after checking that a kernel could take it."""
    is_plain = tensor.layout == torch.strided and not (tensor.is_neg() or tensor.is_nested)
    if tensor.device.type != "cpu" or not is_plain:
        raise UnsupportedError("it has a tensor that is not a dense one on the CPU")
    return checked_type(str(tensor.dtype).removeprefix("torch."))


def value_of(node: Node) -> Any:
    """Returns a node's fake value, or the real tensor of an attribute."""
    if node.op == "get_attr":
        return operator.attrgetter(node.target)(node.graph.owning_module)
    return node.meta.get("val")


def is_check_of_tracing(node: Node) -> bool:
    """Whether a node only asserts a type or a device, which no call of a kernel can change."""
    return node.target is torch.ops.aten._assert_tensor_metadata.default


def name_of(node: Node) -> str:
    """Returns the path of the module that a node comes from, or else the node's own name."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    path = paths[-1].removeprefix("L['self']") if paths else ""
    return str(path.replace("_modules", "") or node.name)


class _Decomposing(TorchDispatchMode):
    def __init__(self, lower: Callable[..., None]) -> None:
        super().__init__()
        self._lower = lower

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op._schema.is_mutable or any(isinstance(x, torch.Tensor) for x in tree_leaves(result)):
            self._lower(op, args, kwargs or {}, result)
        return result


class AtenImporter:
    """``size_of`` returns the variable for one of PyTorch's symbols."""

    def __init__(self, graph: TensorGraph, fake_mode: Any, size_of: Callable[[Any], Var]) -> None:
        self.graph, self._fake_mode, self._size_of = graph, fake_mode, size_of
        self._tensors: dict[int, tuple[torch.Tensor, GraphTensor | None]] = {}
        """By the identity of a fake tensor, which is held so that no other takes its place."""
        self._decomposing: list[object] = []

    def dim(self, size: int | torch.SymInt) -> Dim:
        return size if isinstance(size, int) else canonical(self._expression(size.node.expr))

    def shape(self, tensor: torch.Tensor) -> Shape:
        return tuple(map(self.dim, tensor.shape))

    def _expression(self, expr: sympy.Expr) -> Expr:
        kind = type(expr).__name__
        if expr.is_Integer and abs(expr) <= MAX_ELEMENTS:
            return ir.integer(int(expr))
        if expr.is_Symbol:
            return self._size_of(expr)
        if kind == "Pow" and expr.exp.is_Integer and expr.exp > 0:
            return math.prod([self._expression(expr.base)] * int(expr.exp))
        if kind not in _SIZE_OPERATORS:
            raise UnsupportedError(f"it computes {expr} from sizes")
        return reduce(_SIZE_OPERATORS[kind], map(self._expression, expr.args))

    def require(self, condition: sympy.Basic) -> None:
        """Makes it an error of a call if its sizes do not meet a condition."""
        kind = type(condition).__name__
        if kind in ("BooleanTrue", "And"):
            for part in condition.args:
                self.require(part)
        elif kind in ("Equality", "LessThan", "StrictLessThan", "GreaterThan", "StrictGreaterThan"):
            sides = condition.args if kind == "Equality" else (condition.lts, condition.gts)
            low, high = map(self._expression, sides)
            self.graph.require(low + int(kind.startswith("Strict")), high)
            self.graph.require(high, low if kind == "Equality" else high)
        elif kind != "Unequality" or condition.rhs not in (0, 1):
            # PyTorch traces as if no size were 0 or 1, and means the graph for those too.
            raise UnsupportedError(f"it holds only where {condition}")

    def define(self, fake: torch.Tensor, tensor: GraphTensor | None) -> None:
        self._tensors[id(fake)] = fake, tensor

    def knows(self, fake: torch.Tensor) -> bool:
        return id(fake) in self._tensors

    def is_defined(self, fake: torch.Tensor) -> bool:
        return not self.knows(fake) or self._tensors[id(fake)][1] is not None

    def tensor(self, fake: torch.Tensor) -> GraphTensor:
        if not self.knows(fake):
            real = fake.constant if isinstance(fake, FakeTensor) else fake
            if real is None:
                raise UnsupportedError("it uses a tensor from outside the graph")
            type_of(real)
            with torch.utils._python_dispatch._disable_current_modes():
                self.define(fake, self.graph.literal("constant", as_array(real.clone())))
        if (found := self._tensors[id(fake)][1]) is None:
            raise UnsupportedError("a result that is only kept for gradients or indices is used")
        return found

    def _argument(self, value: object) -> object:
        if isinstance(value, torch.Tensor):
            return self.tensor(value)
        if isinstance(value, complex):
            raise UnsupportedError("it takes a complex number")
        if isinstance(value, torch.SymFloat | torch.SymBool):
            raise UnsupportedError(f"it takes the number {value}, which is only known in a call")
        if isinstance(value, torch.SymInt):
            expr = value.node.expr
            return int(expr) if expr.is_Integer else self._expression(expr)
        return value

    def lower(self, node: Node) -> None:
        """Defines a node's results. Raises ``UnsupportedError`` if it cannot."""
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), value_of)
        if node.target is operator.getitem:
            self.define(value_of(node), self._tensors[id(args[0][args[1]])][1])
            return
        if not isinstance(node.target, torch._ops.OpOverload):
            raise UnsupportedError("it is not an operator of ATen")
        self.graph.scope = name_of(node)
        self._lower(node.target, args, kwargs, results := value_of(node))
        for user in (user for user in node.users if user.target is operator.getitem and user.users):
            self.tensor(results[user.args[1]])

    def _lower(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        results = tree_leaves(result)
        if op._schema.is_mutable or not all(isinstance(x, torch.Tensor) for x in results):
            raise UnsupportedError("it has an effect, or a result that is not a tensor")
        if torch.Tag.nondeterministic_seeded in op.tags and "attention" not in str(op):
            raise UnsupportedError("it draws random numbers")
        if not results:
            return
        types, dims = list(map(type_of, results)), list(map(self.shape, results))
        lowering = LOWERINGS.get(str(op)) or LOWERINGS.get(str(op.overloadpacket))
        if all(map(is_empty, dims)):
            found: Sequence[GraphTensor | None] = [
                self.graph.full(shape, 0, own) for shape, own in zip(dims, types, strict=True)
            ]
        elif lowering is None:
            found = self._decomposed(op, args, kwargs)
        else:
            positional, named = tree_map(self._argument, _with_defaults(op, args, kwargs))

            def promoted() -> str:
                return checked_type(str(torch.result_type(*args[:2])).removeprefix("torch."))

            def layout() -> tuple[list[Dim], Dim]:
                return list(map(self.dim, args[0].stride())), self.dim(args[0].storage_offset())

            inferred = Inferred(self.graph, dims, types[0], promoted, layout)
            try:
                call = inspect.signature(lowering).bind(inferred, *positional, **named)
            except TypeError:
                raise UnsupportedError("it has options that are not supported") from None
            found = tree_leaves(lowering(*call.args, **call.kwargs))
        for fake, tensor, dtype, shape in zip(results, found, types, dims, strict=True):
            self.define(fake, tensor and _as_inferred(tensor.astype(dtype), shape))

    def _decomposed(
        self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> list[GraphTensor | None]:
        decompose = decomposition_table.get(op, op.decompose)
        if self._decomposing.count(op) > _MAX_RECURSION:
            raise UnsupportedError("it has no lowering")
        self._decomposing.append(op)
        try:
            with self._fake_mode, enable_python_dispatcher(), _Decomposing(self._lower):
                result = decompose(*args, **kwargs)
        except (RuntimeError, AssertionError, ValueError, IndexError, TypeError) as error:
            raise UnsupportedError(f"PyTorch cannot decompose it: {last_line(error)}") from error
        finally:
            self._decomposing.pop()
        if result is NotImplemented:
            raise UnsupportedError(f"it needs {op}" if self._decomposing else "it has no lowering")
        return [
            self._tensors[id(x)][1] if self.knows(x) else x if x is None else self.tensor(x)
            for x in tree_leaves(result)
        ]


def _with_defaults(
    op: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Returns all of a call's positional arguments, and all of its options that matter."""
    positional, named = list(args), {}
    for parameter in op._schema.arguments[len(args) :]:
        value = kwargs.get(parameter.name, parameter.default_value)
        if not parameter.kwarg_only:
            positional.append(value)
        elif parameter.name not in _SETTLED_OPTIONS:
            named[parameter.name] = value
    return positional, named


def _as_inferred(tensor: GraphTensor, shape: Shape) -> GraphTensor:
    """Broadcasts a result, and spells its symbolic dimensions as PyTorch does."""
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    differs = any(isinstance(a, int) and isinstance(b, int) and a not in (1, b) for a, b in pairs)
    if differs or len(tensor.shape) > len(shape):
        raise UnsupportedError(f"its lowering has the shape {tensor.shape}, and not {shape}")
    return broadcast_to(tensor, shape)


def describe(causes: Iterable[tuple[Node, object]]) -> str:
    """Returns a list of operators, each with the first reason for which it is not supported."""
    reasons: dict[str, object] = {}
    for node, cause in causes:
        target = getattr(node.target, "overloadpacket", None) or getattr(
            node.target, "__name__", node.target
        )
        reasons.setdefault(str(target), cause)
    return "; ".join(f"{name} ({cause})" for name, cause in reasons.items())
