"""The steps of a schedule as data, which can be replayed, and printed as JSON or as Python.

Both printed forms are stored in records and files, so they must stay readable. This module does not
import TVM.
"""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, TypeAlias

from tilewright.programs.errors import ScheduleError, unknown_name
from tilewright.programs.files import too_new_message
from tilewright.programs.size_ranges.conditions import UpperBounds

from .formulas import Formula

if TYPE_CHECKING:
    from ..schedule import Schedule

FORMAT_VERSION = 1
PRIMITIVES: set[str] = set()
"""The only methods that a trace may call. ``@primitive`` adds each name."""
_END_VARIANT = "end_variant"


@dataclass(frozen=True)
class StepResult:
    """The name of a handle or a sample that a step returned, such as ``b0``, ``l1`` or ``v2``."""

    name: str

    def __repr__(self) -> str:
        return self.name


TraceValue: TypeAlias = "float | str | StepResult | Formula | Sequence[TraceValue] | None"
"""An argument of a step. The value of an annotation may also be a dict of these."""


@dataclass(frozen=True)
class Step:
    """One call of a primitive. Its ``str`` is a line of Python."""

    primitive: str
    args: tuple[TraceValue, ...]
    options: tuple[tuple[str, TraceValue], ...]
    """The keyword arguments."""
    results: StepResult | list[StepResult] | None
    line: int = field(default=0, compare=False, repr=False)
    """Its line in the Python text that it was read from, or 0."""

    def __str__(self) -> str:
        listed = [*map(_as_python, self.args), *(f"{k}={_as_python(v)}" for k, v in self.options)]
        call = f"sch.{self.primitive}({', '.join(listed)})"
        if not self.results:
            return call
        if isinstance(self.results, StepResult):
            return f"{self.results} = {call}"
        names = ", ".join(map(repr, self.results))
        return f"{names} = {call}" if len(self.results) > 1 else f"({names},) = {call}"

    def to_data(self) -> list[object]:
        """Returns the step as it is stored in a trace's JSON."""
        options = {name: _to_data(value) for name, value in self.options}
        return [self.primitive, _to_data(self.args), options, _to_data(self.results)]


def map_values(value: object, change: Callable[..., object]) -> Any:
    """Apply a function to each leaf of nested lists and dictionaries. Tuples become lists."""
    if isinstance(value, list | tuple):
        return [map_values(item, change) for item in value]
    if isinstance(value, dict):
        return {key: map_values(item, change) for key, item in value.items()}
    return change(value)


def _as_python(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_as_python, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key!r}: {_as_python(item)}' for key, item in value.items())}}}"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, str) and (value.isascii() or value.isprintable()):
        return json.dumps(value, ensure_ascii=False)
    return repr(value)


def _to_data(value: object) -> object:
    if isinstance(value, StepResult):
        return {"result": value.name}
    if isinstance(value, Formula):
        return {"inputs": value.inputs, "formula": value.result}
    if isinstance(value, dict):
        return {"dict": {key: _to_data(item) for key, item in value.items()}}
    return [_to_data(item) for item in value] if isinstance(value, list | tuple) else value


def _identifier(name: object) -> str:
    """Returns a name read from JSON, having checked that it is safe to print as Python source."""
    if not isinstance(name, str) or not name.isidentifier():
        raise ValueError(f"{name!r} is not a name")
    return name


def _from_data(data: object) -> Any:
    if isinstance(data, list):
        return [_from_data(item) for item in data]
    if not isinstance(data, dict):
        return data
    if "result" in data:
        return StepResult(_identifier(data["result"]))
    if "formula" in data:
        formula = Formula(int(data["inputs"]), data["formula"])
        repr(formula)  # This raises for a damaged formula.
        return formula
    return {key: _from_data(item) for key, item in data["dict"].items()}


def _take_step(sch: "Schedule", step: Step, number: int, known: dict[str, object]) -> None:
    """Apply a step to a schedule. ``known`` has the results so far by name, and gains its own."""

    def resolve(value: object) -> object:
        if isinstance(value, StepResult) and value.name not in known:
            raise ScheduleError(f"the trace uses {value} before any step returns it.")
        return known[value.name] if isinstance(value, StepResult) else value

    if step.primitive not in PRIMITIVES:
        raise ScheduleError(unknown_name("primitive", step.primitive, sorted(PRIMITIVES)))
    args, options = map_values([step.args, dict(step.options)], resolve)
    start, returned = sch._state, getattr(sch, step.primitive)(*args, **options)
    if not isinstance(step.results, list):
        known |= {step.results.name: returned} if isinstance(step.results, StepResult) else {}
        return
    actual, count = returned if isinstance(returned, list) else [returned], len(step.results)
    advice = ""
    if step.primitive == "get_loops" and len(actual) < count:
        # On this shape, a step that placed the block has left out loops of one iteration.
        sch._state = start
        with suppress(ScheduleError):
            actual = sch.restore_unit_loops(*args, *options.values(), count)  # type: ignore[call-arg]
    elif step.primitive == "get_loops":
        advice = " If it was made at a shape with a size of 1, make it at one with none."
    if len(actual) != count:
        raise ScheduleError(
            f"step {number}, `{step}`, returns {len(actual)} results on this program, "
            f"where the trace expects {count}.{advice}"
        )
    pairs = zip(step.results, actual, strict=True)
    known |= {key.name: value for key, value in pairs if isinstance(key, StepResult)}


