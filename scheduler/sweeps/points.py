"""Reading a sweep file into points, and checking all of it before anything runs."""

import hashlib
import itertools
import math
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.primitives.schedule_files import load_schedule
from tilewright.programs.catalogue import workloads
from tilewright.programs.catalogue.library_calls import LIBRARIES
from tilewright.programs.errors import Error, unknown_name
from tilewright.programs.files import JsonObject, cause_of
from tilewright.programs.frontends.loading import is_file_name, load
from tilewright.programs.frontends.user_scripts import read_script
from tilewright.programs.limits import MAX_SOURCE_BYTES, MAX_SWEEP_POINTS
from tilewright.programs.program import Program
from tilewright.programs.size_ranges.values import parse_values
from tilewright.targets import registry
from tilewright.targets.base import Target

from ..compiling import with_sizes
from ..search.budget import Budget
from .baselines import load_baseline

_SHARED_KEYS = ("targets", "baselines", "seconds", "trials", "seed", "timeout")
"""The settings that the file gives to all programs, and that each program may override."""
_FILE_KEYS = ("db", "programs", *_SHARED_KEYS)
_PROGRAM_KEYS = ("program", "entry", "grid", "shapes", "sizes", "schedules", *_SHARED_KEYS)
_DEFAULT_TIMEOUT = 3600
_MAX_SECONDS = 1e6
_TIMED_SIZES = 10
TUNED, PREDICTED = "tuned", "predicted"


@dataclass(frozen=True)
class Point:
    """One measurement of a sweep: a program at one shape, on one target, with one schedule."""

    label: str
    """The program with its options, as in ``matmul:m=64``."""
    program: Program
    workload: str | None
    """The program's name in the catalogue, or None if it comes from a file."""
    options: JsonObject
    target: str
    machine: str
    threads: int
    """The number of host threads that the baselines may use."""
    schedule: str
    """``tuned``, ``predicted``, or a file's name."""
    baselines: tuple[str, ...]
    folder: Path
    """The sweep file's folder, which the names of schedule and baseline files are relative to."""
    trials: int | None
    seconds: float | None
    seed: int
    timeout: float
    """The seconds that the point may take beyond its budget."""
    sizes: dict[str, int] = field(default_factory=dict)
    """For a program with a range of sizes, those at which this point times its kernel."""

    def key(self, versions: Mapping[str, str]) -> str:
        """Returns a digest of all that the result depends on. A stored result is found by it."""
        named = (self.schedule, *self.baselines)
        files = [read_script(self.folder / n) for n in named if is_file_name(n)]
        facts = self.label, self.program.key, self.target, self.machine, named, files, versions
        budget = self.trials, self.seconds, self.seed
        return hashlib.sha256(repr((facts, budget)).encode()).hexdigest()


@dataclass(frozen=True)
class Sweep:
    """A sweep file that has been read and checked."""

    name: str
    db: Path | None
    points: list[Point]


@contextmanager
def _errors_at(place: str) -> Iterator[None]:
    """Prefixes any error with the place in the sweep file where it arose."""
    try:
        yield
    except Error as error:
        raise type(error)(f"{place}: {error}") from None


def _table(data: object, what: str, keys: tuple[str, ...]) -> JsonObject:
    """Checks that a TOML value is a table with only these keys, and returns it in lower case."""
    if not isinstance(data, dict):
        raise Error(f"{what} must be a table, not {data!r}.")
    table: JsonObject = {}
    for key, value in data.items():
        if key.lower() not in keys:
            raise Error(unknown_name("key", key, keys))
        if key.lower() in table:
            raise Error(f"{key.lower()} is given twice.")
        table[key.lower()] = value
    return table


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _text(value: object, what: str) -> str:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise Error(f"{what} must be a non-empty string, not {value!r}.")
    return value.strip()


def _number(table: JsonObject, key: str, kinds: tuple[type, ...], limit: float) -> Any:
    """Returns an optional setting, after checking its type and that it is from 0 to ``limit``."""
    value = table.get(key)
    if value is not None and not (type(value) in kinds and 0 <= value <= limit):
        noun = "a number" if float in kinds else "an integer"
        raise Error(f"{key} must be {noun} from 0 to {limit:,.0f}, not {value!r}.")
    return value


