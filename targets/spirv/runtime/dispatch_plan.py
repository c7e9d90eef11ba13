"""A compiled program as plain data: its modules, buffers and dispatches. An export stores one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from tilewright.programs.files import FileName
from tilewright.programs.signature import Argument

from ...runtime.kernel import Origin
from ...runtime.manifest import Manifest, arguments_from_json, arguments_to_json, write_export
from ..profile import Profile, parse_profile

Dispatch: TypeAlias = tuple[int, tuple[int, ...]]
"""The number of the pipeline to run, and the values of its push constants."""


@dataclass(frozen=True)
class Pipeline:
    """One SPIR-V module, with the buffers that it binds and the size of its dispatch."""

    code: bytes
    bindings: tuple[tuple[int, str], ...]
    """Each binding's buffer number and memory space. The arguments come first, then the
    temporaries, and then the status.
    """
    groups: tuple[int, ...]
    """The number of workgroups along x, y and z."""


@dataclass(frozen=True)
class DispatchPlan:
    """Everything that a device needs to run a program."""

    name: str
    arguments: tuple[Argument, ...]
    temporaries: tuple[int, ...]
    """The size of each temporary in storage memory, in bytes."""
    pipelines: tuple[Pipeline, ...]
    dispatches: tuple[Dispatch, ...]
    needs: Profile
    """The features and limits that a device must have to run the plan."""
    errors: tuple[str, ...]
    """What each status from 1 up stands for. A plan with no errors has no status buffer."""

    @property
    def constant_counts(self) -> list[int]:
        """The number of push constants of each pipeline."""
        counts = {number: len(values) for number, values in self.dispatches}
        return [counts[number] for number in range(len(self.pipelines))]

    def write(
        self,
        folder: FileName,
        is_checked: bool,
        name: str | None = None,
        origin: Origin | None = None,
        constants: Mapping[int, bytes] | None = None,
    ) -> None:
        """Export the plan to a folder, as a manifest and one ``.spv`` file for each pipeline.

        ``constants`` has the contents of some arguments by number. Each becomes a ``.bin`` file.
        """
        files = {f"{number}.spv": pipeline.code for number, pipeline in enumerate(self.pipelines)}
        files |= {f"{number}.bin": content for number, content in (constants or {}).items()}
        write_export(
            folder,
            files,
            target="vulkan",
            name=name or self.name,
            checked=is_checked,
            origin=origin,
            arguments=arguments_to_json(self.arguments),
            constants=list(constants or ()),
            temporaries=self.temporaries,
            pipelines=[{"bindings": p.bindings, "groups": p.groups} for p in self.pipelines],
            dispatches=self.dispatches,
            needs=self.needs.as_data(),
            errors=self.errors,
        )


def read_plan(export: Manifest) -> DispatchPlan:
    pipelines = tuple(
        Pipeline(export.read_file(f"{n}.spv"), tuple(map(tuple, p["bindings"])), tuple(p["groups"]))
        for n, p in enumerate(export["pipelines"])
    )
    return DispatchPlan(
        export["name"],
        arguments_from_json(export["arguments"]),
        tuple(export["temporaries"]),
        pipelines,
        tuple((number, tuple(constants)) for number, constants in export["dispatches"]),
        parse_profile(export["needs"]),
        tuple(export["errors"] if export["version"] > 1 else ()),
    )
