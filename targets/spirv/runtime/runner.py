"""A plan made ready on a device: pipelines, descriptors, temporaries and recorded commands."""

import time
from collections.abc import Sequence
from typing import Any

from .arrays import Commands, Memory
from .dispatch_plan import DispatchPlan, Pipeline
from .driver import Device, Owner, binding, explained


def _descriptor_type(space: str) -> int:
    vk = binding()
    is_uniform = space == "uniform"
    return int(
        vk.VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER if is_uniform else vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
    )


class _Stage(Owner):
    def __init__(self, device: Device, pipeline: Pipeline, constants: int) -> None:
        vk, handle, self._plan = binding(), device.handle, pipeline
        super().__init__(device)
        self._handle, compute = handle, vk.VK_SHADER_STAGE_COMPUTE_BIT

        def make(kind: str, **fields: Any) -> Any:
            made = getattr(vk, f"vkCreate{kind}")(
                handle, getattr(vk, f"Vk{kind}CreateInfo")(**fields), None
            )
            return self.own(made, getattr(vk, f"vkDestroy{kind}"), handle)

        kinds = [_descriptor_type(space) for _, space in pipeline.bindings]
        slots = [
            vk.VkDescriptorSetLayoutBinding(
                binding=n, descriptorType=kind, descriptorCount=1, stageFlags=compute
            )
            for n, kind in enumerate(kinds)
        ]
        layout = make("DescriptorSetLayout", pBindings=slots)
        pushed = (
            [vk.VkPushConstantRange(stageFlags=compute, size=4 * constants)] if constants else None
        )
        self._layout = make("PipelineLayout", pSetLayouts=[layout], pPushConstantRanges=pushed)
        module = make("ShaderModule", codeSize=len(pipeline.code), pCode=pipeline.code)
        stage = vk.VkPipelineShaderStageCreateInfo(stage=compute, module=module, pName="main")
        wanted = vk.VkComputePipelineCreateInfo(stage=stage, layout=self._layout)
        self._pipeline = self.own(
            vk.vkCreateComputePipelines(handle, None, 1, [wanted], None)[0],
            vk.vkDestroyPipeline,
            handle,
        )
        sizes = [
            vk.VkDescriptorPoolSize(type=kind, descriptorCount=kinds.count(kind))
            for kind in set(kinds)
        ]
        pool = make("DescriptorPool", maxSets=1, pPoolSizes=sizes)
        wanted = vk.VkDescriptorSetAllocateInfo(descriptorPool=pool, pSetLayouts=[layout])
        self._set = vk.vkAllocateDescriptorSets(handle, wanted)[0]

    def point_at(self, buffers: Sequence[Memory]) -> None:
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

    def dispatch(self, commands: Commands, constants: Sequence[int]) -> None:
        vk, handle = binding(), commands.handle
        point = vk.VK_PIPELINE_BIND_POINT_COMPUTE
        vk.vkCmdBindPipeline(handle, point, self._pipeline)
        vk.vkCmdBindDescriptorSets(handle, point, self._layout, 0, 1, [self._set], 0, None)
        if constants:
            values = vk.ffi.new("int32_t[]", list(constants))
            vk.vkCmdPushConstants(
                handle, self._layout, vk.VK_SHADER_STAGE_COMPUTE_BIT, 0, 4 * len(constants), values
            )
        vk.vkCmdDispatch(handle, *self._plan.groups)


class Runner(Owner):
    def __init__(self, device: Device, plan: DispatchPlan) -> None:
        vk, self.device, self._plan, handle = binding(), device, plan, device.handle
        super().__init__(device)
        constants = {number: len(values) for number, values in plan.dispatches}
        with explained(f"loading {plan.name}"):
            self._stages = [_Stage(device, p, constants[n]) for n, p in enumerate(plan.pipelines)]
            self._commands = Commands(device)
            wanted = vk.VkQueryPoolCreateInfo(queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=2)
            self._clock = self.own(
                vk.vkCreateQueryPool(handle, wanted, None), vk.vkDestroyQueryPool, handle
            )
        self._ticks = vk.ffi.new("uint64_t[2]")
        self._temporaries: list[Memory] = []
        self._given: list[Memory | None] = []
        self._staging: dict[int, tuple[Memory, Memory]] = {}
        """For each argument that comes from the host: its buffer there, and on the device."""

    def _record(self, given: list[Memory | None], sizes: Sequence[int]) -> None:
        vk, device, commands, plan = binding(), self.device, self._commands, self._plan
        fresh = [] if self._temporaries else [Memory(device, size) for size in plan.temporaries]
        self._temporaries, self._given = self._temporaries or fresh, []
        staging = {n: self._staging.get(n) for n, memory in enumerate(given) if memory is None}
        self._staging = {
            n: pair or (Memory(device, sizes[n], is_staging=True), Memory(device, sizes[n]))
            for n, pair in staging.items()
        }
        fresh += [
            self._staging[n][1]
            for n, pair in staging.items()
            if pair is None and plan.arguments[n].role == "output"
        ]
        if fresh:
            with commands.recording():
                for memory in fresh:
                    commands.poison(memory)
            commands.run()
        buffers = [memory or self._staging[n][1] for n, memory in enumerate(given)]
        for stage in self._stages:
            stage.point_at([*buffers, *self._temporaries])

        def stamp(query: int) -> None:
            if device.timestamp_bits:
                vk.vkCmdWriteTimestamp(
                    commands.handle, vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, self._clock, query
                )

        with commands.recording():
            vk.vkCmdResetQueryPool(commands.handle, self._clock, 0, 2)
            for n, (host, local) in self._staging.items():
                if plan.arguments[n].role != "output":
                    commands.copy(host, local)
            commands.barrier()
            stamp(0)
            for number, constants in plan.dispatches:
                self._stages[number].dispatch(commands, constants)
                commands.barrier()
            stamp(1)
            for n, (host, local) in self._staging.items():
                if plan.arguments[n].is_written:
                    commands.copy(local, host)
        self._given = given

    def run(self, values: Sequence[Any]) -> float:
        """Run on NumPy arrays and device memory. Gives the seconds that the dispatches took."""
        vk, device, arguments = binding(), self.device, self._plan.arguments
        given = [value if isinstance(value, Memory) else None for value in values]
        with device.lock:
            if given != self._given:
                self._record(given, [getattr(value, "nbytes", 0) for value in values])
            for n, (host, _) in self._staging.items():
                if arguments[n].role != "output":
                    host.put(values[n])
            start = time.perf_counter()
            self._commands.run()
            seconds = time.perf_counter() - start
            for n, (host, _) in self._staging.items():
                if arguments[n].is_written:
                    host.get(values[n])
            if not device.timestamp_bits:
                return seconds
            flags = vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT
            vk.vkGetQueryPoolResults(device.handle, self._clock, 0, 2, 16, self._ticks, 8, flags)
            ticks = (self._ticks[1] - self._ticks[0]) % (1 << device.timestamp_bits)
            return float(max(ticks, 1) * device.seconds_per_tick)