class _ProgramEntry:
    """One ``[[programs]]`` table, with the file's settings wherever it has none of its own."""

    def __init__(self, data: object, shared: JsonObject) -> None:
        own = _table(data, "each of programs", _PROGRAM_KEYS)
        if own.keys() & {"seconds", "trials"}:
            shared = {key: v for key, v in shared.items() if key not in ("seconds", "trials")}
        table = {"targets": "cpu", **shared, **own}
        self.source = _text(table.get("program"), "program")
        self.entry = _text(table["entry"], "entry") if "entry" in table else None
        self.targets, self.baselines, self.schedules = (
            [_text(item, f"each of {key}") for item in _as_list(table.get(key, []))]
            for key in ("targets", "baselines", "schedules")
        )
        self.trials = _number(table, "trials", (int,), 1e9)
        self.seconds = _number(table, "seconds", (int, float), _MAX_SECONDS)
        self.seed = _number(table, "seed", (int,), 2**32) or 0
        self.timeout = _number(table, "timeout", (int, float), _MAX_SECONDS) or _DEFAULT_TIMEOUT
        self.shapes, grid = _as_list(table.get("shapes", {})), table.get("grid", {})
        for options in (grid, *self.shapes):
            if not isinstance(options, dict):
                raise Error(f"grid, and each of shapes, must be a table, not {options!r}.")
        if not isinstance(sizes := table.get("sizes", {}), dict):
            raise Error(f'sizes must be a table such as {{ n = "1:512" }}, not {sizes!r}.')
        self.sizes = {k: parse_values(k, v) if isinstance(v, str) else v for k, v in sizes.items()}
        self.grid = {name: _as_list(values) for name, values in grid.items()}
        for name, values in {"targets": self.targets, "shapes": self.shapes, **self.grid}.items():
            if not values:
                raise Error(f"{name} is an empty list, so there would be no points.")

    @property
    def count(self) -> int:
        """The number of its points, which is known without loading any program."""
        lists = self.shapes, *self.grid.values(), self.targets, [TUNED, *self.schedules]
        return math.prod(map(len, lists)) * (_TIMED_SIZES if self.sizes else 1)

    def _options(self) -> Iterator[JsonObject]:
        """Yields each of the shapes with each combination of the grid."""
        for shape, *values in itertools.product(self.shapes, *self.grid.values()):
            for name in shape.keys() & self.grid.keys():
                raise Error(f"{name} is in both grid and shapes.")
            options = {**shape, **dict(zip(self.grid, values, strict=True))}
            for name, value in options.items():
                if type(value) is not int and not (isinstance(value, str) and value.isalnum()):
                    raise Error(f"{name} must be a size or a type's name, not {value!r}.")
            yield options

    def programs(self, folder: Path) -> Iterator[tuple[str, Program, str | None, JsonObject]]:
        """Yields the label, program, workload name and options of each shape."""
        is_file = is_file_name(self.source)
        if self.entry and not is_file:
            raise Error("entry chooses among the functions of a file, and this is a workload.")
        generic = load(folder / self.source, self.entry) if is_file else None
        for options in self._options():
            listed = ",".join(f"{name}={value}" for name, value in options.items())
            head = self.source + f":{self.entry}" * bool(self.entry)
            label = f"{head}{',' if ':' in head else ':'}{listed}" if listed else head
            with _errors_at(label):
                if generic is None:
                    name, given = workloads.parsed_spec(label)
                    program = workloads.from_spec(label, self.sizes)
                    yield workloads.spec_of(name, given), program, name, given
                else:
                    program = generic.specialize(**options) if options else generic
                    if missing := [name for name in program.sizes if name not in self.sizes]:
                        raise Error(f"give {', '.join(missing)} values in grid, shapes or sizes.")
                    yield label, program, None, options

    def points(self, folder: Path, targets: dict[str, Target]) -> Iterator[Point]:
        """Yields its points. ``targets`` caches the targets by their text, across all entries."""
        for text in self.targets:
            targets[text] = targets.get(text) or registry.target(text)
            targets[text].check_runnable()
        for name in self.schedules:
            if not is_file_name(name):
                raise Error(f"a schedule is a file such as tiled.py, not {name!r}.")
            load_schedule(folder / name)
        baselines = tuple(_checked_baseline(name, folder) for name in self.baselines)
        is_tuned = 0 not in (self.trials, self.seconds)
        seconds = Budget(self.trials, self.seconds).seconds if is_tuned else math.inf
        for variant, text in itertools.product(self.programs(folder), self.targets):
            (label, program, workload, options), target = variant, targets[text]
            with _errors_at(label):
                program = with_sizes(program, self.sizes, target) if self.sizes else program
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
            tuned = replace(point, schedule=TUNED, trials=self.trials, seconds=limit)
            yield from _over_sizes(tuned if is_tuned else point)
            for name in self.schedules:
                yield from _over_sizes(replace(point, schedule=name))


