"""A kernel that runs over a grid of ranks, on whole arrays or on shards that stay on the ranks."""

import math
import uuid
import weakref
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from tilewright.programs.dtypes import Array
from tilewright.programs.errors import TargetError
from tilewright.programs.files import FileName
from tilewright.programs.reference.by_regions.contents import VirtualArray
from tilewright.programs.regions import slices_within, whole_region
from tilewright.programs.signature import ArgumentValue

from ...cpu.target import CpuTarget
from ...runtime.kernel import Kernel
from ...staging import StagedKernel
from ..planning.sharded_program import RankPlan, ShardedProgram
from .executor import Values
from .exporting import write_kernel
from .launched import LaunchedRanks, launched_ranks
from .layout import Layout
from .peers import PeerKernel, ShardedKernel, is_file_mapped
from .rank_group import RankGroup
from .rank_server import CpuOptions, ShardHandle
from .shards.handles import Shards, raise_first
from .shards.npy_files import as_path
from .shards.resharding import check_compatible
from .shards.virtual_calls import collect_samples, placed
from .spawned import spawned_ranks
from .transport import is_launched, load_mpi

_MAX_BYTES_WHOLE = 1 << 20
"""Under a launcher, a rank keeps all of a constant up to this size, so any rank can unpickle it."""


@dataclass(frozen=True)
class RankOptions:
    """What the target's options mean for each rank."""

    cpu: CpuOptions
    memory: int | None


@dataclass(frozen=True)
class _OwnShard:
    """One launched rank's shard of a constant."""

    array: Array
    rank: int

    def on(self, rank: int | None) -> Array:
        """Returns the shard, unless a pickle has taken it to another rank or out of its job."""
        if rank != self.rank:
            raise TargetError(f"this kernel holds only rank {self.rank}'s part of its constants.")
        return self.array


