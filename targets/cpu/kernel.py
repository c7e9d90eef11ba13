"""A kernel that runs in this process, on the caller's own arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...programs.errors import TargetError, unknown_name
from ...programs.native import address_of
from ...programs.signature import Argument
from ..kernel import Kernel
from .threads import use_threads

_FORMS = {"asm": "asm", "llvm": "ll"}


class CpuKernel(Kernel):
    def __init__(
        self,
        name: str,
        arguments: Sequence[Argument],
        module: Any,
        sizes: Sequence[str],
        threads: int,
    ) -> None:
        super().__init__(name, arguments)
        self._module = module
        self._function: Any = None
        self._size_names = sizes
        self.prepare: Callable[[dict[str, Any], bool], Kernel | None] = lambda *_: None
        self._threads = threads
        self._expected = [
            (None if a.role == "scalar" else dtype, a.shape, a.is_written)
            for a, dtype in zip(arguments, self._dtypes, strict=True)
        ]
        arrays = [n for n, argument in enumerate(arguments) if argument.role != "scalar"]
        written = [n for n in arrays if arguments[n].is_written]
        self._must_be_apart = [(n, m) for n in written for m in arrays if m < n or m not in written]

    def load(self) -> None:
        """Generate the machine code. A kernel for another architecture is never loaded."""
        self._function = self._module["main"]

    def source(self, form: str) -> str:
        if form not in _FORMS:
            raise TargetError(f"a CPU kernel has an {unknown_name('form', form, _FORMS)}")
        return str(self._module.inspect_source(_FORMS[form]))

    def _bound(self, constants: dict[str, Any]) -> Kernel:
        return self.prepare(constants, self.is_checked) or super()._bound(constants)

    def _run(self, values: Sequence[Any], sizes: dict[str, int]) -> None:
        raw: list[Any] = []
        arrays = list(values)
        for n, (dtype, shape, is_written) in enumerate(self._expected):
            array = arrays[n]
            if dtype is None:
                raw.append(self._scalar(n, array))
                continue
            # The usual case is tested first and briefly, as it sets the cost of a small call.
            if not (
                type(array) is np.ndarray
                and array.dtype is dtype
                and array.shape == shape
                and (array.flags.carray if is_written else array.flags.c_contiguous)
            ):
                array = arrays[n] = self._checked_array(n, array, sizes)
            raw.append(address_of(array))
        for n, m in self._must_be_apart:
            gap = raw[m].value - raw[n].value
            if -arrays[m].nbytes < gap < arrays[n].nbytes:
                raise self._overlap(n, m)
        if self._function is None:
            raise TargetError(f"{self.name} was compiled for instructions that this CPU lacks.")
        if self._threads > 1:
            use_threads(self._threads)
        if sizes:
            raw += [sizes[name] for name in self._size_names]
        self._function(*raw)
