"""A function's parameters and temporaries, read from TVM once and shared by its rewrites.

A large program has thousands, and reading them again would cost more than most steps do.
"""

from collections.abc import Sequence
from functools import cached_property, lru_cache

import tvm
from tvm import tirx

from .. import ir
from ..ir import Func, Stmt, Var


class Declarations:
    """One of TVM's arrays of buffers and scalars. Two are equal if they are the very same array."""

    def __init__(self, array: Sequence[Var]) -> None:
        self.array, self._address = array, array.__chandle__()  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash(self._address)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Declarations) and self._address == other._address

    def __contains__(self, var: Var) -> bool:
        return hash(var) in self.by_address

    @cached_property
    def by_address(self) -> dict[int, Var]:
        return {hash(var): var for var in ir.listed(self.array)}

    @cached_property
    def names(self) -> dict[int, str]:
        return {address: str(var.name) for address, var in self.by_address.items()}

    @cached_property
    def buffers(self) -> list[Var]:
        return list(filter(tirx.is_buffer_var, self.by_address.values()))

    @cached_property
    def scalars(self) -> list[Var]:
        return [var for var in self.by_address.values() if not tirx.is_buffer_var(var)]

    @cached_property
    def sizes(self) -> list[Var]:
        """The variables in the buffers' shapes, in order of appearance."""
        return list(dict.fromkeys(ir.collect([b.ty.shape for b in self.buffers], tirx.Var)))


@lru_cache(maxsize=32)
def _shared(declarations: Declarations) -> Declarations:
    return declarations


def params_of(func: Func) -> Declarations:
    return _shared(Declarations(func.params))


def temporaries_of(func: Func) -> Declarations:
    return _shared(Declarations(func.body.block.alloc_buffers))


_NO_RESULT = tvm.ir.TupleType([])
_NO_BODY = tirx.Evaluate(tirx.call_extern("int32", "tilewright.body"))
"""A call has side effects, so a function of this has the type of one that writes its arguments."""


@lru_cache(maxsize=32)
def _without_body(params: Declarations, attrs: ir.Node) -> Func:
    # The Python constructor would copy the array of parameters.
    return tirx._ffi_api.PrimFunc(params.array, _NO_BODY, _NO_RESULT, attrs, None)


def with_root_block(func: Func, **changes: Stmt | Sequence[Var]) -> Func:
    """Returns the function with some fields of its root block changed.

    TVM's constructor visits the whole body, so the body is put into a finished function instead.
    """
    root = ir.replace_block(func.body, **changes)
    empty = _without_body(params_of(func), func.attrs)
    return ir.rewrite(empty, tirx.Evaluate, lambda stmt: root if stmt.same_as(_NO_BODY) else stmt)


def with_allocations(func: Func, kept: set[int], added: Sequence[Var]) -> Func:
    """Returns the function with more temporaries, and without those whose address is not kept."""
    old = temporaries_of(func)
    buffers = {**old.by_address, **{hash(buffer): buffer for buffer in added}}
    buffers = {address: buffer for address, buffer in buffers.items() if address in kept}
    if buffers.keys() == old.by_address.keys():
        return func
    func = with_root_block(func, alloc_buffers=list(buffers.values()))
    new = temporaries_of(func)
    new.by_address = buffers
    new.names = {at: old.names.get(at) or str(buffer.name) for at, buffer in buffers.items()}
    return func
