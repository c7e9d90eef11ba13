"""Runs a product on cooperative matrices: a tile of them for each subgroup of a workgroup.

The sums stay in matrices during the reduction, and then pass through shared memory to the threads,
which apply any epilogue.
"""

from dataclasses import replace

import numpy as np

from tilewright.cost_model.gpu.mappings import MATRIX_ALIGNMENT, ON_MATRICES, Mappings
from tilewright.primitives.core.handles import Loop
from tilewright.primitives.schedule import Schedule
from tilewright.programs import ir
from tilewright.programs.dtypes import Array
from tilewright.targets.spirv.codegen.cooperative_matrices import multiplied_loads
from tilewright.targets.spirv.profile import MATRIX_VERSION, Profile
from tilewright.targets.spirv.shader import COOPERATIVE_MATRIX

from ..nests import fuse_all
from ..staged_space import KnobReader
from ..stages import Stage
from .limits import floor_pow2
from .loops import bind_threads, existing, hoist_init, split_by
from .staging import add_copies, fill_together

MatrixSize = tuple[int, int, int]
_MAX_MATRICES, _MAX_SUBGROUPS = 4, 4
"""Along each side of a subgroup's tile, and of a workgroup's."""


def matrix_size(stage: Stage, profile: Profile) -> MatrixSize | None:
    """Returns the M, N and K of a cooperative matrix product that tiles a stage exactly, if any."""
    is_product = len(stage.operands) == 3 and 2 <= stage.spatial_count == len(stage.extents) - 1
    if not (stage.is_one_update and is_product) or stage.is_symbolic[-3:].any():
        return None
    if profile.spirv_version < MATRIX_VERSION or (factors := multiplied_loads(stage.body)) is None:
        return None
    # Over the last three axes, the operands must be indexed like B[k, j] and A[i, k].
    patterns = sorted(operand.uses[-3:].tolist() for operand in stage.operands[:2])
    if patterns != [[False, True, True], [True, False, True]]:
        return None
    # A matrix load needs contiguous rows that start at multiples of 16 bytes.
    for operand in stage.operands[:2]:
        strides = sorted(np.abs(operand.strides[operand.uses]).tolist())
        is_dense = operand.strides.min() >= 0 and strides[0] == 1 and 1 in operand.strides[-3:]
        if not is_dense or any(n * operand.itemsize % MATRIX_ALIGNMENT for n in strides[1:]):
            return None
    types = {(ir.dtype_of(x), stage.dtypes[-1]) for x in factors}
    for m, n, k, *dtypes in profile.matrices:
        if types == {tuple(dtypes)} and not np.any(np.array(stage.extents[-3:]) % (m, n, k)):
            return m, n, k
    return None


def matrix_mappings(knob: KnobReader, stage: Stage, size: MatrixSize, profile: Profile) -> Mappings:
    """The tiles divide the extents, and their sums take at most two thirds of shared memory."""
    (m, n, k), (height, width, _) = size, stage.extents[-3:]
    rows = m * np.gcd(np.minimum(knob("rows", 1), _MAX_MATRICES), height // m)
    columns = n * np.gcd(np.minimum(knob("columns", 1), _MAX_MATRICES), width // n)
    limits = profile.limits
    most = min(limits["invocations"] // profile.subgroup_size, limits["workgroup_y"])
    room = floor_pow2(np.minimum(limits["shared_bytes"] // 6 // (rows * columns), most))

    def subgroups(name: str, tiles: Array, room: Array) -> Array:
        return np.asarray(
            np.gcd(np.minimum(np.minimum(knob(name, 1), _MAX_SUBGROUPS), room), tiles)
        )

    down = subgroups("threads y", height // rows, room)
    across = subgroups("threads x", width // columns, room // down)
    ones = np.ones_like(rows)
    direct = Mappings.direct(
        stage,
        mode=ON_MATRICES * ones,
        x_axis=(stage.spatial_count - 1) * ones,
        y_axis=(stage.spatial_count - 2) * ones,
        threads_x=across,
        threads_y=down,
        columns=columns,
        rows=rows,
        unroll=k * ones,
    )
    return replace(direct, width_x=ones, width_y=ones)


def map_to_matrices(
    sch: Schedule, stage: Stage, size: MatrixSize, m: Mappings, profile: Profile
) -> list[Loop]:
    """Tiles a product into cooperative matrices. Returns the loops left for workgroups."""
    block, (rows, columns, depth) = sch.get_block(stage.block), size
    copies, subgroups = add_copies(sch, stage, m), int(m.threads_x[0] * m.threads_y[0])
    *others, i, j, k = sch.get_loops(block)
    i0, down, i1, i2 = split_by(sch, i, [m.threads_y[0], m.rows[0] // rows, rows])
    j0, across, j1, j2 = split_by(sch, j, [m.threads_x[0], m.columns[0] // columns, columns])
    k0, k1, k2 = split_by(sch, k, [m.depth[0] // depth, depth])
    sharing, (slices,) = existing(down, across), existing(k0)
    inner = existing(*[slices] * (not copies), k1, i1, j1, i2)
    groups = existing(*others, i0, j0)
    sch.reorder(*groups, slices, *sharing, *existing(k1, i1, j1, i2, j2, k2))
    hoist_init(sch, block, slices)
    if sharing and not copies:
        # With no fill to wait for, each subgroup runs through the whole reduction on its own.
        sch.reorder(*sharing, slices)
    threads = [1, subgroups, profile.subgroup_size]
    for other in sch.get_child_blocks(groups[-1]):
        if not sch.get(other).same_as(sch.get(block)):
            elements = fuse_all(sch, sch.get_loops(other)[len(groups) :])
            rounds, _, y, x = split_by(sch, elements, threads)
            sch.reorder(*existing(y, x, rounds))
            bind_threads(sch, x, y)
    fill_together(sch, copies, slices, threads, m)
    if sharing:
        bind_threads(sch, None, fuse_all(sch, sharing))
    for loop in existing(k1, i1, j1):
        sch.unroll(loop)
    sch.annotate(inner[0], COOPERATIVE_MATRIX, 1)
    if sch.get(block).writes[0].source.name not in {a.name for a in sch.program.arguments}:
        sch.set_scope(block, 0, "shared")
    return groups
