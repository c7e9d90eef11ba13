"""Reading a sweep file, and checking all of it before anything runs."""

import hashlib
import itertools
import math
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tilewright.primitives.schedule_files import load_schedule
from tilewright.programs.catalogue import workloads
from tilewright.programs.catalogue.library_calls import LIBRARIES
from tilewright.programs.errors import Error, unknown_name
from tilewright.programs.files import cause_of
from tilewright.programs.frontends.loading import is_file_name, load
from tilewright.programs.frontends.user_scripts import read_script
from tilewright.programs.limits import MOST_SOURCE_BYTES, MOST_SWEEP_POINTS
from tilewright.programs.program import Program
from tilewright.targets import registry
from tilewright.targets.base import Target

from ..search.tuning_run import Budget
from .baselines import load_baseline

_SHARED = ("targets", "baselines", "seconds", "trials", "seed", "timeout")
_OF_THE_FILE = ("db", "programs", *_SHARED)
_OF_A_PROGRAM = ("program", "entry", "grid", "shapes", "schedules", *_SHARED)
_DEFAULT_TIMEOUT = 3600
_MOST_SECONDS = 1e6
TUNED, PREDICTED = "tuned", "predicted"


@dataclass(frozen=True)
class Point:
    label: str
    """The program with its options, as in ``matmul:m=64``."""
    program: Program
    workload: str | None
    options: dict[str, Any]
    target: str
    machine: str
    threads: int
    """What the libraries get too."""
    schedule: str
    """``tuned``, ``predicted``, or a file's name."""
    baselines: tuple[str, ...]
    folder: Path
    trials: int | None
    seconds: float | None
    seed: int
    timeout: float

    def key(self, versions: Mapping[str, str]) -> str:
        """A result on record serves only while all that it depends on is the same."""
        named = (self.schedule, *self.baselines)
        files = [read_script(self.folder / n) for n in named if is_file_name(n)]
        facts = self.label, self.program.key, self.target, self.machine, named, files, versions
        budget = self.trials, self.seconds, self.seed
        return hashlib.sha256(repr((facts, budget)).encode()).hexdigest()


@dataclass(frozen=True)
class Sweep:
    name: str
    db: Path | None
    points: list[Point]


@contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise type(error)(f"{place}: {error}") from None


