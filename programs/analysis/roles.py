"""Whether a function reads, overwrites or updates each of its arguments."""

from collections.abc import Mapping

from tvm import tirx

from .. import ir
from ..ir import Buffer, Expr, Func, Var
from ..signature import Role
from ..sizes import Size, Term, factors_of
from .dataflow import Dataflow
from .size_expressions import as_size


def role_of(param: Buffer, dataflow: Dataflow) -> Role:
    if not tirx.is_buffer_var(param):
        return "scalar"
    if not dataflow.is_written(param):
        return "input"
    if not dataflow.first_unwritten_read(param):
        return "output"
    if delinearized := _delinearized(dataflow, param):
        flow, buffer = Dataflow(delinearized[0], dataflow.parameters), delinearized[1]
        # The new indices name the same elements as the old one only if each is in range.
        overruns = (found for user in flow.users(buffer) for found, _ in flow.overruns(user))
        is_in_range = not any(map(buffer.same_as, overruns))
        if is_in_range and not flow.first_unwritten_read(buffer, calls=dataflow.valid_calls):
            return "output"
    return "inout"


def _delinearized(dataflow: Dataflow, param: Buffer) -> tuple[Func, Buffer] | None:
    """Splits each axis whose size is a product, so that ``Y[i * m + j]`` becomes ``Y[i, j]``.

    Returns a function of the nests that use the argument, and the new argument. Returns None if
    there is no such axis or no such form.
    """
    factors = [_factors(size) for size in param.shape]
    if all(len(axis) == 1 for axis in factors):
        return None
    body = ir.sequence(dict.fromkeys(user.nest for user in dataflow.users(param)))
    accesses = ir.accesses(body, param)
    # The order of the factors in the size says nothing of the layout, so the indices decide it.
    shape = [_in_layout_order(axis, accesses[0].indices[n]) for n, axis in enumerate(factors)]
    pairs = (pair for access in accesses for pair in zip(access.indices, shape, strict=True))
    if any(_digits(index, axis) is None for index, axis in pairs):
        return None
    buffer = ir.new_buffer(param.name, [n for axis in shape for n in axis], ir.dtype_of(param))

    def reindex(indices: list[Expr]) -> list[Expr]:
        return [d for i, axis in zip(indices, shape, strict=True) for d in _digits(i, axis) or ()]

    body = ir.redirect(body, param, buffer, reindex)
    root = ir.replace_block(dataflow.func.body, body=body, alloc_buffers=[])
    return tirx.PrimFunc([buffer], root), buffer


def _factors(size: Expr) -> list[Expr]:
    """Returns the factors of a product that has at least two variables, else just the size."""

    def leaves(expr: Expr) -> list[Expr]:
        return leaves(expr.a) + leaves(expr.b) if isinstance(expr, tirx.Mul) else [expr]

    found = leaves(size)
    is_plain = all(isinstance(leaf, tirx.Var | tirx.IntImm) for leaf in found)
    return found if is_plain and sum(isinstance(x, tirx.Var) for x in found) > 1 else [size]


def _monomials(index: Expr) -> list[tuple[int, list[Var]]] | None:
    """Returns an index as a sum of products of variables, each with its coefficient."""
    variables = list(ir.variables(index))
    names: Mapping[Term, Var] = {str(n): var for n, var in enumerate(variables)}
    numbers = {var: str(name) for name, var in names.items()}
    if (size := as_size(index, numbers.__getitem__)) is None:
        return None
    size = size if isinstance(size, Size) else Size((), size)
    products = [(factor, factors_of(term)) for term, factor in size.terms]
    if any(part not in names for _, parts in products for part in parts):
        return None
    return [(size.offset, []), *((n, [names[part] for part in parts]) for n, parts in products)]


def _in_layout_order(factors: list[Expr], index: Expr) -> list[Expr]:
    """Sorts factors by how many terms of an index they divide, so that the innermost is last."""
    terms = [term for term in _monomials(index) or () if term[0]]
    return sorted(factors, key=lambda factor: sum(_divided(t, factor) is not None for t in terms))


def _divided(term: tuple[int, list[Var]], factor: Expr) -> tuple[int, list[Var]] | None:
    coefficient, variables = term
    if number := ir.constant_int(factor):
        return None if coefficient % number else (coefficient // number, variables)
    at = next((n for n, var in enumerate(variables) if var.same_as(factor)), None)
    return None if at is None else (coefficient, variables[:at] + variables[at + 1 :])


def _digits(index: Expr, factors: list[Expr]) -> list[Expr] | None:
    """Returns indices for axes of these sizes, whose row-major position equals ``index``."""
    if len(factors) == 1:
        return [index]
    if (terms := _monomials(index)) is None:
        return None
    groups = []
    for factor in reversed(factors[1:]):
        quotients = [_divided(term, factor) for term in terms]
        groups.append([term for term, q in zip(terms, quotients, strict=True) if q is None])
        terms = [quotient for quotient in quotients if quotient is not None]
    digits = []
    for group in (terms, *reversed(groups)):
        digit = ir.cast(0, ir.dtype_of(index))
        for coefficient, variables in group:
            product = ir.cast(coefficient, ir.dtype_of(index))
            for var in variables:
                product = product * var
            digit = digit + product
        digits.append(digit)
    return digits
