"""``CpuKernel``: a kernel that was compiled in this process, and runs on TVM's runtime."""

import ctypes
from collections.abc import Callable, Sequence

from tvm.runtime import Module

from tilewright.programs.errors import TargetError, unknown_name
from tilewright.programs.files import FileName, JsonObject
from tilewright.programs.signature import Argument, ArgumentValue

from ...runtime.kernel import Kernel
from ...runtime.manifest import arguments_to_json, write_export
from ..linking import link_library, symbol_for
from .calling import NativeKernel
from .threads import use_threads

_FORMS = {"asm": "asm", "llvm": "ll"}


class CpuKernel(NativeKernel):
    """A TVM module as a kernel. It can also show its code and export itself."""

    def __init__(
        self,
        name: str,
        arguments: Sequence[Argument],
        module: Module,
        sizes: Sequence[str],
        errors: Sequence[str],
        threads: int,
        isa: str,
        runs_here: bool,
    ) -> None:
        super().__init__(name, arguments, sizes)
        self._module, self._threads, self._isa = module, threads, isa
        self._errors = errors
        # Looking the function up generates its machine code, which must suit this CPU.
        self._function = module["main"] if runs_here else None
        self.bind_hoisted: Callable[..., Kernel | None] = lambda constants, check: None
        """``CpuTarget.build`` sets this to ``CpuTarget._bind_hoisted`` for this kernel."""

    def source(self, form: str) -> str:
        if form not in _FORMS:
            raise TargetError(f"a CPU kernel has an {unknown_name('form', form, _FORMS)}")
        return str(self._module.inspect_source(_FORMS[form]))

    def _with_constants(self, constants: dict[str, ArgumentValue]) -> Kernel:
        return self.bind_hoisted(constants, self.is_checked) or super()._with_constants(constants)

    def export_contents(self, name: str | None) -> tuple[dict[str, bytes], JsonObject]:
        """Returns the export's files by name, and the manifest fields that loading them needs."""
        symbol, sizes = symbol_for(self.name, name), self._size_names
        files = link_library(self._module, symbol, self.arguments, sizes, self._isa, self._threads)
        fields = {
            "name": name or self.name,
            "arguments": arguments_to_json(self.arguments),
            "sizes": sizes,
        }
        return files, {**fields, "symbol": symbol, "isa": self._isa, "threads": self._threads}

    def export(self, folder: FileName, *, name: str | None = None) -> None:
        files, fields = self.export_contents(name)
        write_export(folder, files, target="cpu", checked=self.is_checked, **fields)

    def _invoke(self, raw: Sequence[object]) -> None:
        if self._function is None:
            raise TargetError(f"{self.name} was compiled for instructions that this CPU lacks.")
        if self._threads > 1:
            use_threads(self._threads)
        if not self._errors:
            self._function(*raw)
            return
        status = ctypes.c_int32()
        self._function(*raw, ctypes.c_void_p(ctypes.addressof(status)))
        if status.value:
            raise TargetError(f"{self.name}: {self._errors[status.value - 1]}.")
