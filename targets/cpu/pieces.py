"""Cuts a candidate of a search into pieces, whose code other candidates can reuse.

Most candidates differ from earlier ones in a few of their top-level nests. The pieces of one must
run as fast as the function would as a whole, because the winner is compiled that way.
"""

from collections.abc import Hashable

import tvm_ffi

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Linear
from tilewright.programs.analysis.outlining import outline, top_level_nests
from tilewright.programs.analysis.statements import size_variables
from tilewright.programs.ir import Buffer, Func
from tilewright.programs.lowering.block_lowering import Window, with_alignment

from .passes.vectors.dot_factors import NARROW_INTEGERS

MIN_OPERATIONS_FOR_A_THREAD = 2_000_000
"""Each piece wakes the threads anew, which would show in the time of a program with less work."""


def _has_own_layout(buffer: Buffer, func: Func) -> bool:
    """Whether lowering may pad a temporary's rows or bias its bytes, for all its users at once."""
    whole = Window([Linear()] * len(buffer.shape), list(buffer.shape))
    is_padded = not ir.same(with_alignment(whole, buffer, func).shape, whole.shape)
    return is_padded or ir.dtype_of(buffer) in NARROW_INTEGERS


def pieces_of(func: Func) -> list[Func]:
    """Returns a function for each top-level nest, or for each run of them that must stay one."""
    nests = top_level_nests(func)
    starts = set(range(len(nests)))
    for buffer in ir.temporaries(func):
        if _has_own_layout(buffer, func):
            users = [n for n, nest in enumerate(nests) if ir.uses(nest, [buffer])]
            starts -= set(range(users[0] + 1, users[-1] + 1) if users else ())
    return outline(func, sorted(starts))


def key_of(piece: Func) -> Hashable:
    """Returns a key that is equal for pieces with the same code, in any process."""
    return int(tvm_ffi.structural_hash(piece)), *(str(var.name) for var in size_variables(piece))
