"""Running a dispatch plan on a device: its pipelines, descriptors, temporaries and commands."""

import time
from collections.abc import Mapping, Sequence

import numpy as np

from tilewright.programs.dtypes import Array
from tilewright.programs.errors import TargetError

from ..codegen.opcodes import DIVIDES_EXACTLY
from .arrays import CommandBuffer, DeviceBuffer
from .dispatch_plan import DispatchPlan, Pipeline
from .driver import Device, HandleOwner, binding, translating_errors


def _descriptor_type(space: str) -> int:
    vk = binding()
    return int(
        vk.VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER
        if (space == "uniform")
        else vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
    )


class _LoadedPipeline(HandleOwner):
    """A pipeline that the driver has compiled, with its descriptor set."""

    def __init__(self, device: Device, pipeline: Pipeline, constant_count: int) -> None:
        vk, handle, self._plan = binding(), device.handle, pipeline
        super().__init__(device)
        self._handle, code, compute = handle, pipeline.code, vk.VK_SHADER_STAGE_COMPUTE_BIT

        kinds = [_descriptor_type(space) for _, space in pipeline.bindings]
        slots = [
            vk.VkDescriptorSetLayoutBinding(
                binding=n, descriptorType=kind, descriptorCount=1, stageFlags=compute
            )
            for n, kind in enumerate(kinds)
        ]
        layout = self.create(device, "DescriptorSetLayout", pBindings=slots)
        push_ranges = (
            [vk.VkPushConstantRange(stageFlags=compute, size=4 * constant_count)]
            if constant_count
            else None
        )
        self._layout = self.create(
            device, "PipelineLayout", pSetLayouts=[layout], pPushConstantRanges=push_ranges
        )
        module = self.create(device, "ShaderModule", codeSize=len(code), pCode=code)
        switch = vk.ffi.new("uint32_t *", int(device.divides_exactly))
        entries = [vk.VkSpecializationMapEntry(constantID=DIVIDES_EXACTLY, size=4)]
        switches = vk.VkSpecializationInfo(pMapEntries=entries, dataSize=4, pData=switch)
        stage = vk.VkPipelineShaderStageCreateInfo(
            stage=compute, module=module, pName="main", pSpecializationInfo=switches
        )
        info = vk.VkComputePipelineCreateInfo(stage=stage, layout=self._layout)
        self._pipeline = self.own(
            vk.vkCreateComputePipelines(handle, None, 1, [info], None)[0],
            vk.vkDestroyPipeline,
            handle,
        )
        sizes = [
            vk.VkDescriptorPoolSize(type=kind, descriptorCount=kinds.count(kind))
            for kind in set(kinds)
        ]
        pool = self.create(device, "DescriptorPool", maxSets=1, pPoolSizes=sizes)
        info = vk.VkDescriptorSetAllocateInfo(descriptorPool=pool, pSetLayouts=[layout])
        self._set = vk.vkAllocateDescriptorSets(handle, info)[0]

    def bind_buffers(self, buffers: Sequence[DeviceBuffer]) -> None:
        """Point the descriptors at their buffers, among all those of the plan."""
        vk = binding()
        for n, (number, space) in enumerate(self._plan.bindings):
            whole = vk.VkDescriptorBufferInfo(
                buffer=buffers[number].buffer, range=buffers[number].size
            )
            write = vk.VkWriteDescriptorSet(
                dstSet=self._set,
                dstBinding=n,
                descriptorCount=1,
                descriptorType=_descriptor_type(space),
                pBufferInfo=[whole],
            )
            vk.vkUpdateDescriptorSets(self._handle, 1, [write], 0, None)

    def dispatch(self, commands: CommandBuffer, constants: Sequence[int]) -> None:
        vk, handle = binding(), commands.handle
        compute = vk.VK_PIPELINE_BIND_POINT_COMPUTE
        vk.vkCmdBindPipeline(handle, compute, self._pipeline)
        vk.vkCmdBindDescriptorSets(handle, compute, self._layout, 0, 1, [self._set], 0, None)
        if constants:
            values = vk.ffi.new("int32_t[]", list(constants))
            vk.vkCmdPushConstants(
                handle, self._layout, vk.VK_SHADER_STAGE_COMPUTE_BIT, 0, 4 * len(constants), values
            )
        vk.vkCmdDispatch(handle, *self._plan.groups)


class _Status:
    """The buffer in which a failed bounds check leaves its number, and its copy on the host."""

    def __init__(self, device: Device) -> None:
        self.buffer = DeviceBuffer(device, 4)
        self.staging = DeviceBuffer(device, 4, is_staging=True)

    def read(self) -> int:
        self.staging.read(number := np.zeros((), "int32"))
        return int(number)


