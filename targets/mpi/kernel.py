"""A kernel that runs over a grid of ranks, on whole arrays or on shards that stay put."""

import math
import uuid
import weakref
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ...programs.errors import TargetError, unknown_name
from ...programs.signature import Argument
from ..kernel import Kernel
from .crew import Crew
from .execution import Executor
from .host import Held
from .launched import LaunchedCrew, launched_crew
from .layout import Layout
from .plan import Part, Plan
from .runtime import SharedError, as_bytes, post, wait


class Shards:
    """An array that lies on the ranks of a plain script. ``kernel.shard`` makes one."""

    def __init__(self, crew: Crew, layout: Layout) -> None:
        self.shape, self.dtype, self.layout = layout.shape, np.dtype(layout.dtype), layout
        self._crew, self._key = crew, uuid.uuid4().hex
        weakref.finalize(self, crew.drop, self._key)

    def __repr__(self) -> str:
        return f"<Shards {self.dtype}{list(self.shape)} on {self._crew.count} ranks>"

    def _check_alive(self) -> None:
        if self._key not in self._crew.kept:
            raise TargetError("these shards were lost when their ranks ended.")

    def numpy(self) -> Any:
        """The whole array, copied to this process."""
        self._check_alive()
        whole = np.empty(self.shape, self.dtype)
        for rank, shard in enumerate(self._crew.each("fetch", [[self._key]] * self._crew.count)):
            whole[self.layout.slices(rank)] = shard
        return whole


class _Collective(Kernel):
    """Under a launcher every rank makes each call, and a bad argument on one is an error on all."""

    _crew: Crew

    @property
    def _peers(self) -> LaunchedCrew | None:
        crew = self._crew
        return crew if isinstance(crew, LaunchedCrew) and not crew.is_led else None

    def __call__(self, *args: Any) -> Any:
        try:
            return super().__call__(*args)
        except TargetError as error:
            if self._peers and not isinstance(error, SharedError):
                self._peers.channel.agree(self._peers.channel.everyone, None, str(error))
            raise

    def _checked(self, values: Sequence[Any]) -> list[Any]:
        checked = [
            self._scalar(n, value) if a.role == "scalar" else self._checked_array(n, value, {})
            for n, (a, value) in enumerate(zip(self.arguments, values, strict=True))
        ]
        self._check_apart(checked)
        return checked


class MpiKernel(_Collective):
    def __init__(
        self, plan: Plan, crew: Crew, threads: int, parts: Callable[[], list[Part]] | list[Part]
    ) -> None:
        super().__init__(plan.program.name, plan.program.arguments)
        self.plan, self._crew, self._threads, self._make_parts = plan, crew, threads, parts
        self.layout = plan.layout
        """Where the shards of each argument lie, by name."""
        self.seconds = 0.0
        """What the slowest rank took for the last call that this process ordered."""
        self.patience = math.inf
        self._key = uuid.uuid4().hex
        weakref.finalize(self, crew.drop, self._key)

    def __reduce__(self) -> tuple[Any, ...]:
        """Rank 0 makes a kernel, and hands it to the other ranks of its job."""
        state = {"is_checked": self.is_checked, "_key": self._key}
        return _adopted, (self.plan, self._threads, self._parts), state

    @cached_property
    def _parts(self) -> list[Part]:
        return self._make_parts() if callable(self._make_parts) else self._make_parts

    @cached_property
    def _executor(self) -> Executor:
        assert self._peers
        return self._peers.host.executor(self._parts[self._crew.rank], self._threads)

    def source(self, form: str) -> str:
        if form != "plan":
            raise TargetError(f"an MPI kernel has an {unknown_name('form', form, ['plan'])}")
        return str(self.plan)

    def load(self) -> None:
        """Start the ranks if need be, and let each compile its share."""
        if self._key not in self._crew.kept:
            orders = [(self._key, part, self._threads) for part in self._parts]
            complaints = self._crew.each("load", orders)
            self._crew.kept.add(self._key)
            for rank, complaint in enumerate(complaints):
                if complaint:
                    self._crew.drop(self._key)
                    raise TargetError(f"on rank {rank}, {complaint}")

    def order(self, values: Sequence[Sequence[Any]], calls: int = 1) -> list[list[Any]]:
        """Let each rank run on its values. Gives the written shards that they do not keep."""
        self.load()
        orders = [(self._key, own, calls) for own in values]
        seconds, written = zip(*self._crew.each("run", orders, self.patience), strict=True)
        self.seconds = max(seconds)
        return list(written)

    def _shards_of(self, values: Sequence[Any], rank: int) -> list[Any]:
        def shard(argument: Argument, value: Any) -> Any:
            if argument.role in ("scalar", "output"):
                return value if argument.role == "scalar" else None
            return np.asarray(value[self.layout[argument.name].slices(rank)], order="C")

        return list(map(shard, self.arguments, values))

    def _run(self, values: Sequence[Any], sizes: dict[str, int]) -> None:
        values, ranks = self._checked(values), range(self._crew.count)
        results = [n for n, argument in enumerate(self.arguments) if argument.is_written]
        if self._peers:
            written = self._run_beside_peers(values, results)
        else:
            written = self.order([self._shards_of(values, rank) for rank in ranks])
        for rank in ranks:
            for n, shard in zip(results, written[rank], strict=True):
                values[n][self.layout[self.arguments[n].name].slices(rank)] = shard

    def agree(self, peers: LaunchedCrew, same: dict[str, Any]) -> None:
        """Check that all ranks call this kernel, with the same values where they must."""
        _ = self._executor
        digests = [zlib.crc32(as_bytes(np.asarray(value))) for value in same.values()]
        said = peers.channel.agree(
            peers.channel.everyone, [self._key, zlib.crc32(repr(digests).encode())]
        )
        for rank, (key, digest) in enumerate(said):
            if key != said[0][0]:
                raise SharedError(f"ranks 0 and {rank} call different kernels.")
            if digest != said[0][1]:
                raise SharedError(
                    f"ranks 0 and {rank} pass different values among {', '.join(same)}. "
                    "Only the shards that kernel.local takes may differ."
                )

    def _run_beside_peers(self, values: Sequence[Any], results: Sequence[int]) -> list[list[Any]]:
        peers, pairs = self._peers, list(zip(self.arguments, values, strict=True))
        assert peers
        self.agree(peers, {a.name: value for a, value in pairs if a.role != "output"})
        with peers.or_abort():
            layouts = [self.layout[self.arguments[n].name] for n in results]
            written = [
                [
                    np.empty(o.local_shape(r), self._dtypes[n])
                    for n, o in zip(results, layouts, strict=True)
                ]
                for r in range(peers.count)
            ]
            shards = self._shards_of(values, peers.rank)
            for n, own in zip(results, written[peers.rank], strict=True):
                own[...] = 0 if shards[n] is None else shards[n]
                shards[n] = own
            self._executor.run(shards)
            others = [rank for rank in range(peers.count) if rank != peers.rank]
            sends = [(shard, rank) for rank in others for shard in written[peers.rank]]
            receives = [(shard, rank) for rank in others for shard in written[rank]]
            wait(post(peers.channel.comm, sends, receives))
        return written

    def shard(self, name: str, whole: Any) -> Any:
        """An argument as ``local`` takes it: under a launcher this rank's shard, else ``Shards``.

        Only each rank's slice is read, so ``whole`` may be a memory-mapped file.
        """
        if name not in self.layout:
            raise TargetError(unknown_name("argument", name, self.layout))
        n, layout = [a.name for a in self.arguments].index(name), self.layout[name]
        self._check_type_and_shape(n, whole := self._as_numpy(n, whole), {})
        if self._peers:
            return np.array(whole[layout.slices()], order="C")
        made, ranks = Shards(self._crew, layout), range(self._crew.count)
        self._crew.each("keep", [(made._key, whole[layout.slices(rank)]) for rank in ranks])
        self._crew.kept.add(made._key)
        return made

    def local(self, *shards: Any) -> Any:
        """Like a call, on shards as ``layout`` describes them. Outputs are shards too."""
        return (_OnOwnShards if self._peers else _OnHeldShards)(self)(*shards)

    def held(self, values: Sequence[Any]) -> list[list[Any]]:
        """Shards and scalars as ``order`` takes them."""
        return [[Held(v._key) if isinstance(v, Shards) else v for v in values]] * self._crew.count


