"""The errors that users see. Importing this module does not import TVM."""

import difflib
import sys
import warnings
from collections.abc import Iterable

_MAX_NAMES_LISTED = 30


class Error(Exception):
    """Base of every error that Tilewright raises for a cause that the user can mend."""

    __module__ = "tilewright"


class ProgramError(Error):
    """A program cannot be loaded, is not valid, or cannot be checked on the given inputs."""

    __module__ = "tilewright"


class ScheduleError(Error):
    """A schedule step is refused, or a trace cannot be replayed."""

    __module__ = "tilewright"


class TargetError(Error):
    """A target is unknown or cannot run a kernel, or a kernel got a bad argument."""

    __module__ = "tilewright"


class LostDeviceError(TargetError):
    """A Vulkan device or an MPI rank stopped working, and the data that it held is lost."""


def warn(message: str) -> None:
    """Tells the user of something that was survived, such as a fallback or a dropped record."""
    # The warning points at the user's call, which is the first frame outside this package.
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("tilewright."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)


def unknown_name(kind: str, name: object, known: Iterable[str]) -> str:
    """Returns the message for an unknown name, with near matches and a list of the known names."""
    names = list(known)
    near = difflib.get_close_matches(str(name).lower(), names, n=3, cutoff=0.6)
    suggestion = f" Did you mean {' or '.join(map(repr, near))}?" if near else ""
    listed = ", ".join(names[:_MAX_NAMES_LISTED]) or "none"
    more = ", ..." if len(names) > _MAX_NAMES_LISTED else ""
    return f"unknown {kind} {name!r}.{suggestion} Known: {listed}{more}."


def last_line(error: BaseException) -> str:
    """The cause in an error from TVM, without the C++ traceback that precedes it."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[-1] if lines else type(error).__name__
