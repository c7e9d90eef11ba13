"""Splits a program with constants into a setup, which runs once, and what is left for each call.

Before, with ``B`` constant::

    def main(A, B, C):
        B_packed = pack(B)
        C = matmul(A, B_packed)

After::

    def setup(B, B_packed):    B_packed = pack(B)
    def main(A, C, B_packed):  C = matmul(A, B_packed)

A ``StagedKernel`` holds the code of both and no values, so it can be cached and shared.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tvm import tirx

from tilewright.primitives.intrinsics.replacement import INTRINSIC
from tilewright.programs import ir
from tilewright.programs.analysis.nests import (
    TopLevelNest,
    nest_of,
    top_level_nests,
    used_by,
    written_by,
)
from tilewright.programs.analysis.statements import HAS_EDGE_CASES
from tilewright.programs.constants import constant_names, constant_nests, with_constant_names
from tilewright.programs.dtypes import Array, numpy_type
from tilewright.programs.edge_cases import with_edge_cases
from tilewright.programs.encodings import HELD, tags, with_tags
from tilewright.programs.frontends.normalize import UniqueNames
from tilewright.programs.ir import Buffer, Func, Var
from tilewright.programs.lowering.block_lowering import TENSORIZED_BODY
from tilewright.programs.program import Program
from tilewright.programs.signature import Argument, ArgumentValue, Role

from .group_calls import GroupCall
from .runtime.kernel import BoundKernel, Kernel, aligned_empty


@dataclass(frozen=True)
class Routine:
    """A function that is ready to be lowered, with a description of each of its parameters."""

    name: str
    arguments: tuple[Argument, ...]
    func: Func

    @classmethod
    def of(cls, program: Program, scheduled: Func) -> "Routine":
        return cls(program.name, program.arguments, with_edge_cases(program.func, scheduled))


@dataclass(frozen=True)
class SetupCall:
    """One call of a kernel on this host, with the names of the arrays that it is passed."""

    kernel: Kernel
    arguments: Sequence[str]


def _shared_if_equal(array: Array, others: list[Array]) -> Array:
    """Returns a view of another array with the same bytes, or else adds this one to the others.

    The variants of a kernel often pack a constant in the same order, each with loops of its own.
    """
    for other in (other for other in others if other.dtype == array.dtype):
        if np.array_equal(array.reshape(-1).view(np.uint8), other.reshape(-1).view(np.uint8)):
            return other.reshape(array.shape)
    others.append(array)
    return array


def run_setups(
    setups: Sequence[SetupCall], constants: Mapping[str, ArgumentValue], kept: Collection[str]
) -> dict[str, ArgumentValue]:
    """Returns the ``kept`` ones among the constants and what the setups make of them."""
    data, made_from = dict(constants), defaultdict[frozenset[str], list[Array]](list)
    last_use = {name: n for n, setup in enumerate(setups) for name in setup.arguments}
    for n, setup in enumerate(setups):
        for argument, name in zip(setup.kernel.arguments, setup.arguments, strict=True):
            if name not in data:
                shape = tuple(size for size in argument.shape if isinstance(size, int))
                data[name] = aligned_empty(shape, numpy_type(argument.dtype))
                data[name].fill(0)  # The padding of a ragged tile is read, but never written.
        setup.kernel(*(np.asarray(data[name], order="C") for name in setup.arguments))
        pairs = list(zip(setup.kernel.arguments, setup.arguments, strict=True))
        copies = made_from[frozenset(name for argument, name in pairs if not argument.is_written)]
        for name in (name for argument, name in pairs if argument.is_written and name in kept):
            data[name] = _shared_if_equal(data[name], copies)
        for name in setup.arguments:
            if last_use[name] == n and name not in kept:
                del data[name]
    return {name: value for name, value in data.items() if name in kept}


class StagedKernel(Kernel):
    """The code of a program with constants. ``with_values`` gives the kernel that a user calls."""

    def __init__(
        self,
        name: str,
        arguments: Sequence[Argument],
        constants: Collection[str],
        setups: Sequence[SetupCall],
        main: Kernel,
    ) -> None:
        super().__init__(name, arguments)
        self.constants, self.setups, self.main = constants, setups, main

    def with_values(self, values: Mapping[str, ArgumentValue]) -> Kernel:
        """Runs the setups. The result keeps what they make, and copies of what else it reads."""
        main, given = self.main, {name: values[name] for name in self.constants}
        numbers = {argument.name: n for n, argument in enumerate(main.arguments)}
        held = {
            name: main._snapshot(numbers[name], value) if name in given else main._resident(value)
            for name, value in run_setups(self.setups, given, numbers).items()
        }
        vars(kernel := BoundKernel(main, held)).update(self._public_state())
        kernel._with_other_values = self.with_values
        return kernel

    def _prepared(self, constants: Mapping[str, ArgumentValue]) -> Kernel:
        others = {name: value for name, value in constants.items() if name not in self.constants}
        return self.with_values(constants)._prepared(others)

    def _run(self, values: Sequence[ArgumentValue], sizes: dict[str, int]) -> None:
        kernel, passed = prepared_call(self, values)
        kernel(*passed)

    def _prepare_first_call(self) -> None:
        self.main._prepare_first_call()

    def _algebra(self) -> frozenset[Any]:
        return self.main._algebra()

    def _local_schedules(self) -> list[Any]:
        return self.main._local_schedules()

    def _remarks(self) -> list[str]:
        return self.main._remarks()


def with_values(kernel: Kernel, values: Mapping[str, ArgumentValue]) -> Kernel:
    """Returns a built kernel with its constants prepared, if it has any, from values by name."""
    return kernel.with_values(values) if isinstance(kernel, StagedKernel) else kernel


def prepared_call(
    kernel: Kernel, values: Sequence[ArgumentValue]
) -> tuple[Kernel, Sequence[ArgumentValue]]:
    """Takes a value for each argument. Returns the prepared kernel, and those that it takes."""
    if not isinstance(kernel, StagedKernel):
        return kernel, values
    named = {argument.name: value for argument, value in zip(kernel.arguments, values, strict=True)}
    prepared = kernel.with_values(named)
    return prepared, [named[argument.name] for argument in prepared.arguments]


def held_inputs(func: Func) -> set[str]:
    """Returns the names of those arguments of a call that are constants, prepared or not."""
    return set(tags(func, HELD))


def _argument_for(buffer: Buffer, role: Role) -> Argument:
    return Argument(str(buffer.name), tuple(map(int, buffer.shape)), ir.dtype_of(buffer), role)


def _is_kept(argument: Argument, is_constant: bool, is_used: bool) -> bool:
    """Whether the call takes an argument. A constant may be there just to tell a symbolic size."""
    return not is_constant or is_used or argument.role == "scalar" or argument.is_symbolic


def _unguarded(func: Func, nest: ir.Stmt) -> ir.Stmt:
    """Returns a top-level nest without the test of sizes and scalars that picks the edge cases."""
    return nest.then_case if HAS_EDGE_CASES in func.attrs else nest


def _part(
    whole: Routine, params: Mapping[Var, Argument], nests: Sequence[TopLevelNest], is_setup: bool
) -> Routine:
    """Returns some of a routine's nests as a routine of other parameters."""
    func, passed, used = whole.func, set(map(hash, params)), used_by(nests)
    own = [b for b in ir.temporaries(func) if hash(b) in used and hash(b) not in passed]

    def root(stmts: Iterable[ir.Stmt]) -> ir.Stmt:
        return ir.replace_block(func.body, body=ir.sequence(stmts) or ir.no_op(), alloc_buffers=own)

    part = tirx.PrimFunc(list(params), root(nest.stmt for nest in nests), attrs=func.attrs)
    part = with_constant_names(part, ()).without_attr(TENSORIZED_BODY)
    if any(INTRINSIC in nest.annotations for nest in nests):
        names = {name for nest in nests for name in nest.blocks}
        tensorized = ir.statements_of(func.attrs[TENSORIZED_BODY].block.body)
        kept = [stmt for stmt in tensorized if not names.isdisjoint(nest_of(stmt).blocks)]
        kept = [_unguarded(func, stmt) for stmt in kept] if is_setup else kept
        part = part.with_attr(TENSORIZED_BODY, root(kept))
    return Routine(whole.name, tuple(params.values()), part)


