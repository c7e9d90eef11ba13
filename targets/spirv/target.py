"""The Vulkan target, as in ``vulkan``, ``vulkan:device=1`` or ``vulkan:profile=mobile``."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from tilewright.programs.dtypes import SUPPORTED
from tilewright.programs.errors import TargetError, unknown_name
from tilewright.programs.frontends.loading import parse
from tilewright.programs.ir import Func
from tilewright.programs.program import Program
from tilewright.programs.signature import ArgumentValue

from ..base import Target
from ..cpu.machine import this_machine
from ..cpu.runtime.cores import usable_cores
from ..cpu.target import CpuTarget
from ..group_calls import GroupCall
from ..runtime.kernel import Kernel
from ..staging import Routine, StagedCalls, build_in_stages, prepared_call
from .building import build_plan, loop_iterations
from .joining import join_plans
from .lowering import lower
from .profile import LIMITS, Profile, load_profile
from .runtime import driver
from .runtime.arrays import DeviceArray, host_array, upload
from .runtime.dispatch_plan import SAFE_ITERATIONS, DispatchPlan
from .runtime.kernel import VulkanKernel
from .shader import LoweredShaders

_OPTIONS = ("device", "profile", "remote")
_LONG_LOOP = """
@T.prim_func
def long_loop(X: T.Buffer((2,), "int32"), Y: T.Buffer((1,), "int32")):
    Y[0] = 0
    for i in range(70000):
        Y[0] += X[i % 2]
