"""Getting a :class:`Program` from a file, a string or a TVM object."""

import os
import textwrap
import threading
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import TypeAlias

import tvm
from tvm import tirx

from ..errors import ProgramError, unknown_name
from ..files import FileName
from ..ir import Func
from ..program import Program
from .normalize import normalize
from .tvmscript import parse_class, prim_funcs_of
from .user_scripts import locate_errors_in, read_script, run_script

ProgramLike: TypeAlias = Program | FileName | tirx.PrimFunc | tvm.IRModule | type
"""Whatever ``load`` takes. A class is one whose methods are marked with ``T.prim_func``."""
_Entries: TypeAlias = dict[str, tuple[Func, dict[str, Func]]]
"""The functions that could be the entry, by name, each with the functions that it may call."""


def load(source: ProgramLike, entry: str | None = None) -> Program:
    """The program in a TVMScript or ONNX file, or in a TVM ``PrimFunc`` or ``IRModule``.

    The entry is ``entry``, else ``main``, else the only function. A TVMScript file is Python, and
    is trusted like any script. A file whose name ends in ``.onnx`` is only data, and its
    initializers become the program's constants.
    """
    if isinstance(source, Program):
        return source
    if isinstance(source, str) and "\n" in source:
        raise ProgramError("this is text, not a file name. Use tw.parse(text).")
    if isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".onnx":
        return _from_onnx(Path(source), entry)
    if isinstance(source, str | os.PathLike):
        return _from_text(read_script(source), str(source), entry)
    if isinstance(source, type) and prim_funcs_of(source):
        source = parse_class(source, prim_funcs_of(source)[0].__globals__)
    if not isinstance(source, tirx.PrimFunc | tvm.IRModule):
        raise ProgramError(
            "a program is a Program, a file name, a TVM PrimFunc or an IRModule, "
            f"not {type(source).__name__}."
        )
    name = str(source.attrs.get("global_symbol", "main"))
    with locate_errors_in("the program"):
        return _load_entry(_find_entries({name: source}), entry, "the module")


def _from_onnx(path: Path, entry: str | None) -> Program:
    if entry is not None:
        raise ProgramError(f"{path} is an ONNX model, which has no entries to choose from.")
    if find_spec("onnx") is None:
        raise ProgramError(f"reading {path} needs the package onnx: pip install onnx.")
    from .from_onnx.importer import program_in

    return program_in(path)


def is_file_name(text: str) -> bool:
    """Whether a text names a file, as opposed to a name such as ``numpy`` or ``matmul:m=64``."""
    head = Path(text.partition(":")[0])
    return bool(head.suffix) or len(head.parts) > 1


def parse(text: str, entry: str | None = None) -> Program:
    """The program in a string of TVMScript. See :func:`load`."""
    if not isinstance(text, str):
        raise ProgramError(f"tw.parse takes a string, not {type(text).__name__}.")
    # The parser looks a function's source up by file name, so each thread needs its own name.
    is_main = threading.current_thread() is threading.main_thread()
    file = "<program>" if is_main else f"<program of thread {threading.get_ident()}>"
    return _from_text(textwrap.dedent(text.removeprefix("\ufeff")), file, entry)


def _from_text(text: str, file: str, entry: str | None) -> Program:
    names = run_script(text, file)
    with locate_errors_in(file):
        found = {
            name: parse_class(value, names) if isinstance(value, type) else value
            for name, value in list(names.items())
            if not isinstance(value, type) or prim_funcs_of(value)
        }
        program = _load_entry(_find_entries(found), entry, file)
    source = found.get(program.name)
    return program.marked_with(source.constants) if isinstance(source, Program) else program


def _find_entries(values: Mapping[str, object]) -> _Entries:
    """Returns the functions among a script's values, those inside modules included."""
    found: _Entries = {}
    for name, value in values.items():
        if isinstance(value, Program):
            found[name] = value.func, {}
        elif isinstance(value, tirx.PrimFunc):
            found[name] = value, {}
        elif isinstance(value, tvm.IRModule):
            module = {
                str(v.name_hint): f
                for v, f in value.functions_items()
                if isinstance(f, tirx.PrimFunc)
            }
            for member, function in module.items():
                found[f"{name}.{member}" if member in found else member] = function, module
    return found


def _load_entry(functions: _Entries, entry: str | None, where: str) -> Program:
    """Chooses the entry, and returns it as a program. ``where`` names the source in errors."""
    if not functions:
        raise ProgramError(f"{where} has no TIR function. Mark one with @T.prim_func.")
    if entry is None:
        if "main" not in functions and len(functions) > 1:
            listed = ", ".join(functions)
            raise ProgramError(f"{where} has no main. Choose an entry from: {listed}.")
        entry = "main" if "main" in functions else next(iter(functions))
    if entry not in functions:
        raise ProgramError(f"{where}: {unknown_name('entry', entry, functions)}")
    return Program(normalize(*functions[entry]), entry)
