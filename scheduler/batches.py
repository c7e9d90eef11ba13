"""``tw.write_batch`` and ``tw.read_batch``: tuning a Vulkan device that cannot run the compiler.

A batch is a folder of compiled candidates, with test data and a small runner. The user runs it on
the device and brings it back, and its timings then enter the database as ordinary trials.
"""

import json
import math
import uuid
from collections import Counter
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from types import MappingProxyType
from typing import Any, get_args

import numpy as np

from tilewright.primitives.core.trace import Trace
from tilewright.primitives.schedule import scheduled_func
from tilewright.programs.dtypes import Array
from tilewright.programs.encodings import MemorySpaceHook
from tilewright.programs.errors import Error, ProgramError, ScheduleError, TargetError
from tilewright.programs.files import FileName, JsonObject, read_json
from tilewright.programs.frontends.loading import ProgramLike, load
from tilewright.programs.program import Program
from tilewright.programs.reference.checking import Reference
from tilewright.programs.signature import Inputs
from tilewright.targets import registry
from tilewright.targets.base import Target
from tilewright.targets.spirv.runtime.batch_runner import BATCH, DATA, FORMAT_VERSION, RESULTS
from tilewright.targets.spirv.target import VulkanTarget

from .compiling import with_memory_spaces
from .measuring.outcome import Outcome, Status
from .records.trials import Records
from .search.budget import Budget
from .search.evolution import EvolutionarySearch
from .spaces.target_rules import space_for

_RUNTIME_MODULES = {
    "programs": "dlpack dtypes errors files limits signature sizes",
    "targets.runtime": "kernel manifest",
    "targets.spirv": "profile",
    "targets.spirv.codegen": "disassembly opcodes",
    "targets.spirv.runtime": (
        "arrays batch_runner dispatch_plan driver handles kernel pipeline_cache pipelines "
        "runner work_queue"
    ),
}
"""The modules that are copied into a batch, by package. They may import only one another."""
_MAIN_SCRIPT = """from pathlib import Path

from runtime.targets.spirv.runtime.batch_runner import main

main(Path(__file__).parent)
"""


def copy_runtime(folder: Path, more: Mapping[str, str] = MappingProxyType({})) -> None:
    """Copies the modules that run Vulkan kernels, and some ``more``, as the package ``runtime``."""
    for package, modules in (*_RUNTIME_MODULES.items(), *more.items()):
        copies = folder.joinpath("runtime", *package.split("."))
        copies.mkdir(parents=True, exist_ok=True)
        for module in modules.split():
            source = (files(f"tilewright.{package}") / f"{module}.py").read_bytes()
            (copies / f"{module}.py").write_bytes(
                source.replace(b"from tilewright.", b"from runtime.")
            )


def _write_runner(folder: Path, reference: Reference) -> None:
    """Adds what ``python FOLDER`` needs: the runtime, the inputs and the bounds on each result."""
    copy_runtime(folder)
    (folder / "__main__.py").write_text(_MAIN_SCRIPT)
    arrays: dict[str, Array] = {}
    for n, (argument, value) in enumerate(
        zip(reference.arguments, reference.guarded_arguments().values, strict=True)
    ):
        arrays[f"value{n}"] = reference.inputs.get(argument.name, value)
        if argument.is_written:
            limits = reference.limits(argument.name)
            arrays |= {
                f"{key}{n}": x for key, x in zip(("low", "high", "free"), limits, strict=True)
            }
    # The arrays are saved as bytes, because NumPy's file format has no bfloat16.
    raw: dict[str, Any] = {key: np.ravel(array).view(np.uint8) for key, array in arrays.items()}
    np.savez(folder / DATA, **raw)


def write_candidates(
    program: Program, target: VulkanTarget, path: Path, count: int, db: FileName | None, seed: int
) -> int:
    """Writes up to ``count`` candidates that are not on record yet, and returns how many.

    The folder lacks the runner and the test data, which :func:`write_batch` adds.
    """
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise Error(f"{path} is not an empty folder. Its timings might be lost, so name a new one.")
    space = space_for(program, target)
    search, candidates = EvolutionarySearch(space, seed), list[JsonObject]()
    with Records(db, program, target.machine, writes=False) as records:
        for trial in records.trials_of_space(target.kind, records.count()):
            if (known := space.vector_of(trial.decisions)) is not None:
                search.observe(known, trial.outcome.latency)
    last_error: Error = TargetError(f"every candidate for {program.name} is on record already.")
    for vector in search.propose(count):
        try:
            sch = space.build(vector)
            plan = target.plan(program, scheduled_func(sch))
        except (ScheduleError, TargetError) as error:
            last_error = error
            continue
        plan.write(path / str(len(candidates)), is_checked=False)
        candidates.append({"trace": sch.trace.to_json(), "decisions": space.decisions(vector)})
    if not candidates:
        raise last_error
    batch = {"format": "tilewright batch", "version": FORMAT_VERSION, "id": uuid.uuid4().hex}
    batch |= {"program": program.key, "names": program.names, "machine": target.machine}
    (path / BATCH).write_text(json.dumps({**batch, "candidates": candidates}, indent=1))
    return len(candidates)


