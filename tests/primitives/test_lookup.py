"""``get_producers`` and ``get_consumers`` follow the buffers between the blocks of one scope."""

import pytest
from support import chain, program, refusal

import tilewright as tw


def branching():
    """Returns a schedule in which P has two readers, Y two writers, and X is overwritten last."""
    return tw.Schedule(
        program(
            "X[8] Y[8] Z[8]",
            "P[8] Q[8]",
            ("scale", "i=8", "P[i] = X[i] * 2.0"),
            ("square", "i=8", "Q[i] = P[i] * P[i]"),
            ("add", "i=8", "Y[i] = P[i] + Q[i]"),
            ("mirror", "i=8", "Z[i] = Q[7 - i]"),
            ("overwrite", "i=4", "Y[i] = 0.0"),
            ("clear", "i=8", "X[i] = 0.0"),
        )
    )


def neighbours(sch, block):
    """Returns the names of a block's producers, and those of its consumers."""
    found = sch.get_producers(block), sch.get_consumers(block)
    return tuple([handle.name for handle in handles] for handles in found)


@pytest.mark.parametrize(
    ("block", "producers", "consumers"),
    [
        ("scale", [], ["square", "add"]),
        ("square", ["scale"], ["add", "mirror"]),
        ("add", ["scale", "square"], ["overwrite"]),
        ("mirror", ["square"], []),
        ("overwrite", ["add"], []),
        ("clear", [], []),
    ],
)
def test_direct_producers_and_consumers_are_found_in_program_order(block, producers, consumers):
    assert neighbours(branching(), block) == (producers, consumers)


def test_the_answers_follow_the_steps():
    sch = branching()
    sch.compute_inline("square")
    assert neighbours(sch, "scale") == ([], ["add", "mirror"])
    copy = sch.cache_read("mirror", "P", "local", ["mirror"])
    assert neighbours(sch, copy) == (["scale"], ["mirror"])


def test_an_enclosing_block_stands_for_the_blocks_inside_it():
    sch = branching()
    outer = sch.blockize(["square", "add"])
    assert neighbours(sch, "scale") == ([], [outer.name])
    assert neighbours(sch, outer) == (["scale"], ["mirror", "overwrite"])
    assert neighbours(sch, "add") == (["square"], [])


def test_the_handles_work_in_later_steps_and_in_a_replay():
    sch = tw.Schedule(chain())
    (producer,) = sch.get_producers("shift")
    (consumer,) = sch.get_consumers(producer)
    sch.compute_at(producer, sch.get_loops(consumer)[0])
    assert '(b0,) = sch.get_producers("shift")' in str(sch.trace)
    replayed = tw.Schedule.from_trace(chain(), sch.trace.to_json())
    assert str(replayed) == str(sch) != str(tw.Schedule(chain()))


@pytest.mark.parametrize("primitive", ["get_producers", "get_consumers"])
@pytest.mark.parametrize(("block", "message"), [("root", "root block"), ("scal", "mean 'scale'")])
def test_the_root_and_an_unknown_block_are_refused(primitive, block, message):
    assert message in refusal(tw.Schedule(chain()), primitive, block)
