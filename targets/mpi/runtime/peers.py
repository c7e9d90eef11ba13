"""Calling a kernel where every rank runs the user's script. This module does not import TVM."""

import os
import traceback
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from tilewright.programs.errors import TargetError, unknown_name
from tilewright.programs.signature import Argument

from ...runtime.kernel import Kernel
from .executor import Executor
from .layout import Layout
from .transport import Channel, SharedError, abort, as_bytes, post, wait


@contextmanager
def or_abort(rank: int) -> Iterator[None]:
    """For a step in which the other ranks would wait for this one for ever."""
    try:
        yield
    except BaseException as error:
        traceback.print_exc()
        abort(f"rank {rank} (process {os.getpid()}) raised {error!r}.")


class ShardedKernel(Kernel):
    layout: Mapping[str, Layout]
    """Where the shards of each argument lie, by name."""

    def _checked(self, values: Sequence[Any]) -> list[Any]:
        checked = [
            self._scalar(n, value) if a.role == "scalar" else self._checked_array(n, value, {})
            for n, (a, value) in enumerate(zip(self.arguments, values, strict=True))
        ]
        self._check_apart(checked)
        return checked

    def _checked_whole(self, name: str, whole: Any) -> Any:
        if name not in self.layout:
            raise TargetError(unknown_name("argument", name, self.layout))
        n = [argument.name for argument in self.arguments].index(name)
        self._check_type_and_shape(n, array := self._as_numpy(n, whole), {})
        return array

    def _shards_of(self, values: Sequence[Any], rank: int) -> list[Any]:
        def shard(argument: Argument, value: Any) -> Any:
            if argument.role in ("scalar", "output"):
                return value if argument.role == "scalar" else None
            return np.asarray(value[self.layout[argument.name].slices(rank)], order="C")

        return list(map(shard, self.arguments, values))

    def _assemble(self, values: Sequence[Any], written: Sequence[Sequence[Any]]) -> None:
        """Put each rank's written shards in their places in the whole arrays."""
        results = [(a.name, v) for a, v in zip(self.arguments, values, strict=True) if a.is_written]
        for rank, shards in enumerate(written):
            for (name, whole), shard in zip(results, shards, strict=True):
                whole[self.layout[name].slices(rank)] = shard


class _Collective(ShardedKernel):
    """Every rank makes each call, and a bad argument on one is an error on all."""

    channel: Channel

    def __call__(self, *args: Any) -> Any:
        try:
            return super().__call__(*args)
        except TargetError as error:
            if not isinstance(error, SharedError):
                self.channel.agree(self.channel.everyone, None, str(error))
            raise


class PeerKernel(_Collective):
    def __init__(
        self,
        name: str,
        arguments: Sequence[Argument],
        layout: Mapping[str, Layout],
        channel: Channel,
        key: str,
        make_executor: Callable[[], Executor],
    ) -> None:
        """The key is the same on all ranks, and tells this kernel from others."""
        super().__init__(name, arguments)
        self.layout, self.channel = layout, channel
        self._key, self._make_executor = key, make_executor

    @cached_property
    def executor(self) -> Executor:
        return self._make_executor()

    def agree(self, same: dict[str, Any]) -> None:
        """Check that all ranks call this kernel, with the same values where they must."""
        _ = self.executor
        digests = [zlib.crc32(as_bytes(np.asarray(value))) for value in same.values()]
        said = self.channel.agree(
            self.channel.everyone, [self._key, zlib.crc32(repr(digests).encode())]
        )
        for rank, (key, digest) in enumerate(said):
            if key != said[0][0]:
                raise SharedError(f"ranks 0 and {rank} call different kernels.")
            if digest != said[0][1]:
                raise SharedError(
                    f"ranks 0 and {rank} pass different values among {', '.join(same)}. "
                    "Only the shards that kernel.local takes may differ."
                )

    def _run(self, values: Sequence[Any], sizes: dict[str, int]) -> None:
        values, own = self._checked(values), self.channel.rank
        pairs = zip(self.arguments, values, strict=True)
        self.agree({a.name: value for a, value in pairs if a.role != "output"})
        results = {n: self.layout[a.name] for n, a in enumerate(self.arguments) if a.is_written}
        with or_abort(own):
            written = [
                [np.empty(layout.local_shape(r), self._dtypes[n]) for n, layout in results.items()]
                for r in self.channel.everyone
            ]
            shards = self._shards_of(values, own)
            for n, shard in zip(results, written[own], strict=True):
                shard[...] = 0 if shards[n] is None else shards[n]
                shards[n] = shard
            self.executor.run(shards)
            others = [rank for rank in self.channel.everyone if rank != own]
            sends = [(shard, rank) for rank in others for shard in written[own]]
            receives = [(shard, rank) for rank in others for shard in written[rank]]
            wait(post(self.channel.comm, sends, receives))
        self._assemble(values, written)

    def shard(self, name: str, whole: Any) -> Any:
        """This rank's shard of an argument. Only that is read, so ``whole`` may be mapped."""
        whole = self._checked_whole(name, whole)
        return np.array(whole[self.layout[name].slices(self.channel.rank)], order="C")

    def local(self, *shards: Any) -> Any:
        """Like a call, on this rank's shards as ``layout`` describes them."""
        return _OnOwnShards(self)(*shards)


class _OnOwnShards(_Collective):
    def __init__(self, kernel: PeerKernel) -> None:
        shapes = {name: o.local_shape(kernel.channel.rank) for name, o in kernel.layout.items()}
        arguments = [replace(a, shape=shapes.get(a.name, ())) for a in kernel.arguments]
        super().__init__(f"{kernel.name}.local", arguments)
        self._kernel, self.channel = kernel, kernel.channel

    def _run(self, values: Sequence[Any], sizes: dict[str, int]) -> None:
        values = self._checked(values)
        pairs = zip(self.arguments, values, strict=True)
        self._kernel.agree({a.name: value for a, value in pairs if a.role == "scalar"})
        with or_abort(self.channel.rank):
            self._kernel.executor.run(values)