def write_batch(
    program: ProgramLike,
    target: str | Target,
    folder: FileName,
    *,
    trials: int = 32,
    db: FileName | None = None,
    seed: int = 0,
    inputs: Inputs | None = None,
    tolerance: float | None = None,
    memory_space: MemorySpaceHook | None = None,
) -> int:
    """Writes the next candidates for a remote Vulkan device to a folder, with a runner.

    Run ``python FOLDER`` on the device, and bring the folder back to :func:`read_batch`.

    Args:
        program: A ``Program`` with concrete sizes, or anything that ``tw.load`` takes.
        target: A Vulkan target that names the device, as in
            ``"vulkan:profile=mobile,remote=phone"``.
        folder: Where to write the batch. It must be empty, or not exist yet.
        trials: The most candidates to write.
        db: The tuning database, by default the one in your cache folder. The search learns from the
            batches that were read into it before.
        seed: Seeds the search's random choices.
        inputs: The data to check and time with, by name or in order. The default is random data.
        tolerance: Lets a float result be off by ``tolerance * (1 + abs(value))``, instead of by the
            computed bound on its rounding error.
        memory_space: A function of ``(shape, dtype, encoding)`` that returns a buffer's memory
            space, or None for the default.

    Returns:
        The number of candidates written. Those that do not compile are left out.
    """
    program = with_memory_spaces(load(program), memory_space)
    target, path = registry.target(target), Path(folder)
    if not isinstance(target, VulkanTarget) or target.remote is None:
        raise TargetError("a batch needs a named device, as in vulkan:profile=mobile,remote=phone.")
    if program.sizes:
        raise ProgramError("tuning needs concrete sizes. Use program.specialize(...).")
    if program.constant_names:
        raise ProgramError("a batch cannot hold constants. Use program.without_constants().")
    reference = Reference(program, inputs, tolerance)
    try:
        count = write_candidates(program, target, path, int(Budget(trials, None).trials), db, seed)
        _write_runner(path, reference)
    except OSError as error:
        raise Error(f"{path} cannot be written: {error.strerror}.") from None
    return count


def _parse_outcome(entry: JsonObject) -> Outcome:
    """Returns the outcome in one entry of a batch's results, or raises ``ValueError``."""
    outcome = Outcome(entry["status"], entry.get("latency"), str(entry["message"]))
    is_timed = outcome.latency is not None and 0 < outcome.latency < math.inf
    if outcome.status not in get_args(Status) or is_timed != (outcome.status == "ok"):
        raise ValueError(f"{entry} is not a valid outcome")
    return outcome


def read_batch(
    program: ProgramLike,
    folder: FileName,
    *,
    db: FileName | None = None,
    memory_space: MemorySpaceHook | None = None,
) -> dict[str, int]:
    """Records the outcomes of a batch that has been run on its device.

    Args:
        program: The program that was passed to :func:`write_batch`.
        folder: The batch's folder, brought back with the results in it.
        db: The tuning database to add the trials to, by default the one in your cache folder.
        memory_space: The function that was passed to :func:`write_batch`, if any.

    Returns:
        The number of trials by status: ``ok``, ``compile``, ``crash``, ``timeout`` or ``wrong``.
    """
    program, path = with_memory_spaces(load(program), memory_space), Path(folder)
    batch = read_json(path / BATCH, "tilewright batch", FORMAT_VERSION)
    if not (path / RESULTS).exists():
        raise Error(f"{path} has no results yet. Run `python {path}` on the device.")
    results = read_json(path / RESULTS, "tilewright results", FORMAT_VERSION)
    try:
        if (batch["program"], batch["names"]) != (program.key, program.names):
            raise Error(f"the batch in {path} was written for another program.")
        if results["batch"] != batch["id"]:
            raise Error(f"{path / RESULTS} belongs to another batch.")
        pairs = zip(batch["candidates"], results["outcomes"], strict=False)
        trials = [
            (Trace.from_json(c["trace"]), dict(c["decisions"]), _parse_outcome(o)) for c, o in pairs
        ]
        machine = str(batch["machine"])
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise Error(f"the batch in {path} is damaged: {error}.") from None
    with Records(db, program, machine, writes=True) as records:
        for trace, decisions, outcome in trials:
            records.add(trace, VulkanTarget.kind, decisions, outcome)
    return dict(Counter(outcome.status for *_, outcome in trials))
