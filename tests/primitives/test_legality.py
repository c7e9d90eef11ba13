"""Each kind of illegal step is refused, with the reason and, if possible, an alternative."""

import pytest
from support import assert_matches_reference, chain, program, refusal

import tilewright as tw


def sum_then(consumer):
    """Returns a schedule of a row sum ``S``, followed by a block with the given statement."""
    return tw.Schedule(
        program(
            "X[6, 9] Y[6]",
            "S[6]",
            ("sum", "i=6, k=9R", "S[i] += X[i, k]", "S[i] = 0.0"),
            ("use", "i=6", consumer),
        )
    )


def test_a_read_before_its_write_lists_the_legal_places():
    sch = tw.Schedule(
        program(
            "X[4, 8] Y[4, 8]",
            "P[4, 8]",
            ("scale", "i=4, j=8", "P[i, j] = X[i, j] * 2.0"),
            ("mix", "i=4, j=8", "Y[i, j] += P[i, j] + P[i, 7 - j]"),
        )
    )
    message = refusal(sch, "reverse_compute_at", "mix", sch.get_loops("scale")[1])
    assert 'before "scale" writes it' in message
    assert message.endswith("Legal places: i_.")


def test_a_consumer_that_only_overwrites_may_sit_in_the_reduction():
    sch = sum_then("Y[i] = S[i] * S[i]")
    sch.reverse_compute_at("use", sch.get_loops("sum")[1])
    assert_matches_reference(sch)


def test_a_consumer_that_accumulates_may_not_sit_in_the_reduction():
    sch = sum_then("Y[i] += S[i]")
    message = refusal(sch, "reverse_compute_at", "use", sch.get_loops("sum")[1])
    assert message.endswith("Legal places: i_.")


def test_a_reduction_loop_cannot_be_parallel():
    sch = sum_then("Y[i] = S[i]")
    k = sch.get_loops("sum")[1]
    assert "Legal loops: i_." in refusal(sch, "parallel", k)
    assert "another iteration" in refusal(sch, "bind", k, "blockIdx.x")


def test_a_carried_dependence_keeps_its_order():
    wave = ("wave", "i=5, j=5", "Y[i + 1, j] = Y[i, j + 1] + 1.0")
    sch = tw.Schedule(program("Y[6, 6]", "", wave))
    i, j = sch.get_loops("wave")
    assert "before" in refusal(sch, "reorder", j, i)
    assert "Legal loops: j_." in refusal(sch, "vectorize", i)


def test_a_later_step_cannot_bring_a_race_into_a_parallel_loop():
    sch = tw.Schedule(
        program(
            "X[9] P[9] Y[8]",
            "",
            ("scale", "i=9", "P[i] = X[i] * 2.0"),
            ("blur", "i=8", "Y[i] = P[i] + P[i + 1]"),
        )
    )
    (i,) = sch.get_loops("blur")
    sch.parallel(i)
    assert "at once" in refusal(sch, "compute_at", "scale", i)


def test_a_region_must_stay_covered():
    sch = tw.Schedule(
        program(
            "X[8] P[8] Y[4]",
            "",
            ("scale", "i=8", "P[i] = X[i] * 2.0"),
            ("half", "i=4", "Y[i] = P[i]"),
        )
    )
    assert "would leave P[" in refusal(sch, "compute_at", "scale", sch.get_loops("half")[0])


def test_a_split_with_no_guard_must_stay_in_bounds():
    sch = tw.Schedule(chain())
    j = sch.get_loops("shift")[1]
    assert "outside the shape" in refusal(sch, "split", j, [None, 4], disable_predication=True)


def test_an_input_that_is_overwritten_cannot_be_read_later():
    sch = tw.Schedule(
        program(
            "X[8] Y[8]",
            "P[8]",
            ("save", "i=8", "P[i] = X[i]"),
            ("clear", "i=8", "X[i] = 0.0"),
            ("use", "i=8", "Y[i] = P[i]"),
        )
    )
    assert 'after "clear" overwrites it' in refusal(sch, "compute_inline", "save")


@pytest.mark.parametrize("update", ["T.max(S[i], X[i, k] - 9.0)", "S[i] * X[i, k]"])
def test_padding_is_the_reductions_identity(update):
    fold = ("fold", "i=3, k=7R", f"S[i] = {update}", "S[i] = -20.0")
    sch = tw.Schedule(program("X[3, 7] S[3]", "", fold))
    sch.pad_einsum("fold", [1, 4])
    assert_matches_reference(sch)


def test_an_index_map_must_be_injective():
    sch = tw.Schedule(chain())
    assert "not injective" in refusal(sch, "transform_layout", "scale", "P", lambda i, j: [i + j])


def test_a_narrower_temporary_would_change_results():
    assert "would round P" in refusal(tw.Schedule(chain()), "unsafe_set_dtype", "scale", 0, "int8")


