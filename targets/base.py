"""What the search and the front end need of any target."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, TypeVar

from tilewright.programs.ir import Func
from tilewright.programs.program import Program

from .roofline import Roofline
from .runtime.kernel import Kernel

_Result = TypeVar("_Result")


class Target(ABC):
    kind: ClassVar[str]
    first_option: ClassVar[str | None] = None
    """The option whose value may come first with no name, as the grid does in ``mpi:2x2``."""
    text = ""
    """As the user wrote it. Unlike ``spec``, it leaves each machine its own defaults."""

    @property
    @abstractmethod
    def spec(self) -> str:
        """The text that ``tw.target`` turns into this target."""

    @property
    @abstractmethod
    def machine(self) -> str:
        """What timings depend on. A record serves only where this text is the same."""

    @property
    @abstractmethod
    def cores(self) -> int:
        """How many kernels can be compiled at once."""

    @property
    def host_threads(self) -> int:
        """How many threads a library needs to have the same share of this host."""
        return self.cores

    def roofline(self, seconds_of: Callable[[Callable[[], Any]], float]) -> Roofline | None:
        """Measured with a function that times a call, where the target knows how."""
        return None

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """Facts for people, by name."""

    @abstractmethod
    def check_runnable(self) -> None:
        """Raise ``TargetError`` if this machine cannot run the target's kernels."""

    @property
    def runs_here(self) -> bool:
        """False for instructions that this machine lacks, which compile only with no check."""
        return True

    @property
    def can_check(self) -> bool:
        """False if kernels can be compiled for export, though nothing here can run them."""
        self.check_runnable()
        return True

    @abstractmethod
    def build(self, program: Program, func: Func) -> Kernel:
        """Compile a scheduled form of a program."""

    def together(self, work: Callable[[], _Result], program: Program | None = None) -> _Result:
        """Where many processes run the user's script, one does the work and all get its result.

        All must have the same program.
        """
        return work()

    @property
    def speaks(self) -> bool:
        """Whether this process is the one of those that prints."""
        return True

    def resident(self, values: Sequence[Any]) -> Sequence[Any]:
        """Arguments in the form in which a kernel takes them with no transfer."""
        return values

    def caller(self, kernel: Kernel, values: Sequence[Any], allocates: bool) -> Callable[[], Any]:
        """A call with no transfer, on all the arguments or on all but the outputs."""
        pairs = zip(kernel.arguments, self.resident(values), strict=True)
        return partial(kernel, *(v for a, v in pairs if a.role != "output" or not allocates))

    def warm_up(self, kernel: Kernel, values: Sequence[Any]) -> None:  # noqa: B027
        """Finish any compiling that waits for a first call. The values are left as they are."""

    def run_once(self, kernel: Kernel, values: Sequence[Any]) -> float:
        """Leave a kernel's results in the values, and give the seconds that one call takes."""
        return self.time(kernel, values, 1)

    def time(self, kernel: Kernel, values: Sequence[Any], calls: int) -> float:
        """The seconds that one call takes, averaged over some."""
        start = time.perf_counter()
        for _ in range(calls):
            kernel(*values)
        return (time.perf_counter() - start) / calls

    def __repr__(self) -> str:
        return f"<Target {self.spec}>"
