"""Lowering passes that the CPU and Vulkan share."""
