"""Turns a kernel's LLVM module into a function that runs on ``runtime.c``.

TVM's code reaches its runtime through four pointers. When TVM compiles a module to machine code, it
fills in each global variable whose name is registered as a context symbol. ``with_own_runtime``
makes the four pointers aliases of variables with other names, under which our functions are
registered. So other users of TVM in the process keep TVM's runtime.
"""

import ctypes
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path

import tvm
import tvm_ffi
from tvm import tirx
from tvm.runtime import Module

from tilewright.programs.errors import TargetError
from tilewright.programs.files import cause_of
from tilewright.programs.ir import Stmt

from ..instruction_sets import this_architecture
from .memory_files import memory_file
from .shared_state import shared_addresses

_POINTERS = ("ParallelLaunch", "ParallelBarrier", "AllocWorkspace", "FreeWorkspace")
"""In the order in which ``jit.c`` returns its functions."""
_DECLARATION = re.compile(
    r'^declare (?!extern_weak)[^@]*@(?!llvm\.)"?(.+?)"?\(|^@"?(.+?)"? = external ', re.MULTILINE
)


def _variable_name(pointer: str, threads: int) -> str:
    # TVM's code does not tell the runtime which kernel calls, so each thread count has a copy.
    return f"tilewright_{pointer}_{threads}"


def with_own_runtime(body: Stmt, threads: int) -> Stmt:
    """Returns a function's body whose parallel loops will run on that many threads of our pool."""
    lines = []
    for pointer in _POINTERS:
        name = _variable_name(pointer, threads)
        lines.append(f"@{name} = linkonce global ptr null")
        lines.append(f"@__TVMBackend{pointer} = alias ptr, ptr @{name}")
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
    """Compiles a copy of the runtime, and registers it for the kernels with that thread count."""
    module = _read_module(Path(str(files(__package__) / f"jit_{this_architecture()}.ll")))
    # The pool's threads run this code until the process ends, so Python's exit must not free it.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(module))
    functions = (ctypes.c_void_p * len(_POINTERS))()
    try:
        module["attach"](*shared_addresses(), threads, ctypes.c_void_p(ctypes.addressof(functions)))
    except (OSError, MemoryError) as error:
        cause = cause_of(error) or "there is no memory or no thread-specific key for it"
        raise TargetError(f"the thread pool cannot be set up: {cause}.") from None
    register = ctypes.PyDLL(None).TVMFFIEnvModRegisterContextSymbol
    for pointer, address in zip(_POINTERS, functions, strict=True):
        register(_variable_name(pointer, threads).encode(), ctypes.c_void_p(address))


def external_symbols(module: Module) -> list[str]:
    """Returns the C functions and variables that a module uses and does not define."""
    return [a or b for a, b in _DECLARATION.findall(module.inspect_source("ll"))]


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
        # The lookup keeps the GIL, so that no thread registers a symbol while TVM reads them.
        look_up = tvm_ffi.get_global_func("ffi.ModuleGetFunction")
        look_up.release_gil = False
        function = look_up(self.module, "main", False)
        function.release_gil = True
        return function
