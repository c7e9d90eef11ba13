"""Wording the ``ScheduleError`` that a refused step raises.

A primitive raises the rest of a sentence, such as ``needs at least two loops.`` The call is put in
front of it here: ``merge(i) needs at least two loops.``
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property

from tilewright.programs.analysis.integer_sets import TooComplexError
from tilewright.programs.errors import ScheduleError

from .cursor import Cursor, blocks_inside, loops_in, root_block


class HintedError(ScheduleError):
    """A refusal that ends with a hint, such as the loops at which the step would be legal.

    The hint takes a proof for each loop, so it is computed only if the message is read.
    """

    # Tracebacks show the public class.
    __module__, __qualname__ = "tilewright", "ScheduleError"

    def __init__(self, reason: str, hint: Callable[[], str]) -> None:
        super().__init__(reason)
        self.hint = hint

    @cached_property
    def _message(self) -> str:
        return f"{self.args[0]}\n{self.hint()}".rstrip()

    def __str__(self) -> str:
        return self._message

    def __reduce__(self) -> tuple[type[ScheduleError], tuple[str]]:
        return ScheduleError, (str(self),)


class NoEffectError(ScheduleError):
    """The refusal of a step that is legal, but finds nothing to change."""

    __module__, __qualname__ = "tilewright", "ScheduleError"

    def __reduce__(self) -> tuple[type[ScheduleError], tuple[str]]:
        return ScheduleError, (str(self),)


def loop_label(loop: Cursor, beside: Cursor | None = None) -> str:
    """Returns a loop's name, with a block inside it if other loops have that name: ``j of "sum"``.

    Beside a loop that the message has already named, only the loops of that same nest count.
    """

    def is_near(other: Cursor) -> bool:
        return beside is not None and (other.is_within(beside) or beside.is_within(other))

    twins = [
        other
        for other in loops_in(root_block(loop.func))
        if other.name == loop.name and not other.node.same_as(loop.node)
    ]
    if not twins or (is_near(loop) and not any(map(is_near, twins))):
        return loop.name
    blocks = blocks_inside(loop) or [loop.scope]
    for block in blocks:
        if not any(block.is_within(twin) or block.node.same_as(twin.scope.node) for twin in twins):
            return f'{loop.name} of "{block.name}"'
    return f'{loop.name} (loop {len(loop.loops) + 1} of "{blocks[0].name}")'


def loop_labels(loops: Iterable[Cursor], beside: Cursor | None = None) -> str:
    """Returns a list of loops for a message."""
    return ", ".join(loop_label(loop, beside) for loop in loops) or "none"


def _show(value: object) -> str:
    if isinstance(value, str):
        return f'"{value}"'
    return "<function>" if callable(value) else repr(value)


def call_text(primitive: str, args: Sequence[object], options: Mapping[str, object]) -> str:
    """Returns a call as an error message shows it, such as ``split(i, factors=[2, 2])``."""
    listed = [*map(_show, args), *(f"{name}={_show(value)}" for name, value in options.items())]
    return f"{primitive}({', '.join(listed)})"


def refusal_of(call: str, error: ScheduleError | TooComplexError) -> ScheduleError:
    """Returns the error that the user sees when a call of a primitive is refused."""
    if isinstance(error, HintedError):
        return HintedError(f"{call} {error.args[0]}", error.hint)
    if isinstance(error, NoEffectError):
        return NoEffectError(f"{call} {error}")
    if isinstance(error, ScheduleError):
        return ScheduleError(f"{call} {error}")
    return ScheduleError(
        f"{call} could not be proved legal: the indices are too intricate. "
        "Take this step before fusing loops and splitting them again."
    )
