"""Writes a sharded kernel to a folder: each rank's script, and a library for each local program."""

from collections.abc import Sequence

from tilewright.programs.files import FileName
from tilewright.programs.program import Program

from ...cpu.target import CpuTarget
from ...runtime.manifest import arguments_to_json, write_export
from ...staging import Routine
from ..planning.sharded_program import RankPlan
from .exported import layout_as_data, script_as_json
from .peers import ShardedKernel


def write_kernel(
    kernel: ShardedKernel,
    cpu: CpuTarget,
    plans: Sequence[RankPlan],
    folder: FileName,
    name: str | None,
) -> None:
    files, manifests, numbers = {}, list[object](), dict[Program, int]()
    for rank, rank_plan in enumerate(plans):
        files[f"rank{rank}.json"] = script_as_json(rank_plan.script)
        for local, func in rank_plan.kernels.values():
            if local not in numbers:
                numbers[local] = len(manifests)
                share = cpu.compile(Routine.of(local, func))
                made, manifest = share.export_contents(f"share{len(manifests)}")
                files |= {file: code for file, code in made.items() if file.endswith(".so")}
                manifests.append(manifest)
    write_export(
        folder,
        files,
        target="mpi",
        name=name or kernel.name,
        checked=kernel.is_checked,
        origin=kernel.origin,
        arguments=arguments_to_json(kernel.arguments),
        layout={argument: layout_as_data(layout) for argument, layout in kernel.layout.items()},
        shares=manifests,
        ranks=[{n: numbers[local] for n, (local, _) in p.kernels.items()} for p in plans],
    )