def _table(data: Any, what: str, keys: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(data, dict):
        raise Error(f"{what} must be a table, not {data!r}.")
    table: dict[str, Any] = {}
    for key, value in data.items():
        if key.lower() not in keys:
            raise Error(unknown_name("key", key, keys))
        if key.lower() in table:
            raise Error(f"{key.lower()} is given twice.")
        table[key.lower()] = value
    return table


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _text(value: Any, what: str) -> str:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise Error(f"{what} must be a text, not {value!r}.")
    return value.strip()


def _number(table: Mapping[str, Any], key: str, kinds: tuple[type, ...], most: float) -> Any:
    value = table.get(key)
    if value is not None and not (type(value) in kinds and 0 <= value <= most):
        noun = "a number" if float in kinds else "an integer"
        raise Error(f"{key} must be {noun} from 0 to {most:,.0f}, not {value!r}.")
    return value


class _Entry:
    """One of the file's programs, with the file's settings where it has none of its own."""

    def __init__(self, data: Any, shared: Mapping[str, Any]) -> None:
        own = _table(data, "each of programs", _OF_A_PROGRAM)
        if own.keys() & {"seconds", "trials"}:
            shared = {key: v for key, v in shared.items() if key not in ("seconds", "trials")}
        table = {"targets": "cpu", **shared, **own}
        self.source = _text(table.get("program"), "program")
        self.entry = _text(table["entry"], "entry") if "entry" in table else None
        self.targets, self.baselines, self.schedules = (
            [_text(item, f"each of {key}") for item in _listed(table.get(key, []))]
            for key in ("targets", "baselines", "schedules")
        )
        self.trials = _number(table, "trials", (int,), 1e9)
        self.seconds = _number(table, "seconds", (int, float), _MOST_SECONDS)
        self.seed = _number(table, "seed", (int,), 2**32) or 0
        self.timeout = _number(table, "timeout", (int, float), _MOST_SECONDS) or _DEFAULT_TIMEOUT
        self.shapes, grid = _listed(table.get("shapes", {})), table.get("grid", {})
        for options in (grid, *self.shapes):
            if not isinstance(options, dict):
                raise Error(f"grid, and each of shapes, must be a table, not {options!r}.")
        self.grid = {name: _listed(values) for name, values in grid.items()}
        for name, values in {"targets": self.targets, "shapes": self.shapes, **self.grid}.items():
            if not values:
                raise Error(f"{name} is an empty list, so there would be no points.")

    @property
    def count(self) -> int:
        lists = self.shapes, *self.grid.values(), self.targets, [TUNED, *self.schedules]
        return math.prod(map(len, lists))

    def _options(self) -> Iterator[dict[str, Any]]:
        for shape, *values in itertools.product(self.shapes, *self.grid.values()):
            for name in shape.keys() & self.grid.keys():
                raise Error(f"{name} is in both grid and shapes.")
            options = {**shape, **dict(zip(self.grid, values, strict=True))}
            for name, value in options.items():
                if type(value) is not int and not (isinstance(value, str) and value.isalnum()):
                    raise Error(f"{name} must be a size or a type's name, not {value!r}.")
            yield options

    def programs(self, folder: Path) -> Iterator[tuple[str, Program, str | None, dict[str, Any]]]:
        is_file = is_file_name(self.source)
        if self.entry and not is_file:
            raise Error("entry chooses among the functions of a file, and this is a workload.")
        general = load(folder / self.source, self.entry) if is_file else None
        for options in self._options():
            listed = ",".join(f"{name}={value}" for name, value in options.items())
            head = self.source + f":{self.entry}" * bool(self.entry)
            label = f"{head}{',' if ':' in head else ':'}{listed}" if listed else head
            with _within(label):
                if general is None:
                    name, given = workloads.parsed_spec(label)
                    yield workloads.spec_of(name, given), workloads.from_spec(label), name, given
                    continue
                program = general.specialize(**options) if options else general
                if program.sizes:
                    raise Error(f"give {', '.join(program.sizes)} values in grid or shapes.")
                yield label, program, None, options

    def points(self, folder: Path, targets: dict[str, Target]) -> Iterator[Point]:
        for text in self.targets:
            targets[text] = targets.get(text) or registry.target(text)
            targets[text].check_runnable()
        for name in self.schedules:
            if not is_file_name(name):
                raise Error(f"a schedule is a file such as tiled.py, not {name!r}.")
            load_schedule(folder / name)
        baselines = tuple(_baseline(name, folder) for name in self.baselines)
        is_tuned = 0 not in (self.trials, self.seconds)
        seconds = Budget(self.trials, self.seconds).seconds if is_tuned else math.inf
        for facts, text in itertools.product(self.programs(folder), self.targets):
            (label, program, workload, options), target = facts, targets[text]
            point = Point(
                label=label,
                program=program,
                workload=workload,
                options=options,
                target=text,
                machine=target.machine,
                threads=target.host_threads,
                schedule=PREDICTED,
                baselines=baselines,
                folder=folder,
                trials=None,
                seconds=None,
                seed=self.seed,
                timeout=self.timeout,
            )
            limit = None if seconds == math.inf else seconds
            yield (
                replace(point, schedule=TUNED, trials=self.trials, seconds=limit)
                if is_tuned
                else point
            )
            yield from (replace(point, schedule=name) for name in self.schedules)


def _baseline(name: str, folder: Path) -> str:
    if is_file_name(name):
        load_baseline(folder / name)
        return name
    if name.lower() not in LIBRARIES:
        raise Error(f"{unknown_name('baseline', name, LIBRARIES)} Or name a Python file.")
    if find_spec(name.lower()) is None:
        raise Error(f"the baseline {name.lower()} is not installed.")
    return name.lower()


def read_sweep(path: Path) -> Sweep:
    try:
        if (size := path.stat().st_size) > MOST_SOURCE_BYTES:
            raise ValueError(f"it has {size:,} bytes; the limit is {MOST_SOURCE_BYTES:,}")
        data = tomllib.loads(path.read_text("utf-8-sig"))
    except RecursionError:
        raise Error(f"{path} is nested too deeply.") from None
    except (OSError, ValueError) as error:
        raise Error(f"{path} cannot be read: {cause_of(error)}.") from None
    with _within(str(path)):
        table, entries, points = _table(data, "a sweep", _OF_THE_FILE), [], list[Point]()
        if not table.get("programs"):
            raise Error("it has no programs. Add a [[programs]] table.")
        for number, entry in enumerate(_listed(table["programs"]), 1):
            with _within(f"program {number}"):
                entries.append(_Entry(entry, {k: table[k] for k in _SHARED if k in table}))
        if (count := sum(entry.count for entry in entries)) > MOST_SWEEP_POINTS:
            raise Error(f"it has {count:,} points; the limit is {MOST_SWEEP_POINTS:,}.")
        folder, targets = path.absolute().parent, dict[str, Target]()
        for number, entry in enumerate(entries, 1):
            with _within(f"program {number}"):
                points += entry.points(folder, targets)
        seen = set()
        for name in ((point.label, point.target, point.schedule) for point in points):
            if name in seen:
                raise Error("{} on {}, {}, is listed twice.".format(*name))
            seen.add(name)
        db = folder / Path(_text(table["db"], "db")).expanduser() if "db" in table else None
    return Sweep(path.stem, db, points)
