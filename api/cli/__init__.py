"""The ``tilewright`` command. Only a command that compiles imports TVM."""

import os
import sys
from argparse import Namespace
from collections.abc import Sequence

from tilewright.programs.errors import Error

from .parser import USER_MISTAKE, parser

_INTERRUPTED = 130


def _outcome(options: Namespace) -> tuple[str | None, int]:
    """The text to print, and the exit status."""
    if options.command in ("db", "report", "compare"):
        from . import records

        return getattr(records, options.command)(options)
    from . import commands

    return (
        commands.sweep(options) if options.command == "sweep" else (commands.output_of(options), 0)
    )


def main(argv: Sequence[str] | None = None) -> int:
    options, status = parser().parse_args(argv), 0
    try:
        text, status = _outcome(options)
        if text is not None:
            print(text, flush=True)
    except Error as error:
        print(f"tilewright: {error}", file=sys.stderr)
        return USER_MISTAKE
    except KeyboardInterrupt:
        resumes = " Run it again to go on." * (options.command == "sweep")
        print(f"tilewright: interrupted before there was a result.{resumes}", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return status
