"""A compiled program as data: its modules, buffers and dispatches. On disk, it is a folder."""

import hashlib
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ...programs.errors import TargetError
from ...programs.signature import Argument
from .profile import Profile, from_data

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Pipeline:
    code: bytes
    bindings: tuple[tuple[int, str], ...]
    """Each binding's buffer, counting arguments and then temporaries, and its memory space."""
    groups: tuple[int, ...]


@dataclass(frozen=True)
class Plan:
    name: str
    arguments: tuple[Argument, ...]
    temporaries: tuple[int, ...]
    """The bytes of each."""
    pipelines: tuple[Pipeline, ...]
    dispatches: tuple[tuple[int, tuple[int, ...]], ...]
    """A pipeline's number, and its push constants."""
    needs: Profile

    def write(self, path: str | os.PathLike[str], is_checked: bool) -> None:
        folder, pipelines = Path(path), []
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if (folder / MANIFEST).exists():
                _manifest(folder)  # An earlier export is replaced, and nothing else is.
            for number, pipeline in enumerate(self.pipelines):
                (folder / f"{number}.spv").write_bytes(pipeline.code)
                digest = hashlib.sha256(pipeline.code).hexdigest()
                pipelines.append(
                    {"sha256": digest, "bindings": pipeline.bindings, "groups": pipeline.groups}
                )
            manifest = {
                "format": "tilewright kernel",
                "version": FORMAT_VERSION,
                "target": "vulkan",
                "name": self.name,
                "checked": is_checked,
                "arguments": list(map(asdict, self.arguments)),
                "temporaries": self.temporaries,
                "pipelines": pipelines,
                "dispatches": self.dispatches,
                "needs": self.needs.as_data(),
            }
            (folder / MANIFEST).write_text(json.dumps(manifest, indent=1))
        except OSError as error:
            raise TargetError(f"{folder} cannot be written: {error.strerror}.") from None


def read_json(file: Path, kind: str, newest: int) -> dict[str, Any]:
    """A file of ours, which names its format and its version."""
    try:
        data = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise TargetError(
            f"{file} cannot be read: {getattr(error, 'strerror', None) or error}."
        ) from None
    if not isinstance(data, dict) or data.get("format") != kind:
        raise TargetError(f"{file} is no {kind} file.")
    if data.get("version") not in range(1, newest + 1):
        raise TargetError(
            f"{file} has format {data.get('version')!r}, and this Tilewright reads formats up to "
            f"{newest}. Upgrade Tilewright."
        )
    return data


def _manifest(folder: Path) -> dict[str, Any]:
    return read_json(folder / MANIFEST, "tilewright kernel", FORMAT_VERSION)


def read_plan(path: str | os.PathLike[str]) -> tuple[Plan, bool]:
    """The plan in a folder, and whether its results were checked before it was written."""
    folder, pipelines = Path(path), []
    data = _manifest(folder)
    try:
        for number, entry in enumerate(data["pipelines"]):
            code = (folder / f"{number}.spv").read_bytes()
            if hashlib.sha256(code).hexdigest() != entry["sha256"]:
                raise ValueError(f"{number}.spv is not the file that was exported")
            pipelines.append(
                Pipeline(code, tuple(map(tuple, entry["bindings"])), tuple(entry["groups"]))
            )
        arguments = tuple(Argument(**{**a, "shape": tuple(a["shape"])}) for a in data["arguments"])
        dispatches = tuple((number, tuple(constants)) for number, constants in data["dispatches"])
        temporaries, needs = tuple(data["temporaries"]), from_data(data["needs"])
        return Plan(
            data["name"], arguments, temporaries, tuple(pipelines), dispatches, needs
        ), data["checked"]
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise TargetError(f"the kernel in {folder} is damaged: {error}.") from None
