"""Primitives that merge a producer and its consumer into one block, or into one loop nest."""

from functools import partial

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.declarations import params_of
from tilewright.programs.analysis.nests import top_level_nests
from tilewright.programs.analysis.reductions import as_update, signed_sum, summands
from tilewright.programs.encodings import encodings_of
from tilewright.programs.errors import ScheduleError
from tilewright.programs.ir import Buffer, Expr, Func, Stmt

from .core import tvm_bridge
from .core.arguments import ADDEND_READS, BlockLike
from .core.base import ScheduleBase
from .core.cursor import (
    Cursor,
    blocks_inside,
    find_again,
    leaf_blocks,
    new_block_name,
    update_regions,
    with_temporaries,
)
from .core.index_checks import depends_on_data, has_checked_accesses, inlining_skips_checks
from .core.loop_alignment import aligned_nest, follows_from_element, invert_access, latest_first
from .core.recording import primitive
from .inlining import inlined, only_store, rounded, with_rounded_value, without_outer_axes

EPILOGUE_OF = "tilewright.epilogue_of"
"""The annotation of a fused epilogue: the name of its reduction."""


def _others_using(buffer: Buffer, *known: Cursor) -> list[Cursor]:
    """Returns the leaf blocks that access a buffer, apart from the known ones."""
    names = {cursor.name for cursor in known}
    leaves = leaf_blocks(known[0].func, near=[buffer])
    return [leaf for leaf in leaves if leaf.name not in names and ir.accesses(leaf.node, buffer)]


def _with_operands_first(producer: Cursor, consumer: Cursor) -> Func:
    """Returns the function in which a consumer's other operands are ready before its producer.

    Of the nests between the two, those that the consumer depends on are moved up.
    """
    scope = producer.scope
    if scope.is_root:
        parts = [nest.stmt for nest in top_level_nests(scope.func)]
    else:
        parts = ir.statements_of(scope.block.body)
    nests = {hash(cursor.outermost_below(scope).node) for cursor in (producer, consumer)}
    positions = [n for n, part in enumerate(parts) if hash(part) in nests]
    if len(positions) < 2:
        return producer.func
    first, last = positions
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


