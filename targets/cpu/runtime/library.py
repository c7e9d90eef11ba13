"""An exported CPU kernel, called from Python. Importing this module does not import TVM."""

import ctypes
import hashlib
import re
from collections.abc import Sequence

import numpy as np

from tilewright.programs.errors import TargetError
from tilewright.programs.files import JsonObject, cause_of
from tilewright.programs.signature import Argument

from ...runtime.kernel import Origin
from ...runtime.manifest import Manifest, arguments_from_json, bound_sizes_from_json
from ..instruction_sets import INSTRUCTION_SETS, this_architecture
from .calling import NativeKernel
from .cores import usable_cores
from .memory_files import open_library_with_contents

_FIELDS = ("name", "arguments", "sizes", "symbol", "isa", "threads", "bound")
_LACKS_INSTRUCTIONS, _FAILED_CHECK = 1, 4
"""Two of the statuses in ``export.c``."""

_libraries: dict[bytes, tuple[ctypes.CDLL, memoryview]] = {}
"""By digest. A library is never unloaded, since the pool's threads may be running its code."""


def _load_library(code: bytes) -> tuple[ctypes.CDLL, memoryview]:
    """Loads a library from its contents, since a new export may replace the file at its path."""
    try:
        if (digest := hashlib.sha256(code).digest()) not in _libraries:
            _libraries[digest] = open_library_with_contents(code)
        return _libraries[digest]
    except OSError as error:
        cause = re.sub(r"^/proc/\S+: ", "", cause_of(error))
        raise TargetError(f"the exported library cannot be loaded here: {cause}.") from None


def _ctypes_type(argument: Argument) -> type:
    """Returns an argument's type in the C function. A 16-bit float scalar is passed as a float."""
    dtype = "float32" if argument.dtype.endswith("float16") else argument.dtype
    return np.ctypeslib.as_ctypes_type(dtype) if argument.role == "scalar" else ctypes.c_void_p


class LibraryKernel(NativeKernel):
    """A kernel in an exported shared library, called through its C interface.

    ``fields`` are the manifest fields that ``CpuKernel.export_contents`` returned for it.
    """

    def __init__(self, manifest: Manifest, fields: JsonObject) -> None:
        code = manifest.read_file(f"lib{fields['symbol']}.so")
        self._load(code, {key: fields[key] for key in _FIELDS if key in fields})

    def __getstate__(self) -> tuple[bytes, JsonObject, bool, Origin | None]:
        return bytes(self._code), self._fields, self.is_checked, self.origin

    def __setstate__(self, state: tuple[bytes, JsonObject, bool, Origin | None]) -> None:
        self._load(*state[:2])
        self.is_checked, self.origin = state[2:]

    def _load(self, code: bytes, fields: JsonObject) -> None:
        arguments, bound = arguments_from_json(fields["arguments"]), bound_sizes_from_json(fields)
        super().__init__(fields["name"], arguments, fields["sizes"], bound)
        self._fields = fields
        symbol, isa = fields["symbol"], fields["isa"]
        if (needed := INSTRUCTION_SETS[isa].architecture) != this_architecture():
            raise TargetError(f"{self.name} is for {needed}, and this is {this_architecture()}.")
        library, self._code = _load_library(code)
        self._function, self._status_text = library[symbol], library[f"{symbol}_error"]
        self._status_text.restype = ctypes.c_char_p
        if self._is_symbolic or any(argument.role == "scalar" for argument in self.arguments):
            self._function.argtypes = [
                *map(_ctypes_type, self.arguments),
                *(ctypes.c_int64 for _ in fields["sizes"]),
            ]
        if status := library[f"{symbol}_check"]():
            advice = " Export it for another isa=." * (status == _LACKS_INSTRUCTIONS)
            raise TargetError(self._error_message(status) + advice)
        library[f"{symbol}_set_threads"](min(fields["threads"], usable_cores()))

    def _error_message(self, status: int) -> str:
        subject = self.name if status >= _FAILED_CHECK else f"{self.name} cannot run"
        return f"{subject}: {self._status_text(status).decode()}."

    def _invoke(self, raw: Sequence[object]) -> None:
        if status := self._function(*raw):
            raise TargetError(self._error_message(status))


def loaded(manifest: Manifest) -> LibraryKernel:
    """The entry point through which ``load_kernel`` loads a CPU export."""
    return LibraryKernel(manifest, manifest)
