"""Reading and writing Tilewright's own files. Importing this module does not import TVM."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

from .errors import Error

FileName: TypeAlias = str | os.PathLike[str]
JsonObject: TypeAlias = dict[str, Any]
CACHE_LIMIT_VARIABLE = "TILEWRIGHT_CACHE_MB"


def cause_of(error: Exception) -> str:
    """Returns an error's text for use within a sentence: no error number and no full stop."""
    return str(getattr(error, "strerror", None) or error).rstrip(".")


def write_atomically(files: Mapping[Path, bytes], kind: type[Error] = Error) -> None:
    """Write several files, replacing the old ones only once all the new contents are on disk.

    A failure is raised as an error of class ``kind``.
    """
    staged: dict[Path, Path] = {}
    try:
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            staged[path] = path.parent / f".{path.name}.{os.getpid()}.new"
            staged[path].write_bytes(content)
        for path, temporary in staged.items():
            temporary.replace(path)
    except OSError as error:
        raise kind(f"{path} cannot be written: {cause_of(error)}.") from None
    finally:
        for temporary in staged.values():
            with suppress(OSError):
                temporary.unlink()


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tilewright"


def cache_limit() -> int:
    """Returns how many bytes the compiled kernels in the cache folder may take."""
    megabytes = os.environ.get(CACHE_LIMIT_VARIABLE) or "1024"
    if not megabytes.isdecimal():
        raise Error(f"{CACHE_LIMIT_VARIABLE} must be a whole number from 0 up, not {megabytes!r}.")
    return int(megabytes) << 20


def too_new_message(what: object, found: object, newest: int) -> str:
    """Returns the message for stored data whose format version this release cannot read."""
    return (
        f"{what} has format {found!r}, and this Tilewright reads formats up to {newest}. "
        "Upgrade Tilewright."
    )


def read_json(file: Path, format_name: str, newest: int, kind: type[Error] = Error) -> JsonObject:
    """Returns the object in a JSON file, after checking its ``format`` and ``version`` keys.

    Versions 1 to ``newest`` are accepted. A failure is raised as an error of class ``kind``.
    """
    try:
        data = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise kind(f"{file} cannot be read: {cause_of(error)}.") from None
    if not isinstance(data, dict) or data.get("format") != format_name:
        raise kind(f"{file} is no {format_name} file.")
    if data.get("version") not in range(1, newest + 1):
        raise kind(too_new_message(file, data.get("version"), newest))
    return data