class MpiKernel(ShardedKernel):
    """A compiled sharded program, which is called in one of two ways.

    In a plain script, and on rank 0 while it compiles or tunes, this process sends requests to the
    ranks. Otherwise every rank of a launched job makes each call, through a ``PeerKernel``.
    """

    def __init__(
        self,
        plan: ShardedProgram,
        group: RankGroup,
        options: RankOptions,
        make_plans: Callable[[], list[RankPlan]],
        key: str = "",
        without: Collection[str] = (),
    ) -> None:
        """Launched ranks compare the ``key``, to see that they all call the same kernel."""
        arguments = [a for a in plan.program.arguments if a.name not in without]
        super().__init__(plan.program.name, arguments)
        self.plan, self._group, self._options, self._plans = plan, group, options, cache(make_plans)
        self.layout = {name: own for name, own in plan.layout.items() if name not in without}
        self.seconds = 0.0
        """The time that the slowest rank took for a call, in the last ``run_on_ranks``."""
        self.timeout = math.inf
        self._key, self._held = key or uuid.uuid4().hex, dict[str, ArgumentValue]()
        weakref.finalize(self, group.drop, self._key)

    def __reduce__(self) -> tuple[object, ...]:
        """Rank 0 also sends a kernel that it compiled to the other ranks of its job this way."""
        state = self._public_state()
        return _unpickle_kernel, (self.plan, self._options, self._plans(), self._key), state

    @property
    def _unbound(self) -> "MpiKernel":
        """The kernel that takes all of the program's arguments."""
        return self

    @cached_property
    def _peer_kernel(self) -> PeerKernel:
        group, rank_plan = launched_ranks(), self._plans()[self._group.rank]
        make = partial(group.server.executor, rank_plan, self._options.cpu)
        return PeerKernel(self.name, self.arguments, self.layout, group.channel, self._key, make)

    @property
    def _has_peers(self) -> bool:
        """Whether all ranks make each call, as opposed to serving one process that does."""
        return isinstance(self._group, LaunchedRanks) and not self._group.is_serving_lead

    def __call__(self, *args: ArgumentValue) -> ArgumentValue:
        return self._peer_kernel(*args) if self._has_peers else super().__call__(*args)

    def export(self, folder: FileName, *, name: str | None = None) -> None:
        """Writes the kernel to a folder. Under a launcher all ranks call this; rank 0 writes."""

        def write() -> None:
            write_kernel(self, CpuTarget(self._options.cpu), self._plans(), folder, name)

        self._group.run_on_lead(write, self._key)

    def _code_forms(self) -> dict[str, Callable[[], str]]:
        return {"plan": lambda: str(self.plan)}

    def _algebra(self) -> frozenset[Any]:
        return frozenset().union(*(rank_plan.identities for rank_plan in self._plans()))

    def _local_schedules(self) -> list[Any]:
        return list(dict.fromkeys(self._plans()[0].kernels.values()))

    # Requests to the ranks

    def _store(self, method: str, requests: Sequence[Sequence[object]]) -> None:
        errors = self._group.call_all(method, requests)
        self._group.live_keys.add(self._key)
        if any(errors):
            self._group.drop(self._key)
        raise_first(errors)

    def load(self) -> None:
        """Starts the ranks if necessary, and lets each compile its local programs."""
        if self._key not in self._group.live_keys:
            self._store("load", [(self._key, own, self._options.cpu) for own in self._plans()])

    def run_on_ranks(self, values: Sequence[Values], calls: int = 1, how: str = "run") -> list[Any]:
        """Runs each rank on its own values. Returns each rank's written shards, except handles."""
        self.load()
        requests = [(self._key, own, calls) for own in values]
        replies = self._group.call_all(how, requests, self.timeout)
        seconds, written, failures = zip(*replies, strict=True)
        if failure := min(filter(None, failures), default=None):
            raise TargetError(f"on rank {failure.rank}, {failure.message}")
        self.seconds = max(seconds)
        return list(written)

    def kernel_seconds(self) -> float:
        """Returns the most processor time that a rank spent in its kernels, in the last call."""
        return float(max(self._group.call_all("kernel_seconds", [[self._key]] * self._group.count)))

    def handles(self, values: Values) -> list[Values]:
        """Converts ``Shards`` and scalars into the values that ``run_on_ranks`` takes."""
        handles = [ShardHandle(v._key) if isinstance(v, Shards) else v for v in values]
        return [handles] * self._group.count

    def on_ranks(self, name: str, value: ArgumentValue, is_checked: bool = False) -> ArgumentValue:
        """Returns a whole or virtual array as shards. Shards and scalars stay as they are."""
        if isinstance(value, VirtualArray):
            return placed(value, self._group, self.layout[name], is_checked)
        return self.shard(name, value) if isinstance(value, np.ndarray) else value

    def _run(self, values: Values, sizes: dict[str, int]) -> None:
        if any(isinstance(value, VirtualArray) for value in values):
            self._run_on_virtual_arrays(values)
            return
        values, ranks = self._checked(values), range(self._group.count)
        self._assemble(values, self.run_on_ranks([self._shards_of(values, rank) for rank in ranks]))

    def _run_on_virtual_arrays(self, values: Values) -> None:
        self.load()
        pairs = list(zip(self.arguments, values, strict=True))
        shards = [self.on_ranks(argument.name, value, True) for argument, value in pairs]
        faults = self.run_on_ranks(self.handles(shards), how="run_guarded")
        for (argument, value), own in zip(pairs, shards, strict=True):
            if isinstance(value, VirtualArray):
                found = ((rank, theirs.get(argument.name)) for rank, theirs in enumerate(faults))
                value.fault = next((f"on rank {r}, {fault}" for r, fault in found if fault), None)
                if argument.is_written:
                    collect_samples(value, own)

    # Shards

    def _own_shards(self, name: str, value: object, layout: Layout | None) -> Shards:
        """Checks that a value is shards on this kernel's ranks, in a layout if one is given."""
        if not isinstance(value, Shards) or value._group is not self._group:
            raise TargetError(
                f"argument {name} must lie on this kernel's ranks. In a plain script, "
                f'kernel.shard("{name}", array) puts it there.'
            )
        self._check_type_and_shape(self._position_of(name), value, {})
        if layout is None:
            return value
        for rank in range(self._group.count):
            if value.layout.slices(rank) != layout.slices(rank):
                raise TargetError(
                    f"argument {name} must be cut along {layout.grid_axes}, not "
                    f"{value.layout.grid_axes}: its shard on rank {rank} is another part. "
                    f'kernel.reshard("{name}", shards) moves it.'
                )
        return value

    def shard(self, name: str, whole: ArgumentValue) -> Array | Shards:
        """Returns an argument in the form that ``local`` takes.

        Under a launcher that is this rank's shard, and otherwise ``Shards``. Only each rank's slice
        is read, so ``whole`` may be a memory-mapped file.
        """
        whole = self._checked_whole(name, whole)
        if self._has_peers:
            return self._unbound._peer_kernel.shard(name, whole)
        made, outer = Shards(self._group, self.layout[name]), whole_region(whole.shape)
        return made._create("allocate")._send(lambda part: whole[slices_within(part, outer)])

    def load_shard(self, name: str, path: FileName) -> Array | Shards:
        """Like ``shard``, for the array in a ``.npy`` file. Each rank reads its own part of it."""
        if self._has_peers:
            return self._peer_kernel.load_shard(name, path)
        self._position_of(name)
        return Shards(self._group, self.layout[name])._create("read", as_path(path))

    def save_shard(self, name: str, shard: ArgumentValue, path: FileName) -> None:
        """Writes an argument to one ``.npy`` file. Each rank writes its own part of it."""
        if self._has_peers:
            self._peer_kernel.save_shard(name, shard, path)
        else:
            self._own_shards(name, shard, None)._save(as_path(path))

    def reshard(
        self, name: str, shard: ArgumentValue, layout: Layout | None = None
    ) -> Array | Shards:
        """Returns a copy of some shards in the layout of this kernel's argument ``name``.

        ``layout`` is the one that they have now, such as ``other.layout["C"]``. ``Shards`` know
        theirs, so a plain script may leave it out.
        """
        if self._has_peers:
            return self._peer_kernel.reshard(name, shard, layout)
        self._position_of(name)
        if layout is not None or isinstance(shard, Shards):
            check_compatible(name, shard.layout if layout is None else layout, self.layout[name])
        (source := self._own_shards(name, shard, layout))._check_alive()
        return Shards(self._group, self.layout[name])._create("reshard", source._key, source.layout)

    def local(self, *shards: ArgumentValue) -> ArgumentValue:
        """Calls the kernel on shards as ``layout`` describes them. Outputs are shards too."""
        return (self._peer_kernel.local if self._has_peers else _OnResidentShards(self))(*shards)

    # Constants

    def _own_snapshots(self, constants: Mapping[str, ArgumentValue]) -> dict[str, ArgumentValue]:
        held = self._peer_kernel.own_constants(constants)
        for name in held.keys() & self.layout.keys():
            given = self._as_numpy(self._position_of(name), constants[name])
            is_kept = given.shape == self.layout[name].shape and given.nbytes <= _MAX_BYTES_WHOLE
            held[name] = np.array(given) if is_kept else _OwnShard(held[name], self._group.rank)
        return held

    def _snapshots(self, constants: Mapping[str, ArgumentValue]) -> dict[str, ArgumentValue]:
        """Returns private copies of some inputs: whole if that is harmless, or else as shards."""
        if self._has_peers:
            return self._own_snapshots(constants)
        held: dict[str, ArgumentValue] = {}
        for name, value in constants.items():
            if self.arguments[n := self._bindable_position(name)].role == "scalar":
                held[name] = self._checked_scalar(n, value)
            elif isinstance(value, Shards | VirtualArray):
                held[name] = self.reshard(name, value) if isinstance(value, Shards) else value
            else:
                whole = self._checked_whole(name, value)
                # With the whole, ranks that were lost or closed can get their parts again.
                held[name] = self.shard(name, whole) if is_file_mapped(whole) else np.array(whole)
        return held

    def _holding(self, snapshots: dict[str, ArgumentValue]) -> "MpiKernel":
        kernel = _BoundMpiKernel(self._unbound, self._held | snapshots)
        vars(kernel).update(self._public_state())
        # The ranks fetch and pack now, and not in the first call.
        if self._has_peers:
            _ = kernel._peer_kernel
        else:
            kernel.load()
        return kernel

    def bind(self, /, **constants: ArgumentValue) -> "MpiKernel":
        """Returns a kernel that no longer takes these inputs, each of which is whole or sharded.

        Each rank fetches and packs once what it reads of them. All launched ranks must call this.
        """
        held = self._held | self._snapshots(constants)
        self.plan.check_memory(self._options.memory, held)
        kernel, plans = self._unbound, [own.with_constants(held) for own in self._plans()]
        if any(new is not old for new, old in zip(plans, self._plans(), strict=True)):
            # Launched ranks each build this kernel, and must arrive at the same key for it.
            shared_key = f"{kernel._key} {zlib.crc32(repr(sorted(held)).encode())}"
            key = shared_key if self._has_peers else ""
            rebuilt = MpiKernel(self.plan, self._group, self._options, lambda: plans, key)
            vars(rebuilt).update(self._public_state())
            source = self._provenance if self.is_checked else None
            if source is None or source.confirms(StagedMpiKernel(rebuilt, list(held)), held):
                kernel = rebuilt
        vars(bound := kernel._holding(held)).update(self._public_state())
        return bound


