"""Spells out the arithmetic on data, so that TVM and LLVM compute what docs/semantics.md says.

Before::

    Y[i] = max(A[i] * B[i] + C[i], 0.0)
    Q[i] = (N[i] + 1) // D[i]

After, in outline::

    Y[i] = let t = fence(A[i] * B[i]) + C[i] in (0.0 if 0.0 > t else t)
    Q[i] = let n = int32(int64(N[i]) + 1), d = D[i] in (0 if d == 0 else floored(n, d))

TVM's target lets LLVM fuse any product with any sum, even through a buffer. So each product that
could reach a sum goes behind ``llvm.arithmetic.fence``, which is no instruction, unless it is added
to the very element that is stored.

Signed arithmetic in indices, extents and comparisons stays as it is, for TVM's vectorizer to find
contiguous accesses. ``with_wrapping_hidden`` has already made unsigned what may overflow there.
"""

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.intervals import Interval, interval_of, whole_type
from tilewright.programs.analysis.linear import INDEX_TYPES, reads_data
from tilewright.programs.analysis.reductions import reads_own_element
from tilewright.programs.dtypes import SUPPORTED
from tilewright.programs.ir import Expr, Stmt, Store, Var

from . import float_operators, integer_operators
from .formulas import converted, element_type, intrinsic, like, opaque

_FLOATS = ("float32", "float64")
_INTEGERS = tuple(dtype for dtype in SUPPORTED if "int" in dtype)
_EXACT_ON_INDICES = (
    *(tirx.Add, tirx.Sub, tirx.Mul, tirx.Min, tirx.Max),
    *(tirx.Ramp, tirx.Broadcast, tirx.Cast),
)
_NOT_AFFINE = (ir.Load, ir.Call, tirx.Cast, tirx.Select, tirx.LShift, tirx.RShift, *ir.DIVISIONS)
_ENDS_IN_PRODUCT = ("exp", "pow")
"""The functions that end in a multiplication, in our formula or after LLVM's folding."""


def with_explicit_arithmetic(body: Stmt) -> Stmt:
    """Rewrites a body whose floats are all float32 or float64."""
    return ir.transform(body, _ArithmeticLowering(body).statement)


def _is_exact_division(expr: Expr) -> bool:
    is_division = type(expr) in ir.DIVISIONS and ir.dtype_of(expr) in INDEX_TYPES
    return is_division and (ir.constant_int(expr.b) or 0) > 0


