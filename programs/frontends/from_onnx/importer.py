"""Lowers an ONNX model into a tensor graph.

A node takes the first of three routes that has its operator: our own lowering, the function by
which the model or the standard defines it, or TVM's converter.
"""

import inspect
from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, helper
from tvm import tirx

from ... import ir
from ...dtypes import numpy_type
from ...errors import ProgramError, last_line
from ...ir import Var
from ...program import Program
from ..graphs.dimensions import Dim, UnsupportedError, canonical
from ..graphs.graph import GraphTensor, TensorGraph
from ..graphs.movement import integers_in
from . import arithmetic, networks, resizing, runtime_operators, shapes, tvm_converters  # noqa: F401
from .model_files import array_in, read_model, type_named
from .registry import LOWERINGS, NodeContext

_Values: TypeAlias = MutableMapping[str, GraphTensor | None]
"""By name. None stands for the result of a node that could not be lowered."""
_MAX_DEPTH, _MAX_NODES = 32, 200_000
"""The limits on nested functions and branches, and on the nodes once those are expanded."""


class _SizesAreEqualError(Exception):
    """A node shows that one of the inputs' named sizes follows from the others."""

    def __init__(self, size: Var, value: Dim) -> None:
        self.size, self.value = size, value


def _operator_of(node: NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def _versions(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {"" if own.domain == "ai.onnx" else own.domain: own.version for own in imports}


def _with_attributes(node: NodeProto, given: Mapping[str, AttributeProto]) -> NodeProto:
    """Returns a function's node with the attributes of the call in place of its references."""
    bound = NodeProto()
    bound.CopyFrom(node)
    del bound.attribute[:]
    for attribute in node.attribute:
        if source := given.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute:
            (own := bound.attribute.add()).CopyFrom(source)
            own.name = attribute.name
            inner = [_with_attributes(member, given) for member in own.g.node]
            for old, new in zip(own.g.node, inner, strict=True):
                old.CopyFrom(new)
    return bound


def _type_of(tensor: GraphTensor | None) -> onnx.TypeProto:
    if tensor is None:
        return onnx.TypeProto()
    shape = [dim if isinstance(dim, int) else str(dim) for dim in tensor.shape]
    return helper.make_tensor_type_proto(
        helper.np_dtype_to_tensor_dtype(numpy_type(tensor.dtype)), shape
    )


class _ModelImporter:
    """``sizes`` has the value of each of the inputs' named dimensions, and gets any new ones."""

    def __init__(self, model: onnx.ModelProto, path: Path, sizes: dict[str, Dim]) -> None:
        self._model, self._path, self._sizes = model, path, sizes
        self._graph = TensorGraph(self._equate)
        self._functions = {(own.domain, own.name, own.overload): own for own in model.functions}
        self._causes: dict[str, str] = {}
        self._named: dict[str, Dim] = {}
        self._count = 0

    def _equate(self, a: Dim, b: Dim) -> None:
        for size, value in ((b, a), (a, b)):
            if type(size) is tirx.Var and (isinstance(value, int) or not ir.uses(value, {size})):
                raise _SizesAreEqualError(size, value)
        self._graph.require(a, b)
        self._graph.require(b, a)

    def _input(self, info: onnx.ValueInfoProto) -> GraphTensor | None:
        tensor, shape = info.type.tensor_type, list[Dim]()
        for n, dim in enumerate(tensor.shape.dim):
            if dim.HasField("dim_value") and dim.dim_value >= 0:
                shape.append(dim.dim_value)
                continue
            name = dim.dim_param if dim.dim_param.strip("? ") else f"{info.name}_dim{n}"
            if name not in self._named:
                self._named[name] = self._sizes.setdefault(name, self._graph.new_size(name))
            shape.append(self._named[name])
        try:
            if not tensor.HasField("shape"):
                raise UnsupportedError("it is not a tensor of a known rank")
            return self._graph.input(info.name, shape, type_named(tensor.elem_type))
        except UnsupportedError as error:
            self._causes[f"the input {info.name!r}"] = str(error)
            return None

    def _add_initializers(self, graph: GraphProto, values: _Values) -> None:
        for tensor in graph.initializer:
            try:
                array = array_in(tensor, self._path)
            except UnsupportedError as error:
                values[tensor.name] = None
                self._causes.setdefault("an initializer", str(error))
            else:
                values[tensor.name] = self._graph.literal(tensor.name, array)
        for tensor in graph.sparse_initializer:
            values[tensor.values.name] = None
            self._causes.setdefault("an initializer", "it is sparse")

    def _run(
        self, nodes: Iterable[NodeProto], values: _Values, versions: Mapping[str, int], depth: int
    ) -> None:
        for node in nodes:
            self._count += 1
            if depth > _MAX_DEPTH or self._count > _MAX_NODES:
                raise ProgramError(
                    f"{self._path} is past the limits of {_MAX_NODES:,} nodes, and of "
                    f"{_MAX_DEPTH} levels of functions and branches."
                )
            for name in (name for name in node.input if name and name not in values):
                raise ProgramError(
                    f"{self._path}: a {node.op_type} reads {name!r}, which is not defined."
                )
            if not depth:
                label = node.name or "".join(node.output[:1])
                self._graph.scope = label.removesuffix(node.op_type)
            results: Sequence[GraphTensor | None] = []
            try:
                results = self._results(node, values, versions, depth)
            except UnsupportedError as error:
                self._causes.setdefault(_operator_of(node), str(error))
            except (LookupError, TypeError, ValueError, ZeroDivisionError) as error:
                cause = f"the node {node.name!r} is not valid: {last_line(error)}"
                self._causes.setdefault(_operator_of(node), cause)
            values.update(dict.fromkeys(node.output))
            values.update(zip(node.output, results, strict=False))

    def _results(
        self, node: NodeProto, values: _Values, versions: Mapping[str, int], depth: int
    ) -> Sequence[GraphTensor | None]:
        name, domain = _operator_of(node), "" if node.domain == "ai.onnx" else node.domain
        version, schema = versions.get(domain, 0), None
        if onnx.defs.has(node.op_type, version, domain):
            schema = onnx.defs.get_schema(node.op_type, version, domain)
        function = self._functions.get((node.domain, node.op_type, node.overload))
        has_body = function or (
            schema and (schema.has_function or schema.has_context_dependent_function)
        )
        if not (has_body or name in (*LOWERINGS, *tvm_converters.ATTRIBUTES, "If")):
            raise UnsupportedError("it has no lowering")
        if not domain and version > onnx.defs.onnx_opset_version():
            raise UnsupportedError(f"its version, {version}, is newer than the package onnx")
        inputs = [values[own] if own else None for own in node.input]
        if any(own and tensor is None for own, tensor in zip(node.input, inputs, strict=True)):
            return []
        if name == "If":
            return self._branch(node, inputs[0], values, versions, depth)
        if function is None and name in LOWERINGS:
            return self._lowered(node, inputs, version)
        if has_body:
            return self._called(
                node, inputs, function or _body_of(schema, node, inputs, version), schema, depth
            )
        return tvm_converters.converted(self._graph, node, inputs, version)

    def _attribute(self, attribute: AttributeProto) -> Any:
        if attribute.type == AttributeProto.TENSOR:
            return array_in(attribute.t, self._path)
        value = helper.get_attribute_value(attribute)
        return value.decode() if isinstance(value, bytes) else value

    def _lowered(
        self, node: NodeProto, inputs: Sequence[GraphTensor | None], version: int
    ) -> Sequence[GraphTensor | None]:
        lowering = LOWERINGS[_operator_of(node)]
        attributes = {attribute.name: self._attribute(attribute) for attribute in node.attribute}
        context = NodeContext(self._graph, version, len(node.output))
        try:
            call = inspect.signature(lowering).bind(context, *inputs, **attributes)
        except TypeError as error:
            raise UnsupportedError(f"its inputs or attributes are not supported: {error}") from None
        found = lowering(*call.args, **call.kwargs)
        results = [found] if isinstance(found, GraphTensor) else list(found)
        for n, name in enumerate(node.output):
            if name and (n >= len(results) or results[n] is None):
                raise UnsupportedError(f"its output {n} cannot be computed")
        return results

    def _branch(
        self,
        node: NodeProto,
        condition: Any,
        values: _Values,
        versions: Mapping[str, int],
        depth: int,
    ) -> Sequence[GraphTensor | None]:
        (taken,) = integers_in(condition)
        if not isinstance(taken, int):
            raise UnsupportedError("its condition depends on sizes")
        graph = helper.get_node_attr_value(node, "then_branch" if taken else "else_branch")
        self._add_initializers(graph, inner := ChainMap({}, values))
        self._run(graph.node, inner, versions, depth + 1)
        return [inner[output.name] for output in graph.output]

    def _called(
        self,
        node: NodeProto,
        inputs: Sequence[GraphTensor | None],
        function: FunctionProto,
        schema: Any,
        depth: int,
    ) -> Sequence[GraphTensor | None]:
        defaults = (
            [own.default_value for own in schema.attributes.values()]
            if schema
            else function.attribute_proto
        )
        given = {own.name: own for own in (*defaults, *node.attribute) if own.type}
        inner: _Values = {
            a: b for a, b in zip(function.input, inputs, strict=False) if b is not None
        }
        nodes = [_with_attributes(member, given) for member in function.node]
        for member in nodes:
            member.input[:] = [
                "" if x in function.input and x not in inner else x for x in member.input
            ]
        known = dict(self._causes)
        self._run(
            nodes,
            inner,
            _versions(self._model.opset_import) | _versions(function.opset_import),
            depth + 1,
        )
        if schema and (new := [f"{k}: {v}" for k, v in self._causes.items() if k not in known]):
            self._causes = known
            raise UnsupportedError(f"it needs {new[0]}")
        return [inner.get(name) for name in function.output]

    def program(self) -> Program:
        graph, values = self._model.graph, dict[str, GraphTensor | None]()
        constants = {tensor.name for tensor in graph.initializer}
        values |= {
            info.name: self._input(info) for info in graph.input if info.name not in constants
        }
        self._add_initializers(graph, values)
        self._run(graph.node, values, _versions(self._model.opset_import), 0)
        if self._causes:
            listed = [f"{name} ({cause})" for name, cause in self._causes.items()]
            raise ProgramError(f"{self._path} has what is not supported: {'; '.join(listed)}.")
        for output in graph.output:
            if (tensor := values.get(output.name)) is None:
                raise ProgramError(f"{self._path}: nothing defines the output {output.name!r}.")
            self._graph.output(output.name, tensor)
        return self._graph.program(self._path.stem)


def _body_of(
    schema: Any, node: NodeProto, inputs: Sequence[GraphTensor | None], version: int
) -> FunctionProto:
    """Returns the standard's definition of a node, in the latest operators that the model has."""
    known = schema.context_dependent_function_opset_versions or schema.function_opset_versions
    chosen = max((own for own in known if own <= version), default=min(known))
    if not schema.has_context_dependent_function:
        return FunctionProto.FromString(schema.get_function_with_opset_version(chosen))
    types = [_type_of(tensor).SerializeToString() for tensor in inputs]
    body = schema.get_context_dependent_function_with_opset_version(
        chosen, node.SerializeToString(), types
    )
    if not (function := FunctionProto.FromString(body)).node:
        raise UnsupportedError("the standard has no definition for these inputs")
    return function


def program_in(path: Path) -> Program:
    """Returns the program of an ONNX file. A size that follows from others starts it again."""
    model, sizes = read_model(path), dict[str, Dim]()
    while True:
        try:
            return _ModelImporter(model, path, sizes).program()
        except _SizesAreEqualError as found:
            for name, dim in sizes.items():
                sizes[name] = (
                    dim
                    if isinstance(dim, int)
                    else canonical(ir.substitute(dim, {found.size: found.value}))
                )
