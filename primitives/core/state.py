"""What every primitive stands on: the state, handles, tracing, and proving a step."""

import copy
import inspect
import random
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from numbers import Integral, Real
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import tvm
from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis import reaching_writes
from tilewright.programs.analysis.integer_sets import TooComplexError, bounded_effort
from tilewright.programs.encodings import ENCODINGS, inherited
from tilewright.programs.errors import ScheduleError, last_line, unknown_name
from tilewright.programs.frontends.loading import load
from tilewright.programs.frontends.normalize import with_axes
from tilewright.programs.ir import Buffer, Func, Var
from tilewright.programs.sharding import IS_SPREAD, check_sharding_kept

from ..intrinsics import for_targets
from .cursor import Cursor, blocks_of, find_block, find_loop, refind, root_of
from .formulas import Formula
from .handles import Block, Loop, Sample
from .index_maps import IndexMap
from .legality import prove
from .trace import PRIMITIVES, Step, StepResult, Trace, map_values
from .tvm_bridge import StockRefusalError
from .value_flow import AmbiguityError, ValueFlow

_Arguments = ParamSpec("_Arguments")
_Returned = TypeVar("_Returned")
_Core = TypeVar("_Core", bound="Core")


@dataclass(frozen=True)
class Version:
    """One function, with its analysis kept beside it."""

    func: Func

    @cached_property
    def meaning(self) -> ValueFlow:
        return ValueFlow(self.func)

    @cached_property
    def for_targets(self) -> Func:
        return for_targets(self.func)


@dataclass(frozen=True)
class State:
    version: Version
    steps: tuple[Step, ...] = ()
    places: Mapping[Block | Loop, Any] = field(default_factory=dict)
    """Each handle's block name or loop variable."""
    results: tuple[Block | Loop | Sample, ...] = ()
    earlier: "State | None" = None


class HintedError(ScheduleError):
    """A refusal whose list of alternatives is worked out only if somebody reads it."""

    __module__, __qualname__ = "tilewright", "ScheduleError"

    def __init__(self, reason: str, hint: Callable[[], str]) -> None:
        super().__init__(reason)
        self.hint = hint

    @cached_property
    def _text(self) -> str:
        return f"{self.args[0]}\n{self.hint()}".rstrip()

    def __str__(self) -> str:
        return self._text

    def __reduce__(self) -> tuple[Any, ...]:
        return ScheduleError, (str(self),)


