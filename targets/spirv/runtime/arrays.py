"""Memory on a device, and recording the commands that move and use it."""

import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from .driver import Device, Owner, binding, explained

_GRANULE = 64
"""Sizes are rounded up to this, so that a shader may read its last vector whole."""


def padded(size: int) -> int:
    return -(-size // _GRANULE) * _GRANULE


class Commands(Owner):
    """One command buffer, which can be recorded anew."""

    def __init__(self, device: Device) -> None:
        vk, self._device, handle = binding(), device, device.handle
        super().__init__(device)
        made = vk.vkCreateCommandPool(
            handle, vk.VkCommandPoolCreateInfo(queueFamilyIndex=device.family), None
        )
        self._pool = self.own(made, vk.vkDestroyCommandPool, handle)
        wanted = vk.VkCommandBufferAllocateInfo(commandPool=self._pool, commandBufferCount=1)
        self._buffers = vk.vkAllocateCommandBuffers(handle, wanted)
        self.handle = self._buffers[0]
        self._submission = vk.VkSubmitInfo(pCommandBuffers=[self.handle])

    @contextmanager
    def recording(self) -> Iterator[None]:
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
        reads = (
            vk.VK_ACCESS_SHADER_READ_BIT
            | vk.VK_ACCESS_UNIFORM_READ_BIT
            | vk.VK_ACCESS_TRANSFER_READ_BIT
        )
        later, uses = (
            (vk.VK_PIPELINE_STAGE_HOST_BIT, vk.VK_ACCESS_HOST_READ_BIT)
            if for_host
            else (stages, reads | writes)
        )
        barrier = vk.VkMemoryBarrier(srcAccessMask=writes, dstAccessMask=uses)
        vk.vkCmdPipelineBarrier(self.handle, stages, later, 0, 1, [barrier], 0, None, 0, None)

    def copy(self, source: "Memory", target: "Memory") -> None:
        vk = binding()
        vk.vkCmdCopyBuffer(
            self.handle, source.buffer, target.buffer, 1, [vk.VkBufferCopy(size=source.size)]
        )

    def poison(self, memory: "Memory") -> None:
        """Fill it with NaN, so that stale results of another kernel cannot pass a check."""
        binding().vkCmdFillBuffer(self.handle, memory.buffer, 0, memory.size, 0xFFFFFFFF)

    def run(self) -> None:
        self._device.run(self._submission)


class Memory(Owner):
    """A buffer with its own allocation: local to the device, or visible to the host."""

    def __init__(self, device: Device, size: int, is_staging: bool = False) -> None:
        vk, self.device, self.size, handle = binding(), device, padded(size), device.handle
        super().__init__(device)
        usage = vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
        visible = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT
        preferences = visible | vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT, visible
        if not is_staging:
            usage |= vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | vk.VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT
            preferences = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, 0
        with explained(f"allocating {size:,} bytes"):
            made = vk.vkCreateBuffer(
                handle, vk.VkBufferCreateInfo(size=self.size, usage=usage), None
            )
            self.buffer = self.own(made, vk.vkDestroyBuffer, handle)
            needs = vk.vkGetBufferMemoryRequirements(handle, self.buffer)
            kind = device.memory_type(needs.memoryTypeBits, *preferences)
            wanted = vk.VkMemoryAllocateInfo(allocationSize=needs.size, memoryTypeIndex=kind)
            self._memory = self.own(
                vk.vkAllocateMemory(handle, wanted, None), vk.vkFreeMemory, handle
            )
            vk.vkBindBufferMemory(handle, self.buffer, self._memory, 0)
            if is_staging:
                self._mapped = vk.vkMapMemory(handle, self._memory, 0, needs.size, 0)
                self._whole = vk.VkMappedMemoryRange(memory=self._memory, size=needs.size)

    def put(self, array: Any) -> None:
        np.copyto(np.ndarray(array.shape, array.dtype, self._mapped), array)
        binding().vkFlushMappedMemoryRanges(self.device.handle, 1, self._whole)

    def get(self, array: Any) -> None:
        binding().vkInvalidateMappedMemoryRanges(self.device.handle, 1, self._whole)
        np.copyto(array, np.ndarray(array.shape, array.dtype, self._mapped))


class DeviceArray:
    """An array that stays on a Vulkan device between calls. ``target.array(x)`` makes one."""

    is_bound = False
    """Whether it is a kernel's own snapshot, which says nothing of where the caller's data is."""

    def __init__(self, memory: Memory, shape: tuple[int, ...], dtype: Any) -> None:
        self._memory, self.shape, self.dtype = memory, shape, np.dtype(dtype)

    def __repr__(self) -> str:
        return f"<DeviceArray {self.dtype}{list(self.shape)} on {self._memory.device.profile.name}>"

    def _transfer(self, array: Any, is_upload: bool) -> None:
        memory = self._memory
        staging, commands = (
            Memory(memory.device, memory.size, is_staging=True),
            Commands(memory.device),
        )
        if is_upload:
            staging.put(array)
        with commands.recording():
            commands.copy(*((staging, memory) if is_upload else (memory, staging)))
        commands.run()
        if not is_upload:
            staging.get(array)

    def numpy(self) -> Any:
        """A copy on the host."""
        self._transfer(array := np.empty(self.shape, self.dtype), is_upload=False)
        return array


class Recycler:
    """Makes arrays of one shape, in the memory of the last few if those have been dropped.

    New memory must be mapped, and commands that use it must be recorded anew.
    """

    def __init__(self, device: Device, shape: tuple[int, ...], dtype: Any) -> None:
        self._device, self._shape, self._dtype = device, shape, np.dtype(dtype)
        self._recent: list[tuple[weakref.ref[DeviceArray], Memory]] = []

    def make(self) -> DeviceArray:
        size = math.prod(self._shape) * self._dtype.itemsize
        with self._device.lock:
            free = [memory for holder, memory in self._recent if holder() is None]
            memory = free[-1] if free else Memory(self._device, size)
            array = DeviceArray(memory, self._shape, self._dtype)
            others = [entry for entry in self._recent if entry[1] is not memory]
            self._recent = [*others[-1:], (weakref.ref(array), memory)]
        return array


def upload(device: Device, array: Any) -> DeviceArray:
    made = DeviceArray(Memory(device, array.nbytes), array.shape, array.dtype)
    made._transfer(array, is_upload=True)
    return made


def memory_of(array: DeviceArray) -> Memory:
    return array._memory
