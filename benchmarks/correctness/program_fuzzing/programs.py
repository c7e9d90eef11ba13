"""Drawing random programs: a few loop nests, each of which may read what earlier ones wrote."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from . import operators, terms
from .data import DTYPES, FLOATS, INTEGERS, register_type, storage_type
from .expressions import Declarations, ExpressionDrawer, Extent, Tensor, index_variable
from .operators import ADD, MAXIMUM, MINIMUM, MULTIPLY, Operator
from .terms import EITHER_ZERO, UNSPECIFIED, Scope, Term, Values, applied, cast, literal

_EXTENTS = (1, 2, 3, 4, 5, 8, 8, 13, 16, 17, 24, 32, 37)
SIZE = "n"
FUNCTION_ULPS = 16


@dataclass(frozen=True)
class Nest:
    target: Tensor
    axes: dict[str, Extent]
    lines: list[str]
    compute: Callable[[Scope], Values]
    """The target's new content, given a scope in which the axes are index grids."""
    tolerance: Callable[[Scope, Values], np.ndarray] | None = None
    """How far each element may be off. Later nests then read what the kernel itself stored."""


@dataclass(frozen=True)
class RandomProgram:
    tensors: list[Tensor]
    nests: list[Nest]

    @property
    def arguments(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors if tensor.role != "temporary"]

    @property
    def text(self) -> str:
        parameters, lines = [], []
        for tensor in self.tensors:
            shape = "".join(f"{size}, " for size in tensor.shape or ())
            declared = f'({shape}), "{tensor.dtype}"'
            if tensor.shape is None:
                parameters.append(f"{tensor.name}: T.{tensor.dtype}")
            elif tensor.role == "temporary":
                lines.append(f"{tensor.name} = T.alloc_buffer({declared})")
            elif SIZE in tensor.shape:
                parameters.append(f"{tensor.name}_handle: T.handle")
                lines.insert(0, f"{tensor.name} = T.match_buffer({tensor.name}_handle, {declared})")
            else:
                parameters.append(f"{tensor.name}: T.Buffer({declared})")
        if any(SIZE in (tensor.shape or ()) for tensor in self.tensors):
            lines.insert(0, f"{SIZE} = T.int32()")
        lines += [line for nest in self.nests for line in nest.lines]
        return "\n".join(["@T.prim_func", f"def main({', '.join(parameters)}):", *_indented(lines)])


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _in_loops(axes: dict[str, Extent], body: list[str]) -> list[str]:
    for name, extent in reversed(axes.items()):
        body = [f"for {name} in range({extent}):", *_indented(body)]
    return body


def _element(tensor: Tensor, axes: list[str]) -> Term:
    return terms.load(tensor.name, tensor.dtype, list(map(index_variable, axes)))


def _everywhere(term: Term, scope: Scope, axes: dict[str, Extent]) -> Values:
    """A term's value at every point of a nest."""
    shape = np.broadcast_shapes(*(scope.values[name].array.shape for name in axes))
    values = term.evaluate(scope)
    return Values(np.broadcast_to(values.array, shape), np.broadcast_to(values.flags, shape))


def _identity(operator: Operator, dtype: str) -> Term:
    if dtype in FLOATS and operator is not ADD:
        return literal(-np.inf if operator is MAXIMUM else np.inf, dtype)
    if dtype in INTEGERS and operator in (MAXIMUM, MINIMUM):
        return literal(np.iinfo(dtype).min if operator is MAXIMUM else np.iinfo(dtype).max, dtype)
    if operator.compute is np.bitwise_and:
        return literal(~np.zeros((), dtype), dtype)
    return literal(int(operator.compute in (np.multiply, np.minimum, np.logical_and)), dtype)


def _small_whole_number(term: Term) -> Term:
    """A float in -2..2, or NaN. Sums of these are exact in any order and in any float type."""
    capped = applied(MINIMUM, [term, literal(2, term.dtype)])
    return applied(operators.TRUNCATE, [applied(MAXIMUM, [capped, literal(-2, term.dtype)])])


