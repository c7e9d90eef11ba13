"""Which descriptions ``tensorize`` accepts, and how it shows what differs in the others."""

import pytest
from intrinsics import nest, register_intrinsic, tensorized_doubling
from support import assert_matches_reference, program, refusal

import tilewright as tw

PRODUCT = {
    "shapes": {"A": (2, 3), "B": (3, 4), "C": (2, 4)},
    "loops": "i, j, k in T.grid(2, 4, 3)",
    "axes": 'vi, vj, vk = T.axis.remap("SSR", [i, j, k])',
    "init": "",
    "store": "C[vi, vj] = C[vi, vj] + A[vi, vk] * B[vk, vj]",
    "reads": "CAB",
}


def register(shapes, loops, axes, init, store, reads, **buffers):
    """Registers an intrinsic that is implemented by its own description, and returns its name."""
    body = nest(loops, axes, init and f"with T.init(): {init}", store)
    return register_intrinsic(shapes, reads, body, body, **buffers)


def tiled(m=4, k=6, rows=2, initial="0.0"):
    """Returns a product in tiles of ``rows`` by 4 by 3, and the outermost loop of a tile."""
    block = "Z[i, j] += X[i, k] * Y[k, j]", f"Z[i, j] = {initial}"
    sch = tw.Schedule(
        program(f"X[{m}, {k}] Y[{k}, 8] Z[{m}, 8]", "", ("product", f"i={m}, j=8, k={k}R", *block))
    )
    loops = zip(sch.get_loops("product"), (rows, 4, 3), strict=True)
    outer, inner = zip(*(sch.split(loop, [None, size]) for loop, size in loops), strict=True)
    sch.reorder(*outer, *inner)
    return sch, inner[0]


ZERO = "C[vi, vj] = T.float32(0)"
ACCEPTED = {
    "the same": ({}, {}),
    "axes in another order": ({"axes": 'vk, vj, vi = T.axis.remap("RSS", [k, j, i])'}, {}),
    "loops in another order": ({"loops": "k, i, j in T.grid(3, 2, 4)"}, {}),
    "regions in another order": ({"reads": "BAC"}, {}),
    "a further unit loop": ({"loops": "i, u, j, k in T.grid(2, 1, 4, 3)"}, {}),
    "the init of a whole sum": ({"init": ZERO}, {"k": 3}),
    "one row of one row": (
        {"shapes": {"A": (1, 3), "B": (3, 4), "C": (1, 4)}, "loops": "i, j, k in T.grid(1, 4, 3)"},
        {"m": 1, "rows": 1},
    ),
}


@pytest.mark.parametrize("case", ACCEPTED)
def test_a_description_may_be_written_in_another_way(case):
    changes, sizes = ACCEPTED[case]
    sch, tile = tiled(**sizes)
    sch.tensorize(tile, register(**PRODUCT | changes))
    assert "T.match_buffer(Z[" in str(sch)
    assert_matches_reference(sch)
    assert str(tw.Schedule.from_trace(sch.program, str(sch.trace))) == str(sch)


def with_value(value):
    return {"store": f"C[vi, vj] = {value}"}


REFUSED = {
    "extents differ: the description has j < 2, and the block has j__1 < 4.": (
        {"loops": "k, j, i in T.grid(3, 2, 2)"},
        {},
    ),
    "loops differ: the description has i < 2, j < 4, k < 3, u < 2, and": (
        {"loops": "i, j, k, u in T.grid(2, 4, 3, 2)"},
        {},
    ),
    "types differ: the description has `C[i, j]` of type float64": ({"dtype": "float64"}, {}),
    'scopes differ: the description has C in "local", and the block has Z in "global"': (
        {"scope": "local"},
        {},
    ),
    "operators differ: the description has `A[i, k] - B[k, j]`": (
        with_value("C[vi, vj] + (A[vi, vk] - B[vk, vj])"),
        {},
    ),
    "indices differ: the description has `B[j, k]`": (
        with_value("C[vi, vj] + A[vi, vk] * B[vj, vk]")
        | {"shapes": {"A": (2, 3), "B": (4, 3), "C": (2, 4)}},
        {},
    ),
    "buffers differ: the description has `A[k, j]`": (
        with_value("C[vi, vj] + A[vi, vk] * A[vk, vj]"),
        {},
    ),
    "numbers of stores differ: the description has 2, and the block has 1": (
        with_value("C[vi, vj] + A[vi, vk] * B[vk, vj]; C[vi, vj] = 0.0"),
        {},
    ),
    "inits differ: the description has `C[i, j] = T.float32(0.0)`, and the block has only a part": (
        {"init": ZERO},
        {},
    ),
    "and the block has the initial value `T.float32(1.0)`": (
        {"init": ZERO},
        {"k": 3, "initial": "1.0"},
    ),
    "regions differ: the description has none for B": ({"reads": "CA"}, {}),
    "regions differ: the description has B[3, 8]": (
        {"shapes": {"A": (2, 3), "B": (3, 8), "C": (2, 4)}},
        {},
    ),
}