class _BoundMpiKernel(MpiKernel):
    """A kernel whose ranks hold what they read of some inputs."""

    def __init__(self, unbound: MpiKernel, held: dict[str, ArgumentValue]) -> None:
        super().__init__(
            unbound.plan, unbound._group, unbound._options, unbound._plans, without=held
        )
        self._kernel, self._held, self.timeout = unbound, held, unbound.timeout

    def __reduce__(self) -> tuple[object, ...]:
        return _BoundMpiKernel, (self._kernel, self._held), self._public_state()

    @property
    def _unbound(self) -> MpiKernel:
        return self._kernel

    @cached_property
    def _peer_kernel(self) -> PeerKernel:
        peer, own = self._kernel._peer_kernel, dict(self._held)
        for name in own.keys() & peer.layout.keys():
            value = own[name]
            is_own = isinstance(value, _OwnShard)
            own[name] = value.on(self._group.rank) if is_own else peer.shard(name, value)
        return peer.holding(own)

    def load(self) -> None:
        if self._key not in self._group.live_keys:
            self._kernel.load()
            for name, value in self._held.items():
                if isinstance(value, _OwnShard):
                    value.on(None)
                if isinstance(value, Shards) and not value._is_alive:
                    raise TargetError(f"the constant {name} was lost when its ranks ended.")
            shards = [self._kernel.on_ranks(name, value) for name, value in self._held.items()]
            handles = dict(zip(self._held, self.handles(shards)[0], strict=True))
            self._store("hold", [(self._key, self._kernel._key, handles)] * self._group.count)

    def export(self, folder: FileName, *, name: str | None = None) -> None:
        raise TargetError(
            f"{self.name} cannot be exported with bound inputs or constants, since it is for MPI. "
            "Export it without them, and bind them after loading."
        )


