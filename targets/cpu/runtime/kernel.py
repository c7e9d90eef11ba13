"""``CpuKernel``: a kernel that was compiled in this process."""

import ctypes
from collections.abc import Callable, Sequence

from tilewright.programs.errors import TargetError, unknown_name
from tilewright.programs.files import FileName, JsonObject
from tilewright.programs.signature import Argument, ArgumentValue

from ...runtime.kernel import Kernel
from ...runtime.manifest import arguments_to_json, write_export
from ..linking import link_library, symbol_for
from ..machine import this_machine
from .calling import NativeKernel
from .jit import KernelCode

_FORMS = {"asm": "asm", "llvm": "ll"}


class CpuKernel(NativeKernel):
    """A TVM module as a kernel. It can also show its code and export itself."""

    def __init__(self, name: str, arguments: Sequence[Argument], code: KernelCode) -> None:
        super().__init__(name, arguments, code.size_names)
        self._code, self._errors = code, code.errors
        runs_here = code.isa in this_machine().instruction_sets
        self._function = code.main_function(name) if runs_here else None
        self._uint64_scalars = [
            n for n, a in enumerate(arguments) if (a.role, a.dtype) == ("scalar", "uint64")
        ]
        self.bind_hoisted: Callable[[dict[str, ArgumentValue], bool], Kernel | None] | None = None
        """``CpuTarget.build`` sets this to ``CpuTarget._bind_hoisted`` for this kernel."""

    def __reduce__(self) -> tuple[object, ...]:
        state = {key: getattr(self, key) for key in ("is_checked", "origin", "bind_hoisted")}
        return CpuKernel, (self.name, self.arguments, self._code), state

    def source(self, form: str) -> str:
        if form not in _FORMS:
            raise TargetError(f"a CPU kernel has an {unknown_name('form', form, _FORMS)}")
        return str(self._code.module.inspect_source(_FORMS[form]))

    def _with_constants(self, constants: dict[str, ArgumentValue]) -> Kernel:
        hoisted = self.bind_hoisted(constants, self.is_checked) if self.bind_hoisted else None
        return hoisted or super()._with_constants(constants)

    def export_contents(self, name: str | None) -> tuple[dict[str, bytes], JsonObject]:
        """Returns the export's files by name, and the manifest fields that loading them needs."""
        symbol, code = symbol_for(self.name, name), self._code
        return link_library(self.name, code, symbol, self.arguments), {
            "name": name or self.name,
            "arguments": arguments_to_json(self.arguments),
            "sizes": code.size_names,
            "symbol": symbol,
            "isa": code.isa,
            "threads": code.threads_used,
        }

    def export(self, folder: FileName, *, name: str | None = None) -> None:
        files, fields = self.export_contents(name)
        fields |= {"checked": self.is_checked, "origin": self.origin}
        write_export(folder, files, target="cpu", **fields)

    def _invoke(self, raw: Sequence[object]) -> None:
        if self._function is None:
            raise TargetError(
                f"{self.name} was compiled for {self._code.isa} instructions, which this CPU lacks."
            )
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