def _adopted(plan: Plan, threads: int, parts: list[Part]) -> MpiKernel:
    return MpiKernel(plan, launched_crew(), threads, parts)


class _OnOwnShards(_Collective):
    def __init__(self, kernel: MpiKernel) -> None:
        shapes = {name: layout.local_shape() for name, layout in kernel.layout.items()}
        arguments = [replace(a, shape=shapes.get(a.name, ())) for a in kernel.arguments]
        super().__init__(f"{kernel.name}.local", arguments)
        self._kernel, self._crew = kernel, kernel._crew

    def _run(self, values: Sequence[Any], sizes: dict[str, int]) -> None:
        values, peers = self._checked(values), self._peers
        assert peers
        pairs = zip(self.arguments, values, strict=True)
        self._kernel.agree(peers, {a.name: value for a, value in pairs if a.role == "scalar"})
        with peers.or_abort():
            self._kernel._executor.run(values)


class _OnHeldShards(Kernel):
    def __init__(self, kernel: MpiKernel) -> None:
        super().__init__(f"{kernel.name}.local", kernel.arguments)
        self._kernel, self._new = kernel, list[Shards]()

    def _allocate(self, n: int, sizes: dict[str, int], values: Sequence[Any]) -> Shards:
        self._new.append(Shards(self._kernel._crew, self._kernel.layout[self.arguments[n].name]))
        return self._new[-1]

    def _checked(self, n: int, value: Any) -> Any:
        argument, crew = self.arguments[n], self._kernel._crew
        if argument.role == "scalar":
            return self._scalar(n, value)
        if not isinstance(value, Shards) or value._crew is not crew:
            raise TargetError(
                f"argument {argument.name} must lie on this kernel's ranks. In a plain script, "
                f'kernel.shard("{argument.name}", array) puts it there.'
            )
        self._check_type_and_shape(n, value, {})
        wanted = self._kernel.layout[argument.name]
        for rank in range(crew.count):
            if value.layout.slices(rank) != wanted.slices(rank):
                raise TargetError(
                    f"argument {argument.name} must be cut along {wanted.grid_axes}, not "
                    f"{value.layout.grid_axes}: its shard on rank {rank} is another part."
                )
        if value not in self._new:
            value._check_alive()
        return value

    def _run(self, values: Sequence[Any], sizes: dict[str, int]) -> None:
        checked = [self._checked(n, value) for n, value in enumerate(values)]
        self._check_apart(checked)
        self._kernel.order(self._kernel.held(checked))
        self._kernel._crew.kept.update(shards._key for shards in self._new)
