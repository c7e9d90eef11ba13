"""The primitive that lets a scalar argument be scheduled like a symbolic size."""

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.analysis.statements import ASSUMED_POSITIVE, assumed_lengths
from tilewright.programs.errors import ScheduleError, unknown_name
from tilewright.programs.limits import MAX_ELEMENTS
from tilewright.programs.lowering.block_lowering import fold_condition
from tilewright.programs.size_ranges.extents import length_scalars

from ..core.base import ScheduleBase
from ..core.cursor import with_temporaries
from ..core.recording import primitive


class Lengths(ScheduleBase):
    """The ``assume_positive`` method of ``Schedule``."""

    @primitive
    def assume_positive(self, scalar: str) -> None:
        """Schedule only for the calls in which a scalar that sets a loop's length is at least 1.

        A reduction over such a length is loaded with a case for no terms. Before::

            if n > 0:
                for i, k in grid(8, n): Y[i] += X[i, k]
            else:
                for i in range(8): Y[i] = 0

        After ``assume_positive("n")``::

            for i, k in grid(8, n): Y[i] += X[i, k]

        The other calls run the unscheduled program, as do those that would index out of range. So
        the scheduled loops need no checks.
        """
        known = {str(var.name): var for var in length_scalars(self.program.func)}
        if scalar not in known:
            raise ScheduleError(f"names an {unknown_name('scalar length', scalar, known)}")
        var, ranges = known[scalar], Ranges()
        ranges.bind(var, MAX_ELEMENTS, 1)

        def settled(nest: ir.Stmt) -> ir.Stmt:
            is_test = isinstance(nest, tirx.IfThenElse) and ir.variables(nest.condition) == {var}
            if is_test and fold_condition(nest.condition, ranges) is True:
                return ir.sequence(map(settled, ir.statements_of(nest.then_case)))
            return nest

        body = ir.sequence(map(settled, ir.statements_of(self._func.body.block.body)))
        names = sorted({scalar, *(str(other.name) for other in assumed_lengths(self._func))})
        func = ir.with_root(self._func, body).with_attr(ASSUMED_POSITIVE, names)
        self._commit_unproved(with_temporaries(func))
