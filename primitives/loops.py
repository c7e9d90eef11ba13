"""Primitives that reshape loops."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.errors import ScheduleError
from tilewright.programs.ir import Func, Stmt
from tilewright.programs.lowering.llvm import row_major
from tilewright.programs.sharding import GRID_AXES, PANELS

from .core.cursor import Cursor, new_block_name, refind
from .core.handles import Block, Loop
from .core.rebinding import rebound
from .core.state import Core, primitive, whole_number

_MOST_ITERATIONS = 2**31 - 1


def _need_plain(site: Cursor, but_for: Sequence[str] = ()) -> None:
    """As in TVM, a parallel, vectorized or unrolled loop can be reshaped, into serial loops."""
    notes = {str(key) for key in site.node.annotations}.difference(but_for)
    if site.node.kind == ir.THREAD_BINDING or notes:
        state = "annotated" if notes else "bound to a thread"
        state = "spread over ranks" if notes & {GRID_AXES, PANELS} else state
        raise ScheduleError(f"needs a plain loop, and {site.name} is {state}. Reshape it first.")


def _need_distinct(sites: Sequence[Cursor]) -> None:
    seen = set()
    for site in sites:
        if site.node.loop_var in seen:
            raise ScheduleError(f"got the loop {site.name} twice.")
        seen.add(site.node.loop_var)


def _factors(factors: Sequence[Any], fewest: int) -> list[int | None]:
    if not isinstance(factors, list | tuple) or len(factors) < fewest:
        raise ScheduleError(f"needs a list of at least {fewest} factors, such as [None, 8].")
    checked = [None if factor is None else whole_number(factor, "a factor") for factor in factors]
    if checked.count(None) > 1:
        raise ScheduleError("can work out only one factor, and several are None.")
    return checked


def _reordered(chain: list[Cursor], order: list[ir.Loop]) -> Stmt:
    """A nest in a new order. Statements beside its loops get copies of the loops they leave."""
    before: list[list[Stmt]] = [[] for _ in order]
    after: list[list[Stmt]] = [[] for _ in order]
    for depth, (outer, inner) in enumerate(pairwise(chain)):
        enclosing = {site.node.loop_var for site in chain[: depth + 1]}
        level = next(n for n, loop in enumerate(order) if loop.loop_var not in enclosing)
        left = [loop for loop in order[level:] if loop.loop_var in enclosing]
        parts = ir.statements_of(outer.node.body)
        place = next((n for n, part in enumerate(parts) if part.same_as(inner.node)), None)
        if place is None:
            raise ScheduleError(f"would cross the `if` between {outer.name} and {inner.name}.")
        if place:
            before[level].append(in_copies(left, ir.sequence(parts[:place])))
        if parts[place + 1 :]:
            after[level].insert(0, in_copies(left, ir.sequence(parts[place + 1 :])))
    body = chain[-1].node.body
    for level in reversed(range(len(order))):
        body = ir.sequence([*before[level], ir.replace(order[level], body=body), *after[level]])
    return body


def in_copies(loops: Sequence[ir.Loop], body: Stmt) -> Stmt:
    fresh = {o.loop_var: tirx.Var(o.loop_var.name, ir.dtype_of(o.loop_var)) for o in loops}
    return ir.substitute(ir.nest(loops, body), fresh)


def _renamed_blocks(func: Func, body: Stmt, suffix: str) -> Stmt:
    def rename(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, ir.BlockRealize):
            return stmt
        return ir.replace_block(
            stmt, name_hint=new_block_name(func, f"{ir.name_of(stmt)}_{suffix}")
        )

    return ir.transform(body, rename)


class LoopShapes(Core):
    @primitive
    def split(
        self,
        loop: Loop,
        factors: Sequence[int | None],
        preserve_unit_iters: bool = True,
        disable_predication: bool = False,
    ) -> list[Loop]:
        """Split a loop into nested ones. One factor may be None, and factors need not divide.

        Before::

            for i in range(100): Y[i] = X[i]

        After ``split(i, [None, 8])``::

            for i_0, i_1 in grid(13, 8):
                if i_0 * 8 + i_1 < 100: Y[i_0 * 8 + i_1] = X[i_0 * 8 + i_1]

        Compiling peels the last tile, so whole tiles run with no guard. The new loops are serial,
        and the outermost takes over any spreading over ranks.
        """
        site, sizes = self._loop(loop), _factors(factors, 1)
        notes = site.node.annotations
        _need_plain(site, but_for=(GRID_AXES, PANELS))
        extent, product = ir.constant_int(site.node.extent), math.prod(s or 1 for s in sizes)
        if None not in sizes and (extent is None or product < extent):
            raise ScheduleError(
                f"covers {product} of the {site.node.extent} iterations of {site.name}. "
                "Make one factor None."
            )
        if product + (extent or 0) > _MOST_ITERATIONS:
            raise ScheduleError(f"would count past {_MOST_ITERATIONS:,}, the limit of one loop.")
        var, analyzer = site.node.loop_var, Ranges(site.all_loops).analyzer
        rest = analyzer.simplify(tirx.ceildiv(site.node.extent, product))
        extents = [size or rest for size in sizes]
        made = [tirx.Var(f"{var.name}_{n}", ir.dtype_of(var)) for n in range(len(sizes))]
        value = Ranges().simplify(row_major(made, extents))
        is_exact = disable_predication or analyzer.can_prove(
            tirx.EQ(ir.cast(math.prod(extents), ir.dtype_of(var)), site.node.extent)
        )
        loops = list(zip(made, extents, strict=True))
        guards = [] if is_exact else [value < site.node.extent]
        nest = rebound(site, loops, {var: value}, site.node.body, guards, preserve_unit_iters)
        nest = ir.replace(nest, annotations=notes) if notes else nest
        (self._commit if disable_predication else self._accept)(site.replaced_by(nest))
        return [self._loop_handle(var) for var in made]

    @primitive
    def fuse(self, *loops: Loop, preserve_unit_iters: bool = True) -> Loop:
        """Fuse directly nested loops into one.

        Before::

            for i, j in grid(4, 8): Y[i, j] = X[i, j]

        After ``fuse(i, j)``::

            for f in range(32): Y[f // 8, f % 8] = X[f // 8, f % 8]
        """
        sites = [self._loop(loop) for loop in loops]
        if not sites:
            raise ScheduleError("needs at least one loop.")
        _need_distinct(sites)
        for site in sites:
            _need_plain(site)
        for outer, inner in pairwise(sites):
            if not outer.node.body.same_as(inner.node):
                raise ScheduleError(
                    f"needs {inner.name} to be alone inside {outer.name}. Reorder them first."
                )
        if math.prod(ir.constant_int(site.node.extent) or 1 for site in sites) > _MOST_ITERATIONS:
            raise ScheduleError(f"would count past {_MOST_ITERATIONS:,}, the limit of one loop.")
        variables = [site.node.loop_var for site in sites]
        for site in sites:
            if ir.uses(site.node.extent, variables):
                raise ScheduleError(f"needs the extent of {site.name} not to depend on the others.")
        dtype = max(map(ir.dtype_of, variables))
        made = tirx.Var("_".join([*(site.name for site in sites), "fused"]), dtype)
        values, inside = {}, tirx.const(1, dtype)
        for site in reversed(sites):
            digit = made // inside
            values[site.node.loop_var] = digit if site is sites[0] else digit % site.node.extent
            inside *= site.node.extent
        body = sites[-1].node.body
        nest = rebound(sites[0], [(made, inside)], values, body, (), preserve_unit_iters)
        self._accept(sites[0].replaced_by(nest))
        return self._loop_handle(made)

    @primitive
    def reorder(self, *ordered_loops: Loop) -> None:
        """Put loops of one nest in the given order. Loops that are not named keep their places.

        Before::

            for i, j in grid(4, 8):
                for k in range(16): S[i, j] += X[i, k] * W[k, j]
                Y[i, j] = relu(S[i, j])

        After ``reorder(k, j)``::

            for i in range(4):
                for k, j in grid(16, 8): S[i, j] += X[i, k] * W[k, j]
                for j in range(8): Y[i, j] = relu(S[i, j])
        """
        sites = [self._loop(loop) for loop in ordered_loops]
        _need_distinct(sites)
        if len(sites) < 2:
            return
        deepest = max(sites, key=lambda site: len(site.path))
        for site in sites:
            if not deepest.is_within(site) or site.scope.name != deepest.scope.name:
                raise ScheduleError(
                    f"needs loops of one nest, and {site.name} is not around {deepest.name}."
                )
        top = min(len(site.loops) for site in sites)
        chain = [deepest.at(loop) for loop in (*deepest.loops[top:], deepest.node)]
        named, wanted = {site.node.loop_var for site in sites}, iter(sites)
        order = [(next(wanted) if s.node.loop_var in named else s).node for s in chain]
        for level, loop in enumerate(order):
            for inner in order[level + 1 :]:
                if ir.uses(loop.extent, {inner.loop_var}):
                    names = loop.loop_var.name, inner.loop_var.name
                    raise ScheduleError(
                        "would put {} outside {}, on which its extent depends.".format(*names)
                    )
        self._commit(chain[0].replaced_by(_reordered(chain, order)))

    @primitive
    def merge(self, *loops: Loop) -> Loop:
        """Merge loops of the same extent from different nests into one, with their outer loops.

        Before::

            for i in range(8): P[i] = X[i] * 2
            for i in range(8): Q[i] = X[i] + 1

        After ``merge(first_i, second_i)``::

            for i_m in range(8):
                P[i_m] = X[i_m] * 2
                Q[i_m] = X[i_m] + 1
        """
        sites = [self._loop(loop) for loop in loops]
        if len(sites) < 2:
            raise ScheduleError("needs at least two loops.")
        _need_distinct(sites)
        first = sites[0]
        shared = 0
        while all(
            len(s.loops) > shared and s.loops[shared].same_as(first.loops[shared]) for s in sites
        ):
            shared += 1
        nests = [[*site.loops[shared:], site.node] for site in sites]
        for site, nest in zip(sites, nests, strict=True):
            if site.scope.name != first.scope.name or (site is not first and site.is_within(first)):
                raise ScheduleError(
                    f"needs loops side by side, unlike {first.name} and {site.name}."
                )
            if not all(outer.body.same_as(inner) for outer, inner in pairwise(nest)):
                raise ScheduleError(
                    f"needs {site.name} to be alone inside the loops that merge with it."
                )
            if not ir.same([o.extent for o in nest], [o.extent for o in nests[0]]):
                shapes = [[o.extent for o in n] for n in (nests[0], nest)]
                raise ScheduleError(
                    "needs nests of the same extents, not {} and {}.".format(*shapes)
                )
            for loop in nest:
                _need_plain(site.at(loop))
        fresh = [tirx.Var(f"{o.loop_var.name}_m", ir.dtype_of(o.loop_var)) for o in nests[0]]
        tops = [site.at(nest[0]) for site, nest in zip(sites, nests, strict=True)]
        position = {s.node.loop_var: n for n, s in enumerate(self._all_loops())}
        members = sorted(zip(tops, nests, strict=True), key=lambda m: position[m[0].node.loop_var])
        bodies = [
            ir.substitute(nest[-1].body, {o.loop_var: v for o, v in zip(nest, fresh, strict=True)})
            for _, nest in members
        ]
        merged = ir.grid(
            [(v, o.extent) for v, o in zip(fresh, nests[0], strict=True)], ir.sequence(bodies)
        )

        def merge_at(host: Cursor) -> None:
            func = host.replaced_by(merged)
            for top in tops:
                if top is not host:
                    func = refind(func, top).replaced_by()
            self._commit(func)

        self._first_legal([lambda: merge_at(members[0][0]), lambda: merge_at(members[-1][0])])
        return self._loop_handle(fresh[-1])

    @primitive
    def loop_partition(
        self, loop: Loop, factors: Sequence[int | None], preserve_unit_iters: bool = True
    ) -> list[Loop]:
        """Cut a loop into loops that follow each other. Their blocks get the new loops' names.

        Before::

            for j in range(10): Y[j] = X[j]          # block "copy"

        After ``loop_partition(j, [8, None])``::

            for j0 in range(8): Y[j0] = X[j0]        # block "copy_j0"
            for j1 in range(2): Y[j1 + 8] = X[j1 + 8]  # block "copy_j1"
        """
        site, sizes = self._loop(loop), _factors(factors, 1)
        _need_plain(site)
        extent, covered = ir.constant_int(site.node.extent), sum(size or 0 for size in sizes)
        if extent is None:
            raise ScheduleError(
                f"needs a loop of constant extent, and {site.name} has {site.node.extent}."
            )
        if covered > extent or (covered == extent and None in sizes):
            raise ScheduleError(f"leaves a part empty: {site.name} has {extent} iterations.")
        if None not in sizes and covered < extent:
            sizes.append(None)
        parts, start = [], 0
        for number, size in enumerate(size or extent - covered for size in sizes):
            var = tirx.Var(f"{site.name}{number}", ir.dtype_of(site.node.loop_var))
            body = ir.substitute(
                ir.with_fresh_variables(site.node.body), {site.node.loop_var: var + start}
            )
            parts.append(ir.loop(var, size, _renamed_blocks(self._func, body, var.name)))
            start += size
        self._accept(site.replaced_by(*parts))
        return [self._loop_handle(part.loop_var) for part in parts]

    @primitive
    def add_unit_loop(self, block_or_loop: Block | Loop | str) -> Loop:
        """Put a loop of one iteration around a block or a loop.

        Before::

            Y[()] = X[()]

        After ``add_unit_loop(block)``::

            for u in range(1): Y[()] = X[()]
        """
        site = self._block_or_loop(block_or_loop)
        if len(site.path) == 1:
            raise ScheduleError("does not apply to the root block.")
        var = tirx.Var("u", "int32")
        self._accept(site.replaced_by(ir.loop(var, 1, site.node)))
        return self._loop_handle(var)
