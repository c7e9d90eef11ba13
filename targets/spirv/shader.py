"""One dispatch's code once it is lowered: what each invocation runs, over flat buffers."""

from collections.abc import Mapping
from dataclasses import dataclass

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.ir import Buffer, Expr, Stmt, Var

AXES = "xyz"
SUBGROUP_ID, SUBGROUP_COUNT = tirx.Var("subgroup", "int32"), tirx.Var("subgroups", "int32")
IS_ELECTED = tirx.Var("is_elected", "bool")
"""True in one invocation of each subgroup."""
MATRIX = "cooperative_matrix"
"""The annotation of a loop whose nest runs on cooperative matrices."""


def barrier(includes_storage: bool) -> Stmt:
    return tirx.Evaluate(tirx.call_extern("int32", "barrier", int(includes_storage)))


def subgroup_total(operator: type, value: Expr) -> Expr:
    return tirx.call_pure_extern(ir.dtype_of(value), operator.__name__, value)


@dataclass(frozen=True)
class Shader:
    body: Stmt
    ranges: Ranges
    groups: Mapping[str, tuple[Var, int]]
    threads: Mapping[str, tuple[Var, int]]
    """For each axis in use, its variable and its extent."""
    constants: list[Var]
    """The variables of the host's loops around it."""
    spaces: Mapping[Buffer, str]
    scalars: Mapping[Var, Buffer]
    speculative: set[Buffer]
    """Private buffers whose tiles are computed whole, though operands may end before they do."""

    @property
    def bindings(self) -> list[Buffer]:
        return [b for b, space in self.spaces.items() if space in ("storage", "uniform")]


def extents(axes: Mapping[str, tuple[Var, int]]) -> tuple[int, ...]:
    return tuple(axes[axis][1] if axis in axes else 1 for axis in AXES)
