"""``Program``, a normalized and validated tensor program."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from numbers import Integral

import tvm
from tvm import tirx

from . import encodings, ir
from .analysis.constant_placement import arranged
from .analysis.dataflow import Dataflow
from .analysis.integer_sets import TooComplexError, bounded_effort
from .analysis.linear import Ranges
from .analysis.nests import top_level_nests
from .analysis.roles import role_of
from .analysis.size_expressions import as_size
from .analysis.statements import HAS_EDGE_CASES, size_variables
from .constants import (
    checked_constants,
    constant_names,
    constant_nests,
    sizes_of_constants,
    with_constant_names,
)
from .dtypes import Array
from .encodings import ENCODINGS, SIZES
from .errors import ProgramError, unknown_name
from .files import JsonObject
from .frontends.empty_reductions import has_no_iterations
from .frontends.inlining import simplify_without_data
from .frontends.normalize import normalize
from .frontends.printing import script_of
from .frontends.validation import check_dataflow, check_types, without_races
from .frontends.views import BufferView, redirect_all
from .ir import Buffer, Expr, Func, Var
from .keys import family_key, structural_key, structural_names
from .signature import Argument, ArgumentValue, Constants, Size
from .size_ranges.extents import open_sizes
from .size_ranges.valid_calls import may_be_valid, modest_points
from .size_ranges.values import (
    DEFAULT_VALUES,
    Point,
    SizeRange,
    SizeValues,
    median_point,
    points_of,
)


class Program:
    """A TIR block function. Get one from ``tw.load``, ``tw.parse`` or ``tw.workloads``."""

    def __init__(self, func: Func, name: str) -> None:
        self.name = name
        check_types(func)
        encodings.encodings_of(func)  # Raises if a tag is not valid JSON.
        try:
            with bounded_effort():
                dataflow = Dataflow(func)
                check_dataflow(dataflow)
                self.func = without_races(dataflow)
                self.arguments = tuple(_argument_of(param, dataflow) for param in func.params)
        except TooComplexError:
            raise ProgramError(f"the indices of {name} are too intricate to analyse.") from None
        if not any(argument.is_written for argument in self.arguments):
            raise ProgramError(f"{name} writes none of its arguments, so it has no result.")
        self.constant_names = frozenset(constant_names(func))
        for name in self.constant_names - {a.name for a in self.arguments if not a.is_written}:
            raise ProgramError(f"{name} is marked as constant, but is no input of {self.name}.")
        self._values: Mapping[str, Array] = {}

    def __repr__(self) -> str:
        listed = ", ".join(f"{a.name}: {a.dtype}{list(a.shape)}" for a in self.arguments)
        return f"<Program {self.name}({listed})>"

    def __str__(self) -> str:
        return self.script()

    def script(self) -> str:
        """The program as TVMScript, which ``tw.parse`` reads back."""
        return script_of(self.func)

    @property
    def sizes(self) -> list[str]:
        """The names of the symbolic sizes."""
        return [str(var.name) for var in size_variables(self.func)]

    @cached_property
    def open_sizes(self) -> list[str]:
        """The names of the symbolic sizes, and of the scalars that only set loops' lengths."""
        return [str(var.name) for var in open_sizes(self.func)]

    @cached_property
    def size_range(self) -> SizeRange:
        """The values at which each open size is to be fast. Empty if nobody has said."""
        texts = encodings.tags(self.func, SIZES)
        return {
            name: SizeValues.from_json(texts[name]) for name in self.open_sizes if name in texts
        }

    def with_size_range(self, wanted: SizeRange) -> "Program":
        if not wanted and not self.size_range:
            return self
        texts = {name: own.to_json() for name, own in wanted.items()}
        func = self.func.with_attr(SIZES, texts) if texts else self.func.without_attr(SIZES)
        return self._with_func(func, self._values)

    def at(self, sizes: Mapping[str, int]) -> "Program":
        """The program, still symbolic, to be timed and checked at one point of its range."""
        return self.with_size_range({name: SizeValues.anchor(n) for name, n in sizes.items()})

    @property
    def is_ranged(self) -> bool:
        """Whether it has a range of sizes, and so may get several variants."""
        return any(not own.is_anchor for own in self.size_range.values())

    @cached_property
    def points(self) -> list[tuple[Point, float]]:
        """A grid of the valid sizes in its range, with their weights."""
        valid = [pair for pair in points_of(self.size_range) if may_be_valid(self.func, pair[0])]
        # The default values, taken together, may be more than anyone would call it with.
        is_guessed = DEFAULT_VALUES in self.size_range.values()
        return modest_points(self.func, valid) if is_guessed else valid

    @cached_property
    def focus(self) -> Point:
        """The typical sizes of its range, at which it is timed and checked by default."""
        return median_point(self.points) if self.size_range and self.points else {}

    @cached_property
    def _in_focus(self) -> "Program":
        return self.specialize(**self.focus) if self.focus else self

    def specialize(self, **sizes: int) -> "Program":
        """The program with symbolic sizes fixed, such as ``program.specialize(n=512)``."""
        variables = {str(var.name): var for var in open_sizes(self.func)}
        for name, value in sizes.items():
            if name not in variables:
                raise ProgramError(unknown_name("size", name, variables))
            if not isinstance(value, Integral) or not 0 <= value < 2**31:
                raise ProgramError(
                    f"size {name} must be an integer from 0 to 2**31 - 1, not {value!r}."
                )
        values = {variables[name]: int(value) for name, value in sizes.items()}
        sized = Program(normalize(specialize(self.func, values), {}), self.name)
        kept = {name: value for name, value in self._values.items() if name not in sizes}
        return sized.marked_with(kept) if kept else sized

    @property
    def constants(self) -> dict[str, Array]:
        """The values of its constant inputs, by name."""
        return dict(self._values)

    def with_constants(self, constants: Constants) -> "Program":
        """The program with some inputs or scalars constant, so that its kernels do not take them.

        It refers to the arrays, and each kernel copies what it needs when it is built. A symbolic
        size that follows from them is fixed. A name that is constant already gets the new value.
        """
        program = self.marked_with(constants)
        if program.constant_names:
            program = program._with_func(arranged(program.func).func, program._values)
        return program

    def without_constants(self) -> "Program":
        """The program with its constants as ordinary inputs again."""
        return self.marked(())

    def marked_with(self, constants: Constants) -> "Program":
        """Like ``with_constants``, but no nest moves, so this program's schedules still apply."""
        values = {**self._values, **checked_constants(self.arguments, constants)}
        if not values:
            return self
        sizes = sizes_of_constants(self.arguments, values)
        func = with_constant_names(self.func, self.constant_names.union(values))
        program = self._with_func(func, values)
        # A size that is an argument of the call stays one.
        implied = set(self.sizes) - {a.name for a in self.arguments if a.name not in values}
        fixed = {name: sizes[name] for name in implied & sizes.keys()}
        return program.specialize(**fixed) if fixed else program

    def marked(self, names: Iterable[str]) -> "Program":
        """The program with just these inputs constant, and with no values.

        Only such programs go to the cache, the database and the workers.
        """
        if not (names := set(names)) and not self.constant_names:
            return self
        return self._with_func(with_constant_names(self.func, names), {})

    def _with_func(self, func: Func, values: Mapping[str, Array]) -> "Program":
        """Skips the analysis, so ``func`` may differ only in its tags or its order of nests."""
        program = copy.copy(self)
        for derived in (
            "key",
            "family",
            "operations",
            "size_range",
            "points",
            "focus",
            "_in_focus",
        ):
            vars(program).pop(derived, None)
        program.func, program._values = func, values
        program.constant_names = frozenset(constant_names(func))
        return program

    def passed(self, values: Sequence[ArgumentValue]) -> list[ArgumentValue]:
        """Returns those of the values of all its arguments that a kernel takes."""
        pairs = zip(self.arguments, values, strict=True)
        return [value for argument, value in pairs if argument.name not in self.constant_names]

    @property
    def encodings(self) -> JsonObject:
        """The tag of each buffer that has one, by name."""
        return encodings.encodings_of(self.func)

    def with_encoding(self, buffer: str, value: object) -> "Program":
        """The program with a tag on a buffer: anything that JSON can hold. None removes it."""
        names = [str(known.name) for known in encodings.buffers_of(self.func)]
        if buffer not in names:
            raise ProgramError(unknown_name("buffer", buffer, names))
        texts = {**encodings.tags(self.func, ENCODINGS), buffer: encodings.encoding_as_json(value)}
        texts = {name: text for name, text in texts.items() if text != "null"}
        return self._with_func(encodings.with_tags(self.func, ENCODINGS, texts), self._values)

    @cached_property
    def key(self) -> str:
        """A digest of the structure and the tags: equal for programs that differ in names alone."""
        return structural_key(self.func)

    @cached_property
    def family(self) -> str:
        """Like ``key``, but equal for programs that differ in sizes, literals or an ``init``.

        A program at one point is of the family of fixed shapes, so each seeds the other's search.
        All the ranges of one program are a family of their own.
        """
        return self.with_size_range({}).key if self.is_ranged else family_key(self._in_focus.func)

    @property
    def extents(self) -> list[int]:
        """The extent of each loop, or 1 if it is not constant. These tell a family's programs
        apart.
        """
        loops = ir.collect(self._in_focus.func.body, tirx.For)
        return [ir.constant_int(loop.extent) or 1 for loop in loops]

    @property
    def names(self) -> list[str]:
        """The names of its blocks and buffers, in an order that follows from the structure."""
        return [*structural_names(self.func), *self.size_range]

    @cached_property
    def operations(self) -> int:
        """How many arithmetic operations one call makes on data."""
        return self.operations_at(self.focus)

    def operations_at(self, sizes: Mapping[str, int]) -> int:
        values = {var: sizes[var.name] for var in open_sizes(self.func) if var.name in sizes}
        nests = top_level_nests(self.func)
        before = constant_nests(self.func, nests)
        in_call = (nest.stmt for n, nest in enumerate(nests) if n not in before)
        return sum(operations_in(ir.substitute(s, values) if values else s) for s in in_call)


