"""Primitives that make one block, or one nest, of a producer and its consumer."""

from collections.abc import Callable
from functools import partial

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.reductions import as_update, signed_sum, summands
from tilewright.programs.encodings import encodings_of
from tilewright.programs.errors import ScheduleError
from tilewright.programs.ir import Buffer, Expr, Func, Stmt

from .core import tvm_bridge
from .core.cursor import (
    Cursor,
    allocating,
    blocks_of,
    leaf_blocks,
    new_block_name,
    refind,
    refreshed,
)
from .core.handles import Block
from .core.loop_alignment import in_step_with, latest_first, solve
from .core.state import Core, primitive

EPILOGUE_OF = "tilewright.epilogue_of"
"""The annotation of a fused epilogue: the name of its reduction."""


def _only_store(site: Cursor) -> Stmt:
    body = site.block.body
    if not isinstance(body, tirx.BufferStore):
        raise ScheduleError(f'needs the body of "{site.name}" to be one store.')
    return body


def _is_reduction(site: Cursor) -> bool:
    return bool(site.axes(ir.REDUCE))


def _others_using(buffer: Buffer, *known: Cursor) -> list[Cursor]:
    names = {site.name for site in known}
    leaves = [site for site in leaf_blocks(known[0].func) if site.name not in names]
    return [site for site in leaves if ir.accesses(site.node, buffer)]


def _loads_of(site: Cursor, buffer: Buffer) -> list[Expr]:
    return latest_first([x for x in ir.accesses(site.node, buffer) if isinstance(x, ir.Load)])


def inlined(producer: Cursor, readers: list[Cursor]) -> Func:
    """The function with the producer's value in place of each load by the readers."""
    store = _only_store(producer)

    def value_at(load: Expr) -> Expr:
        if not load.source.same_as(store.buffer):
            return load
        values = solve(producer.block, store.indices, load.indices, store.buffer.shape).values
        if ir.uses(store.value, {axis.var for axis in producer.block.iter_vars} - values.keys()):
            raise ScheduleError(f'needs "{producer.name}" to write each cell once.')
        return ir.substitute(store.value, values)

    func = producer.func
    for reader in readers:
        site = refind(func, reader)
        # An error raised inside TVM's rewriter would lose its type, so each load is tried first.
        for load in ir.collect(site.node, ir.Load):
            value_at(load)
        func = site.replaced_by(refreshed(ir.rewrite(site.node, ir.Load, value_at)))
    return func


def _with_operands_first(producer: Cursor, consumer: Cursor) -> Func:
    """Move the nests that lie between the two, and that the consumer needs, before the producer."""
    scope = producer.scope
    parts = ir.statements_of(scope.block.body)
    nests = [site.outermost_below(scope).node for site in (producer, consumer)]
    held = [n for n, part in enumerate(parts) if any(map(part.same_as, nests))]
    if len(held) < 2:
        return producer.func
    first, last = held
    needed = set(consumer.read)
    early: list[Stmt] = []
    late: list[Stmt] = []
    for part in reversed(parts[first + 1 : last]):
        if needed.isdisjoint(store.buffer for store in ir.collect(part, tirx.BufferStore)):
            late.insert(0, part)
        else:
            early.insert(0, part)
            needed |= {load.source for load in ir.collect(part, ir.Load)}
    if not early:
        return producer.func
    body = ir.sequence([*parts[:first], *early, parts[first], *late, *parts[last:]])
    return Cursor(scope.func, (*scope.path, scope.block.body)).replaced_by(body)


