"""What is noted on buffers, as a function's attributes: users' tags, memory spaces and layouts."""

import json
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from tvm import tirx

from . import ir
from .errors import Error, ProgramError, TargetError
from .ir import Buffer, Func

ENCODINGS, MEMORY_SPACES = "tilewright.encodings", "tilewright.memory_spaces"
SHARDINGS = "tilewright.shardings"
TAGS = (ENCODINGS, MEMORY_SPACES, SHARDINGS)
Hook: TypeAlias = Callable[[tuple[Any, ...], str, Any], str | None]
"""From a buffer's shape, type and encoding to a memory space, or None for the default."""


def buffers_of(func: Func) -> list[Buffer]:
    return [*filter(tirx.is_buffer_var, func.params), *ir.temporaries(func)]


def tags(func: Func, attribute: str) -> dict[str, str]:
    """The texts of one attribute, by buffer name."""
    return {str(name): str(text) for name, text in (func.attrs or {}).get(attribute, {}).items()}


def with_tags(func: Func, attribute: str, texts: Mapping[str, str]) -> Func:
    """Only the tags of the function's own buffers are kept."""
    names = [str(buffer.name) for buffer in buffers_of(func)]
    kept = {name: texts[name] for name in names if name in texts}
    return func.with_attr(attribute, kept) if kept else func.without_attr(attribute)


def encodings_of(func: Func) -> dict[str, Any]:
    try:
        return {name: json.loads(text) for name, text in tags(func, ENCODINGS).items()}
    except ValueError:
        raise ProgramError(f"the attribute {ENCODINGS} must map names to JSON texts.") from None


def memory_spaces_of(func: Func) -> dict[str, str]:
    return tags(func, MEMORY_SPACES)


def as_text(encoding: Any) -> str:
    try:
        return json.dumps(encoding, sort_keys=True, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ProgramError(
            f"an encoding is a text, a number, or a list or dict of them: {error}."
        ) from None


def copy_tags(source: Func, func: Func) -> Func:
    """A normalised function with the tags of the one that it came from."""
    for attribute in TAGS:
        texts = tags(source, attribute)
        # TVM prints a buffer whose name it reserves, such as R, with a suffix.
        func = with_tags(
            func, attribute, {**{f"{n}_1": t for n, t in texts.items() if n in "RTI"}, **texts}
        )
    return func


def inherited(before: Func, after: Func) -> Func:
    """Pass encodings on to the buffers that a step made. Each is named after its origin."""
    texts, old = tags(before, ENCODINGS), [str(buffer.name) for buffer in buffers_of(before)]
    if not texts:
        return after
    for name in (str(buffer.name) for buffer in buffers_of(after)):
        origin = max(
            (stem for stem in old if f"{name}_".startswith(f"{stem}_")), key=len, default=""
        )
        if origin in texts:
            texts[name] = texts[origin]
    return with_tags(after, ENCODINGS, texts)


def placed(func: Func, hook: Hook, own: set[str]) -> Func:
    """The function with a hook's choices. A copy, which is not among ``own``, is never uniform."""
    if not callable(hook):
        raise Error(f"memory_space= takes a function of shape, dtype and encoding, not {hook!r}.")
    encodings, spaces = encodings_of(func), {}
    for buffer in buffers_of(func):
        name, shape = str(buffer.name), tuple(ir.constant_int(n) or str(n) for n in buffer.shape)
        space = hook(shape, ir.dtype_of(buffer), encodings.get(name))
        if not isinstance(space, str | None):
            raise TargetError(f"memory_space gave {name} {space!r}, not a text or None.")
        if space is not None and (name in own or space != "uniform"):
            spaces[name] = space
    return with_tags(func, MEMORY_SPACES, spaces)
