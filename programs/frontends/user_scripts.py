"""Running a user's Python text, with errors that point at the user's own line."""

import __future__

import linecache
import tokenize
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import Error, ProgramError, unknown_name
from ..files import FileName
from ..limits import MAX_SOURCE_BYTES
from .tvmscript import script_globals


def read_script(path: FileName) -> str:
    """Returns the text of a Python file, decoded as Python would decode it."""
    file = Path(path)
    try:
        _check_size(file.stat().st_size, str(file))
        with tokenize.open(file) as source:
            return source.read()
    except FileNotFoundError:
        nearby = sorted(str(other) for other in file.parent.glob("*.py"))
        raise ProgramError(unknown_name("file", str(file), nearby)) from None
    except OSError as error:
        raise ProgramError(f"{file} cannot be read: {error.strerror}.") from None
    except (SyntaxError, UnicodeDecodeError) as error:
        raise ProgramError(f"{file} is not UTF-8 text: {error}.") from None


def _check_size(size: int, name: str) -> None:
    if size > MAX_SOURCE_BYTES:
        raise ProgramError(f"{name} has {size:,} bytes; the limit is {MAX_SOURCE_BYTES:,}.")


@contextmanager
def locate_errors_in(file: str, kind: type[Error] = ProgramError) -> Iterator[None]:
    """Turn an exception in a user's code into an error that names the file and the line."""
    try:
        yield
    except SyntaxError as error:
        line = f", line {error.lineno}" if error.lineno else ""
        raise kind(f"{file}{line}: {error.msg}\n    {(error.text or '').strip()}") from None
    except (RecursionError, MemoryError):
        raise kind(f"{file} is nested too deeply.") from None
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == file]
        if isinstance(error, Error) and (not frames or str(error).startswith(file)):
            raise
        cause = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        place = f"{file}, line {frames[-1].lineno}" if frames else file
        quote = f"\n    {frames[-1].line}" if frames else ""
        raise kind(f"{place}: {cause}{quote}") from None


def run_script(text: str, file: str, kind: type[Error] = ProgramError) -> dict[str, object]:
    """Runs a script and returns its globals. A failure is raised as an error of class ``kind``."""
    _check_size(len(text), file)
    lines = [line + "\n" for line in text.replace("\r\n", "\n").replace("\r", "\n").split("\n")]
    # TVM's parser reads a function's source, which it finds here.
    linecache.cache[file] = (len(text), None, lines, file)
    names = {**script_globals(), "__file__": file}
    with locate_errors_in(file, kind):
        # Annotations are for the TIR parser, which knows names that Python does not.
        flags = __future__.annotations.compiler_flag
        exec(compile("".join(lines), file, "exec", flags, dont_inherit=True), names)
    return names
