"""The base class of ``Schedule``, with the methods from which primitives are written.

A primitive turns its handles into cursors (``_block``, ``_loop``), builds a new function, passes
that to ``_commit``, and returns handles on what it made (``_block_handle``, ``_loop_handle``).
"""

import copy
import inspect
import random
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Self, TypeVar

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.errors import ScheduleError, unknown_name
from tilewright.programs.frontends.loading import ProgramLike, load
from tilewright.programs.ir import Func, Var

from . import tvm_bridge
from .arguments import BlockLike, BlockOrLoop, IndexMapLike
from .cursor import Cursor, blocks_inside, find_again, find_block, find_loop, loops_in, root_block
from .formulas import Formula
from .handles import Block, Loop
from .index_checks import check_data_accesses_kept
from .index_maps import IndexFunction
from .legality import check_races, prove_equivalent
from .refusals import HintedError, loop_labels
from .state import AnalyzedFunc, ScheduleState, prove_step, with_distinct_instances
from .trace import Trace
from .value_flow import ValueFlow

_Returned = TypeVar("_Returned")
_Handle = TypeVar("_Handle", Block, Loop)
_MAX_LOOPS_LISTED = 30


class ScheduleBase:
    """Holds a schedule's state. Each family of primitives is a subclass."""

    def __init__(self, program: ProgramLike, *, seed: int | None = None) -> None:
        self.program = load(program)
        self._state = ScheduleState(with_distinct_instances(self.program.func))
        self._random = random.Random(seed)
        # The arguments of the primitive that is running, as they will be traced.
        self._current_call: inspect.BoundArguments | None = None
        self._proves_steps = True

    @property
    def trace(self) -> Trace:
        """The steps so far."""
        return Trace(self._state.steps)

    def copy(self) -> Self:
        """Returns an independent schedule with the same steps. Existing handles work in both."""
        clone = object.__new__(type(self))
        vars(clone).update(vars(self))
        clone._random, clone._current_call = copy.copy(self._random), None
        return clone

    def undo(self) -> None:
        """Take back the last step other than a ``get_*`` look-up, and the look-ups after it."""
        state = self._state
        while state.previous is not None and state.steps[-1].primitive.startswith("get_"):
            state = state.previous
        if state.previous is None:
            raise ScheduleError("undo() found no step to take back.")
        self._state = state.previous

    @property
    def _func(self) -> Func:
        return self._state.analyzed.func

    # Arguments that the trace holds in another form

    def _trace_as(self, parameter: str, value: object) -> None:
        """Trace another value for an argument of the running step, such as a drawn decision."""
        if self._current_call is not None and parameter in self._current_call.signature.parameters:
            self._current_call.arguments[parameter] = value

    def _index_function(self, parameter: str, function: IndexMapLike, arity: int) -> IndexFunction:
        """Converts an argument that is a function of indices, and traces it as a formula."""
        if not (callable(function) or isinstance(function, tirx.IndexMap | Formula)):
            raise ScheduleError(f"needs a function of indices as {parameter}, not {function!r}.")
        converted = IndexFunction.of(function, arity)
        self._trace_as(parameter, Formula(converted.inputs, converted.result))
        return converted

    # Making handles

    def _register(self, handle: _Handle, referent: str | Var) -> _Handle:
        self._state = replace(self._state, referents={**self._state.referents, handle: referent})
        return handle

    def _block_handle(self, name: str) -> Block:
        return self._register(Block(name), name)

    def _loop_handle(self, var: Var) -> Loop:
        return self._register(Loop(str(var.name)), var)

    def _retarget(self, old: str, new: str) -> None:
        """Point the handles on the block of one name at the block of another."""
        referents = self._state.referents
        moved = {handle: new for handle, referent in referents.items() if referent in {old}}
        self._state = replace(self._state, referents={**referents, **moved})

    def _rename(self, block: Cursor, name: str, **annotations: object) -> None:
        """Rename a block, and add any annotations to it. Its handles stay valid."""
        block = find_again(self._func, block)
        annotations = {**block.block.annotations, **annotations}
        renamed = ir.replace_block(block.node, name_hint=name, annotations=annotations)
        self._commit_unproved(block.replaced_by(renamed))
        self._retarget(block.name, name)

    # From handles to cursors

    def _referent(self, handle: Block | Loop) -> str | Var:
        if handle in self._state.referents:
            return self._state.referents[handle]
        raise ScheduleError(f"got {handle!r}, a handle of another schedule or of an undone step.")

    def _block(self, block: BlockLike) -> Cursor:
        if not isinstance(block, Block | str):
            raise ScheduleError(f"needs a block or a block's name, not {_describe(block)}.")
        name = block if isinstance(block, str) else self._referent(block)
        if (cursor := find_block(self._func, name)) is not None:
            return cursor
        known = [other.name for other in blocks_inside(root_block(self._func))]
        if isinstance(block, Block):
            raise ScheduleError(
                f'got "{name}", which an earlier step removed. Blocks: {", ".join(known)}.'
            )
        raise ScheduleError(f"names an {unknown_name('block', name, known)}")

    def _loop(self, loop: Loop) -> Cursor:
        if not isinstance(loop, Loop):
            raise ScheduleError(f"needs a loop from get_loops, not {_describe(loop)}.")
        # `sample_compute_location` may return "inline" or "root" in the place of a loop.
        if isinstance(self._referent(loop), str):
            raise ScheduleError(f"got the place {loop!r}, which only compute_at accepts.")
        if (cursor := find_loop(self._func, self._referent(loop))) is not None:
            return cursor
        known = loop_labels(self._all_loops()[:_MAX_LOOPS_LISTED])
        more = ", ..." * (len(self._all_loops()) > _MAX_LOOPS_LISTED)
        raise ScheduleError(f"got {loop!r}, which an earlier step replaced. Loops: {known}{more}.")

    def _all_loops(self) -> list[Cursor]:
        return loops_in(root_block(self._func))

    def _block_or_loop(self, target: BlockOrLoop) -> Cursor:
        return self._loop(target) if isinstance(target, Loop) else self._block(target)

    def _inner_block(self, block: BlockLike) -> Cursor:
        """Like ``_block``, but refuses the root block."""
        if (cursor := self._block(block)).is_root:
            raise ScheduleError("does not apply to the root block.")
        return cursor

    # Replacing the function

    def _by_tvm(self, primitive: str, *args: object) -> Func:
        """Returns the function after one of TVM's own primitives. Nothing is committed."""
        return tvm_bridge.run(self._func, primitive, *args)[0]

    def _commit(self, func: Func, rewritten: Collection[str] = ()) -> None:
        """Make a function the schedule's own, after proving that it has the same results.

        ``rewritten`` names the blocks that keep their names while their instances change meaning.
        """

        def prove(before: ValueFlow, after: ValueFlow) -> None:
            prove_equivalent(before, after, rewritten)
            check_data_accesses_kept(before, after, (self._func, func), rewritten)

        analyzed = AnalyzedFunc(func)
        if self._proves_steps:
            prove_step(self._state.analyzed, analyzed, prove)
        self._state = replace(self._state, analyzed=analyzed)

    def _commit_by_tvm(self, primitive: str, *args: object, rewritten: Collection[str] = ()) -> str:
        """Prove and commit one of TVM's own primitives. Returns the name of any block it makes."""
        func, name = tvm_bridge.run(self._func, primitive, *args)
        self._commit(func, rewritten)
        return name

    def _commit_unproved(self, func: Func) -> None:
        """Commit a rewrite that by construction keeps every execution's order and arithmetic."""
        self._state = replace(self._state, analyzed=AnalyzedFunc(func))

    def _commit_race_free(self, func: Func) -> None:
        """Commit a rewrite whose only possible harm is a race, and refuse it if it has one."""
        before = self._state.analyzed
        self._commit_unproved(func)
        prove_step(before, self._state.analyzed, lambda _, after: check_races(after))

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """Restore the state if the body raises."""
        start = self._state
        try:
            yield
        except BaseException:
            self._state = start
            raise

    def _first_legal(self, attempts: Iterable[Callable[[], _Returned]]) -> _Returned:
        """Try several implementations of a step, and keep the first that is not refused.

        If all are refused, the first of our own refusals is raised, since it says more than TVM's.
        """
        refusals = []
        for attempt in attempts:
            try:
                with self._all_or_nothing():
                    return attempt()
            except ScheduleError as error:
                refusals.append(error)
        raise min(refusals, key=lambda error: isinstance(error, tvm_bridge.TvmRefusalError))

    def _legal_loops(
        self, loops: Iterable[Cursor], attempt: Callable[[Self, Loop], object]
    ) -> list[Cursor]:
        """Returns those of the loops at which ``attempt`` succeeds, each on a scratch copy."""
        legal = []
        for loop in loops:
            scratch = self.copy()
            handle = scratch._loop_handle(loop.node.loop_var)
            scratch._state = replace(scratch._state, results=(*scratch._state.results, handle))
            with suppress(ScheduleError):
                attempt(scratch, handle)
                legal.append(loop)
        return legal

    @contextmanager
    def _hinting(
        self,
        label: str,
        given: Cursor,
        loops: Iterable[Cursor],
        attempt: Callable[[Self, Loop], object],
    ) -> Iterator[None]:
        """If the body refuses the ``given`` loop, list the loops at which ``attempt`` succeeds."""
        start = self.copy()

        def hint() -> str:
            return f"{label}: {loop_labels(start._legal_loops(loops, attempt), given)}."

        try:
            yield
        except ScheduleError as error:
            raise HintedError(error.args[0], hint) from None


def _describe(value: object) -> str:
    is_handle = isinstance(value, Block | Loop)
    return f"the {type(value).__name__.lower()} {value!r}" if is_handle else repr(value)
