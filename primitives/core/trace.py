"""The steps of a schedule as data: they replay, and print as JSON or as a schedule file."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tilewright.programs.errors import ScheduleError, unknown_name
from tilewright.programs.files import too_new

from .formulas import Formula

FORMAT_VERSION = 1
PRIMITIVES: set[str] = set()
"""The only methods that a trace may call."""


@dataclass(frozen=True)
class StepResult:
    """Stands for a handle or a sample that an earlier step gave."""

    name: str

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Step:
    primitive: str
    args: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...]
    results: Any
    """None, a :class:`Result`, or a list of them."""

    def __str__(self) -> str:
        listed = [*map(_source, self.args), *(f"{k}={_source(v)}" for k, v in self.options)]
        call = f"sch.{self.primitive}({', '.join(listed)})"
        if not self.results:
            return call
        if isinstance(self.results, StepResult):
            return f"{self.results} = {call}"
        names = ", ".join(map(repr, self.results))
        return f"{names} = {call}" if len(self.results) > 1 else f"({names},) = {call}"


def map_values(value: Any, change: Callable[[Any], Any]) -> Any:
    """Apply a function to each leaf of nested lists and dictionaries."""
    if isinstance(value, list | tuple):
        return [map_values(item, change) for item in value]
    if isinstance(value, dict):
        return {key: map_values(item, change) for key, item in value.items()}
    return change(value)


def _source(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_source, value))}]"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)


def _to_data(value: Any) -> Any:
    if isinstance(value, StepResult):
        return {"result": value.name}
    if isinstance(value, Formula):
        return {"inputs": value.inputs, "formula": value.result}
    if isinstance(value, dict):
        return {"dict": {key: _to_data(item) for key, item in value.items()}}
    return [_to_data(item) for item in value] if isinstance(value, list | tuple) else value


def _identifier(name: Any) -> str:
    if not isinstance(name, str) or not name.isidentifier():
        raise ValueError(f"{name!r} is not a name")
    return name


def _from_data(data: Any) -> Any:
    if isinstance(data, list):
        return [_from_data(item) for item in data]
    if not isinstance(data, dict):
        return data
    if "result" in data:
        return StepResult(_identifier(data["result"]))
    if "formula" in data:
        return Formula(int(data["inputs"]), data["formula"])
    return {key: _from_data(item) for key, item in data["dict"].items()}


@dataclass(frozen=True)
class Trace:
    """``str(trace)`` is a schedule file that repeats the steps."""

    steps: tuple[Step, ...] = ()

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[Step]:
        return iter(self.steps)

    def __str__(self) -> str:
        return self.as_python()

    def as_python(self) -> str:
        """A file that defines ``schedule(sch)``."""
        lines = [f"    {step}" for step in self.steps] or ["    pass"]
        return "\n".join(["def schedule(sch):", *lines, ""])

    def to_json(self) -> str:
        steps = [
            [
                s.primitive,
                _to_data(s.args),
                {k: _to_data(v) for k, v in s.options},
                _to_data(s.results),
            ]
            for s in self.steps
        ]
        return json.dumps({"version": FORMAT_VERSION, "steps": steps}, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> "Trace":
        try:
            data = json.loads(text)
            if data["version"] > FORMAT_VERSION:
                raise ScheduleError(too_new("the trace", data["version"], FORMAT_VERSION))
            steps = tuple(
                Step(
                    _identifier(primitive),
                    tuple(_from_data(list(args))),
                    tuple((_identifier(k), _from_data(v)) for k, v in options.items()),
                    _from_data(results),
                )
                for primitive, args, options, results in data["steps"]
            )
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise ScheduleError(f"this is not a trace: {type(error).__name__}: {error}.") from None
        return cls(steps)

    def renamed(self, names: Mapping[str, str]) -> "Trace":
        """The trace for a program that differs in the names of its blocks and buffers alone."""

        def rename(value: Any) -> Any:
            # Primitives name what they make by adding a suffix, as in "dot_update".
            stems = [n for n in names if isinstance(value, str) and f"{value}_".startswith(f"{n}_")]
            stem = max(stems, key=len, default=None)
            return value if stem is None else names[stem] + value[len(stem) :]

        return Trace(tuple(replace(s, args=tuple(map_values(s.args, rename))) for s in self.steps))

    def replay(self, sch: Any) -> Iterator[Step]:
        """Apply the steps to a schedule one by one, giving each after it is applied."""
        known: dict[str, Any] = {}

        def resolve(value: Any) -> Any:
            if isinstance(value, StepResult) and value.name not in known:
                raise ScheduleError(f"the trace uses {value} before any step gives it.")
            return known[value.name] if isinstance(value, StepResult) else value

        for number, step in enumerate(self.steps, 1):
            if step.primitive not in PRIMITIVES:
                raise ScheduleError(unknown_name("primitive", step.primitive, sorted(PRIMITIVES)))
            args, options = map_values([step.args, dict(step.options)], resolve)
            given = getattr(sch, step.primitive)(*args, **options)
            wanted, got = (x if isinstance(x, list) else [x] for x in (step.results, given))
            if len(wanted) != len(got):
                raise ScheduleError(
                    f"step {number}, `{step}`, gives {len(got)} results on this program, "
                    f"where the trace expects {len(wanted)}."
                )
            known.update(
                {n.name: g for n, g in zip(wanted, got, strict=True) if isinstance(n, StepResult)}
            )
            yield step

    def apply_to_schedule(self, sch: Any) -> None:
        """Replay the steps, checking each. If one is refused, the schedule is left as it was."""
        with sch._all_or_nothing():
            for _ in self.replay(sch):
                pass
