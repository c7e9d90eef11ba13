"""What runs in a worker process: it compiles, checks and times candidates on request."""

from functools import cache, partial

from tilewright.programs.algebra.identities import Identity, identities_of
from tilewright.programs.errors import LostDeviceError, TargetError
from tilewright.programs.ir import Func
from tilewright.programs.program import Program
from tilewright.programs.reference.checking import Reference
from tilewright.targets.base import Pieces, Target
from tilewright.targets.runtime.kernel import Kernel
from tilewright.targets.staging import with_values

from . import timing
from .outcome import Outcome

_COLD_START_SECONDS = 0.01
"""The seconds by which a kernel's first call may be slower than its later ones."""
_MAX_SECONDS_TO_REPEAT = 1.0
_KEEP_MARGIN = 1.2
"""A kernel within this factor of the best stays loaded, since it may be timed again."""
_MAX_KEPT_KERNELS, _MAX_KEPT_PIECES = 32, 2000


class CandidateRunner:
    """Compiles the candidates of one program, checks them against the reference and times them."""

    def __init__(self, program: Program, target: Target, reference: Reference) -> None:
        self._program, self._target = program, target
        self._guarded = reference.guarded_arguments()
        self._constants, self._values = reference.inputs, program.passed(self._guarded.values)
        self._allowing = cache(partial(reference.allowing, program))
        self._kernels: dict[str, tuple[Kernel, frozenset[Identity]]] = {}
        """By key, oldest first: kernels about to be measured, and those that may be timed again."""
        self._reference_kernel: timing.ReferenceKernel | None = None
        self._pieces: Pieces = {}

    def _timer(self, kernel: Kernel) -> timing.Timer:
        return partial(self._target.time, kernel, self._values)

    def set_reference_kernel(self, func: Func, latency: float) -> None:
        """Makes a candidate of known latency the reference kernel for all later timings."""
        kernel = with_values(self._build(func), self._constants)
        self._reference_kernel = timing.ReferenceKernel(self._timer(kernel), latency)

    def _build(self, func: Func) -> Kernel:
        kernel = self._target.build_candidate(self._program, func, self._pieces)
        self._target.warm_up(kernel, self._guarded.values)
        return kernel

    def compile(self, key: str, func: Func) -> Outcome | None:
        """Builds a candidate and keeps it under its key. Returns None, or else the failure."""
        try:
            built = self._kernels.pop(key, None) or (self._build(func), identities_of(func))
        except LostDeviceError:
            raise  # End the worker, since every later candidate would fail on this device too.
        except TargetError as error:
            return Outcome("compile", message=str(error))
        self._kernels = dict([*self._kernels.items(), (key, built)][-_MAX_KEPT_KERNELS:])
        return None

    def compile_sharing(self, key: str, func: Func, theirs: Pieces) -> Outcome | Pieces:
        """Like ``compile``, with the pieces that other workers have made. Returns its new ones."""
        known = dict([*self._pieces.items(), *theirs.items()][-_MAX_KEPT_PIECES:])
        self._pieces = dict(known)
        return self.compile(key, func) or {k: v for k, v in self._pieces.items() if k not in known}

    def measure(self, key: str, best_so_far: float) -> Outcome:
        """Checks and times the kernel that was compiled under a key."""
        # Constants are prepared each time, since a copy for each kept kernel would fill memory.
        staged, identities = self._kernels[key]
        kernel = with_values(staged, self._constants)
        outcome = self._check_and_time(kernel, identities | staged._algebra(), best_so_far)
        if outcome.latency is None or outcome.latency > _KEEP_MARGIN * best_so_far:
            del self._kernels[key]
        return outcome

    def _check_and_time(
        self, kernel: Kernel, identities: frozenset[Identity], best_so_far: float
    ) -> Outcome:
        self._guarded.reset()
        first, timer = self._target.run_once(kernel, self._values), self._timer(kernel)
        if fault := self._guarded.fault(self._allowing(identities)):
            return Outcome("wrong", message=fault)
        # A call this slow cannot win, or takes too long to repeat, so its one timing is enough.
        if first > min(_MAX_SECONDS_TO_REPEAT, _COLD_START_SECONDS + 5 * best_so_far):
            return Outcome("ok", first)
        if self._reference_kernel is None:
            return Outcome("ok", timing.trial_latency(timer, best_so_far, first))
        return Outcome("ok", self._reference_kernel.latency_of(timer, best_so_far, first))