def _end_of_variant(bounds: UpperBounds) -> Step:
    return Step(_END_VARIANT, (dict(bounds),), (), None)  # type: ignore[arg-type]


def _bounds_of(step: Step) -> UpperBounds:
    bounds = next(iter([*step.args, *dict(step.options).values()]), None)
    if not isinstance(bounds, dict) or not all(type(n) is int for n in bounds.values()):
        raise ScheduleError(f"`{step}` needs the greatest value of some sizes.")
    return bounds


@dataclass(frozen=True)
class Trace:
    """The steps of a schedule. ``str(trace)`` is a schedule file that repeats them."""

    steps: tuple[Step, ...] = ()

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[Step]:
        return iter(self.steps)

    def __str__(self) -> str:
        return self.as_python()

    def as_python(self) -> str:
        """Returns the text of a schedule file, which defines ``schedule(sch)``."""
        lines = [f"    {step}" for step in self.steps] or ["    pass"]
        return "\n".join(["def schedule(sch):", *lines, ""])

    def to_json(self) -> str:
        steps = [step.to_data() for step in self.steps]
        return json.dumps({"version": FORMAT_VERSION, "steps": steps}, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> "Trace":
        try:
            data = json.loads(text)
            if data["version"] > FORMAT_VERSION:
                raise ScheduleError(too_new_message("the trace", data["version"], FORMAT_VERSION))
            steps = tuple(
                Step(
                    _identifier(primitive),
                    tuple(_from_data(list(args))),
                    tuple((_identifier(k), _from_data(v)) for k, v in options.items()),
                    _from_data(results),
                )
                for primitive, args, options, results in data["steps"]
            )
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise ScheduleError(f"this is not a trace: {type(error).__name__}: {error}.") from None
        return cls(steps)

    def renamed(self, names: Mapping[str, str]) -> "Trace":
        """Returns the trace for a program that differs only in its names of blocks and buffers.

        ``names`` maps each old name to the new one.
        """

        def rename(value: object) -> object:
            # Primitives name what they make by adding a suffix, as in "dot_update".
            stems = [n for n in names if isinstance(value, str) and f"{value}_".startswith(f"{n}_")]
            stem = max(stems, key=len, default=None)
            return value if stem is None else names[stem] + str(value).removeprefix(stem)

        def renamed_step(step: Step) -> Step:
            if step.primitive == _END_VARIANT:
                return _end_of_variant({names.get(k, k): v for k, v in _bounds_of(step).items()})
            return replace(step, args=tuple(map_values(step.args, rename)))

        return Trace(tuple(map(renamed_step, self.steps)))

    @classmethod
    def joined(cls, traces: Iterable["Trace"]) -> "Trace":
        """Returns the steps of some traces in turn, with their results numbered from 0."""
        steps, count = list[Step](), 0
        for trace in traces:
            names: dict[str, StepResult] = {}

            def renamed(value: object, names: dict[str, StepResult] = names) -> object:
                nonlocal count
                if isinstance(value, StepResult) and value.name not in names:
                    names[value.name], count = StepResult(f"{value.name[0]}{count}"), count + 1
                return names[value.name] if isinstance(value, StepResult) else value

            for step in trace:
                parts = [step.args, dict(step.options), step.results]
                args, options, results = map_values(parts, renamed)
                options = tuple(options.items())
                steps.append(replace(step, args=tuple(args), options=options, results=results))
        return cls(tuple(steps))

    @classmethod
    def of_variants(cls, variants: Sequence[tuple[UpperBounds, "Trace"]]) -> "Trace":
        """The inverse of ``variants``. The last variant's bounds are left out."""
        ended = (cls((*own.steps, _end_of_variant(bounds))) for bounds, own in variants[:-1])
        return cls.joined([*ended, variants[-1][1]])

    def variants(self) -> list[tuple[UpperBounds, "Trace"]]:
        """Cuts the trace at each ``end_variant``. The last part has no bounds."""
        ends = [n for n, step in enumerate(self.steps) if step.primitive == _END_VARIANT]
        if not ends:
            return [({}, self)]
        bounds = [*(_bounds_of(self.steps[n]) for n in ends), {}]
        parts = (self.steps[a + 1 : b] for a, b in pairwise([-1, *ends, len(self.steps)]))
        return list(zip(bounds, (Trace.joined([Trace(part)]) for part in parts), strict=True))

    def replay(self, sch: "Schedule") -> Iterator[Step]:
        """Apply the steps to a schedule one by one, and yield each after it is applied."""
        known: dict[str, object] = {}
        for number, step in enumerate(self.steps, 1):
            try:
                _take_step(sch, step, number, known)
            except ScheduleError as error:
                if not step.line:
                    raise
                raise ScheduleError(f"line {step.line}: {error}") from None
            yield step

    def apply_to_schedule(self, sch: "Schedule") -> None:
        """Replay the steps, checking each. If one is refused, the schedule is left as it was."""
        with sch._all_or_nothing():
            for _ in self.replay(sch):
                pass
