"""The commands that need TVM. Each returns the text to print."""

import json
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.cost_model.cpu.pretrained import PretrainedModel
from tilewright.cost_model.gpu.pretrained import GpuModel
from tilewright.primitives.schedule_files import schedule_from_file
from tilewright.programs.catalogue import workloads
from tilewright.programs.errors import ProgramError, TargetError
from tilewright.programs.frontends.loading import is_file_name, load
from tilewright.programs.program import Program
from tilewright.programs.size_ranges.values import parse_values
from tilewright.scheduler import compiling, explaining, tuning
from tilewright.scheduler.building.checks import Check
from tilewright.scheduler.building.provenance import provenance_of
from tilewright.scheduler.measuring import timing
from tilewright.scheduler.search import training
from tilewright.scheduler.search.training import TrialSet
from tilewright.scheduler.spaces.cpu import model_files
from tilewright.scheduler.spaces.gpu import model_files as gpu_files
from tilewright.scheduler.spaces.gpu.space import hardware_of
from tilewright.scheduler.sweeps import running
from tilewright.scheduler.sweeps.points import read_sweep
from tilewright.targets import registry
from tilewright.targets.base import Target
from tilewright.targets.mpi.runtime.transport import Channel, load_mpi
from tilewright.targets.runtime.kernel import Kernel
from tilewright.targets.spirv.target import VulkanTarget


def _sizes(options: Namespace) -> dict[str, range | list[int]]:
    sizes: dict[str, range | list[int]] = {}
    for item in options.sizes:
        name, equals, text = (part.strip() for part in item.partition("="))
        if not equals or name in sizes:
            problem = "is given twice" if equals else "should have the form n=1:512"
            raise ProgramError(f"--size {name} {problem}.")
        sizes[name] = parse_values(name, text)
    return sizes


def _load_program(options: Namespace) -> Program:
    """Loads the file or the workload that the ``PROGRAM`` argument names."""
    spec = options.program
    if is_file_name(spec) or Path(spec.partition(":")[0]).is_file():
        return load(spec, options.entry)
    if options.entry is not None:
        raise ProgramError("--entry chooses among the functions of a file, and this is a workload.")
    return workloads.from_spec(spec, _sizes(options))


def _compiled(program: Program, target: Target, options: Namespace, check: bool) -> Kernel:
    """Compiles the schedule from ``--schedule`` if there is one, and otherwise the program."""
    source = program if options.schedule is None else schedule_from_file(options.schedule, program)
    more = {"db": options.db, "algebra": options.algebra, "sizes": _sizes(options) or None}
    return compiling.compile(source, target, check=check, **more)


def _latencies(target: Target, kernel: Kernel) -> tuple[list[float], dict[str, int]]:
    """Times a kernel, and then NumPy if the program is a matrix product. Also returns the sizes."""
    provenance = provenance_of(kernel)
    check = Check(program := provenance.program, {}, None, in_parts=True)

    def on_shards() -> float | None:
        sharded = replace(check, rank_memory=target.rank_memory)
        if not sharded.is_by_regions:
            return None
        return sum(explaining.seconds_by_group(provenance, target, sharded.reference).values())

    if (latency := target.run_on_lead(on_shards)) is not None:
        return [latency], {}
    values, sizes = check.reference.guarded_arguments().values, check.reference.sizes
    inputs = [v for v, a in zip(values, program.arguments, strict=True) if a.role != "output"]
    is_matmul = workloads.is_matmul(program.specialize(**sizes) if program.sizes else program)
    calls = [target.prepare_call(kernel, program.passed(values), allocates=is_matmul)]
    return timing.median_turns(calls + [lambda: np.matmul(*inputs)] * is_matmul), sizes


def _timed(target: Target, kernel: Kernel, as_json: bool, **more: Any) -> str:
    """Times a kernel and formats the result. ``more`` has the further fields of ``tune``."""
    (latency, *numpy_latency), timed_at = _latencies(target, kernel)
    operations = (program := provenance_of(kernel).program).operations_at(timed_at)
    if as_json:
        where = {"program": program.name, "target": target.spec, "machine": target.machine}
        status = {"checked": kernel.is_checked, "origin": kernel.origin}
        speed = {**status, "latency": latency, "gflops": operations / latency / 1e9}
        return json.dumps(
            {**where, **speed, "numpy_latency": next(iter(numpy_latency), None), **more}
        )

    def speed_of(name: str, seconds: float) -> str:
        speed = operations / seconds / 1e9
        return f"{name:<11}{timing.format_seconds(seconds):>10}{speed:>9.1f} GFLOP/s"

    sizes = "".join(f", {name}={size}" for name, size in timed_at.items())
    lines = [f"{program.name}{sizes} on {target.machine}", speed_of("tilewright", latency)]
    for seconds in numpy_latency:
        lines[-1] += f"   {seconds / latency:.2f} times NumPy's speed"
        lines.append(speed_of("numpy", seconds))
    if "trials" in more:
        failed = "".join(f", {count} {status}" for status, count in more["failures"].items())
        lines.append(f"{more['trials']} trials{failed}.")
    state = "Checked" if kernel.is_checked else "Not checked"
    return "\n".join(
        [*lines, f"Schedule: {kernel.origin}.", f"{state} against the unscheduled program."]
    )


