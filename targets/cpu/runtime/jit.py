"""Turns a kernel's code into a function that runs on ``runtime.c``.

TVM's code reaches its runtime through four pointers, which TVM fills in with its own functions if
they are global variables. ``with_own_runtime`` makes them aliases, which TVM leaves alone, of
variables that point at our functions. An export defines those functions itself. In this process,
they come from a copy of the runtime that TVM's LLVM assembles.
"""

import ctypes
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

import tvm
from tvm import tirx
from tvm.runtime import Module

from tilewright.programs.errors import TargetError
from tilewright.programs.files import cause_of
from tilewright.programs.ir import Stmt

from ..instruction_sets import INSTRUCTION_SETS, this_architecture
from .assembly import assembled, keep_loaded, parse_llvm, self_contained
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


def runtime_module(architecture: str) -> Module:
    """Returns a copy of the runtime, whose ``main`` is the last function of ``jit.c``."""
    text = (files(__package__) / f"jit_{architecture}.s").read_text()
    return assembled(self_contained(text, "attach_from_python"), architecture)


@cache
def _start_runtime(threads: int) -> None:
    """Loads a copy of the runtime, and publishes it for the kernels with that thread count."""
    keep_loaded(module := runtime_module(this_architecture()))  # The pool's threads run this code.
    functions = (ctypes.c_void_p * len(_POINTERS))()
    try:
        module["main"](*shared_state(), threads, ctypes.c_void_p(ctypes.addressof(functions)))
        publish(dict(zip(runtime_symbols(threads).values(), functions, strict=True)))
    except (OSError, MemoryError) as error:
        cause = cause_of(error) or "there is no memory or no thread-specific key for it"
        raise TargetError(f"the thread pool cannot be set up: {cause}.") from None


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


@dataclass(frozen=True)
class KernelCode:
    """A kernel's code as text, with all that calling or linking it needs."""

    llvm_ir: str
    assembly: str
    isa: str
    threads: int
    """The count that ``with_own_runtime`` was given."""
    is_parallel: bool
    size_names: Sequence[str]
    errors: Sequence[str]
    """As in ``LoweredFunction``."""
    has_micro_kernels: bool = False

    @property
    def threads_used(self) -> int:
        return self.threads if self.is_parallel else 1

    @property
    def externals(self) -> list[str]:
        """The C functions and variables that a kernel with micro-kernels needs."""
        found = _DECLARATION.findall(self.llvm_ir) if self.has_micro_kernels else ()
        return [a or b for a, b in found if not (a or b).startswith("tilewright_")]

    def missing_symbols(self) -> list[str]:
        return [symbol for symbol in self.externals if not _is_loaded(symbol)]

    def module(self, directives: Sequence[str] = ()) -> Module:
        """``directives`` are further lines for the assembler."""
        # A micro-kernel may rely on TVM to fill in its globals, which TVM finds only in the IR.
        if self.has_micro_kernels:
            return parse_llvm("\n".join([self.llvm_ir, *(f'module asm "{x}"' for x in directives)]))
        text = "\n".join([self_contained(self.assembly), *directives])
        return assembled(text, INSTRUCTION_SETS[self.isa].architecture)

    def main_function(self, name: str) -> Callable[..., None]:
        """Loads the machine code, which must suit this CPU. ``name`` is for messages."""
        # TVM crashes if the JIT compiler cannot resolve a symbol.
        if missing := self.missing_symbols():
            raise TargetError(not_loaded_message(name, missing))
        _start_runtime(self.threads)
        function = self.module()["main"]
        function.release_gil = True
        return function