class Fusion(Core):
    @primitive
    def compute_inline(self, block: Block | str) -> None:
        """Replace each read of a producer's temporary by the expression that computes it.

        Before::

            for i in range(8): P[i] = X[i] * 2
            for i in range(8): Y[i] = P[i] + 1

        After ``compute_inline("P")``::

            for i in range(8): Y[i] = X[i] * 2 + 1
        """
        site = self._inner_block(block)
        buffer = _only_store(site).buffer
        if _is_reduction(site):
            raise ScheduleError(
                f'cannot inline "{site.name}", a reduction. fuse_blocks("{site.name}", consumer) '
                "joins it with an elementwise consumer."
            )
        if buffer in set(self._func.params):
            raise ScheduleError(f"would leave the argument {buffer.name} unwritten.")
        users = _others_using(buffer, site)
        for user in users:
            if buffer in set(user.written):
                raise ScheduleError(
                    f'needs one writer of {buffer.name}, and "{user.name}" writes it too.'
                )

        def by_substitution() -> None:
            self._commit(allocating(refind(inlined(site, users), site).replaced_by()))

        def by_tvm() -> None:
            self._commit(tvm_bridge.run(self._func, "compute_inline", site)[0])

        self._first_legal([by_tvm, by_substitution])

    @primitive
    def reverse_compute_inline(self, block: Block | str) -> None:
        """Make a consumer part of its producer. This is :meth:`fuse_blocks` with the last producer.

        Before::

            for i in range(8): P[i] = X[i] * 2
            for i in range(8): Y[i] = P[i] + 1

        After ``reverse_compute_inline("Y")``::

            for i in range(8): Y[i] = X[i] * 2 + 1
        """
        site = self._inner_block(block)
        names = [other.name for other in leaf_blocks(self._func)]
        earlier = leaf_blocks(self._func)[: names.index(site.name) if site.name in names else 0]
        last_writers = {b: other for other in earlier for b in other.written if b in set(site.read)}
        if not last_writers:
            raise ScheduleError(f'found no block that produces what "{site.name}" reads.')
        producers = sorted(last_writers.values(), key=lambda other: -names.index(other.name))
        self._first_legal(partial(self.fuse_blocks, other.name, site.name) for other in producers)

    @primitive
    def fuse_reduction_epilogue(
        self, reduction_block: Block | str, epilogue_block: Block | str
    ) -> None:
        """TVM's name for :meth:`fuse_blocks` on a reduction.

        Before::

            for i, k in grid(8, 16): S[i] += X[i, k]
            for i in range(8): Y[i] = S[i] + b[i]

        After ``fuse_reduction_epilogue("S", "Y")``::

            for i, k in grid(8, 16):
                if k == 0: Y[i] = b[i]
                Y[i] += X[i, k]
        """
        self.fuse_blocks(reduction_block, epilogue_block)

    @primitive
    def fuse_blocks(self, producer: Block | str, consumer: Block | str) -> None:
        """Join an elementwise consumer with its producer, before or after tiling or decomposing.

        Before::

            for i, k in grid(8, 16): S[i] += X[i, k]
            for i in range(8): Y[i] = relu(S[i])

        After ``fuse_blocks("S", "Y")``::

            for i in range(8):
                for k in range(16): S[0] += X[i, k]
                Y[i] = relu(S[0])                      # block "S_epilogue"

        An addend after a sum becomes its initial value, and the temporary goes. Any other
        consumer of a reduction runs once, when the reduction ends, from an accumulator the size
        of the tile. An elementwise producer and its consumer become one store. A temporary that
        something else reads stays.
        """
        first, second = self._inner_block(producer), self._inner_block(consumer)
        first = self._last_link(first, second)
        if _is_reduction(second) or second.block.init is not None or blocks_of(second):
            raise ScheduleError(
                f'needs an elementwise consumer, unlike "{second.name}". '
                f'Try compute_at("{first.name}", loop) with one of its loops.'
            )
        if first.scope.name != second.scope.name:
            raise ScheduleError(f'needs "{first.name}" and "{second.name}" in the same block.')
        loads = _loads_of(second, _only_store(first).buffer)
        ready = _with_operands_first(first, second)
        first, second = refind(ready, first), refind(ready, second)
        attempts: list[Callable[[], None]]
        if _is_reduction(first):
            attempts = [partial(self._attach, first, second, load) for load in loads[:2]]
            if len(loads) == 1 and (folded := _folded(first, second, loads[0])) is not None:
                attempts.insert(0, partial(self._absorb, folded, first, second))
        else:
            attempts = [partial(self._join, first, second, load) for load in loads[:2]]
        self._first_legal(attempts)

    def _last_link(self, producer: Cursor, consumer: Cursor) -> Cursor:
        """The block whose values the consumer reads: the producer, its update or its epilogue."""
        if producer.name == consumer.name:
            raise ScheduleError("got the same block twice.")
        written = {str(buffer.name) for buffer in producer.written}
        links = [producer]
        for site in leaf_blocks(self._func):
            if site.name == consumer.name:
                break
            continues = _is_reduction(site) and written == {str(b.name) for b in site.written}
            ends = EPILOGUE_OF in site.block.annotations and written & {
                str(b.name) for b in site.read
            }
            if continues or ends:
                links.append(site)
        for link in reversed(links):
            if not set(link.written).isdisjoint(consumer.read):
                return link
        names = [
            s.name for s in leaf_blocks(self._func) if not set(s.written).isdisjoint(consumer.read)
        ]
        raise ScheduleError(
            f'needs "{consumer.name}" to read what "{producer.name}" writes. '
            f"Its producers: {', '.join(n for n in names if n != consumer.name) or 'none'}."
        )

    def _absorb(self, func: Func, producer: Cursor, consumer: Cursor) -> None:
        starters = _others_using(producer.written[0], producer, consumer)
        self._commit(func, rewritten=[site.name for site in (producer, *starters)])
        self._retarget(consumer.name, producer.name)

    def _attach(self, producer: Cursor, consumer: Cursor, load: Expr) -> None:
        """Run the consumer right after the producer's outermost reduction loop."""
        feeding = producer.loops_feeding(ir.REDUCE)
        loops = producer.loops
        depth = next((n for n, loop in enumerate(loops) if loop.loop_var in feeding), len(loops))
        whole = producer.at(loops[depth]) if depth < len(loops) else producer
        epilogue = in_step_with(producer, depth, consumer, load)
        func = refind(consumer.replaced_by(), whole).followed_by(epilogue)
        # An initial value that was hoisted out of the tile would keep the accumulator whole.
        for starter in _others_using(load.source, producer, consumer):
            is_start = starter.written == [load.source] and load.source not in set(starter.read)
            if is_start and depth and not starter.is_within(producer.at(loops[depth - 1])):
                start = in_step_with(producer, depth, starter, starter.stores[0])
                func = refind(refind(func, starter).replaced_by(), whole).preceded_by(start)
        self._commit(func)
        name = new_block_name(func, f"{producer.name}_epilogue")
        self._rename(consumer, name, **{EPILOGUE_OF: producer.name})

    def _join(self, producer: Cursor, consumer: Cursor, load: Expr) -> None:
        """Run the consumer right after each store of an elementwise producer, and inline that."""
        follower = in_step_with(producer, len(producer.loops), consumer, load)
        func = refind(consumer.replaced_by(), producer).followed_by(follower)
        self._commit(func)
        first, second = refind(func, producer), refind(func, consumer)
        overwrites = load.source in set(second.written)
        is_needed = load.source in set(func.params) or _others_using(load.source, first, second)
        if is_needed and not overwrites:
            return
        func = allocating(refind(inlined(first, [second]), first).replaced_by())
        self._commit(func)
        self._rename(second, first.name, **first.block.annotations)


