"""Writes a sample of every stored format to FOLDER, for test_formats.py to read back.

Run ``python tests/formats/write.py FOLDER`` whenever a format's version rises. The existing folders
stand for files that users already have, so they must never change. Their kernels need no more than
SSE2, so that the tests pass on any x86-64 CPU.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import tilewright as tw
from tilewright.cli import main

SPEC = "dense_gelu:m=6,n=20,k=12"
SWEEP = f"""baselines = ["mine.py"]
targets = ["cpu:isa=sse2", "vulkan:profile=minimum", "mpi:2,isa=sse2"]
trials = 10
[[programs]]
program = "{SPEC}"
"""
LOOKUP = """
@T.prim_func
def main(Table: T.Buffer((4,), "float32"), rows: T.handle, y: T.handle):
    n = T.int32()
    Rows = T.match_buffer(rows, ((n + 1) // 2,), "int32")
    Y = T.match_buffer(y, (n,), "float32")
    for i in range(n):
        Y[i] = Table[Rows[i // 2]]
"""
BASELINE = """import math, numpy as np
def baseline(x, w, bias):
    y = x @ w.T + bias
    return y * (1 + np.vectorize(math.erf)(y / math.sqrt(2))) / 2
"""


def write_lookups(folder):
    """Exports kernels with an index check, one of them with a size that is not linear."""
    program = tw.parse(LOOKUP)
    tw.compile(program, "cpu:isa=sse2").export(folder / "lookup_cpu")
    tw.compile(program, "vulkan:profile=minimum").export(folder / "lookup_vulkan")


def write_constants(folder):
    """Exports a product whose right side is the constant ``arange``, with that side packed."""
    sch = tw.Schedule(tw.workloads.matmul(3, 5, 4))
    sch.pack("matmul", "B", None)
    constants = {"B": np.arange(20, dtype="float32").reshape(4, 5)}
    for kind, target in (("cpu", "cpu:isa=sse2"), ("vulkan", "vulkan:profile=minimum")):
        tw.compile(sch, target, constants=constants).export(folder / f"constants_{kind}")


def write(folder, scratch):
    """Writes the samples to ``folder``. The files needed only to make them go to ``scratch``."""
    program, db = tw.workloads.from_spec(SPEC), folder / "tuning.db"
    (scratch / "stored.toml").write_text(SWEEP)
    (scratch / "mine.py").write_text(BASELINE)
    results = tw.sweep(scratch / "stored.toml", db=db)
    assert not results.failed
    (folder / "results.json").write_text(results.to_json())
    for row in results.rows:
        tw.compile(program, row["target"], db=db).export(folder / row["target"].partition(":")[0])
    write_lookups(folder)
    write_constants(folder)
    main(["model", "train", "--db", str(db), "-o", str(folder / "model.ubj")])
    sch = tw.Schedule(program, seed=0)
    block, *_, last = sch.get_child_blocks("root")
    i, j, k = sch.get_loops(block)
    outer, lanes = sch.split(j, sch.sample_perfect_tile(j, 2, decision=[5, 4]))
    sch.reorder(outer, i, k, lanes)
    sch.transform_layout(block, "W", lambda n, k: (n // 4, k, n % 4))
    sch.vectorize(lanes)
    sch.annotate(last, "note", "kept")
    (folder / "trace.json").write_text(sch.trace.to_json())
    (folder / "trace.txt").write_text(str(sch.trace))
    tw.write_batch(program, "vulkan:profile=minimum,remote=phone", scratch / "batch", trials=2)
    subprocess.run([sys.executable, scratch / "batch"], check=True)
    (folder / "batch").mkdir()
    for name in ("batch.json", "results.json"):
        shutil.copy(scratch / "batch" / name, folder / "batch")
    listing = [sys.executable, "-m", "tilewright", "db", "list", "--json", "--db", db]
    groups = json.loads(subprocess.check_output(listing))
    (folder / "listing.json").write_text(json.dumps(groups, indent=1))


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    with tempfile.TemporaryDirectory() as name:
        write(Path(sys.argv[1]), Path(name))
