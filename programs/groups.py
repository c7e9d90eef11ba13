"""Groups: the parts of a program that are scheduled, proved, checked and recorded on their own."""

from dataclasses import dataclass
from functools import cached_property

from tvm import tirx

from . import ir
from .analysis.constant_placement import arranged
from .analysis.declarations import params_of
from .analysis.outlining import outline
from .constants import constant_buffers, with_constant_names
from .ir import Func
from .keys import structural_key, structural_names, unkeyed_details
from .program import Program


@dataclass(frozen=True, eq=False)
class Group:
    """A run of a program's top-level nests, as a function of the buffers that cross its ends."""

    func: Func
    program: Program
    """The first group of the same structure, whose schedule and kernel this one shares."""
    first_nest: int
    is_folded: bool = False
    """Whether it depends on constants alone, and so runs only when the kernel is built."""

    @cached_property
    def names(self) -> list[str]:
        """Its own names of blocks and buffers, in the order of ``program.names``."""
        if self.func is self.program.func:
            return self.program.names
        return [*structural_names(self.func), *self.program.size_range]

    @property
    def blocks(self) -> list[str]:
        return [ir.name_of(block) for block in ir.blocks_in(self.func.body.block.body)]


def as_one_group(program: Program) -> list[Group]:
    return [Group(program.func, program, 0)]


def groups_of(program: Program) -> list[Group]:
    """Cuts a program into groups, in the order in which they run.

    A program that is a single group stands for that group itself, and so keeps its key.
    """
    # A scalar may be negative, so it must not become the size of a group's argument.
    scalars = set(params_of(program.func).scalars).difference(params_of(program.func).sizes)
    is_whole = ir.uses([buffer.shape for buffer in ir.temporaries(program.func)], scalars)
    if is_whole or len((cut := arranged(program.func)).starts) == 1:
        return as_one_group(program)
    constants = program.constant_names.union(str(b.name) for b in constant_buffers(cut.func))
    programs, groups = dict[tuple[str, str, bool], Program](), []
    for start, func in zip(cut.starts, outline(cut.func, cut.starts), strict=True):
        func, is_folded = _with_sizes_told(func), start in cut.folded
        if constants:
            # A folded group is an ordinary program, whose inputs happen to be known.
            func = with_constant_names(func, () if is_folded else constants & _input_names(func))
        if (key := (structural_key(func), unkeyed_details(func), is_folded)) not in programs:
            first_block = ir.name_of(ir.blocks_in(func.body.block.body)[0])
            programs[key] = Program(func, f"{program.name}.{first_block}")
        groups.append(Group(func, programs[key], start, is_folded))
    return groups


def _with_sizes_told(func: Func) -> Func:
    """Adds a scalar argument for each size that no argument has as a whole dimension."""
    params = params_of(func)
    plain = {size for buffer in params.buffers for size in buffer.shape if type(size) is tirx.Var}
    missing = [size for size in params.sizes if size not in plain and size not in params]
    return tirx.PrimFunc([*func.params, *missing], func.body, attrs=func.attrs) if missing else func


def _input_names(func: Func) -> set[str]:
    written = {store.buffer for store in ir.collect(func.body, tirx.BufferStore)}
    return {str(param.name) for param in func.params if param not in written}
