"""Reading a trace from the Python that ``str(trace)`` prints.

The text is only parsed. It is never run, so it may come from anywhere. Each statement must be one
call of a primitive, whose arguments are literals, earlier results, or lambdas of index arithmetic.
"""

import ast
from typing import Any

from tilewright.programs.errors import ScheduleError, unknown_name
from tilewright.programs.limits import MAX_SOURCE_BYTES

from .core.formulas import Formula, Term
from .core.trace import PRIMITIVES, Step, StepResult, Trace

_OPERATORS = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.FloorDiv: "//",
    ast.Mod: "%",
    ast.BitXor: "^",
    ast.BitAnd: "&",
    ast.BitOr: "|",
    ast.LShift: "<<",
    ast.RShift: ">>",
}
_LONGEST_QUOTE = 80


def _error(node: ast.expr | ast.stmt, problem: str) -> ScheduleError:
    quote = ast.unparse(node).partition("\n")[0]
    quote = quote if len(quote) <= _LONGEST_QUOTE else f"{quote[:_LONGEST_QUOTE]}..."
    return ScheduleError(f"line {node.lineno}: `{quote}` {problem}")


def _number(node: ast.expr) -> float | None:
    """Returns the value of a literal number, such as ``-4`` or ``float("inf")``, or else None."""
    match node:
        case ast.Constant(int(value) | float(value)):
            return value
        case ast.UnaryOp(ast.USub(), operand):
            return None if (number := _number(operand)) is None else -number
        case ast.Call(ast.Name("float"), [ast.Constant(str(text))], []):
            try:
                return float(text)
            except ValueError:
                raise _error(node, "is not a number.") from None
    return None


def _parameters(listed: ast.arguments) -> list[str] | None:
    """Returns the names of a function's parameters, or None unless they are all plain."""
    names = [parameter.arg for parameter in listed.args]
    is_plain = ast.unparse(listed) == ", ".join(dict.fromkeys(names))
    return names if is_plain else None


def _term(node: ast.expr, indices: list[str]) -> Term:
    match node:
        case ast.Name(name) if name in indices:
            return ["x", indices.index(name)]
        case ast.Tuple(parts) | ast.List(parts):
            return ["tuple", *(_term(part, indices) for part in parts)]
        case ast.BinOp(a, operator, b) if type(operator) in _OPERATORS:
            return [_OPERATORS[type(operator)], _term(a, indices), _term(b, indices)]
        case ast.Call(ast.Attribute(ast.Name("T"), "min" | "max" as name), [a, b], []):
            return [f"T.{name}", _term(a, indices), _term(b, indices)]
        case _ if (number := _number(node)) is not None:
            return number
        case ast.UnaryOp(ast.USub(), operand):
            return ["*", _term(operand, indices), -1]
    raise _error(node, "is not arithmetic on the lambda's indices.")


class _StepReader:
    """Reads one statement after another, and remembers the names that they assign."""

    def __init__(self, schedule: str) -> None:
        self._schedule, self._assigned = schedule, set[str]()

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Name(name) if name in self._assigned:
                return StepResult(name)
            case ast.Name("inf" | "nan" as name) | ast.UnaryOp(ast.USub(), ast.Name("inf" as name)):
                # Earlier releases printed these without `float(...)` inside a dict.
                return float(name) if isinstance(node, ast.Name) else -float(name)
            case ast.Name():
                raise _error(node, "is not the result of an earlier step.")
            case ast.Constant(str() | None as value):
                return value
            case ast.Tuple(items) | ast.List(items):
                return list(map(self._value, items))
            case ast.Dict(keys, values) if all(isinstance(key, ast.Constant) for key in keys):
                plain = (self._value(key) for key in keys if key is not None)
                return dict(zip(plain, map(self._value, values), strict=True))
            case ast.Lambda(listed, body) if (indices := _parameters(listed)) is not None:
                return Formula(len(indices), _term(body, indices))
        if (number := _number(node)) is None:
            raise _error(node, "is not a literal, an earlier result or a lambda of indices.")
        return number

    def _result(self, node: ast.expr) -> StepResult:
        if not isinstance(node, ast.Name) or node.id in (self._schedule, "T", "float"):
            raise _error(node, "cannot name a result. Give each result a plain name of its own.")
        self._assigned.add(node.id)
        return StepResult(node.id)

    def _call(self, statement: ast.stmt, call: ast.expr, target: ast.expr | None) -> Step:
        match call:
            case ast.Call(ast.Attribute(ast.Name(self._schedule), name), positional, keywords):
                pass
            case _:
                raise self._not_a_step(statement)
        if name not in PRIMITIVES:
            unknown = unknown_name("primitive", name, sorted(PRIMITIVES))
            raise ScheduleError(f"line {statement.lineno}: {unknown}")
        args = tuple(map(self._value, positional))
        options = {word.arg: self._value(word.value) for word in keywords if word.arg}
        if len(options) < len(keywords):
            raise _error(statement, "must give each keyword argument once, and by its name.")
        results: StepResult | list[StepResult] | None = None
        if isinstance(target, ast.Tuple | ast.List):
            results = list(map(self._result, target.elts))
        elif target is not None:
            results = self._result(target)
        return Step(name, args, tuple(options.items()), results, statement.lineno)

    def _not_a_step(self, statement: ast.stmt) -> ScheduleError:
        form = f"`a, b = {self._schedule}.primitive(...)`"
        return _error(statement, f"is not a step. A trace is never run, and has only {form}.")

    def step(self, statement: ast.stmt) -> Step:
        match statement:
            case ast.Expr(call):
                return self._call(statement, call, None)
            case ast.Assign([target], call):
                return self._call(statement, call, target)
        raise self._not_a_step(statement)


def _statements(text: str) -> list[ast.stmt]:
    try:
        return ast.parse(text).body
    except SyntaxError as error:
        # Python names no line for a null character.
        line = error.lineno or text.partition("\0")[0].count("\n") + 1
        raise ScheduleError(f"line {line}: this is not a trace: {error.msg}.") from None
    except ValueError as error:
        raise ScheduleError(f"this is not a trace: {error}.") from None


def trace_from_python(text: str) -> Trace:
    """Reads ``def schedule(sch):`` and its steps. Anything else is refused, with its line."""
    if len(text) > MAX_SOURCE_BYTES:
        raise ScheduleError(
            f"the trace has {len(text):,} bytes; the limit is {MAX_SOURCE_BYTES:,}."
        )
    try:
        match _statements(text):
            case []:
                raise ScheduleError("this is not a trace: the text has no statement.")
            case [ast.FunctionDef("schedule", listed, body, [], None), *rest] if (
                names := _parameters(listed)
            ) and len(names) == 1:
                for extra in rest:
                    raise _error(extra, "lies outside the function. A trace has only its steps.")
                steps = (each for each in body if not isinstance(each, ast.Pass))
                return Trace(tuple(map(_StepReader(names[0]).step, steps)))
            case statements:
                raise _error(statements[0], "is not a trace, which starts `def schedule(sch):`.")
    except (RecursionError, MemoryError):
        raise ScheduleError("this is not a trace: it is nested too deeply.") from None


def trace_from_text(text: str) -> Trace:
    """Reads a trace in either of its printed forms, JSON or Python."""
    text = text.removeprefix("\ufeff")
    is_json = text.lstrip().startswith(("{", "["))
    return Trace.from_json(text) if is_json else trace_from_python(text)
