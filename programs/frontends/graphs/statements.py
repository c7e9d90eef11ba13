"""The two kinds of statement in a tensor graph, and the loop nests that they become."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, TypeAlias

from tvm import tirx

from ... import ir
from ...analysis.reductions import identity_of
from ...ir import Buffer, Expr, Stmt
from .dimensions import Dim
from .indexing import Axis


@dataclass(frozen=True, eq=False)
class Computation:
    """``buffer[indices] = value`` for all of some axes, or a reduction of ``value`` over others."""

    name: str
    buffer: Buffer
    indices: Sequence[Expr]
    spatial: Sequence[Axis]
    value: Expr
    reducing: Sequence[Axis] = ()
    operator: type[Expr] = tirx.Add

    @cached_property
    def loads(self) -> list[Expr]:
        return ir.collect(self.value, ir.Load)

    @property
    def written(self) -> list[Buffer]:
        return [self.buffer]

    @property
    def iterations(self) -> Dim:
        return math.prod(extent for _, extent in (*self.spatial, *self.reducing))

    def with_loads(self, rule: Callable[[Expr], Expr]) -> Self:
        return replace(self, value=ir.rewrite(self.value, ir.Load, rule))

    def nest(self) -> Stmt:
        element, value, init = tirx.BufferLoad(self.buffer, self.indices), self.value, None
        if self.reducing:
            identity = identity_of(self.operator, ir.dtype_of(value))
            init = tirx.BufferStore(self.buffer, identity, self.indices)
            value = self.operator(element, value)
        kinds = [ir.SPATIAL] * len(self.spatial) + [ir.REDUCE] * len(self.reducing)
        pairs = list(zip((*self.spatial, *self.reducing), kinds, strict=True))
        axes = [ir.new_axis(var, extent, kind) for (var, extent), kind in pairs]
        loops = [(tirx.Var(var.name.removeprefix("v"), "int32"), n) for (var, n), _ in pairs]
        store = tirx.BufferStore(self.buffer, value, self.indices)
        block = ir.new_block(self.name, axes, [var for var, _ in loops], store, init=init)
        return ir.grid(loops, block)


@dataclass(frozen=True, eq=False)
class FixedNest:
    """Any other loops, such as a scan's. Passes change neither them nor what they write."""

    stmt: Stmt

    @cached_property
    def loads(self) -> list[Expr]:
        return ir.collect(self.stmt, ir.Load)

    @cached_property
    def written(self) -> list[Buffer]:
        return [store.buffer for store in ir.collect(self.stmt, tirx.BufferStore)]

    def with_loads(self, rule: Callable[[Expr], Expr]) -> Self:
        return replace(self, stmt=ir.rewrite(self.stmt, ir.Load, rule))

    def nest(self) -> Stmt:
        return self.stmt


GraphStatement: TypeAlias = Computation | FixedNest
