"""A kernel that was compiled in this process."""

from collections.abc import Callable, Sequence
from typing import Any

from tilewright.programs.errors import TargetError, unknown_name
from tilewright.programs.files import FileName
from tilewright.programs.signature import Argument

from ...runtime.kernel import Kernel
from ...runtime.manifest import as_data, write_export
from ..linking import linked, symbol_for
from .calling import NativeKernel
from .threads import use_threads

_FORMS = {"asm": "asm", "llvm": "ll"}


class CpuKernel(NativeKernel):
    def __init__(
        self,
        name: str,
        arguments: Sequence[Argument],
        module: Any,
        sizes: Sequence[str],
        threads: int,
        isa: str,
    ) -> None:
        super().__init__(name, arguments, sizes)
        self._module, self._threads, self._isa = module, threads, isa
        self._function: Any = None
        self.prepare: Callable[[dict[str, Any], bool], Kernel | None] = lambda *_: None

    def load(self) -> None:
        """Generate the machine code. A kernel for another architecture is never loaded."""
        self._function = self._module["main"]

    def source(self, form: str) -> str:
        if form not in _FORMS:
            raise TargetError(f"a CPU kernel has an {unknown_name('form', form, _FORMS)}")
        return str(self._module.inspect_source(_FORMS[form]))

    def _bound(self, constants: dict[str, Any]) -> Kernel:
        return self.prepare(constants, self.is_checked) or super()._bound(constants)

    def exported(self, name: str | None) -> tuple[dict[str, bytes], dict[str, Any]]:
        """Its files, and the facts that loading them takes."""
        symbol, sizes = symbol_for(self.name, name), self._size_names
        files = linked(self._module, symbol, self.arguments, sizes, self._isa, self._threads)
        facts = {"name": name or self.name, "arguments": as_data(self.arguments), "sizes": sizes}
        return files, {**facts, "symbol": symbol, "isa": self._isa, "threads": self._threads}

    def export(self, folder: FileName, *, name: str | None = None) -> None:
        files, facts = self.exported(name)
        write_export(folder, files, target="cpu", checked=self.is_checked, **facts)

    def _enter(self, raw: Sequence[Any]) -> None:
        if self._function is None:
            raise TargetError(f"{self.name} was compiled for instructions that this CPU lacks.")
        if self._threads > 1:
            use_threads(self._threads)
        self._function(*raw)
