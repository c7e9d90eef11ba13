"""Assembly text, the form in which a kernel's machine code is kept, joined and loaded.

TVM's JIT compiler takes only LLVM IR, and would generate code from it again at every load. IR that
only wraps assembly text loads in a few milliseconds, and needs no linker.
"""

import ctypes
import re

import tvm
from tvm.runtime import Module

from tilewright.programs.errors import TargetError
from tilewright.programs.files import cause_of

from .memory_files import memory_file

ENTRY = "tilewright_entry"
"""The label of a text's main function, which follows TVM's calling convention."""

_DATA_LAYOUTS = {
    "x86_64": "e-m:e-p270:32:32-p271:32:32-p272:64:64-i64:64-i128:128-f80:128-n8:16:32:64-S128",
    "aarch64": "e-m:e-p270:32:32-p271:32:32-p272:64:64-i8:8:32-i16:16:32-i64:64-i128:128-n32:64"
    "-S128-Fn32",
}
_WRAPPER = """\
target datalayout = "{layout}"
target triple = "{architecture}-conda-linux-gnu"
module asm "{text}"
declare dso_local i32 @{entry}(ptr, ptr, i32, ptr)
define i32 @__tvm_ffi_main(ptr %self, ptr %arguments, i32 %count, ptr %result) nounwind {{
  %status = tail call i32 @{entry}(ptr %self, ptr %arguments, i32 %count, ptr %result)
  ret i32 %status
}}
"""
# Labels are local to their text, because the JIT compiler refuses any that the IR does not define.
_DROPPED_LINE = re.compile(r"^\t\.(?:loc|file|globl|weak|hidden)\b.*\n", re.MULTILINE)
_DEBUG_SECTIONS = "\t.section\t.debug_"
_NAMED_LABEL = re.compile(r"^([A-Za-z_][\w.]*)(?::| = )", re.MULTILINE)


def self_contained(text: str, main: str = "__tvm_ffi_main") -> str:
    """Returns LLVM's output with only local labels, no debug information, and ``ENTRY``."""
    return _DROPPED_LINE.sub("", text.partition(_DEBUG_SECTIONS)[0]).replace(main, ENTRY)


def with_suffix(text: str, suffix: str) -> str:
    """Returns a text with a suffix on all of its labels, so that it can be joined to others."""
    names = "|".join(map(re.escape, set(_NAMED_LABEL.findall(text))))
    named = re.sub(rf"(?<![\w.])(?:{names})(?![\w.])", rf"\g<0>{suffix}", text)
    return named.replace(".L", f".L{suffix}")


def parse_llvm(text: str) -> Module:
    """Returns the module whose LLVM IR is ``text``."""
    try:
        with memory_file(text.encode()) as path:
            return tvm.get_global_func("ffi.Module.load_from_file.ll")(str(path), "ll")
    except OSError as error:
        raise TargetError(f"a kernel's code cannot be loaded: {cause_of(error)}.") from None


def assembled(text: str, architecture: str) -> Module:
    """Returns a module whose function ``main`` is the text's ``ENTRY``."""
    escaped = text.replace("\\", "\\5C").replace('"', "\\22")
    layout = _DATA_LAYOUTS[architecture]
    return parse_llvm(
        _WRAPPER.format(layout=layout, architecture=architecture, text=escaped, entry=ENTRY)
    )


def keep_loaded(module: Module) -> None:
    """Keeps a module's code in memory until the process ends, past Python's own exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(module))
