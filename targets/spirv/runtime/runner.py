"""Running a dispatch plan on a device: its descriptors, temporaries and recorded commands."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tilewright.programs.dtypes import Array
from tilewright.programs.errors import LostDeviceError, TargetError

from .arrays import SIZE_MULTIPLE, CommandBuffer, DeviceBuffer, submission_of
from .dispatch_plan import MAX_SIZE, DispatchPlan, Launch, value_of
from .driver import Device
from .handles import HandleOwner, VkObject, binding, translating_errors
from .pipelines import LoadedPipeline, descriptor_type

_MAX_RECORDINGS = 64
"""A runner keeps the commands for this many combinations of buffers and sizes."""


class _Recording(HandleOwner):
    """The descriptors and the commands of a call with some buffers. It does not keep them alive."""

    def __init__(
        self,
        device: Device,
        plan: DispatchPlan,
        pipelines: Mapping[int, LoadedPipeline],
        buffers: Sequence[DeviceBuffer],
    ) -> None:
        """``pipelines`` has by number those that the call runs."""
        vk, self._pipelines = binding(), pipelines
        super().__init__(device)
        self.commands, self._sets = CommandBuffer(device), {}
        self.submission = submission_of([self.commands])
        kinds = [
            descriptor_type(space) for n in pipelines for _, space in plan.pipelines[n].bindings
        ]
        sizes = [vk.VkDescriptorPoolSize(type=k, descriptorCount=kinds.count(k)) for k in {*kinds}]
        pool = self.create(device, "DescriptorPool", maxSets=len(pipelines) + 1, pPoolSizes=sizes)
        wholes = [vk.VkDescriptorBufferInfo(buffer=b.buffer, range=b.size) for b in buffers]
        for number, loaded in pipelines.items():
            layouts = [loaded.set_layout]
            info = vk.VkDescriptorSetAllocateInfo(descriptorPool=pool, pSetLayouts=layouts)
            self._sets[number] = vk.vkAllocateDescriptorSets(device.handle, info)[0]
            for n, (buffer, space) in enumerate(plan.pipelines[number].bindings):
                write = vk.VkWriteDescriptorSet(
                    dstSet=self._sets[number],
                    dstBinding=n,
                    descriptorCount=1,
                    descriptorType=descriptor_type(space),
                    pBufferInfo=[wholes[buffer]],
                )
                vk.vkUpdateDescriptorSets(device.handle, 1, [write], 0, None)

    def dispatch(self, launch: Launch) -> None:
        vk, handle, (number, constants, groups) = binding(), self.commands.handle, launch
        compute, layout = vk.VK_PIPELINE_BIND_POINT_COMPUTE, self._pipelines[number].layout
        vk.vkCmdBindPipeline(handle, compute, self._pipelines[number].handle)
        vk.vkCmdBindDescriptorSets(handle, compute, layout, 0, 1, [self._sets[number]], 0, None)
        if constants:
            values, stage = vk.ffi.new("int32_t[]", list(constants)), vk.VK_SHADER_STAGE_COMPUTE_BIT
            vk.vkCmdPushConstants(handle, layout, stage, 0, 4 * len(constants), values)
        vk.vkCmdDispatch(handle, *groups)


class _StatusCopy:
    """The status of one call on the host, and the commands that bring it there."""

    def __init__(self, status: DeviceBuffer) -> None:
        self.staging = DeviceBuffer(status.device, 4, is_staging=True)
        self.commands = CommandBuffer(status.device)
        with self.commands.recording():
            self.commands.copy(status, self.staging)


class PlanRunner(HandleOwner):
    """Runs one plan. Its commands are recorded once for each combination of buffers and sizes."""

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
        self._temporaries: list[DeviceBuffer | None] = [None] * len(plan.temporaries)
        limit = device.profile.limits["storage_bytes"]
        self._max_bytes = min(limit, 2**31) // SIZE_MULTIPLE * SIZE_MULTIPLE
        self._staging: dict[int, tuple[DeviceBuffer, DeviceBuffer]] = {}
        """For each array that comes from the host, its staging buffer and its device buffer."""
        self._scalars: dict[int, tuple[bytes, DeviceBuffer]] = {}
        """For each scalar argument, its latest value and the buffer that holds it."""
        self._recordings: dict[tuple[int, ...], _Recording] = {}
        """By the arguments' serial numbers and the sizes. The latest comes last."""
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

    def _grown(self, known: int, needed: int) -> int:
        """A buffer doubles, so that a size which grows with each call seldom needs a new one."""
        return max(needed, min(2 * known, self._max_bytes))

    def _check_bytes(self, what: str, size: int) -> None:
        if size > self._max_bytes:
            raise TargetError(
                f"{what} has {size:,} bytes, and the limit of {self.device.profile.name} for one "
                f"buffer is {self._max_bytes:,}."
            )

    def _launches(self, sizes: Mapping[str, int]) -> list[Launch]:
        """Return the dispatches at some sizes, once those have been checked against the limits."""
        plan, limits = self._plan, self.device.profile.limits
        for argument in (argument for argument in plan.arguments if argument.is_symbolic):
            sized = replace(argument, shape=argument.shape_given(dict(sizes)))
            self._check_bytes(argument.name, sized.size)
        for name in {
            n for a in plan.arguments for x in a.shape for n in getattr(x, "variables", ())
        }:
            if sizes[name] > MAX_SIZE:
                raise TargetError(f"the limit for a size on Vulkan is {MAX_SIZE:,}.")
        launches = plan.at(sizes, [limits[f"groups_{axis}"] for axis in "xyz"])
        bound = {n for launch in launches for n, _ in plan.pipelines[launch.pipeline].bindings}
        for n, extent in enumerate(plan.temporaries):
            size = value_of(extent, sizes) if len(plan.arguments) + n in bound else 0
            if not isinstance(extent, int):
                self._check_bytes("a temporary", size)
            if (known := self._temporaries[n]) is None or known.size < size:
                self._temporaries[n] = self._poisoned(self._grown(known.size if known else 0, size))
                self._recordings.clear()
        if any(abs(number) >= 2**31 for launch in launches for number in launch.constants):
            raise TargetError(f"the limit for a size on Vulkan is {MAX_SIZE:,}.")
        return launches

    def _buffer_for(self, n: int, value: Array | DeviceBuffer) -> DeviceBuffer:
        if isinstance(value, DeviceBuffer):
            return value
        role = self._plan.arguments[n].role
        if role == "scalar":
            return self._scalar_buffer(n, value)
        known = self._staging[n][0].size if n in self._staging else 0
        if not known or known < value.nbytes:
            size = self._grown(known, value.nbytes)
            make = self._poisoned if role == "output" else partial(DeviceBuffer, self.device)
            self._staging[n] = DeviceBuffer(self.device, size, is_staging=True), make(size)
        return self._staging[n][1]

    def _write_timestamp(self, commands: CommandBuffer, query: int) -> None:
        if self.device.timestamp_bits:
            vk = binding()
            stage = vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT
            vk.vkCmdWriteTimestamp(commands.handle, stage, self._queries, query)

    def _record(
        self,
        arguments: Sequence[DeviceBuffer],
        on_host: Mapping[int, Array],
        launches: Sequence[Launch],
    ) -> _Recording:
        """Record the uploads, the timed dispatches and the downloads of one call."""
        plan, status = self._plan, [self._status] if self._status else []
        buffers = [*arguments, *filter(None, self._temporaries), *status]
        used = {launch.pipeline: self._pipelines[launch.pipeline] for launch in launches}
        recording = _Recording(self.device, plan, used, buffers)
        with (commands := recording.commands).recording():
            binding().vkCmdResetQueryPool(commands.handle, self._queries, 0, 2)
            uploads = [n for n in on_host if plan.arguments[n].role != "output"]
            for n in uploads:
                commands.copy(*self._staging[n], on_host[n].nbytes)
            for memory in status:
                commands.clear(memory)
            if uploads or status:
                commands.barrier()
            self._write_timestamp(commands, 0)
            for launch in launches:
                recording.dispatch(launch)
                commands.barrier()
            self._write_timestamp(commands, 1)
            for n in (n for n in on_host if plan.arguments[n].is_written):
                commands.copy(self._staging[n][1], self._staging[n][0], on_host[n].nbytes)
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
        self.device.queue.submit(
            submission, (self, recording, buffers, *self._temporaries), failure
        )

    def _recording_for(
        self,
        buffers: Sequence[DeviceBuffer],
        on_host: Mapping[int, Array],
        sizes: Mapping[str, int],
    ) -> _Recording:
        key = *(buffer.serial for buffer in buffers), *sizes.values()
        if (recording := self._recordings.pop(key, None)) is None:
            try:
                launches = self._launches(sizes)
            except LostDeviceError:
                raise
            except TargetError as error:
                listed = ", ".join(f"{name} = {size}" for name, size in sizes.items())
                where = f" with {listed}" * bool(sizes)
                raise TargetError(f"{self._plan.name} cannot run{where}: {error}") from None
            recording = self._record(buffers, on_host, launches)
        self._recordings[key] = recording
        if len(self._recordings) > _MAX_RECORDINGS:
            del self._recordings[next(iter(self._recordings))]
        return recording

    def run(self, values: Sequence[Array | DeviceBuffer], sizes: Mapping[str, int]) -> None:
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
            recording = self._recording_for(buffers, on_host, sizes)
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
