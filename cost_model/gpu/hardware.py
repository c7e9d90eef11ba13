"""What the GPU cost model knows about a device."""

from dataclasses import dataclass

LINE_BYTES, SECTOR_BYTES = 128, 32
"""A core's memory pipeline delivers one line in a cycle, and its cache fetches whole sectors."""
GROUPS_PER_CORE = 16


@dataclass(frozen=True)
class GpuHardware:
    """A core is what runs whole workgroups. The defaults are those of a mid-range discrete GPU."""

    is_software: bool
    """Whether the driver emulates a GPU on the CPU, as lavapipe does."""
    subgroup: int
    host_cores: int
    cores: int = 64
    lanes: int = 128
    """The float32 multiply-adds of a core in one cycle."""
    float64_lanes: int = 4
    registers: int = 65536
    """The 32-bit registers of a core."""
    thread_registers: int = 255
    threads: int = 1536
    """How many a core holds at once."""
    shared_bytes: int = 96 << 10
    """The workgroup memory of a core."""
    bytes_per_cycle: int = 400
    """The bandwidth of the device's memory, for all cores together."""
