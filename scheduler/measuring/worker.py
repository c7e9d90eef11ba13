"""What runs in a worker process: it compiles, checks and times candidates on request."""

from functools import partial

from tilewright.programs.errors import LostDeviceError, TargetError
from tilewright.programs.ir import Func
from tilewright.programs.program import Program
from tilewright.programs.reference.checking import Reference
from tilewright.targets.base import Target
from tilewright.targets.runtime.kernel import Kernel

from . import timing
from .outcome import Outcome

_COLD_START = 0.01
_SLOWEST_RERUN = 1.0
_WORTH_KEEPING = 1.2
_MOST_KEPT = 32


class Bench:
    def __init__(self, program: Program, target: Target, reference: Reference) -> None:
        self._program, self._target = program, target
        self._specimen = reference.specimen()
        self._kernels: dict[str, Kernel] = {}
        """Those about to be measured, and the latest that may be timed again; oldest first."""
        self._pacer: timing.ReferenceKernel | None = None

    def _timer(self, kernel: Kernel) -> timing.Timer:
        return partial(self._target.time, kernel, self._specimen.values)

    def pace_by(self, func: Func, latency: float) -> None:
        """From now on, time candidates in turns with this one, whose latency is taken as known."""
        self._pacer = timing.ReferenceKernel(self._timer(self._built(func)), latency)

    def _built(self, func: Func) -> Kernel:
        kernel = self._target.build(self._program, func)
        self._target.warm_up(kernel, self._specimen.values)
        return kernel

    def compile(self, key: str, func: Func) -> Outcome | None:
        try:
            kernel = self._kernels.pop(key, None) or self._built(func)
        except LostDeviceError:
            raise  # The worker ends, or every later candidate would fail too.
        except TargetError as error:
            return Outcome("compile", message=str(error))
        self._kernels = dict([*self._kernels.items(), (key, kernel)][-_MOST_KEPT:])
        return None

    def measure(self, key: str, best_so_far: float) -> Outcome:
        outcome = self._outcome(self._kernels[key], best_so_far)
        if outcome.latency is None or outcome.latency > _WORTH_KEEPING * best_so_far:
            del self._kernels[key]
        return outcome

    def _outcome(self, kernel: Kernel, best_so_far: float) -> Outcome:
        self._specimen.reset()
        first, timer = self._target.run_once(kernel, self._specimen.values), self._timer(kernel)
        if fault := self._specimen.fault():
            return Outcome("wrong", message=fault)
        if first > min(_SLOWEST_RERUN, _COLD_START + 5 * best_so_far):
            return Outcome("ok", first)
        if self._pacer is None:
            return Outcome("ok", timing.trial_latency(timer, best_so_far))
        return Outcome("ok", self._pacer.latency_of(timer, best_so_far))
