"""Takes many candidates to a GPU in one folder, and learns from the one file that comes back.

    python -m benchmarks.gpu.device_trip prepare FOLDER     # here
    python FOLDER                                           # on the device, in ten minutes
    python -m benchmarks.gpu.device_trip learn FOLDER/timings.json.xz

The device needs Python 3.11, NumPy, PyTorch, cffi and a Vulkan driver, and no network. `learn`
records the trials, so that the next trip and `tw.compile` start from them. It also keeps a real
GPU's timings in `benchmarks/gpu/timings/`, for `benchmarks.gpu.cost_model train`.
"""

import argparse
import json
import lzma
import re
import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

import tilewright as tw
from benchmarks.gpu.cases import LARGE_MATMUL, TWELVE
from tilewright.scheduler.batches import copy_runtime, write_candidates
from tilewright.scheduler.search.training import TrialSet
from tilewright.targets.spirv.runtime.batch_runner import BATCH, FORMAT_VERSION, RESULTS

KEPT_TIMINGS = Path(__file__).with_name("timings")
_WORKLOADS = [LARGE_MATMUL, *TWELVE, f"{LARGE_MATMUL},dtype=float16"]
_MAX_FOLDER_BYTES = 50_000_000


def _target(profile: str) -> str:
    return f"vulkan:profile={profile},remote={Path(profile).stem}"


def prepare(folder: Path, specs: list[str], profile: str, count: int, db: Path) -> None:
    folder.mkdir(parents=True)
    copy_runtime(folder, {"programs.catalogue": "library_calls"})
    shutil.copy(Path(__file__).with_name("on_device.py"), folder / "__main__.py")
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(str(files("vulkan")), folder / "vulkan", ignore=ignored)
    (folder / "trip.json").write_text(json.dumps({"profile": profile, "workloads": specs}))
    for number, spec in enumerate(specs):
        with tempfile.TemporaryDirectory() as scratch:
            program, target = tw.workloads.from_spec(spec), tw.target(_target(profile))
            written = write_candidates(program, target, Path(scratch), count, db, number)
            with tarfile.open(folder / f"{number}.tar.xz", "w:xz") as archive:
                archive.add(scratch, ".")
        print(f"{spec}: {written} candidates", flush=True)
    size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    print(f"{folder} has {size / 1e6:.1f} MB.")
    if size > _MAX_FOLDER_BYTES:
        raise SystemExit("That is too large to carry. Ask for fewer candidates.")


def learn(file: Path, db: Path) -> None:
    trip, kept = json.loads(lzma.decompress(file.read_bytes())), {}
    for spec, own in trip["workloads"].items():
        batch, outcomes = own["batch"], own["outcomes"]
        results = {"format": "tilewright results", "version": FORMAT_VERSION, "batch": batch["id"]}
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, BATCH).write_text(json.dumps(batch))
            Path(scratch, RESULTS).write_text(json.dumps({**results, "outcomes": outcomes}))
            print(spec, tw.read_batch(tw.workloads.from_spec(spec), scratch, db=db))
        pairs = zip(batch["candidates"], outcomes, strict=False)
        kept[spec] = [(c["decisions"], o["latency"]) for c, o in pairs if o["status"] == "ok"]
    print(trip["table"])
    if not trip["is_software"]:
        name = re.sub(r"\W+", "_", f"{trip['device']} {trip['date']}").lower()
        about = {key: trip[key] for key in ("device", "date", "profile", "table")}
        KEPT_TIMINGS.mkdir(exist_ok=True)
        content = json.dumps({**about, "timings": kept}).encode()
        (KEPT_TIMINGS / f"{name}.json.xz").write_bytes(lzma.compress(content))


def kept_trial_sets() -> Iterator[TrialSet]:
    """Yields the timings of our own kernels on real GPUs, if their decisions are still known."""
    for file in sorted(KEPT_TIMINGS.glob("*.json.xz")):
        trip = json.loads(lzma.decompress(file.read_bytes()))
        target = tw.target(_target(trip["profile"]))
        for spec, timings in trip["timings"].items():
            yield from filter(
                None, [TrialSet.on_vulkan(tw.workloads.from_spec(spec), target, timings)]
            )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=("prepare", "learn"))
    parser.add_argument("path", type=Path, help="the folder to make, or the file that came back")
    parser.add_argument("workloads", nargs="*", default=_WORKLOADS)
    parser.add_argument("--profile", default="nvidia")
    parser.add_argument("--candidates", type=int, default=200, help="for each workload")
    parser.add_argument("--db", type=Path, default=Path("gpu.db"))
    options = parser.parse_args()
    if options.command == "prepare":
        prepare(options.path, options.workloads, options.profile, options.candidates, options.db)
    else:
        learn(options.path, options.db)


if __name__ == "__main__":
    main()
