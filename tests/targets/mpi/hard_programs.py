"""Scenes with hard data, which run both on spawned ranks and under a launcher."""

import numpy as np
import pytest
from support import program

import tilewright as tw

FLOATS = ("float32", "float16", "bfloat16")
LOOK_UP = """
@T.prim_func
def main({0}: T.Buffer((5, 4), "float32"), Row: T.Buffer((6,), "int32"), s: T.int32,
         Y: T.Buffer((6, 4), "float32")):
    Found = T.alloc_buffer((6, 4), "float32")
    for i, j in T.grid(6, 4):
        Found[i, j] = {0}[Row[i], j]
    for i, j in T.grid(6, 4):
        Y[i, j] = Found[5 - i, j] + T.float32(Row[s])
"""


def look_up_kernel(table_name="Table"):
    """Returns a kernel whose ranks exchange rows after the look-up that may fail."""
    sch = tw.Schedule(tw.parse(LOOK_UP.format(table_name)))
    for block in ("Found", "Y"):
        sch.distribute(sch.get_loops(block)[0], [0])
    table, row = np.ones((5, 4), "float32"), np.arange(6, dtype="int32") % 5
    return tw.compile(sch, "mpi:2", inputs=[table, row, 0])


def assert_bad_indices_are_named(kernel):
    table, row = np.arange(20, dtype="float32").reshape(5, 4), np.array([4, 3, 0, 1, 2, 2], "int32")
    name = kernel.arguments[0].name

    def on_shards(table, row, s):
        return kernel.local(kernel.shard(name, table), kernel.shard("Row", row), s)

    for call in (kernel, on_shards):
        for rank, index in ((0, 5), (1, -1), (1, 2**31 - 1)):
            bad = np.where(np.arange(6) == 3 * rank, index, row).astype("int32")
            with pytest.raises(tw.TargetError, match=rf"rank {rank}, an index into {name}\[5, 4\]"):
                call(table, bad, 0)
        with pytest.raises(tw.TargetError, match=r"an index into Row\[6\] is out of range"):
            call(table, row, 6)
        np.testing.assert_array_equal(kernel(table, row, 1), table[row][::-1] + 3)


def halving_kernel():
    """Returns a kernel whose loop never ends on ``Table[0]``, which a clamped index would read."""
    count = "Steps[i] = 0\nwhile Found[1 - i] >> Steps[i] != 1:\n    Steps[i] += 1"
    blocks = ("pick", "i=2", "Found[i] = Table[Row[i]]"), ("count", "i=2", count)
    sch = tw.Schedule(
        program("Table[2]:int32 Row[2]:int32 Steps[2]:int32", "Found[2]:int32", *blocks)
    )
    for block in sch.get_child_blocks("root"):
        sch.distribute(sch.get_loops(block)[0], [0])
    return tw.compile(sch, "mpi:2", check=False)


def assert_a_bad_index_starts_no_endless_loop(kernel):
    table = np.array([0, 8], "int32")
    with pytest.raises(tw.TargetError, match="on rank 0, an index into Table"):
        kernel(table, np.array([-1, 1], "int32"))
    assert kernel(table, np.array([1, 1], "int32")).tolist() == [3, 3]


def reductions_program():
    """Returns a program with a row reduction of each kind, and NumPy's function for each."""
    kinds = [
        *((t, "T.max({}, {})", '-T.infinity("float32")', np.max) for t in FLOATS),
        *((t, "T.min({}, {})", 'T.infinity("float32")', np.min) for t in FLOATS),
        *((t, "{} + {}", "0", np.sum) for t in ("int8", "uint64", "bool")),
        *((t, "{} * {}", "1", np.prod) for t in ("int16", "bool")),
        ("bool", "T.max({}, {})", "0", np.max),
        ("bool", "T.min({}, {})", "1", np.min),
        ("uint64", "T.min({}, {})", 'T.max_value("uint64")', np.min),
        ("int64", "T.max({}, {})", 'T.min_value("int64")', np.max),
    ]
    buffers = [f"X{n}[8, 4]:{k[0]} Y{n}[8]:{k[0]}" for n, k in enumerate(kinds)]
    blocks = [
        (
            f"r{n}",
            "i=8, k=4R",
            f"Y{n}[i] = " + update.format(f"Y{n}[i]", f"X{n}[i, k]"),
            f'Y{n}[i] = T.Cast("{dtype}", {init})',
        )
        for n, (dtype, update, init, _) in enumerate(kinds)
    ]
    return program(" ".join(buffers), "", *blocks), [kind[3] for kind in kinds]