"""


@cache
def truncates_long_loops(device: driver.Device) -> bool:
    """Return whether the driver silently ends long loops early, as older lavapipe does."""
    if device.profile.kind != "cpu":
        return False
    probe = parse(_LONG_LOOP)
    plan = build_plan(probe, lower(probe.func, device.profile), device.profile)
    return bool(VulkanKernel(plan, lambda: device)(np.ones(2, "int32"))[0] != 70_000)


class VulkanTarget(Target):
    """Compiles programs to SPIR-V within the limits of a profile, and runs them on a device.

    The profile is that of a local device, unless ``profile=`` names another. With ``remote=``, the
    timings come from batches that are run on the named device.
    """

    kind = "vulkan"
    keeps_subnormals = False

    def __init__(self, options: Mapping[str, str]) -> None:
        for option in options.keys() - set(_OPTIONS):
            raise TargetError(f"vulkan: {unknown_name('option', option, _OPTIONS)}")
        self._options, index = dict(options), options.get("device")
        if index is not None and not (index.isdecimal() and len(index) < 4):
            raise TargetError(f"vulkan: device must be a number from 0 up, not {index!r}.")
        self._device_index = None if index is None else int(index)
        self.remote = options.get("remote")
        if "profile" in options:
            self.profile = load_profile(options["profile"])
        elif self.remote is not None:
            raise TargetError("vulkan: remote= needs profile= too, for that device's limits.")
        else:
            self._device_index = self._device_index or 0
            self.profile = driver.find_device(load_profile("minimum"), self._device_index).profile
        self._uploaded: (
            tuple[Sequence[ArgumentValue], list[ArgumentValue], driver.Device] | None
        ) = None
        """The arguments that were last timed, their copies on a device, and that device."""

    def __getstate__(self) -> dict[str, object]:
        # A target is pickled for the workers, and device memory cannot go with it.
        return {**vars(self), "_uploaded": None}

    def _device(self) -> driver.Device:
        """Return the local device that runs the kernels. Raise ``TargetError`` if none can."""
        return driver.find_device(self.profile, self._device_index)

    @property
    def can_check(self) -> bool:
        try:
            self._device()
        except TargetError:
            return False
        return True

    @property
    def timed_profile(self) -> Profile:
        """The profile of the local device that times the kernels, or else the target's own."""
        return self._device().profile if self.remote is None and self.can_check else self.profile

    @property
    def spec(self) -> str:
        listed = ",".join(f"{name}={value}" for name, value in self._options.items())
        return f"vulkan:{listed}".removesuffix(":")

    @property
    def machine(self) -> str:
        where = "no device" if self.remote is None else f"remote {self.remote}"
        if self.remote is None and self.can_check:
            where = self._device().identity
            if self.timed_profile.kind == "cpu":
                where += f", in software on {usable_cores()} cores of {this_machine().name}"
        profile = f", profile {self.profile.digest}" if "profile" in self._options else ""
        return f"vulkan: {where}{profile}"

    @property
    def stamp(self) -> str:
        return f"{super().stamp}, {self.profile.digest}"

    @property
    def keeps_nan(self) -> bool:
        return "inf_nan_preserve" in self.profile.features

    @property
    def cores(self) -> int:
        return usable_cores()

    def describe(self) -> dict[str, str]:
        profile = self.profile
        shapes = (f"{m}x{n}x{k} {a} to {c}" for m, n, k, a, c in profile.matrices)
        return {
            **{f"device {n}": device.identity for n, device in enumerate(driver.devices())},
            "features": ", ".join(profile.features) or "none",
            "matrices": ", ".join(shapes) or "none",
            "subgroup size": str(profile.subgroup_size),
            **{key: f"{profile.limits[key]:,}" for key in LIMITS},
        }

    def check_runnable(self) -> None:
        if self.remote is not None:
            raise TargetError(f"{self.remote} is timed there, not here. Use tw.write_batch.")
        self._device()

    def array(self, array: ArgumentValue) -> DeviceArray:
        """Return a copy of an array that stays on the device. Its ``numpy()`` copies it back."""
        host = host_array(array)
        if str(host.dtype) not in SUPPORTED:
            raise TargetError(f"a device array cannot hold elements of type {host.dtype}.")
        return upload(self._device(), host)

    def wait(self) -> None:
        """Wait for the calls on device arrays, and raise the first error that one of them had."""
        self._device().queue.wait()

    @property
    def preparer(self) -> CpuTarget:
        """The CPU needs no device, has none of its limits, and spares uploading the raw weights."""
        return CpuTarget({})

    def build(self, program: Program, func: Func) -> Kernel:
        return build_in_stages(
            Routine.of(program, func), self._compile, lambda setup: self.preparer.compile(setup)
        )

    @property
    def _device_finder(self) -> Callable[[], driver.Device]:
        return partial(driver.find_device, self.profile, self._device_index)

    def link(self, program: Program, calls: Sequence[GroupCall]) -> Kernel:
        staged = StagedCalls(program, calls)
        plans = [call.kernel.plan for call in staged.calls if isinstance(call.kernel, VulkanKernel)]
        plan = join_plans(staged.main, staged.calls, plans)
        kernel = VulkanKernel(plan, self._device_finder)
        if self.can_check:
            kernel._prepare_first_call()
        return staged.kernel(kernel)

    def plan(self, program: Program | Routine, func: Func) -> DispatchPlan:
        """Return a function's plan. Raise ``TargetError`` if it needs more than the profile has."""
        return self._plan(program, lower(func, self.profile))

    def _plan(self, program: Program | Routine, lowered: LoweredShaders) -> DispatchPlan:
        plan = build_plan(program, lowered, self.profile)
        if unmet := list(self.profile.unmet_needs(plan.needs)):
            raise TargetError(f"{program.name} {'; it '.join(unmet)}.")
        if not plan.variables:
            plan.at({})  # This raises if there are too many dispatches.
        return plan

    def _with_iterations(self, plan: DispatchPlan, lowered: LoweredShaders) -> DispatchPlan:
        """Have a plan refuse the loops that the device would end early, if it does that."""
        counts = list(map(loop_iterations, lowered.shaders))
        is_safe = all(isinstance(count, int) and count <= SAFE_ITERATIONS for count in counts)
        if is_safe or not truncates_long_loops(self._device()):
            return plan
        pairs = zip(plan.pipelines, counts, strict=True)
        plan = replace(plan, pipelines=tuple(replace(p, iterations=n) for p, n in pairs))
        if not plan.variables:
            plan.at({})
        return plan

    def _compile(self, routine: Routine) -> VulkanKernel:
        lowered = lower(routine.func, self.profile)
        plan = self._plan(routine, lowered)
        if not self.can_check:
            return VulkanKernel(plan, self._device_finder)
        kernel = VulkanKernel(self._with_iterations(plan, lowered), self._device_finder)
        kernel._prepare_first_call()
        return kernel

    def warm_up(self, kernel: Kernel, values: Sequence[ArgumentValue]) -> None:
        self.time(*prepared_call(kernel, values), 1)

    def run_once(self, kernel: Any, values: Sequence[ArgumentValue]) -> float:
        kernel(*values)
        return float(kernel.seconds)

    def to_device(self, values: Sequence[ArgumentValue]) -> list[ArgumentValue]:
        return [self.array(v) if isinstance(v, np.ndarray) else v for v in values]

    def prepare_call(
        self, kernel: Kernel, values: Sequence[ArgumentValue], allocates: bool
    ) -> Callable[[], object]:
        start, queue = super().prepare_call(kernel, values, allocates), self._device().queue

        def call() -> object:
            result = start()
            queue.wait()
            return result

        return call

    def time(self, kernel: Any, values: Sequence[ArgumentValue], calls: int) -> float:
        """Return the mean seconds of a call by the device's clock, with the data already on it."""
        device, known = self._device(), self._uploaded
        if known is None or known[0] is not values or known[2] is not device:
            self._uploaded = known = values, self.to_device(values), device
        total = 0.0
        for _ in range(calls):
            kernel(*known[1])
            total += kernel.seconds
        return total / calls
