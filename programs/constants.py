"""Constant parameters, and the work of a function that depends on them alone.

A function only marks which of its parameters are constant. The values are never in the IR, so that
keys, records and code serve any weights.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from . import ir
from .analysis.declarations import params_of
from .analysis.nests import TopLevelNest, top_level_nests
from .encodings import CONSTANTS, tags, with_tags
from .ir import Buffer, Func


def constant_names(func: Func) -> set[str]:
    """Returns the names of the parameters, buffers or scalars, that are marked as constant."""
    return set(tags(func, CONSTANTS))


def with_constant_names(func: Func, names: Iterable[str]) -> Func:
    """Returns the function with just these of its inputs marked as constant."""
    return with_tags(func, CONSTANTS, dict.fromkeys(names, "constant"))


def constant_buffers(func: Func) -> set[Buffer]:
    """Returns the buffers of a function, scheduled or not, whose contents precede any call.

    They are the constant parameters, and the temporaries that top-level nests compute from those
    alone. Such nests run once, when the kernel is built. With no constant parameter there are none.
    """
    if not (names := constant_names(func)):
        return set()
    nests = top_level_nests(func)
    prepared = {
        nests[n].buffers[at] for n in constant_nests(func, nests) for at in nests[n].written
    }
    return prepared | {buffer for buffer in params_of(func).buffers if buffer.name in names}


def _variables(nest: TopLevelNest) -> frozenset[int]:
    """Returns the addresses of all that a nest uses: buffers, their sizes, scalars and loops."""
    if _variables not in nest.memo:
        shapes = [buffer.shape for buffer in nest.buffers.values()]
        nest.memo[_variables] = nest.used.union(map(hash, ir.variables([nest.stmt, shapes])))
    found: frozenset[int] = nest.memo[_variables]
    return found


def unfinished_buffers(nests: Sequence[TopLevelNest]) -> list[set[int]]:
    """Returns, for each nest, the addresses of those of its buffers that it or a later one writes.

    A nest must keep its place among the writers of these.
    """
    last_write = {at: n for n, nest in enumerate(nests) for at in nest.written}
    return [{at for at in nest.used if last_write.get(at, -1) >= n} for n, nest in enumerate(nests)]


def constant_nests(func: Func, nests: Sequence[TopLevelNest]) -> set[int]:
    """Returns the numbers of those of a function's top-level nests that may run before any call."""
    if not (names := constant_names(func)):
        return set()
    params = params_of(func)
    varying = {at for at, name in params.names.items() if name not in names}
    varying.update(map(hash, params.sizes))
    users, unfinished = defaultdict[int, list[int]](list), unfinished_buffers(nests)
    for n, nest in enumerate(nests):
        for at in _variables(nest):
            users[at].append(n)
    constant = {n for n, nest in enumerate(nests) if nest.written}
    pending = [*varying]
    while pending:
        for n in constant.intersection(users[pending.pop()]):
            constant.remove(n)
            # What it reads before the last write must be computed in the call too.
            pending += (new := unfinished[n] - varying)
            varying |= new
    return constant
