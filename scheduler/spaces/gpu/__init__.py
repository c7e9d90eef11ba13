"""The rules of the Vulkan target."""
