"""Calling a kernel when every rank runs the user's script. This module does not import TVM."""

import mmap
import os
import traceback
import uuid
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import NoReturn

import numpy as np

from tilewright.programs.dtypes import Array
from tilewright.programs.errors import TargetError, unknown_name
from tilewright.programs.files import FileName
from tilewright.programs.signature import Argument, ArgumentValue

from ...runtime.kernel import Kernel
from .executor import RankFailure, ScriptExecutor, Values
from .layout import Layout
from .shards.npy_files import StagedFile, as_path, read_shard
from .shards.resharding import check_compatible, reshard
from .transport import Channel, CollectiveError, abort, as_bytes, least_of_all, post, wait

_NO_FAILURE = np.iinfo(np.int64).max
_ELEMENTS_COMPARED = 64


@contextmanager
def abort_on_error(rank: int) -> Iterator[None]:
    """Aborts the job on any exception, since the other ranks would wait for this one for ever."""
    try:
        yield
    except BaseException as error:
        traceback.print_exc()
        abort(f"rank {rank} (process {os.getpid()}) raised {error!r}.")


def is_file_mapped(array: Array) -> bool:
    """Whether an array is a view of a memory-mapped file, and so may not fit in memory."""
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return isinstance(owner, mmap.mmap)


def _digest_of(array: Array) -> int:
    """Of a memory-mapped array only a few elements count, since a rank must not read it all."""
    if is_file_mapped(array):
        array = array.flat[:: array.size // _ELEMENTS_COMPARED + 1]
    return zlib.crc32(as_bytes(np.ascontiguousarray(array)).data)


class ShardedKernel(Kernel):
    """What MPI kernels share: checking whole arrays, cutting them, and joining the results."""

    layout: Mapping[str, Layout]
    """The layout of each buffer argument, by name."""

    def _checked(self, values: Values) -> list[ArgumentValue]:
        checked = [
            self._checked_scalar(n, value)
            if a.role == "scalar"
            else self._checked_array(n, value, {})
            for n, (a, value) in enumerate(zip(self.arguments, values, strict=True))
        ]
        self._check_no_overlap(checked)
        return checked

    def _checked_whole(self, name: str, whole: ArgumentValue) -> Array:
        n = self._position_of(name)
        self._check_type_and_shape(n, array := self._as_numpy(n, whole), {})
        return array

    def _position_of(self, name: str) -> int:
        """Returns the number of a buffer argument."""
        if name not in self.layout:
            raise TargetError(unknown_name("argument", name, self.layout))
        return [argument.name for argument in self.arguments].index(name)

    def _shards_of(self, values: Values, rank: int) -> list[ArgumentValue]:
        """Returns a rank's values: its shard of each input, the scalars, and None for outputs."""

        def shard(argument: Argument, value: ArgumentValue) -> ArgumentValue:
            if argument.role in ("scalar", "output"):
                return value if argument.role == "scalar" else None
            return np.asarray(value[self.layout[argument.name].slices(rank)], order="C")

        return list(map(shard, self.arguments, values))

    def _assemble(self, values: Values, written: Sequence[Sequence[Array]]) -> None:
        """Copies each rank's written shards to their places in the whole arrays."""
        results = [(a.name, v) for a, v in zip(self.arguments, values, strict=True) if a.is_written]
        for rank, shards in enumerate(written):
            for (name, whole), shard in zip(results, shards, strict=True):
                whole[self.layout[name].slices(rank)] = shard


class _CollectiveKernel(ShardedKernel):
    """A kernel that every rank calls. A bad argument on one rank raises an error on all."""

    channel: Channel

    @contextmanager
    def _sharing_errors(self) -> Iterator[None]:
        """Tells the other ranks of an error, at the next exchange that they make."""
        try:
            yield
        except TargetError as error:
            if not isinstance(error, CollectiveError):
                self.channel.exchange(self.channel.all_ranks, None, str(error))
            raise

    def __call__(self, *args: ArgumentValue) -> ArgumentValue:
        with self._sharing_errors():
            return super().__call__(*args)


class PeerKernel(_CollectiveKernel):
    """Takes the same whole arrays on every rank, and leaves the whole results on every rank."""

    def __init__(
        self,
        name: str,
        arguments: Sequence[Argument],
        layout: Mapping[str, Layout],
        channel: Channel,
        key: str,
        make_executor: Callable[[], ScriptExecutor],
    ) -> None:
        """``key`` is the same on all ranks, and distinguishes this kernel from others."""
        super().__init__(name, arguments)
        self.layout, self.channel = layout, channel
        self._key, self._make_executor = key, make_executor

    def __reduce__(self) -> NoReturn:
        raise TargetError(
            f"{self.name} holds one rank's part of a job, so it cannot be pickled. "
            "Pass the folder of its export, and call tw.load_kernel on every rank."
        )

    @cached_property
    def executor(self) -> ScriptExecutor:
        return self._make_executor()

    def check_same_call(self, same: dict[str, ArgumentValue]) -> None:
        """Checks that all ranks call this kernel, and that the values in ``same`` are equal."""
        # Compile first, so that a failure reaches the other ranks before they start to run.
        _ = self.executor
        digests = [zlib.crc32(as_bytes(np.asarray(value)).data) for value in same.values()]
        calls = self.channel.exchange(
            self.channel.all_ranks, [self._key, zlib.crc32(repr(digests).encode())]
        )
        for rank, (key, digest) in enumerate(calls):
            if key != calls[0][0]:
                raise CollectiveError(f"ranks 0 and {rank} call different kernels.")
            if digest != calls[0][1]:
                raise CollectiveError(
                    f"ranks 0 and {rank} pass different values among {', '.join(same)}. "
                    "Only the shards that kernel.local takes may differ."
                )

    def run_script(self, shards: Values) -> None:
        """Runs this rank's script. If a local kernel fails on any rank, all raise its error."""
        with abort_on_error(self.channel.rank):
            failure = self.executor.run(shards)
            first = least_of_all(
                self.channel.comm, failure.compute_index if failure else _NO_FAILURE
            )
        if first != _NO_FAILURE:
            message = failure.message if failure and failure.compute_index == first else ""
            self.channel.exchange(self.channel.all_ranks, None, message)

    def _run(self, values: Values, sizes: dict[str, int]) -> None:
        values, own = self._checked(values), self.channel.rank
        pairs = zip(self.arguments, values, strict=True)
        self.check_same_call({a.name: value for a, value in pairs if a.role != "output"})
        results = {n: self.layout[a.name] for n, a in enumerate(self.arguments) if a.is_written}
        with abort_on_error(own):
            written = [
                [np.empty(layout.local_shape(r), self._dtypes[n]) for n, layout in results.items()]
                for r in self.channel.all_ranks
            ]
            shards = self._shards_of(values, own)
            for n, shard in zip(results, written[own], strict=True):
                shard[...] = 0 if shards[n] is None else shards[n]
                shards[n] = shard
        self.run_script(shards)
        with abort_on_error(own):
            others = [rank for rank in self.channel.all_ranks if rank != own]
            sends = [(shard, rank) for rank in others for shard in written[own]]
            receives = [(shard, rank) for rank in others for shard in written[rank]]
            wait(post(self.channel.comm, sends, receives))
        self._assemble(values, written)

    def shard(self, name: str, whole: ArgumentValue) -> Array:
        """Returns this rank's shard. Only that is read, so ``whole`` may be memory-mapped."""
        whole = self._checked_whole(name, whole)
        return np.array(whole[self.layout[name].slices(self.channel.rank)], order="C")

    @cached_property
    def _on_own_shards(self) -> "_OnOwnShards":
        return _OnOwnShards(self)

    def local(self, *shards: ArgumentValue) -> ArgumentValue:
        """Calls the kernel on this rank's shards, as ``layout`` describes them."""
        return self._on_own_shards(*shards)

    def _agree(self, what: str, value: object) -> None:
        """Checks that all ranks have come this far with an equal value, or with None."""
        digest = None if value is None else zlib.crc32(repr(value).encode())
        found = self.channel.exchange(self.channel.all_ranks, ["agree", digest])
        if others := [rank for rank, theirs in enumerate(found) if (theirs or [0])[0] != "agree"]:
            raise CollectiveError(
                f"rank {others[0]} makes another call than rank {self.channel.rank}."
            )
        ranks = {digest: rank for rank, (_, digest) in enumerate(found) if digest is not None}
        if len(ranks) > 1:
            first, second, *_ = sorted(ranks.values())
            raise CollectiveError(f"ranks {first} and {second} pass different {what}.")

    def _checked_shard(self, name: str, shard: ArgumentValue, layout: Layout) -> Array:
        array = self._as_numpy(n := self._position_of(name), shard)
        shape = layout.local_shape(self.channel.rank)
        if (array.shape, array.dtype) != (shape, self._dtypes[n]):
            raise TargetError(
                f"the shard of {name} must be {layout.dtype}{list(shape)}, "
                f"not {array.dtype}{list(array.shape)}."
            )
        return np.asarray(array, order="C")

    def load_shard(self, name: str, path: FileName) -> Array:
        """Returns this rank's shard of the array in a ``.npy`` file, and reads nothing else."""
        with self._sharing_errors():
            self._position_of(name)
            shard = read_shard(as_path(path), self.layout[name], self.channel.rank)
        self._agree("arguments", name)
        return shard

    def save_shard(self, name: str, shard: ArgumentValue, path: FileName) -> None:
        """Writes all ranks' shards into one ``.npy`` file, on a file system that they share."""
        channel = self.channel
        with self._sharing_errors():
            self._position_of(name)
            shard, path = self._checked_shard(name, shard, self.layout[name]), as_path(path)
        self._agree("arguments or files", (name, path.name, self.layout[name].digest))
        token = channel.exchange(channel.all_ranks, uuid.uuid4().hex)[0]
        file, is_first = StagedFile(path, token, self.layout[name]), channel.rank == 0
        write = partial(file.write, shard, channel.rank)
        try:
            for step, is_own in ((file.create, is_first), (write, True), (file.commit, is_first)):
                with self._sharing_errors():
                    if is_own:
                        step()
                channel.exchange(channel.all_ranks, None)
        finally:
            if is_first:
                file.discard()

    def reshard(self, name: str, shard: ArgumentValue, layout: Layout | None = None) -> Array:
        """Returns this rank's shard of argument ``name``, given its shard in another layout."""
        with self._sharing_errors():
            self._position_of(name)
            check_compatible(name, layout, target := self.layout[name])
            assert layout is not None
            shard = self._checked_shard(name, shard, layout)
        self._agree("layouts", (layout.digest, target.digest))
        with abort_on_error(self.channel.rank):
            return reshard(self.channel.comm, shard, layout, target)

    def own_constants(self, constants: Mapping[str, ArgumentValue]) -> dict[str, ArgumentValue]:
        """Returns copies of this rank's shards. Each array may be whole, or be that shard."""
        own, digests = dict[str, ArgumentValue](), dict[str, object]()
        with self._sharing_errors():
            for name, value in constants.items():
                if self.arguments[n := self._bindable_position(name)].role == "scalar":
                    own[name] = digests[name] = self._checked_scalar(n, value)
                    continue
                array, layout = self._as_numpy(n, value), self.layout[name]
                if array.shape != layout.shape and array.shape == layout.local_shape(
                    self.channel.rank
                ):
                    own[name] = np.array(self._checked_shard(name, array, layout))
                else:
                    own[name], digests[name] = self.shard(name, array), _digest_of(array)
        self._agree("kernels or names of constants", (self._key, sorted(own)))
        for name in sorted(own):
            self._agree(f"values of the constant {name}", digests.get(name))
        return own

    def holding(self, own: Mapping[str, ArgumentValue]) -> "PeerKernel":
        """Returns the kernel that no longer takes some inputs, given this rank's shards of them."""
        with self._sharing_errors():
            executor = self.executor
        self._agree("kernels", self._key)
        with abort_on_error(self.channel.rank):
            bound = executor.holding(own)
        error = bound.message if isinstance(bound, RankFailure) else ""
        key = self.channel.exchange(self.channel.all_ranks, uuid.uuid4().hex, error)[0]
        assert isinstance(bound, ScriptExecutor)
        layout = {name: layout for name, layout in self.layout.items() if name not in own}
        return PeerKernel(self.name, bound.arguments, layout, self.channel, key, lambda: bound)

    def bind(self, /, **constants: ArgumentValue) -> "PeerKernel":
        """Fetches once what this rank needs of some inputs. All ranks must call this."""
        vars(kernel := self.holding(self.own_constants(constants))).update(self._public_state())
        return kernel


class _OnOwnShards(_CollectiveKernel):
    """``PeerKernel.local``, as a kernel whose arguments have the shapes of this rank's shards."""

    def __init__(self, kernel: PeerKernel) -> None:
        shapes = {name: o.local_shape(kernel.channel.rank) for name, o in kernel.layout.items()}
        arguments = [replace(a, shape=shapes.get(a.name, ())) for a in kernel.arguments]
        super().__init__(f"{kernel.name}.local", arguments)
        # The kernel keeps this object, so a strong reference would delay freeing its workspace.
        self._kernel, self.channel = weakref.proxy(kernel), kernel.channel

    def _run(self, values: Values, sizes: dict[str, int]) -> None:
        values = self._checked(values)
        pairs = zip(self.arguments, values, strict=True)
        self._kernel.check_same_call({a.name: value for a, value in pairs if a.role == "scalar"})
        self._kernel.run_script(values)
