"""A compiled program as plain data: its modules, buffers and dispatches. An export stores one.

Whatever depends on the sizes of a call is a ``Size``, which :meth:`DispatchPlan.at` evaluates.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import islice, product
from typing import Any, NamedTuple, TypeAlias

from tilewright.programs.errors import TargetError
from tilewright.programs.files import FileName
from tilewright.programs.signature import Argument
from tilewright.programs.sizes import Extent, Size

from ...runtime.kernel import Origin
from ...runtime.manifest import (
    Manifest,
    arguments_from_json,
    arguments_to_json,
    extent_from_json,
    write_export,
)
from ..profile import Profile, parse_profile

MAX_SIZE = 2**30 - 2**20
"""The limit on a symbolic size, below which the sum of two indices fits an int32."""
MAX_DISPATCHES = 20_000
SAFE_ITERATIONS = 65_535
"""Every known driver lets one invocation run this many loop iterations."""


@dataclass(frozen=True)
class Pipeline:
    """One SPIR-V module, with the buffers that it binds and the size of its dispatch."""

    code: bytes
    bindings: tuple[tuple[int, str], ...]
    """Each binding's buffer number and memory space. The arguments come first, then the
    temporaries, and then the status.
    """
    groups: tuple[Extent, ...]
    """The number of workgroups along x, y and z. If any is symbolic, the last three push constants
    are added to the workgroup's id, so that several dispatches can cover a larger grid."""
    iterations: Extent = 0
    """How long an invocation loops, if the driver that it was built for ends long loops early."""

    @property
    def has_origin(self) -> bool:
        return not all(isinstance(count, int) for count in self.groups)


@dataclass(frozen=True)
class Dispatch:
    pipeline: int
    constants: tuple[Extent, ...] = ()
    """Its push constants. If it binds the status, the first is added to the numbers of errors."""
    conditions: tuple[Extent, ...] = ()
    """It runs only if none of these is zero."""


@dataclass(frozen=True)
class HostLoop:
    variable: str
    extent: Extent
    body: tuple["Step", ...]


Step: TypeAlias = Dispatch | HostLoop


class Launch(NamedTuple):
    """A dispatch at the sizes of one call."""

    pipeline: int
    constants: tuple[int, ...]
    groups: tuple[int, ...]


def value_of(extent: Extent, sizes: Mapping[str, int]) -> int:
    value = extent if isinstance(extent, int) else extent.evaluate(sizes)
    if value is None:
        raise TargetError(f"the arguments do not determine the size {extent}.")
    return value


