"""Notes which temporaries carry no value between the iterations of the loops around all their uses.

Lowering asks that of each temporary. Once a nest's loops are trimmed, isl may take minutes to
answer, though trimming cannot change the answer. So ``skip_masked`` leaves a note, which holds for
that very nest and lapses if a later step changes it.
"""

import json
from collections.abc import Iterable

import tvm_ffi

from ..analysis.nests import nests_using
from ..ir import Buffer, Func, Stmt

_ATTRIBUTE = "tilewright.local_buffers"


def _digest(nest: Stmt) -> int:
    return int(tvm_ffi.structural_hash(nest, map_free_vars=True))


def _notes(func: Func) -> dict[str, int]:
    return dict(json.loads(func.attrs.get(_ATTRIBUTE, "{}")))


def with_local_buffers(func: Func, nest: Stmt, buffers: Iterable[Buffer]) -> Func:
    added = dict.fromkeys((str(buffer.name) for buffer in buffers), _digest(nest))
    return func.with_attr(_ATTRIBUTE, json.dumps(_notes(func) | added)) if added else func


def is_noted_as_local(func: Func, buffer: Buffer) -> bool:
    if (digest := _notes(func).get(str(buffer.name))) is None:
        return False
    return [_digest(nest.stmt) for nest in nests_using(func, [buffer])] == [digest]
