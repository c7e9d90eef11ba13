"""Translating TIR expressions to closures that emit them.

A register tile is unrolled hundreds of times, and reading TVM's nodes is slow. So each node is
read once, and its closure is called for each copy.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Linear, Ranges
from tilewright.programs.errors import TargetError
from tilewright.programs.ir import Buffer, Expr, Var

from .math_functions import FUNCTIONS
from .memory import LANES, Array, Cells, Index
from .module import Module
from .opcodes import Capability, Glsl, Op, Scope
from .values import Value, constant, register_type

Emit: TypeAlias = Callable[[], Value]

_OPERATORS: dict[Any, Callable[..., Value]] = {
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


def is_contiguous(form: Linear, lanes: Sequence[Var]) -> bool:
    """Whether an index moves through whole, aligned vectors as one of some loops runs."""
    for lane in lanes:
        moving, fixed = form.split({lane})
        if moving.is_affine and list(moving.terms.values()) == [1]:
            return not any(step % LANES for step in (fixed.offset, *fixed.terms.values()))
    return False


class Expressions:
    def __init__(
        self, module: Module, ranges: Ranges, memory: Mapping[Buffer, Array | Cells]
    ) -> None:
        self.module, self.ranges, self.memory = module, ranges, memory
        self._slots: dict[Var, list[Any]] = {}
        self.lanes: list[Var] = []
        """The variables of the vectorized loops around what is being translated."""
        self.is_speculative = False
        """Whether loads may be out of bounds, for a value that is then not used."""

    def slot(self, var: Var) -> list[Any]:
        """Holds a variable's value while code is emitted: a number where its loop is unrolled."""
        return self._slots.setdefault(var, [None])

    def index(self, form: Linear) -> Callable[[], Index]:
        atoms = [(self._atom(term), factor) for term, factor in form.terms.items()]

        def emit() -> Index:
            terms, offset = [], form.offset
            for atom, factor in atoms:
                if isinstance(value := atom(), int):
                    offset += value * factor
                else:
                    terms.append((value.cast("int32").id, factor))
            return Index(tuple(terms), offset)

        return emit

    def _atom(self, term: Any) -> Callable[[], Value | int]:
        if isinstance(term, tirx.Var):
            slot = self.slot(term)
            return lambda: slot[0]
        expr = term.key
        if isinstance(expr, tirx.FloorDiv | tirx.FloorMod) and (ir.constant_int(expr.b) or 0) > 0:
            form, divisor = self.ranges.linear(expr.a), int(expr.b)
            if self._is_small(form):
                dividend, is_quotient = self.index(form), isinstance(expr, tirx.FloorDiv)
                is_signed = self.ranges.bounds(form)[0] < 0

                def divide() -> Value | int:
                    at = dividend()
                    if not at.terms:
                        return divmod(at.offset, divisor)[not is_quotient]
                    whole = at.value(self.module)
                    if is_signed:
                        return whole // divisor if is_quotient else whole % divisor
                    return whole.relabelled("uint32").apply(
                        Op.UDiv if is_quotient else Op.UMod, divisor
                    )

                return divide
        return self.value(expr)

    def _is_small(self, form: Linear) -> bool:
        """Whether 32 bits surely hold it. Many devices lack int64, which TVM's indices have."""
        has_data = any(
            not isinstance(t, tirx.Var) and ir.collect(t.key, ir.Load) for t in form.terms
        )
        return not has_data and all(abs(bound) < 2**30 for bound in self.ranges.bounds(form))

    def condition(self, expr: Expr) -> Callable[[], Value | bool]:
        """A condition, which unrolling may settle."""
        outer, parts = self.is_speculative, []
        for conjunct in ir.conjuncts(expr):
            parts.append(self._comparison(conjunct))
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
        form, is_equality = self.ranges.below_zero(expr), isinstance(expr, tirx.EQ)
        if is_equality and ir.dtype_of(expr.a) in ("int32", "int64"):
            form = self.ranges.linear(expr.a) - self.ranges.linear(expr.b)
        if form is None or not self._is_small(form):
            return self._operation(expr)
        gap = self.index(form)

        def emit() -> Value | bool:
            at = gap()
            if not at.terms:
                return at.offset == 0 if is_equality else at.offset < 0
            moving = Index(at.terms, 0).value(self.module)
            return moving.equals(-at.offset) if is_equality else moving < -at.offset

        return emit

    def value(self, expr: Expr) -> Emit:
        if not isinstance(expr, tirx.And | tirx.LT | tirx.LE | tirx.GT | tirx.GE | tirx.EQ):
            return self._operation(expr)
        holds = self.condition(expr)
        return lambda: x if isinstance(x := holds(), Value) else constant(self.module, x, "bool")

    def _operation(self, expr: Expr) -> Emit:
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
            return self._choice(*parts)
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
        # The right side of `or` may be in bounds only where the left lets it count.
        translate = self._speculated if isinstance(expr, tirx.Or) else self.value
        apply, operands = _OPERATORS[type(expr)], list(map(translate, ir.operands(expr)))
        return lambda: apply(*[operand() for operand in operands])

    def _load(self, load: Expr) -> Emit:
        form, memory = self.ranges.linear(load.indices[0]), self.memory[load.source]
        at, (low, high) = self.index(form), self.ranges.bounds(form)
        clamps = self.is_speculative and (low < 0 or high >= int(load.source.shape[0]))
        whole = isinstance(memory, Array) and memory.in_vectors and is_contiguous(form, self.lanes)
        return lambda: memory.load(at(), whole, clamps)

    def _speculated(self, expr: Expr) -> Emit:
        outer, self.is_speculative = self.is_speculative, True
        emit, self.is_speculative = self.value(expr), outer
        return emit

    def _choice(self, condition: Expr, yes: Expr, no: Expr) -> Emit:
        """Both sides are computed, with their loads clamped, which is quicker than a branch."""
        test, first, second = self.condition(condition), self._speculated(yes), self._speculated(no)

        def emit() -> Value:
            holds = test()
            if isinstance(holds, bool):
                return first() if holds else second()
            return holds.select(first(), second())

        return emit

    def _call(self, call: Expr) -> Emit:
        name, dtype, module = ir.call_name(call), ir.dtype_of(call), self.module
        if name == "call_pure_extern":
            kind = (
                "F" if ir.is_float(dtype) else "S" if call.args[0].value in ("Min", "Max") else "I"
            )
            op, term = (
                getattr(Op, f"GroupNonUniform{kind}{call.args[0].value}"),
                self.value(call.args[1]),
            )
            module.capabilities |= {
                Capability.GroupNonUniform,
                Capability.GroupNonUniformArithmetic,
            }
            shape = op, module.scalar(dtype), module.constant(Scope.Subgroup), _REDUCE
            return lambda: Value(module, module.result(*shape, term().id), dtype)
        operands = list(map(self.value, call.args))
        if name == "reinterpret":
            return lambda: operands[0]().bits().as_bits_of(dtype)
        if name not in FUNCTIONS:
            raise TargetError(f"T.{name} is not supported on Vulkan.")
        function = FUNCTIONS[name]

        def emit() -> Value:
            values = [operand() for operand in operands]
            wide = [v.relabelled(register_type(v.dtype)) if v.kind == "f" else v for v in values]
            result = function(*wide)
            return result.relabelled(dtype) if result.kind == "f" else result.cast(dtype)

        return emit
