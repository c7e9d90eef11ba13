"""``torch.compile(model, backend="tilewright")``. PyTorch finds it through an entry point."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from tilewright.programs.errors import Error, warn
from tilewright.programs.frontends.from_torch.importer import describe

from .partitioning import Partition
from .segment_kernels import BackendOptions, SegmentKernel


class _FirstRun(torch.fx.Interpreter):
    """Runs a graph in PyTorch, and keeps the values of some of its nodes."""

    def __init__(self, module: GraphModule, wanted: set[Node]) -> None:
        super().__init__(module)
        self.extra_traceback, self.values = False, dict.fromkeys(wanted)

    def run_node(self, node: Node) -> object:
        value = super().run_node(node)
        if node in self.values:
            self.values[node] = value
        return value


class _CompiledGraph:
    """Runs one ATen graph. Its kernels are built in the first call, which has the real weights."""

    _boxed_call = True

    def __init__(self, module: GraphModule, options: BackendOptions) -> None:
        context = TracingContext.get()
        inputs, facts = module.graph.find_nodes(op="placeholder"), context.fw_metadata
        unchanged = (n for n in facts.static_input_indices if not facts.input_info[n].mutates_data)
        self._module, self._options = module, options
        self._partition = Partition(module, context.fake_mode, {inputs[n] for n in unchanged})
        self._run: Callable[..., object] | None = None
        self._lock = threading.Lock()

    def _build(self, arguments: Sequence[object]) -> Callable[..., object]:
        segments, causes, kernels = self._partition.segments, list(self._partition.causes), {}
        first = _FirstRun(
            self._module, {n for own in segments for n in (*own.inputs, *own.outputs)}
        )
        with torch.random.fork_rng(devices=[]):
            first.run(*arguments)
        work = {segment: segment.work for segment in segments}
        for segment in segments:
            options = self._options.share(work[segment] / sum(work.values()))
            inputs, outputs = (
                [first.values[n] for n in own] for own in (segment.inputs, segment.outputs)
            )
            try:
                kernels[segment] = SegmentKernel(segment, inputs, outputs, options).run
            except Error as error:
                causes += [(node, str(error).rstrip(".")) for node in segment.outputs]
        if causes:
            warn(f"Tilewright leaves these operators to PyTorch: {describe(causes)}.")
        return self._partition.module_with(kernels).forward

    def __call__(self, arguments: list[object]) -> object:
        if self._run is None:
            with self._lock:
                self._run = self._run or self._build(arguments)
        return self._run(*arguments)


def _records_gradients(module: GraphModule) -> bool:
    values = tree_leaves(
        [node.meta.get("example_value") for node in module.graph.nodes if node.op != "placeholder"]
    )
    is_enabled = torch.is_grad_enabled()
    return any(
        isinstance(x, torch.Tensor) and x.requires_grad and (is_enabled or x.grad_fn)
        for x in values
    )


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[object],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., object]:
    """Compiles a graph that TorchDynamo has captured. docs/models.md lists the ``options``."""
    if mode is not None:
        raise Error(f'Tilewright has no mode {mode!r}. To tune, pass options={{"seconds": 60}}.')
    checked = BackendOptions.of(options or {})
    if _records_gradients(module):
        warn(
            "Tilewright leaves this graph to PyTorch, since autograd records it. "
            "For inference, call the model under torch.no_grad()."
        )
        return module.forward
    compiler = aot_autograd(fw_compiler=lambda aten, _: _CompiledGraph(aten, checked))
    return compiler(module, example_inputs)