def _folded(producer: Cursor, consumer: Cursor, load: Expr) -> Func | None:
    """The function in which a reduction runs in the consumer's own output, if that is possible.

    It is for a consumer that copies the result, or that adds something to a sum.
    """
    temporary, result = load.source, consumer.block.body
    update = as_update(producer.block.body)
    if (
        update is None
        or not isinstance(result, tirx.BufferStore)
        or temporary in set(producer.func.params)
        or str(temporary.name) in encodings_of(producer.func)
    ):
        return None
    addends = [
        term for term in summands(result.value) if not (term[0] > 0 and ir.same(term[1], load))
    ]
    if len(addends) != len(summands(result.value)) - 1 or ir.accesses(
        [t for _, t in addends], temporary
    ):
        return None
    if addends and update.operator is not tirx.Add:
        return None
    starters = _others_using(temporary, producer, consumer)
    has_init = isinstance(producer.block.init, tirx.BufferStore)
    if len(starters) + has_init != 1 or any(
        temporary in set(s.read) or len(s.stores) > 1 for s in starters
    ):
        return None
    probe = [tirx.Var("c", "int32") for _ in temporary.shape]
    solution = solve(consumer.block, load.indices, probe, temporary.shape)
    if solution.conditions or len(solution.values) < sum(
        ir.constant_int(a.dom.extent) != 1 for a in consumer.block.iter_vars
    ):
        return None

    def at(expr: Expr, cell: list[Expr]) -> Expr:
        units = {axis.var: axis.dom.min for axis in consumer.block.iter_vars}
        placed = ir.substitute(expr, {**units, **solution.values})
        return ir.substitute(placed, dict(zip(probe, cell, strict=True)))

    def start(store: Stmt) -> Stmt:
        terms = [(sign, at(term, list(store.indices))) for sign, term in addends]
        is_zero = isinstance(store.value, tirx.IntImm | tirx.FloatImm) and store.value.value == 0
        return ir.replace(
            store, value=signed_sum(terms if terms and is_zero else [(1, store.value), *terms])
        )

    func = consumer.replaced_by()
    for site in (producer, *starters):
        node = refind(func, site).node
        if site is not producer:
            node = ir.rewrite(node, tirx.BufferStore, start)
        elif has_init:
            node = ir.replace_block(node, init=start(node.block.init))
        node = ir.redirect(node, temporary, result.buffer, lambda cell: at(result.indices, cell))
        func = refind(func, site).replaced_by(refreshed(node))
    return allocating(func)