def operations_in(stmt: ir.Stmt, min_per_store: int = 0) -> int:
    """Returns how many arithmetic operations on data a statement runs, apart from ``init``.

    Each execution of a store counts for at least ``min_per_store``, even if it only copies.
    """
    total = 0
    for path in ir.walk(stmt):
        if isinstance(path[-1], tirx.BufferStore):
            blocks = [outer.block for outer in path if isinstance(outer, ir.BlockRealize)]
            if not any(b.init is not None and b.init.same_as(path[-1]) for b in blocks):
                per_store = max(count_operations(path[-1].value), min_per_store)
                extents = (as_size(loop.extent) for loop in ir.loops_on(path))
                total += math.prod(max(n, 1) for n in extents if isinstance(n, int)) * per_store
    return total


def count_operations(expr: Expr) -> int:
    """Returns the operations on loaded data in an expression. Casts and selects are free."""
    if isinstance(expr, ir.Load) or not ir.collect(expr, ir.Load):
        return 0
    is_free = isinstance(expr, tirx.Cast) or ir.select_operands(expr) is not None
    return (not is_free) + sum(map(count_operations, ir.operands(expr)))


def specialize(func: Func, values: dict[Var, int]) -> Func:
    """A function with some of its size variables, or scalar arguments, replaced by numbers."""
    analyzer = Ranges().analyzer
    body, sized = func.body.block.body, {}
    for buffer in encodings.buffers_of(func):
        shape = [analyzer.simplify(size) for size in ir.substitute(buffer.shape, values)]
        sized[buffer] = ir.new_buffer(buffer.name, shape, ir.dtype_of(buffer), buffer.scope())
    body = redirect_all(body, {old: BufferView(new) for old, new in sized.items()})

    scalars = {param for param in func.params if not tirx.is_buffer_var(param)}

    def simplified(expr: Expr) -> Expr:
        return simplify_without_data(expr, scalars)

    def simplify_extents(stmt: ir.Stmt) -> ir.Stmt:
        if isinstance(stmt, tirx.For):
            return ir.replace(stmt, extent=simplified(stmt.extent))
        if isinstance(stmt, ir.BlockRealize):
            axes = [
                tirx.IterVar(_simplified_range(a.dom, simplified), a.var, a.iter_type)
                for a in stmt.block.iter_vars
            ]
            return ir.replace(stmt, block=ir.with_regions(ir.replace(stmt.block, iter_vars=axes)))
        return stmt

    body = ir.transform(ir.substitute(body, values), simplify_extents)
    if HAS_EDGE_CASES in func.attrs:
        body = ir.sequence(_if_selected(nest, analyzer) for nest in ir.statements_of(body))
    params = [sized.get(param, param) for param in func.params if param not in values]
    specialized = tirx.PrimFunc(params, func.body, attrs=func.attrs)
    return ir.with_root(specialized, body, [sized[buffer] for buffer in ir.temporaries(func)])


