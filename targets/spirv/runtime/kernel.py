"""A kernel that runs on a Vulkan device. Importing this module does not import TVM."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from tilewright.programs.errors import TargetError, unknown_name
from tilewright.programs.files import FileName
from tilewright.programs.signature import Argument

from ...runtime.kernel import Kernel
from ...runtime.manifest import Export
from ..codegen.disassembly import disassemble
from . import driver
from .arrays import DeviceArray, Recycler, memory_of, upload
from .dispatch_plan import DispatchPlan, read_plan
from .runner import Runner

_SHAPES_KEPT = 16


class VulkanKernel(Kernel):
    def __init__(self, plan: DispatchPlan, find_device: Callable[[], driver.Device]) -> None:
        super().__init__(plan.name, plan.arguments)
        self.plan, self._find_device = plan, find_device
        self._recyclers: dict[int, Recycler] = {}
        self.seconds = 0.0
        """What the last call's dispatches took, by the device's own clock."""

    @cached_property
    def _runner(self) -> Runner:
        return Runner(self._find_device(), self.plan)

    def load(self) -> None:
        """Let the driver compile it now, instead of at the first call."""
        _ = self._runner

    def source(self, form: str) -> str:
        if form != "spirv":
            raise TargetError(f"a Vulkan kernel has an {unknown_name('form', form, ['spirv'])}")
        return "\n\n".join(disassemble(pipeline.code) for pipeline in self.plan.pipelines)

    def export(self, folder: FileName, *, name: str | None = None) -> None:
        self.plan.write(folder, self.is_checked, name)

    def _allocate(self, n: int, sizes: dict[str, int], values: Sequence[Any]) -> Any:
        """Outputs stay on the device if an input is there."""
        if not any(isinstance(value, DeviceArray) and not value.is_bound for value in values):
            return super()._allocate(n, sizes, values)
        if n not in self._recyclers:
            shape: Any = self.arguments[n].shape
            self._recyclers[n] = Recycler(self._runner.device, shape, self._dtypes[n])
        return self._recyclers[n].make()

    def _snapshot(self, n: int, value: Any, sizes: dict[str, int]) -> Any:
        host = value.numpy() if isinstance(value, DeviceArray) else value
        array = upload(self._runner.device, super()._snapshot(n, host, sizes))
        array.is_bound = True
        return array

    def _checked(self, n: int, value: Any) -> Any:
        if self.arguments[n].role == "scalar":
            return np.array(self._scalar(n, value), self._dtypes[n])
        if not isinstance(value, DeviceArray):
            return self._checked_array(n, value, {})
        self._check_type_and_shape(n, value, {})
        if memory_of(value).device is not self._runner.device:
            raise TargetError(f"argument {self.arguments[n].name} is on another device.")
        return memory_of(value)

    def _run(self, values: Sequence[Any], sizes: dict[str, int]) -> None:
        checked = [self._checked(n, value) for n, value in enumerate(values)]
        self._check_apart(checked)
        self.seconds = self._runner.run(checked)


class SymbolicKernel(Kernel):
    """Compiles a program with symbolic sizes for the sizes of each call."""

    def __init__(
        self, name: str, arguments: Sequence[Argument], build: Callable[..., VulkanKernel]
    ) -> None:
        super().__init__(name, arguments)
        self._build = lru_cache(_SHAPES_KEPT)(build)
        self.seconds = 0.0

    def _as_numpy(self, n: int, value: Any) -> Any:
        return value if isinstance(value, DeviceArray) else super()._as_numpy(n, value)

    def _needs_sizes(self) -> TargetError:
        return TargetError(f"{self.name} has symbolic sizes. Compile program.specialize(...).")

    def source(self, form: str) -> str:
        raise self._needs_sizes()

    def export(self, folder: FileName, *, name: str | None = None) -> None:
        raise self._needs_sizes()

    def _run(self, values: Sequence[Any], sizes: dict[str, int]) -> None:
        for n, (argument, value) in enumerate(zip(self.arguments, values, strict=True)):
            if argument.role != "scalar":
                self._check_type_and_shape(n, self._as_numpy(n, value), sizes)
        kernel = self._build(**sizes)
        named = {a.name: value for a, value in zip(self.arguments, values, strict=True)}
        kernel(*(named[argument.name] for argument in kernel.arguments))
        self.seconds = kernel.seconds


def loaded(export: Export, device: int | None = None) -> VulkanKernel:
    plan = read_plan(export)
    kernel = VulkanKernel(plan, lambda: driver.covering(plan.needs, device))
    kernel.load()
    return kernel
