"""Joins the dispatch plans of a program's groups into one plan."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import zip_longest
from typing import cast

from tilewright.programs.size_ranges.conditions import SizeCondition, UpperBounds
from tilewright.programs.sizes import Extent, Size, apply_operator

from ..group_calls import GroupCall, renamed_errors
from ..staging import Routine
from ..workspace import plan_slots
from .profile import Profile
from .runtime.dispatch_plan import Dispatch, DispatchPlan, HostLoop, Pipeline, Step, all_steps
from .shader import bytes_of, flat_buffer

_UNLIMITED = 2**62


def _all_needs(name: str, needs: Sequence[Profile]) -> Profile:
    keys = dict.fromkeys(key for own in needs for key in own.limits)
    return replace(
        needs[0],
        name=name,
        spirv_version=max(own.spirv_version for own in needs),
        features=tuple(sorted({feature for own in needs for feature in own.features})),
        matrices=tuple(sorted({shape for own in needs for shape in own.matrices})),
        limits={key: max(own.limits.get(key, 0) for own in needs) for key in keys},
    )


def _largest(sizes: Iterable[Extent]) -> Extent:
    distinct = list(dict.fromkeys(sizes))
    fixed = max((size for size in distinct if isinstance(size, int)), default=0)
    symbolic = (size for size in distinct if not isinstance(size, int))
    return reduce(partial(apply_operator, "max"), symbolic, cast(Extent, fixed))


def _conditions(condition: SizeCondition | None) -> list[Extent]:
    """Returns extents that are all other than zero where a condition holds."""

    def within(bounds: UpperBounds) -> list[Extent]:
        return [apply_operator("<", Size(((name, 1),)), most + 1) for name, most in bounds.items()]

    if condition is None:
        return []
    taken = (reduce(operator.mul, within(bounds), 1) for bounds in condition.earlier)
    return [*within(condition.bounds), *(is_taken * -1 + 1 for is_taken in taken)]


@dataclass(frozen=True)
class _Renumbering:
    """Moves one call's steps into the joined plan."""

    call: GroupCall
    plan: DispatchPlan
    first_pipeline: int
    first_error: int

    def extent(self, extent: Extent) -> Extent:
        if isinstance(extent, int):
            return extent
        return extent.renamed({name: self.call.names.get(name, name) for name in extent.variables})

    def extents(self, extents: Iterable[Extent]) -> tuple[Extent, ...]:
        return tuple(map(self.extent, extents))

    def step(self, step: Step) -> Step:
        if isinstance(step, HostLoop):
            return HostLoop(step.variable, self.extent(step.extent), (*map(self.step, step.body),))
        constants, plan = self.extents(step.constants), self.plan
        status = len(plan.arguments) + len(plan.temporaries), "storage"
        if status in plan.pipelines[step.pipeline].bindings:
            constants = constants[0] + self.first_error, *constants[1:]
        conditions = *_conditions(self.call.condition), *self.extents(step.conditions)
        return Dispatch(self.first_pipeline + step.pipeline, constants, conditions)

    def temporaries(self) -> list[Extent]:
        """A temporary takes no memory in the calls that do not use it."""
        steps = [x for x in all_steps(self.plan.dispatches) if isinstance(x, Dispatch)]
        sizes = []
        for number, size in enumerate(self.plan.temporaries, len(self.plan.arguments)):
            pipelines = self.plan.pipelines
            users = [x for x in steps if (number, "storage") in pipelines[x.pipeline].bindings]
            shared = (
                [c for c in users[0].conditions if all(c in x.conditions for x in users)]
                if users
                else []
            )
            tests = [*_conditions(self.call.condition), *self.extents(shared)]
            # A minimum keeps the size from being multiplied out with each test.
            limits = (test * _UNLIMITED for test in tests)
            sizes.append(reduce(partial(apply_operator, "min"), limits, self.extent(size)))
        return sizes


def join_plans(
    main: Routine, calls: Sequence[GroupCall], plans: Sequence[DispatchPlan]
) -> DispatchPlan:
    """Returns a plan that runs each call's plan in turn, for the sizes that meet its condition.

    Its temporaries are the slots of the workspace, and then buffers that all groups reuse for their
    own temporaries.
    """
    slots = plan_slots(main.func, [call.arguments for call in calls])
    numbers = {argument.name: n for n, argument in enumerate(main.arguments)}
    for number, tenants in enumerate(slots, len(main.arguments)):
        numbers |= {str(buffer.name): number for buffer in tenants}
    first_scratch = len(main.arguments) + len(slots)
    status = first_scratch + max((len(plan.temporaries) for plan in plans), default=0)
    pipelines, steps, errors, scratch = list[Pipeline](), list[Step](), list[str](), []
    for call, plan in zip(calls, plans, strict=True):
        moved = _Renumbering(call, plan, len(pipelines), len(errors))
        # A size that the group takes as an argument is pushed, and needs no buffer of the whole.
        own = [numbers.get(name, -1) for name in call.arguments]
        own += [*range(first_scratch, first_scratch + len(plan.temporaries)), status]
        steps += map(moved.step, plan.dispatches)
        scratch.append(moved.temporaries())
        for old in plan.pipelines:
            bindings = tuple((own[number], space) for number, space in old.bindings)
            assert all(number >= 0 for number, _ in bindings)
            groups, iterations = moved.extents(old.groups), moved.extent(old.iterations)
            pipelines.append(Pipeline(old.code, bindings, groups, iterations))
        errors += renamed_errors(plan.errors, call.names)
    workspace = (_largest(bytes_of(flat_buffer(b)) for b in tenants) for tenants in slots)
    return DispatchPlan(
        main.name,
        main.arguments,
        (*workspace, *map(_largest, zip_longest(*scratch, fillvalue=0))),
        tuple(pipelines),
        tuple(steps),
        _all_needs(main.name, [plan.needs for plan in plans]),
        tuple(errors),
    )