def _if_selected(nest: ir.Stmt, analyzer: tvm.sym.Analyzer) -> ir.Stmt | None:
    """Settles as much as it can of the test that ``with_edge_cases`` put around a loop nest."""
    condition = analyzer.simplify(nest.condition)
    body = ir.transform(nest.then_case, lambda stmt: None if has_no_iterations(stmt) else stmt)
    return (
        None if body is None or ir.constant_int(condition) == 0 else ir.guarded([condition], body)
    )


def _simplified_range(span: tvm.ir.Range, simplified: Callable[[Expr], Expr]) -> tvm.ir.Range:
    return type(span).from_min_extent(simplified(span.min), simplified(span.extent))


def _size_of(expr: Expr, buffer: Buffer) -> int | Size:
    """Returns one dimension of a buffer as plain data: a number, or a symbolic size."""
    if (size := as_size(expr)) is None:
        raise ProgramError(f"the size {expr} of {buffer.name} is not integer arithmetic on sizes.")
    return size


def _argument_of(param: Buffer, dataflow: Dataflow) -> Argument:
    """Returns the description of a parameter, with the role that follows from the dataflow."""
    if not tirx.is_buffer_var(param):
        return Argument(str(param.name), (), ir.dtype_of(param), "scalar")
    shape = tuple(_size_of(size, param) for size in param.shape)
    return Argument(str(param.name), shape, ir.dtype_of(param), role_of(param, dataflow))
