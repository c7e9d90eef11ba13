"""The calls of group kernels that make up the kernel of a whole program."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.deferred import Deferred
from tilewright.programs.encodings import TAGS, tags, with_tags
from tilewright.programs.frontends.normalize import finish_blocks
from tilewright.programs.ir import Expr, Func
from tilewright.programs.size_ranges.conditions import SizeCondition, UpperBounds

from .runtime.kernel import Kernel

GroupBodies: TypeAlias = Sequence[tuple[Deferred[Func], Mapping[str, str]]]
"""The ``func`` and the ``names`` of each of some calls."""
_INDEXED_BUFFER = re.compile(r"(?<=into ).+?(?=\[)")


@dataclass(frozen=True)
class GroupCall:
    """One call of a kernel that equal groups share."""

    kernel: Kernel
    func: Deferred[Func]
    """The scheduled function that the kernel was built from."""
    names: Mapping[str, str]
    """Maps the names of the kernel's arguments and temporaries to those that this call means."""
    is_folded: bool = False
    """Whether it takes constants alone. Its kernel then runs on this host, at build time."""
    condition: SizeCondition | None = None
    """If there is one, the call is made only for the sizes that meet it."""

    @property
    def arguments(self) -> list[str]:
        """The names, in the whole program, of what the call passes."""
        return [self.names[argument.name] for argument in self.kernel.arguments]


def condition_tests(condition: SizeCondition, sizes: Mapping[str, Expr]) -> list[Expr]:
    """Returns the conjuncts of a condition, given an expression for each size."""

    def within(bounds: UpperBounds) -> Expr:
        return ir.all_of(sizes[name] <= bound for name, bound in bounds.items())

    return [within(condition.bounds), *(tirx.Not(within(bounds)) for bounds in condition.earlier)]


def renamed_errors(errors: Sequence[str], names: Mapping[str, str]) -> list[str]:
    """Returns the messages of a kernel's bounds checks, with other names for the buffers."""
    return [_INDEXED_BUFFER.sub(lambda old: names.get(old[0], old[0]), text, 1) for text in errors]


def inline_calls(whole: Func, calls: GroupBodies) -> Func:
    """Returns a program's function with its groups' scheduled bodies in place of its own."""
    known = {str(var.name): var for var in (*whole.params, *ir.temporaries(whole))}
    bodies, made, texts = [], [], {attribute: tags(whole, attribute) for attribute in TAGS}
    for number, (deferred, names) in enumerate(calls):
        func = deferred.value
        variables = {param: known[names[str(param.name)]] for param in func.params}
        for buffer in ir.temporaries(func):
            own = str(buffer.name)
            name = names.get(own) or ir.unique_name(f"{own}_{number}", known)
            known[name] = ir.new_buffer(name, buffer.shape, ir.dtype_of(buffer), buffer.scope())
            variables[buffer] = known[name]
            made.append(name)
            for attribute in (attribute for attribute in TAGS if own in tags(func, attribute)):
                texts[attribute][name] = tags(func, attribute)[own]
        body = ir.with_fresh_variables(func.body.block.body)
        bodies.append(ir.rewrite(body, tirx.Var, lambda var, new=variables: new.get(var, var)))  # type: ignore[misc]
    allocated = dict.fromkeys([*(str(buffer.name) for buffer in ir.temporaries(whole)), *made])
    result = ir.with_root(whole, finish_blocks(ir.sequence(bodies)), [known[n] for n in allocated])
    for attribute, tagged in texts.items():
        result = with_tags(result, attribute, tagged)
    return result
