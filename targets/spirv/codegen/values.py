"""Scalars in a module, with arithmetic that emits instructions.

Types narrower than 32 bits live in 32-bit registers, so that they need only the storage features.
Narrow integers wrap at each step. Narrow floats round where the program casts or stores.
"""

from typing import Any, TypeAlias

from tilewright.programs.dtypes import numpy_type

from .module import Module
from .opcodes import Decoration, Glsl, Op

_REGISTERS = {
    **dict.fromkeys(("float16", "bfloat16"), "float32"),
    **dict.fromkeys(("int8", "int16"), "int32"),
    **dict.fromkeys(("uint8", "uint16"), "uint32"),
}
Operand: TypeAlias = "Value | float"


def register_type(dtype: str) -> str:
    return _REGISTERS.get(dtype, dtype)


def constant(module: Module, number: float, dtype: str) -> "Value":
    if dtype in ("float16", "bfloat16"):
        number = float(numpy_type(dtype).type(number))
    return Value(module, module.constant(number, register_type(dtype)), dtype)


class Value:
    __slots__ = ("dtype", "id", "kind", "module", "type")

    def __init__(self, module: Module, id: int, dtype: str) -> None:
        self.module, self.id, self.dtype = module, id, dtype
        held = register_type(dtype)
        self.kind, self.type = held[0], module.scalar(held)
        """The kind is f, i, u or b."""

    def like(self, other: Operand) -> "Value":
        return other if isinstance(other, Value) else constant(self.module, other, self.dtype)

    def apply(self, op: int, *others: Operand, dtype: str | None = None) -> "Value":
        module, ids = self.module, [self.like(other).id for other in others]
        kind = module.scalar(register_type(dtype)) if dtype else self.type
        return Value(module, module.pure(op, kind, self.id, *ids), dtype or self.dtype)

    def glsl(self, op: int, *others: Operand) -> "Value":
        ids = [self.like(other).id for other in others]
        return Value(self.module, self.module.glsl(op, self.type, self.id, *ids), self.dtype)

    def _arithmetic(self, on_floats: int, on_integers: int, other: Operand) -> "Value":
        if self.kind == "f":
            return self.apply(on_floats, other)
        if self.kind == "b":
            wide = self.cast("uint32")._arithmetic(0, on_integers, self.like(other).cast("uint32"))
            return (wide & 1).cast("bool")
        return self.apply(on_integers, other).wrapped()

    def wrapped(self) -> "Value":
        if self.dtype not in _REGISTERS or self.kind == "f":
            return self
        spare = 32 - 8 * numpy_type(self.dtype).itemsize
        return self.apply(Op.ShiftLeftLogical, spare) >> spare

    def exactly(self) -> "Value":
        """Keep the driver from reordering or fusing the operation that gave this value."""
        self.module.decorate(self.id, Decoration.NoContraction)
        return self

    def __add__(self, other: Operand) -> "Value":
        return self._arithmetic(Op.FAdd, Op.IAdd, other)

    def __sub__(self, other: Operand) -> "Value":
        return self._arithmetic(Op.FSub, Op.ISub, other)

    def __mul__(self, other: Operand) -> "Value":
        return self._arithmetic(Op.FMul, Op.IMul, other)

    def __truediv__(self, other: Operand) -> "Value":
        """For integers, division that rounds toward zero."""
        return self._arithmetic(Op.FDiv, Op.SDiv if self.kind == "i" else Op.UDiv, other)

    def __rsub__(self, other: float) -> "Value":
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> "Value":
        return self.like(other) / self

    def remainder(self, other: Operand) -> "Value":
        # Vulkan leaves OpSRem and OpSMod undefined for negative operands.
        quotient = self / other
        return self - (quotient.glsl(Glsl.Trunc) if self.kind == "f" else quotient) * other

    def __floordiv__(self, other: Operand) -> "Value":
        if self.kind != "i":
            return (self / other).glsl(Glsl.Floor) if self.kind == "f" else self / other
        rest = self.remainder(other)
        overshoots = ~rest.equals(0) & ((rest ^ other) < 0)
        return self / other - overshoots.cast(self.dtype)

    def __mod__(self, other: Operand) -> "Value":
        return self - self // other * other

    def __neg__(self) -> "Value":
        return self.apply(Op.FNegate if self.kind == "f" else Op.SNegate)

    def __abs__(self) -> "Value":
        return self.glsl(Glsl.FAbs) if self.kind == "f" else self.max(0 - self)

    def _compare(self, ops: tuple[int, int, int], other: Operand) -> "Value":
        if self.kind == "b":
            return self.cast("uint32")._compare(ops, self.like(other).cast("uint32"))
        return self.apply(ops["fiu".index(self.kind)], other, dtype="bool")

    def __lt__(self, other: Operand) -> "Value":
        return self._compare((Op.FOrdLessThan, Op.SLessThan, Op.ULessThan), other)

    def __le__(self, other: Operand) -> "Value":
        return self._compare((Op.FOrdLessThanEqual, Op.SLessThanEqual, Op.ULessThanEqual), other)

    def __gt__(self, other: Operand) -> "Value":
        return self.like(other) < self

    def __ge__(self, other: Operand) -> "Value":
        return self.like(other) <= self

    def equals(self, other: Operand) -> "Value":
        return self._compare((Op.FOrdEqual, Op.IEqual, Op.IEqual), other)

    def __and__(self, other: Operand) -> "Value":
        return self.apply(Op.LogicalAnd if self.kind == "b" else Op.BitwiseAnd, other)

    def __or__(self, other: Operand) -> "Value":
        return self.apply(Op.LogicalOr if self.kind == "b" else Op.BitwiseOr, other)

    def __xor__(self, other: Operand) -> "Value":
        return self.apply(Op.LogicalNotEqual if self.kind == "b" else Op.BitwiseXor, other)

    def __invert__(self) -> "Value":
        return self.apply(Op.LogicalNot if self.kind == "b" else Op.Not).wrapped()

    def __lshift__(self, other: Operand) -> "Value":
        return self.apply(Op.ShiftLeftLogical, other).wrapped()

    def __rshift__(self, other: Operand) -> "Value":
        return self.apply(
            Op.ShiftRightArithmetic if self.kind == "i" else Op.ShiftRightLogical, other
        )

    def select(self, yes: Any, no: Any) -> "Value":
        """One of two values, by this condition. One of them may be a number."""
        sample: Value = yes if isinstance(yes, Value) else no
        return self.apply(Op.Select, sample.like(yes), sample.like(no), dtype=sample.dtype)

    def min(self, other: Operand) -> "Value":
        return (self < other).select(self, other)

    def max(self, other: Operand) -> "Value":
        return (self > other).select(self, other)

    def is_nan(self) -> "Value":
        return self.apply(Op.IsNan, dtype="bool")

    def is_infinite(self) -> "Value":
        return self.apply(Op.IsInf, dtype="bool")

    def relabelled(self, dtype: str) -> "Value":
        """The same register as another type of its width."""
        if register_type(dtype) == register_type(self.dtype):
            return Value(self.module, self.id, dtype)
        return self.apply(Op.Bitcast, dtype=dtype)

    def cast(self, dtype: str) -> "Value":
        if dtype == self.dtype:
            return self
        held, own = register_type(dtype), register_type(self.dtype)
        if dtype == "bool":
            return ~self.equals(0)
        if self.kind == "b":
            return self.select(constant(self.module, 1, dtype), 0)
        if held[0] == "f":
            op = {"f": Op.FConvert, "i": Op.ConvertSToF, "u": Op.ConvertUToF}[self.kind]
            wide = self if held == own else self.apply(op, dtype=held)
            return wide.relabelled(dtype).rounded()
        if self.kind == "f":
            op = Op.ConvertFToS if held[0] == "i" else Op.ConvertFToU
            return self.apply(op, dtype=dtype).wrapped()
        resized = self
        if held[-2:] != own[-2:]:
            op = Op.SConvert if self.kind == "i" else Op.UConvert
            resized = self.apply(op, dtype=own[:-2] + held[-2:])
        return resized.relabelled(dtype).wrapped()

    def rounded(self) -> "Value":
        is_narrow = self.kind == "f" and self.dtype in _REGISTERS
        return self.bits().as_bits_of(self.dtype) if is_narrow else self

    def bits(self) -> "Value":
        """Its representation, as an unsigned integer of its own size."""
        module, unsigned = self.module, f"uint{8 * numpy_type(self.dtype).itemsize}"
        if self.dtype == "float16":
            zero = module.constant(0, "float32")
            pair = module.pure(Op.CompositeConstruct, module.vector("float32", 2), self.id, zero)
            return Value(
                module, module.glsl(Glsl.PackHalf2x16, module.scalar("uint32"), pair), unsigned
            )
        if self.dtype == "bfloat16":
            whole = self.relabelled("uint32")
            nearest = (whole + ((whole >> 16) & 1) + 0x7FFF) >> 16
            return self.is_nan().select((whole >> 16) | 0x40, nearest).relabelled(unsigned)
        return self.relabelled(unsigned).wrapped()

    def as_bits_of(self, dtype: str) -> "Value":
        """The inverse of :meth:`bits`."""
        module = self.module
        if dtype == "float16":
            pair = module.glsl(Glsl.UnpackHalf2x16, module.vector("float32", 2), self.id)
            return Value(
                module, module.pure(Op.CompositeExtract, module.scalar("float32"), pair, 0), dtype
            )
        if dtype == "bfloat16":
            return (self.relabelled("uint32") << 16).relabelled(dtype)
        return self.relabelled(dtype).wrapped()
