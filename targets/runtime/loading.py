"""``tw.load_kernel``. Neither this module nor any target's loader imports TVM."""

from importlib import import_module

from tilewright.programs.errors import TargetError, unknown_name
from tilewright.programs.files import FileName

from .kernel import Kernel
from .manifest import Manifest

_LOADERS = {
    "cpu": "..cpu.runtime.library",
    "vulkan": "..spirv.runtime.kernel",
    "mpi": "..mpi.runtime.exported",
}
"""Each module has a function ``loaded``, which turns a manifest into a kernel."""


def load_kernel(folder: FileName, *, device: int | None = None) -> Kernel:
    """Loads the kernel that ``Kernel.export`` wrote. ``device`` is a Vulkan device's number.

    By default a Vulkan kernel takes the first device that has the features it needs. A CPU or MPI
    kernel is machine code, so load only folders that you trust, as with any library.
    """
    manifest = Manifest(folder)
    if (kind := str(manifest.get("target"))) not in _LOADERS:
        raise TargetError(f"the kernel in {folder} has an {unknown_name('target', kind, _LOADERS)}")
    if device is not None and kind != "vulkan":
        raise TargetError(f"device= is for Vulkan kernels, and the one in {folder} is for {kind}.")
    options = {} if device is None else {"device": device}
    with manifest.reporting_damage():
        kernel: Kernel = import_module(_LOADERS[kind], __package__).loaded(manifest, **options)
        kernel.is_checked = manifest["checked"]
        kernel.origin = manifest.get("origin")
    return kernel
