"""Joins the dispatch plans of a program's groups into one plan."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

from ..group_calls import GroupCall, renamed_errors
from ..staging import Routine
from ..workspace import nominal_bytes, plan_slots
from .profile import Profile
from .runtime.dispatch_plan import Dispatch, DispatchPlan, Pipeline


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


def join_plans(
    main: Routine, calls: Sequence[GroupCall], plans: Sequence[DispatchPlan]
) -> DispatchPlan:
    """Returns a plan that runs each call's plan in turn. At most one of them may have errors.

    Its temporaries are the slots of the workspace, and then buffers that all groups reuse for their
    own temporaries.
    """
    slots = plan_slots(main.func, [call.arguments for call in calls])
    numbers = {argument.name: n for n, argument in enumerate(main.arguments)}
    for number, tenants in enumerate(slots, len(main.arguments)):
        numbers |= {str(buffer.name): number for buffer in tenants}
    scratch = list(map(max, zip_longest(*(plan.temporaries for plan in plans), fillvalue=0)))
    first_scratch = len(main.arguments) + len(slots)
    pipelines, dispatches, errors = list[Pipeline](), list[Dispatch](), list[str]()
    for call, plan in zip(calls, plans, strict=True):
        own = [numbers[name] for name in call.arguments]
        own += range(first_scratch, first_scratch + len(plan.temporaries))
        own.append(first_scratch + len(scratch))  # The status.
        dispatches += [(len(pipelines) + n, constants) for n, constants in plan.dispatches]
        for pipeline in plan.pipelines:
            bindings = tuple((own[number], space) for number, space in pipeline.bindings)
            pipelines.append(replace(pipeline, bindings=bindings))
        errors += renamed_errors(plan.errors, call.names)
    return DispatchPlan(
        main.name,
        main.arguments,
        (*(max(map(nominal_bytes, tenants)) for tenants in slots), *scratch),
        tuple(pipelines),
        tuple(dispatches),
        _all_needs(main.name, [plan.needs for plan in plans]),
        tuple(errors),
    )
