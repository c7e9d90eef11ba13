"""A kernel that runs over a grid of ranks, on whole arrays or on shards that stay on the ranks."""

import math
import uuid
import weakref
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import NoReturn

import numpy as np

from tilewright.programs.dtypes import Array, numpy_type
from tilewright.programs.errors import TargetError
from tilewright.programs.files import FileName
from tilewright.programs.program import Program
from tilewright.programs.signature import ArgumentValue

from ...cpu.target import CpuTarget
from ...runtime.kernel import Kernel
from ...runtime.manifest import arguments_to_json, write_export
from ...staging import Routine
from ..planning.sharded_program import RankPlan, ShardedProgram
from .executor import Values
from .exported import layout_as_data, script_as_json
from .launched import LaunchedRanks, launched_ranks
from .layout import Layout
from .peers import PeerKernel, ShardedKernel
from .rank_group import RankGroup
from .rank_server import CpuOptions, ShardHandle
from .spawned import spawned_ranks
from .transport import is_launched, load_mpi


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

    def _check_alive(self) -> None:
        if self._key not in self._group.live_keys:
            raise TargetError("these shards were lost when their ranks ended.")

    def numpy(self) -> Array:
        """Returns the whole array, copied to this process."""
        self._check_alive()
        whole, group = np.empty(self.shape, self.dtype), self._group
        for rank, shard in enumerate(group.call_all("fetch", [[self._key]] * group.count)):
            whole[self.layout.slices(rank)] = shard
        return whole


class MpiKernel(ShardedKernel):
    """A compiled sharded program, which is called in one of two ways.

    In a plain script, and on rank 0 while it compiles or tunes, this process sends requests to the
    ranks. Otherwise every rank of a launched job makes each call, through a ``PeerKernel``.
    """

    def __init__(
        self,
        plan: ShardedProgram,
        group: RankGroup,
        cpu: CpuOptions,
        make_plans: Callable[[], list[RankPlan]],
    ) -> None:
        super().__init__(plan.program.name, plan.program.arguments)
        self.plan, self._group, self._cpu, self._plans = plan, group, cpu, cache(make_plans)
        self.layout = plan.layout
        self.seconds = 0.0
        """The time that the slowest rank took for a call, in the last ``run_on_ranks``."""
        self.timeout = math.inf
        self._key = uuid.uuid4().hex
        weakref.finalize(self, group.drop, self._key)

    def __reduce__(self) -> tuple[object, ...]:
        """Rank 0 also sends a kernel that it compiled to the other ranks of its job this way."""
        state = self._public_state()
        return _unpickle_kernel, (self.plan, self._cpu, self._plans(), self._key), state

    @cached_property
    def _peer_kernel(self) -> PeerKernel:
        group, rank_plan = launched_ranks(), self._plans()[self._group.rank]
        make = partial(group.server.executor, rank_plan, self._cpu)
        return PeerKernel(self.name, self.arguments, self.layout, group.channel, self._key, make)

    @property
    def _has_peers(self) -> bool:
        """Whether all ranks make each call, as opposed to serving one process that does."""
        return isinstance(self._group, LaunchedRanks) and not self._group.is_serving_lead

    def __call__(self, *args: ArgumentValue) -> ArgumentValue:
        return self._peer_kernel(*args) if self._has_peers else super().__call__(*args)

    def export(self, folder: FileName, *, name: str | None = None) -> None:
        """Writes the kernel to a folder. Under a launcher all ranks call this; rank 0 writes."""
        self._group.run_on_lead(partial(self._write, folder, name or self.name), self._key)

    def _write(self, folder: FileName, name: str) -> None:
        cpu, plans = CpuTarget(self._cpu), self._plans()
        files, manifests, numbers = {}, list[object](), dict[Program, int]()
        for rank, rank_plan in enumerate(plans):
            files[f"rank{rank}.json"] = script_as_json(rank_plan.script)
            for local, func in rank_plan.kernels.values():
                if local not in numbers:
                    numbers[local] = len(manifests)
                    kernel = cpu.compile(Routine.of(local, func))
                    made, manifest = kernel.export_contents(f"share{len(manifests)}")
                    files |= {file: code for file, code in made.items() if file.endswith(".so")}
                    manifests.append(manifest)
        write_export(
            folder,
            files,
            target="mpi",
            name=name,
            checked=self.is_checked,
            origin=self.origin,
            arguments=arguments_to_json(self.arguments),
            layout={argument: layout_as_data(layout) for argument, layout in self.layout.items()},
            shares=manifests,
            ranks=[{n: numbers[local] for n, (local, _) in p.kernels.items()} for p in plans],
        )

    def _code_forms(self) -> dict[str, Callable[[], str]]:
        return {"plan": lambda: str(self.plan)}

    def load(self) -> None:
        """Starts the ranks if necessary, and lets each compile its local programs."""
        if self._key not in self._group.live_keys:
            requests = [(self._key, rank_plan, self._cpu) for rank_plan in self._plans()]
            errors = self._group.call_all("load", requests)
            self._group.live_keys.add(self._key)
            for rank, error in enumerate(errors):
                if error:
                    self._group.drop(self._key)
                    raise TargetError(f"on rank {rank}, {error}")

    def run_on_ranks(self, values: Sequence[Values], calls: int = 1) -> list[list[Array]]:
        """Runs each rank on its own values. Returns each rank's written shards, except handles."""
        self.load()
        requests = [(self._key, own, calls) for own in values]
        replies = self._group.call_all("run", requests, self.timeout)
        seconds, written, failures = zip(*replies, strict=True)
        if failure := min(filter(None, failures), default=None):
            raise TargetError(f"on rank {failure.rank}, {failure.message}")
        self.seconds = max(seconds)
        return list(written)

    def _run(self, values: Values, sizes: dict[str, int]) -> None:
        values, ranks = self._checked(values), range(self._group.count)
        self._assemble(values, self.run_on_ranks([self._shards_of(values, rank) for rank in ranks]))

    def shard(self, name: str, whole: ArgumentValue) -> Array | Shards:
        """Returns an argument in the form that ``local`` takes.

        Under a launcher that is this rank's shard, and otherwise ``Shards``. Only each rank's slice
        is read, so ``whole`` may be a memory-mapped file.
        """
        if self._has_peers:
            return self._peer_kernel.shard(name, whole)
        whole, layout = self._checked_whole(name, whole), self.layout[name]
        made, ranks = Shards(self._group, layout), range(self._group.count)
        self._group.call_all("keep", [(made._key, whole[layout.slices(rank)]) for rank in ranks])
        self._group.live_keys.add(made._key)
        return made

    def local(self, *shards: ArgumentValue) -> ArgumentValue:
        """Calls the kernel on shards as ``layout`` describes them. Outputs are shards too."""
        return (self._peer_kernel.local if self._has_peers else _OnResidentShards(self))(*shards)

    def handles(self, values: Values) -> list[Values]:
        """Converts ``Shards`` and scalars into the values that ``run_on_ranks`` takes."""
        handles = [ShardHandle(v._key) if isinstance(v, Shards) else v for v in values]
        return [handles] * self._group.count


