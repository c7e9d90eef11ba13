"""Kernels that run on a Vulkan device. Importing this module does not import TVM."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from tilewright.programs.dtypes import Array
from tilewright.programs.errors import LostDeviceError, TargetError
from tilewright.programs.files import FileName
from tilewright.programs.signature import ArgumentValue

from ...runtime.kernel import BoundKernel, Kernel, check_within_limits
from ...runtime.manifest import Manifest
from ..codegen.disassembly import disassemble
from . import driver
from .arrays import ArrayRecycler, DeviceArray, DeviceBuffer, Snapshot
from .dispatch_plan import DispatchPlan, read_plan, value_of
from .pipelines import MachineCode, machine_code
from .runner import PlanRunner

_STATISTICS = re.compile(
    r"regist|gpr|spill|scratch|stack|local mem|lds|shared|per simd|occup", re.I
)
"""Drivers name their statistics freely. These words pick those on registers and occupancy."""


class VulkanKernel(Kernel):
    """A dispatch plan that can be called. It needs a device only once it is loaded or called."""

    _is_rebuilt_by_bind = True

    def __init__(self, plan: DispatchPlan, find_device: Callable[[], driver.Device]) -> None:
        super().__init__(plan.name, plan.arguments)
        self.plan, self._find_device = plan, find_device
        self._loaded: PlanRunner | None = None
        self._recyclers: dict[int, ArrayRecycler] = {}

    def _as_numpy(self, n: int, value: ArgumentValue) -> ArgumentValue:
        """A device array has a type and a shape too, which is all that the checks look at."""
        return value if isinstance(value, DeviceArray) else super()._as_numpy(n, value)

    def _on_host(self, value: ArgumentValue) -> ArgumentValue:
        return value.numpy() if isinstance(value, DeviceArray) else value

    def _resident(self, array: Array) -> Array | Snapshot:
        try:
            self._find_device()
        except TargetError:
            return array  # The kernel can still be exported. A call reports the missing device.
        return Snapshot(self._find_device, array)

    def __getstate__(self) -> dict[str, object]:
        # The driver's handles stay behind, and the copy loads the plan again at its first call.
        return {**vars(self), "_loaded": None, "_recyclers": {}}

    @property
    def _runner(self) -> PlanRunner:
        if self._loaded is None or self._loaded.device.is_lost:
            self._loaded, self._recyclers = PlanRunner(self._find_device(), self.plan), {}
        return self._loaded

    @property
    def seconds(self) -> float:
        """How long the last call's dispatches took, by the device's clock. It waits for them."""
        return self._loaded.seconds() if self._loaded else 0.0

    def machine_code(self, with_listings: bool = False) -> list[MachineCode]:
        """Return what the driver tells of each shader, which may be nothing."""
        device, counts = self._find_device(), self.plan.constant_counts
        pairs = zip(self.plan.pipelines, counts, strict=True)
        return [machine_code(device, pipeline, n, with_listings) for pipeline, n in pairs]

    def _remarks(self) -> list[str]:
        try:
            self._find_device()
        except TargetError:
            return []
        remarks = []
        for number, code in enumerate(self.machine_code()):
            shown = (f"{k} {v:g}" for k, v in code.statistics.items() if _STATISTICS.search(k))
            if facts := ", ".join(shown):
                remarks.append(f"The driver reports for shader {number}: {facts}.")
        return remarks

    def _prepare_first_call(self) -> None:
        """Have the driver compile the kernel now, instead of at its first call."""
        _ = self._runner

    def _code_forms(self) -> dict[str, Callable[[], str]]:
        modules = dict.fromkeys(pipeline.code for pipeline in self.plan.pipelines)
        return {"spirv": lambda: "\n\n".join(map(disassemble, modules))}

    def _export_as(
        self, front: Kernel, held: Mapping[str, ArgumentValue], folder: FileName, name: str | None
    ) -> None:
        arrays = {
            n: np.asarray(self._on_host(held[argument.name]), self._dtypes[n])
            for n, argument in enumerate(self.arguments)
            if argument.name in held
        }
        constants = {n: (array.tobytes(), array.shape) for n, array in arrays.items()}
        self.plan.write(folder, front.is_checked, name, front.origin, constants)

    def _allocate(
        self, n: int, sizes: dict[str, int], values: Sequence[ArgumentValue]
    ) -> ArgumentValue:
        """Allocate an output, on the device if the caller passed a device array."""
        if not any(type(value) is DeviceArray for value in values):
            return super()._allocate(n, sizes, values)
        device = self._runner.device
        if n not in self._recyclers:
            self._recyclers[n] = ArrayRecycler(device, self._dtypes[n])
        shape = tuple(value_of(size, sizes) for size in self.arguments[n].shape)
        check_within_limits(self.arguments[n].name, shape)
        return self._recyclers[n].make(shape)

    def _runner_value(
        self, n: int, value: ArgumentValue, sizes: dict[str, int]
    ) -> Array | DeviceBuffer:
        """Check an argument, and return it as a NumPy array or as its buffer on the device."""
        if self.arguments[n].role == "scalar":
            return np.array(self._checked_scalar(n, value), self._dtypes[n])
        if not isinstance(value, DeviceArray):
            return self._checked_array(n, value, sizes)
        self._check_type_and_shape(n, value, sizes)
        if isinstance(value, Snapshot):
            value.restore()
        if value.memory.device.is_lost:
            raise LostDeviceError(
                f"argument {self.arguments[n].name} was on a device that was lost."
            )
        if value.memory.device is not self._runner.device:
            raise TargetError(f"argument {self.arguments[n].name} is on another device.")
        return value.memory

    def _run(self, values: Sequence[ArgumentValue], sizes: dict[str, int]) -> None:
        checked = [self._runner_value(n, value, sizes) for n, value in enumerate(values)]
        self._check_no_overlap(checked)
        if self.plan.variables and not self._is_symbolic:
            sizes = self._infer_sizes(values)
        self._runner.run(checked, {name: sizes[name] for name in self.plan.variables})


def loaded(export: Manifest, device: int | None = None) -> Kernel:
    """Return the kernel in an export, loaded on the given device or on the first that suits it."""
    plan = read_plan(export)
    kernel = VulkanKernel(plan, partial(driver.find_device, plan.needs, device))
    kernel._prepare_first_call()
    held = {}
    numbers = export.get("constants", ())
    shapes = export.get("constant_shapes") or [plan.arguments[n].shape for n in numbers]
    for n, shape in zip(numbers, shapes, strict=True):
        argument = plan.arguments[n]
        array = np.frombuffer(export.read_file(f"{n}.bin"), kernel._dtypes[n])
        is_scalar = argument.role == "scalar"
        held[argument.name] = array.item() if is_scalar else kernel._resident(array.reshape(shape))
    return BoundKernel(kernel, held) if held else kernel
