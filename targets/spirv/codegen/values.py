"""Scalar SSA values, with Python operators that emit the instructions for them.

Types narrower than 32 bits live in 32-bit registers, so that a device needs only the features for
storing them. Narrow integers wrap after each operation. Narrow floats are rounded only where the
program casts or stores them.
"""

from typing import TypeAlias

from tilewright.programs.dtypes import numpy_type

from .module import ModuleBuilder
from .opcodes import Decoration, Glsl, Op

_REGISTER_TYPES = {
    **dict.fromkeys(("float16", "bfloat16"), "float32"),
    **dict.fromkeys(("int8", "int16"), "int32"),
    **dict.fromkeys(("uint8", "uint16"), "uint32"),
}
ValueLike: TypeAlias = "Value | float"


def register_type(dtype: str) -> str:
    """Return the type of the register that holds a value of the given type."""
    return _REGISTER_TYPES.get(dtype, dtype)


def constant(module: ModuleBuilder, number: float, dtype: str) -> "Value":
    if dtype in ("float16", "bfloat16"):
        number = float(numpy_type(dtype).type(number))
    return Value(module, module.constant(number, register_type(dtype)), dtype)


def component(module: ModuleBuilder, composite: int, index: int, dtype: str) -> "Value":
    """Return one member of a vector or a struct."""
    return Value(
        module,
        module.pure(Op.CompositeExtract, module.scalar(register_type(dtype)), composite, index),
        dtype,
    )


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
            return self.apply(on_floats, other)
        if self.kind == "b":
            wide = self.cast("uint32")._arithmetic(0, on_integers, self.like(other).cast("uint32"))
            return (wide & 1).cast("bool")
        return self.apply(on_integers, other).wrapped()

    def wrapped(self) -> "Value":
        """Return a narrow integer reduced to its type's range, by sign or zero extension."""
        if self.dtype not in _REGISTER_TYPES or self.kind == "f":
            return self
        unused_bits = 32 - 8 * numpy_type(self.dtype).itemsize
        return self.apply(Op.ShiftLeftLogical, unused_bits) >> unused_bits

    def precise(self) -> "Value":
        """Forbid the driver to reorder or fuse the operation that computed this value."""
        self.module.decorate(self.id, Decoration.NoContraction)
        return self

    def __add__(self, other: ValueLike) -> "Value":
        return self._arithmetic(Op.FAdd, Op.IAdd, other)

    def __sub__(self, other: ValueLike) -> "Value":
        return self._arithmetic(Op.FSub, Op.ISub, other)

    def __mul__(self, other: ValueLike) -> "Value":
        return self._arithmetic(Op.FMul, Op.IMul, other)

    def __truediv__(self, other: ValueLike) -> "Value":
        """Divide. The quotient of integers is rounded toward zero."""
        return self._arithmetic(Op.FDiv, Op.SDiv if self.kind == "i" else Op.UDiv, other)

    def __rsub__(self, other: float) -> "Value":
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> "Value":
        return self.like(other) / self

    def remainder(self, other: ValueLike) -> "Value":
        """Return the remainder that has the sign of the dividend, as C's ``%`` does."""
        # Vulkan leaves OpSRem and OpSMod undefined for negative operands.
        quotient = self / other
        return self - (quotient.glsl(Glsl.Trunc) if self.kind == "f" else quotient) * other

    def __floordiv__(self, other: ValueLike) -> "Value":
        if self.kind != "i":
            return (self / other).glsl(Glsl.Floor) if self.kind == "f" else self / other
        rest = self.remainder(other)
        overshoots = ~rest.equals(0) & ((rest ^ other) < 0)
        return self / other - overshoots.cast(self.dtype)

    def __mod__(self, other: ValueLike) -> "Value":
        return self - self // other * other

    def __neg__(self) -> "Value":
        return self.apply(Op.FNegate if self.kind == "f" else Op.SNegate)

    def __abs__(self) -> "Value":
        return self.glsl(Glsl.FAbs) if self.kind == "f" else self.max(0 - self)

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

    def min(self, other: ValueLike) -> "Value":
        return (self < other).select(self, other)

    def max(self, other: ValueLike) -> "Value":
        return (self > other).select(self, other)

    def is_nan(self) -> "Value":
        return self.apply(Op.IsNan, dtype="bool")

    def is_infinite(self) -> "Value":
        return self.apply(Op.IsInf, dtype="bool")

    def bitcast(self, dtype: str) -> "Value":
        """Return the same register bits as another type whose register has the same width."""
        if register_type(dtype) == register_type(self.dtype):
            return Value(self.module, self.id, dtype)
        return self.apply(Op.Bitcast, dtype=dtype)

    def cast(self, dtype: str) -> "Value":
        if dtype == self.dtype:
            return self
        target, source = register_type(dtype), register_type(self.dtype)
        if dtype == "bool":
            return ~self.equals(0)
        if self.kind == "b":
            return self.select(constant(self.module, 1, dtype), 0)
        if target[0] == "f":
            op = {"f": Op.FConvert, "i": Op.ConvertSToF, "u": Op.ConvertUToF}[self.kind]
            wide = self if target == source else self.apply(op, dtype=target)
            return wide.bitcast(dtype).rounded()
        if self.kind == "f":
            op = Op.ConvertFToS if target[0] == "i" else Op.ConvertFToU
            return self.apply(op, dtype=dtype).wrapped()
        resized = self
        if target[-2:] != source[-2:]:
            op = Op.SConvert if self.kind == "i" else Op.UConvert
            resized = self.apply(op, dtype=source[:-2] + target[-2:])
        return resized.bitcast(dtype).wrapped()

    def rounded(self) -> "Value":
        """Return a narrow float rounded to its type's precision. Other values are unchanged."""
        return (
            self.bits().as_bits_of(self.dtype)
            if (self.kind == "f" and self.dtype in _REGISTER_TYPES)
            else self
        )

    def bits(self) -> "Value":
        """Return the value's representation in memory, as an unsigned integer of the same size."""
        module, unsigned = self.module, f"uint{8 * numpy_type(self.dtype).itemsize}"
        if self.dtype == "float16":
            zero = module.constant(0, "float32")
            pair = module.pure(Op.CompositeConstruct, module.vector("float32", 2), self.id, zero)
            return Value(
                module, module.glsl(Glsl.PackHalf2x16, module.scalar("uint32"), pair), unsigned
            )
        if self.dtype == "bfloat16":
            # Round to nearest even. A NaN gets its quiet bit, so that it cannot become infinity.
            word = self.bitcast("uint32")
            nearest = (word + ((word >> 16) & 1) + 0x7FFF) >> 16
            return self.is_nan().select((word >> 16) | 0x40, nearest).bitcast(unsigned)
        return self.bitcast(unsigned).wrapped()

    def as_bits_of(self, dtype: str) -> "Value":
        """Return the value of a type that these bits represent. The inverse of :meth:`bits`."""
        module = self.module
        if dtype == "float16":
            pair = module.glsl(Glsl.UnpackHalf2x16, module.vector("float32", 2), self.id)
            return component(module, pair, 0, dtype)
        if dtype == "bfloat16":
            return (self.bitcast("uint32") << 16).bitcast(dtype)
        return self.bitcast(dtype).wrapped()