class StagedMpiKernel(StagedKernel):
    """The code of a sharded program with constants. Its local programs have their own setups."""

    main: MpiKernel

    def __init__(self, main: MpiKernel, constants: Collection[str]) -> None:
        super().__init__(main.name, main.arguments, constants, (), main)

    def with_values(self, values: Mapping[str, ArgumentValue]) -> MpiKernel:
        snapshots = self.main._snapshots({name: values[name] for name in self.constants})
        vars(kernel := self.main._holding(snapshots)).update(self._public_state())
        return kernel


def _unpickle_kernel(
    plan: ShardedProgram, options: RankOptions, plans: list[RankPlan], key: str
) -> MpiKernel:
    count = plan.grid.count
    if not is_launched():
        return MpiKernel(plan, spawned_ranks(count), options, lambda: plans)
    if (size := load_mpi().COMM_WORLD.size) != count:
        raise TargetError(f"{plan.program.name} needs {count} ranks, and this job has {size}.")
    return MpiKernel(plan, launched_ranks(), options, lambda: plans, key)


class _OnResidentShards(Kernel):
    """One call of ``MpiKernel.local`` on ``Shards``, with the argument checks of any kernel."""

    def __init__(self, kernel: MpiKernel) -> None:
        super().__init__(f"{kernel.name}.local", kernel.arguments)
        self._kernel, self._group, self._allocated = kernel, kernel._group, list[Shards]()

    def _allocate(self, n: int, sizes: dict[str, int], values: Values) -> Shards:
        self._allocated.append(Shards(self._group, self._kernel.layout[self.arguments[n].name]))
        return self._allocated[-1]

    def _checked(self, n: int, value: object) -> Shards | float:
        if (argument := self.arguments[n]).role == "scalar":
            return self._checked_scalar(n, value)
        shards = self._kernel._own_shards(argument.name, value, self._kernel.layout[argument.name])
        if shards not in self._allocated:
            shards._check_alive()
        return shards

    def _run(self, values: Values, sizes: dict[str, int]) -> None:
        checked = [self._checked(n, value) for n, value in enumerate(values)]
        self._check_no_overlap(checked)
        self._kernel.load()
        # The ranks keep the new shards even if the call fails, and only live ones are ever freed.
        self._group.live_keys.update(shards._key for shards in self._allocated)
        self._kernel.run_on_ranks(self._kernel.handles(checked))