def test_steps_on_which_tvm_crashes_work():
    in_place = program("X[2, 5]", "", ("twice", "i=2, j=5", "X[i, j] = X[i, j] + X[i, j]"))
    for step in (
        lambda sch: sch.reindex_cache_read("twice", 0, "local", lambda i, j: (j, i)),
        lambda sch: sch.cache_read("twice", 0, "local", ["twice"]),
        lambda sch: (sch.fuse(*sch.get_loops("twice")), sch.cache_index("twice", "global")),
    ):
        sch = tw.Schedule(in_place)
        step(sch)
        assert_matches_reference(sch)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda i, j: ("get_block", "scal"), "Did you mean 'scale'? Known: scale, shift"),
        (lambda i, j: ("split", i, [None, 0]), "an integer from 1 up"),
        (lambda i, j: ("split", i, [2, 2]), "covers 4 of the 10"),
        (lambda i, j: ("split", i, [None, None]), "only one factor"),
        (lambda i, j: ("split", "i", [None, 2]), "a loop from get_loops"),
        (lambda i, j: ("split", i), "It takes: loop, factors"),
        (lambda i, j: ("fuse", j, i), "alone inside"),
        (lambda i, j: ("reorder", i, i), "twice"),
        (lambda i, j: ("cache_read", "shift", 3, "local"), "Known: P (read 0)"),
        (lambda i, j: ("cache_read", "shift", 0, "locl"), "Did you mean 'local'"),
        (lambda i, j: ("bind", i, "thread.x"), "threadIdx.x"),
        (lambda i, j: ("compute_inline", "shift"), "argument Y unwritten"),
        (lambda i, j: ("decompose_reduction", "scale", i), "`init`"),
        (lambda i, j: ("tensorize", j, "nothing"), "no registered intrinsic"),
    ],
)
def test_a_mistake_is_explained(step, message):
    sch = tw.Schedule(chain())
    assert message in refusal(sch, *step(*sch.get_loops("scale")))


def test_stale_and_foreign_handles_are_explained():
    sch = tw.Schedule(chain())
    i, _ = sch.get_loops("scale")
    sch.split(i, [None, 2])
    assert "an earlier step replaced. Loops: i__0, i__1" in refusal(sch, "parallel", i)
    assert "another schedule" in refusal(tw.Schedule(chain()), "parallel", i)


def test_proofs_hold_at_any_extents():
    sch = tw.Schedule(tw.workloads.int8_matmul_add(40_000, 40_001, 39_999))
    i, _, k = sch.get_loops("multiply")
    sch.reverse_compute_at("add", sch.split(i, [None, 7])[0])
    assert "at once" in refusal(sch, "parallel", k)


def test_a_vectorized_loop_cannot_repeat_a_whole_reduction():
    sch = tw.Schedule(
        program(
            "X[9] Y[17] Z[17]",
            "S[]",
            ("sum", "k=9R", "S[()] += X[k]", "S[()] = 0.0"),
            ("broadcast", "i=17", "Y[i] = S[()]"),
            ("double", "i=17", "Z[i] = Y[i] * 2.0"),
        )
    )
    (i,) = sch.get_loops("broadcast")
    sch.compute_at("sum", i)
    sch.vectorize(i)
    assert "at once" in refusal(sch, "compute_at", "broadcast", sch.get_loops("double")[0])


@pytest.mark.parametrize(
    ("primitive", "block", "around", "ending"),
    [
        ("compute_at", "shift", "scale", 'producer. Did you mean reverse_compute_at("shift", j_)?'),
        ("reverse_compute_at", "scale", "shift", 'consumer. Did you mean compute_at("scale", j_)?'),
        ("compute_at", "scale", "scale", '"scale".\nLegal places: i_ of "shift", j_ of "shift".'),
    ],
)
def test_the_opposite_placement_is_suggested(primitive, block, around, ending):
    sch = tw.Schedule(chain())
    message = refusal(sch, primitive, block, sch.get_loops(around)[1])
    assert f'unlike j_ of "{around}".' in message
    assert message.endswith(ending)


def test_a_suggested_placement_is_legal():
    sch = sum_then("Y[i] += S[i]")
    message = refusal(sch, "compute_at", "use", sch.get_loops("sum")[1])
    assert message.endswith("Did you mean reverse_compute_at? Its legal places: i_.")


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda a, b: ("reorder", a[0], b[1]), 'i_ of "scale" is not around j_ of "shift".'),
        (lambda a, b: ("fuse", a[0], b[1]), 'j_ of "shift" to be alone inside i_ of "scale".'),
        (lambda a, b: ("fuse", a[1], a[0]), "needs i_ to be alone inside j_."),
        (lambda a, b: ("merge", a[0], b[1]), '[10] at i_ of "scale" and [10, 14] at j_ of "shift"'),
        (lambda a, b: ("pack", "shift", 0, a[0]), 'unlike i_ of "scale". Its loops: i_, j_.'),
    ],
)
def test_loops_of_one_name_in_two_nests_are_told_apart(step, message):
    sch = tw.Schedule(chain())
    assert message in refusal(sch, *step(sch.get_loops("scale"), sch.get_loops("shift")))


def test_loops_of_one_name_in_one_nest_are_told_apart():
    sch = tw.Schedule(chain())
    i, j = sch.get_loops("scale")
    sch.add_unit_loop(i), sch.add_unit_loop("scale"), sch.split(j, [None, 2])
    assert refusal(sch, "unroll", j).endswith(
        'Loops: u (loop 1 of "scale"), i_ of "scale", j__0, j__1, u (loop 5 of "scale"), '
        'i_ of "shift", j_.'
    )