def _over_sizes(point: Point) -> Iterator[Point]:
    """Yields a point for each of a few sizes in a range. The first tunes the kernel for all."""
    if not (wanted := point.program.size_range):
        yield point
        return
    grid = [sizes for sizes, _ in point.program.points]
    places = np.linspace(0, len(grid) - 1, min(_TIMED_SIZES, len(grid))).round()
    for number, sizes in enumerate(grid[int(place)] for place in places):
        listed = ",".join(f"{k}={v} of {wanted[k].text}" for k, v in sizes.items())
        label = f"{point.label}{',' if ':' in point.label else ':'}{listed}"
        own = replace(point, label=label, options=point.options | sizes, sizes=sizes)
        yield replace(own, trials=None, seconds=0) if number and own.schedule == TUNED else own


def _checked_baseline(name: str, folder: Path) -> str:
    """Checks that a baseline can be used, and returns its name in its usual spelling."""
    if is_file_name(name):
        load_baseline(folder / name)
        return name
    if name.lower() not in LIBRARIES:
        raise Error(f"{unknown_name('baseline', name, LIBRARIES)} Or name a Python file.")
    if find_spec(name.lower()) is None:
        raise Error(f"the baseline {name.lower()} is not installed.")
    return name.lower()


def read_sweep(path: Path) -> Sweep:
    """Reads a sweep file and expands it into points. A mistake anywhere in it raises ``Error``."""
    try:
        if (size := path.stat().st_size) > MAX_SOURCE_BYTES:
            raise ValueError(f"it has {size:,} bytes; the limit is {MAX_SOURCE_BYTES:,}")
        data = tomllib.loads(path.read_text("utf-8-sig"))
    except RecursionError:
        raise Error(f"{path} is nested too deeply.") from None
    except (OSError, ValueError) as error:
        raise Error(f"{path} cannot be read: {cause_of(error)}.") from None
    with _errors_at(str(path)):
        table, entries, points = _table(data, "a sweep", _FILE_KEYS), [], list[Point]()
        if not table.get("programs"):
            raise Error("it has no programs. Add a [[programs]] table.")
        for number, entry in enumerate(_as_list(table["programs"]), 1):
            with _errors_at(f"program {number}"):
                entries.append(
                    _ProgramEntry(entry, {k: table[k] for k in _SHARED_KEYS if k in table})
                )
        if (count := sum(entry.count for entry in entries)) > MAX_SWEEP_POINTS:
            raise Error(f"it has {count:,} points; the limit is {MAX_SWEEP_POINTS:,}.")
        folder, targets = path.absolute().parent, dict[str, Target]()
        for number, entry in enumerate(entries, 1):
            with _errors_at(f"program {number}"):
                points += entry.points(folder, targets)
        seen = set()
        for name in ((point.label, point.target, point.schedule) for point in points):
            if name in seen:
                raise Error("{} on {}, {}, is listed twice.".format(*name))
            seen.add(name)
        db = folder / Path(_text(table["db"], "db")).expanduser() if "db" in table else None
    return Sweep(path.stem, db, points)
