"""``tw.compare``: several schedules, checked and timed side by side."""

from collections.abc import Mapping, Sequence
from functools import partial

from tilewright.primitives.schedule import Schedule
from tilewright.programs.errors import Error
from tilewright.programs.reference.inputs import named_inputs
from tilewright.programs.signature import ArgumentValue, Inputs
from tilewright.targets import registry
from tilewright.targets.base import Target
from tilewright.targets.staging import with_values

from .building.checks import Check
from .building.given import build_given
from .building.whole_program import as_kernel
from .compiling import without_values
from .measuring import timing
from .spaces.target_rules import with_records

_SECONDS_PER_SCHEDULE = 0.2


class Comparison(dict[str, float]):
    """The seconds that one call takes, by schedule name.

    It prints as a table, with each speed relative to that of the first schedule.
    """

    def __str__(self) -> str:
        width, first = max(len("Schedule"), *map(len, self)), next(iter(self.values()))
        rows = [
            f"{name:<{width}}  {timing.format_seconds(seconds):>10}  {first / seconds:>7.2f}x"
            for name, seconds in self.items()
        ]
        return "\n".join([f"{'Schedule':<{width}}  {'Time':>10}  {'Speed':>8}", *rows])

    __repr__ = __str__


def compare(
    schedules: Mapping[str, Schedule] | Sequence[Schedule],
    target: str | Target = "cpu",
    *,
    inputs: Inputs | None = None,
    tolerance: float | None = None,
) -> Comparison:
    """Compiles and checks several schedules, and times them in turns so that noise hits all alike.

    Args:
        schedules: Schedules by name, or a list of them, which are then named ``#1``, ``#2`` and so
            on. They may belong to different programs.
        target: Where to run them, as a ``Target`` or as text such as ``"cpu:threads=1"``.
        inputs: The data to check and time with, by name or in order. The default is random data.
        tolerance: Lets a float result be off by ``tolerance * (1 + abs(value))``, instead of by the
            computed bound on its rounding error.

    Returns:
        A dict of the seconds that one call takes, by name. It prints as a table.
    """
    if isinstance(schedules, list | tuple):
        schedules = {f"#{number}": sch for number, sch in enumerate(schedules, 1)}
    if not (
        isinstance(schedules, Mapping)
        and schedules
        and all(isinstance(s, Schedule) for s in schedules.values())
    ):
        raise Error("compare takes a dict or a list of at least one Schedule.")
    device = with_records(registry.target(target), None)
    device.check_runnable()
    return device.run_on_lead(partial(_check_and_time, schedules, device, inputs, tolerance))


def _check_and_time(
    schedules: Mapping[str, Schedule],
    device: Target,
    inputs: Inputs | None,
    tolerance: float | None,
) -> Comparison:
    checks, values, timers = dict[object, Check](), dict[object, list[ArgumentValue]](), []
    for sch in schedules.values():
        program, constants = without_values(sch.program), sch.program.constants
        if (key := (program.key, *map(id, constants.values()))) not in checks:
            data = named_inputs(sch.program, inputs)
            checks[key] = Check(program, data, tolerance, rank_memory=device.rank_memory)
            values[key] = program.passed(checks[key].reference.guarded_arguments().values)
        built = build_given(sch, program, device, checks[key])
        kernel = with_values(as_kernel(program, device, built, checks[key]), constants)
        timers.append(partial(device.time, kernel, values[key]))
    latencies = timing.side_by_side(timers, _SECONDS_PER_SCHEDULE * len(timers))
    return Comparison(zip(map(str, schedules), latencies, strict=True))