class Fusion(ScheduleBase):
    """The inlining and fusing methods of ``Schedule``."""

    @primitive
    def compute_inline(self, block: BlockLike) -> None:
        """Replace each read of a producer's temporary by the expression that computes it.

        Before::

            for i in range(8): P[i] = X[i] * 2
            for i in range(8): Y[i] = P[i] + 1

        After ``compute_inline("P")``::

            for i in range(8): Y[i] = X[i] * 2 + 1

        The value keeps its rounding, and indices from data are still checked. If the readers may
        skip elements whose computation has such an index, the block also stays, to check those.
        """
        cursor = self._inner_block(block)
        buffer = only_store(cursor).buffer
        if cursor.axes(ir.REDUCE):
            raise ScheduleError(
                f'cannot inline "{cursor.name}", a reduction. '
                f'fuse_blocks("{cursor.name}", consumer) joins it with an elementwise consumer.'
            )
        if buffer in params_of(self._func):
            raise ScheduleError(f"would leave the argument {buffer.name} unwritten.")
        users = _others_using(buffer, cursor)
        for user in users:
            if buffer in set(user.written):
                raise ScheduleError(
                    f'needs one writer of {buffer.name}, and "{user.name}" writes it too.'
                )
        cursor = with_rounded_value(without_outer_axes(cursor, users), users)
        stays = inlining_skips_checks(self._state.analyzed.value_flow, cursor, users)
        is_gathered = has_checked_accesses(self._func, buffer)

        def by_tvm() -> None:
            self._commit(tvm_bridge.run(cursor.func, "compute_inline", cursor)[0])

        def by_substituting() -> None:
            self._commit(inlined(cursor, users, keeps_producer=stays), [cursor.name])
            if is_gathered:
                # This differs from the proved function only in calls that fail.
                checked = inlined(cursor, users, keeps_producer=stays, checks_indices=True)
                self._commit_unproved(checked)

        self._first_legal([by_substituting] if stays or is_gathered else [by_tvm, by_substituting])

    @primitive
    def reverse_compute_inline(self, block: BlockLike) -> None:
        """Inline a consumer into its producer, as :meth:`fuse_blocks` does.

        Before::

            for i in range(8): P[i] = X[i] * 2
            for i in range(8): Y[i] = P[i] + 1

        After ``reverse_compute_inline("Y")``::

            for i in range(8): Y[i] = X[i] * 2 + 1

        If the block has several producers, the latest that can take it is chosen.
        """
        cursor = self._inner_block(block)
        leaves = leaf_blocks(self._func, near=cursor.read)
        names = [other.name for other in leaves]
        earlier = leaves[: names.index(cursor.name) if cursor.name in names else 0]
        last_writers = {b: leaf for leaf in earlier for b in leaf.written if b in set(cursor.read)}
        if not last_writers:
            raise ScheduleError(f'found no block that produces what "{cursor.name}" reads.')
        producers = sorted(last_writers.values(), key=lambda other: -names.index(other.name))
        self._first_legal(partial(self.fuse_blocks, other.name, cursor.name) for other in producers)

    @primitive
    def fuse_reduction_epilogue(
        self, reduction_block: BlockLike, epilogue_block: BlockLike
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
    def fuse_blocks(self, producer: BlockLike, consumer: BlockLike) -> None:
        """Fuse an elementwise consumer with its producer, before or after tiling or decomposing.

        Before::

            for i, k in grid(8, 16): S[i] += X[i, k]
            for i in range(8): Y[i] = relu(S[i])

        After ``fuse_blocks("S", "Y")``::

            for i in range(8):
                for k in range(16): S[0] += X[i, k]
                Y[i] = relu(S[0])                      # block "S_epilogue"

        If the consumer only adds something to a sum, that becomes the sum's initial value, and the
        temporary is removed. A float32 or float64 sum takes one addend in this way, and a 16-bit
        one takes none. Any other consumer of a reduction runs once, when the reduction ends, and
        reads an accumulator the size of the tile. An elementwise producer and its consumer become
        one store. A temporary that something else reads is kept.
        """
        first, second = self._inner_block(producer), self._inner_block(consumer)
        first = self._direct_producer(first, second)
        if second.axes(ir.REDUCE) or second.block.init is not None or blocks_inside(second):
            raise ScheduleError(
                f'needs an elementwise consumer, unlike "{second.name}". '
                f'Try compute_at("{first.name}", loop) with one of its loops.'
            )
        if first.scope.name != second.scope.name:
            raise ScheduleError(f'needs "{first.name}" and "{second.name}" in the same block.')
        loads = latest_first(second.loads(only_store(first).buffer))
        func = _with_operands_first(first, second)
        first, second = find_again(func, first), find_again(func, second)
        fuse = self._fuse_epilogue if first.axes(ir.REDUCE) else self._fuse_elementwise
        attempts = [partial(fuse, first, second, load) for load in loads[:2]]
        may_fold = first.axes(ir.REDUCE) and len(loads) == 1
        folded = _reducing_into_output(first, second, loads[0]) if may_fold else None
        if folded is None:
            self._first_legal(attempts)
        elif _may_join_initial_value(first, second, loads[0]):
            self._first_legal([partial(self._commit_folded, folded, first, second), *attempts])
        else:
            self._first_legal(attempts)
            count = len(find_again(folded, first).block.reads) - len(first.block.reads)
            self._rename(first, first.name, **{ADDEND_READS: count})

    def _direct_producer(self, producer: Cursor, consumer: Cursor) -> Cursor:
        """Returns the block whose values the consumer reads.

        That is the named producer, unless earlier steps have given it an update block or an
        epilogue.
        """
        if producer.name == consumer.name:
            raise ScheduleError("got the same block twice.")
        written = set(producer.written)
        chain = [producer]
        for cursor in leaf_blocks(self._func, near=[*written, *consumer.read, *consumer.written]):
            if cursor.name == consumer.name:
                break
            is_update = cursor.axes(ir.REDUCE) and written == set(cursor.written)
            is_epilogue = EPILOGUE_OF in cursor.block.annotations and written & set(cursor.read)
            if is_update or is_epilogue:
                chain.append(cursor)
        for block in reversed(chain):
            if block.feeds(consumer):
                return block
        names = [leaf.name for leaf in leaf_blocks(self._func) if leaf.feeds(consumer)]
        raise ScheduleError(
            f'needs "{consumer.name}" to read what "{producer.name}" writes. '
            f"Its producers: {', '.join(n for n in names if n != consumer.name) or 'none'}."
        )

    def _commit_folded(self, func: Func, producer: Cursor, consumer: Cursor) -> None:
        """Commit the result of ``_reducing_into_output``. The producer takes over the handles."""
        initializers = _others_using(producer.written[0], producer, consumer)
        self._commit(func, rewritten=[cursor.name for cursor in (producer, *initializers)])
        self._retarget(consumer.name, producer.name)

    def _fuse_epilogue(self, producer: Cursor, consumer: Cursor, load: Expr) -> None:
        """Run the consumer as an epilogue, right after the producer's outermost reduction loop."""
        loops, reducing = producer.loops, producer.loop_vars_of(ir.REDUCE)
        depth = next((n for n, loop in enumerate(loops) if loop.loop_var in reducing), len(loops))
        nest = producer.at(loops[depth]) if depth < len(loops) else producer
        epilogue = aligned_nest(producer, depth, consumer, load)
        func = find_again(consumer.replaced_by(), nest).followed_by(epilogue)
        # Move a block that initializes the accumulator into the tile too. Outside the tile, it
        # would keep the accumulator from shrinking to the tile's size.
        for other in _others_using(load.source, producer, consumer):
            is_init = other.written == [load.source] and load.source not in set(other.read)
            if is_init and depth and not other.is_within(producer.at(loops[depth - 1])):
                init = aligned_nest(producer, depth, other, other.stores[0])
                func = find_again(find_again(func, other).replaced_by(), nest).preceded_by(init)
        self._commit(func)
        name = new_block_name(func, f"{producer.name}_epilogue")
        self._rename(consumer, name, **{EPILOGUE_OF: producer.name})

    def _fuse_elementwise(self, producer: Cursor, consumer: Cursor, load: Expr) -> None:
        """Run the consumer after each store of an elementwise producer, and inline if possible."""
        follower = aligned_nest(producer, len(producer.loops), consumer, load)
        func = find_again(consumer.replaced_by(), producer).followed_by(follower)
        self._commit(func)
        first, second = find_again(func, producer), find_again(func, consumer)
        overwrites = load.source in set(second.written)
        is_needed = load.source in params_of(func) or _others_using(load.source, first, second)
        if is_needed and not overwrites:
            return
        if inlining_skips_checks(self._state.analyzed.value_flow, first, [second]):
            return
        self._commit(inlined(with_rounded_value(first, [second]), [second]))
        self._rename(second, first.name, **first.block.annotations)


def _may_join_initial_value(producer: Cursor, consumer: Cursor, load: Expr) -> bool:
    """Whether it keeps the results to add a consumer's addends before a sum instead of after it.

    Integers can be added in any order. Two float addends could cancel each other before the sum
    is added, and a 16-bit sum is rounded before its addend comes.
    """
    value, dtype = consumer.block.body.value, ir.dtype_of(load)
    writers = [producer, *_others_using(load.source, producer, consumer)]
    if any(map(depends_on_data, (consumer, *writers))):
        return False
    if "int" in dtype or isinstance(value, ir.Load):
        return True
    is_one_addend = any(ir.same(operand, load) for operand in ir.operands(value))
    # Unless the initial value is a literal, it may hold an earlier addend that this one cancels.
    initial = writers[1].stores[0] if producer.block.init is None else producer.block.init
    is_wide = dtype in ("float32", "float64")
    return is_wide and is_one_addend and isinstance(initial.value, tirx.FloatImm)


def _reducing_into_output(producer: Cursor, consumer: Cursor, load: Expr) -> Func | None:
    """Returns the function in which a reduction accumulates in its consumer's output, or None.

    That is possible if the consumer copies the result, or adds something to a sum. The consumer and
    the temporary are removed, and the addends join the initial value.
    """
    temporary, result = load.source, consumer.block.body
    update = as_update(producer.block.body)
    if (
        update is None
        or not isinstance(result, tirx.BufferStore)
        or temporary in params_of(producer.func)
        or str(temporary.name) in encodings_of(producer.func)
    ):
        return None
    # The consumer must add the reduction's result exactly once, and use it in no other way.
    all_terms = summands(result.value)
    addends = [(sign, term) for sign, term in all_terms if not (sign > 0 and ir.same(term, load))]
    if len(addends) != len(all_terms) - 1 or ir.accesses([term for _, term in addends], temporary):
        return None
    if addends and update.operator is not tirx.Add:
        return None
    # The only other access of the temporary must be the one store of its initial value.
    initializers = _others_using(temporary, producer, consumer)
    has_init = isinstance(producer.block.init, tirx.BufferStore)
    does_more = any(temporary in set(other.read) or len(other.stores) > 1 for other in initializers)
    if len(initializers) + has_init != 1 or does_more:
        return None
    # A float addend is one term, whatever is added within it.
    if addends and ir.is_float(ir.dtype_of(load)) and ir.same(result.value.a, load):
        addends = [(1 if isinstance(result.value, tirx.Add) else -1, result.value.b)]
    elif addends and ir.is_float(ir.dtype_of(load)) and ir.same(result.value.b, load):
        addends = [(1, result.value.a)]
    # Each element of the temporary must be read by exactly one instance of the consumer.
    symbols = [tirx.Var("c", "int32") for _ in temporary.shape]
    values, conditions = invert_access(consumer.block, load.indices, symbols, temporary.shape)
    varying_axes = sum(ir.constant_int(axis.dom.extent) != 1 for axis in consumer.block.iter_vars)
    if conditions or len(values) < varying_axes:
        return None
    if not follows_from_element(consumer.block, load, [result.value, *result.indices]):
        return None

    def at_element(expr: Expr, element: list[Expr]) -> Expr:
        """Returns an expression of the consumer's, for its instance that reads an element."""
        units = {axis.var: axis.dom.min for axis in consumer.block.iter_vars}
        placed = ir.substitute(expr, {**units, **values})
        return ir.substitute(placed, dict(zip(symbols, element, strict=True)))

    def with_addends(store: Stmt) -> Stmt:
        initial = store.value
        terms = [(sign, at_element(term, list(store.indices))) for sign, term in addends]
        if ir.accesses([term for _, term in terms], result.buffer):
            # The addend must not look like an update of the element that it initializes.
            terms = [(sign, rounded(term)) for sign, term in terms]
        is_zero = isinstance(initial, tirx.IntImm | tirx.FloatImm) and initial.value == 0
        drops_zero = is_zero and terms and not isinstance(terms[0][1], tirx.FloatImm)
        return ir.replace(store, value=signed_sum(terms if drops_zero else [(1, initial), *terms]))

    func = consumer.replaced_by()
    for cursor in (producer, *initializers):
        node = find_again(func, cursor).node
        if cursor is not producer:
            node = ir.rewrite(node, tirx.BufferStore, with_addends)
        elif has_init:
            node = ir.replace_block(node, init=with_addends(node.block.init))
        node = ir.redirect(node, temporary, result.buffer, partial(at_element, result.indices))
        func = find_again(func, cursor).replaced_by(update_regions(node))
    return with_temporaries(func)
