"""Running a dispatch plan on a device: its descriptors, temporaries and recorded commands."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from tilewright.programs.dtypes import Array

from .arrays import CommandBuffer, DeviceBuffer, submission_of
from .dispatch_plan import DispatchPlan
from .driver import Device
from .handles import HandleOwner, VkObject, binding, translating_errors
from .pipelines import LoadedPipeline, descriptor_type

_MAX_RECORDINGS = 64
"""A runner keeps the commands for this many combinations of buffers."""


class _Recording(HandleOwner):
    """The descriptors and the commands of a call with some buffers. It does not keep them alive."""

    def __init__(
        self,
        device: Device,
        plan: DispatchPlan,
        pipelines: Sequence[LoadedPipeline],
        buffers: Sequence[DeviceBuffer],
    ) -> None:
        vk, self._plan, self._pipelines = binding(), plan, pipelines
        super().__init__(device)
        self.commands, self._sets = CommandBuffer(device), []
        self.submission = submission_of([self.commands])
        kinds = [descriptor_type(space) for p in plan.pipelines for _, space in p.bindings]
        sizes = [vk.VkDescriptorPoolSize(type=k, descriptorCount=kinds.count(k)) for k in {*kinds}]
        pool = self.create(device, "DescriptorPool", maxSets=len(pipelines) + 1, pPoolSizes=sizes)
        wholes = [vk.VkDescriptorBufferInfo(buffer=b.buffer, range=b.size) for b in buffers]
        for pipeline, loaded in zip(plan.pipelines, pipelines, strict=True):
            layouts = [loaded.set_layout]
            info = vk.VkDescriptorSetAllocateInfo(descriptorPool=pool, pSetLayouts=layouts)
            self._sets.append(vk.vkAllocateDescriptorSets(device.handle, info)[0])
            for n, (number, space) in enumerate(pipeline.bindings):
                write = vk.VkWriteDescriptorSet(
                    dstSet=self._sets[-1],
                    dstBinding=n,
                    descriptorCount=1,
                    descriptorType=descriptor_type(space),
                    pBufferInfo=[wholes[number]],
                )
                vk.vkUpdateDescriptorSets(device.handle, 1, [write], 0, None)

    def dispatch(self, number: int, constants: Sequence[int]) -> None:
        vk, handle, pipeline = binding(), self.commands.handle, self._pipelines[number]
        compute, layout = vk.VK_PIPELINE_BIND_POINT_COMPUTE, pipeline.layout
        vk.vkCmdBindPipeline(handle, compute, pipeline.handle)
        vk.vkCmdBindDescriptorSets(handle, compute, layout, 0, 1, [self._sets[number]], 0, None)
        if constants:
            values, stage = vk.ffi.new("int32_t[]", list(constants)), vk.VK_SHADER_STAGE_COMPUTE_BIT
            vk.vkCmdPushConstants(handle, layout, stage, 0, 4 * len(constants), values)
        vk.vkCmdDispatch(handle, *self._plan.pipelines[number].groups)


class _StatusCopy:
    """The status of one call on the host, and the commands that bring it there."""

    def __init__(self, status: DeviceBuffer) -> None:
        self.staging = DeviceBuffer(status.device, 4, is_staging=True)
        self.commands = CommandBuffer(status.device)
        with self.commands.recording():
            self.commands.copy(status, self.staging)


class PlanRunner(HandleOwner):
    """Runs one plan. Its commands are recorded once for each combination of buffers."""

    def __init__(self, device: Device, plan: DispatchPlan) -> None:
        vk, self.device, self._plan = binding(), device, plan
        super().__init__(device)
        self._pipelines: list[LoadedPipeline] = []
        with translating_errors(f"loading {plan.name}"):
            # The groups of a model repeat the same few shaders.
            loaded: dict[tuple[object, ...], LoadedPipeline] = {}
            for pipeline, count in zip(plan.pipelines, plan.constant_counts, strict=True):
                key = pipeline.code, count, *(space for _, space in pipeline.bindings)
                loaded[key] = loaded.get(key) or LoadedPipeline(device, pipeline, count)
                self._pipelines.append(loaded[key])
            self._queries = self.create(
                device, "QueryPool", queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=2
            )
        self._status = DeviceBuffer(device, 4) if plan.errors else None
        self._free_status_copies: list[_StatusCopy] = []
        self._temporaries: list[DeviceBuffer] | None = None
        self._staging: dict[int, tuple[DeviceBuffer, DeviceBuffer]] = {}
        """For each array that comes from the host, its staging buffer and its device buffer."""
        self._scalars: dict[int, tuple[bytes, DeviceBuffer]] = {}
        """For each scalar argument, its latest value and the buffer that holds it."""
        self._recordings: dict[tuple[int, ...], _Recording] = {}
        """By the serial numbers of the arguments' buffers. The latest comes last."""
        self._started_at: float | None = None
        self._wall_seconds: float | None = None

    def _submit_once(self, record: Callable[[CommandBuffer], None], *used: object) -> None:
        commands = CommandBuffer(self.device)
        with commands.recording():
            record(commands)
        commands.submit(*used)

    def _poisoned(self, size: int) -> DeviceBuffer:
        memory = DeviceBuffer(self.device, size)
        self._submit_once(lambda commands: commands.poison(memory), memory)
        return memory

    def _scalar_buffer(self, n: int, value: Array) -> DeviceBuffer:
        """The value travels inside the commands, so no earlier call has to end first."""
        known, memory = self._scalars.get(n) or (b"", DeviceBuffer(self.device, 8))
        if known != (content := value.tobytes().ljust(8, b"\0")):
            self._submit_once(lambda commands: commands.update(memory, content), memory)
            self._scalars[n] = content, memory
        return memory

    def _buffer_for(self, n: int, value: Array | DeviceBuffer) -> DeviceBuffer:
        if isinstance(value, DeviceBuffer):
            return value
        role = self._plan.arguments[n].role
        if role == "scalar":
            return self._scalar_buffer(n, value)
        if n not in self._staging:
            make = self._poisoned if role == "output" else partial(DeviceBuffer, self.device)
            host = DeviceBuffer(self.device, value.nbytes, is_staging=True)
            self._staging[n] = host, make(value.nbytes)
        return self._staging[n][1]

    def _write_timestamp(self, commands: CommandBuffer, query: int) -> None:
        if self.device.timestamp_bits:
            vk = binding()
            stage = vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT
            vk.vkCmdWriteTimestamp(commands.handle, stage, self._queries, query)

    def _record(
        self, arguments: Sequence[DeviceBuffer], on_host: Mapping[int, Array]
    ) -> _Recording:
        """Record the uploads, the timed dispatches and the downloads of one call."""
        plan, status = self._plan, [self._status] if self._status else []
        if self._temporaries is None:
            self._temporaries = list(map(self._poisoned, plan.temporaries))
        buffers = [*arguments, *self._temporaries, *status]
        recording = _Recording(self.device, plan, self._pipelines, buffers)
        with (commands := recording.commands).recording():
            binding().vkCmdResetQueryPool(commands.handle, self._queries, 0, 2)
            uploads = [self._staging[n] for n in on_host if plan.arguments[n].role != "output"]
            for host, local in uploads:
                commands.copy(host, local)
            for memory in status:
                commands.clear(memory)
            if uploads or status:
                commands.barrier()
            self._write_timestamp(commands, 0)
            for number, constants in plan.dispatches:
                recording.dispatch(number, constants)
                commands.barrier()
            self._write_timestamp(commands, 1)
            for n in (n for n in on_host if plan.arguments[n].is_written):
                commands.copy(*reversed(self._staging[n]))
        return recording

    def _failure(self, copy: _StatusCopy) -> str | None:
        copy.staging.read(number := np.zeros((), "int32"))
        self._free_status_copies.append(copy)
        return f"{self._plan.name}: {self._plan.errors[int(number) - 1]}." if number else None

    def _submit(self, recording: _Recording, buffers: Sequence[DeviceBuffer]) -> None:
        submission: VkObject = recording.submission
        failure = None
        if self._status:
            free = self._free_status_copies
            copy = free.pop() if free else _StatusCopy(self._status)
            submission = submission_of([recording.commands, copy.commands])
            failure = partial(self._failure, copy)
        self.device.queue.submit(submission, (self, recording, buffers), failure)

    def run(self, values: Sequence[Array | DeviceBuffer]) -> None:
        """Start a call. It waits for the results only if some array is on the host."""
        queue, arguments = self.device.queue, self._plan.arguments
        on_host = {
            n: value
            for n, value in enumerate(values)
            if not isinstance(value, DeviceBuffer) and arguments[n].role != "scalar"
        }
        with queue.lock:
            queue.check_usable()
            if on_host:
                # A call that Ctrl-C has left running may still use the staging buffers.
                queue.wait()
            buffers = [self._buffer_for(n, value) for n, value in enumerate(values)]
            key = tuple(buffer.serial for buffer in buffers)
            recording = self._recordings.pop(key, None) or self._record(buffers, on_host)
            self._recordings[key] = recording
            if len(self._recordings) > _MAX_RECORDINGS:
                del self._recordings[next(iter(self._recordings))]
            for n, array in on_host.items():
                if arguments[n].role != "output":
                    self._staging[n][0].write(array)
            self._started_at, self._wall_seconds = time.perf_counter(), None
            self._submit(recording, buffers)
            if on_host:
                queue.drain()
                self._note_end()
                for n in (n for n in on_host if arguments[n].is_written):
                    self._staging[n][0].read(on_host[n])
                queue.wait()

    def _note_end(self) -> float:
        if self._wall_seconds is None:
            self._wall_seconds = time.perf_counter() - (self._started_at or 0)
        return self._wall_seconds

    def seconds(self) -> float:
        """Wait for the last call, and return how long its dispatches took."""
        vk, device = binding(), self.device
        if self._started_at is None:
            return 0.0
        with device.queue.lock:
            device.queue.wait()
            if not device.timestamp_bits:
                return self._note_end()
            ticks = vk.ffi.new("uint64_t[2]")
            flags = vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT
            vk.vkGetQueryPoolResults(device.handle, self._queries, 0, 2, 16, ticks, 8, flags)
        elapsed = (ticks[1] - ticks[0]) % (1 << device.timestamp_bits)
        return float(max(elapsed, 1) * device.seconds_per_tick)