def _split(whole: Routine) -> tuple[Routine | None, Routine]:
    """Returns the setup, if anything is prepared, and the routine of a call."""
    func, names = whole.func, constant_names(whole.func)
    nests = top_level_nests(func)
    # A nest over constants is right whatever the sizes are, so it needs no test of them.
    bare = [nest_of(_unguarded(func, nest.stmt)) for nest in nests]
    before = constant_nests(func, bare)
    early = [bare[n] for n in sorted(before)]
    late = [nest for n, nest in enumerate(nests) if n not in before]
    used = used_by(late)
    handed_over = written_by(early) & used
    prepared = [buffer for buffer in ir.temporaries(func) if hash(buffer) in handed_over]
    pairs = list(zip(func.params, whole.arguments, strict=True))
    params = {p: a for p, a in pairs if _is_kept(a, a.name in names, hash(p) in used)}
    params |= {buffer: _argument_for(buffer, "input") for buffer in prepared}
    main = _part(whole, params, late, is_setup=False)
    held = [a.name for p, a in params.items() if a.name in names or hash(p) in handed_over]
    main = replace(main, func=with_tags(main.func, HELD, dict.fromkeys(held, "held")))
    if not prepared:
        return None, main
    read = ir.variables([nest.stmt for nest in early])
    params = {param: argument for param, argument in pairs if param in read}
    params |= {buffer: _argument_for(buffer, "inout") for buffer in prepared}
    return _part(whole, params, early, is_setup=True), main


