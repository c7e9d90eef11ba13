"""Reads and writes one region of a ``.npy`` file. Importing this module does not import TVM.

It uses plain reads and writes. A memory map would count against a limit on the address space, and
on a network file system two hosts would overwrite each other's parts of a shared page.
"""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy

from tilewright.programs.dtypes import Array, numpy_type
from tilewright.programs.errors import TargetError
from tilewright.programs.files import cause_of
from tilewright.programs.regions import Region, blocks_of, shape_of, slices_within

from ....runtime.kernel import aligned_empty
from ..layout import Layout
from ..transport import as_bytes

_ELEMENTS_AT_A_TIME = 1 << 20


@contextmanager
def _reporting(path: Path, verb: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise TargetError(f"{path} cannot be {verb}: {cause_of(error)}.") from None


def _read_header(file: BinaryIO) -> tuple[tuple[int, ...], bool, np.dtype[np.generic]]:
    is_first_version = npy.read_magic(file) == (1, 0)
    return (npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0)(file)


def _runs(array: Array, region: Region, shape: Sequence[int]) -> Iterator[tuple[int, Array]]:
    """Yields each run of a region that is contiguous in the file: its offset, and its bytes."""
    sizes = shape_of(region)
    outer = max((dim for dim, size in enumerate(shape) if sizes[dim] != size), default=0)
    strides = [array.itemsize * math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    first = sum(start * stride for (start, _), stride in zip(region, strides, strict=True))
    if array.size:
        rows = as_bytes(array).reshape(math.prod(sizes[:outer]), -1)
        for row, index in zip(rows, np.ndindex(*sizes[:outer]), strict=True):
            yield first + sum(map(int.__mul__, index, strides)), row


def _read_into(
    array: Array, file: BinaryIO, start: int, region: Region, shape: Sequence[int]
) -> None:
    for offset, run in _runs(array, region, shape):
        while len(run):
            if not (count := os.preadv(file.fileno(), [run.data], start + offset)):
                raise ValueError("it ends before its last element")
            offset, run = offset + count, run[count:]


def read_shard(path: Path, layout: Layout, rank: int) -> Array:
    """Returns a rank's shard of the array in a file, and reads nothing else of it."""
    dtype, region = numpy_type(layout.dtype), layout.region(rank)
    with _reporting(path, "read"), path.open("rb", buffering=0) as file:
        shape, is_transposed, stored = _read_header(file)
        # The format has no name for bfloat16, which NumPy saves as two raw bytes.
        stored = dtype if (layout.dtype, stored.str[1:]) == ("bfloat16", "V2") else stored
        if shape != layout.shape or stored not in (dtype, dtype.newbyteorder()):
            raise TargetError(
                f"{path} holds {stored.name}{list(shape)}, not {layout.dtype}{list(layout.shape)}."
            )
        shard, start = aligned_empty(shape_of(region), dtype), file.tell()
        if is_transposed:
            for block in blocks_of(region[::-1], _ELEMENTS_AT_A_TIME):
                _read_into(
                    part := np.empty(shape_of(block), dtype), file, start, block, shape[::-1]
                )
                shard.T[slices_within(block, region[::-1])] = part
        else:
            _read_into(shard, file, start, region, shape)
    return shard if stored.isnative else shard.byteswap(inplace=True)


class StagedFile:
    """A file that all ranks write under another name. The old one stays until they are done."""

    def __init__(self, path: Path, token: str, layout: Layout) -> None:
        self._path, self._layout = path, layout
        self._staged = path.parent / f".{path.name}.{token}.new"

    def create(self) -> None:
        dtype, shape = numpy_type(self._layout.dtype), self._layout.shape
        header = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
        with _reporting(self._path, "written"), self._staged.open("wb") as file:
            npy.write_array_header_1_0(file, header)
            file.truncate(file.tell() + math.prod(shape) * dtype.itemsize)

    def write(self, shard: Array, rank: int) -> None:
        """Writes a rank's shard, unless a lower rank holds the same."""
        if self._layout.holders(rank)[0] != rank:
            return
        if not self._staged.exists():
            raise TargetError(f"{self._path.parent} is not a folder that all hosts share.")
        with _reporting(self._path, "written"), self._staged.open("r+b", buffering=0) as file:
            _read_header(file)
            start = file.tell()
            for offset, run in _runs(shard, self._layout.region(rank), self._layout.shape):
                while len(run):
                    count = os.pwrite(file.fileno(), run.data, start + offset)
                    offset, run = offset + count, run[count:]

    def commit(self) -> None:
        with _reporting(self._path, "written"):
            self._staged.replace(self._path)

    def discard(self) -> None:
        if os.path.lexists(self._staged):
            self._staged.unlink()


def as_path(path: object) -> Path:
    """Returns an absolute path, since the ranks need not be in the script's working directory."""
    if not isinstance(path, str | os.PathLike):
        raise TargetError(f"the name of a .npy file is needed, not {type(path).__name__}.")
    return Path(os.path.realpath(path))
