"""From ``torch.export`` to a program."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ...catalogue.library_calls import as_array
from ...errors import ProgramError
from ...ir import Var
from ...limits import MAX_ELEMENTS
from ...program import Program
from ..graphs.dimensions import UnsupportedError
from ..graphs.graph import TensorGraph
from .importer import SYMBOLIC, AtenImporter, describe, is_check_of_tracing, type_of, value_of


def _as_module(function: Callable[..., object]) -> torch.nn.Module:
    """Returns a module with a function's own signature, from which the inputs get their names."""

    def forward(*args: object, **kwargs: object) -> object:
        return function(*args, **kwargs)

    module = torch.nn.Module()
    module.forward = (
        function if inspect.isfunction(function) or inspect.ismethod(function) else forward
    )
    return module


def exported(
    model: Callable[..., object],
    inputs: Sequence[object] | Mapping[str, object],
    dynamic_shapes: object,
) -> Any:
    """Returns the ``ExportedProgram``, with no operator that works in place."""
    module = model if isinstance(model, torch.nn.Module) else _as_module(model)
    args, kwargs = ((), dict(inputs)) if isinstance(inputs, Mapping) else (tuple(inputs), {})
    try:
        with torch.no_grad():
            traced = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
            return traced.run_decompositions({})
    except Exception as error:
        raise ProgramError(f"torch.export cannot trace the model: {error}") from error


class _ProgramImporter:
    def __init__(self, traced: Any) -> None:
        self._traced, self._graph, self._sizes = traced, TensorGraph(), dict[object, Var]()
        self._nodes = {node.name: node for node in traced.graph.nodes}
        inputs = [value_of(node) for node in traced.graph.find_nodes(op="placeholder")]
        self._fake_mode = detect_fake_mode(inputs) or FakeTensorMode()
        self._importer = AtenImporter(self._graph, self._fake_mode, self._size_of)
        self._causes: list[tuple[Node, object]] = []

    def _size_of(self, symbol: Any) -> Var:
        if symbol not in self._sizes:
            shapes = self._fake_mode.shape_env
            if not (sources := shapes.var_to_sources.get(symbol)):
                raise UnsupportedError("a shape depends on data")
            declared = (shapes.source_name_to_debug_name.get(source.name, "") for source in sources)
            found = re.search(r"(\w+)'?\]?\.size\(\)\[(\d+)\]$", sources[0].name)
            unnamed = f"{found[1]}_dim{found[2]}" if found else str(symbol)
            name = next(filter(str.isidentifier, declared), unnamed)
            self._sizes[symbol] = size = self._graph.new_size(name)
            # PyTorch traces as if every size were at least 2, and means the graph for less too.
            bounds = self._traced.range_constraints.get(symbol) or shapes.var_to_range[symbol]
            self._graph.require(int(bounds.lower) if bounds.lower > 2 else 0, size)
            if bounds.upper < MAX_ELEMENTS:
                self._graph.require(size, int(bounds.upper))
        return self._sizes[symbol]

    def _add_input(self, spec: Any, is_updated: bool) -> None:
        fake = value_of(self._nodes[spec.arg.name])
        if isinstance(fake, torch.SymInt):
            self._graph.scalar_input(self._size_of(fake.node.expr))
        elif not isinstance(fake, torch.Tensor):
            return
        elif spec.kind == InputKind.USER_INPUT or is_updated:
            shape, name = self._importer.shape(fake), spec.target or spec.arg.name
            self._importer.define(fake, self._graph.input(name, shape, type_of(fake)))
        else:
            type_of(weights := (self._traced.state_dict | self._traced.constants)[spec.target])
            self._importer.define(fake, self._graph.constant(spec.target, as_array(weights)))

    def _lower(self, node: Node) -> None:
        """After a failure, its results become inputs, so that later failures are found too."""
        value = value_of(node)
        is_size = isinstance(value, (*SYMBOLIC, int, float)) and not free_unbacked_symbols(value)
        if is_check_of_tracing(node) or (is_size and all(u.op != "output" for u in node.users)):
            return
        shapes = self._fake_mode.shape_env
        known = len(shapes.guards) if shapes else 0
        try:
            if node.target is torch.ops.aten._assert_scalar.default:
                self._importer.require(value_of(node.args[0]).node.expr)
                return
            self._importer.lower(node)
            # A decomposition may have branched on the sizes of the example.
            for guard in shapes.guards[known:] if shapes else ():
                self._importer.require(shapes.replace(guard.expr))
        except UnsupportedError as error:
            if all(self._is_known(value_of(source)) for source in node.all_input_nodes):
                self._causes.append((node, error))
            for fake in torch.utils._pytree.tree_leaves(value):
                self._stand_in_for(fake)

    def _is_known(self, value: object) -> bool:
        return not isinstance(value, torch.Tensor) or self._importer.is_defined(value)

    def _stand_in_for(self, fake: object) -> None:
        if isinstance(fake, torch.Tensor):
            try:
                stand_in = self._graph.input("unknown", self._importer.shape(fake), type_of(fake))
            except UnsupportedError:
                stand_in = None  # Its users cannot be judged, and are not listed.
            self._importer.define(fake, stand_in)

    def program(self, name: str) -> Program:
        signature, importer = self._traced.graph_signature, self._importer
        updates = {s.target: s for s in signature.output_specs if s.kind != OutputKind.USER_OUTPUT}
        inputs = {spec.target or spec.arg.name: spec for spec in signature.input_specs}
        for key in sorted(inputs, key=lambda key: inputs[key].kind != InputKind.USER_INPUT):
            self._add_input(inputs[key], key in updates)
        for node in self._nodes.values():
            if node.op == "call_function":
                self._lower(node)
        if self._causes:
            raise UnsupportedError(f"these operators are not supported: {describe(self._causes)}")

        def tensor(spec: Any) -> Any:
            return importer.tensor(value_of(self._nodes[spec.arg.name]))

        results = [s for s in signature.output_specs if s.kind == OutputKind.USER_OUTPUT]
        for spec in (spec for spec in results if spec.arg.name in self._nodes):
            self._graph.output("output", tensor(spec))
        self._graph.overwrite([(tensor(inputs[key]), tensor(new)) for key, new in updates.items()])
        return self._graph.program(name)


def program_of(traced: Any, name: str) -> Program:
    try:
        return _ProgramImporter(traced).program(name)
    except UnsupportedError as error:
        raise ProgramError(f"{name} cannot be imported, since {error}.") from None
