"""Stores layouts and rank scripts as JSON, and loads exported kernels, without importing TVM."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from tilewright.programs.errors import TargetError
from tilewright.programs.files import JsonObject

from ...cpu.runtime.library import LibraryKernel
from ...runtime.manifest import Manifest, arguments_from_json
from ..planning.regions import Regions
from .executor import ScriptExecutor
from .layout import Layout
from .operations import Agree, Allocation, Copy, Fill, RankScript, RunKernel, Transfer, View, Wait
from .peers import PeerKernel
from .transport import Channel, load_mpi

_STORED_SPELLINGS: dict[type, tuple[str, list[str]]] = {
    Allocation: ("Block", ["name", "dtype", "box", "is_argument", "offset"]),
    View: ("View", ["block", "box"]),
    Copy: ("Copy", ["source", "target", "combine"]),
    Fill: ("Fill", ["target", "value"]),
    Transfer: ("Transfer", ["collective", "sends", "receives"]),
    Wait: ("Wait", ["transfer"]),
    RunKernel: ("Run", ["number", "blocks", "views", "operations", "scratch"]),
    Agree: ("Agree", []),
    RankScript: ("Script", ["steps", "arguments", "workspace"]),
}
"""How exports spell each class, and its fields in their order. This is part of the file format."""


def script_as_json(script: RankScript) -> bytes:
    """Encodes a script as a list of objects that refer to earlier ones by their position.

    References keep the identity of allocations and transfers. The script itself comes last.
    """
    numbers: dict[int, int] = {}
    objects: list[object] = []

    def encode(value: object) -> object:
        if isinstance(value, dict):
            return {"named": {name: encode(item) for name, item in value.items()}}
        if isinstance(value, tuple | list):
            return list(map(encode, value))
        if not is_dataclass(value):
            return np.asarray(value).item()
        if id(value) not in numbers:
            class_name, keys = _STORED_SPELLINGS[type(value)]
            items = (encode(getattr(value, field.name)) for field in fields(value))
            objects.append([class_name, dict(zip(keys, items, strict=True))])
            numbers[id(value)] = len(objects) - 1
        return {"object": numbers[id(value)]}

    encode(script)
    return json.dumps(objects).encode()


def _decode(data: object, objects: Sequence[object] = ()) -> Any:
    """Turns lists into tuples, and references into the objects that were decoded earlier."""
    if not isinstance(data, dict):
        return tuple(_decode(item, objects) for item in data) if isinstance(data, list) else data
    if "object" in data:
        return objects[data["object"]]
    return {name: _decode(item, objects) for name, item in data["named"].items()}


def script_from_json(text: bytes) -> RankScript:
    classes = {name: (cls, keys) for cls, (name, keys) in _STORED_SPELLINGS.items()}
    objects: list[Any] = []
    for class_name, data in json.loads(text):
        cls, keys = classes[class_name]
        objects.append(cls(*(_decode(data[key], objects) for key in keys)))
    return objects[-1]


def layout_as_data(layout: Layout) -> JsonObject:
    plain = {name: getattr(layout, name) for name in ("shape", "dtype", "grid_axes", "encoding")}
    return {**plain, "low": layout.regions.low.tolist(), "high": layout.regions.high.tolist()}


def _layout_from(data: JsonObject) -> Layout:
    shape, grid_axes = _decode(data["shape"]), _decode(data["grid_axes"])
    regions = Regions(*(np.array(data[end], np.int64) for end in ("low", "high")))
    return Layout(shape, data["dtype"], grid_axes, data["encoding"], regions)


def _load_executor(export: Manifest, channel: Channel) -> ScriptExecutor:
    numbers = export["ranks"][channel.rank].items()
    kernels = {int(number): LibraryKernel(export, export["shares"][n]) for number, n in numbers}
    script = script_from_json(export.read_file(f"rank{channel.rank}.json"))
    return ScriptExecutor(script, arguments_from_json(export["arguments"]), kernels, channel.comm)


def loaded(export: Manifest) -> PeerKernel:
    """Loads an exported kernel. All ranks must call this, and a failure on one raises on all."""
    name, count, world = export["name"], len(export["ranks"]), load_mpi().COMM_WORLD
    if world.size != count:
        raise TargetError(
            f"{name} was exported for {count} ranks, and this job has {world.size}. "
            f"Start the script with mpiexec -n {count}."
        )
    channel, error_text = Channel(world), ""
    try:
        with export.reporting_damage():
            executor = _load_executor(export, channel)
            layout = {name: _layout_from(data) for name, data in export["layout"].items()}
    except TargetError as error:
        error_text = str(error)
    channel.exchange(channel.all_ranks, None, error_text)
    key = hashlib.sha256(json.dumps(export).encode()).hexdigest()
    arguments = arguments_from_json(export["arguments"])
    return PeerKernel(name, arguments, layout, channel, key, lambda: executor)
