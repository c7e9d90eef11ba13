"""An exported CPU kernel, called from Python. Importing this module does not import TVM."""

import ctypes
import os
from collections.abc import Sequence
from functools import cache

import numpy as np

from tilewright.programs.errors import TargetError
from tilewright.programs.files import JsonObject
from tilewright.programs.signature import Argument

from ...runtime.manifest import Manifest, arguments_from_json
from ..instruction_sets import INSTRUCTION_SETS, this_architecture
from .calling import NativeKernel
from .cores import usable_cores


@cache
def _load_library(code: bytes) -> ctypes.CDLL:
    """Loads a shared library from an in-memory copy of its file.

    ``dlopen`` caches by path, so loading by path would return the old code after a new export.
    """
    descriptor = os.memfd_create("tilewright")
    with open(descriptor, "wb", closefd=False) as file:
        file.write(code)
    try:
        return ctypes.CDLL(f"/proc/self/fd/{descriptor}")
    except OSError as error:
        raise TargetError(f"the exported library cannot be loaded here: {error}.") from None


def _ctypes_type(argument: Argument) -> type:
    """Returns an argument's type in the C function. A 16-bit float scalar is passed as a float."""
    dtype = "float32" if argument.dtype.endswith("float16") else argument.dtype
    return np.ctypeslib.as_ctypes_type(dtype) if argument.role == "scalar" else ctypes.c_void_p


class LibraryKernel(NativeKernel):
    """A kernel in an exported shared library, called through its C interface.

    ``fields`` are the manifest fields that ``CpuKernel.export_contents`` returned for it.
    """

    def __init__(self, manifest: Manifest, fields: JsonObject) -> None:
        super().__init__(fields["name"], arguments_from_json(fields["arguments"]), fields["sizes"])
        symbol, isa = fields["symbol"], fields["isa"]
        if (needed := INSTRUCTION_SETS[isa].architecture) != this_architecture():
            raise TargetError(f"{self.name} is for {needed}, and this is {this_architecture()}.")
        library = _load_library(manifest.read_file(f"lib{symbol}.so"))
        self._function, self._status_text = library[symbol], library[f"{symbol}_error"]
        self._status_text.restype = ctypes.c_char_p
        if self._is_symbolic or any(argument.role == "scalar" for argument in self.arguments):
            self._function.argtypes = [
                *map(_ctypes_type, self.arguments),
                *(ctypes.c_int64 for _ in fields["sizes"]),
            ]
        if status := library[f"{symbol}_check"]():
            raise TargetError(f"{self._error_message(status)} Export it for another isa=.")
        library[f"{symbol}_set_threads"](min(fields["threads"], usable_cores()))

    def _error_message(self, status: int) -> str:
        return f"{self.name} cannot run: {self._status_text(status).decode()}."

    def _invoke(self, raw: Sequence[object]) -> None:
        if status := self._function(*raw):
            raise TargetError(self._error_message(status))


def loaded(manifest: Manifest) -> LibraryKernel:
    """The entry point through which ``load_kernel`` loads a CPU export."""
    return LibraryKernel(manifest, manifest)