def _unpickle_kernel(
    plan: ShardedProgram, cpu: CpuOptions, plans: list[RankPlan], key: str
) -> MpiKernel:
    count = plan.grid.count
    if not is_launched():
        return MpiKernel(plan, spawned_ranks(count), cpu, lambda: plans)
    if (size := load_mpi().COMM_WORLD.size) != count:
        raise TargetError(f"{plan.program.name} needs {count} ranks, and this job has {size}.")
    kernel = MpiKernel(plan, launched_ranks(), cpu, lambda: plans)
    kernel._key = key  # The ranks compare it, to see that they all call the same kernel.
    return kernel


class _OnResidentShards(Kernel):
    """One call of ``MpiKernel.local`` on ``Shards``, with the argument checks of any kernel."""

    def __init__(self, kernel: MpiKernel) -> None:
        super().__init__(f"{kernel.name}.local", kernel.arguments)
        self._kernel, self._group, self._allocated = kernel, kernel._group, list[Shards]()

    def _allocate(self, n: int, sizes: dict[str, int], values: Values) -> Shards:
        self._allocated.append(Shards(self._group, self._kernel.layout[self.arguments[n].name]))
        return self._allocated[-1]

    def _checked(self, n: int, value: object) -> Shards | float:
        argument, group = self.arguments[n], self._group
        if argument.role == "scalar":
            return self._checked_scalar(n, value)
        if not isinstance(value, Shards) or value._group is not group:
            raise TargetError(
                f"argument {argument.name} must lie on this kernel's ranks. In a plain script, "
                f'kernel.shard("{argument.name}", array) puts it there.'
            )
        self._check_type_and_shape(n, value, {})
        wanted = self._kernel.layout[argument.name]
        for rank in range(group.count):
            if value.layout.slices(rank) != wanted.slices(rank):
                raise TargetError(
                    f"argument {argument.name} must be cut along {wanted.grid_axes}, not "
                    f"{value.layout.grid_axes}: its shard on rank {rank} is another part."
                )
        if value not in self._allocated:
            value._check_alive()
        return value

    def _run(self, values: Values, sizes: dict[str, int]) -> None:
        checked = [self._checked(n, value) for n, value in enumerate(values)]
        self._check_no_overlap(checked)
        self._kernel.load()
        # The ranks keep the new shards even if the call fails, and only live ones are ever freed.
        self._group.live_keys.update(shards._key for shards in self._allocated)
        self._kernel.run_on_ranks(self._kernel.handles(checked))
