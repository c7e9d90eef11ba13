"""Buffers and arrays in a device's memory, and the command buffers that copy and use them."""

import itertools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import DTypeLike

from tilewright.programs.dlpack import is_foreign_tensor, view_of
from tilewright.programs.dtypes import Array
from tilewright.programs.errors import TargetError
from tilewright.programs.signature import ArgumentValue

from .driver import Device
from .handles import HandleOwner, VkObject, binding, translating_errors

SIZE_MULTIPLE = 64
"""Sizes are rounded up to this, so that a shader may read its last vector whole."""
_serial_numbers = itertools.count()


def padded_size(size: int) -> int:
    # Vulkan has no empty buffers.
    return -(-max(size, 1) // SIZE_MULTIPLE) * SIZE_MULTIPLE


class CommandBuffer(HandleOwner):
    """A command buffer in a pool of its own. It is recorded once, and may run many times."""

    def __init__(self, device: Device) -> None:
        vk, self._device, handle = binding(), device, device.handle
        super().__init__(device)
        self._pool = self.create(device, "CommandPool", queueFamilyIndex=device.family)
        info = vk.VkCommandBufferAllocateInfo(commandPool=self._pool, commandBufferCount=1)
        self._buffers = vk.vkAllocateCommandBuffers(handle, info)
        self.handle = self._buffers[0]
        self._submission = submission_of([self])

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record the commands in the ``with`` block, between two barriers."""
        vk = binding()
        # A call may submit it again while an earlier call is still running.
        info = vk.VkCommandBufferBeginInfo(flags=vk.VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT)
        vk.vkBeginCommandBuffer(self.handle, info)
        self.barrier()
        yield
        self.barrier(for_host=True)
        vk.vkEndCommandBuffer(self.handle)

    def barrier(self, for_host: bool = False) -> None:
        """Make what earlier commands wrote visible to later ones, or to the host."""
        vk = binding()
        stages = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | vk.VK_PIPELINE_STAGE_TRANSFER_BIT
        writes = vk.VK_ACCESS_SHADER_WRITE_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT
        reads = vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_TRANSFER_READ_BIT
        next_stages, accesses = stages, reads | writes | vk.VK_ACCESS_UNIFORM_READ_BIT
        if for_host:
            next_stages, accesses = vk.VK_PIPELINE_STAGE_HOST_BIT, vk.VK_ACCESS_HOST_READ_BIT
        barrier = vk.VkMemoryBarrier(srcAccessMask=writes, dstAccessMask=accesses)
        vk.vkCmdPipelineBarrier(self.handle, stages, next_stages, 0, 1, [barrier], 0, None, 0, None)

    def copy(self, source: "DeviceBuffer", target: "DeviceBuffer", size: int | None = None) -> None:
        region = binding().VkBufferCopy(size=source.size if size is None else padded_size(size))
        binding().vkCmdCopyBuffer(self.handle, source.buffer, target.buffer, 1, [region])

    def poison(self, memory: "DeviceBuffer") -> None:
        """Fill a buffer with NaN, so that another kernel's stale results cannot pass a check."""
        binding().vkCmdFillBuffer(self.handle, memory.buffer, 0, memory.size, 0xFFFFFFFF)

    def clear(self, memory: "DeviceBuffer") -> None:
        binding().vkCmdFillBuffer(self.handle, memory.buffer, 0, memory.size, 0)

    def update(self, memory: "DeviceBuffer", content: bytes) -> None:
        data = binding().ffi.from_buffer(content)
        binding().vkCmdUpdateBuffer(self.handle, memory.buffer, 0, len(content), data)

    def submit(self, *used: object) -> None:
        """Start the commands. What they use is kept alive until they end."""
        self._device.queue.submit(self._submission, (self, *used))


def submission_of(commands: Sequence[CommandBuffer]) -> VkObject:
    """Return a ``VkSubmitInfo`` that runs some command buffers in turn."""
    return binding().VkSubmitInfo(pCommandBuffers=[own.handle for own in commands])


class DeviceBuffer(HandleOwner):
    """A buffer with its own allocation. A staging buffer is mapped into the host's memory."""

    def __init__(self, device: Device, size: int, is_staging: bool = False) -> None:
        vk, self.device, self.size, handle = binding(), device, padded_size(size), device.handle
        super().__init__(device)
        self.serial = next(_serial_numbers)
        """Unlike its handle or its ``id``, this never comes to stand for another buffer."""
        usage = vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
        visible = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT
        preferences = visible | vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT, visible
        if not is_staging:
            usage |= vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | vk.VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT
            preferences = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, 0
        with translating_errors(f"allocating {size:,} bytes"):
            self.buffer = self.create(device, "Buffer", size=self.size, usage=usage)
            needs = vk.vkGetBufferMemoryRequirements(handle, self.buffer)
            info = vk.VkMemoryAllocateInfo(
                allocationSize=needs.size,
                memoryTypeIndex=device.memory_type(needs.memoryTypeBits, *preferences),
            )
            self._memory = self.own(
                vk.vkAllocateMemory(handle, info, None), vk.vkFreeMemory, handle
            )
            vk.vkBindBufferMemory(handle, self.buffer, self._memory, 0)
            if is_staging:
                self._mapped = vk.vkMapMemory(handle, self._memory, 0, needs.size, 0)
                self._mapped_range = vk.VkMappedMemoryRange(memory=self._memory, size=needs.size)

    def write(self, array: Array) -> None:
        """Copy an array into this staging buffer."""
        np.copyto(np.ndarray(array.shape, array.dtype, self._mapped), array)
        binding().vkFlushMappedMemoryRanges(self.device.handle, 1, self._mapped_range)

    def read(self, array: Array) -> None:
        """Copy this staging buffer into an array."""
        binding().vkInvalidateMappedMemoryRanges(self.device.handle, 1, self._mapped_range)
        np.copyto(array, np.ndarray(array.shape, array.dtype, self._mapped))


def _start_copy(source: DeviceBuffer, target: DeviceBuffer) -> None:
    commands = CommandBuffer(source.device)
    with commands.recording():
        commands.copy(source, target)
    commands.submit(source, target)


def host_array(value: ArgumentValue) -> Array:
    return view_of(value, "the array") if is_foreign_tensor(value) else np.asarray(value)


class DeviceArray:
    """An array that stays on a Vulkan device between calls. ``target.array(x)`` makes one."""

    def __init__(self, memory: DeviceBuffer, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.memory, self.shape, self.dtype = memory, shape, np.dtype(dtype)

    def __repr__(self) -> str:
        return f"<DeviceArray {self.dtype}{list(self.shape)} on {self.memory.device.profile.name}>"

    def __reduce__(self) -> tuple[object, ...]:
        raise TargetError("a device array cannot be pickled. Pickle its numpy() instead.")

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a device array cannot be read without a copy.")
        return np.asarray(self.numpy(), dtype)

    def _staging(self) -> DeviceBuffer:
        self.memory.device.queue.check_usable()
        return DeviceBuffer(self.memory.device, self.memory.size, is_staging=True)

    def numpy(self) -> Array:
        """Return a copy on the host. It waits for earlier calls, and raises their first error."""
        _start_copy(self.memory, staging := self._staging())
        self.memory.device.queue.wait()
        staging.read(array := np.empty(self.shape, self.dtype))
        return array

    def write(self, array: ArgumentValue) -> None:
        """Replace the contents, after the calls that were made before. It does not wait."""
        host = host_array(array)
        if (host.dtype, host.shape) != (self.dtype, self.shape):
            raise TargetError(
                f"a device array of {self.dtype}{list(self.shape)} cannot take "
                f"{host.dtype}{list(host.shape)}."
            )
        (staging := self._staging()).write(host)
        _start_copy(staging, self.memory)


class Snapshot(DeviceArray):
    """A constant or a bound input, uploaded once. It does not keep the outputs on the device.

    It is pickled with its kernel's way of finding a device, so that both arrive on the same one.
    Its values also stay on the host, for the device that replaces a lost one.
    """

    def __init__(self, find_device: Callable[[], Device], array: Array) -> None:
        super().__init__(upload(find_device(), array).memory, array.shape, array.dtype)
        self._find_device, self._array = find_device, array

    def __reduce__(self) -> tuple[object, ...]:
        return Snapshot, (self._find_device, self._array)

    def numpy(self) -> Array:
        return self._array.copy()

    def restore(self) -> None:
        """Upload the values again if their device was lost."""
        if self.memory.device.is_lost:
            self.memory = upload(self._find_device(), self._array).memory


class ArrayRecycler:
    """Makes arrays of one type, reusing the memory of the last two once they are dropped.

    A new buffer is slow, because it must be allocated and the commands that use it recorded again.
    """

    def __init__(self, device: Device, dtype: DTypeLike) -> None:
        self._device, self._dtype = device, np.dtype(dtype)
        self._recent: list[tuple[weakref.ref[DeviceArray], DeviceBuffer]] = []

    def make(self, shape: tuple[int, ...]) -> DeviceArray:
        size = padded_size(math.prod(shape) * self._dtype.itemsize)
        with self._device.queue.lock:
            free = [m for reference, m in self._recent if reference() is None and m.size == size]
            memory = free[-1] if free else DeviceBuffer(self._device, size)
            array = DeviceArray(memory, shape, self._dtype)
            others = [entry for entry in self._recent if entry[1] is not memory]
            self._recent = [*others[-1:], (weakref.ref(array), memory)]
        return array


def upload(device: Device, array: Array) -> DeviceArray:
    """Return a copy of a NumPy array on a device."""
    resident = DeviceArray(DeviceBuffer(device, array.nbytes), array.shape, array.dtype)
    resident.write(array)
    # Many uploads in a row would otherwise hold all their staging buffers at once.
    device.queue.drain()
    return resident
