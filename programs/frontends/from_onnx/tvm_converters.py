"""The rarer operators of ONNX, through the converters of TVM's importer and its operator library.

A converter ignores attributes that it does not know, so only those listed here may be given.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import tvm
from tvm import relax, tirx

from ... import ir
from ...errors import ProgramError, last_line
from ...ir import Buffer, Var
from ..graphs.dimensions import Dim, UnsupportedError, canonical
from ..graphs.graph import GraphTensor, TensorGraph
from ..normalize import normalize
from ..validation import check_types
from ..views import BufferView, redirect_all

ATTRIBUTES = {
    "Einsum": "equation",
    "EyeLike": "dtype k",
    "GlobalLpPool": "p",
    "GridSample": "align_corners mode padding_mode",
    "Hardmax": "axis",
    "LRN": "alpha beta bias size",
    "LpPool": "kernel_shape p pads strides",
    "RoiAlign": "coordinate_transformation_mode mode output_height output_width sampling_ratio "
    "spatial_scale",
}


def _legalized(
    node: onnx.NodeProto, inputs: Sequence[relax.Var | None], version: int
) -> tvm.IRModule:
    """Returns a module whose ``main`` computes a node by calling TIR functions."""
    from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter, onnx_input

    importer = ONNXGraphImporter({}, "float32")
    builder = importer.bb
    with (
        warnings.catch_warnings(action="ignore"),
        builder.function("main", [x for x in inputs if x is not None]),
    ):
        attributes = importer._parse_attr(node.attribute)
        result = importer._convert_operator(node.op_type, onnx_input(inputs), attributes, version)
        builder.emit_func_output(builder.emit(result))
    return relax.transform.LegalizeOps()(builder.get())


class _CallInliner:
    """Adds the loops of each TIR function that a Relax function calls to a graph."""

    def __init__(
        self,
        graph: TensorGraph,
        module: tvm.IRModule,
        inputs: dict[relax.Var, GraphTensor],
        sizes: dict[Var, Dim],
    ) -> None:
        self._graph, self._module, self._tensors, self._sizes = graph, module, inputs, sizes

    def result(self) -> GraphTensor:
        body = self._module["main"].body
        for binding in (binding for block in body.blocks for binding in block.bindings):
            self._tensors[binding.var] = self._tensor(binding.value)
        return self._tensor(body.body)

    def _tensor(self, value: Any) -> GraphTensor:
        if isinstance(value, tvm.ir.GenericConst):
            return self._graph.literal("constant", np.asarray(value.value.numpy()))
        if value in self._tensors:
            return self._tensors[value]
        if ir.call_name(value) != "call_tir" or not isinstance(value.ty, relax.TensorType):
            raise UnsupportedError("TVM does not write it as loops")
        shape = [canonical(ir.substitute(dim, self._sizes)) for dim in value.ty.shape.values]
        result = self._graph.new_buffer(self._graph.scope, shape, str(value.ty.dtype))
        buffers = [self._graph.stored(self._tensor(x)).buffer for x in value.args[1].fields]
        self._inline(normalize(self._module[value.args[0]], {}), [*buffers, result])
        return self._graph.tensor_in(result)

    def _inline(self, func: ir.Func, buffers: Sequence[Buffer]) -> None:
        check_types(func)
        pairs = list(zip(func.params, buffers, strict=True))
        sizes = {
            a: b
            for own, ours in pairs
            for a, b in zip(own.shape, ours.shape, strict=True)
            if type(a) is tirx.Var
        }
        for buffer in ir.temporaries(func):
            shape = [canonical(ir.substitute(dim, sizes)) for dim in buffer.shape]
            pairs.append(
                (buffer, self._graph.new_buffer(str(buffer.name), shape, ir.dtype_of(buffer)))
            )
        body = redirect_all(func.body.block.body, {own: BufferView(ours) for own, ours in pairs})
        for nest in ir.statements_of(body):
            self._graph.add_nest(ir.transform(ir.substitute(nest, sizes), _with_regions))


def _with_regions(stmt: ir.Stmt) -> ir.Stmt:
    return (
        ir.replace(stmt, block=ir.with_regions(stmt.block))
        if type(stmt) is ir.BlockRealize
        else stmt
    )


def converted(
    graph: TensorGraph, node: onnx.NodeProto, inputs: Sequence[GraphTensor | None], version: int
) -> list[GraphTensor]:
    for attribute in (a for a in node.attribute if a.name not in ATTRIBUTES[node.op_type].split()):
        raise UnsupportedError(f"its attribute {attribute.name} is not supported")
    if node.op_type == "RoiAlign" and any(a.s == b"max" for a in node.attribute):
        raise UnsupportedError("TVM takes its maximum at another step than the standard does")
    # Relax wants each symbolic dimension as an int64 variable.
    dims = {
        str(dim): dim
        for x in inputs
        if x is not None
        for dim in x.shape
        if not isinstance(dim, int)
    }
    sizes = {text: tirx.Var(f"n{n}", "int64") for n, text in enumerate(dims)}
    variables = [
        x
        and relax.Var(
            f"x{n}", relax.TensorType([sizes.get(str(dim), dim) for dim in x.shape], x.dtype)
        )
        for n, x in enumerate(inputs)
    ]
    tensors = {var: x for var, x in zip(variables, inputs, strict=True) if x is not None}
    try:
        module = _legalized(node, variables, version)
        return [
            _CallInliner(
                graph, module, tensors, {sizes[text]: dims[text] for text in dims}
            ).result()
        ]
    except (RuntimeError, AssertionError, ProgramError) as error:
        raise UnsupportedError(f"TVM cannot convert it: {last_line(error).rstrip('.')}") from error
