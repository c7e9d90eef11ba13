"""Turns a kernel's LLVM module into a function that runs on ``runtime.c``.

TVM's code reaches its runtime through four pointers, which TVM fills in with its own functions if
they are global variables. ``with_own_runtime`` makes them aliases, which TVM leaves alone, of
variables that point at our functions. An export defines those functions itself. In this process,
they come from a copy of the runtime that TVM's LLVM compiles.
"""

import ctypes
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path

import tvm
from tvm import tirx
from tvm.runtime import Module

from tilewright.programs.errors import TargetError
from tilewright.programs.files import cause_of
from tilewright.programs.ir import Stmt

from ..instruction_sets import this_architecture
from .memory_files import memory_file
from .symbols import publish, shared_state

_POINTERS = ("ParallelLaunch", "ParallelBarrier", "AllocWorkspace", "FreeWorkspace")
"""In the order in which ``jit.c`` returns its functions."""
_DECLARATION = re.compile(
    r'^declare (?!extern_weak)[^@]*@(?!llvm\.)"?(.+?)"?\(|^@"?(.+?)"? = external ', re.MULTILINE
)


def runtime_symbols(threads: int) -> dict[str, str]:
    """Returns the name of the function that each of TVM's pointers leads to."""
    # TVM's code does not tell the runtime which kernel calls, so each thread count has a copy.
    return {pointer: f"tilewright_{pointer}_{threads}" for pointer in _POINTERS}


def with_own_runtime(body: Stmt, threads: int) -> Stmt:
    """Returns a function's body whose parallel loops will run on that many threads of our pool."""
    lines = []
    for pointer, function in runtime_symbols(threads).items():
        # The function is declared as data, since TVM expects an imported function to have a body.
        lines.append(f"@{function} = external global i8")
        lines.append(f"@tilewright_{pointer} = linkonce global ptr @{function}")
        lines.append(f"@__TVMBackend{pointer} = alias ptr, ptr @tilewright_{pointer}")
    code = tvm.ir.StringImm("\n".join(lines))
    return tirx.AttrStmt("default", "pragma_import_llvm", code, body)


def _read_module(path: Path) -> Module:
    return tvm.get_global_func("ffi.Module.load_from_file.ll")(str(path), "ll")


def _parse_module(text: str) -> Module:
    """Returns the module whose LLVM IR is ``text``."""
    try:
        with memory_file(text.encode()) as path:
            return _read_module(path)
    except OSError as error:
        raise TargetError(f"a kernel's code cannot be loaded: {cause_of(error)}.") from None


@cache
def _start_runtime(threads: int) -> None:
    """Compiles a copy of the runtime, and publishes it for the kernels with that thread count."""
    module = _read_module(Path(str(files(__package__) / f"jit_{this_architecture()}.ll")))
    # The pool's threads run this code until the process ends, so Python's exit must not free it.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(module))
    functions = (ctypes.c_void_p * len(_POINTERS))()
    try:
        module["attach"](*shared_state(), threads, ctypes.c_void_p(ctypes.addressof(functions)))
        publish(dict(zip(runtime_symbols(threads).values(), functions, strict=True)))
    except (OSError, MemoryError) as error:
        cause = cause_of(error) or "there is no memory or no thread-specific key for it"
        raise TargetError(f"the thread pool cannot be set up: {cause}.") from None


def external_symbols(module: Module) -> list[str]:
    """Returns the C functions and variables that a module needs, other than the runtime's."""
    names = (a or b for a, b in _DECLARATION.findall(module.inspect_source("ll")))
    return [name for name in names if not name.startswith("tilewright_")]


def _is_loaded(symbol: str) -> bool:
    """Whether the JIT compiler will find a symbol in this process."""
    try:
        ctypes.CDLL(None)[symbol]
    except AttributeError:
        return False
    return True


def not_loaded_message(name: str, symbols: Sequence[str]) -> str:
    return (
        f"a micro-kernel of {name} calls {', '.join(symbols)}, which no loaded library defines. "
        "Load one with ctypes.CDLL(path, ctypes.RTLD_GLOBAL), or give the LLVM IR in the "
        "annotation pragma_import_llvm."
    )


@dataclass
class KernelCode:
    """A kernel's LLVM module, with all that calling or linking it needs. It pickles as its IR."""

    module: Module
    isa: str
    threads: int
    """The count that ``with_own_runtime`` was given."""
    is_parallel: bool
    size_names: Sequence[str]
    errors: Sequence[str]
    """As in ``LoweredFunction``."""
    externals: Sequence[str]
    """The ``external_symbols`` of a module that has micro-kernels."""

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "module": str(self.module.inspect_source("ll"))}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, module=_parse_module(str(state["module"])))

    @property
    def threads_used(self) -> int:
        return self.threads if self.is_parallel else 1

    def missing_symbols(self) -> list[str]:
        return [symbol for symbol in self.externals if not _is_loaded(symbol)]

    def main_function(self, name: str) -> Callable[..., None]:
        """Generates the machine code, which must suit this CPU. ``name`` is for messages."""
        # TVM crashes if the JIT compiler cannot resolve a symbol.
        if missing := self.missing_symbols():
            raise TargetError(not_loaded_message(name, missing))
        _start_runtime(self.threads)
        function = self.module["main"]
        function.release_gil = True
        return function
