"""Writing and reading an export: a folder of files and the manifest that describes them.

Importing this module does not import TVM.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from tilewright.programs.errors import TargetError
from tilewright.programs.files import FileName, JsonObject, read_json, write_atomically
from tilewright.programs.signature import Argument, BoundSizes
from tilewright.programs.sizes import Operation, Size, Term

FORMAT_VERSION = 3
_FORMAT, _MANIFEST = "tilewright kernel", "manifest.json"


def arguments_to_json(arguments: Sequence[Argument]) -> list[JsonObject]:
    return list(map(asdict, arguments))


def extent_from_json(data: int | JsonObject) -> int | Size:
    def term(t: str | JsonObject) -> Term:
        if isinstance(t, str):
            return t
        return Operation(t["operator"], tuple(map(extent_from_json, t["operands"])))

    if isinstance(data, int):
        return data
    return Size(tuple((term(t), factor) for t, factor in data["terms"]), data["offset"])


def arguments_from_json(data: Sequence[JsonObject]) -> tuple[Argument, ...]:
    return tuple(Argument(**{**a, "shape": tuple(map(extent_from_json, a["shape"]))}) for a in data)


def bound_sizes_to_json(bound: BoundSizes) -> JsonObject:
    """Returns the manifest's field for what a kernel's own values tell of its sizes."""
    return {"bound": asdict(bound)} if bound != BoundSizes() else {}


def bound_sizes_from_json(fields: JsonObject) -> BoundSizes:
    if "bound" not in fields:
        return BoundSizes()
    data = fields["bound"]
    shapes = {name: tuple(shape) for name, shape in data["shapes"].items()}
    return BoundSizes(arguments_from_json(data["arguments"]), shapes, dict(data["integers"]))


def write_export(folder: FileName, files: Mapping[str, bytes], **fields: object) -> None:
    """Writes the files, and a manifest with their digests and the given fields.

    The fields must include ``target``, ``name``, ``checked`` and ``arguments``.
    """
    path = Path(folder)
    if (path / _MANIFEST).exists():
        Manifest(path)  # Raises rather than overwrite a manifest that is not a kernel's.
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    manifest = {"format": _FORMAT, "version": FORMAT_VERSION, **fields, "files": digests}
    contents = {**files, _MANIFEST: json.dumps(manifest, indent=1).encode()}
    write_atomically({path / name: content for name, content in contents.items()}, TargetError)


class Manifest(JsonObject):
    """The contents of an export's ``manifest.json``, with access to the files that it lists."""

    def __init__(self, folder: FileName) -> None:
        self._folder = Path(folder)
        super().__init__(read_json(self._folder / _MANIFEST, _FORMAT, FORMAT_VERSION, TargetError))

    def read_file(self, name: str) -> bytes:
        """Returns a file's bytes, after checking them against the manifest's digest."""
        content = (self._folder / name).read_bytes()
        if hashlib.sha256(content).hexdigest() != self["files"][name]:
            raise ValueError(f"{name} is not the file that was exported")
        return content

    @contextmanager
    def reporting_damage(self) -> Iterator[None]:
        """Turns the errors that a damaged export causes while loading into a ``TargetError``."""
        try:
            yield
        except (OSError, ValueError, TypeError, LookupError, AttributeError) as error:
            raise TargetError(f"the kernel in {self._folder} is damaged: {error}.") from None