def _tune(program: Program, target: Target, options: Namespace) -> str:
    budget = {"trials": options.trials, "seconds": options.seconds, "seed": options.seed}
    more = {"db": options.db, "space": options.schedule, "executor": vars(options).get("executor")}
    more |= {"algebra": options.algebra, "sizes": _sizes(options) or None}
    result = tuning.tune(program, target, **budget, **more)
    counts = {"trials": result.trials, "failures": result.failures}
    schedule = str(provenance_of(result.kernel).trace)
    return _timed(target, result.kernel, options.json, **counts, schedule=schedule)


def _run(program: Program, target: Target, options: Namespace) -> str:
    target.check_runnable()
    return _timed(target, _compiled(program, target, options, check=True), options.json)


def _show(program: Program, target: Target, options: Namespace) -> str:
    return _compiled(program, target, options, check=False).source(options.form)


def _explain(program: Program, target: Target, options: Namespace) -> str:
    kernel = _compiled(program, target, options, check=target.runs_here)
    explanation = explaining.explain(kernel, db=options.db)
    return explanation.to_json() if options.json else str(explanation)


def _export(program: Program, target: Target, options: Namespace) -> str:
    kernel = _compiled(program, target, options, check=target.runs_here)
    kernel.export(options.folder, name=options.name)
    state = "checked" if kernel.is_checked else "unchecked, since nothing here can run it"
    return f"Wrote {program.name} to {options.folder}: {state}.\nSchedule: {kernel.origin}."


def _targets() -> str:
    lines = []
    for kind in registry.KINDS:
        try:
            facts = registry.target(kind).describe()
        except TargetError as error:
            facts = {"not available": str(error)}
        lines += [kind, *(f"  {name:<18}{value}" for name, value in facts.items())]
    return "\n".join(lines)


def _vulkan_model(
    target: VulkanTarget, options: Namespace, trial_sets: list[TrialSet]
) -> GpuModel | None:
    is_software = hardware_of(target).is_software
    if options.action == "train":
        if is_software != (target.timed_profile.kind == "cpu"):
            raise TargetError("timings of a software driver cannot train a GPU profile's model.")
        return GpuModel.trained(*training.joined(trial_sets), is_software)
    if options.model:
        return GpuModel.read(Path(options.model))
    return gpu_files.current_model(is_software)


def _cpu_model(options: Namespace, trial_sets: list[TrialSet]) -> PretrainedModel | None:
    if options.action == "train":
        return training.train(trial_sets)
    if options.model:
        return PretrainedModel.read(Path(options.model))
    return model_files.current_model()


def _model(options: Namespace) -> str:
    target = registry.target(options.target)
    if target.kind == "mpi":
        raise TargetError("there is no model for mpi, whose ranks use the CPU's.")
    vulkan = target if isinstance(target, VulkanTarget) else None
    trial_sets = training.trial_sets_in(options.db, vulkan)
    counted = f"{sum(len(s.latencies) for s in trial_sets):,} trials of {len(trial_sets)} programs"
    model = (
        _vulkan_model(vulkan, options, trial_sets) if vulkan else _cpu_model(options, trial_sets)
    )
    if options.action == "train" and model is not None:
        default = (gpu_files if vulkan else model_files).user_model_path()
        model.write(path := Path(options.model or default))
        return f"Trained on {counted}, and wrote {path}."
    return f"{counted}\n\n{training.format_scores(training.evaluate(trial_sets, model))}"


def sweep(options: Namespace) -> tuple[str, int]:
    """Returns the text to print, and the exit status, which is 1 if a point failed."""
    if options.check:
        return f"{options.file} has {len(read_sweep(Path(options.file)).points):,} points.", 0
    results = running.sweep(options.file, db=options.db, folder=options.folder, fresh=options.fresh)
    written = f"The results are in {options.folder or running.results_folder(options.file)}."
    return results.to_json() if options.json else f"{results}\n{written}", int(bool(results.failed))


_PROGRAM_COMMANDS = {
    "tune": _tune,
    "run": _run,
    "show": _show,
    "explain": _explain,
    "export": _export,
}


def _tune_over_ranks(program: Program, target: Target, options: Namespace) -> str | None:
    """Runs ``tune --spread``: rank 0 searches, and the other ranks measure its candidates."""
    if target.kind == "mpi":
        raise TargetError("--spread uses the ranks for trials, so the target cannot be mpi too.")
    # A channel ends the job when a rank or a host is lost, for which the executor would wait.
    Channel(load_mpi().COMM_WORLD).close()
    from mpi4py.futures import MPICommExecutor

    # Before MPI 4, only this kind of pickling can send a reference of over 2 GiB.
    with MPICommExecutor(use_pkl5=True) as options.executor:
        return options.executor and _tune(program, target, options)


def output_of(options: Namespace) -> str | None:
    """Runs any of these commands but ``sweep``, and returns the text to print.

    Under MPI, only one rank prints, and the others get None.
    """
    if options.command == "targets":
        return _targets()
    if options.command == "model":
        return _model(options)
    program, target = _load_program(options), registry.target(options.target)
    if vars(options).get("spread"):
        return _tune_over_ranks(program, target, options)
    text = target.run_on_lead(lambda: _PROGRAM_COMMANDS[options.command](program, target, options))
    return text if target.is_lead_process else None