def build_in_stages(
    whole: Routine,
    compile_main: Callable[[Routine], Kernel],
    compile_setup: Callable[[Routine], Kernel],
) -> Kernel:
    """Returns a ``StagedKernel`` if a routine has constants, and otherwise its plain kernel."""
    if not (names := constant_names(whole.func)):
        return compile_main(whole)
    setup, main = _split(whole)
    kernel, setups = compile_main(main), []
    if setup is not None:
        setups.append(SetupCall(compile_setup(setup), [a.name for a in setup.arguments]))
    return StagedKernel(whole.name, whole.arguments, names, setups, kernel)


class StagedCalls:
    """The calls of a program's groups, sorted into its setups and the rest.

    Equal groups share the code of their setup, and each gets prepared arrays under new names.
    """

    def __init__(self, program: Program, calls: Sequence[GroupCall]) -> None:
        self._program = program
        self.setups: list[SetupCall] = []
        self.calls: list[GroupCall] = []
        """One for each group that is not folded."""
        buffers = (*program.func.params, *ir.temporaries(program.func))
        self._names = UniqueNames(str(buffer.name) for buffer in buffers)
        self._results: dict[tuple[object, ...], list[str]] = {}
        for call in calls:
            if call.is_folded:
                self.setups.append(SetupCall(call.kernel, call.arguments))
            elif isinstance(call.kernel, StagedKernel):
                names = dict(call.names)
                for setup in call.kernel.setups:
                    names |= self._add_setup(setup, names)
                self.calls.append(replace(call, kernel=call.kernel.main, names=names))
            else:
                self.calls.append(call)
        self.main = self._main_routine()
        """What the ``calls`` are linked into. Its function has buffers, but no body."""

    def _add_setup(self, setup: SetupCall, names: Mapping[str, str]) -> dict[str, str]:
        """Returns the whole program's names for what a group's setup makes."""
        pairs = list(zip(setup.kernel.arguments, setup.arguments, strict=True))
        read = [names[name] for argument, name in pairs if not argument.is_written]
        made = [name for argument, name in pairs if argument.is_written]
        # Equal groups that share their weights, as the steps of a recurrence do, share these too.
        if (key := (id(setup.kernel), *read)) not in self._results:
            self._results[key] = list(map(self._names.take, made))
            self.setups.append(SetupCall(setup.kernel, [*read, *self._results[key]]))
        return dict(zip(made, self._results[key], strict=True))

    def _main_routine(self) -> Routine:
        program, func = self._program, self._program.func
        if not program.constant_names:
            return Routine(program.name, program.arguments, func)
        used = {name for call in self.calls for name in call.arguments}
        params = {
            param: argument
            for param, argument in zip(func.params, program.arguments, strict=True)
            if _is_kept(argument, argument.name in program.constant_names, argument.name in used)
        }
        made = {
            name: replace(argument, name=name, role="input")
            for setup in self.setups
            for argument, name in zip(setup.kernel.arguments, setup.arguments, strict=True)
            if argument.is_written and name in used
        }
        params |= {ir.new_buffer(a.name, a.shape, a.dtype): a for a in made.values()}
        own = [b for b in ir.temporaries(func) if b.name in used and b.name not in made]
        root = ir.replace_block(func.body, body=ir.no_op(), alloc_buffers=own)
        return Routine(program.name, tuple(params.values()), tirx.PrimFunc(list(params), root))

    def kernel(self, main: Kernel) -> Kernel:
        """Returns the program's kernel, given that of the linked calls."""
        program = self._program
        if not program.constant_names:
            return main
        names = program.constant_names
        return StagedKernel(program.name, program.arguments, names, self.setups, main)
