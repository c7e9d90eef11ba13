"""The step that computes a 3x3 convolution by Winograd's algorithm."""

from collections.abc import Callable, Sequence

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.algebra.convolutions import (
    TAPS,
    TRANSFORMS,
    Convolution,
    Matrix,
    as_convolution,
)
from tilewright.programs.algebra.definitions import Axes, Definition
from tilewright.programs.algebra.identities import Identity
from tilewright.programs.analysis.reductions import signed_sum
from tilewright.programs.errors import ScheduleError
from tilewright.programs.ir import Buffer, Expr, Stmt

from ..core.arguments import BlockLike
from ..core.handles import Block
from ..core.recording import primitive
from .factoring import with_initial_value
from .nests import AlgebraBase, Rewrite, plain_nest, used_axes, variables_of

_MIN_TILES_IN_A_ROW = 16
"""A shorter row of tiles fills register tiles badly, so the product takes all rows as one axis."""


def _combination(weights: Sequence[float], value: Callable[[int], Expr]) -> Expr:
    """Zero weights are left out, so that a NaN or an infinity behind one does not spread."""
    terms = []
    for n, weight in enumerate(weights):
        if weight:
            term = value(n)
            scaled = tirx.Mul(term, tirx.const(abs(weight), ir.dtype_of(term)))
            terms.append((1 if weight > 0 else -1, term if abs(weight) == 1 else scaled))
    return signed_sum(sorted(terms, key=lambda term: -term[0]))


def _axis(name: str, extent: int) -> tuple[ir.Var, int]:
    return tirx.Var(f"v{name}", "int32"), extent


