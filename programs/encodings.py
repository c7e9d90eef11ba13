"""Tags on buffers: encodings, memory spaces, shardings, and the marks of constant parameters.

An encoding is any JSON value that a user attaches to a buffer. Each kind of tag is one attribute of
the function, which maps buffer names to strings.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from tvm import tirx

from . import ir
from .errors import Error, ProgramError, TargetError
from .files import JsonObject
from .ir import Buffer, Func

ENCODINGS, MEMORY_SPACES = "tilewright.encodings", "tilewright.memory_spaces"
SHARDINGS, CONSTANTS = "tilewright.shardings", "tilewright.constants"
HELD = "tilewright.held"
"""Marks the constants that are left as arguments once a function's setup is split off."""
TAGS = (ENCODINGS, MEMORY_SPACES, SHARDINGS, CONSTANTS, HELD)
SIZES = "tilewright.sizes"
"""This attribute has the same form, but maps the names of symbolic sizes to their wanted values."""
MemorySpaceHook: TypeAlias = Callable[[tuple[Any, ...], str, Any], str | None]
"""The ``memory_space=`` option: maps a buffer's shape, dtype and encoding to a memory space.

It returns None for the default space.
"""


def buffers_of(func: Func) -> list[Buffer]:
    """Returns a function's buffer arguments, then its temporaries."""
    return [*filter(tirx.is_buffer_var, func.params), *ir.temporaries(func)]


def tags(func: Func, attribute: str) -> dict[str, str]:
    """Returns the tags of one kind, by buffer name."""
    return {str(name): str(text) for name, text in (func.attrs or {}).get(attribute, {}).items()}


def with_tags(func: Func, attribute: str, texts: Mapping[str, str]) -> Func:
    """Returns the function with new tags of one kind. Names of nothing in it are dropped."""
    names = [str(var.name) for var in (*func.params, *ir.temporaries(func))] if texts else []
    kept = {name: texts[name] for name in names if name in texts}
    return func.with_attr(attribute, kept) if kept else func.without_attr(attribute)


def encodings_of(func: Func) -> JsonObject:
    try:
        return {name: json.loads(text) for name, text in tags(func, ENCODINGS).items()}
    except ValueError:
        raise ProgramError(f"the attribute {ENCODINGS} must map names to JSON texts.") from None


def memory_spaces_of(func: Func) -> dict[str, str]:
    return tags(func, MEMORY_SPACES)


def encoding_as_json(encoding: object) -> str:
    try:
        return json.dumps(encoding, sort_keys=True, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ProgramError(
            f"an encoding is a text, a number, or a list or dict of them: {error}."
        ) from None


def copy_tags(source: Func, func: Func) -> Func:
    """Returns ``func`` with the tags of ``source``, the function that it was normalized from."""
    for attribute in TAGS:
        texts = tags(source, attribute)
        # TVM prints a buffer whose name it reserves, such as R, with a suffix.
        renamed = {f"{name}_1": text for name, text in texts.items() if name in ("R", "T", "I")}
        func = with_tags(func, attribute, renamed | texts)
    return func


def inherit_encodings(before: Func, after: Func) -> Func:
    """Returns ``after`` with each buffer that a step made given the encoding of its origin.

    A step names a new buffer after its origin, such as ``A_shared`` for a cache of ``A``.
    """
    if not (texts := tags(before, ENCODINGS)):
        return after
    old = {str(buffer.name) for buffer in buffers_of(before)}
    for name in (str(buffer.name) for buffer in buffers_of(after)):
        origin = name
        while origin and origin not in old:
            origin = origin.rpartition("_")[0]
        if origin in texts:
            texts[name] = texts[origin]
    return with_tags(after, ENCODINGS, texts)


def tag_memory_spaces(func: Func, hook: MemorySpaceHook, originals: set[str]) -> Func:
    """Returns the function with each buffer tagged with the memory space that the hook chooses.

    ``originals`` names the buffers of the unscheduled program. The others are copies that the
    kernel writes, so they cannot be in read-only ``uniform`` memory and keep the default instead.
    """
    if not callable(hook):
        raise Error(f"memory_space= takes a function of shape, dtype and encoding, not {hook!r}.")
    encodings, spaces = encodings_of(func), {}
    for buffer in buffers_of(func):
        name, shape = str(buffer.name), tuple(ir.constant_int(n) or str(n) for n in buffer.shape)
        space = hook(shape, ir.dtype_of(buffer), encodings.get(name))
        if not isinstance(space, str | None):
            raise TargetError(f"memory_space gave {name} {space!r}, not a text or None.")
        if space is not None and (name in originals or space != "uniform"):
            spaces[name] = space
    return with_tags(func, MEMORY_SPACES, spaces)