def primitive(
    method: Callable[Concatenate[_Core, _Arguments], _Returned],
) -> Callable[Concatenate[_Core, _Arguments], _Returned]:
    """Make a method a step: traced if it succeeds, and without effect if it raises.

    A method raises ``ScheduleError`` with the rest of a sentence that starts with its call.
    """
    name, signature = method.__name__, inspect.signature(method)
    PRIMITIVES.add(name)

    @wraps(method)
    def step(self: _Core, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Returned:
        if self._recorded is not None:
            return method(self, *args, **kwargs)
        start = self._state
        try:
            try:
                self._recorded = call = signature.bind(self, *args, **kwargs)
            except TypeError as error:
                taken = ", ".join(list(signature.parameters)[1:])
                raise ScheduleError(f"has wrong arguments: {error}. It takes: {taken}.") from None
            with bounded_effort():
                returned = method(self, *args, **kwargs)
            if ENCODINGS in self._func.attrs and not self._func.same_as(start.version.func):
                self._accept(inherited(start.version.func, self._func))
            if IS_SPREAD in self._func.attrs and not self._func.same_as(start.version.func):
                check_sharding_kept(start.version.func, self._func)
            _ = self._state.version.for_targets  # Raises if an intrinsic no longer fits its block.
            self._record(start, name, call, returned)
        except BaseException as error:
            self._state = start
            if not isinstance(error, Exception):
                raise
            listed = [*map(_show, args), *(f"{k}={_show(v)}" for k, v in kwargs.items())]
            raise _refusal(f"{name}({', '.join(listed)})", error) from None
        finally:
            self._recorded = None
        return returned

    return step


def _show(value: Any) -> str:
    if isinstance(value, str):
        return f'"{value}"'
    return "<function>" if callable(value) else repr(value)


def _refusal(call: str, error: Exception) -> ScheduleError:
    if isinstance(error, HintedError):
        return HintedError(f"{call} {error.args[0]}", error.hint)
    if isinstance(error, ScheduleError):
        return ScheduleError(f"{call} {error}")
    if isinstance(error, TooComplexError):
        return ScheduleError(
            f"{call} could not be proved legal: the indices are too intricate. "
            "Take this step before fusing loops and splitting them again."
        )
    refusal = ScheduleError(f"{call} does not apply to these arguments.")
    refusal.add_note(f"Cause: {type(error).__name__}: {last_line(error)}")
    return refusal


def _with_distinct_instances(func: Func) -> Version:
    """Give a block more axes if its executions differ in ways that its own axes do not show."""
    version = Version(func)
    for statement in version.meaning.statements.values():
        if not reaching_writes.runs_once(version.meaning.dataflow.placement(statement)):
            try:
                for reader in (*version.meaning.statements, *version.meaning.results):
                    version.meaning.sources(reader)
            except AmbiguityError as error:
                site = find_block(func, error.block)
                while site is not None and len(site.path) > 1:
                    bound = {v for v in site.node.iter_values if isinstance(v, tirx.Var)}
                    if unseen := [loop for loop in site.loops if loop.loop_var not in bound]:
                        widened = with_axes(site.node, unseen, site.all_loops, ir.OPAQUE)
                        return _with_distinct_instances(site.replaced_by(widened))
                    site = site.scope
            break
    return version


class Core:
    def __init__(self, program: Any, *, seed: int | None = None) -> None:
        self.program = load(program)
        self._state = State(_with_distinct_instances(self.program.func))
        self._random = random.Random(seed)
        self._recorded: inspect.BoundArguments | None = None
        self._proves = True

    @property
    def trace(self) -> Trace:
        """The steps so far."""
        return Trace(self._state.steps)

    def copy(self) -> Self:
        """An independent schedule with the same steps. Handles serve in both."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin._random, twin._recorded = copy.copy(self._random), None
        return twin

    def undo(self) -> None:
        """Take back the last step that was not a mere look-up, and the look-ups since."""
        state = self._state
        while state.earlier is not None and state.steps[-1].primitive.startswith("get_"):
            state = state.earlier
        if state.earlier is None:
            raise ScheduleError("undo() found no step to take back.")
        self._state = state.earlier

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        start = self._state
        try:
            yield
        except BaseException:
            self._state = start
            raise

    # Tracing

    def _record(self, start: State, name: str, call: inspect.BoundArguments, returned: Any) -> None:
        numbers = {id(result): n for n, result in enumerate(start.results)}
        results = list(start.results)

        def reference(value: Block | Loop | Sample) -> StepResult:
            letter = "b" if isinstance(value, Block) else "l" if isinstance(value, Loop) else "v"
            return StepResult(f"{letter}{numbers[id(value)]}")

        def given(value: Any) -> Any:
            if isinstance(value, Block | Loop | Sample) and id(value) in numbers:
                return reference(value)
            if isinstance(value, tvm.ir.Var) and tirx.is_buffer_var(value):
                return str(value.name)
            if isinstance(value, tirx.IntImm | tirx.FloatImm | tvm.ir.StringImm):
                return value.value
            if value is None or isinstance(value, bool | str | Formula):
                return value
            if not isinstance(value, Real):
                raise ScheduleError(f"got {value!r}, which a trace cannot hold.")
            return int(value) if isinstance(value, Integral) else float(value)

        def made(value: Any) -> StepResult | None:
            if value is None:
                return None
            numbers[id(value)] = len(results)
            results.append(value)
            return reference(value)

        args, options = map_values([call.args[1:], call.kwargs], given)
        step = Step(name, tuple(args), tuple(options.items()), map_values(returned, made))
        steps = (*start.steps, step)
        self._state = replace(self._state, steps=steps, results=tuple(results), earlier=start)

    def _trace_as(self, parameter: str, value: Any) -> None:
        """Record another value for an argument of the running step, such as a drawn decision."""
        if self._recorded is not None and parameter in self._recorded.signature.parameters:
            self._recorded.arguments[parameter] = value

    def _formula(self, parameter: str, function: Any, inputs: int) -> IndexMap:
        if not (callable(function) or isinstance(function, tirx.IndexMap | Formula)):
            raise ScheduleError(f"needs a function of indices as {parameter}, not {function!r}.")
        formula = IndexMap.of(function, inputs)
        self._trace_as(parameter, Formula(formula.inputs, formula.result))
        return formula

    # Handles

    @property
    def _func(self) -> Func:
        return self._state.version.func

    def _hand_out(self, handle: Any, place: Any) -> Any:
        self._state = replace(self._state, places={**self._state.places, handle: place})
        return handle

    def _block_handle(self, name: str) -> Block:
        return self._hand_out(Block(name), name)

    def _loop_handle(self, var: Var) -> Loop:
        return self._hand_out(Loop(str(var.name)), var)

    def _retarget(self, old: Any, new: Any) -> None:
        """Point the handles of one block name or loop variable at another."""
        places = self._state.places
        moved = {h: new for h, place in places.items() if place in {old}}
        self._state = replace(self._state, places={**places, **moved})

    def _rename(self, site: Cursor, name: str, **annotations: Any) -> None:
        """Rename a block, perhaps with more annotations. Its handles stay valid."""
        site = refind(self._func, site)
        notes = {**site.block.annotations, **annotations}
        self._accept(
            site.replaced_by(ir.replace_block(site.node, name_hint=name, annotations=notes))
        )
        self._retarget(site.name, name)

    def _place(self, handle: Block | Loop) -> Any:
        if handle not in self._state.places:
            raise ScheduleError(
                f"got {handle!r}, a handle of another schedule or of an undone step."
            )
        return self._state.places[handle]

    def _block(self, block: Block | str) -> Cursor:
        if not isinstance(block, Block | str):
            raise ScheduleError(f"needs a block or a block's name, not {_kind(block)}.")
        name = block if isinstance(block, str) else self._place(block)
        site = find_block(self._func, name)
        if site is None:
            known = [site.name for site in blocks_of(root_of(self._func))]
            if isinstance(block, Block):
                raise ScheduleError(
                    f'got "{name}", which an earlier step removed. Blocks: {", ".join(known)}.'
                )
            raise ScheduleError(f"names an {unknown_name('block', name, known)}")
        return site

    def _loop(self, loop: Loop) -> Cursor:
        if not isinstance(loop, Loop):
            raise ScheduleError(f"needs a loop from get_loops, not {_kind(loop)}.")
        if isinstance(self._place(loop), str):
            raise ScheduleError(f"got the place {loop!r}, which serves compute_at alone.")
        site = find_loop(self._func, self._place(loop))
        if site is None:
            known = ", ".join(dict.fromkeys(s.name for s in self._all_loops()))
            raise ScheduleError(f"got {loop!r}, which an earlier step replaced. Loops: {known}.")
        return site

    def _all_loops(self) -> list[Cursor]:
        return [site for site in root_of(self._func).inside() if isinstance(site.node, tirx.For)]

    def _block_or_loop(self, target: Block | Loop | str) -> Cursor:
        return self._loop(target) if isinstance(target, Loop) else self._block(target)

    def _inner_block(self, block: Block | str) -> Cursor:
        site = self._block(block)
        if len(site.path) == 1:
            raise ScheduleError("does not apply to the root block.")
        return site

    def _buffer(
        self, site: Cursor, buffer: Any, role: str | None = None
    ) -> tuple[str, int, Buffer]:
        """One of a block's buffers, by name, by index or as ``("read", index)``."""
        regions = {"read": site.block.reads, "write": site.block.writes}
        known = [
            (r, n, x.source) for r in regions if role in (None, r) for n, x in enumerate(regions[r])
        ]
        # A declared region may outlive its access.
        known = [e for e in known if e[2] in set(site.read if e[0] == "read" else site.written)]
        if isinstance(buffer, tvm.ir.Var):
            buffer = str(buffer.name)
        wanted = tuple(buffer) if isinstance(buffer, list | tuple) else (role, buffer)
        for entry in reversed(known):
            if entry[:2] == wanted or (isinstance(buffer, str) and entry[2].name == buffer):
                return entry
        listed = ", ".join(f"{b.name} ({r} {n})" for r, n, b in known) or "none"
        verb = f"{role}s" if role else "uses"
        raise ScheduleError(f'names no buffer that "{site.name}" {verb}. Known: {listed}.')

    # Committing

    def _accept(self, func: Func) -> None:
        """Take a rewrite that keeps the order and the arithmetic of every execution."""
        self._state = replace(self._state, version=Version(func))

    def _commit(self, func: Func, rewritten: Collection[str] = ()) -> None:
        """Take a rewrite if it is proved to keep the results."""
        version = Version(func)
        if self._proves:
            prove(self._state.version.meaning, version.meaning, rewritten)
        self._state = replace(self._state, version=version)

    def _first_legal(self, attempts: Iterable[Callable[[], _Returned]]) -> _Returned:
        """Take the first of several ways to make a step that is legal."""
        refusals = []
        for attempt in attempts:
            try:
                with self._all_or_nothing():
                    return attempt()
            except ScheduleError as error:
                refusals.append(error)
        raise min(refusals, key=lambda error: isinstance(error, StockRefusalError))

    @contextmanager
    def _offering(
        self, label: str, options: Iterable[Cursor], attempt: Callable[[Self, Loop], Any]
    ) -> Iterator[None]:
        """On a refusal, list the loops at which the same step would have been legal."""
        start = self.copy()

        def hint() -> str:
            legal = []
            for option in options:
                trial = start.copy()
                loop = trial._loop_handle(option.node.loop_var)
                trial._state = replace(trial._state, results=(*trial._state.results, loop))
                try:
                    attempt(trial, loop)
                except ScheduleError:
                    continue
                legal.append(option.name)
            return f"{label}: {', '.join(dict.fromkeys(legal)) or 'none'}."

        try:
            yield
        except ScheduleError as error:
            raise HintedError(error.args[0], hint) from None


def _kind(value: Any) -> str:
    if isinstance(value, Block | Loop):
        return f"the {type(value).__name__.lower()} {value!r}"
    return repr(value)


def whole_number(value: Any, what: str, least: int = 1) -> int:
    value = value.value if isinstance(value, tirx.IntImm) else value
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) < 2**31
    ):
        raise ScheduleError(f"needs {what} to be an integer from {least} up, not {value!r}.")
    return int(value)
