"""Translating TIR expressions into closures that emit their instructions.

The body of a register tile is emitted hundreds of times as its loops are unrolled, and reading
TVM's nodes from Python is slow. So each node is read once, and its closure is called for each copy.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import tvm_ffi
from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Linear, Ranges
from tilewright.programs.errors import TargetError
from tilewright.programs.ir import Buffer, Expr, Var

from .math_functions import FUNCTIONS
from .memory import LANES, ArrayBuffer, DeclaredBuffer, Index
from .module import ModuleBuilder
from .opcodes import Capability, Glsl, Op, Scope
from .values import Value, constant, register_type

EmitValue: TypeAlias = Callable[[], Value]
"""A closure that emits an expression each time that it is called, and returns the result."""

_OPERATORS: dict[type, Callable[..., Value]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.Div: operator.truediv,
    tirx.Mod: Value.remainder,
    tirx.FloorDiv: operator.floordiv,
    tirx.FloorMod: operator.mod,
    tirx.Min: Value.min,
    tirx.Max: Value.max,
    tirx.LT: operator.lt,
    tirx.LE: operator.le,
    tirx.GT: operator.gt,
    tirx.GE: operator.ge,
    tirx.EQ: Value.equals,
    tirx.NE: lambda a, b: ~a.equals(b),
    **dict.fromkeys((tirx.And, tirx.BitwiseAnd), operator.and_),
    **dict.fromkeys((tirx.Or, tirx.BitwiseOr), operator.or_),
    tirx.Not: operator.invert,
    tirx.BitwiseNot: operator.invert,
    tirx.BitwiseXor: operator.xor,
    tirx.LShift: operator.lshift,
    tirx.RShift: operator.rshift,
}
_REDUCE = 0
"""The group operation that returns the total to every invocation, as opposed to a scan."""


def is_contiguous(form: Linear, lanes: Sequence[Var]) -> bool:
    """Return whether an index runs through whole, aligned vectors along one of the variables."""
    for lane in lanes:
        moving, fixed = form.split({lane})
        if moving.is_affine and list(moving.terms.values()) == [1]:
            return not any(stride % LANES for stride in (fixed.offset, *fixed.terms.values()))
    return False


class ExpressionTranslator:
    """Translates the expressions of one shader. Each translating method returns a closure."""

    def __init__(
        self, module: ModuleBuilder, ranges: Ranges, memory: Mapping[Buffer, DeclaredBuffer]
    ) -> None:
        self.module, self.ranges, self.memory = module, ranges, memory
        self._slots: dict[Var, list[Any]] = {}
        self.lanes: list[Var] = []
        """The variables of the vectorized loops around what is being translated."""
        self.is_speculative = False
        """Whether the value may go unused, so that its loads may be out of bounds."""

    def slot(self, var: Var) -> list[Any]:
        """Return the one-item list that holds a variable's value while code is being emitted.

        The item is an ``int`` if the variable's loop is unrolled, and a :class:`Value` otherwise.
        """
        return self._slots.setdefault(var, [None])

    def index(self, form: Linear) -> Callable[[], Index]:
        """Translate a linear index. The variables of unrolled loops are folded into its offset."""
        emitters = [(self._index_term(term), factor) for term, factor in form.terms.items()]

        def emit() -> Index:
            terms, offset = [], form.offset
            for emit_term, factor in emitters:
                if isinstance(value := emit_term(), int):
                    offset += value * factor
                else:
                    terms.append((value.cast("int32").id, factor))
            return Index(tuple(terms), offset)

        return emit

    def _index_term(self, term: Var | tvm_ffi.StructuralKey) -> Callable[[], Value | int]:
        """Translate one term of an index. Division by a constant uses 32 bits if they suffice."""
        if isinstance(term, tirx.Var):
            slot = self.slot(term)
            return lambda: slot[0]
        expr = term.key
        if isinstance(expr, tirx.FloorDiv | tirx.FloorMod) and (ir.constant_int(expr.b) or 0) > 0:
            form, divisor = self.ranges.linear(expr.a), int(expr.b)
            if self._fits_int32(form):
                dividend, is_quotient = self.index(form), isinstance(expr, tirx.FloorDiv)
                is_signed = self.ranges.bounds(form)[0] < 0

                def divide() -> Value | int:
                    if not (index := dividend()).terms:
                        return divmod(index.offset, divisor)[not is_quotient]
                    value = index.value(self.module)
                    if is_signed:
                        return value // divisor if is_quotient else value % divisor
                    return value.bitcast("uint32").apply(
                        Op.UDiv if is_quotient else Op.UMod, divisor
                    )

                return divide
        return self.value(expr)

    def _fits_int32(self, form: Linear) -> bool:
        """Return whether an index surely fits. TVM may use int64, which many devices lack."""
        has_loads = ir.collect([t.key for t in form.terms if not isinstance(t, tirx.Var)], ir.Load)
        return not has_loads and all(abs(bound) < 2**30 for bound in self.ranges.bounds(form))

    def condition(self, expr: Expr) -> Callable[[], Value | bool]:
        """Translate a condition. Its closure returns a ``bool`` where unrolling decides it."""
        outer, parts = self.is_speculative, []
        for conjunct in ir.conjuncts(expr):
            parts.append(self._comparison(conjunct))
            # A later conjunct's loads may be in bounds only where the earlier conjuncts hold.
            self.is_speculative = True
        self.is_speculative = outer

        def emit() -> Value | bool:
            total: Value | bool = True
            for part in parts:
                if (holds := part()) is False:
                    return False
                if isinstance(holds, Value):
                    total = total & holds if isinstance(total, Value) else holds
            return total

        return emit

    def _comparison(self, expr: Expr) -> Callable[[], Value | bool]:
        """Translate one conjunct. Indices are compared in their linear form."""
        form, is_equality = self.ranges.inequality_form(expr), isinstance(expr, tirx.EQ)
        if is_equality and ir.dtype_of(expr.a) in ("int32", "int64"):
            form = self.ranges.linear(expr.a) - self.ranges.linear(expr.b)
        if form is None or not self._fits_int32(form):
            return self._operation(expr)
        difference = self.index(form)

        def emit() -> Value | bool:
            if not (index := difference()).terms:
                return index.offset == 0 if is_equality else index.offset < 0
            variable = Index(index.terms, 0).value(self.module)
            return variable.equals(-index.offset) if is_equality else variable < -index.offset

        return emit

    def value(self, expr: Expr) -> EmitValue:
        """Translate any expression."""
        if not isinstance(expr, tirx.And | tirx.LT | tirx.LE | tirx.GT | tirx.GE | tirx.EQ):
            return self._operation(expr)
        holds = self.condition(expr)
        return lambda: x if isinstance(x := holds(), Value) else constant(self.module, x, "bool")

    def _operation(self, expr: Expr) -> EmitValue:
        module, dtype = self.module, ir.dtype_of(expr)
        if isinstance(expr, tirx.IntImm | tirx.FloatImm):
            number = constant(module, expr.value, dtype)
            return lambda: number
        if isinstance(expr, tirx.Var):
            slot = self.slot(expr)
            return lambda: (
                constant(module, slot[0], dtype)
                if isinstance(slot[0], int)
                else slot[0].cast(dtype)
            )
        if isinstance(expr, ir.Load):
            return self._load(expr)
        if parts := ir.select_operands(expr):
            return self._select(*parts)
        if isinstance(expr, ir.Call):
            return self._call(expr)
        if isinstance(expr, tirx.Cast):
            operand = self.value(expr.value)
            return lambda: operand().cast(dtype)
        if isinstance(expr, tirx.Add) and ir.is_float(dtype):
            for product, addend in ((expr.b, expr.a), (expr.a, expr.b)):
                if isinstance(product, tirx.Mul):
                    a, b, c = map(self.value, (product.a, product.b, addend))
                    return lambda: a().glsl(Glsl.Fma, b(), c())
        # Both sides of `or` are computed, though the right may be in bounds only if the left fails.
        translate = self.speculative if isinstance(expr, tirx.Or) else self.value
        apply, operands = _OPERATORS[type(expr)], list(map(translate, ir.operands(expr)))
        return lambda: apply(*[operand() for operand in operands])

    def _load(self, load: Expr) -> EmitValue:
        form, memory = self.ranges.linear(load.indices[0]), self.memory[load.source]
        index, (low, high) = self.index(form), self.ranges.bounds(form)
        clamps = self.is_speculative and (low < 0 or high >= int(load.source.shape[0]))
        vector = (
            isinstance(memory, ArrayBuffer)
            and memory.is_vectorized
            and is_contiguous(form, self.lanes)
        )
        return lambda: memory.load(index(), vector, clamps)

    def speculative(self, expr: Expr, may_go_unused: bool = True) -> EmitValue:
        """Translate an expression. If its value may go unused, clamp its loads into bounds."""
        outer, self.is_speculative = self.is_speculative, may_go_unused
        emit, self.is_speculative = self.value(expr), outer
        return emit

    def _select(self, condition: Expr, if_true: Expr, if_false: Expr) -> EmitValue:
        """Translate a selection. Both sides are computed, which is faster than a branch."""
        test, first, second = self.condition(condition), *map(self.speculative, (if_true, if_false))

        def emit() -> Value:
            if isinstance(holds := test(), bool):
                return first() if holds else second()
            return holds.select(first(), second())

        return emit

    def _call(self, call: Expr) -> EmitValue:
        name, dtype, module = ir.call_name(call), ir.dtype_of(call), self.module
        if name == "call_pure_extern":
            # This is a subgroup reduction, whose first argument names the operator.
            reducer, term = call.args[0].value, self.value(call.args[1])
            kind = "F" if ir.is_float(dtype) else "S" if reducer in ("Min", "Max") else "I"
            op = getattr(Op, f"GroupNonUniform{kind}{reducer}")
            module.capabilities |= {
                Capability.GroupNonUniform,
                Capability.GroupNonUniformArithmetic,
            }
            prefix = op, module.scalar(dtype), module.constant(Scope.Subgroup), _REDUCE
            return lambda: Value(module, module.result(*prefix, term().id), dtype)
        operands = list(map(self.value, call.args))
        if name == "reinterpret":
            return lambda: operands[0]().bits().as_bits_of(dtype)
        if name not in FUNCTIONS:
            raise TargetError(f"T.{name} is not supported on Vulkan.")

        def emit() -> Value:
            wide = [
                v.bitcast(register_type(v.dtype)) if v.kind == "f" else v
                for v in [operand() for operand in operands]
            ]
            result = FUNCTIONS[name](*wide)
            return result.bitcast(dtype) if result.kind == "f" else result.cast(dtype)

        return emit
