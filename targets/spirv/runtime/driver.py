"""Finding Vulkan devices, querying their profiles, and opening them."""

import threading
from functools import cache, cached_property
from itertools import compress

from tilewright.programs.errors import TargetError

from ..profile import MatrixShape, Profile
from .handles import HOW_TO_INSTALL, HandleOwner, Lifetime, VkObject, binding, translating_errors
from .work_queue import WorkQueue

_VERSION_1_1, _VERSION_1_2, _VERSION_1_3 = (1 << 22 | minor << 12 for minor in (1, 2, 3))
_FEATURES = {
    "storage_16bit": ("16BitStorageFeatures", "storageBuffer16BitAccess", None),
    "storage_8bit": ("8BitStorageFeatures", "storageBuffer8BitAccess", "VK_KHR_8bit_storage"),
    "float16": ("ShaderFloat16Int8Features", "shaderFloat16", "VK_KHR_shader_float16_int8"),
    "int8": ("ShaderFloat16Int8Features", "shaderInt8", "VK_KHR_shader_float16_int8"),
    "memory_model": (
        "VulkanMemoryModelFeatures",
        "vulkanMemoryModel",
        "VK_KHR_vulkan_memory_model",
    ),
    "device_scope": (
        "VulkanMemoryModelFeatures",
        "vulkanMemoryModelDeviceScope",
        "VK_KHR_vulkan_memory_model",
    ),
    "cooperative_matrix": (
        "CooperativeMatrixFeaturesKHR",
        "cooperativeMatrix",
        "VK_KHR_cooperative_matrix",
    ),
    "integer_dot_product": (
        "ShaderIntegerDotProductFeatures",
        "shaderIntegerDotProduct",
        "VK_KHR_shader_integer_dot_product",
    ),
    "statistics": (
        "PipelineExecutablePropertiesFeaturesKHR",
        "pipelineExecutableInfo",
        "VK_KHR_pipeline_executable_properties",
    ),
}
"""For each optional feature: Vulkan's structure, the field in it, and the extension, if any."""
_MEMORY_MODEL = {"memory_model", "device_scope"}
"""Cooperative matrices need the first. Once it is on, an atomic access needs the second."""
_FLOAT_CONTROLS = "VK_KHR_shader_float_controls"
_PORTABILITY_LIST, _PORTABILITY_SUBSET = (
    "VK_KHR_portability_enumeration",
    "VK_KHR_portability_subset",
)
"""A driver over another API, such as MoltenVK, is listed by the first, and needs the second."""
_COMPONENTS = {0: "float16", 1: "float32", 3: "int8", 5: "int32", 7: "uint8", 9: "uint32"}
"""The type that each VkComponentTypeKHR stands for."""
_DEVICE_ORDER = {2: 0, 1: 1, 3: 2}
"""The sort key of each VkPhysicalDeviceType: discrete, integrated, virtual, and then the rest."""
_OPENING = threading.RLock()


class _Instance(HandleOwner):
    """The Vulkan instance that all the devices of this process share."""

    def __init__(self) -> None:
        super().__init__(None)
        vk = binding()
        application = vk.VkApplicationInfo(pApplicationName="tilewright", apiVersion=_VERSION_1_3)
        known = {e.extensionName for e in vk.vkEnumerateInstanceExtensionProperties(None)}
        extensions = list(known & {_PORTABILITY_LIST})
        info = vk.VkInstanceCreateInfo(
            flags=vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR * len(extensions),
            pApplicationInfo=application,
            ppEnabledExtensionNames=extensions,
        )
        self.handle = self.own(vk.vkCreateInstance(info, None), vk.vkDestroyInstance)


@cache
def _found_devices() -> list["Device"]:
    vk = binding()
    try:
        instance = _Instance()
        found = [
            (handle, vk.vkGetPhysicalDeviceProperties(handle))
            for handle in vk.vkEnumeratePhysicalDevices(instance.handle)
        ]
    except (vk.VkErrorIncompatibleDriver, vk.VkErrorInitializationFailed):
        found = []
    found.sort(key=lambda entry: _DEVICE_ORDER.get(entry[1].deviceType, 3))
    usable = [Device(instance, *entry) for entry in found if entry[1].apiVersion >= _VERSION_1_1]
    if not usable:
        raise TargetError(f"no Vulkan 1.1 device was found. {HOW_TO_INSTALL}")
    return usable


def devices() -> list["Device"]:
    """Return the devices of Vulkan 1.1 or later, GPUs first, or raise ``TargetError``.

    One that was lost is replaced, and so is opened again when it is next used.
    """
    with _OPENING:
        found = _found_devices()
        found[:] = [device.reopened() if device.is_lost else device for device in found]
    return found