class PlanRunner(HandleOwner):
    """Runs one plan. Its commands are recorded again only when the arguments' buffers change."""

    def __init__(self, device: Device, plan: DispatchPlan) -> None:
        vk, self.device, self._plan = binding(), device, plan
        super().__init__(device)
        constants = {number: len(values) for number, values in plan.dispatches}
        with translating_errors(f"loading {plan.name}"):
            self._pipelines = [
                _LoadedPipeline(device, p, constants[n]) for n, p in enumerate(plan.pipelines)
            ]
            self._commands = CommandBuffer(device)
            self._queries = self.create(
                device, "QueryPool", queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=2
            )
        self._ticks = vk.ffi.new("uint64_t[2]")
        self._status = _Status(device) if plan.errors else None
        self._temporaries: list[DeviceBuffer] = []
        self._recorded_for: list[DeviceBuffer | None] = []
        """The arguments for which the commands were recorded. None stands for a host array."""
        self._staging: dict[int, tuple[DeviceBuffer, DeviceBuffer]] = {}
        """For each argument that comes from the host, its staging buffer and its device buffer."""

    def _record(self, on_device: list[DeviceBuffer | None], sizes: Mapping[int, int]) -> None:
        """Record the uploads, the timed dispatches and the downloads of one call.

        ``sizes`` has the bytes of each argument that is on the host. New temporaries and new
        buffers for outputs are first filled with NaN.
        """
        vk, device, commands, plan = binding(), self.device, self._commands, self._plan
        fresh = (
            [] if self._temporaries else [DeviceBuffer(device, size) for size in plan.temporaries]
        )
        self._temporaries, self._recorded_for = self._temporaries or [*fresh], []
        staging = {n: self._staging.get(n) for n, memory in enumerate(on_device) if memory is None}
        self._staging = {
            n: pair
            or (DeviceBuffer(device, sizes[n], is_staging=True), DeviceBuffer(device, sizes[n]))
            for n, pair in staging.items()
        }
        new = [n for n, pair in staging.items() if pair is None]
        fresh += [self._staging[n][1] for n in new if plan.arguments[n].role == "output"]
        if fresh:
            with commands.recording():
                for memory in fresh:
                    commands.poison(memory)
            commands.run()
        buffers = [memory or self._staging[n][1] for n, memory in enumerate(on_device)]
        buffers += [*self._temporaries, *([self._status.buffer] if self._status else [])]
        for pipeline in self._pipelines:
            pipeline.bind_buffers(buffers)

        def write_timestamp(query: int) -> None:
            if device.timestamp_bits:
                vk.vkCmdWriteTimestamp(
                    commands.handle,
                    vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT,
                    self._queries,
                    query,
                )

        with commands.recording():
            vk.vkCmdResetQueryPool(commands.handle, self._queries, 0, 2)
            for n, (host, local) in self._staging.items():
                if plan.arguments[n].role != "output":
                    commands.copy(host, local)
            if self._status:
                commands.clear(self._status.buffer)
            commands.barrier()
            write_timestamp(0)
            for number, constants in plan.dispatches:
                self._pipelines[number].dispatch(commands, constants)
                commands.barrier()
            write_timestamp(1)
            for n, (host, local) in self._staging.items():
                if plan.arguments[n].is_written:
                    commands.copy(local, host)
            if self._status:
                commands.copy(self._status.buffer, self._status.staging)
        self._recorded_for = on_device

    def run(self, values: Sequence[Array | DeviceBuffer]) -> float:
        """Run on NumPy arrays and device buffers. Return the seconds that the dispatches took."""
        vk, device, arguments = binding(), self.device, self._plan.arguments
        on_device = [value if isinstance(value, DeviceBuffer) else None for value in values]
        on_host = {n: v for n, v in enumerate(values) if not isinstance(v, DeviceBuffer)}
        with device.lock:
            if on_device != self._recorded_for:
                self._record(on_device, {n: array.nbytes for n, array in on_host.items()})
            for n, (staging, _) in self._staging.items():
                if arguments[n].role != "output":
                    staging.write(on_host[n])
            start = time.perf_counter()
            self._commands.run()
            seconds = time.perf_counter() - start
            for n, (staging, _) in self._staging.items():
                if arguments[n].is_written:
                    staging.read(on_host[n])
            if self._status and (number := self._status.read()):
                raise TargetError(f"{self._plan.name}: {self._plan.errors[number - 1]}.")
            if not device.timestamp_bits:
                return seconds
            flags = vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT
            vk.vkGetQueryPoolResults(device.handle, self._queries, 0, 2, 16, self._ticks, 8, flags)
            ticks = (self._ticks[1] - self._ticks[0]) % (1 << device.timestamp_bits)
            return float(max(ticks, 1) * device.seconds_per_tick)
