"""``Target``: the interface through which the search and the front end use any back end."""

import copy
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import ClassVar, Self, TypeAlias, TypeVar

from tilewright.programs.errors import Error
from tilewright.programs.ir import Func, SBlock
from tilewright.programs.program import Program
from tilewright.programs.signature import ArgumentValue

from .group_calls import GroupCall, inline_calls
from .roofline import Roofline
from .runtime.kernel import Kernel

_Result = TypeVar("_Result")
Pieces: TypeAlias = dict[Hashable, object]
"""Code that the candidates of one search share. Only the target knows what it holds."""


class Target(ABC):
    """A machine, with the means to compile, run and time kernels on it."""

    keeps_subnormals: bool = True
    """False where the device may flush a subnormal number to zero."""
    is_local: ClassVar[bool] = True
    """Whether its kernels run in the calling process and follow from their schedule alone.

    Only then are programs cut into groups, built in worker processes, and cached on disk.
    """
    needs_vectors: ClassVar[bool] = False
    """Whether a loop that is not vectorized wastes most of the machine."""
    kind: ClassVar[str]
    first_option: ClassVar[str | None] = None
    """The option that may be written first and without its name, like the grid in ``mpi:2x2``."""
    text = ""
    """The target as the user wrote it. Unlike ``spec``, it has no defaults filled in."""
    allows_algebra = True
    """Whether the schedules that are chosen for it may apply identities, such as Winograd's."""

    def with_algebra(self, is_allowed: bool) -> Self:
        """Returns the target for the option ``algebra=`` of ``compile`` and ``tune``."""
        if not isinstance(is_allowed, bool):
            raise Error(f"algebra= takes True or False, not {is_allowed!r}.")
        if is_allowed == self.allows_algebra:
            return self
        clone = copy.copy(self)
        clone.allows_algebra = is_allowed
        return clone

    @property
    @abstractmethod
    def spec(self) -> str:
        """The text that ``tw.target`` turns into this target, with the defaults filled in."""

    @property
    @abstractmethod
    def machine(self) -> str:
        """A description of all that timings depend on. Records are reused only where it matches."""

    @property
    def stamp(self) -> str:
        """A description of all that generated code and its check depend on, for the disk cache."""
        return f"{type(self).__qualname__} {self.spec}, {self.machine}"

    @property
    @abstractmethod
    def cores(self) -> int:
        """How many kernels can be compiled at once."""

    @property
    def host_threads(self) -> int:
        """How many threads a baseline library needs to use as much of this host as a kernel."""
        return self.cores

    @property
    def has_threads(self) -> bool:
        """Whether a nest with no parallel loop leaves part of the machine idle."""
        return self.is_local

    @property
    def rank_memory(self) -> int | None:
        """The bytes that one rank may use. None if the target has no ranks, and so no shards."""
        return None

    def obstacles_in(self, block: SBlock) -> list[str]:
        """Returns a sentence for each thing in a block's body that is slow on this target."""
        return []

    def roofline(self, seconds_of: Callable[[Callable[[], object]], float]) -> Roofline | None:
        """Measures the roofline with ``seconds_of``, a timer. Returns None if it cannot."""
        return None

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """Returns labelled facts about the target, for display."""

    @abstractmethod
    def check_runnable(self) -> None:
        """Raises ``TargetError`` if this machine cannot run the target's kernels."""

    @property
    def keeps_nan(self) -> bool:
        """False where the device may assume that floats are finite."""
        return True

    @property
    def runs_here(self) -> bool:
        """False if this machine lacks the instructions, so that compiling needs check=False."""
        return True

    @property
    def can_check(self) -> bool:
        """Whether results can be checked here. If not, kernels are compiled only for export."""
        self.check_runnable()
        return True

    @abstractmethod
    def build(self, program: Program, func: Func) -> Kernel:
        """Compiles ``func``, which is a scheduled form of the program.

        If the program has constants, the result is a ``StagedKernel``.
        """

    @property
    def preparer(self) -> "Target":
        """The target that prepares constants. It runs on this host, even if this one does not."""
        return self

    def build_candidate(self, program: Program, func: Func, pieces: Pieces) -> Kernel:
        """Like ``build``, for a kernel that is only checked and timed. It may add to ``pieces``."""
        return self.build(program, func)

    def with_constant_blocks_lifted(self, func: Func) -> Func:
        """Returns a scheduled function with more of its work on constants in top-level nests."""
        return func

    def link(self, program: Program, calls: Sequence[GroupCall]) -> Kernel:
        """Returns one kernel that makes the calls of a program's groups in turn.

        This compiles all the groups again. A subclass reuses their kernels' code where it can.
        """
        bodies = [(call.func, call.names) for call in calls]
        return self.build(program, inline_calls(program.func, bodies))

    def run_on_lead(self, work: Callable[[], _Result], program: Program | None = None) -> _Result:
        """Runs ``work`` on the lead process only, and returns its result on every process.

        This matters under an MPI launcher, where each process runs the user's script. All the
        processes must pass the same ``program``.
        """
        return work()

    @property
    def is_lead_process(self) -> bool:
        """Whether this is the process that prints, when several run the user's script."""
        return True

    def to_device(self, values: Sequence[ArgumentValue]) -> Sequence[ArgumentValue]:
        """Returns the arguments in the form that a kernel takes without a transfer."""
        return values

    def prepare_call(
        self, kernel: Kernel, values: Sequence[ArgumentValue], allocates: bool
    ) -> Callable[[], object]:
        """Returns a function that calls the kernel without transfers, for timing.

        With ``allocates``, the outputs are left out, so that each call allocates its own.
        """
        pairs = zip(kernel.arguments, self.to_device(values), strict=True)
        return partial(kernel, *(v for a, v in pairs if a.role != "output" or not allocates))

    def warm_up(self, kernel: Kernel, values: Sequence[ArgumentValue]) -> None:  # noqa: B027
        """Finishes any compilation that waits for a first call, without changing the values."""

    def run_once(self, kernel: Kernel, values: Sequence[ArgumentValue]) -> float:
        """Runs the kernel, leaving its results in ``values``. Returns the seconds of one call."""
        return self.time(kernel, values, 1)

    def time(self, kernel: Kernel, values: Sequence[ArgumentValue], calls: int) -> float:
        """Returns the mean seconds per call over ``calls`` calls."""
        start = time.perf_counter()
        for _ in range(calls):
            kernel(*values)
        return (time.perf_counter() - start) / calls

    def __repr__(self) -> str:
        return f"<Target {self.spec}>"
