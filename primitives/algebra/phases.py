"""The step that leaves out the terms which a mask removes at regular intervals."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import islpy as isl
from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.algebra.definitions import Definition
from tilewright.programs.algebra.identities import Identity
from tilewright.programs.algebra.masks import Masks
from tilewright.programs.analysis import reaching_writes
from tilewright.programs.analysis.dataflow import Dataflow
from tilewright.programs.analysis.integer_sets import IN, SET, Points
from tilewright.programs.analysis.set_expressions import DIV, without_parameters
from tilewright.programs.errors import ScheduleError
from tilewright.programs.ir import Expr, Func, Stmt, Var

from ..core.arguments import BlockLike
from ..core.index_checks import checked_accesses
from ..core.recording import primitive
from .nests import AlgebraBase, Rewrite, plain_nest
from .skipping import masked_blocks

_MAX_PERIOD = 16


def _unmasked(func: Func, block: Definition) -> Points | None:
    """Returns the instances of a reduction whose terms matter, or None if it has no mask."""
    masks = Masks(dataflow := Dataflow(func))
    *_, update = (s for s in dataflow.users(block.store.buffer) if s.block == block.name)
    if (masked := masks.masked_terms(update)) is None:
        return None
    return without_parameters(reaching_writes.instances(dataflow.instance_map(update)) - masked)


class _Phase(NamedTuple):
    """Along some axis, the terms lie at ``start + slope * leader`` modulo ``period``."""

    period: int
    start: int
    slope: int
    leader: Var | None
    """A spatial axis."""

    def first(self, remainder: Expr) -> Expr:
        """Returns the first term's position, given the leader's remainder. It is often affine."""
        firsts = [(self.start + self.slope * n) % self.period for n in range(self.period)]
        step = firsts[1] - firsts[0]
        if firsts == [firsts[0] + step * n for n in range(self.period)]:
            return remainder * step + firsts[0]
        return (remainder * self.slope + firsts[0]) % self.period


def _phases(terms: Points, axes: Sequence[ir.IterVar]) -> dict[Var, _Phase]:
    """Returns the phase of each reduction axis that has one."""
    lattice, found = isl.Set.from_basic_set(terms.compute_divs().affine_hull()), {}
    reducing = [n for n, axis in enumerate(axes) if axis.iter_type == ir.REDUCE]
    for dim in reducing:
        own = lattice
        for other in (n for n in reducing if n != dim):
            own = own.eliminate(SET, other, 1)
        info = own.get_stride_info(dim)
        period, offset = info.get_stride().to_python(), info.get_offset()
        is_integer = offset.get_denominator_val().is_one() and not offset.dim(DIV)
        if is_integer and 1 < period <= min(_MAX_PERIOD, int(axes[dim].dom.extent)):
            slopes = [offset.get_coefficient_val(IN, n).to_python() for n in range(len(axes))]
            moving = [n for n, slope in enumerate(slopes) if slope % period]
            if len(moving) <= 1 and set(moving).isdisjoint(reducing):
                leader = axes[moving[0]].var if moving else None
                start = offset.get_constant_val().to_python()
                found[axes[dim].var] = _Phase(period, start, sum(slopes) % period, leader)
    return found


def _strided_nest(block: Definition, phases: Mapping[Var, _Phase]) -> Stmt:
    """Returns a block's nest with its leaders split, and with only the terms of each phase."""
    values, remainders, conditions = dict[Var, Expr](), dict[Var | None, Var](), list[Expr]()

    def in_steps(var: Var, extent: int, period: int, first: Expr) -> tuple[Var, int]:
        values[var] = var * period + ir.cast(first, ir.dtype_of(var))
        if extent % period:
            conditions.append(values[var] < extent)
        return var, -(-extent // period)

    spatial, reducing = [], []
    for var, extent in block.spatial:
        if (period := math.lcm(*(x.period for x in phases.values() if var.same_as(x.leader)))) > 1:
            remainders[var] = tirx.Var(f"{var.name}_phase", ir.dtype_of(var))
            spatial += [in_steps(var, extent, period, remainders[var]), (remainders[var], period)]
        else:
            spatial.append((var, extent))
    for var, extent in block.reducing:
        if phase := phases.get(var):
            remainder = remainders.get(phase.leader, ir.integer(0))
            is_shared = any(remainder.same_as(v) and n > phase.period for v, n in spatial)
            first = phase.first(remainder % phase.period if is_shared else remainder)
            reducing.append(in_steps(var, extent, phase.period, first))
        else:
            reducing.append((var, extent))
    body, init = (x and ir.substitute(x, values) for x in (block.store, block.init))
    return plain_nest(block.name, spatial, body, reducing, init, conditions)


class Phases(AlgebraBase):
    """The ``skip_phases`` method of ``Schedule``."""

    @primitive
    def skip_phases(self, block: BlockLike) -> None:
        """Step over the terms of a reduction that a mask removes at regular intervals.

        A transposed convolution has such a mask. Before::

            for x, t in grid(32, 4):
                Y[x] += (X[(x + t) // 2] if (x + t) % 2 == 0 else 0) * W[t]

        After ``skip_phases("Y")``::

            for x_0, phase, t_0 in grid(16, 2, 2):
                x, t = 2 * x_0 + phase, 2 * t_0 + phase
                Y[x] += (X[(x + t) // 2] if (x + t) % 2 == 0 else 0) * W[t]

        The identity is that of :meth:`skip_masked`, but this step comes before tiling.
        """
        _, found = self._plain_block(block)
        realize, phases = found.path[-1], {}
        is_free = found.reducing and not checked_accesses(self._func, realize)
        if is_free and (terms := _unmasked(self._func, found)) is not None and not terms.is_empty():
            phases = _phases(terms, list(realize.block.iter_vars))
        if not phases:
            raise ScheduleError(f'finds no mask in "{found.name}" that keeps every n-th term.')
        rewrite = Rewrite(self._func)
        rewrite.replace(found, _strided_nest(found, phases))
        masked = masked_blocks(self.program.func) or [found.name]
        self._commit_identities(rewrite.result(), (Identity("skip_phases", x) for x in masked))