class _ProgramDrawer:
    def __init__(self, seed: int) -> None:
        self.rng = rng = random.Random(seed)
        self.declared = Declarations(rng, rng.choices((*DTYPES, "float32", "int32"), k=2))
        self.extents: list[Extent] = [rng.choice(_EXTENTS) for _ in range(3)]
        if rng.random() < 0.12:
            self.extents[rng.randrange(3)] = SIZE
        self.nests: list[Nest] = []

    def program(self) -> RandomProgram:
        kinds = {
            self._elementwise: 10,
            self._reduction: 7,
            self._function: 3,
            self._rounded_sum: 1,
            self._conditional_store: 1,
            self._scan: 1,
            self._scatter: 1,
            self._look_up: 1,
        }
        for kind in self.rng.choices(list(kinds), list(kinds.values()), k=self.rng.randint(1, 3)):
            self.nests.append(kind())
        for tensor in self.declared.tensors:
            if tensor.role == "temporary" and (not tensor.is_read or self.rng.random() < 0.15):
                tensor.role = "output"
        program = RandomProgram(self.declared.tensors, self.nests)
        is_sized = any(
            SIZE in (tensor.shape or ()) for tensor in program.tensors if tensor.role != "temporary"
        )
        if not is_sized and any(SIZE in nest.axes.values() for nest in self.nests):
            self.declared.declare("int32", (SIZE,), "input")
        return program

    def _drawer(self, least: int = 1) -> ExpressionDrawer:
        rank = max(least, self.rng.choice((1, 2, 2, 2, 3)))
        extents = self.extents[:rank]
        if self.rng.random() < 0.2:
            extents = self.rng.sample(self.extents, rank)
        names = [f"{letter}{len(self.nests)}" for letter in "ijk"]
        return ExpressionDrawer(self.declared, dict(zip(names, extents, strict=False)))

    def _block(self, axes: dict[str, Extent], kinds: str, body: list[str]) -> list[str]:
        loops = {f"loop_{name}": extent for name, extent in axes.items()}
        bound = f'{", ".join(axes)} = T.axis.remap("{kinds}", [{", ".join(loops)}])'
        block = [f'with T.block("block{len(self.nests)}"):', *_indented([bound, *body])]
        return _in_loops(loops, block)

    def _stored(self, drawer: ExpressionDrawer, value: Term, role: str, before=()) -> Nest:
        axes = drawer.axes
        target = self.declared.declare(value.dtype, tuple(axes.values()), role)
        target.is_float_sum = value.is_float_sum
        body = [*before, f"{_element(target, list(axes)).text} = {value.text}"]
        has_block = self.rng.random() < 0.7
        lines = self._block(axes, "S" * len(axes), body) if has_block else _in_loops(axes, body)

        def compute(scope: Scope) -> Values:
            return terms.rounded(_everywhere(value, scope, axes), value.dtype, scope)

        return Nest(target, axes, lines, compute)

    def _elementwise(self) -> Nest:
        drawer, dtype, before = self._drawer(), self.declared.dtype(), []
        if self.rng.random() < 0.15:
            bound, name = drawer.term(dtype, 1), f"local{len(self.nests)}"
            before.append(f"{name} = {bound.text}")

            def stored(scope: Scope) -> Values:
                return terms.rounded(bound.evaluate(scope), dtype, scope)

            drawer.drawn += [replace(bound, text=name, evaluate=stored)] * 8
        return self._stored(drawer, drawer.term(dtype, self.rng.randint(1, 3)), "temporary", before)

    def _function(self) -> Nest:
        drawer, dtype = self._drawer(), self.declared.dtype(FLOATS)
        function = self.rng.choice(operators.APPROXIMATE)
        nest = self._stored(
            drawer, applied(function, drawer.operation(function, dtype, 1)), "output"
        )
        register, stored = np.finfo(register_type(dtype)), ml_dtypes.finfo(storage_type(dtype))
        relative = FUNCTION_ULPS * float(register.eps) + float(stored.eps)
        floor = max(float(register.smallest_normal), float(stored.smallest_subnormal))
        return replace(nest, tolerance=lambda _, exact: relative * np.abs(exact.array) + floor)

    def _reduced(self, drawer: ExpressionDrawer, operator: Operator, term: Term, role: str) -> Nest:
        """Fold a term over the last axis."""
        axes, dtype = drawer.axes, term.dtype
        *spatial, reduced = axes
        target = self.declared.declare(dtype, tuple(axes[name] for name in spatial), role)
        target.is_float_sum = dtype in FLOATS and operator is ADD
        own, start = _element(target, spatial), _identity(operator, dtype)
        operands = [own, term] if self.rng.random() < 0.8 else [term, own]
        init, update = (f"{own.text} = {v.text}" for v in (start, applied(operator, operands)))
        if self.rng.random() < 0.75:
            body = ["with T.init():", *_indented([init]), update]
            lines = self._block(axes, "S" * len(spatial) + "R", body)
        else:
            body = [init, *_in_loops({reduced: axes[reduced]}, [update])]
            lines = _in_loops({name: axes[name] for name in spatial}, body)

        def compute(scope: Scope) -> Values:
            values, initial = _everywhere(term, scope, axes), start.evaluate(scope).array[()]
            total = operator.compute.reduce(values.array, -1, values.array.dtype, initial=initial)
            flags = np.bitwise_or.reduce(values.flags, -1) | EITHER_ZERO * (total == 0)
            return terms.rounded(Values(np.asarray(total), flags), dtype, scope)

        return Nest(target, axes, lines, compute)

    def _reduction(self) -> Nest:
        drawer, dtype = self._drawer(), self.declared.dtype()
        choices = [ADD, ADD, ADD, MAXIMUM, MINIMUM, *operators.BITWISE, *operators.LOGICAL]
        choices += [MULTIPLY] * (dtype not in FLOATS)
        operator = self.rng.choice([o for o in choices if dtype in o.dtypes])
        factors = [drawer.term(dtype, self.rng.randint(0, 1))]
        if operator is ADD and self.rng.random() < 0.6:
            factors.append(drawer.term(dtype, 0))
        if operator is ADD and dtype in FLOATS:
            factors = list(map(_small_whole_number, factors))
        term = applied(MULTIPLY, factors) if factors[1:] else factors[0]
        return self._reduced(drawer, operator, term, "temporary")

    def _rounded_sum(self) -> Nest:
        drawer, dtype = self._drawer(), self.declared.dtype(FLOATS)
        term = applied(MULTIPLY, [drawer.term(dtype, 0), drawer.term(dtype, 0)])
        nest, limits = (
            self._reduced(drawer, ADD, term, "output"),
            ml_dtypes.finfo(storage_type(dtype)),
        )

        def tolerance(scope: Scope, exact: Values) -> np.ndarray:
            sizes = np.abs(_everywhere(term, scope, nest.axes).array.astype("float64"))
            count, total = sizes.shape[-1] + 1, sizes.sum(-1)
            bound = count * (total * float(limits.eps) + float(limits.smallest_normal))
            # Whether a sum overflows depends on the order of its terms.
            return np.where(total < float(limits.max) / 2, bound, np.inf)

        return replace(nest, tolerance=tolerance)

    def _conditional_store(self) -> Nest:
        drawer = self._drawer()
        axes, test, value = (
            drawer.axes,
            drawer.term("bool", 2),
            drawer.term(self.declared.dtype(), 1),
        )
        target = self.declared.declare(value.dtype, tuple(axes.values()), "inout")
        own = _element(target, list(axes))
        lines = _in_loops(axes, [f"if {test.text}:", f"    {own.text} = {value.text}"])
        result = terms.chosen("Select", test, value, own)
        return Nest(
            target, axes, lines, lambda s: terms.rounded(_everywhere(result, s, axes), own.dtype, s)
        )

    def _scan(self) -> Nest:
        """A running maximum, sum or difference, whose order is fixed."""
        drawer, dtype = self._drawer(), self.declared.dtype(operators.NUMBERS)
        axes, term = drawer.axes, drawer.term(dtype, 0)
        operator = self.rng.choice((ADD, operators.SUBTRACT, MAXIMUM))
        target = self.declared.declare(dtype, tuple(axes.values()), "temporary")
        *outer, last = axes
        own = _element(target, list(axes)).text
        previous = f"{target.name}[{', '.join([*outer, f'{last} - 1'])}]"
        running = operator.spelling.format(previous, term.text)
        lines = _in_loops(axes, [f"{own} = T.if_then_else({last} == 0, {term.text}, {running})"])

        def compute(scope: Scope) -> Values:
            values = _everywhere(term, scope, axes)
            array, flags = values.array.copy(), values.flags.copy()
            for k in range(1, array.shape[-1]):
                pair = [Values(array[..., j], flags[..., j]) for j in (k - 1, k)]
                known = [Term("", dtype, lambda _, v=v: v) for v in pair]
                total = terms.rounded(applied(operator, known).evaluate(scope), dtype, scope)
                array[..., k], flags[..., k] = total.array, total.flags
            return Values(array, flags)

        return Nest(target, axes, lines, compute)

    def _scatter(self) -> Nest:
        """A histogram, in which many points update the same element."""
        drawer, dtype = self._drawer(), self.declared.dtype(INTEGERS)
        axes, bins = drawer.axes, self.rng.choice(_EXTENTS)
        index, term = drawer.hashed_index(bins), drawer.term(dtype, 1)
        target = self.declared.declare(dtype, (bins,), "inout")
        operator, own = self.rng.choice((ADD, MAXIMUM)), terms.load(target.name, dtype, [index])
        lines = _in_loops(axes, [f"{own.text} = {applied(operator, [own, term]).text}"])

        def compute(scope: Scope) -> Values:
            at, values = (_everywhere(t, scope, axes) for t in (index, term))
            array = scope.values[target.name].array.copy()
            operator.compute.at(array, at.array.astype("int64"), values.array)
            is_unspecified = ((at.flags | values.flags) & UNSPECIFIED).any()
            return scope.result(array, UNSPECIFIED * is_unspecified)

        return Nest(target, axes, lines, compute)

    def _look_up(self) -> Nest:
        """Rows of a table, by indices that some of the data sets put out of range."""
        drawer = self._drawer()
        (first, rows), *rest = drawer.axes.items()
        shape = (self.rng.choice(_EXTENTS), *(extent for _, extent in rest))
        table = self.declared.declare(self.declared.dtype(), shape, "input")
        is_scalar = self.rng.random() < 0.3
        index = self.declared.declare(
            self.declared.dtype(INTEGERS), None if is_scalar else (rows,), "input"
        )
        index.index_into, index.is_read, table.is_read = table, True, True
        row = terms.variable(index.name, index.dtype) if is_scalar else _element(index, [first])
        value = terms.load(table.name, table.dtype, [row, *(index_variable(n) for n, _ in rest)])
        return self._stored(drawer, cast(value, self.declared.dtype()), "output")


def random_program(seed: int) -> RandomProgram:
    with np.errstate(all="ignore"):
        return _ProgramDrawer(seed).program()
