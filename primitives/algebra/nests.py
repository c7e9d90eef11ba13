"""What the algebraic steps share: finding a plain nest, and writing new ones in its place."""

from collections.abc import Iterable, Sequence

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.algebra.definitions import Axes, Definition, Definitions
from tilewright.programs.algebra.factors import float_term
from tilewright.programs.algebra.identities import Identity, identities_of, with_identities
from tilewright.programs.analysis.declarations import temporaries_of
from tilewright.programs.errors import ScheduleError
from tilewright.programs.ir import Buffer, Expr, Func, Stmt, Var

from ..core.arguments import BlockLike
from ..core.base import ScheduleBase
from ..core.cursor import block_names, find_block, leaf_blocks, new_temporary, with_temporaries
from ..core.index_checks import checked_accesses


def plain_nest(
    name: str,
    spatial: Axes,
    body: Stmt,
    reducing: Axes = (),
    init: Stmt | None = None,
    conditions: Sequence[Expr] = (),
) -> Stmt:
    """Returns a block in one loop for each axis. It gets variables of its own."""
    axes = [ir.new_axis(var, extent) for var, extent in spatial]
    axes += [ir.new_axis(var, extent, ir.REDUCE) for var, extent in reducing]
    loops = {
        var: tirx.Var(str(var.name).removeprefix("v").lstrip("_") or "i", ir.dtype_of(var))
        for var, _ in (*spatial, *reducing)
    }
    tests = [ir.substitute(condition, loops) for condition in conditions]
    block = ir.new_block(name, axes, list(loops.values()), body, tests, init)
    return ir.with_fresh_variables(
        ir.grid([(loops[v], n) for v, n in (*spatial, *reducing)], block)
    )


def variables_of(axes: Axes) -> list[Var]:
    return [var for var, _ in axes]


def used_axes(axes: Axes, node: ir.Tree) -> list[tuple[Var, int]]:
    used = ir.variables(node)
    return [axis for axis in axes if axis[0] in used]


class Rewrite:
    """Collects the nests and the temporaries that take the place of some plain nests."""

    def __init__(self, func: Func) -> None:
        self._func, self._names = func, block_names(func)
        self._buffers: list[Buffer] = []
        self._replaced: dict[str, Sequence[Stmt]] = {}

    def block_name(self, wanted: str) -> str:
        self._names.add(name := ir.unique_name(wanted, self._names))
        return name

    def temporary(self, wanted: str, shape: Iterable[int], dtype: str) -> Buffer:
        name = ir.unique_name(wanted, [str(buffer.name) for buffer in self._buffers])
        self._buffers.append(new_temporary(self._func, name, list(shape), dtype, "global"))
        return self._buffers[-1]

    def written_from(self, block: Definition) -> set[Buffer]:
        """Returns the buffers that a block or any later one writes."""
        return {b for cursor in leaf_blocks(self._func)[block.position :] for b in cursor.written}

    def replace(self, block: Definition, *nests: Stmt) -> None:
        self._replaced[block.name] = nests

    def result(self) -> Func:
        """Returns the new function, without the producers that have lost their last reader."""
        func, inputs = self._func, set[Buffer]()
        for name, nests in self._replaced.items():
            cursor = find_block(func, name)
            assert cursor is not None
            inputs.update(cursor.read)
            func = cursor.at([cursor.node, *reversed(cursor.loops)][-1]).replaced_by(*nests)
        for block in reversed(Definitions(func, only_plain=True, symbolic=True).blocks):
            buffer, cursor = block.store.buffer, find_block(func, block.name)
            if cursor is None or buffer not in inputs or buffer not in temporaries_of(func):
                continue
            users = [other for other in leaf_blocks(func, [buffer]) if other.name != block.name]
            if not users and not checked_accesses(func, cursor.node):
                inputs.update(cursor.read)
                func = cursor.replaced_by()
        return with_temporaries(func, *self._buffers)


class AlgebraBase(ScheduleBase):
    """The base of the families of steps that apply an identity."""

    def _plain_block(
        self, block: BlockLike, symbolic: bool = False
    ) -> tuple[Definitions, Definition]:
        name, definitions = self._inner_block(block).name, Definitions(self._func, True, symbolic)
        if (found := definitions.named(name)) is None:
            raise ScheduleError(
                f'needs "{name}" to be one store, alone in a top-level nest with one serial loop '
                f"{'of constant extent ' * (not symbolic)}for each axis. Apply it before tiling, "
                "or after compute_root."
            )
        return definitions, found

    def _original_sum(self, definitions: Definitions, block: Definition) -> Definition:
        """Returns a float sum as the unscheduled program has it, where the check allows for it."""
        if (term := float_term(block)) is None:
            raise ScheduleError(f'needs a float32 or float64 sum, unlike "{block.name}".')
        if not definitions.reads_final_values(block, term):
            raise ScheduleError(f'needs what "{block.name}" reads not to be overwritten later.')
        original = Definitions(self.program.func, False, symbolic=True).named(block.name)
        is_rewritten = any(x.block == block.name for x in identities_of(self._func))
        if original is None or float_term(original) is None or is_rewritten:
            raise ScheduleError(
                f'needs a sum of the program itself, and "{block.name}" comes from an earlier step.'
            )
        return original

    def _commit_identities(self, func: Func, identities: Iterable[Identity]) -> None:
        self._commit_unproved(with_identities(func, identities))
