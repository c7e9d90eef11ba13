"""Translating TIR expressions into closures that emit their instructions.

The body of a register tile is emitted hundreds of times as its loops are unrolled, and reading
TVM's nodes from Python is slow. So each node is read once, and its closure is called for each copy.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import tvm_ffi
from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.intervals import fits, interval_of
from tilewright.programs.analysis.linear import Linear, Ranges, reads_data
from tilewright.programs.analysis.reductions import reads_own_element
from tilewright.programs.errors import TargetError
from tilewright.programs.ir import Buffer, Expr, Store, Var

from ..profile import Profile
from .conversions import as_rounded, convert, from_bits, to_bits
from .float_arithmetic import hidden_infinity
from .math_functions import FUNCTIONS
from .memory import LANES, ArrayBuffer, DeclaredBuffer, Index
from .module import ModuleBuilder
from .opcodes import Op
from .operators import OPERATORS, add_product, floor_divmod, fuse_product, reduce_subgroup
from .values import Value, constant

EmitValue: TypeAlias = Callable[[], Value]
"""A closure that emits an expression each time that it is called, and returns the result."""


def is_contiguous(form: Linear, lanes: Sequence[Var]) -> bool:
    """Return whether an index runs through whole, aligned vectors along one of the variables."""
    for lane in lanes:
        moving, fixed = form.split({lane})
        if moving.is_affine and list(moving.terms.values()) == [1]:
            return not any(stride % LANES for stride in (fixed.offset, *fixed.terms.values()))
    return False


def _is_infinity(expr: Expr) -> bool:
    return isinstance(expr, tirx.FloatImm) and math.isinf(expr.value)


def _exact_reciprocal(divisor: Expr) -> float | None:
    """Return the reciprocal of a constant that is a moderate power of two, or else None."""
    if not isinstance(divisor, tirx.FloatImm):
        return None
    fraction, exponent = math.frexp(divisor.value)
    return 1 / divisor.value if abs(fraction) == 0.5 and abs(exponent) < 15 else None


class ExpressionEmitter:
    """Translates the expressions of one shader. Each translating method returns a closure."""

    def __init__(
        self,
        module: ModuleBuilder,
        ranges: Ranges,
        memory: Mapping[Buffer, DeclaredBuffer],
        profile: Profile,
    ) -> None:
        self.module, self.ranges, self.memory = module, ranges, memory
        self._add_product = fuse_product if profile.kind == "cpu" else add_product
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
            if self._fits_int32(form) and not reads_data(expr):
                dividend, is_quotient = self.index(form), isinstance(expr, tirx.FloorDiv)
                is_signed = self.ranges.bounds(form)[0] < 0

                def divide() -> Value | int:
                    if not (index := dividend()).terms:
                        return divmod(index.offset, divisor)[not is_quotient]
                    value = index.value(self.module)
                    if is_signed:
                        return floor_divmod(value, value.like(divisor))[not is_quotient]
                    return value.bitcast("uint32").apply(
                        Op.UDiv if is_quotient else Op.UMod, divisor
                    )

                return divide
        return self._low_word(expr)

    def _low_word(self, expr: Expr) -> EmitValue:
        """Translate an integer to an int32, which wraps. Sums and products then need no int64."""
        if isinstance(expr, tirx.IntImm):
            return lambda: constant(self.module, expr.value, "int32")
        if isinstance(expr, tirx.Var):
            index = self.index(Linear({expr: 1}))
            return lambda: index().value(self.module)
        if ir.dtype_of(expr).endswith("64"):
            if isinstance(expr, tirx.Cast) and not ir.is_float(ir.dtype_of(expr.value)):
                return self._low_word(expr.value)
            if isinstance(expr, tirx.Add | tirx.Sub | tirx.Mul) or (
                isinstance(expr, tirx.Min | tirx.Max) and self._has_widened_operands(expr)
            ):
                return self._on_low_words(expr)
        value = self.value(expr)
        return lambda: value().cast("int32")

    def _on_low_words(self, expr: Expr) -> EmitValue:
        apply, a, b = OPERATORS[type(expr)], *map(self._low_word, ir.operands(expr))
        return lambda: apply(a(), b())

    def _has_widened_operands(self, expr: Expr) -> bool:
        """Return whether an operation is on int64 values that all fit an int32.

        That is so where an index from data was widened to go with 64-bit shapes, and is checked.
        """

        def is_widened(x: Expr) -> bool:
            form = self.ranges.linear(x)
            fits_anyway = fits(
                self.ranges.bounds(form) if reads_data(x) else interval_of(x), "int32"
            )
            return fits_anyway or self._fits_int32(form)

        return all(ir.dtype_of(x) == "int64" and is_widened(x) for x in ir.operands(expr))

    def _fits_int32(self, form: Linear) -> bool:
        """Return whether an index surely fits. TVM may use int64, which many devices lack."""
        return all(abs(bound) < 2**30 for bound in self.ranges.bounds(form))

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
        if reads_data(expr):
            is_narrow = isinstance(expr, ir.COMPARISONS) and self._has_widened_operands(expr)
            return self._on_low_words(expr) if is_narrow else self._operation(expr)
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
            return lambda: as_rounded(number)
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
            if (dtype, ir.dtype_of(expr.value)) == ("int32", "int64"):
                return self._low_word(expr.value)
            operand = self.value(expr.value)
            return lambda: convert(operand(), dtype)
        if isinstance(expr, tirx.Add | tirx.Sub | tirx.Mul) and any(
            map(_is_infinity, ir.operands(expr))
        ):
            sides = [(self.value(side), _is_infinity(side)) for side in ir.operands(expr)]
            return lambda: OPERATORS[type(expr)](
                *(hidden_infinity(emit()) if hides else emit() for emit, hides in sides)
            )
        if isinstance(expr, tirx.Div) and (reciprocal := _exact_reciprocal(expr.b)):
            dividend = self.value(expr.a)
            return lambda: dividend() * reciprocal
        # Both sides of `or` are computed, though the right may be in bounds only if the left fails.
        translate = self.speculative if isinstance(expr, tirx.Or) else self.value
        apply, operands = OPERATORS[type(expr)], list(map(translate, ir.operands(expr)))
        return lambda: apply(*[operand() for operand in operands])

    def may_overrun(self, load: Expr) -> bool:
        """Return whether a load could be out of bounds where the guards around it do not hold."""
        low, high = self.ranges.bounds(self.ranges.linear(load.indices[0]))
        size = ir.constant_int(load.source.shape[0]) or 0
        return low < 0 or high >= size or reads_data(load.indices[0])

    def _load(self, load: Expr) -> EmitValue:
        form, memory = self.ranges.linear(load.indices[0]), self.memory[load.source]
        index, clamps = self.index(form), self.is_speculative and self.may_overrun(load)
        vector = (
            isinstance(memory, ArrayBuffer)
            and memory.is_vectorized
            and is_contiguous(form, self.lanes)
        )
        return lambda: memory.load(index(), vector, clamps)

    def speculative(self, expr: Expr) -> EmitValue:
        """Translate an expression whose value may go unused. Its loads are clamped into bounds."""
        outer, self.is_speculative = self.is_speculative, True
        emit, self.is_speculative = self.value(expr), outer
        return emit

    def stored_value(self, store: Store, may_go_unused: bool) -> EmitValue:
        """Translate the value of a store. Only the update of a sum may fuse its products."""
        self.is_speculative = may_go_unused
        emit, self.is_speculative = self._value_of_store(store), False
        return emit

    def _value_of_store(self, store: Store) -> EmitValue:
        value, dtype = store.value, ir.dtype_of(store.buffer)
        source = ir.dtype_of(value.value) if isinstance(value, tirx.Cast) else None
        if dtype == "float16" and source in ("float16", "float32"):
            # The store rounds as the cast would, and to a bound buffer in one instruction.
            operand = self.value(value.value)
            return lambda: operand().bitcast(dtype)
        return (self._sum(value, store) if ir.is_float(dtype) else None) or self.value(value)

    def _sum(self, expr: Expr, store: Store) -> EmitValue | None:
        """Translate a store's own element plus some terms. Return None for anything else."""
        if reads_own_element(expr, store):
            return self.value(expr)
        if not isinstance(expr, tirx.Add | tirx.Sub):
            return None
        subtracts, total, term = isinstance(expr, tirx.Sub), self._sum(expr.a, store), expr.b
        if total is None and not subtracts:
            total, term = self._sum(expr.b, store), expr.a
        if total is None:
            return None
        if isinstance(term, tirx.Mul):
            a, b = self.value(term.a), self.value(term.b)
            return lambda: self._add_product(total(), a(), b(), subtracts)
        addend, apply = self.value(term), OPERATORS[type(expr)]
        return lambda: apply(total(), addend())

    def _select(self, condition: Expr, if_true: Expr, if_false: Expr) -> EmitValue:
        """Translate a selection. Both sides are computed, which is faster than a branch."""
        test, first, second = self.condition(condition), *map(self.speculative, (if_true, if_false))

        def emit() -> Value:
            if isinstance(holds := test(), bool):
                return first() if holds else second()
            return holds.select(first(), second())

        return emit

    def _call(self, call: Expr) -> EmitValue:
        name, dtype = ir.call_name(call), ir.dtype_of(call)
        if name == "call_pure_extern":
            # This is a subgroup reduction, whose first argument names the operator.
            reducer, term = call.args[0].value, self.value(call.args[1])
            return lambda: reduce_subgroup(reducer, term())
        operands = list(map(self.value, call.args))
        if name == "reinterpret":
            return lambda: from_bits(to_bits(operands[0]()), dtype)
        function = OPERATORS[tirx.Mod] if name == "fmod" else FUNCTIONS.get(name or "")
        if function is None:
            raise TargetError(f"T.{name} is not supported on Vulkan.")

        def emit() -> Value:
            values = [operand() for operand in operands]
            return function(*(v.widened() if v.kind == "f" else v for v in values)).cast(dtype)

        return emit
