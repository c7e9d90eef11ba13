"""The Vulkan target: ``vulkan``, ``vulkan:device=1``, ``vulkan:profile=mobile``."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from tilewright.programs.analysis.statements import size_variables
from tilewright.programs.dtypes import SUPPORTED
from tilewright.programs.errors import TargetError, unknown_name
from tilewright.programs.frontends.loading import parse
from tilewright.programs.ir import Func
from tilewright.programs.program import Program, specialize

from ..base import Target
from ..cpu.machine import this_machine
from ..cpu.runtime.cores import usable_cores
from ..runtime.kernel import Kernel
from .building import most_iterations, plan_of
from .lowering import lower
from .profile import LIMITS, Profile, load_profile
from .runtime import driver
from .runtime.arrays import DeviceArray, upload
from .runtime.dispatch_plan import DispatchPlan
from .runtime.kernel import SymbolicKernel, VulkanKernel

_OPTIONS = ("device", "profile", "remote")
SURE_ITERATIONS = 65_535
_LONG_LOOP = """
@T.prim_func
def long_loop(X: T.Buffer((2,), "int32"), Y: T.Buffer((1,), "int32")):
    Y[0] = 0
    for i in range(70000):
        Y[0] += X[i % 2]
"""


@cache
def cuts_loops_short(device: driver.Device) -> bool:
    """Whether the driver stops an invocation's loops early, as older lavapipe silently does."""
    if device.profile.kind != "cpu":
        return False
    probe = parse(_LONG_LOOP)
    plan = plan_of(probe, lower(probe.func, device.profile), device.profile)
    return bool(VulkanKernel(plan, lambda: device)(np.ones(2, "int32"))[0] != 70_000)


class VulkanTarget(Target):
    kind = "vulkan"

    def __init__(self, options: Mapping[str, str]) -> None:
        for option in options.keys() - set(_OPTIONS):
            raise TargetError(f"vulkan: {unknown_name('option', option, _OPTIONS)}")
        self._options, index = dict(options), options.get("device")
        if index is not None and not (index.isdecimal() and len(index) < 4):
            raise TargetError(f"vulkan: device must be a number from 0 up, not {index!r}.")
        self._index = None if index is None else int(index)
        self.remote = options.get("remote")
        if "profile" in options:
            self.profile = load_profile(options["profile"])
        elif self.remote is not None:
            raise TargetError("vulkan: remote= needs profile= too, for that device's limits.")
        else:
            self._index = self._index or 0
            self.profile = driver.covering(load_profile("minimum"), self._index).profile
        self._timed: tuple[Sequence[Any], list[Any]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_timed": None}

    def _device(self) -> driver.Device:
        return driver.covering(self.profile, self._index)

    @property
    def can_check(self) -> bool:
        try:
            self._device()
        except TargetError:
            return False
        return True

    @property
    def timed_profile(self) -> Profile:
        """That of the device whose timings count."""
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
        return f"vulkan: {where}" + f", profile {self.profile.digest}" * (
            "profile" in self._options
        )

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

    def array(self, array: Any) -> DeviceArray:
        """A copy of an array that stays on the device. Its ``numpy()`` brings it back."""
        is_foreign = hasattr(array, "__dlpack__") and not isinstance(array, np.ndarray)
        host = np.from_dlpack(array) if is_foreign else np.asarray(array)
        if str(host.dtype) not in SUPPORTED or not host.size:
            raise TargetError(f"a device array cannot hold {host.size} elements of {host.dtype}.")
        return upload(self._device(), host)

    def build(self, program: Program, func: Func) -> Kernel:
        if program.sizes:
            return SymbolicKernel(
                program.name, program.arguments, partial(self._sized, program, func)
            )
        return self._fixed(program, func)

    def _sized(self, program: Program, func: Func, /, **sizes: int) -> VulkanKernel:
        values = {var: sizes[str(var.name)] for var in size_variables(func)}
        fixed = program.specialize(**{str(var.name): n for var, n in values.items()})
        return self._fixed(fixed, specialize(func, values))

    def plan(self, program: Program, func: Func) -> tuple[DispatchPlan, int]:
        """A plan within the limits, and the most loop iterations of one of its invocations."""
        lowered = lower(func, self.profile)
        plan = plan_of(program, lowered, self.profile)
        if lacks := list(self.profile.shortfalls(plan.needs)):
            raise TargetError(f"{program.name} {'; it '.join(lacks)}.")
        return plan, most_iterations(lowered)

    def _fixed(self, program: Program, func: Func) -> VulkanKernel:
        plan, count = self.plan(program, func)
        kernel = VulkanKernel(plan, self._device)
        if self.can_check:
            if count > SURE_ITERATIONS and cuts_loops_short(self._device()):
                raise TargetError(
                    f"{program.name} loops {count:,} times in one invocation, and "
                    f"{self._device().profile.name} silently stops after {SURE_ITERATIONS:,}. "
                    "Spread the work over more threads, or install a newer Mesa."
                )
            kernel.load()
        return kernel

    def warm_up(self, kernel: Kernel, values: Sequence[Any]) -> None:
        self.time(kernel, values, 1)

    def run_once(self, kernel: Any, values: Sequence[Any]) -> float:
        kernel(*values)
        return float(kernel.seconds)

    def resident(self, values: Sequence[Any]) -> list[Any]:
        return [self.array(v) if isinstance(v, np.ndarray) else v for v in values]

    def time(self, kernel: Any, values: Sequence[Any], calls: int) -> float:
        """By the device's clock, on data that is already there."""
        if self._timed is None or self._timed[0] is not values:
            self._timed = values, self.resident(values)
        total = 0.0
        for _ in range(calls):
            kernel(*self._timed[1])
            total += kernel.seconds
        return total / calls
