"""Lets a pass mix whole-vector instructions into a vectorized loop, by way of local tiles.

Before::

    for lane in vectorized(8): Y[lane] = f(g(X[lane]))

After, if a pass has an instruction for ``g``::

    tile[0:8] = g(X[0:8])
    for lane in vectorized(8): Y[lane] = f(tile[lane])

The tiles have constant indices once the loops are unrolled, so LLVM keeps them in registers.
"""

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Linear, Ranges
from tilewright.programs.ir import Buffer, Expr, LoadOrStore, Loop, Stmt

from .vector_code import load, next_power_of_two, ramp


def new_tile(size: int, dtype: str, tiles: list[Buffer]) -> Buffer:
    tiles.append(ir.new_buffer("tile", [size], dtype, "local"))
    return tiles[-1]


def is_whole_vector(loop: Stmt) -> bool:
    """Whether a statement is a vectorized loop from zero to a constant."""
    is_vectorized = type(loop) is tirx.For and loop.kind == ir.VECTORIZED
    return is_vectorized and ir.constant_int(loop.min) == 0 and bool(ir.constant_int(loop.extent))


def is_lazy(node: ir.Tree) -> bool:
    """Whether a node has a condition that may be what keeps one of its loads in bounds."""
    return any(ir.call_name(call) == "if_then_else" for call in ir.collect(node, ir.Call))


class VectorStages:
    """Collects the statements that replace one vectorized loop. New buffers go to ``tiles``."""

    def __init__(self, loop: Loop, ranges: Ranges, tiles: list[Buffer]) -> None:
        self.loop, self.ranges, self._tiles = loop, ranges, tiles
        self.lane, self.width = loop.loop_var, int(loop.extent)
        self.padded = next_power_of_two(self.width)
        """The number of lanes in a tile. Those beyond the loop's are never used."""
        self.stmts: list[Stmt] = []

    def varies(self, node: ir.Tree) -> bool:
        return ir.uses(node, [self.lane])

    def stride_of(self, access: LoadOrStore) -> tuple[int | None, Linear]:
        """Returns an access's stride along the lanes, if it has one, and its first index."""
        moving, start = self.ranges.linear(access.indices[0]).split([self.lane])
        return moving.terms.get(self.lane, 0) if moving.is_affine else None, start

    def is_inside(self, buffer: Buffer, index: Linear, count: int = 1) -> bool:
        """Whether ``count`` elements from an index on are provably within their buffer."""
        low, high = self.ranges.bounds(index)
        return low >= 0 and high + count <= (ir.constant_int(buffer.shape[0]) or 0)

    def new_tile(self, dtype: str, size: int = 0) -> Buffer:
        return new_tile(max(size, self.padded), dtype, self._tiles)

    def in_lanes(self, body: Stmt) -> None:
        self.stmts.append(ir.replace(self.loop, body=body))

    def to_vector(self, value: Expr, lanes: int = 0) -> Expr:
        """Returns a vector of a value in each lane. It has ``padded`` lanes, or else ``lanes``."""
        tile = self.new_tile(ir.dtype_of(value), lanes)
        self.in_lanes(tirx.BufferStore(tile, value, [self.lane]))
        return load(tile, Linear(), int(tile.shape[0]))

    def to_lanes(self, vector: Expr) -> Expr:
        """Returns the expression for one lane of a vector."""
        dtype, _, lanes = ir.dtype_of(vector).partition("x")
        tile = self.new_tile(dtype, int(lanes))
        self.stmts.append(tirx.BufferStore(tile, vector, ramp(Linear(), int(lanes))))
        return tirx.BufferLoad(tile, [self.lane])