def all_steps(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        if isinstance(step, HostLoop):
            yield from all_steps(step.body)


@dataclass(frozen=True)
class DispatchPlan:
    """Everything that a device needs to run a program."""

    name: str
    arguments: tuple[Argument, ...]
    temporaries: tuple[Extent, ...]
    """The size of each temporary in storage memory, in bytes."""
    pipelines: tuple[Pipeline, ...]
    dispatches: tuple[Step, ...]
    needs: Profile
    """The features and limits that a device must have to run the plan."""
    errors: tuple[str, ...]
    """What each status from 1 up stands for. A plan with no errors has no status buffer."""

    @property
    def constant_counts(self) -> list[int]:
        """The number of push constants of each pipeline."""
        steps = all_steps(self.dispatches)
        counts = {x.pipeline: len(x.constants) for x in steps if isinstance(x, Dispatch)}
        return [counts[n] + 3 * pipeline.has_origin for n, pipeline in enumerate(self.pipelines)]

    @cached_property
    def variables(self) -> tuple[str, ...]:
        """The sizes and the scalar arguments on which its commands depend."""
        extents = [*self.temporaries, *(n for argument in self.arguments for n in argument.shape)]
        extents += [
            n for pipeline in self.pipelines for n in (*pipeline.groups, pipeline.iterations)
        ]
        for x in all_steps(self.dispatches):
            extents += [*x.constants, *x.conditions] if isinstance(x, Dispatch) else [x.extent]
        names = {
            name for extent in extents if isinstance(extent, Size) for name in extent.variables
        }
        return tuple(sorted(name for name in names if not name.startswith("#")))

    def _launches(
        self, steps: Sequence[Step], sizes: Mapping[str, int], grid: Sequence[int]
    ) -> Iterator[Launch]:
        for step in steps:
            if isinstance(step, HostLoop):
                inner = (x for x in all_steps(step.body) if isinstance(x, Dispatch))
                if any(all(value_of(c, sizes) for c in x.conditions) for x in inner):
                    for count in range(value_of(step.extent, sizes)):
                        yield from self._launches(step.body, {**sizes, step.variable: count}, grid)
            elif all(value_of(condition, sizes) for condition in step.conditions):
                pipeline = self.pipelines[step.pipeline]
                if (iterations := value_of(pipeline.iterations, sizes)) > SAFE_ITERATIONS:
                    raise TargetError(_too_many_iterations(iterations))
                constants = tuple(value_of(constant, sizes) for constant in step.constants)
                counts = [value_of(count, sizes) for count in pipeline.groups]
                for origin in product(*map(range, (0, 0, 0), counts, grid)):
                    groups = (
                        min(n - at, most) for n, at, most in zip(counts, origin, grid, strict=True)
                    )
                    yield Launch(
                        step.pipeline, constants + origin * pipeline.has_origin, (*groups,)
                    )

    def at(self, sizes: Mapping[str, int], grid: Sequence[int] = (2**31,) * 3) -> list[Launch]:
        """Return the dispatches of a call in order, with no more workgroups than ``grid`` each."""
        launches = list(islice(self._launches(self.dispatches, sizes, grid), MAX_DISPATCHES + 1))
        if len(launches) > MAX_DISPATCHES:
            raise TargetError(
                f"the schedule needs more dispatches than the limit of {MAX_DISPATCHES:,}. "
                "Move its blockIdx loops outside its serial ones."
            )
        return launches

    def write(
        self,
        folder: FileName,
        is_checked: bool,
        name: str | None = None,
        origin: Origin | None = None,
        constants: Mapping[int, tuple[bytes, tuple[int, ...]]] | None = None,
    ) -> None:
        """Export the plan to a folder, as a manifest and one ``.spv`` file for each pipeline.

        ``constants`` has the contents and the shapes of some arguments by number. Each becomes a
        ``.bin`` file.
        """
        held = constants or {}
        files = {f"{number}.spv": pipeline.code for number, pipeline in enumerate(self.pipelines)}
        files |= {f"{number}.bin": content for number, (content, _) in held.items()}
        pipelines = [{"bindings": p.bindings, "groups": _to_json(p.groups)} for p in self.pipelines]
        write_export(
            folder,
            files,
            target="vulkan",
            name=name or self.name,
            checked=is_checked,
            origin=origin,
            arguments=arguments_to_json(self.arguments),
            constants=list(held),
            constant_shapes=[shape for _, shape in held.values()],
            temporaries=_to_json(self.temporaries),
            pipelines=pipelines,
            dispatches=list(map(asdict, self.dispatches)),
            needs=self.needs.as_data(),
            errors=self.errors,
        )


def _too_many_iterations(count: int) -> str:
    return (
        f"the kernel loops {count:,} times in one invocation, and this driver silently stops after "
        f"{SAFE_ITERATIONS:,}. Spread the work over more threads, or install a newer Mesa."
    )


def _to_json(extents: Sequence[Extent]) -> list[object]:
    return [extent if isinstance(extent, int) else asdict(extent) for extent in extents]


def _extents(data: Sequence[Any]) -> tuple[Extent, ...]:
    return tuple(map(extent_from_json, data))


def _step(data: Any) -> Step:
    if isinstance(data, list):  # This is how versions 1 and 2 store a dispatch.
        return Dispatch(data[0], tuple(data[1]))
    if "body" in data:
        body = tuple(map(_step, data["body"]))
        return HostLoop(data["variable"], extent_from_json(data["extent"]), body)
    return Dispatch(data["pipeline"], _extents(data["constants"]), _extents(data["conditions"]))


def read_plan(export: Manifest) -> DispatchPlan:
    pipelines = tuple(
        Pipeline(
            export.read_file(f"{n}.spv"), tuple(map(tuple, p["bindings"])), _extents(p["groups"])
        )
        for n, p in enumerate(export["pipelines"])
    )
    return DispatchPlan(
        export["name"],
        arguments_from_json(export["arguments"]),
        _extents(export["temporaries"]),
        pipelines,
        tuple(map(_step, export["dispatches"])),
        parse_profile(export["needs"]),
        tuple(export["errors"] if export["version"] > 1 else ()),
    )
