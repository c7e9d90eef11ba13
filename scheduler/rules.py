"""The built-in space of each kind of target."""

from collections.abc import Callable
from typing import Any

from ..programs.program import Program
from ..targets.base import Target
from .cpu.space import CpuSpace
from .gpu.space import GpuSpace
from .space import Space

_SPACES: dict[str, Callable[[Program, Any], Space]] = {"cpu": CpuSpace, "vulkan": GpuSpace}


def space_for(program: Program, target: Target) -> Space:
    return _SPACES[target.kind](program, target)
