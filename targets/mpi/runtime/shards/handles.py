"""``Shards``: an array that lies on the ranks, as the process that directs them sees it."""

import uuid
import weakref
from collections.abc import Callable
from itertools import zip_longest
from pathlib import Path
from typing import NoReturn

import numpy as np

from tilewright.programs.dtypes import Array, numpy_type
from tilewright.programs.errors import TargetError
from tilewright.programs.regions import Region, blocks_of, slices_within

from ..layout import Layout
from ..rank_group import RankGroup
from .npy_files import StagedFile

_ELEMENTS_AT_A_TIME, _MIN_ELEMENTS_PER_RANK = 1 << 21, 1 << 14


def raise_first(errors: list[str]) -> None:
    """Raises the first of the ranks' error messages. One that is empty stands for success."""
    for rank, error in enumerate(errors):
        if error:
            raise TargetError(f"on rank {rank}, {error}")


class Shards:
    """A handle on an array that is stored on spawned ranks. ``kernel.shard`` makes one."""

    def __init__(self, group: RankGroup, layout: Layout) -> None:
        self.shape, self.dtype, self.layout = layout.shape, numpy_type(layout.dtype), layout
        self._group, self._key = group, uuid.uuid4().hex
        weakref.finalize(self, group.drop, self._key)

    def __repr__(self) -> str:
        return f"<Shards {self.dtype}{list(self.shape)} on {self._group.count} ranks>"

    def __reduce__(self) -> NoReturn:
        raise TargetError("shards stay on their ranks, so they cannot be pickled. Use .numpy().")

    @property
    def _is_alive(self) -> bool:
        return self._key in self._group.live_keys

    def _check_alive(self) -> None:
        if not self._is_alive:
            raise TargetError("these shards were lost when their ranks ended.")

    def numpy(self) -> Array:
        """Returns the whole array, copied to this process."""
        self._check_alive()
        whole, group = np.empty(self.shape, self.dtype), self._group
        for rank, (shard,) in enumerate(
            group.call_all("fetch", [[self._key, [...]]] * group.count)
        ):
            whole[self.layout.slices(rank)] = shard
        return whole

    def _create(self, method: str, *arguments: object) -> "Shards":
        """Has each rank store its shard, with a method of its server that returns any error."""
        errors = self._group.call_all(
            method, [(self._key, self.layout, *arguments)] * self._group.count
        )
        self._group.live_keys.add(self._key)
        raise_first(errors)
        return self

    def _send(self, read: Callable[[Region], Array]) -> "Shards":
        """Fills the shards a block at a time, so that this process never holds much of them."""
        regions = list(map(self.layout.region, range(self._group.count)))
        size = max(_ELEMENTS_AT_A_TIME // len(regions), _MIN_ELEMENTS_PER_RANK)
        for blocks in zip_longest(*(blocks_of(region, size) for region in regions)):
            parts = [
                [] if block is None else [(slices_within(block, region), read(block))]
                for block, region in zip(blocks, regions, strict=True)
            ]
            self._group.call_all("write", [(self._key, own) for own in parts])
        return self

    def _save(self, path: Path) -> None:
        self._check_alive()
        file = StagedFile(path, self._key, self.layout)
        try:
            file.create()
            raise_first(self._group.call_all("save", [(self._key, file)] * self._group.count))
            file.commit()
        finally:
            file.discard()
