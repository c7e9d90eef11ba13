"""The primitive that gives a symbolic program several schedules, of which each call picks one."""

from dataclasses import replace

from tilewright.programs.errors import ScheduleError, unknown_name
from tilewright.programs.size_ranges.conditions import UpperBounds

from ..core.arguments import checked_int
from ..core.base import ScheduleBase
from ..core.recording import primitive
from ..core.state import with_distinct_instances


class Variants(ScheduleBase):
    """The ``end_variant`` method of ``Schedule``."""

    @primitive
    def end_variant(self, up_to: UpperBounds) -> None:
        """Keep the steps so far for the calls up to some sizes, and start again for the others.

        Before::

            for i, j in grid(n, 64): Y[i, j] = X[i, j]

        After ``vectorize(j); end_variant({"n": 4}); parallel(i)``::

            if n <= 4:
                for i in range(n):
                    for j in vectorized(64): Y[i, j] = X[i, j]
            else:
                for i in parallel(n):
                    for j in range(64): Y[i, j] = X[i, j]

        A call takes the first variant whose bounds it is within, or else the last. Earlier handles
        are no longer valid.
        """
        if not isinstance(up_to, dict) or not up_to:
            raise ScheduleError('needs the greatest value of some sizes, such as {"n": 4}.')
        for name in up_to:
            if name not in (known := self.program.open_sizes):
                raise ScheduleError(f"names an {unknown_name('size', name, known)}")
        bounds = {
            name: checked_int(bound, f"the bound on {name}", 0) for name, bound in up_to.items()
        }
        self._trace_as("up_to", bounds)
        self._state = replace(
            self._state,
            analyzed=with_distinct_instances(self.program.func),
            referents={},
            ended=(*self._state.ended, (bounds, self._state.analyzed)),
        )
