"""Cuts an ATen graph into segments, which become programs, and the nodes that PyTorch runs.

A view belongs to no segment. Each segment that reads it indexes its base, and PyTorch makes it too
if anything else needs it, so that aliases and strides are just as in eager mode.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._pytree import tree_leaves
from tvm import tirx

from tilewright.programs.frontends.from_torch.importer import (
    SYMBOLIC,
    AtenImporter,
    is_check_of_tracing,
    type_of,
    value_of,
)
from tilewright.programs.frontends.graphs.dimensions import UnsupportedError
from tilewright.programs.frontends.graphs.graph import GraphTensor, TensorGraph
from tilewright.programs.frontends.graphs.movement import permute
from tilewright.programs.ir import Var
from tilewright.programs.program import Program


def hint_of(size: int | torch.SymInt) -> int:
    """Returns a size as it was when the graph was traced, without adding a guard on it."""
    return size if isinstance(size, int) else int(size.node.hint)


def memory_order(fake: torch.Tensor) -> list[int]:
    """Returns a tensor's axes from the outermost in memory. One with no stride stays in place."""
    strides = list(map(hint_of, fake.stride()))
    moving = [n for n, stride in enumerate(strides) if stride and hint_of(fake.shape[n]) > 1]
    places = dict(zip(moving, sorted(moving, key=lambda n: -strides[n]), strict=True))
    return [places.get(n, n) for n in range(len(strides))]


def inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def _is_view(node: Node) -> bool:
    source = node.args[0] if node.target is operator.getitem else node
    return bool(getattr(source.target, "is_view", False))


def _is_number(node: Node) -> bool:
    return isinstance(value_of(node), (*SYMBOLIC, int, float))


def _has_no_tensors(node: Node) -> bool:
    """Whether a node only reads sizes, computes with them, or asserts something of them."""
    if _is_number(node) and "sym_" in str(node.target):
        return True
    has_no_result = value_of(node) is None
    return all(map(_is_number, node.all_input_nodes)) and (has_no_result or _is_number(node))


class Segment:
    """A run of nodes that become one program. Its tensors are in the order of their memory."""

    def __init__(self, partition: "Partition") -> None:
        self._partition, self._graph = partition, TensorGraph()
        self._importer = AtenImporter(self._graph, partition.fake_mode, self._size_of)
        self._sizes: dict[Any, Var] = {}
        self._lowered: set[Node] = set()
        self.members: list[Node] = []
        self.outputs: list[Node] = []
        self._tensors: dict[Node, GraphTensor] = {}
        """What it takes from the nodes before it."""

    def _size_of(self, symbol: Any) -> Var:
        if symbol not in self._partition.symbols:
            raise UnsupportedError("a shape or a number depends on data")
        if symbol not in self._sizes:
            dtype = "int32" if symbol in self._partition.dimensions else "int64"
            self._sizes[symbol] = tirx.Var(self._graph.new_name(str(symbol)), dtype)
        return self._sizes[symbol]

    def _take(self, node: Node) -> None:
        if node in self._lowered or node.op == "get_attr":
            return
        if node in self._partition.views:
            self.lower(node)
        elif isinstance(fake := value_of(node), torch.Tensor):
            dtype, shape = type_of(fake), self._importer.shape(fake)
            order = memory_order(fake)
            self._tensors[node] = self._graph.input(
                node.name, [shape[n] for n in order], dtype, node in self._partition.weights
            )
            self._importer.define(fake, permute(self._tensors[node], inverse(order)))
            self._lowered.add(node)

    def lower(self, node: Node) -> None:
        for source in node.all_input_nodes:
            self._take(source)
        self._importer.lower(node)
        self._lowered.add(node)

    @cached_property
    def program(self) -> Program:
        """Its arguments are the ``inputs``, any constants of the graph, and the ``outputs``."""
        for size in self._told_sizes.values():
            self._graph.scalar_input(size)
        for node in self.outputs:
            tensor = self._importer.tensor(fake := value_of(node))
            self._graph.output(node.name, permute(tensor, memory_order(fake)))
        return self._graph.program("graph")

    @cached_property
    def _told_sizes(self) -> dict[Node, Var]:
        """The sizes that no input has as a dimension, by the node that holds each."""
        dims = {dim for tensor in self._tensors.values() for dim in tensor.shape}
        return {
            self._partition.symbols[s]: var for s, var in self._sizes.items() if var not in dims
        }

    @property
    def inputs(self) -> list[Node]:
        return [*self._tensors, *self._told_sizes]

    @property
    def weights(self) -> dict[int, str]:
        """The names in the program of the inputs that are weights, by their position."""
        pairs = enumerate(self._tensors.items())
        return {n: x.name for n, (node, x) in pairs if node in self._partition.weights}

    @property
    def typical_sizes(self) -> dict[str, int]:
        nodes = self._partition.symbols
        return {
            str(var.name): hint_of(value_of(nodes[symbol])) for symbol, var in self._sizes.items()
        }

    @property
    def work(self) -> int:
        """The elements that it reads and writes, by which a budget is shared."""
        values = tree_leaves(
            [value_of(x) for node in self.members for x in (node, *node.all_input_nodes)]
        )
        return 1 + sum(hint_of(x.numel()) for x in values if isinstance(x, torch.Tensor))