@pytest.mark.parametrize("message", REFUSED, ids=lambda text: text[:40])
def test_a_description_that_differs_is_shown_beside_the_block(message):
    changes, sizes = REFUSED[message]
    sch, tile = tiled(**sizes)
    first, *shown = refusal(sch, "tensorize", tile, register(**PRODUCT | changes)).splitlines()
    assert message in first
    assert all(part in "".join(shown) for part in ("The description:", "The block:", "for j__1 in"))


def test_a_tile_that_does_not_divide_is_told_what_to_do():
    sch, tile = tiled(m=5)
    name = register(**PRODUCT)
    assert "inits differ: the description has none" in refusal(sch, "tensorize", tile, name)
    sch.decompose_reduction("product", sch.get_loops("product")[2])
    message = refusal(sch, "tensorize", tile, name)
    assert "conditions differ: the description has none, and the block has `" in message
    assert "loop_partition" in message


def elementwise(store, shapes, loops="i, j in T.grid(4, 4)"):
    axes = 'vi, vj = T.axis.remap("SS", [i, j])'
    return register(shapes, loops, axes, "", store, "A" if "A" in shapes else "C")


def test_loops_are_reordered_only_where_that_is_legal():
    sch = tw.Schedule(program("Y[5, 5]", "", ("wave", "i=4, j=4", "Y[i + 1, j] = Y[i, j + 1]")))
    store, shapes, (i, _) = "C[vi + 1, vj] = C[vi, vj + 1]", {"C": (5, 5)}, sch.get_loops("wave")
    message = refusal(sch, "tensorize", i, elementwise(store, shapes, "j, i in T.grid(4, 4)"))
    assert "the orders of their loops differ, and reordering would make" in message
    sch.tensorize(i, elementwise(store, shapes))
    assert_matches_reference(sch)


@pytest.mark.parametrize(
    ("store", "message"),
    [
        ("Y[i, j] = X[i, j] * 3.0", "constants differ: the description has `T.float32(2.0)`"),
        ("Y[i, j] = X[j, i] * 2.0", "indices differ: the description has `A[i, j]`"),
        ("Y[i, j] = Y[i, j] * 2.0", "Each stands for one of its own: C for Y, A for Y."),
    ],
)
def test_an_elementwise_block_that_differs(store, message):
    sch = tw.Schedule(program("X[4, 4] Y[4, 4]", "", ("twice", "i=4, j=4", store)))
    name = elementwise("C[vi, vj] = A[vi, vj] * T.float32(2)", dict.fromkeys("AC", (4, 4)))
    assert message in refusal(sch, "tensorize", sch.get_loops("twice")[0], name)


def test_a_later_step_cannot_undo_the_match():
    sch, tile = tiled()
    sch.tensorize(tile, register(**PRODUCT))
    assert "orders of their loops differ" in refusal(
        sch, "reorder", *sch.get_loops("product")[::-1]
    )


def test_the_implementation_takes_the_place_of_the_loops():
    sch = tensorized_doubling()
    sch.unroll(sch.get_loops("double")[0])
    assert "Broadcast" in str(sch)
    assert_matches_reference(sch)


def test_compiling_names_the_first_step_that_changes_the_result():
    sch = tensorized_doubling("for i in range(4): C[i] = A[i] * T.float32(3)")
    sch.unroll(sch.get_loops("double")[0])
    with pytest.raises(tw.ScheduleError, match=r"step 3, `sch\.tensorize.*is the first.*Y\[0\]"):
        tw.compile(sch)
