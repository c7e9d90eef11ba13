"""Building the reference's code, one statement at a time."""

from collections.abc import Callable

from tvm import tirx

from .. import ir
from ..ir import Buffer, Expr, Stmt
from ..lowering import llvm


class Emitter:
    """Collects statements, and gives names to the values that they compute."""

    def __init__(self) -> None:
        self._emitted: list[Stmt] = []
        self._constants: set[Buffer] = set()

    def emit(self, stmt: Stmt) -> None:
        self._emitted.append(stmt)

    def emitted(self) -> Stmt:
        return ir.sequence(self._emitted) or ir.no_op()

    def body(self, emit: Callable[[], object]) -> Stmt:
        """Calls ``emit``, and returns what it emitted instead of adding it to the code."""
        outer, self._emitted = self._emitted, []
        emit()
        emitted, self._emitted = self.emitted(), outer
        return emitted

    def when(
        self, condition: Expr, yes: Callable[[], object], no: Callable[[], object] | None = None
    ) -> None:
        """Emits an ``if`` around what the two functions emit."""
        self.emit(tirx.IfThenElse(condition, self.body(yes), self.body(no) if no else None))

    def variable(self, initial: Expr) -> Expr:
        """Emits a variable that :meth:`assign` may change, and returns a load of it."""
        scalar = ir.new_buffer("t", [1], ir.dtype_of(initial), "local")
        self.emit(llvm.allocation(scalar))
        self.emit(tirx.BufferStore(scalar, initial, [0]))
        return scalar[0]

    def assign(self, load: Expr, value: Expr) -> None:
        """Emits a store to the element that a load reads."""
        self.emit(tirx.BufferStore(load.source, value, list(load.indices)))

    def bind(self, expr: Expr) -> Expr:
        """Emits code that saves an expression's value now. Returns a cheap expression for it."""
        is_bound = isinstance(expr, ir.Load) and expr.source in self._constants
        if is_bound or isinstance(expr, tirx.Var | tirx.IntImm | tirx.FloatImm):
            return expr
        # Not a `let`: TVM's analyser expands those, which takes exponential time on a long chain.
        saved = self.variable(expr)
        self._constants.add(saved.source)
        return saved
