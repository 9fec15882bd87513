"""One Vulkan device, and one compute dispatch on it. Each object is destroyed by the scope that made it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from packedarray._extras import require
from packedarray_kernels.emit.spirv_module import Capability, Op, read_instructions

from ._checks import integer

# An object or a structure from the `vulkan` package, which has no types.
Handle: TypeAlias = Any

_VULKAN_1_1 = 1 << 22 | 1 << 12
_WHOLE_SIZE = 2**64 - 1
_INSTALL = "install your GPU's driver, or Mesa's for the CPU (Debian: libvulkan1 and mesa-vulkan-drivers)"

# For each capability: the structure and member that turn it on, and its extension before Vulkan 1.2.
_FEATURES = {
    Capability.Float64: ("Features", "shaderFloat64", None),
    Capability.Int64: ("Features", "shaderInt64", None),
    Capability.Int16: ("Features", "shaderInt16", None),
    Capability.Int8: ("ShaderFloat16Int8Features", "shaderInt8", "VK_KHR_shader_float16_int8"),
    Capability.StorageBuffer16BitAccess: ("16BitStorageFeatures", "storageBuffer16BitAccess", None),
    Capability.StorageBuffer8BitAccess: ("8BitStorageFeatures", "storageBuffer8BitAccess", "VK_KHR_8bit_storage"),
}

# Discrete, integrated and virtual GPUs, then CPUs, then the rest, as values of VkPhysicalDeviceType.
_PREFERENCE = (2, 1, 3, 4, 0)


def declared_capabilities(module: bytes) -> set[int]:
    return {int.from_bytes(data, "little") for op, data in read_instructions(module) if op == Op.Capability}


@contextmanager
def open_device(choice: int | str | None, capabilities: Collection[int]) -> Iterator[VulkanDevice]:
    """The device with this number or part of a name, or else the best one, with these capabilities on."""
    try:
        vk = require("vulkan", extra="vulkan")
    except OSError as error:
        raise RuntimeError(f"there is no Vulkan loader: {_INSTALL}") from error
    with ExitStack() as cleanup:
        try:
            yield VulkanDevice(vk, cleanup, _choose(vk, _physical_devices(vk, cleanup), choice), capabilities)
        except (vk.VkError, vk.VkException) as error:
            raise RuntimeError(f"the Vulkan driver failed with {type(error).__name__}") from error


def _physical_devices(vk: ModuleType, cleanup: ExitStack) -> list[Handle]:
    # Drivers that are layered on another API, such as MoltenVK, are listed only on request.
    offered = {extension.extensionName for extension in vk.vkEnumerateInstanceExtensionProperties(None)}
    extensions = list(offered & {"VK_KHR_portability_enumeration"})
    application = vk.VkApplicationInfo(apiVersion=_VULKAN_1_1)
    info = vk.VkInstanceCreateInfo(
        flags=vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if extensions else 0,
        pApplicationInfo=application,
        ppEnabledExtensionNames=extensions,
    )
    try:
        instance = vk.vkCreateInstance(info, None)
        cleanup.callback(vk.vkDestroyInstance, instance, None)
        devices = list(vk.vkEnumeratePhysicalDevices(instance))
    except (vk.VkErrorIncompatibleDriver, vk.VkErrorInitializationFailed):
        devices = []
    usable = [device for device in devices if vk.vkGetPhysicalDeviceProperties(device).apiVersion >= _VULKAN_1_1]
    if not usable:
        raise RuntimeError(f"there is no driver with a device for Vulkan 1.1 or later: {_INSTALL}")
    return usable


def _choose(vk: ModuleType, devices: list[Handle], choice: int | str | None) -> Handle:
    if choice is None:
        return min(devices, key=lambda d: _PREFERENCE.index(vk.vkGetPhysicalDeviceProperties(d).deviceType))
    if not isinstance(choice, str):
        return devices[integer("device", choice, range(len(devices)))]
    names = [vk.vkGetPhysicalDeviceProperties(device).deviceName for device in devices]
    for device, name in zip(devices, names, strict=True):
        if choice.lower() in name.lower():
            return device
    raise ValueError(f"device={choice!r} is not part of any Vulkan device's name: choose from {names}")


class VulkanDevice:
    def __init__(self, vk: ModuleType, cleanup: ExitStack, physical: Handle, capabilities: Collection[int]) -> None:
        self._vk, self._physical = vk, physical
        self._properties = vk.vkGetPhysicalDeviceProperties(physical)
        families = vk.vkGetPhysicalDeviceQueueFamilyProperties(physical)
        compute = [k for k, family in enumerate(families) if family.queueFlags & vk.VK_QUEUE_COMPUTE_BIT]
        if not compute:
            raise RuntimeError(f"{self._properties.deviceName} has no compute queue: choose another device")
        self._family = compute[0]
        features, extensions = self._features(capabilities)
        queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=self._family, pQueuePriorities=[1.0])
        core = features.pop("Features")
        chain = vk.ffi.NULL
        for structure in features.values():
            structure.pNext, chain = chain, vk.ffi.addressof(structure)
        info = vk.VkDeviceCreateInfo(
            pNext=chain, pQueueCreateInfos=[queue], ppEnabledExtensionNames=extensions, pEnabledFeatures=core
        )
        self._handle = vk.vkCreateDevice(physical, info, None)
        cleanup.callback(vk.vkDestroyDevice, self._handle, None)

    def _features(self, capabilities: Collection[int]) -> tuple[dict[str, Handle], list[str]]:
        """The feature structures, by name, and the extensions that turn on just these capabilities."""
        vk = self._vk
        offered = {e.extensionName for e in vk.vkEnumerateDeviceExtensionProperties(self._physical, None)}
        extensions = list(offered & {"VK_KHR_portability_subset"})
        features = {"Features": vk.VkPhysicalDeviceFeatures()}
        for capability, (structure, member, extension) in _FEATURES.items():
            if capability not in capabilities:
                continue
            if (extension and extension not in offered) or not self._supports(structure, member):
                raise RuntimeError(
                    f"{self._properties.deviceName} lacks {member}, which the module's {capability.name} "
                    "needs: emit it without that capability, or choose another device"
                )
            setattr(features.setdefault(structure, getattr(vk, "VkPhysicalDevice" + structure)()), member, 1)
            extensions += [extension] if extension else []
        return features, extensions

    def _supports(self, structure: str, member: str) -> bool:
        vk = self._vk
        extra = None if structure == "Features" else getattr(vk, "VkPhysicalDevice" + structure)()
        query = vk.VkPhysicalDeviceFeatures2(pNext=extra)
        vk.vkGetPhysicalDeviceFeatures2(self._physical, vk.ffi.addressof(query))
        return bool(getattr(query.features if extra is None else extra, member))

    def check_size(self, what: str, byte_count: int) -> None:
        limit = self._properties.limits.maxStorageBufferRange
        if byte_count > limit:
            raise ValueError(
                f"the {what} take {byte_count} bytes, but a buffer on {self._properties.deviceName} holds at "
                f"most {limit}: split the work, or choose another device"
            )

    def dispatch(
        self, module: bytes, name: str, buffers: Mapping[int, NDArray[Any]], workgroups: int, result: int
    ) -> NDArray[Any]:
        """Run at least ``workgroups`` on copies of 1-D arrays bound in set 0. Gives the one at ``result``."""
        vk = self._vk
        with ExitStack() as cleanup:
            bound = {binding: self._upload(cleanup, array) for binding, array in buffers.items()}
            set_layout, descriptors = self._describe(cleanup, {k: buffer for k, (buffer, _) in bound.items()})
            layout = self._create(cleanup, "PipelineLayout", pSetLayouts=[set_layout])
            pipeline = self._compile(cleanup, module, name, layout)
            with self._submitted(cleanup) as commands:
                compute = vk.VK_PIPELINE_BIND_POINT_COMPUTE
                vk.vkCmdBindPipeline(commands, compute, pipeline)
                vk.vkCmdBindDescriptorSets(commands, compute, layout, 0, 1, [descriptors], 0, None)
                # An axis may hold as few as 65,535 workgroups, so they fill the rows of a grid.
                rows = -(-workgroups // self._properties.limits.maxComputeWorkGroupCount[0])
                vk.vkCmdDispatch(commands, -(-workgroups // rows), rows, 1)
            return bound[result][1].copy()

    def _create(self, cleanup: ExitStack, kind: str, **fields: Any) -> Handle:
        vk = self._vk
        info = getattr(vk, f"Vk{kind}CreateInfo")(**fields)
        handle = getattr(vk, f"vkCreate{kind}")(self._handle, info, None)
        cleanup.callback(getattr(vk, f"vkDestroy{kind}"), self._handle, handle, None)
        return handle

    def _upload(self, cleanup: ExitStack, array: NDArray[Any]) -> tuple[Handle, NDArray[Any]]:
        """A buffer that holds a copy of the array, and a view of that copy, which is valid until the cleanup."""
        vk, device = self._vk, self._handle
        buffer = self._create(cleanup, "Buffer", size=array.nbytes, usage=vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT)
        needs = vk.vkGetBufferMemoryRequirements(device, buffer)
        memories = vk.vkGetPhysicalDeviceMemoryProperties(self._physical)
        # Vulkan promises every buffer a memory type that the host sees coherently.
        shared = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
        memory_type = next(
            k
            for k in range(memories.memoryTypeCount)
            if needs.memoryTypeBits >> k & 1 and memories.memoryTypes[k].propertyFlags & shared == shared
        )
        info = vk.VkMemoryAllocateInfo(allocationSize=needs.size, memoryTypeIndex=memory_type)
        memory = vk.vkAllocateMemory(device, info, None)
        cleanup.callback(vk.vkFreeMemory, device, memory, None)
        vk.vkBindBufferMemory(device, buffer, memory, 0)
        mapped = np.frombuffer(vk.vkMapMemory(device, memory, 0, array.nbytes, 0), array.dtype)
        mapped[:] = array
        return buffer, mapped

    def _describe(self, cleanup: ExitStack, buffers: Mapping[int, Handle]) -> tuple[Handle, Handle]:
        """The layout of a descriptor set of these buffers, and the set."""
        vk = self._vk
        storage = vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
        one_buffer = {"descriptorType": storage, "descriptorCount": 1}
        bindings = [
            vk.VkDescriptorSetLayoutBinding(binding=k, stageFlags=vk.VK_SHADER_STAGE_COMPUTE_BIT, **one_buffer)
            for k in buffers
        ]
        layout = self._create(cleanup, "DescriptorSetLayout", pBindings=bindings)
        sizes = [vk.VkDescriptorPoolSize(type=storage, descriptorCount=len(buffers))]
        pool = self._create(cleanup, "DescriptorPool", maxSets=1, pPoolSizes=sizes)
        info = vk.VkDescriptorSetAllocateInfo(descriptorPool=pool, pSetLayouts=[layout])
        descriptors = vk.vkAllocateDescriptorSets(self._handle, info)[0]
        for binding, buffer in buffers.items():
            whole = [vk.VkDescriptorBufferInfo(buffer=buffer, range=_WHOLE_SIZE)]
            write = vk.VkWriteDescriptorSet(dstSet=descriptors, dstBinding=binding, pBufferInfo=whole, **one_buffer)
            vk.vkUpdateDescriptorSets(self._handle, 1, [write], 0, None)
        return layout, descriptors

    def _compile(self, cleanup: ExitStack, module: bytes, name: str, layout: Handle) -> Handle:
        vk = self._vk
        shader = self._create(cleanup, "ShaderModule", codeSize=len(module), pCode=module)
        stage = vk.VkPipelineShaderStageCreateInfo(stage=vk.VK_SHADER_STAGE_COMPUTE_BIT, module=shader, pName=name)
        info = vk.VkComputePipelineCreateInfo(stage=stage, layout=layout)
        pipeline = vk.vkCreateComputePipelines(self._handle, vk.VK_NULL_HANDLE, 1, [info], None)[0]
        cleanup.callback(vk.vkDestroyPipeline, self._handle, pipeline, None)
        return pipeline

    @contextmanager
    def _submitted(self, cleanup: ExitStack) -> Iterator[Handle]:
        """A command buffer to record in. On leaving, it has run and the host sees what it wrote."""
        vk = self._vk
        pool = self._create(cleanup, "CommandPool", queueFamilyIndex=self._family)
        info = vk.VkCommandBufferAllocateInfo(commandPool=pool, commandBufferCount=1)
        commands = vk.vkAllocateCommandBuffers(self._handle, info)[0]
        vk.vkBeginCommandBuffer(commands, vk.VkCommandBufferBeginInfo())
        yield commands
        visible = vk.VkMemoryBarrier(
            srcAccessMask=vk.VK_ACCESS_SHADER_WRITE_BIT, dstAccessMask=vk.VK_ACCESS_HOST_READ_BIT
        )
        stages = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, vk.VK_PIPELINE_STAGE_HOST_BIT
        vk.vkCmdPipelineBarrier(commands, *stages, 0, 1, [visible], 0, None, 0, None)
        vk.vkEndCommandBuffer(commands)
        queue = vk.vkGetDeviceQueue(self._handle, self._family, 0)
        vk.vkQueueSubmit(queue, 1, [vk.VkSubmitInfo(pCommandBuffers=[commands])], vk.VK_NULL_HANDLE)
        vk.vkQueueWaitIdle(queue)
