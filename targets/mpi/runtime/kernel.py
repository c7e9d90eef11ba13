"""A kernel that runs over a grid of ranks, on whole arrays or on shards that stay put."""

import math
import uuid
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from tilewright.programs.errors import TargetError, unknown_name
from tilewright.programs.files import FileName
from tilewright.programs.program import Program

from ...cpu.target import CpuTarget
from ...runtime.kernel import Kernel
from ...runtime.manifest import as_data, write_export
from ..planning.sharded_program import Part, ShardedProgram
from .exported import layout_as_data, script_as_json
from .launched import LaunchedCrew, launched_crew
from .layout import Layout
from .peers import PeerKernel, ShardedKernel
from .rank_group import RankGroup
from .rank_server import CpuOptions, Held


class Shards:
    """An array that lies on the ranks of a plain script. ``kernel.shard`` makes one."""

    def __init__(self, crew: RankGroup, layout: Layout) -> None:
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


class MpiKernel(ShardedKernel):
    def __init__(
        self,
        plan: ShardedProgram,
        crew: RankGroup,
        cpu: CpuOptions,
        parts: Callable[[], list[Part]] | list[Part],
    ) -> None:
        super().__init__(plan.program.name, plan.program.arguments)
        self.plan, self._crew, self._cpu, self._make_parts = plan, crew, cpu, parts
        self.layout = plan.layout
        self.seconds = 0.0
        """What the slowest rank took for the last call that this process ordered."""
        self.patience = math.inf
        self._key = uuid.uuid4().hex
        weakref.finalize(self, crew.drop, self._key)

    def __reduce__(self) -> tuple[Any, ...]:
        """Rank 0 makes a kernel, and hands it to the other ranks of its job."""
        state = {"is_checked": self.is_checked, "_key": self._key}
        return _adopted, (self.plan, self._cpu, self._parts), state

    @cached_property
    def _parts(self) -> list[Part]:
        return self._make_parts() if callable(self._make_parts) else self._make_parts

    @cached_property
    def _beside_peers(self) -> PeerKernel:
        crew, part, cpu = launched_crew(), self._parts[self._crew.rank], self._cpu
        executor = partial(crew.host.executor, part, cpu)
        return PeerKernel(self.name, self.arguments, self.layout, crew.channel, self._key, executor)

    @property
    def _has_peers(self) -> bool:
        """Whether all ranks make each call, as opposed to serving the one that does."""
        return isinstance(self._crew, LaunchedCrew) and not self._crew.is_led

    def __call__(self, *args: Any) -> Any:
        return self._beside_peers(*args) if self._has_peers else super().__call__(*args)

    def export(self, folder: FileName, *, name: str | None = None) -> None:
        """Under a launcher every rank calls this, and rank 0 writes."""
        self._crew.together(partial(self._write, folder, name or self.name), self._key)

    def _write(self, folder: FileName, name: str) -> None:
        cpu = CpuTarget(self._cpu)
        files, shares, numbers = {}, list[Any](), dict[Program, int]()
        for rank, part in enumerate(self._parts):
            files[f"rank{rank}.json"] = script_as_json(part.script)
            for share, func in part.kernels.values():
                if share not in numbers:
                    numbers[share] = len(shares)
                    made, facts = cpu.build(share, func).exported(f"share{len(shares)}")
                    files |= {file: code for file, code in made.items() if file.endswith(".so")}
                    shares.append(facts)
        write_export(
            folder,
            files,
            target="mpi",
            name=name,
            checked=self.is_checked,
            arguments=as_data(self.arguments),
            layout={argument: layout_as_data(layout) for argument, layout in self.layout.items()},
            shares=shares,
            ranks=[{n: numbers[share] for n, (share, _) in p.kernels.items()} for p in self._parts],
        )

    def source(self, form: str) -> str:
        if form != "plan":
            raise TargetError(f"an MPI kernel has an {unknown_name('form', form, ['plan'])}")
        return str(self.plan)

    def load(self) -> None:
        """Start the ranks if need be, and let each compile its share."""
        if self._key not in self._crew.kept:
            orders = [(self._key, part, self._cpu) for part in self._parts]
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

    def _run(self, values: Sequence[Any], sizes: dict[str, int]) -> None:
        values, ranks = self._checked(values), range(self._crew.count)
        self._assemble(values, self.order([self._shards_of(values, rank) for rank in ranks]))

    def shard(self, name: str, whole: Any) -> Any:
        """An argument as ``local`` takes it: under a launcher this rank's shard, else ``Shards``.

        Only each rank's slice is read, so ``whole`` may be a memory-mapped file.
        """
        if self._has_peers:
            return self._beside_peers.shard(name, whole)
        whole, layout = self._checked_whole(name, whole), self.layout[name]
        made, ranks = Shards(self._crew, layout), range(self._crew.count)
        self._crew.each("keep", [(made._key, whole[layout.slices(rank)]) for rank in ranks])
        self._crew.kept.add(made._key)
        return made

    def local(self, *shards: Any) -> Any:
        """Like a call, on shards as ``layout`` describes them. Outputs are shards too."""
        return (self._beside_peers.local if self._has_peers else _OnHeldShards(self))(*shards)

    def held(self, values: Sequence[Any]) -> list[list[Any]]:
        """Shards and scalars as ``order`` takes them."""
        return [[Held(v._key) if isinstance(v, Shards) else v for v in values]] * self._crew.count


def _adopted(plan: ShardedProgram, cpu: CpuOptions, parts: list[Part]) -> MpiKernel:
    return MpiKernel(plan, launched_crew(), cpu, parts)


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
