"""Buffers and arrays in a device's memory, and the command buffers that copy and use them."""

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import DTypeLike

from tilewright.programs.dtypes import Array
from tilewright.programs.errors import TargetError

from .driver import Device, HandleOwner, binding, translating_errors

_SIZE_MULTIPLE = 64
"""Sizes are rounded up to this, so that a shader may read its last vector whole."""


def padded_size(size: int) -> int:
    # Vulkan has no empty buffers.
    return -(-max(size, 1) // _SIZE_MULTIPLE) * _SIZE_MULTIPLE


class CommandBuffer(HandleOwner):
    """A command buffer in a pool of its own, so that it can be recorded again."""

    def __init__(self, device: Device) -> None:
        vk, self._device, handle = binding(), device, device.handle
        super().__init__(device)
        self._pool = self.create(device, "CommandPool", queueFamilyIndex=device.family)
        info = vk.VkCommandBufferAllocateInfo(commandPool=self._pool, commandBufferCount=1)
        self._buffers = vk.vkAllocateCommandBuffers(handle, info)
        self.handle = self._buffers[0]
        self._submission = vk.VkSubmitInfo(pCommandBuffers=[self.handle])

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Replace the commands with those recorded in the ``with`` block, between two barriers."""
        vk = binding()
        vk.vkResetCommandPool(self._device.handle, self._pool, 0)
        vk.vkBeginCommandBuffer(self.handle, vk.VkCommandBufferBeginInfo())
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

    def copy(self, source: "DeviceBuffer", target: "DeviceBuffer") -> None:
        binding().vkCmdCopyBuffer(
            self.handle, source.buffer, target.buffer, 1, [binding().VkBufferCopy(size=source.size)]
        )

    def poison(self, memory: "DeviceBuffer") -> None:
        """Fill a buffer with NaN, so that another kernel's stale results cannot pass a check."""
        binding().vkCmdFillBuffer(self.handle, memory.buffer, 0, memory.size, 0xFFFFFFFF)

    def clear(self, memory: "DeviceBuffer") -> None:
        binding().vkCmdFillBuffer(self.handle, memory.buffer, 0, memory.size, 0)

    def run(self) -> None:
        self._device.run(self._submission)


class DeviceBuffer(HandleOwner):
    """A buffer with its own allocation. A staging buffer is mapped into the host's memory."""

    def __init__(self, device: Device, size: int, is_staging: bool = False) -> None:
        vk, self.device, self.size, handle = binding(), device, padded_size(size), device.handle
        super().__init__(device)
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


def _copy_now(source: DeviceBuffer, target: DeviceBuffer) -> None:
    """Copy one buffer to another, and wait until that is done."""
    commands = CommandBuffer(source.device)
    with commands.recording():
        commands.copy(source, target)
    commands.run()


class DeviceArray:
    """An array that stays on a Vulkan device between calls. ``target.array(x)`` makes one."""

    def __init__(self, memory: DeviceBuffer, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.memory, self.shape, self.dtype = memory, shape, np.dtype(dtype)

    def __repr__(self) -> str:
        return f"<DeviceArray {self.dtype}{list(self.shape)} on {self.memory.device.profile.name}>"

    def __reduce__(self) -> tuple[object, ...]:
        raise TargetError("a device array cannot be pickled. Pickle its numpy() instead.")

    def numpy(self) -> Array:
        """Return a copy on the host."""
        staging = DeviceBuffer(self.memory.device, self.memory.size, is_staging=True)
        _copy_now(self.memory, staging)
        staging.read(array := np.empty(self.shape, self.dtype))
        return array


class Snapshot(DeviceArray):
    """A constant or a bound input, uploaded once. It does not keep the outputs on the device.

    It is pickled with its kernel's way of finding a device, so that both arrive on the same one.
    """

    def __init__(self, find_device: Callable[[], Device], array: Array) -> None:
        super().__init__(upload(find_device(), array).memory, array.shape, array.dtype)
        self._find_device = find_device

    def __reduce__(self) -> tuple[object, ...]:
        return Snapshot, (self._find_device, self.numpy())


class ArrayRecycler:
    """Makes arrays of one shape, reusing the memory of the last two once they are dropped.

    A new buffer is slow, because it must be allocated and the commands that use it recorded again.
    """

    def __init__(self, device: Device, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self._device, self._shape, self._dtype = device, shape, np.dtype(dtype)
        self._recent: list[tuple[weakref.ref[DeviceArray], DeviceBuffer]] = []

    def make(self) -> DeviceArray:
        size = math.prod(self._shape) * self._dtype.itemsize
        with self._device.lock:
            free = [memory for reference, memory in self._recent if reference() is None]
            memory = free[-1] if free else DeviceBuffer(self._device, size)
            array = DeviceArray(memory, self._shape, self._dtype)
            others = [entry for entry in self._recent if entry[1] is not memory]
            self._recent = [*others[-1:], (weakref.ref(array), memory)]
        return array


def upload(device: Device, array: Array) -> DeviceArray:
    """Return a copy of a NumPy array on a device."""
    memory = DeviceBuffer(device, array.nbytes)
    staging = DeviceBuffer(device, memory.size, is_staging=True)
    staging.write(array)
    _copy_now(staging, memory)
    return DeviceArray(memory, array.shape, array.dtype)
