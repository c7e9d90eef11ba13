"""A compiled program as data: its modules, buffers and dispatches. On disk, it is a folder."""

from dataclasses import dataclass

from tilewright.programs.files import FileName
from tilewright.programs.signature import Argument

from ...runtime.manifest import Export, arguments_from, as_data, write_export
from ..profile import Profile, from_data


@dataclass(frozen=True)
class Pipeline:
    code: bytes
    bindings: tuple[tuple[int, str], ...]
    """Each binding's buffer, counting arguments and then temporaries, and its memory space."""
    groups: tuple[int, ...]


@dataclass(frozen=True)
class DispatchPlan:
    name: str
    arguments: tuple[Argument, ...]
    temporaries: tuple[int, ...]
    """The bytes of each."""
    pipelines: tuple[Pipeline, ...]
    dispatches: tuple[tuple[int, tuple[int, ...]], ...]
    """A pipeline's number, and its push constants."""
    needs: Profile

    def write(self, folder: FileName, is_checked: bool, name: str | None = None) -> None:
        write_export(
            folder,
            {f"{number}.spv": pipeline.code for number, pipeline in enumerate(self.pipelines)},
            target="vulkan",
            name=name or self.name,
            checked=is_checked,
            arguments=as_data(self.arguments),
            temporaries=self.temporaries,
            pipelines=[{"bindings": p.bindings, "groups": p.groups} for p in self.pipelines],
            dispatches=self.dispatches,
            needs=self.needs.as_data(),
        )


def read_plan(export: Export) -> DispatchPlan:
    pipelines = tuple(
        Pipeline(export.file(f"{n}.spv"), tuple(map(tuple, p["bindings"])), tuple(p["groups"]))
        for n, p in enumerate(export["pipelines"])
    )
    return DispatchPlan(
        export["name"],
        arguments_from(export["arguments"]),
        tuple(export["temporaries"]),
        pipelines,
        tuple((number, tuple(constants)) for number, constants in export["dispatches"]),
        from_data(export["needs"]),
    )
