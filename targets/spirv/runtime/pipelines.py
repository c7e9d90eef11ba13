"""Having a driver compile a shader, and asking it about the machine code that it made."""

from dataclasses import dataclass

from ..codegen.opcodes import DIVIDES_EXACTLY
from .dispatch_plan import Pipeline
from .driver import Device
from .handles import HandleOwner, VkObject, binding, translating_errors
from .pipeline_cache import CachedPipeline

_STATISTIC_FIELDS = ("b32", "i64", "u64", "f64")
"""The member of a statistic's value that each VkPipelineExecutableStatisticFormatKHR selects."""


def descriptor_type(space: str) -> int:
    return int(getattr(binding(), f"VK_DESCRIPTOR_TYPE_{space.upper()}_BUFFER"))


class LoadedPipeline(HandleOwner):
    """A pipeline that the driver has compiled, with its layouts."""

    def __init__(
        self, device: Device, pipeline: Pipeline, constant_count: int, flags: int = 0
    ) -> None:
        vk, handle, code = binding(), device.handle, pipeline.code
        super().__init__(device)
        compute = vk.VK_SHADER_STAGE_COMPUTE_BIT
        slots = [
            vk.VkDescriptorSetLayoutBinding(
                binding=n,
                descriptorType=descriptor_type(space),
                descriptorCount=1,
                stageFlags=compute,
            )
            for n, (_, space) in enumerate(pipeline.bindings)
        ]
        self.set_layout = self.create(device, "DescriptorSetLayout", pBindings=slots)
        pushed = vk.VkPushConstantRange(stageFlags=compute, size=4 * constant_count)
        self.layout = self.create(
            device,
            "PipelineLayout",
            pSetLayouts=[self.set_layout],
            pPushConstantRanges=[pushed] if constant_count else None,
        )
        scaffold = HandleOwner(device)
        module = scaffold.create(device, "ShaderModule", codeSize=len(code), pCode=code)
        switch = vk.ffi.new("uint32_t *", int(device.divides_exactly))
        entries = [vk.VkSpecializationMapEntry(constantID=DIVIDES_EXACTLY, size=4)]
        switches = vk.VkSpecializationInfo(pMapEntries=entries, dataSize=4, pData=switch)
        stage = vk.VkPipelineShaderStageCreateInfo(
            stage=compute, module=module, pName="main", pSpecializationInfo=switches
        )
        info = vk.VkComputePipelineCreateInfo(flags=flags, stage=stage, layout=self.layout)
        entry = CachedPipeline(device.cache_key, code)
        known = b"" if flags else entry.read()
        initial = vk.ffi.from_buffer(known) if known else None
        cache = scaffold.create(
            device, "PipelineCache", initialDataSize=len(known), pInitialData=initial
        )
        self.handle = self.own(
            vk.vkCreateComputePipelines(handle, cache, 1, [info], None)[0],
            vk.vkDestroyPipeline,
            handle,
        )
        if not known and not flags:
            entry.write(_contents_of(device, cache))


def _contents_of(device: Device, cache: VkObject) -> bytes:
    vk = binding()
    size = vk.ffi.new("size_t *")
    vk.lib.vkGetPipelineCacheData(device.handle, cache, size, vk.ffi.NULL)
    data = vk.ffi.new("char[]", size[0])
    is_whole = vk.lib.vkGetPipelineCacheData(device.handle, cache, size, data) == vk.VK_SUCCESS
    return bytes(vk.ffi.buffer(data, size[0])) if is_whole else b""


@dataclass(frozen=True)
class MachineCode:
    """What a driver tells of one compiled shader. The names are the driver's own."""

    statistics: dict[str, float]
    listings: dict[str, str]
    """Its intermediate forms, and last its assembly. Most drivers give none."""


def _query(device: Device, kind: str, pipeline: VkObject, entries: VkObject = None) -> VkObject:
    """Return the array of structures of a kind about a pipeline, or fill ``entries`` again."""
    vk, name = binding(), f"vkGetPipelineExecutable{kind}sKHR"
    call = vk.ffi.cast(f"PFN_{name}", vk.lib.vkGetDeviceProcAddr(device.handle, name.encode()))
    info, count = vk.VkPipelineExecutableInfoKHR(pipeline=pipeline), vk.ffi.new("uint32_t *")
    call(device.handle, vk.ffi.addressof(info), count, vk.ffi.NULL)
    if entries is None:
        entries = vk.ffi.new(f"VkPipelineExecutable{kind}KHR[]", count[0])
        for entry in entries:
            entry.sType = getattr(vk, f"VkPipelineExecutable{kind}KHR")().sType
    call(device.handle, vk.ffi.addressof(info), count, entries)
    return entries


def _text(characters: VkObject) -> str:
    return str(binding().ffi.string(characters).decode(errors="replace"))


def _listings(device: Device, pipeline: VkObject) -> dict[str, str]:
    entries = _query(device, "InternalRepresentation", pipeline)
    texts = [binding().ffi.new("char[]", entry.dataSize + 1) for entry in entries]
    for entry, text in zip(entries, texts, strict=True):
        entry.pData = text
    _query(device, "InternalRepresentation", pipeline, entries)
    return {_text(e.name): _text(text) for e, text in zip(entries, texts, strict=True) if e.isText}


def machine_code(
    device: Device, pipeline: Pipeline, constant_count: int, with_listings: bool = False
) -> MachineCode:
    """Compile a shader again, for the driver's account of it. That is empty if it gives none."""
    if not device.describes_pipelines:
        return MachineCode({}, {})
    vk = binding()
    flags = vk.VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR
    flags |= vk.VK_PIPELINE_CREATE_CAPTURE_INTERNAL_REPRESENTATIONS_BIT_KHR * with_listings
    with translating_errors("inspecting a pipeline"):
        loaded = LoadedPipeline(device, pipeline, constant_count, flags)
    entries = _query(device, "Statistic", loaded.handle)
    statistics = {_text(e.name): getattr(e.value, _STATISTIC_FIELDS[e.format]) for e in entries}
    return MachineCode(statistics, _listings(device, loaded.handle) if with_listings else {})
