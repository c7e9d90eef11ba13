"""The ``tilewright`` command. Only a command that compiles imports TVM."""

import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence

from tilewright.programs.errors import Error

from .parser import USER_MISTAKE, parser

_INTERRUPTED = 130


def _dispatch(options: Namespace) -> tuple[str | None, int]:
    """Runs a command, importing only what it needs. Returns the text to print and the status."""
    if options.command in ("db", "report", "compare"):
        from . import records

        return getattr(records, options.command)(options)
    from . import commands

    return (
        commands.sweep(options) if options.command == "sweep" else (commands.output_of(options), 0)
    )


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line, and returns its exit status."""
    options, status = parser().parse_args(argv), 0
    warnings.formatwarning = lambda message, *_, **__: f"tilewright: warning: {message}\n"
    try:
        text, status = _dispatch(options)
        if text is not None:
            print(text, flush=True)
    except Error as error:
        print(f"tilewright: {error}", file=sys.stderr)
        return USER_MISTAKE
    except KeyboardInterrupt:
        resumes = " Run it again to resume." * (options.command == "sweep")
        print(f"tilewright: interrupted before there was a result.{resumes}", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:
        # The reader has gone, as `head` does. Keep Python's last flush from failing at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return status
