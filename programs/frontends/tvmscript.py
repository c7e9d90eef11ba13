"""``tw.T`` and ``tw.I``: TVMScript in both its current and its older syntax.

Older TVMScript writes ``T.block`` for ``T.sblock``, imports ``tvm.script.tir``, and has no
``s_tir=True`` in its decorator. This module maps those to today's names, and TVM's own parser does
the rest.
"""

import dis
import inspect
import re
import sys
import textwrap
from collections.abc import Mapping, Sequence
from types import FrameType, ModuleType
from typing import Any, TypeAlias, TypeVar

import tvm
from tvm.script import ir as module_script
from tvm.script import tirx as script
from tvm.script.parser._core import Parser, dispatch, doc

from ..errors import ProgramError
from ..ir import Func
from .arithmetic import FUNCTIONS
from .normalize import check_stores
from .parser import parse_text

_PythonFunction: TypeAlias = Any
"""A Python function, on which this module and TVM's parser set attributes of their own."""

_TOKEN = "tilewright"
"""The dispatch token under which TVM's parser finds the hooks below."""
_RENAMED = {"block": "sblock", "block_attr": "sblock_attr"}


def _parse_as_block_function(parser: Parser, node: doc.FunctionDef) -> None:
    # TVM reads `s_tir=True` from the decorator's text, and older TVMScript does not write it.
    at = (node.lineno, 0, node.lineno, 0)
    keywords = [doc.keyword("s_tir", doc.Constant(True, None, *at))]
    name = doc.Attribute(doc.Name("T", doc.Load(), *at), "prim_func", doc.Load(), *at)
    node.decorator_list = [doc.Call(name, [], keywords, *at)]
    dispatch.get("tirx", "FunctionDef")(parser, node)


dispatch.register(_TOKEN, "FunctionDef")(_parse_as_block_function)
for _hook in ("tvm_declare_function", "enter_token", "exit_token"):
    dispatch.register(_TOKEN, _hook)(dispatch.get("tirx", _hook))


def _parse(
    functions: Sequence[_PythonFunction], names: Mapping[str, object], class_name: str | None
) -> Func | tvm.IRModule:
    """Parse one function, or several as the methods of a class named ``class_name``.

    The source is padded so that each function keeps its line numbers, which errors then report.
    """
    file = functions[0].__code__.co_filename
    lines = [f"class {class_name}:\n"] if class_name else []
    for function in functions:
        # Python has compiled the function already, so its stores can be counted at no cost.
        check_stores(function.__code__.co_code[::2].count(dis.opmap["STORE_SUBSCR"]))
    for function in functions:
        try:
            source, first = inspect.getsourcelines(function)
        except OSError:
            message = f"the source of {function.__name__} cannot be read. Use tw.parse(text)."
            raise ProgramError(message) from None
        margin = len(source[0]) - len(source[0].lstrip())
        lines += ["\n"] * (first - 1 - len(lines))
        for line in source:
            kept = line[margin:] if line[:margin].isspace() else line
            lines.append(textwrap.indent(kept.rstrip(), " " if class_name else "") + "\n")
    try:
        return parse_text("".join(lines), names)
    except tvm.error.DiagnosticError as error:
        found = re.match(r"error: (.*?)\n --> [^\n]*:(\d+):\d+\n", str(error), re.DOTALL)
        if found is None:
            raise ProgramError(f"{file}: {error}") from None
        number = int(found[2])
        cause = re.sub(r"^.*Check failed: .*? is false: ", "", found[1].strip(), flags=re.DOTALL)
        raise ProgramError(
            f"{file}, line {number}: {cause}\n    {lines[number - 1].strip()}"
        ) from None


def _names_in(frame: FrameType) -> dict[str, object]:
    return {**frame.f_globals, **frame.f_locals}


def prim_func(function: _PythonFunction = None, **_options: object) -> Func:
    """Parse a function as a TIR block function.

    A method is only marked, and is parsed with the rest of its class by ``ir_module``.
    """

    def decorate(function: _PythonFunction, depth: int = 1) -> Func:
        scopes = function.__qualname__.split(".")
        if len(scopes) > 1 and scopes[-2] != "<locals>":
            function.is_prim_func = True
            return function
        closure = inspect.getclosurevars(function).nonlocals
        return _parse([function], {**_names_in(sys._getframe(depth)), **closure}, None)

    return _with_token(decorate) if function is None else decorate(function, depth=2)


def _with_token(decorator: _PythonFunction) -> _PythonFunction:
    """Marks a decorator so that TVM's parser hands the functions under it to this module."""
    decorator.dispatch_token = _TOKEN
    return decorator


_with_token(prim_func)


def prim_funcs_of(cls: type) -> list[_PythonFunction]:
    """Returns the methods of a class that are marked with ``T.prim_func``."""
    return [member for member in vars(cls).values() if getattr(member, "is_prim_func", False)]


def parse_class(cls: type, names: Mapping[str, object]) -> tvm.IRModule:
    """The IRModule of a class whose functions are marked with ``T.prim_func``."""
    if not prim_funcs_of(cls):
        raise ProgramError(f"class {cls.__name__} has no function marked with @T.prim_func.")
    return _parse(prim_funcs_of(cls), names, cls.__name__)


def ir_module(cls: type | None = None, **_options: object) -> tvm.IRModule:
    """Parse a class as an IRModule."""
    names = _names_in(sys._getframe(1))
    return (lambda cls: parse_class(cls, names)) if cls is None else parse_class(cls, names)


class _Namespace:
    """One of TVM's script modules, with some names replaced."""

    def __init__(self, module: ModuleType, **replaced: object) -> None:
        self._module = module
        vars(self).update(replaced)

    def __getattr__(self, name: str) -> object:
        return getattr(self._module, _RENAMED.get(name, name))


T: Any = _Namespace(script, prim_func=prim_func, **FUNCTIONS)
I: Any = _Namespace(module_script, ir_module=ir_module)  # noqa: E741
_script = _Namespace(tvm.script, tir=T, tirx=T, ir=I, ir_module=ir_module)
_script.parser = _script  # type: ignore[attr-defined]
_tvm = _Namespace(tvm, script=_script, tir=tvm.tirx)
_MODULES = {
    "tvm": _tvm,
    "tvm.tir": tvm.tirx,
    **{f"tvm.script{part}": _script for part in ("", ".parser")},
    **{f"tvm.script{part}.{name}": T for part in ("", ".parser") for name in ("tir", "tirx")},
    **{f"tvm.script{part}.ir": I for part in ("", ".parser")},
}
"""What each of these imports returns in a user's script."""


def _import(
    name: str, scope: Any = None, local: Any = None, names: Any = (), level: int = 0
) -> object:
    """The ``__import__`` of a user's script. It serves TVM's old module paths and the new alike."""
    if level == 0 and name in _MODULES:
        return _MODULES[name] if names else _tvm
    module = __import__(name, scope, local, names, level)
    return _tvm if module is tvm else module


def script_globals() -> dict[str, object]:
    """Returns the globals of a program or schedule file, in which importing ``T`` is optional."""
    builtins = {**vars(sys.modules["builtins"]), "__import__": _import}
    names = {"T": T, "I": I, "tvm": _tvm, "TypeVar": TypeVar}
    return {"__builtins__": builtins, "__name__": "program", **names}
