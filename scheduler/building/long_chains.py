"""The check of a linked kernel whose chain of sums is too long to evaluate from end to end.

A sample of one layer's results is of no use to the next, and all of them would take minutes. So the
groups run one by one, and the uncut program's reference goes on from each group's own results once
it has compared those with its sample. Last, the linked kernel must give what the groups gave.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.programs import ir
from tilewright.programs.analysis.outlining import top_level_nests
from tilewright.programs.dtypes import Array, numpy_type, roundoff
from tilewright.programs.errors import TargetError
from tilewright.programs.groups import Group
from tilewright.programs.reference.checking import Reference
from tilewright.programs.reference.evaluation import BadDataError
from tilewright.programs.reference.expectations import Case, Expected
from tilewright.targets.group_calls import GroupCall
from tilewright.targets.runtime.kernel import Kernel


def _expected(values: Array, dtype: str, errors: Array | float = 0.0) -> Expected:
    """Leaves room for any algebra. The groups' own checks are the strict ones."""
    margin = np.zeros(values.shape) + errors
    if ir.is_float(dtype):
        largest = np.abs(values[np.isfinite(values)]).max(initial=0)
        margin += math.sqrt(roundoff(dtype)) * float(largest)
    return Expected(dtype, values, margin)


def _results_of(
    call: GroupCall, values: dict[str, Array], sizes: dict[str, int]
) -> dict[str, Array]:
    """Runs a group on ``values``, to which it adds what it writes."""
    pairs = list(zip(call.kernel.arguments, call.arguments, strict=True))
    for argument, name in (pair for pair in pairs if pair[1] not in values):
        shape: Any = argument.shape_given(sizes)
        values[name] = np.zeros(shape, numpy_type(argument.dtype))
    call.kernel(*(values[name].item() if a.role == "scalar" else values[name] for a, name in pairs))
    return {name: values[name] for argument, name in pairs if argument.is_written}


def _mismatch_of_groups(
    groups: Sequence[Group],
    calls: Sequence[GroupCall],
    reference: Reference,
    values: dict[str, Array],
) -> str | None:
    run = reference.new_run()
    numbers = {variable.name: n for n, variable in enumerate(run.variables)}
    for group, call in zip(groups, calls, strict=True):
        end = group.first_nest + len(top_level_nests(group.func))
        for nest in range(group.first_nest, end):
            run.execute(nest, run.effort.max_terms)
        for name, found in _results_of(call, values, reference.sizes).items():
            # Of a huge temporary, the reference keeps only some rows.
            if (own := run.values_of(n := numbers[name])).shape == found.shape:
                errors = np.nan_to_num(run.errors_of(n), nan=np.inf, posinf=np.inf)
                case = Case((), {}, {}, {name: _expected(own, run.variables[n].dtype, errors)})
                if mismatch := case.compare({name: found}):
                    return mismatch
                run.overwrite(n, found)
        run.release(dead := [n for n in numbers.values() if run.is_dead(n, end - 1)])
        for variable in (run.variables[n] for n in dead if run.variables[n].kind == "temporary"):
            values.pop(variable.name, None)
    return None


def chain_mismatch(
    groups: Sequence[Group], calls: Sequence[GroupCall], linked: Kernel, reference: Reference
) -> str | None:
    """Returns how a group or the linked kernel is wrong on the tame inputs, or None."""
    written = [argument for argument in reference.arguments if argument.is_written]
    values = {
        name: np.asarray(x, order="C") for name, x in (reference.sizes | reference.inputs).items()
    }
    values |= {a.name: values[a.name].copy() for a in written if a.name in values}
    try:
        if mismatch := _mismatch_of_groups(groups, calls, reference, values):
            return mismatch
        expected = {a.name: _expected(values[a.name], a.dtype) for a in written}
        case = Case(reference.arguments, reference.sizes, reference.inputs, expected)
        linked(*(guarded := case.guarded_arguments()).values)
    except (BadDataError, TargetError) as error:
        return f"the call failed: {str(error).rstrip('.')}"
    return guarded.fault()
