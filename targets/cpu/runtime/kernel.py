"""``CpuKernel``: a kernel that was compiled in this process."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

from tilewright.programs.errors import TargetError
from tilewright.programs.files import FileName, JsonObject
from tilewright.programs.signature import Argument, ArgumentValue

from ...runtime.kernel import Kernel
from ...runtime.manifest import arguments_to_json, bound_sizes_to_json, write_export
from ..linking import link_library, symbol_for
from ..machine import this_machine
from .calling import NativeKernel
from .jit import KernelCode


class CpuKernel(NativeKernel):
    """Compiled code as a kernel. It can also show that code and export itself."""

    _is_rebuilt_by_bind = True

    def __init__(self, name: str, arguments: Sequence[Argument], code: KernelCode) -> None:
        super().__init__(name, arguments, code.size_names)
        self.code, self._errors = code, code.errors
        self._uint64_scalars = [
            n for n, a in enumerate(arguments) if (a.role, a.dtype) == ("scalar", "uint64")
        ]
        if code.has_micro_kernels and self._runs_here:
            _ = self._function  # This raises if a micro-kernel's C function is not loaded.

    def __reduce__(self) -> tuple[object, ...]:
        return CpuKernel, (self.name, self.arguments, self.code), self._public_state()

    @property
    def _runs_here(self) -> bool:
        return self.code.isa in this_machine().instruction_sets

    @cached_property
    def _function(self) -> Callable[..., None]:
        """The machine code. A group's kernel that is only linked into another is never loaded."""
        if not self._runs_here:
            raise TargetError(
                f"{self.name} was compiled for {self.code.isa} instructions, which this CPU lacks."
            )
        return self.code.main_function(self.name)

    def _remarks(self) -> list[str]:
        # The checks of the sizes run once in a call, and cost nothing.
        return [f"Each call checks whether {e}." for e in self._errors if e.startswith("an index")]

    def _prepare_first_call(self) -> None:
        if self._runs_here:
            _ = self._function

    def _code_forms(self) -> dict[str, Callable[[], str]]:
        return {"asm": lambda: self.code.assembly, "llvm": lambda: self.code.llvm_ir}

    def export_contents(
        self, name: str | None, held: Mapping[str, ArgumentValue] | None = None
    ) -> tuple[dict[str, bytes], JsonObject]:
        """Returns the export's files by name, and the manifest fields that loading them needs.

        The ``held`` values of some arguments go into the library, whose function takes the others.
        """
        symbol, code, held = symbol_for(self.name, name), self.code, held or {}
        return link_library(self.name, code, symbol, self.arguments, held), {
            "name": name or self.name,
            "arguments": arguments_to_json([a for a in self.arguments if a.name not in held]),
            "sizes": code.size_names,
            "symbol": symbol,
            "isa": code.isa,
            "threads": code.threads_used,
            **bound_sizes_to_json(self._bound.adding(self.arguments, held)),
        }

    def _export_as(
        self, front: Kernel, held: Mapping[str, ArgumentValue], folder: FileName, name: str | None
    ) -> None:
        files, fields = self.export_contents(name, held)
        fields |= {"checked": front.is_checked, "origin": front.origin}
        write_export(folder, files, target="cpu", **fields)

    def _invoke(self, raw: Sequence[object]) -> None:
        if self._uint64_scalars:
            # TVM passes every integer as an int64, which the kernel casts to the parameter's type.
            raw = [
                ctypes.c_int64(value).value if n in self._uint64_scalars else value  # type: ignore[arg-type]
                for n, value in enumerate(raw)
            ]
        try:
            if not self._errors:
                self._function(*raw)
                return
            try:
                status, address = _IDLE_STATUSES.pop()
            except IndexError:
                address = ctypes.c_void_p(ctypes.addressof(status := ctypes.c_int32()))
            self._function(*raw, address)
        except MemoryError:
            raise TargetError(
                f"{self.name} cannot run: there is no memory for the kernel's temporaries."
            ) from None
        if status.value:
            raise TargetError(f"{self.name}: {self._errors[status.value - 1]}.")
        _IDLE_STATUSES.append((status, address))


_IDLE_STATUSES: list[tuple[ctypes.c_int32, ctypes.c_void_p]] = []
"""Statuses that hold 0, with their addresses. Making one for each call would slow small kernels."""
