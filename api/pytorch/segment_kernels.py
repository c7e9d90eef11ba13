"""The kernel of one segment of a graph: building it, calling it, and keeping its weights fresh."""

import math
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import torch

from tilewright.programs.catalogue.library_calls import as_array, as_tensor
from tilewright.programs.dtypes import Array
from tilewright.programs.errors import Error, ProgramError, TargetError, unknown_name
from tilewright.programs.files import FileName
from tilewright.programs.frontends.from_torch.importer import value_of
from tilewright.programs.program import Program
from tilewright.scheduler.compiling import compile
from tilewright.scheduler.search.budget import Budget
from tilewright.scheduler.tuning import tune
from tilewright.targets import registry
from tilewright.targets.runtime.kernel import BoundKernel, Kernel

from .openmp import OpenMpRuntime
from .partitioning import Segment, inverse, memory_order

_TOLERANCES = {torch.float16: 2e-2, torch.bfloat16: 1e-1}
_TOLERANCE, _SMALLEST_SCALE = 1e-3, 1e-2
"""How far a result may be from PyTorch's, as a share of its largest element or of this floor."""
_MIN_TUNED_SIZES = 64


@dataclass(frozen=True)
class BackendOptions:
    """The ``options`` of ``torch.compile``, which mean what they do for ``tw.tune``."""

    seconds: float | None = None
    trials: int | None = None
    db: FileName | None = None
    target: str = "cpu"
    algebra: bool = True
    progress: bool = True

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "BackendOptions":
        known = [field.name for field in fields(cls)]
        for name in given.keys() - known:
            raise Error(f"options=: {unknown_name('option', name, known)}")
        options = cls(**given)
        Budget(options.trials or None, options.seconds or None)  # Raises if either is not valid.
        registry.target(options.target).check_runnable()
        return options

    @property
    def tunes(self) -> bool:
        return bool(self.seconds or self.trials) and 0 not in (self.seconds, self.trials)

    def share(self, fraction: float) -> "BackendOptions":
        trials = self.trials and math.ceil(self.trials * fraction)
        return replace(self, seconds=self.seconds and self.seconds * fraction, trials=trials)


class _PreparedWeights(NamedTuple):
    kernel: Kernel
    stamps: list[tuple[int, int]]
    held: list[object]
    """The weights' memory, so that no other takes its address, and what tells of their end."""


def _stamps(weights: Sequence[torch.Tensor]) -> list[tuple[int, int]]:
    return [(w.data_ptr(), 0 if w.is_inference() else w._version) for w in weights]


def _mismatch(found: torch.Tensor, expected: torch.Tensor) -> bool:
    if not expected.is_floating_point():
        return not torch.equal(found, expected)
    largest = float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
    margin = _TOLERANCES.get(expected.dtype, _TOLERANCE) * max(largest, _SMALLEST_SCALE)
    return not torch.allclose(found, expected, rtol=0, atol=margin, equal_nan=True)


class SegmentKernel:
    """Is built from one call's ``inputs``, and must give the ``expected`` results for them."""

    def __init__(
        self,
        segment: Segment,
        inputs: Sequence[Any],
        expected: Sequence[torch.Tensor],
        options: BackendOptions,
    ) -> None:
        values = list(map(value_of, segment.inputs))
        orders = [memory_order(x) if isinstance(x, torch.Tensor) else [] for x in values]
        self._orders = [None if order == sorted(order) else order for order in orders]
        self._output_orders = [inverse(memory_order(value_of(node))) for node in segment.outputs]
        self._weights, self._openmp = segment.weights, OpenMpRuntime(torch._C.__file__)
        self._varying = [n for n in range(len(inputs)) if n not in self._weights]
        self._prepared: dict[tuple[int, ...], _PreparedWeights] = {}
        """By the identities of the weights, since modules of one class share a graph."""
        program = segment.program.with_constants(self._constants(inputs))
        self._literals = segment.program.constants
        try:
            kernel = self._build(program, segment.typical_sizes, options, None)
        except ProgramError:
            # Random data does not suit it, as when an input holds offsets.
            given = [self._array(n, inputs[n]) for n in self._varying]
            kernel = self._build(program, segment.typical_sizes, options, given)
        self._with_weights = kernel._with_other_values if isinstance(kernel, BoundKernel) else None
        self._remember([inputs[n] for n in self._weights], kernel)
        if any(map(_mismatch, self.run(*inputs), expected)):
            raise TargetError("our result differs from PyTorch's on the first call's data")

    @staticmethod
    def _build(
        program: Program,
        typical: Mapping[str, int],
        options: BackendOptions,
        inputs: Sequence[Array] | None,
    ) -> Kernel:
        shared: dict[str, Any] = {"db": options.db, "algebra": options.algebra, "inputs": inputs}
        if not options.tunes:
            return compile(program, options.target, **shared)
        sizes = {
            name: range(1, max(2 * typical[name], _MIN_TUNED_SIZES) + 1)
            for name in program.open_sizes
        }
        shared |= {
            "seconds": options.seconds,
            "trials": options.trials,
            "progress": options.progress,
        }
        return tune(program, options.target, sizes=sizes or None, **shared).kernel

    def _array(self, position: int, value: Any) -> Any:
        if isinstance(value, int):
            return value
        order = self._orders[position]
        return as_array((value if order is None else value.permute(order)).contiguous())

    def _constants(self, inputs: Sequence[Any]) -> dict[str, Array]:
        return {name: self._array(n, inputs[n]) for n, name in self._weights.items()}

    def _remember(self, weights: Sequence[torch.Tensor], kernel: Kernel) -> None:
        key, prepared = tuple(map(id, weights)), self._prepared
        ends = [weakref.ref(w, lambda _: prepared.pop(key, None)) for w in weights]
        prepared[key] = _PreparedWeights(
            kernel, _stamps(weights), [*ends, *(w.detach() for w in weights)]
        )

    def run(self, *inputs: Any) -> list[torch.Tensor]:
        weights = [inputs[n] for n in self._weights]
        prepared = self._prepared.get(tuple(map(id, weights)))
        if prepared is not None and prepared.stamps == _stamps(weights):
            kernel = prepared.kernel
        else:
            assert self._with_weights is not None
            self._remember(
                weights, kernel := self._with_weights(self._literals | self._constants(inputs))
            )
        arrays = [self._array(n, inputs[n]) for n in self._varying]
        with self._openmp.workers_blocked(torch.get_num_threads()):
            results = kernel(*arrays)
        pairs = zip(
            results if isinstance(results, tuple) else [results], self._output_orders, strict=True
        )
        return [as_tensor(result).permute(order) for result, order in pairs]