class Partition:
    """``weights`` are the inputs that seldom change. ``causes`` says what is left to PyTorch."""

    def __init__(self, module: GraphModule, fake_mode: Any, weights: set[Node]) -> None:
        self._module, self.fake_mode, nodes = module, fake_mode, list(module.graph.nodes)
        inputs = {node: value_of(node) for node in nodes if node.op == "placeholder"}
        self.symbols = {x.node.expr: n for n, x in inputs.items() if isinstance(x, torch.SymInt)}
        tensors = [
            x for x in tree_leaves(list(map(value_of, nodes))) if isinstance(x, torch.Tensor)
        ]
        self.dimensions = free_symbols([x.shape for x in tensors])
        self.weights = {
            n
            for n in weights
            if isinstance(inputs[n], torch.Tensor) and not free_symbols(inputs[n].shape)
        }
        self.views: set[Node] = set()
        self.causes: list[tuple[Node, object]] = []
        self._owners: dict[Node, Segment] = {}
        segment = Segment(self)
        for node in (node for node in nodes if node.op == "call_function"):
            segment = self._place(node, segment)
        segments = dict.fromkeys(self._owners.values())
        for segment in segments:
            segment.outputs = [node for node in segment.members if self._is_output(node, segment)]
        self.segments = [segment for segment in segments if segment.outputs]

    def _place(self, node: Node, segment: Segment) -> Segment:
        """Returns the segment that later nodes may join."""
        if _has_no_tensors(node) or is_check_of_tracing(node):
            return segment
        if (
            node.target is operator.getitem
            and node.args[0] not in self._owners
            and node.args[0] not in self.views
        ):
            return Segment(self) if segment.members else segment
        try:
            segment.lower(node)
        except UnsupportedError as error:
            self.causes.append((node, error))
            return Segment(self)
        if _is_view(node):
            self.views.add(node)
        else:
            self._owners[node] = segment
            segment.members.append(node)
        return segment

    def _is_output(self, node: Node, segment: Segment) -> bool:
        def needs(user: Node) -> bool:
            if user in self._owners:
                return self._owners[user] is not segment
            if user in self.views or (user.op != "output" and _has_no_tensors(user)):
                return any(map(needs, user.users))
            return not is_check_of_tracing(user)

        return any(map(needs, node.users))

    def module_with(
        self, kernels: Mapping[Segment, Callable[..., Sequence[torch.Tensor]]]
    ) -> GraphModule:
        """Returns the graph with a call of its kernel in place of each of some segments."""
        graph, new = Graph(), dict[Node, Node]()
        for node in self._module.graph.nodes:
            segment = self._owners.get(node)
            if segment is not None and segment in kernels:
                if node is segment.members[0]:
                    call = graph.call_function(
                        kernels[segment], tuple(new[x] for x in segment.inputs)
                    )
                    new |= {
                        x: graph.call_function(operator.getitem, (call, n))
                        for n, x in enumerate(segment.outputs)
                    }
            elif all(x in new for x in node.all_input_nodes) and not is_check_of_tracing(node):
                new[node] = graph.node_copy(node, new.__getitem__)
        graph.eliminate_dead_code()
        return GraphModule(self._module, graph)
