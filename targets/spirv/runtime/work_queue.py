"""Submitting commands to a device without waiting for them, and waiting with a time-out."""

import atexit
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from tilewright.programs.errors import LostDeviceError, TargetError

from .handles import HandleOwner, Lifetime, VkObject, binding, translating_errors

_TIMEOUT_VARIABLE, _DEFAULT_TIMEOUT = "TILEWRIGHT_VULKAN_TIMEOUT", "600"
_MAX_PENDING = 256
"""A call waits only if this many earlier ones have not ended."""
_SLICE_SECONDS = 0.25
"""A long wait returns to Python this often, so that Ctrl-C can end it."""


def _timeout_seconds() -> float:
    text = os.environ.get(_TIMEOUT_VARIABLE) or _DEFAULT_TIMEOUT
    if not text.replace(".", "", 1).isdecimal() or not float(text):
        raise TargetError(f"{_TIMEOUT_VARIABLE} must be a number of seconds above 0, not {text!r}.")
    return float(text)


@dataclass(frozen=True)
class _Submission:
    fence: VkObject
    used: Sequence[object]
    """What the commands use. It is referenced here so that it is not destroyed before they end."""
    failure: Callable[[], str | None] | None
    """Called once they have ended. It returns the message of their error, if any."""


def _finish_at_exit(reference: "weakref.ref[WorkQueue]") -> None:
    if (queue := reference()) and not queue.is_lost and os.getpid() == queue.lifetime.pid:
        with suppress(LostDeviceError):  # The handles are then left to the operating system.
            queue.drain()


class WorkQueue:
    """A device's one queue. Submissions run in order, since each starts with a barrier."""

    def __init__(self, device: HandleOwner, family: int, instance: Lifetime) -> None:
        self._handle = binding().vkGetDeviceQueue(device.handle, family, 0)
        self.lifetime = device.lifetime
        self._device, self._instance = device, instance
        self._pending = deque[_Submission]()
        self._free_fences: list[VkObject] = []
        self._failure: str | None = None
        self.lock, self.is_lost = threading.RLock(), False
        # This runs before the handles are destroyed, because it is registered later.
        atexit.register(_finish_at_exit, weakref.ref(self))

    def _check(self, result: int) -> None:
        vk = binding()
        if result == vk.VK_ERROR_DEVICE_LOST:
            self.is_lost, self._failure = True, None
            self._pending.clear()
        if result:
            with translating_errors("running a kernel"):
                raise vk.exception_codes[result]

    def check_usable(self) -> None:
        if os.getpid() != self.lifetime.pid:
            raise TargetError("Vulkan cannot be used after a fork. Start the process with spawn.")
        if self.is_lost:
            raise LostDeviceError("the Vulkan device was lost, and its arrays with it.")

    def _submit(self, commands: VkObject, fence: VkObject) -> int:
        return int(
            binding().lib.vkQueueSubmit(self._handle, 1, binding().ffi.addressof(commands), fence)
        )

    def _wait(self, fence: VkObject, seconds: float) -> int:
        lib = binding().lib
        return int(lib.vkWaitForFences(self._device.handle, 1, [fence], 1, int(seconds * 1e9)))

    def submit(
        self,
        commands: VkObject,
        used: Sequence[object],
        failure: Callable[[], str | None] | None = None,
    ) -> None:
        """Start the commands of a ``VkSubmitInfo``."""
        with self.lock:
            self.check_usable()
            while self._pending and self._retire_oldest(0):
                pass
            if len(self._pending) >= _MAX_PENDING:
                self._wait_for_oldest()
            if not self._free_fences:
                self._free_fences.append(self._device.create(self._device, "Fence"))
            self._check(self._submit(commands, self._free_fences[-1]))
            self._pending.append(_Submission(self._free_fences.pop(), used, failure))

    def _retire_oldest(self, seconds: float) -> bool:
        """Release the oldest submission if it ends within some seconds. Return whether it did."""
        vk, oldest = binding(), self._pending[0]
        if (result := self._wait(oldest.fence, seconds)) == vk.VK_TIMEOUT:
            return False
        self._check(result)
        self._pending.popleft()
        self._check(vk.lib.vkResetFences(self._device.handle, 1, [oldest.fence]))
        self._free_fences.append(oldest.fence)
        failure = oldest.failure() if oldest.failure else None
        self._failure = self._failure or failure
        return True

    def _wait_for_oldest(self) -> None:
        left = limit = _timeout_seconds()
        while not self._retire_oldest(min(left, _SLICE_SECONDS)):
            if (left := left - _SLICE_SECONDS) <= 0:
                self.is_lost = self.lifetime.is_hung = self._instance.is_hung = True
                raise LostDeviceError(
                    f"a Vulkan kernel did not end within {limit:g} seconds, so its device was "
                    f"given up. {_TIMEOUT_VARIABLE} sets that limit."
                )

    def drain(self) -> None:
        """Wait for all that was submitted. An error of a call is kept for :meth:`wait`."""
        with self.lock:
            self.check_usable()
            while self._pending:
                self._wait_for_oldest()

    def wait(self) -> None:
        """Wait for all that was submitted, and raise the first error since the last wait."""
        with self.lock:
            self.drain()
            failure, self._failure = self._failure, None
        if failure:
            raise TargetError(failure)
