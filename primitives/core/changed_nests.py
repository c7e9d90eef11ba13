"""Cutting the proof of a step down to the top-level nests that the step changed."""

from collections.abc import Sequence

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.declarations import params_of
from tilewright.programs.analysis.nests import (
    TopLevelNest,
    body_of,
    top_level_nests,
    used_by,
    written_by,
)
from tilewright.programs.ir import Func

_Nests = Sequence[TopLevelNest]


def changed_parts(before: Func, after: Func) -> tuple[Func, Func] | None:
    """Returns the nests in which two functions differ, as two functions with the same arguments.

    What the other nests use is among the arguments. So if the two parts are equivalent and free of
    races, so are the wholes. Returns None if no nest can be left out.
    """
    params = params_of(before)
    if params != params_of(after) and not ir.all_same(before.params, after.params):
        return None
    old, new, earlier = _without_leading(top_level_nests(before), top_level_nests(after))
    old, new, later = _without_leading(old[::-1], new[::-1])
    old, new, others = old[::-1], new[::-1], [*earlier, *later]
    buffers = {at: buffer for nest in (*old, *new) for at, buffer in nest.buffers.items()}
    shared = used_by(others).intersection(buffers)
    if not others or _mixes_operators([*old, *new], others):
        return None
    # A new user can end a temporary's being private to a parallel loop of another nest.
    if not all(at in params.by_address for at in shared - used_by(old)):
        return None
    arguments = {at: b for at, b in buffers.items() if at in shared or at in params.by_address}

    def part(nests: _Nests) -> Func:
        own = [buffers[at] for at in used_by(nests).difference(arguments)]
        root = ir.replace_block(before.body, body=body_of(nests) or ir.no_op(), alloc_buffers=own)
        return tirx.PrimFunc([*params.scalars, *arguments.values()], root)

    return part(old), part(new)


def _without_leading(old: _Nests, new: _Nests) -> tuple[_Nests, _Nests, _Nests]:
    """Takes out the nests that both have, and that could run first in both. Returns those last."""
    pairs = enumerate(zip(old, new, strict=False))
    start = next((n for n, (a, b) in pairs if a is not b), min(len(old), len(new)))
    first, old, new = old[:start], old[start:], new[start:]
    free = set(old).intersection(new)
    if [nest for nest in old if nest in free] != [nest for nest in new if nest in free]:
        return old, new, first
    while (still_free := _able_to_lead(new, _able_to_lead(old, free))) != free:
        free = still_free
    rest = [[nest for nest in nests if nest not in free] for nests in (old, new)]
    return rest[0], rest[1], [*first, *free]


def _able_to_lead(nests: _Nests, free: set[TopLevelNest]) -> set[TopLevelNest]:
    """Returns those of the free nests that depend on no earlier nest which stays behind."""
    written, used, able = set[int](), set[int](), set[TopLevelNest]()
    for nest in nests:
        if nest in free and written.isdisjoint(nest.used) and used.isdisjoint(nest.written):
            able.add(nest)
        else:
            written |= nest.written
            used |= nest.used
    return able


def _mixes_operators(changed: _Nests, others: _Nests) -> bool:
    """Whether other nests update one of the changed nests' buffers with another operator.

    Only a buffer's first operator counts as a reduction, for targets too. A part cannot tell which.
    """
    written = written_by(changed)
    theirs = {u for nest in others if not written.isdisjoint(nest.written) for u in nest.updates}
    return any(
        buffer == other_buffer and operator is not other_operator
        for other_buffer, other_operator in theirs
        for nest in changed
        for buffer, operator in nest.updates
    )
