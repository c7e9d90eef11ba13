"""An exported kernel on disk: some files, and a manifest. This module does not import TVM."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tilewright.programs.errors import TargetError
from tilewright.programs.files import FileName, read_json, write_whole
from tilewright.programs.signature import Argument, Size

FORMAT_VERSION = 1
_FORMAT, _FILE = "tilewright kernel", "manifest.json"


def as_data(arguments: Sequence[Argument]) -> list[dict[str, Any]]:
    return list(map(asdict, arguments))


def arguments_from(data: Sequence[Mapping[str, Any]]) -> tuple[Argument, ...]:
    def size(entry: Any) -> int | Size:
        if isinstance(entry, int):
            return entry
        return Size(tuple(map(tuple, entry["terms"])), entry["offset"])

    return tuple(Argument(**{**a, "shape": tuple(map(size, a["shape"]))}) for a in data)


def write_export(folder: FileName, files: Mapping[str, bytes], **facts: Any) -> None:
    """The facts include ``target``, ``name``, ``checked`` and ``arguments``."""
    path = Path(folder)
    if (path / _FILE).exists():
        Export(path)  # An earlier export is replaced, and nothing else is.
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    manifest = {"format": _FORMAT, "version": FORMAT_VERSION, **facts, "files": digests}
    contents = {**files, _FILE: json.dumps(manifest, indent=1).encode()}
    write_whole({path / name: content for name, content in contents.items()}, TargetError)


class Export(dict[str, Any]):
    """The manifest in a folder."""

    def __init__(self, folder: FileName) -> None:
        self._folder = Path(folder)
        super().__init__(read_json(self._folder / _FILE, _FORMAT, FORMAT_VERSION, TargetError))

    def file(self, name: str) -> bytes:
        content = (self._folder / name).read_bytes()
        if hashlib.sha256(content).hexdigest() != self["files"][name]:
            raise ValueError(f"{name} is not the file that was exported")
        return content

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, TypeError, LookupError, AttributeError) as error:
            raise TargetError(f"the kernel in {self._folder} is damaged: {error}.") from None
