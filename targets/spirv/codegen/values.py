"""Scalar SSA values, with Python operators that emit the instructions for them.

These operators are SPIR-V's own: a float division may be 2.5 ulps off, and an integer division by
zero or a cast that does not fit is undefined. ``operators.py`` and ``conversions.py`` build the
operators of programs from them.

Types narrower than 32 bits live in 32-bit registers, so that a device needs only the features for
storing them. Narrow integers wrap after each operation. Narrow floats are rounded only where the
program casts or stores them.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import TypeAlias

import numpy as np

from tilewright.programs.dtypes import numpy_type

from .module import ModuleBuilder
from .opcodes import Decoration, Op, StorageClass

_REGISTER_TYPES = {
    **dict.fromkeys(("float16", "bfloat16"), "float32"),
    **dict.fromkeys(("int8", "int16"), "int32"),
    **dict.fromkeys(("uint8", "uint16"), "uint32"),
}
SIGN_BIT = 1 << 31
ValueLike: TypeAlias = "Value | float"


def register_type(dtype: str) -> str:
    """Return the type of the register that holds a value of the given type."""
    return _REGISTER_TYPES.get(dtype, dtype)


def bit_width(dtype: str) -> int:
    return 8 * numpy_type(dtype).itemsize


def constant(module: ModuleBuilder, number: float, dtype: str) -> "Value":
    if dtype in ("float16", "bfloat16"):
        with np.errstate(over="ignore"):
            number = float(numpy_type(dtype).type(number))
    return Value(module, module.constant(number, register_type(dtype)), dtype)


def component(module: ModuleBuilder, composite: int, index: int, dtype: str) -> "Value":
    """Return one member of a vector or a struct."""
    return Value(
        module,
        module.pure(Op.CompositeExtract, module.scalar(register_type(dtype)), composite, index),
        dtype,
    )


def from_words(words: Sequence["Value"], dtype: str) -> "Value":
    """Return the value whose register holds these words. The inverse of :meth:`Value.words`."""
    if len(words) == 1:
        return words[0].bitcast(dtype)
    module = words[0].module
    pair = module.pure(Op.CompositeConstruct, module.vector("uint32", 2), words[1].id, words[0].id)
    return Value(module, module.pure(Op.Bitcast, module.scalar(dtype), pair), dtype)


def subroutine(emit: Callable[..., "Value"]) -> Callable[..., "Value"]:
    """Make a long computation a function of the module, so that each use is only a call.

    Its result must have the type of its first operand. Drivers inline it, and far faster than
    Python could emit a copy for each element of a register tile.
    """

    @wraps(emit)
    def call(*operands: Value) -> Value:
        first, dtypes = operands[0], [x.dtype for x in operands]
        module, key = first.module, (emit, *dtypes)

        def body(ids: list[int]) -> int:
            return emit(*(Value(module, *pair) for pair in zip(ids, dtypes, strict=True))).id

        if key not in module.subroutines:
            module.subroutines[key] = module.function(first.type, [x.type for x in operands], body)
        ids = module.subroutines[key], *(x.id for x in operands)
        return Value(module, module.pure(Op.FunctionCall, first.type, *ids), first.dtype)

    return call


def iterate(
    state: Sequence["Value"],
    goes_on: Callable[..., "Value"],
    step: Callable[..., Sequence["Value"]],
) -> list["Value"]:
    """Emit ``while goes_on(*state): state = step(*state)``, and return the final state."""
    module = state[0].module
    variables = [module.variable(StorageClass.Function, value.type) for value in state]

    def load() -> list[Value]:
        return [
            Value(module, module.result(Op.Load, value.type, variable), value.dtype)
            for value, variable in zip(state, variables, strict=True)
        ]

    def store(values: Sequence[Value]) -> None:
        for value, variable in zip(values, variables, strict=True):
            module.emit(Op.Store, variable, value.id)

    store(state)
    module.loop(lambda: goes_on(*load()).id, lambda: store(step(*load())))
    return load()


class Value:
    """The id of a scalar in a module, with its type in the program."""

    __slots__ = ("dtype", "id", "kind", "module", "type")

    def __init__(self, module: ModuleBuilder, id: int, dtype: str) -> None:
        self.module, self.id, self.dtype = module, id, dtype
        register = register_type(dtype)
        # The kind is "f" for float, "i" for signed, "u" for unsigned or "b" for bool.
        self.kind, self.type = register[0], module.scalar(register)

    def like(self, other: ValueLike) -> "Value":
        """Return a number as a constant of this value's type. A value is returned as it is."""
        return other if isinstance(other, Value) else constant(self.module, other, self.dtype)

    def apply(self, op: int, *others: ValueLike, dtype: str | None = None) -> "Value":
        """Emit an instruction on this value and others. The result has this type by default."""
        module, ids = self.module, [self.like(other).id for other in others]
        type_id = module.scalar(register_type(dtype)) if dtype else self.type
        return Value(module, module.pure(op, type_id, self.id, *ids), dtype or self.dtype)

    def glsl(self, op: int, *others: ValueLike) -> "Value":
        """Emit a GLSL.std.450 instruction on this value and others."""
        ids = [self.like(other).id for other in others]
        return Value(self.module, self.module.glsl(op, self.type, self.id, *ids), self.dtype)

    def _arithmetic(self, on_floats: int, on_integers: int, other: ValueLike) -> "Value":
        if self.kind == "f":
            return self.apply(on_floats, other).precise()
        return self.apply(on_integers, other).wrapped()

    def precise(self) -> "Value":
        """Forbid the driver to reassociate, cancel or fuse the operation that gave this value."""
        self.module.decorate(self.id, Decoration.NoContraction)
        return self

    def wrapped(self) -> "Value":
        """Return a narrow integer reduced to its type's range, by sign or zero extension."""
        if self.dtype not in _REGISTER_TYPES or self.kind == "f":
            return self
        unused_bits = 32 - bit_width(self.dtype)
        return self.apply(Op.ShiftLeftLogical, unused_bits) >> unused_bits

    def __add__(self, other: ValueLike) -> "Value":
        return self | other if self.kind == "b" else self._arithmetic(Op.FAdd, Op.IAdd, other)

    def __sub__(self, other: ValueLike) -> "Value":
        return self ^ other if self.kind == "b" else self._arithmetic(Op.FSub, Op.ISub, other)

    def __mul__(self, other: ValueLike) -> "Value":
        return self & other if self.kind == "b" else self._arithmetic(Op.FMul, Op.IMul, other)

    def __truediv__(self, other: ValueLike) -> "Value":
        """Divide. The quotient of integers is rounded toward zero."""
        return self._arithmetic(Op.FDiv, Op.SDiv if self.kind == "i" else Op.UDiv, other)

    def __rsub__(self, other: float) -> "Value":
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> "Value":
        return self.like(other) / self

    def __neg__(self) -> "Value":
        return self.apply(Op.FNegate) if self.kind == "f" else 0 - self

    def __abs__(self) -> "Value":
        if self.kind != "f":
            return self.max(-self) if self.kind == "i" else self
        # GLSL's FAbs need not preserve NaN.
        top, *rest = self.words()
        return from_words([top & (SIGN_BIT - 1), *rest], self.dtype)

    def _compare(self, ops: tuple[int, int, int], other: ValueLike) -> "Value":
        """Compare by one of three opcodes: for floats, for signed and for unsigned integers."""
        if self.kind == "b":
            return self.cast("uint32")._compare(ops, self.like(other).cast("uint32"))
        return self.apply(ops["fiu".index(self.kind)], other, dtype="bool")

    def __lt__(self, other: ValueLike) -> "Value":
        return self._compare((Op.FOrdLessThan, Op.SLessThan, Op.ULessThan), other)

    def __le__(self, other: ValueLike) -> "Value":
        return self._compare((Op.FOrdLessThanEqual, Op.SLessThanEqual, Op.ULessThanEqual), other)

    def __gt__(self, other: ValueLike) -> "Value":
        return self.like(other) < self

    def __ge__(self, other: ValueLike) -> "Value":
        return self.like(other) <= self

    def equals(self, other: ValueLike) -> "Value":
        return self._compare((Op.FOrdEqual, Op.IEqual, Op.IEqual), other)

    def __and__(self, other: ValueLike) -> "Value":
        return self.apply(Op.LogicalAnd if self.kind == "b" else Op.BitwiseAnd, other)

    def __or__(self, other: ValueLike) -> "Value":
        return self.apply(Op.LogicalOr if self.kind == "b" else Op.BitwiseOr, other)

    def __xor__(self, other: ValueLike) -> "Value":
        return self.apply(Op.LogicalNotEqual if self.kind == "b" else Op.BitwiseXor, other)

    def __invert__(self) -> "Value":
        return self.apply(Op.LogicalNot if self.kind == "b" else Op.Not).wrapped()

    def __lshift__(self, other: ValueLike) -> "Value":
        return self.apply(Op.ShiftLeftLogical, other).wrapped()

    def __rshift__(self, other: ValueLike) -> "Value":
        return self.apply(
            Op.ShiftRightArithmetic if self.kind == "i" else Op.ShiftRightLogical, other
        )

    def select(self, if_true: ValueLike, if_false: ValueLike) -> "Value":
        """Choose by this condition. At most one of the two choices may be a Python number."""
        typed = next(x for x in (if_true, if_false) if isinstance(x, Value))
        return self.apply(Op.Select, typed.like(if_true), typed.like(if_false), dtype=typed.dtype)

    def _unless_beaten(self, wins: "Value", other: ValueLike) -> "Value":
        """Return this value if it wins or is NaN. Nothing wins against another that is NaN."""
        return (wins | self.is_nan() if self.kind == "f" else wins).select(self, other)

    def min(self, other: ValueLike) -> "Value":
        return self._unless_beaten(self < other, other)

    def max(self, other: ValueLike) -> "Value":
        return self._unless_beaten(self > other, other)

    def is_nan(self) -> "Value":
        return self.apply(Op.IsNan, dtype="bool")

    def is_infinite(self) -> "Value":
        return self.apply(Op.IsInf, dtype="bool")

    def bitcast(self, dtype: str) -> "Value":
        """Return the same register bits as another type whose register has the same width."""
        if register_type(dtype) == register_type(self.dtype):
            return Value(self.module, self.id, dtype)
        return self.apply(Op.Bitcast, dtype=dtype)

    def widened(self) -> "Value":
        """Return the same value in the type of its register."""
        return self.bitcast(register_type(self.dtype))

    def words(self) -> list["Value"]:
        """Return the register as one or two uint32, most significant first. It needs no int64."""
        if not self.dtype.endswith("64"):
            return [self.bitcast("uint32")]
        pair = self.module.pure(Op.Bitcast, self.module.vector("uint32", 2), self.id)
        return [component(self.module, pair, index, "uint32") for index in (1, 0)]

    def cast(self, dtype: str) -> "Value":
        """Convert as SPIR-V does: a float must fit an integer type, and 16 bits are not rounded."""
        if dtype == self.dtype:
            return self
        target, source = register_type(dtype), register_type(self.dtype)
        if dtype == "bool":
            return ~self.equals(0)
        if self.kind == "b":
            return self.select(constant(self.module, 1, dtype), 0)
        if target[0] == "f":
            op = {"f": Op.FConvert, "i": Op.ConvertSToF, "u": Op.ConvertUToF}[self.kind]
            wide = self if target == source else self.apply(op, dtype=target).precise()
            return wide.bitcast(dtype)
        if self.kind == "f":
            op = Op.ConvertFToS if target[0] == "i" else Op.ConvertFToU
            return self.apply(op, dtype=dtype).precise()
        resized = self
        if target[-2:] != source[-2:]:
            op = Op.SConvert if self.kind == "i" else Op.UConvert
            resized = self.apply(op, dtype=source[:-2] + target[-2:])
        return resized.bitcast(dtype).wrapped()
