"""An exported CPU kernel, called from Python. Importing this module does not import TVM."""

import ctypes
import os
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from tilewright.programs.errors import TargetError

from ...runtime.manifest import Export, arguments_from
from ..instruction_sets import INSTRUCTION_SETS, this_architecture
from .calling import NativeKernel
from .cores import usable_cores


@cache
def _opened(code: bytes) -> ctypes.CDLL:
    """From a copy. By its path, a library that was exported anew would still be the old one."""
    descriptor = os.memfd_create("tilewright")
    with open(descriptor, "wb", closefd=False) as file:
        file.write(code)
    try:
        return ctypes.CDLL(f"/proc/self/fd/{descriptor}")
    except OSError as error:
        raise TargetError(f"the exported library cannot be loaded here: {error}.") from None


def _scalar_type(dtype: str) -> Any:
    return np.ctypeslib.as_ctypes_type("float32" if dtype.endswith("float16") else dtype)


class LibraryKernel(NativeKernel):
    def __init__(self, export: Export, facts: Mapping[str, Any]) -> None:
        """``facts`` are what ``CpuKernel.exported`` gave."""
        super().__init__(facts["name"], arguments_from(facts["arguments"]), facts["sizes"])
        symbol, isa = facts["symbol"], facts["isa"]
        if (needed := INSTRUCTION_SETS[isa].architecture) != this_architecture():
            raise TargetError(f"{self.name} is for {needed}, and this is {this_architecture()}.")
        library = _opened(export.file(f"lib{symbol}.so"))
        self._function, self._explain = library[symbol], library[f"{symbol}_error"]
        self._explain.restype = ctypes.c_char_p
        if self._is_symbolic or any(argument.role == "scalar" for argument in self.arguments):
            self._function.argtypes = [
                *(
                    _scalar_type(a.dtype) if a.role == "scalar" else ctypes.c_void_p
                    for a in self.arguments
                ),
                *[ctypes.c_int64] * len(facts["sizes"]),
            ]
        if status := library[f"{symbol}_check"]():
            raise TargetError(f"{self._cause(status)} Export it for another isa=.")
        library[f"{symbol}_set_threads"](min(facts["threads"], usable_cores()))

    def _cause(self, status: int) -> str:
        return f"{self.name} cannot run: {self._explain(status).decode()}."

    def _enter(self, raw: Sequence[Any]) -> None:
        if status := self._function(*raw):
            raise TargetError(self._cause(status))


def loaded(export: Export) -> LibraryKernel:
    return LibraryKernel(export, export)
