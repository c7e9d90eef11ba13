"""Running SPIR-V modules on a Vulkan device. Nothing here imports TVM."""