class _ArithmeticLowering:
    def __init__(self, body: Stmt) -> None:
        self._loaded = {load.source for load in ir.collect(body, ir.Load)}
        self._known: dict[Var, Interval] = {
            loop.loop_var: (0, whole_type(ir.dtype_of(loop.loop_var))[1])
            for loop in ir.collect(body, tirx.For)
        }

    def statement(self, stmt: Stmt) -> Stmt:
        if isinstance(stmt, tirx.BufferStore):
            value = self._updated_sum(stmt.value, stmt)
            if value is None:
                value = self._value(stmt.value, may_fuse=stmt.buffer in self._loaded)
            old = ir.listed(stmt.indices)
            indices = list(map(self._index, old))
            is_same = value.same_as(stmt.value) and ir.all_same(old, indices)
            return stmt if is_same else tirx.BufferStore(stmt.buffer, value, indices)
        if isinstance(stmt, tirx.IfThenElse | tirx.While):
            return ir.replace(stmt, condition=self._value(stmt.condition))
        if isinstance(stmt, tirx.For) and ir.constant_int(stmt.extent) is None:
            return ir.replace(stmt, min=self._index(stmt.min), extent=self._index(stmt.extent))
        return stmt

    def _updated_sum(self, expr: Expr, store: Store) -> Expr | None:
        """Lowers ``own element + terms`` with its products free to fuse. Else returns None."""
        if reads_own_element(expr, store):
            return self._value(expr)
        if not isinstance(expr, tirx.Add | tirx.Sub) or element_type(expr) not in _FLOATS:
            return None
        if (total := self._updated_sum(expr.a, store)) is not None:
            return type(expr)(total, self._term(expr.b))
        if isinstance(expr, tirx.Add) and (total := self._updated_sum(expr.b, store)) is not None:
            return tirx.Add(self._term(expr.a), total)
        return None

    def _term(self, expr: Expr) -> Expr:
        # LLVM drops a factor of 1 or -1, which would leave the other factor free to fuse.
        is_product = isinstance(expr, tirx.Mul) and not any(
            isinstance(factor, tirx.FloatImm) and abs(factor.value) == 1
            for factor in ir.operands(expr)
        )
        return self._value(expr, may_fuse=not is_product)

    def _index(self, expr: Expr) -> Expr:
        # Most indices are affine, and one search in C++ tells so sooner than a walk in Python.
        if all(map(_is_exact_division, ir.collect(expr, _NOT_AFFINE))):
            return expr
        if not (operands := ir.operands(expr)):
            return expr
        if element_type(expr) in INDEX_TYPES and element_type(operands[0]) in INDEX_TYPES:
            is_division = isinstance(expr, ir.DIVISIONS)
            if is_division and (reads_data(expr) or (ir.constant_int(expr.b) or 0) <= 0):
                return self._of_integers(expr, list(map(self._index, operands)))
            if is_division or isinstance(expr, _EXACT_ON_INDICES):
                return ir.with_operands(expr, list(map(self._index, operands)))
        return self._value(expr)

    def _value(self, expr: Expr, may_fuse: bool = False) -> Expr:
        """``may_fuse`` says whether LLVM could see the value as the operand of a sum."""
        if not (operands := ir.operands(expr)):
            return expr
        source = element_type(operands[-1])
        if isinstance(expr, ir.Load) or (
            isinstance(expr, ir.COMPARISONS) and source in INDEX_TYPES
        ):
            return ir.with_operands(expr, list(map(self._index, operands)))
        if source in _FLOATS:
            return self._of_floats(expr, operands, may_fuse)
        if ir.call_name(expr) == "q_multiply_shift":
            return self._value(integer_operators.fixed_point_product(*operands))
        # A product may also reach a sum as bits that are reinterpreted twice.
        lowered = [self._value(operand, may_fuse) for operand in operands]
        if source == "bool":
            return integer_operators.on_bool(expr, lowered)
        if source in _INTEGERS:
            return self._of_integers(expr, lowered)
        return ir.with_operands(expr, lowered)

    def _of_integers(self, expr: Expr, lowered: list[Expr]) -> Expr:
        if isinstance(expr, tirx.Add | tirx.Sub | tirx.Mul):
            return integer_operators.wrapping(type(expr), *lowered)
        if isinstance(expr, ir.DIVISIONS):
            bounds = interval_of(expr.a, self._known), interval_of(expr.b, self._known)
            return integer_operators.division(type(expr), lowered[0], lowered[1], bounds)
        if isinstance(expr, tirx.LShift | tirx.RShift):
            count = interval_of(expr.b, self._known)
            return integer_operators.shift(type(expr), lowered[0], lowered[1], count)
        if isinstance(expr, tirx.Cast) and element_type(expr) == "bool":
            return tirx.NE(lowered[0], like(lowered[0], 0))
        if isinstance(expr, tirx.Cast):
            return converted(lowered[0], element_type(expr))
        if ir.call_name(expr) == "reinterpret":
            return ir.with_operands(expr, [opaque(lowered[0])])
        if ir.call_name(expr) == "clz":
            return integer_operators.leading_zeros(lowered[0], element_type(expr))
        return ir.with_operands(expr, lowered)

    def _of_floats(self, expr: Expr, operands: list[Expr], may_fuse: bool) -> Expr:
        name = ir.call_name(expr)
        # LLVM turns a division by a power of two into a product.
        is_product = isinstance(expr, tirx.Mul | tirx.Div) or name in _ENDS_IN_PRODUCT
        if is_product or isinstance(expr, ir.COMPARISONS):
            operands_may_fuse = False
        else:
            adds = isinstance(expr, tirx.Add | tirx.Sub | tirx.FloorDiv | tirx.FloorMod)
            operands_may_fuse = may_fuse or adds or isinstance(expr, ir.Call)
        lowered = [self._value(operand, operands_may_fuse) for operand in operands]
        if isinstance(expr, tirx.Div | tirx.Mod):
            lowered[1] = opaque(lowered[1])
        if is_product:
            product = ir.with_operands(expr, lowered)
            return intrinsic("arithmetic.fence", product) if may_fuse else product
        if isinstance(expr, tirx.Max | tirx.Min):
            return float_operators.extreme(type(expr), *lowered)
        if isinstance(expr, tirx.NE):
            return float_operators.differs(*lowered)
        if isinstance(expr, tirx.FloorDiv | tirx.FloorMod):
            return float_operators.floor_division(type(expr), *lowered)
        if isinstance(expr, tirx.Cast):
            return self._cast(expr, lowered[0])
        formula = float_operators.call(name, lowered) if name else None
        return ir.with_operands(expr, lowered) if formula is None else formula

    @staticmethod
    def _cast(cast: Expr, value: Expr) -> Expr:
        element = element_type(cast)
        if element == "bool":
            return float_operators.differs(value, like(value, 0))
        if element in _INTEGERS:
            return float_operators.to_integer(value, element)
        # A cast to the same type marks a stored value, and any product in it is fenced by now.
        return converted(value, element)
