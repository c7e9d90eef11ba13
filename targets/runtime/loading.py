"""``tw.load_kernel``. Neither this module nor a loader imports TVM."""

from importlib import import_module

from tilewright.programs.errors import TargetError, unknown_name
from tilewright.programs.files import FileName

from .kernel import Kernel
from .manifest import Export

_LOADERS = {
    "cpu": "..cpu.runtime.library",
    "vulkan": "..spirv.runtime.kernel",
    "mpi": "..mpi.runtime.exported",
}


def load_kernel(folder: FileName, *, device: int | None = None) -> Kernel:
    """The kernel that ``export`` wrote. ``device`` is a Vulkan device's number.

    By default a Vulkan kernel takes the first device that has what it needs. A CPU or MPI kernel is
    machine code, and is trusted like any library.
    """
    export = Export(folder)
    if (kind := str(export.get("target"))) not in _LOADERS:
        raise TargetError(f"the kernel in {folder} has an {unknown_name('target', kind, _LOADERS)}")
    if device is not None and kind != "vulkan":
        raise TargetError(f"device= is for Vulkan kernels, and the one in {folder} is for {kind}.")
    options = {} if device is None else {"device": device}
    with export.reading():
        kernel: Kernel = import_module(_LOADERS[kind], __package__).loaded(export, **options)
        kernel.is_checked = export["checked"]
    return kernel
