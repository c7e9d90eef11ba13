"""Has AMD's Vulkan driver compile the predicted kernels for chips that need not be here.

Mesa's RADV offers a device that makes pipelines and runs nothing. `make .vulkan/radv.json` unpacks
it, or RADV_MANIFEST names the ICD file of another copy.

Registers, spills and occupancy are the driver's own statistics. The main loop is the shortest
loop of its assembly that has the most multiply-adds, and "in flight" is the share of those that run
while a load from storage has not been waited for.
"""

import argparse
import json
import math
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import tilewright as tw
from benchmarks.gpu.cases import ALL, LARGE_MATMUL, program_named
from tilewright.targets.runtime.manifest import Manifest
from tilewright.targets.spirv.runtime import driver
from tilewright.targets.spirv.runtime.dispatch_plan import read_plan
from tilewright.targets.spirv.runtime.pipelines import MachineCode, machine_code

ROOT = Path(__file__).parents[2]
MANIFEST = Path(os.environ.get("RADV_MANIFEST") or ROOT / ".vulkan/radv.json")
CHIPS = ("navi21", "gfx1100")
_MULTIPLY_ADD = re.compile(r"v_(dual_)?(fma|fmac|mac|mad|dot\d)")
_STORAGE_LOAD = re.compile(r"(buffer|global)_load")


def environment_for(chip: str) -> dict[str, str]:
    """Returns the environment of a process whose only Vulkan device is RADV's null device."""
    if not MANIFEST.exists():
        raise SystemExit("AMD's driver is not unpacked. Run `make .vulkan/radv.json`.")
    own = {"VK_ICD_FILENAMES": str(MANIFEST), "RADV_FORCE_FAMILY": chip, "VK_INSTANCE_LAYERS": ""}
    return {**os.environ, **own}


def loops_of(assembly: str) -> list[list[str]]:
    """Returns the instructions from each backward branch's label to that branch."""
    instructions, labels, loops = list[str](), dict[str, int](), []
    for line in (line.partition(";")[0].strip() for line in assembly.splitlines()):
        if line.endswith(":"):
            labels[line[:-1]] = len(instructions)
        elif line:
            instructions.append(line)
            if "branch" in line and line.split()[-1] in labels:
                loops.append(instructions[labels[line.split()[-1]] :])
    return loops


def main_loop(assembly: str) -> dict[str, float]:
    def multiply_adds(loop: list[str]) -> int:
        return sum(bool(_MULTIPLY_ADD.match(line)) for line in loop)

    loop = max(loops_of(assembly), key=lambda x: (multiply_adds(x), -len(x)), default=[])
    pending = covered = 0
    for line in loop * 2:  # The first round only finds what is pending when an iteration starts.
        pending += bool(_STORAGE_LOAD.match(line))
        if wait := re.search(r"vmcnt\((\d+)\)", line):
            pending = min(pending, int(wait[1]))
        covered += bool(pending and _MULTIPLY_ADD.match(line))
    count = multiply_adds(loop)
    return {"length": len(loop), "multiply_adds": count, "in_flight": covered / 2 / max(count, 1)}


def _facts(code: MachineCode) -> dict[str, float]:
    known = code.statistics
    return {
        "registers": known["VGPRs"],
        "spills": known["Spilled VGPRs"] + known["Spilled SGPRs"] + known["Scratch size"],
        "waves": known["Subgroups per SIMD"],
        **main_loop(code.listings["Assembly"]),
    }


def _print_facts(folders: list[Path]) -> None:
    """Runs in the process that has the null device."""
    for folder in folders:
        plan = read_plan(Manifest(folder))
        pairs = zip(plan.pipelines, plan.constant_counts, strict=True)
        codes = [machine_code(driver.devices()[0], *pair, with_listings=True) for pair in pairs]
        (folder / "assembly.txt").write_text("".join(code.listings["Assembly"] for code in codes))
        print(json.dumps(list(map(_facts, codes))))


def compiled_facts(folders: list[Path], chip: str) -> list[list[dict[str, float]]]:
    """Returns the facts on each shader of each of some exported kernels."""
    command = [sys.executable, "-m", "benchmarks.gpu.amd_compiler", "--exports", *map(str, folders)]
    printed = subprocess.check_output(command, env=environment_for(chip), cwd=ROOT, text=True)
    return list(map(json.loads, printed.splitlines()))


def export_predicted(name: str, profile: str, folder: Path) -> Path:
    target = f"vulkan:profile={profile},remote=amd"
    kernel = tw.compile(program_named(name), target, db=folder / "empty.db", check=False)
    assert kernel.origin == "predicted"
    kernel.export(folder / name)
    return folder / name


def _row(name: str, folder: Path, by_chip: list[list[dict[str, float]]]) -> str:
    def for_each_chip(key: str, pick=max) -> str:
        return " / ".join(f"{pick(shader[key] for shader in own):g}" for own in by_chip)

    launches = read_plan(Manifest(folder)).at({})
    groups = ", ".join(f"{math.prod(launch.groups):,}" for launch in launches)
    loops = [max(own, key=lambda shader: shader["multiply_adds"]) for own in by_chip]
    shares = " / ".join(f"{x['multiply_adds'] / max(x['length'], 1):.0%}" for x in loops)
    flights = " / ".join(f"{x['in_flight']:.0%}" for x in loops)
    counts = [for_each_chip("registers"), for_each_chip("spills"), for_each_chip("waves", min)]
    looped = [shares, flights] if loops[0]["multiply_adds"] else ["", ""]
    return f"| `{name}` | {' | '.join([groups, *counts, *looped])} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=[LARGE_MATMUL, *ALL])
    parser.add_argument("--profile", default="desktop")
    parser.add_argument("--keep", type=Path, help="a folder for the kernels and their assembly")
    parser.add_argument("--exports", type=Path, nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.exports:
        _print_facts(options.exports)
        return 0
    with tempfile.TemporaryDirectory() as scratch:
        root = options.keep or Path(scratch)
        folders = [export_predicted(name, options.profile, root) for name in options.workloads]
        facts = list(zip(*(compiled_facts(folders, chip) for chip in CHIPS), strict=True))
        print(f"Each pair of figures is for {' / '.join(CHIPS)}.\n")
        columns = "Workgroups of each dispatch", "Registers", "Spills", "Subgroups per SIMD"
        print(f"| Workload | {' | '.join(columns)} | Multiply-adds | In flight |\n{'|---' * 7}|")
        for row in zip(options.workloads, folders, facts, strict=True):
            print(_row(*row))
    return int(any(shader["spills"] for own in facts for chip in own for shader in chip))


if __name__ == "__main__":
    sys.exit(main())
