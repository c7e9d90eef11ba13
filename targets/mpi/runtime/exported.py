"""Layouts and rank scripts as data, and the kernel made from them. This does not import TVM."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from tilewright.programs.errors import TargetError

from ...cpu.runtime.library import LibraryKernel
from ...runtime.manifest import Export, arguments_from
from ..planning.regions import Regions
from .executor import Executor
from .layout import Layout
from .operations import Block, Copy, Fill, Run, Script, Transfer, View, Wait
from .peers import PeerKernel
from .transport import Channel, binding

_KINDS = {kind.__name__: kind for kind in (Block, Copy, Fill, Run, Script, Transfer, View, Wait)}


def script_as_json(script: Script) -> bytes:
    """A list of objects, each of which refers by number to earlier ones. The script is last."""
    numbers: dict[int, int] = {}
    objects: list[Any] = []

    def data(value: Any) -> Any:
        if isinstance(value, dict):
            return {"named": {name: data(item) for name, item in value.items()}}
        if type(value) not in _KINDS.values():
            is_listed = isinstance(value, tuple | list)
            return list(map(data, value)) if is_listed else np.asarray(value).item()
        if id(value) not in numbers:
            own = {field.name: data(getattr(value, field.name)) for field in fields(value)}
            numbers[id(value)] = len(objects)
            objects.append([type(value).__name__, own])
        return {"object": numbers[id(value)]}

    data(script)
    return json.dumps(objects).encode()


def _nested_tuples(data: Any) -> Any:
    return tuple(map(_nested_tuples, data)) if isinstance(data, list) else data


def _script_from(text: bytes) -> Script:
    objects: list[Any] = []

    def value(data: Any) -> Any:
        if not isinstance(data, dict):
            return tuple(map(value, data)) if isinstance(data, list) else data
        if "object" in data:
            return objects[data["object"]]
        return {name: value(item) for name, item in data["named"].items()}

    for kind, own in json.loads(text):
        objects.append(_KINDS[kind](**{name: value(item) for name, item in own.items()}))
    return objects[-1]


def layout_as_data(layout: Layout) -> dict[str, Any]:
    facts = {name: getattr(layout, name) for name in ("shape", "dtype", "grid_axes", "encoding")}
    return {**facts, "low": layout.boxes.low.tolist(), "high": layout.boxes.high.tolist()}


def _layout_from(data: Mapping[str, Any]) -> Layout:
    shape, grid_axes = (_nested_tuples(data[name]) for name in ("shape", "grid_axes"))
    boxes = Regions(*(np.array(data[end], np.int64) for end in ("low", "high")))
    return Layout(shape, data["dtype"], grid_axes, data["encoding"], boxes)


def _executor(export: Export, channel: Channel) -> Executor:
    shares = export["ranks"][channel.rank].items()
    kernels = {int(number): LibraryKernel(export, export["shares"][n]) for number, n in shares}
    script = _script_from(export.file(f"rank{channel.rank}.json"))
    return Executor(script, arguments_from(export["arguments"]), kernels, channel.comm)


def loaded(export: Export) -> PeerKernel:
    """Every rank must load it. One that cannot is an error on all."""
    name, count, world = export["name"], len(export["ranks"]), binding().COMM_WORLD
    if world.size != count:
        raise TargetError(
            f"{name} was exported for {count} ranks, and this job has {world.size}. "
            f"Start the script with mpiexec -n {count}."
        )
    channel, complaint = Channel(world), ""
    try:
        with export.reading():
            executor = _executor(export, channel)
            layout = {name: _layout_from(data) for name, data in export["layout"].items()}
    except TargetError as error:
        complaint = str(error)
    channel.agree(channel.everyone, None, complaint)
    key = hashlib.sha256(json.dumps(export).encode()).hexdigest()
    arguments = arguments_from(export["arguments"])
    return PeerKernel(name, arguments, layout, channel, key, lambda: executor)