class _Nests:
    """Builds the nests. Each temporary has channels last, so that they vectorize in any layout."""

    def __init__(self, rewrite: Rewrite, block: Definition, found: Convolution, tile: int) -> None:
        self._rewrite, self._block, self._found, self._tile = rewrite, block, found, tile
        self._matrices, self._points = TRANSFORMS[tile], tile + TAPS - 1
        self._dtype = ir.dtype_of(block.store.buffer)
        self.nests: list[Stmt] = []
        rows, columns = (-(-window.length // tile) for window in found.windows)
        self._row, self._column = _axis("row", rows), _axis("column", columns)
        self._a, self._b = _axis("a", self._points), _axis("b", self._points)
        self._batch = used_axes(found.spatial, found.image)
        in_batch = set(variables_of(self._batch))
        self._features = [axis for axis in found.spatial if axis[0] not in in_batch]
        self._tiles: Axes = [self._row, self._column]
        self._tile_at: list[Expr] = variables_of(self._tiles)
        if columns < _MIN_TILES_IN_A_ROW:
            self._tiles = [_axis("tile", rows * columns)]
            self._tile_at = [self._row[0] * columns + self._column[0]]

    def _temporary(self, suffix: str, axes: Axes) -> Buffer:
        name = f"{self._block.store.buffer.name}_{suffix}"
        return self._rewrite.temporary(name, (extent for _, extent in axes), self._dtype)

    def _add(self, suffix: str, axes: Axes, body: Stmt, *reduction: Axes | Stmt) -> None:
        name = self._rewrite.block_name(f"{self._block.name}_{suffix}")
        self.nests.append(plain_nest(name, axes, body, *reduction))

    def _transform(
        self,
        suffix: str,
        axes: Axes,
        matrix: Matrix,
        source: Callable[[int], Expr],
        target: Callable[[int], Expr],
    ) -> None:
        """Adds a block that stores each row's combination of the sources in that row's target."""
        pairs = ((target(n), _combination(row, source)) for n, row in enumerate(matrix))
        stores = (tirx.BufferStore(load.source, value, load.indices) for load, value in pairs)
        self._add(suffix, axes, ir.sequence(stores))

    def filters(self) -> Expr:
        found, a, b = self._found, self._a, self._b
        axes = [*used_axes(self._batch, found.filter), *found.channels, *self._features]
        at, tap = variables_of(axes), (found.windows[1].tap, TAPS)
        half = self._temporary("half_filters", [a, tap, *axes])
        self._transform(
            "half_filters",
            [tap, *axes],
            self._matrices.filter,
            lambda r: ir.substitute(found.filter, {found.windows[0].tap: r}),
            lambda n: half[(n, tap[0], *at)],
        )
        whole = self._temporary("filters", [a, b, *axes])
        self._transform(
            "filters",
            [a, *axes],
            self._matrices.filter,
            lambda s: half[(a[0], s, *at)],
            lambda n: whole[(a[0], n, *at)],
        )
        return whole[(a[0], b[0], *at)]

    def images(self) -> Expr:
        found, tile, a, row, column = self._found, self._tile, self._a, self._row, self._column
        batch, channels = variables_of(self._batch), variables_of(found.channels)
        y, x = _axis("y", row[1] * tile + TAPS - 1), _axis("x", column[1] * tile + TAPS - 1)
        axes, value = [*self._batch, y, x, *found.channels], found.image_at(y[0], x[0])
        pairs = zip((y, x), found.windows, strict=True)
        if inside := [at[0] < w.length + TAPS - 1 for at, w in pairs if w.length % tile]:
            value = tirx.if_then_else(ir.all_of(inside), value, tirx.const(0, self._dtype))
        image = self._temporary("image", axes)
        self._add("image", axes, tirx.BufferStore(image, value, variables_of(axes)))
        half = self._temporary("half_tiles", [*self._batch, row, a, x, *found.channels])
        self._transform(
            "half_tiles",
            [*self._batch, row, x, *found.channels],
            self._matrices.image,
            lambda i: image[(*batch, row[0] * tile + i, x[0], *channels)],
            lambda n: half[(*batch, row[0], n, x[0], *channels)],
        )
        axes = [a, self._b, *self._batch, *self._tiles, *found.channels]
        whole = self._temporary("tiles", axes)
        self._transform(
            "tiles",
            [*self._batch, row, a, column, *found.channels],
            self._matrices.image,
            lambda j: half[(*batch, row[0], a[0], column[0] * tile + j, *channels)],
            lambda n: whole[(a[0], n, *batch, *self._tile_at, *channels)],
        )
        return whole[tuple(variables_of(axes))]

    def products(self, images: Expr, filters: Expr) -> Buffer:
        axes = [self._a, self._b, *self._batch, *self._tiles, *self._features]
        buffer, at = self._temporary("products", axes), variables_of(axes)
        value = tirx.Add(buffer[tuple(at)], tirx.Mul(images, filters))
        init = tirx.BufferStore(buffer, tirx.const(0, self._dtype), at)
        self._add("products", axes, tirx.BufferStore(buffer, value, at), self._found.channels, init)
        return buffer

    def outputs(self, products: Buffer) -> None:
        tile, a, row, column = self._tile, self._a, self._row, self._column
        batch, features = variables_of(self._batch), variables_of(self._features)
        y, x = _axis("y", row[1] * tile), _axis("x", column[1] * tile)
        half = self._temporary("half_outputs", [*self._batch, row, a, x, *self._features])
        self._transform(
            "half_outputs",
            [*self._batch, row, a, column, *self._features],
            self._matrices.output,
            lambda b: products[(a[0], b, *batch, *self._tile_at, *features)],
            lambda n: half[(*batch, row[0], a[0], column[0] * tile + n, *features)],
        )
        whole = self._temporary("outputs", [*self._batch, y, x, *self._features])
        self._transform(
            "outputs",
            [*self._batch, row, x, *self._features],
            self._matrices.output,
            lambda n: half[(*batch, row[0], n, x[0], *features)],
            lambda n: whole[(*batch, row[0] * tile + n, x[0], *features)],
        )
        total = whole[(*batch, *(window.output for window in self._found.windows), *features)]
        block = self._block
        self.nests.append(plain_nest(block.name, block.spatial, with_initial_value(block, total)))


class Winograd(AlgebraBase):
    """The ``winograd`` method of ``Schedule``."""

    @primitive
    def winograd(self, block: BlockLike, tile: int = 2) -> Block:
        """Compute a 3x3 convolution of stride 1 in tiles of 2x2 or 4x4 outputs, in fewer products.

        Before::

            for o, y, x, c, r, s in grid(O, H, W, C, 3, 3):
                Y[o, y, x] += X[c, y + r, x + s] * W[o, c, r, s]

        After ``winograd("Y")``, in which each transform is two nests, one for each direction::

            Y_filters[:, :, c, o] = G @ W[o, c] @ G.T
            Y_tiles[:, :, t, c] = B @ (tile t of X[c], of 4x4) @ B.T
            for a, b, t, o, c in grid(4, 4, T, O, C):
                Y_products[a, b, t, o] += Y_tiles[a, b, t, c] * Y_filters[a, b, c, o]
            (tile t of Y[o], of 2x2) = A @ Y_products[:, :, t, o] @ A.T

        A correlation is the transpose of a product of polynomials, and that product follows from
        its values at ``tile + 2`` points. So ``A @ ((G @ g) * (B @ d))`` correlates a row d with
        taps g. This is linear in each, so it nests for two directions, and the sum over channels
        moves inside A. Returns the block of products. docs/semantics.md has the error bound.
        """
        definitions, found = self._plain_block(block)
        original = self._original_sum(definitions, found)
        if type(tile) is not int or tile not in TRANSFORMS:
            raise ScheduleError(f"needs a tile of 2 or 4, not {tile!r}.")
        convolution = as_convolution(found)
        if convolution is None or not convolution.channels or as_convolution(original) is None:
            raise ScheduleError(
                f'needs "{found.name}" to sum an image times a filter, over channels and over a '
                "3x3 window with stride 1."
            )
        rewrite = Rewrite(self._func)
        built = _Nests(rewrite, found, convolution, tile)
        filters = built.filters()
        products = built.products(built.images(), filters)
        name = ir.name_of(ir.blocks_in(built.nests[-1])[0])
        built.outputs(products)
        rewrite.replace(found, *built.nests)
        self._commit_identities(rewrite.result(), [Identity("winograd", found.name, tile)])
        return self._block_handle(name)
