"""The ``@primitive`` decorator, which makes each call of a method one step of the trace."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from numbers import Integral, Real
from typing import Concatenate, ParamSpec, TypeAlias, TypeVar

import tvm
from tvm import tirx

from tilewright.programs.analysis.integer_sets import TooComplexError, bounded_effort
from tilewright.programs.encodings import ENCODINGS, inherit_encodings
from tilewright.programs.errors import ScheduleError
from tilewright.programs.sharding import IS_DISTRIBUTED, check_sharding_kept

from .base import ScheduleBase
from .formulas import Formula
from .handles import Block, Loop, Sample
from .refusals import call_text, refusal_of
from .state import ScheduleState
from .trace import PRIMITIVES, Step, StepResult, TraceValue, map_values

_Params = ParamSpec("_Params")
_Returned = TypeVar("_Returned")
_Self = TypeVar("_Self", bound=ScheduleBase)
_Method: TypeAlias = Callable[Concatenate[_Self, _Params], _Returned]


def primitive(method: _Method[_Self, _Params, _Returned]) -> _Method[_Self, _Params, _Returned]:
    """Make a method a primitive: a call is traced if it succeeds, and has no effect if it raises.

    To refuse a step, the method raises ``ScheduleError`` with the rest of a sentence that starts
    with its call. If it calls other primitives, only the outermost call is traced. Any other
    exception is a fault of ours, and reaches the caller as it is.
    """
    name, signature = method.__name__, inspect.signature(method)
    PRIMITIVES.add(name)

    @wraps(method)
    def take_step(self: _Self, /, *args: _Params.args, **kwargs: _Params.kwargs) -> _Returned:
        if self._current_call is not None:
            return method(self, *args, **kwargs)
        start = self._state
        try:
            plain, options = map_values([args, kwargs], _plain_argument)
            try:
                self._current_call = call = signature.bind(self, *plain, **options)
            except TypeError as error:
                taken = ", ".join(list(signature.parameters)[1:])
                raise ScheduleError(f"has wrong arguments: {error}. It takes: {taken}.") from None
            with bounded_effort():
                returned = method(self, *plain, **options)
            if ENCODINGS in self._func.attrs and not self._func.same_as(start.analyzed.func):
                self._commit_unproved(inherit_encodings(start.analyzed.func, self._func))
            if IS_DISTRIBUTED in self._func.attrs and not self._func.same_as(start.analyzed.func):
                check_sharding_kept(start.analyzed.func, self._func)
            _ = self._state.analyzed.for_targets  # Raises if an intrinsic no longer fits its block.
            self._state = _with_step(start, self._state, name, call, returned)
        except (ScheduleError, TooComplexError) as error:
            self._state = start
            raise refusal_of(call_text(name, args, kwargs), error) from None
        except BaseException as error:
            self._state = start
            if isinstance(error, Exception):
                error.add_note(f"This is a bug in Tilewright, in {call_text(name, args, kwargs)}.")
            raise
        finally:
            self._current_call = None
        return returned

    return take_step


def _plain_argument(value: object) -> object:
    """Returns an argument as a trace will hold it, so that primitives meet few types."""
    if isinstance(value, tvm.ir.Var) and tirx.is_buffer_var(value):
        return str(value.name)
    if isinstance(value, tirx.IntImm | tirx.FloatImm | tvm.ir.StringImm):
        return value.value
    if callable(value) or isinstance(
        value, Block | Loop | Real | str | Formula | tirx.IndexMap | None
    ):
        return value
    raise ScheduleError(f"got {value!r}, which a trace cannot hold.")


def _with_step(
    start: ScheduleState,
    end: ScheduleState,
    name: str,
    call: inspect.BoundArguments,
    returned: object,
) -> ScheduleState:
    """Returns the state in which a call ended, with the call added to the trace as a step."""
    # Samples are integers, so two of them may be equal. Only their identity tells them apart.
    positions = {id(result): n for n, result in enumerate(start.results)}
    results = list(start.results)

    def name_of(value: Block | Loop | Sample) -> StepResult:
        letter = "b" if isinstance(value, Block) else "l" if isinstance(value, Loop) else "v"
        return StepResult(f"{letter}{positions[id(value)]}")

    def trace_argument(value: object) -> TraceValue:
        if isinstance(value, Block | Loop | Sample) and id(value) in positions:
            return name_of(value)
        if value is None or isinstance(value, bool | str | Formula):
            return value
        if not isinstance(value, Real):
            raise ScheduleError(f"got {value!r}, which a trace cannot hold.")
        return int(value) if isinstance(value, Integral) else float(value)

    def trace_result(value: Block | Loop | Sample | None) -> StepResult | None:
        if value is None:
            return None
        positions[id(value)] = len(results)
        results.append(value)
        return name_of(value)

    args, options = map_values([call.args[1:], call.kwargs], trace_argument)
    step = Step(name, tuple(args), tuple(options.items()), map_values(returned, trace_result))
    return replace(end, steps=(*start.steps, step), results=tuple(results), previous=start)
