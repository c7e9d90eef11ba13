"""How a kernel was made: its program's groups, and the schedule of each."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from tilewright.primitives.core.trace import Trace
from tilewright.primitives.schedule import Schedule
from tilewright.programs import ir
from tilewright.programs.algebra.identities import Identity, identities_of, with_identities
from tilewright.programs.analysis.outlining import corresponding_names
from tilewright.programs.deferred import Deferred
from tilewright.programs.errors import TargetError
from tilewright.programs.frontends.printing import script_of
from tilewright.programs.groups import Group, as_one_group
from tilewright.programs.ir import Func
from tilewright.programs.limits import MAX_ELEMENTS
from tilewright.programs.program import Program
from tilewright.programs.signature import ArgumentValue
from tilewright.targets import registry
from tilewright.targets.group_calls import GroupCall, inline_calls
from tilewright.targets.runtime.kernel import Kernel, Origin
from tilewright.targets.staging import with_values

from ..records.trace_columns import with_names
from .binding import build_bound, is_confirmed
from .checks import Check
from .group import ORIGINS, BuiltGroup
from .known_schedules import Candidate
from .variants import common_variants


def group_calls(groups: Sequence[Group], built: Sequence[BuiltGroup]) -> list[GroupCall]:
    return [
        GroupCall(
            own.kernel,
            own.func,
            corresponding_names(group.program.func, group.func),
            group.is_folded,
        )
        for group, own in zip(groups, built, strict=True)
    ]


def _block_names(group: Group) -> dict[str, str]:
    """Maps the names of the blocks that a group's schedule was made for to the group's own."""
    blocks = (ir.name_of(block) for block in ir.blocks_in(group.program.func.body.block.body))
    return dict(zip(blocks, group.blocks, strict=True))


def _under_own_names(group: Group, identities: Collection[Identity]) -> list[Identity]:
    names = _block_names(group) if identities else {}
    return [x._replace(block=names.get(x.block, x.block)) for x in identities]


def identities_in(group: Group, built: BuiltGroup) -> list[Identity]:
    """Returns the identities that a group's schedule applies, under the group's own names."""
    return _under_own_names(group, built.identities)


def _with_own_blocks(group: Group, func: Func) -> Func:
    names = _block_names(group)

    def renamed(stmt: ir.Stmt) -> ir.Stmt:
        is_known = isinstance(stmt, ir.BlockRealize) and ir.name_of(stmt) in names
        return ir.replace_block(stmt, name_hint=names[ir.name_of(stmt)]) if is_known else stmt

    return func.with_body(ir.transform(func.body, renamed))


def joined_func(program: Program, groups: Sequence[Group], funcs: Sequence[Func]) -> Func:
    """Returns a program's function, given a scheduled one for each of its groups."""
    if len(groups) == 1:
        return funcs[0]
    pairs = list(zip(groups, funcs, strict=True))
    bodies = [
        (Deferred.of(_with_own_blocks(g, func)), corresponding_names(g.program.func, g.func))
        for g, func in pairs
    ]
    identities = [x for group, func in pairs for x in _under_own_names(group, identities_of(func))]
    return with_identities(inline_calls(program.func, bodies), identities)


@dataclass(frozen=True)
class Provenance:
    """What ``kernel.source`` and ``tw.explain`` know of a kernel."""

    target: str
    parts: Deferred[tuple[Program, Sequence[Group]]]
    built: Sequence[BuiltGroup]
    """One for each group. Equal groups share theirs."""

    @property
    def program(self) -> Program:
        return self.parts.value[0]

    @property
    def groups(self) -> Sequence[Group]:
        return self.parts.value[1]

    @property
    def origin(self) -> Origin:
        return min((built.origin for built in self.built), key=ORIGINS.index)

    @cached_property
    def trace(self) -> Trace:
        """The steps of all the groups, as one trace of the whole program."""
        if len(self.built) == 1:
            return self.built[0].candidate.trace
        traces = [
            with_names(built.candidate.trace, group.program.names, group.names)
            for group, built in zip(self.groups, self.built, strict=True)
        ]
        return Trace.of_variants([(b, Trace.joined(own)) for b, own in common_variants(traces)])

    def schedule(self) -> Schedule:
        return Schedule.from_trace(self.program, self.trace)

    def _whole_func(self) -> Func:
        """Returns the groups' scheduled functions as one, without replaying their steps."""
        return joined_func(self.program, self.groups, [own.func.value for own in self.built])

    def _variant_at(self, sizes: Mapping[str, int]) -> "Provenance":
        return replace(self, built=[built.variant_at(sizes) for built in self.built])

    def built_for(self, constants: dict[str, ArgumentValue], check: bool) -> Kernel | None:
        """Returns the kernel of the same schedule with some inputs constant, if that saves work.

        All groups become one, so that what one of them prepares for another leaves the call too.
        """
        program, target = self.program.marked(constants), registry.target(self.target)
        variants = self.trace.variants()
        points = ({**dict.fromkeys(program.open_sizes, MAX_ELEMENTS), **b} for b, _ in variants)
        funcs = [self._variant_at(point)._whole_func() for point in points]
        candidate = Candidate(self.origin, self.trace)
        if (built := build_bound(program, funcs, candidate, target, constants, check)) is None:
            return None
        parts = Deferred[tuple[Program, Sequence[Group]]].of((program, as_one_group(program)))
        built.kernel._provenance = Provenance(self.target, parts, [built])
        return with_values(built.kernel, constants)

    def confirms(self, staged: Kernel, constants: Collection[str]) -> bool:
        program, target = self.program.marked(constants), registry.target(self.target)
        built = replace(self.built[0], kernel=staged)
        check = Check(program, {}, None, rank_memory=target.rank_memory)
        return target.run_on_lead(partial(is_confirmed, built, target, check), program)

    def _script(self) -> str:
        sch = self.schedule()
        return str(sch) if len(self.trace.variants()) > 1 else script_of(sch.mod)

    def source_forms(self) -> dict[str, Callable[[], str]]:
        return {
            "tir": self._script,
            "schedule": lambda: str(self.trace).rstrip(),
        }


def provenance_of(kernel: Kernel) -> Provenance:
    if not isinstance(kernel, Kernel):
        raise TargetError(f"this takes a kernel, not {type(kernel).__name__}.")
    if not isinstance(kernel._provenance, Provenance):
        raise TargetError(
            f"{kernel.name} was loaded from an export, which does not keep its schedule. "
            "Use the kernel that compile or tune returned."
        )
    return kernel._provenance
