"""Reading and writing our own files. Importing this module does not import TVM."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

from .errors import Error

FileName: TypeAlias = str | os.PathLike[str]
JsonObject: TypeAlias = dict[str, Any]


def cause_of(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error).rstrip(".")


def write_whole(files: Mapping[Path, bytes], kind: type[Error] = Error) -> None:
    """The old files stay as they are unless all the new ones could be written."""
    drafts: dict[Path, Path] = {}
    try:
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            drafts[path] = path.parent / f".{path.name}.{os.getpid()}.new"
            drafts[path].write_bytes(content)
        for path, draft in drafts.items():
            draft.replace(path)
    except OSError as error:
        raise kind(f"{path} cannot be written: {cause_of(error)}.") from None
    finally:
        for draft in drafts.values():
            with suppress(OSError):
                draft.unlink()


def too_new(what: object, found: object, newest: int) -> str:
    return (
        f"{what} has format {found!r}, and this Tilewright reads formats up to {newest}. "
        "Upgrade Tilewright."
    )


def read_json(file: Path, form: str, newest: int, kind: type[Error] = Error) -> dict[str, Any]:
    """A file that names its format and its version."""
    try:
        data = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise kind(f"{file} cannot be read: {cause_of(error)}.") from None
    if not isinstance(data, dict) or data.get("format") != form:
        raise kind(f"{file} is no {form} file.")
    if data.get("version") not in range(1, newest + 1):
        raise kind(too_new(file, data.get("version"), newest))
    return data
