"""The Vulkan binding, its errors, and the ownership of handles.

Only this module imports the ``vulkan`` package, and only when a device is first needed.
"""

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from types import ModuleType
from typing import Any, TypeAlias

from tilewright.programs.errors import LostDeviceError, TargetError

VkObject: TypeAlias = Any
"""A Vulkan handle or structure. The binding makes these with cffi, so they have no classes."""
HOW_TO_INSTALL = (
    "Install your GPU's Vulkan driver, or the software driver lavapipe: conda-forge's "
    "mesa-lavapipe and libvulkan-loader, or Debian's mesa-vulkan-drivers."
)


@cache
def binding() -> ModuleType:
    """Return the ``vulkan`` package, or raise ``TargetError`` with how to install it."""
    try:
        import vulkan
    except ImportError:
        raise TargetError("Vulkan needs its binding: pip install 'tilewright[vulkan]'.") from None
    except OSError:
        raise TargetError(
            f"the Vulkan loader, libvulkan, was not found. {HOW_TO_INSTALL}"
        ) from None
    return vulkan


@contextmanager
def translating_errors(action: str) -> Iterator[None]:
    """Turn the binding's exceptions into Tilewright's, with the action that failed."""
    vk = binding()
    try:
        yield
    except vk.VkErrorDeviceLost:
        raise LostDeviceError(f"the Vulkan device was lost while {action}.") from None
    except (vk.VkError, vk.VkException) as error:
        raise TargetError(f"Vulkan failed while {action}: {type(error).__name__}.") from None


@dataclass
class Lifetime:
    """Whether the handles of an instance or of a device may be destroyed."""

    pid: int = field(default_factory=os.getpid)
    """A forked child shares its parent's handles, and must leave them alone."""
    is_hung: bool = False
    """Work that did not end still uses the handles, and destroying them would wait for it."""


def _destroy(destructors: list[Callable[[], object]], lifetime: Lifetime) -> None:
    while destructors and os.getpid() == lifetime.pid and not lifetime.is_hung:
        destructors.pop()()


class HandleOwner:
    """Destroys its Vulkan handles in reverse order, when it is collected or the process exits."""

    handle: VkObject

    def __init__(self, parent: "HandleOwner | None", lifetime: Lifetime | None = None) -> None:
        # The parent is referenced so that its handles outlive this object's.
        self._parent = parent
        self.lifetime: Lifetime = lifetime or (parent.lifetime if parent else Lifetime())
        self._destructors: list[Callable[[], object]] = []
        weakref.finalize(self, _destroy, self._destructors, self.lifetime)

    def own(self, handle: VkObject, destroy: Callable[..., object], *parents: VkObject) -> VkObject:
        """Return a handle, and arrange to call ``destroy(*parents, handle, None)`` for it later."""
        self._destructors.append(lambda: destroy(*parents, handle, None))
        return handle

    def create(self, device: "HandleOwner", kind: str, **fields: object) -> VkObject:
        """Create and own an object of a device, such as a ``"Buffer"``, from its create info."""
        vk = binding()
        info = getattr(vk, f"Vk{kind}CreateInfo")(**fields)
        return self.own(
            getattr(vk, f"vkCreate{kind}")(device.handle, info, None),
            getattr(vk, f"vkDestroy{kind}"),
            device.handle,
        )