def find_device(needs: Profile, index: int | None) -> "Device":
    """Return the first device that meets some needs. With an index, only that device is tried."""
    if index is not None and not 0 <= index < len(devices()):
        known = ", ".join(f"{n} ({device.profile.name})" for n, device in enumerate(devices()))
        raise TargetError(f"vulkan: there is no device {index}. Known: {known}.")
    candidates = devices() if index is None else [devices()[index]]
    for device in candidates:
        if not any(device.profile.unmet_needs(needs)):
            return device
    unmet = "; ".join(candidates[0].profile.unmet_needs(needs))
    raise TargetError(f"no local device covers {needs.name}: it {unmet}.")


class Device(HandleOwner):
    """A physical device with its profile. It is opened when ``handle`` is first used."""

    def __init__(self, instance: _Instance, physical: VkObject, properties: VkObject) -> None:
        super().__init__(instance, Lifetime(instance.lifetime.pid))
        vk = binding()
        self._instance, self._physical, self._properties = instance, physical, properties
        self._queue: WorkQueue | None = None
        self._extensions = {
            extension.extensionName
            for extension in vk.vkEnumerateDeviceExtensionProperties(physical, None)
        }
        self._features = self._query_features()
        families = vk.vkGetPhysicalDeviceQueueFamilyProperties(physical)
        self.family = next(
            n for n, f in enumerate(families) if f.queueFlags & vk.VK_QUEUE_COMPUTE_BIT
        )
        self.timestamp_bits = int(families[self.family].timestampValidBits)
        self.seconds_per_tick = properties.limits.timestampPeriod * 1e-9
        self.identity = f"{properties.deviceName}, driver {properties.driverVersion}"
        self.profile = self._query_profile()
        self.divides_exactly = self.profile.name.startswith("llvmpipe")
        """Whether ``/`` and ``sqrt`` are IEEE's, as lavapipe's are. Vulkan has no such query."""
        self.describes_pipelines = "statistics" in self._features
        ids = (
            self.identity,
            properties.vendorID,
            properties.deviceID,
            list(properties.pipelineCacheUUID),
        )
        self.cache_key = repr(ids).encode()
        """What the driver's machine code depends on."""

    def reopened(self) -> "Device":
        return Device(self._instance, self._physical, self._properties)

    @property
    def is_lost(self) -> bool:
        return self._queue is not None and self._queue.is_lost

    def _feature_chain(self, enabled: dict[str, int]) -> tuple[VkObject, dict[str, VkObject]]:
        """Return the head of a ``pNext`` chain with the given features set, and its structures."""
        vk, structures, last = binding(), dict[str, VkObject](), None
        for name, (structure, field, _) in _FEATURES.items():
            if name in enabled:
                if structure not in structures:
                    last = structures[structure] = getattr(vk, f"VkPhysicalDevice{structure}")(
                        pNext=last
                    )
                setattr(structures[structure], field, enabled[name])
        return last, structures

    def _query_features(self) -> set[str]:
        vk = binding()
        known = [name for name, entry in _FEATURES.items() if entry[2] in (None, *self._extensions)]
        chain, structures = self._feature_chain(dict.fromkeys(known, 0))
        features = vk.VkPhysicalDeviceFeatures2(pNext=chain)
        vk.vkGetPhysicalDeviceFeatures2(self._physical, features)
        found = {
            name for name in known if getattr(structures[_FEATURES[name][0]], _FEATURES[name][1])
        }
        core = {"float64": features.features.shaderFloat64, "int64": features.features.shaderInt64}
        if not found >= _MEMORY_MODEL:
            found -= {*_MEMORY_MODEL, "cooperative_matrix"}
        return found | {name for name, is_present in core.items() if is_present}

    def _query_matrices(self) -> tuple[MatrixShape, ...]:
        """Return the subgroup matrix products whose operands share a type and do not saturate."""
        vk = binding()
        if "cooperative_matrix" not in self._features:
            return ()
        name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
        query = vk.ffi.cast(
            f"PFN_{name}", vk.lib.vkGetInstanceProcAddr(self._instance.handle, name.encode())
        )
        count = vk.ffi.new("uint32_t *")
        query(self._physical, count, vk.ffi.NULL)
        listed = vk.ffi.new("VkCooperativeMatrixPropertiesKHR[]", count[0])
        for entry in listed:
            entry.sType = vk.VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR
        query(self._physical, count, listed)
        shapes = (
            (m.MSize, m.NSize, m.KSize, _COMPONENTS[m.AType], _COMPONENTS[m.CType])
            for m in listed
            if (m.AType, m.CType, m.scope, m.saturatingAccumulation)
            == (m.BType, m.ResultType, vk.VK_SCOPE_SUBGROUP_KHR, 0)
            and {m.AType, m.CType} <= _COMPONENTS.keys()
        )
        return tuple(dict.fromkeys(shapes))

    def _query_profile(self) -> Profile:
        vk, properties = binding(), self._properties
        subgroups, limits = vk.VkPhysicalDeviceSubgroupProperties(), properties.limits
        floats = vk.VkPhysicalDeviceFloatControlsProperties()
        # With cooperative matrices, a driver may choose any size of subgroup up to its largest.
        sizes = vk.VkPhysicalDeviceSubgroupSizeControlProperties()
        wanted = True, _FLOAT_CONTROLS in self._extensions, properties.apiVersion >= _VERSION_1_3
        for extra in compress((subgroups, floats, sizes), wanted):
            vk.vkGetPhysicalDeviceProperties2(
                self._physical, vk.VkPhysicalDeviceProperties2(pNext=extra)
            )
        features = self._features - _MEMORY_MODEL - {"statistics"}
        if floats.shaderSignedZeroInfNanPreserveFloat32 and (
            floats.shaderSignedZeroInfNanPreserveFloat64 or "float64" not in features
        ):
            features |= {"inf_nan_preserve"}
        if floats.shaderRoundingModeRTEFloat32 and (
            floats.shaderRoundingModeRTEFloat64 or "float64" not in features
        ):
            features |= {"round_to_nearest"}
        if subgroups.supportedOperations & vk.VK_SUBGROUP_FEATURE_ARITHMETIC_BIT:
            features |= {"subgroup_arithmetic"}
        # Vulkan 1.1, 1.2 and 1.3 guarantee SPIR-V 1.3, 1.5 and 1.6.
        minors = {_VERSION_1_1: 3, _VERSION_1_2: 5, _VERSION_1_3: 6}
        return Profile(
            name=str(properties.deviceName),
            kind="cpu" if properties.deviceType == vk.VK_PHYSICAL_DEVICE_TYPE_CPU else "gpu",
            spirv_version=(1, max(n for api, n in minors.items() if api <= properties.apiVersion)),
            subgroup_size=max(subgroups.subgroupSize, sizes.maxSubgroupSize),
            features=tuple(sorted(features)),
            matrices=self._query_matrices(),
            vendor=int(properties.vendorID),
            limits={
                "invocations": limits.maxComputeWorkGroupInvocations,
                **{
                    f"workgroup_{a}": limits.maxComputeWorkGroupSize[n] for n, a in enumerate("xyz")
                },
                **{f"groups_{a}": limits.maxComputeWorkGroupCount[n] for n, a in enumerate("xyz")},
                "shared_bytes": limits.maxComputeSharedMemorySize,
                "storage_bytes": limits.maxStorageBufferRange,
                "uniform_bytes": limits.maxUniformBufferRange,
                "storage_buffers": limits.maxPerStageDescriptorStorageBuffers,
                "uniform_buffers": limits.maxPerStageDescriptorUniformBuffers,
            },
        )

    @cached_property
    def handle(self) -> VkObject:
        """The logical device, with every feature of its profile enabled."""
        vk, features = binding(), self._features
        # The chain holds raw pointers, so the structures must stay referenced until the call.
        chain, _structures = self._feature_chain(dict.fromkeys(features, 1))
        extensions = sorted({e for name, (*_, e) in _FEATURES.items() if e and name in features})
        extensions += self._extensions & {_FLOAT_CONTROLS, _PORTABILITY_SUBSET}
        core = vk.VkPhysicalDeviceFeatures(
            shaderFloat64="float64" in features, shaderInt64="int64" in features
        )
        queue = vk.VkDeviceQueueCreateInfo(
            queueFamilyIndex=self.family, queueCount=1, pQueuePriorities=[1.0]
        )
        info = vk.VkDeviceCreateInfo(
            pNext=chain,
            pQueueCreateInfos=[queue],
            ppEnabledExtensionNames=extensions,
            pEnabledFeatures=core,
        )
        with translating_errors(f"opening {self.profile.name}"):
            return self.own(vk.vkCreateDevice(self._physical, info, None), vk.vkDestroyDevice)

    @property
    def queue(self) -> WorkQueue:
        with _OPENING:
            if self._queue is None:
                self._queue = WorkQueue(self, self.family, self._instance.lifetime)
            return self._queue

    def memory_type(self, allowed: int, *preferences: int) -> int:
        """Return the first allowed type with all the flags of a preference, tried in order."""
        memory = binding().vkGetPhysicalDeviceMemoryProperties(self._physical)
        types = [n for n in range(memory.memoryTypeCount) if allowed >> n & 1]
        return next(
            n
            for flags in preferences
            for n in types
            if memory.memoryTypes[n].propertyFlags & flags == flags
        )
