"""The Vulkan target: SPIR-V from scheduled programs, and a runtime that needs no TVM."""
