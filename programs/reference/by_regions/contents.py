"""Inputs of which any region can be made on its own, and always comes out the same."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ...dtypes import Array, numpy_type
from ...regions import Region, blocks_of, shape_of, slices_within, whole_region
from ...signature import Argument
from ..hard_inputs import Style, harden
from ..inputs import draw

_ELEMENTS_AT_A_TIME = 1 << 16
"""The temporaries of a block this small stay in cache."""


def _scrambled(bits: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """Mixes the bits of each element in place, with the finalizer of MurmurHash3."""
    bits ^= bits >> 16
    bits *= np.uint32(0x85EBCA6B)
    bits ^= bits >> 13
    bits *= np.uint32(0xC2B2AE35)
    bits ^= bits >> 16
    return bits


class PositionalGenerator:
    """Draws like ``np.random.Generator``, but each value is a hash of a name and its position."""

    def __init__(self, name: str, region: Region) -> None:
        salts = (np.uint32(zlib.crc32(f"{name} {dim}".encode())) for dim in range(len(region)))
        along = (
            _scrambled(np.arange(*span, dtype=np.uint32) + salt)
            for span, salt in zip(region, salts, strict=True)
        )
        start = np.full(1, zlib.crc32(name.encode()), np.uint32)
        self._bits = _scrambled(reduce(np.add, np.ix_(*along), start))

    def random(self, shape: Sequence[int], dtype: DTypeLike = np.float64) -> Array:
        # More bits than a float32 has could round up to 1.
        kept = 24 if np.dtype(dtype).itemsize == 4 else 32
        values: Any = (self._bits >> (32 - kept)).astype(dtype).reshape(shape)
        values *= 2.0**-kept
        return np.asarray(values)

    def integers(
        self, low: int, high: int, shape: Sequence[int], dtype: DTypeLike, endpoint: bool
    ) -> Array:
        return (self._bits % np.int64(high - low + endpoint) + low).astype(dtype).reshape(shape)


@dataclass(frozen=True, eq=False)
class Contents:
    """The values of one input: the user's array, or else random ones. They may be hardened."""

    argument: Argument
    given: Array | None = None
    attempt: int = 0
    limit: int | None = None
    """These two are the options of ``draw``."""
    scale: float = 1.0
    hardening: tuple[Style, int, int] | None = None
    """The style, the first kind of row and the axis of the rows, as ``harden`` takes them."""

    def fill(self, array: Array, region: Region) -> None:
        """Writes a region's values into an array of its shape."""
        shape: Any = self.argument.shape
        for block in blocks_of(region, _ELEMENTS_AT_A_TIME):
            part = array[slices_within(block, region)]
            if self.given is not None:
                part[...] = self.given[slices_within(block, whole_region(shape))]
                continue
            source = PositionalGenerator(self.argument.name, block)
            part[...] = draw(self.argument, part.shape, source, self.attempt, self.limit)
            if self.scale != 1:
                part *= part.dtype.type(self.scale)
        if self.hardening:
            rng = np.random.default_rng(zlib.crc32(self.argument.name.encode()) + self.hardening[1])
            harden(array, *self.hardening, rng, (region, shape))

    def read(self, region: Region) -> Array:
        self.fill(array := np.empty(shape_of(region), numpy_type(self.argument.dtype)), region)
        return array


@dataclass(eq=False)
class VirtualArray:
    """Stands for a whole argument in a call, though only its shards ever exist.

    The kernel makes the shards of an input from its ``contents``. After the call it passes the
    regions of its shards to ``choose_samples``, and leaves the values of those samples here.
    """

    argument: Argument
    contents: Contents | None
    """None for an output."""
    choose_samples: Callable[[Sequence[Region]], list[Region]] = lambda shards: []
    pieces: list[tuple[Region, Region, Array]] = field(default_factory=list)
    """Each is a sample, the part of it that one shard holds, and that part's values."""
    fault: str | None = None
    """What else the last call did wrong to a shard."""
    placements: dict[Any, Any] = field(default_factory=dict)
    """The shards that kernels have made of it. Only the target knows what this holds."""
