"""Cutting a function between its top-level loop nests, into functions that run one after another.

Before, with a cut after the second nest::

    def main(X, W, Y):  S = matmul(X, W);  H = tanh(S);  Y = matmul(H, W)

After::

    def first(X, W, H):   S = matmul(X, W);  H = tanh(S)
    def second(H, W, Y):  Y = matmul(H, W)

A temporary that crosses a cut, as ``H`` does, becomes a parameter on both sides.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from tvm import tirx

from .. import ir
from ..encodings import TAGS, tags
from ..ir import Buffer, Func, Stmt, Var
from .statements import size_variables


def top_level_nests(func: Func) -> list[Stmt]:
    return ir.statements_of(func.body.block.body)


def outline(func: Func, starts: Sequence[int]) -> list[Func]:
    """Returns a function for each run of nests. ``starts`` has the number of each run's first.

    The parameters are the original's own variables: those that are only read, in the order of their
    first use, and then those that are written.
    """
    nests, temporaries = top_level_nests(func), set(ir.temporaries(func))
    shared = {*func.params, *temporaries}
    bodies = [ir.sequence(nests[start:end]) for start, end in pairwise([*starts, len(nests)])]
    uses = [list(dict.fromkeys(ir.collect(body, tirx.Var))) for body in bodies]
    users = Counter(var for used in uses for var in used if var in temporaries)
    holders = _holders_of_sizes(func)
    all_tags = {attribute: texts for attribute in TAGS if (texts := tags(func, attribute))}
    pieces = []
    for body, used in zip(bodies, uses, strict=True):
        written = dict.fromkeys(store.buffer for store in ir.collect(body, tirx.BufferStore))
        own = [var for var in used if users[var] == 1]
        if written.keys() <= set(own):
            own = [var for var in own if var not in written]  # A function needs some result.
        read = [var for var in used if var in shared and var not in written and users[var] != 1]
        params = [*read, *(buffer for buffer in written if buffer not in set(own))]
        if holders:
            params += _missing_holders(params, own, used, holders)
        root = ir.replace_block(func.body, body=body, alloc_buffers=own)
        piece = tirx.PrimFunc(params, root, attrs=func.attrs)
        for attribute, texts in all_tags.items():
            names = (str(var.name) for var in (*params, *own))
            kept = {name: texts[name] for name in names if name in texts}
            piece = piece.with_attr(attribute, kept) if kept else piece.without_attr(attribute)
        pieces.append(piece)
    return pieces


def corresponding_names(first: Func, second: Func) -> dict[str, str]:
    """Maps the names of one piece's parameters and temporaries to those of an equal piece."""
    theirs, ours = ([*func.params, *ir.temporaries(func)] for func in (first, second))
    return {str(a.name): str(b.name) for a, b in zip(theirs, ours, strict=True)}


def _holders_of_sizes(func: Func) -> dict[Var, Buffer]:
    """Maps each symbolic size to an argument that has it in its shape."""
    buffers = filter(tirx.is_buffer_var, func.params) if size_variables(func) else ()
    return {size: buffer for buffer in buffers for size in ir.variables(buffer.shape)}


def _missing_holders(
    params: Sequence[Var], own: Sequence[Buffer], used: Sequence[Var], holders: dict[Var, Buffer]
) -> list[Buffer]:
    """Returns the arguments that a piece must take as well, to know each size that it uses."""
    known = ir.variables([param.shape for param in params if tirx.is_buffer_var(param)])
    needed = dict.fromkeys([*used, *ir.collect([buffer.shape for buffer in own], tirx.Var)])
    return list(dict.fromkeys(holders[var] for var in needed if var in holders.keys() - known))
