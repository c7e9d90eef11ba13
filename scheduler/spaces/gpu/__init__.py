"""The rules that derive a Vulkan search space from a program's axes and accesses."""
