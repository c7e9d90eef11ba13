"""Which buffers of a function are known before any call, and how that shows in its keys."""

from support import program

import tilewright as tw
from tilewright.primitives.schedule import scheduled_func
from tilewright.programs.constants import constant_buffers, with_constant_names
from tilewright.programs.program import Program


def marked(source, *names):
    return Program(with_constant_names(source.func, names), source.name)


def known(func):
    return sorted(str(buffer.name) for buffer in constant_buffers(func))


def test_temporaries_computed_from_constants_alone_are_constant():
    source = program(
        "X[8] W[8] S[8] Y[8] Z[8]",
        "G[8] A[8] B[8]",
        ("table", "i=8", "G[i] = T.float32(i)"),
        ("fold", "i=8", "A[i] = W[i] * G[i]"),
        ("scale", "i=8", "B[i] = A[i] * S[i]"),
        ("apply", "i=8", "Y[i] = X[i] * B[i]"),
        ("copy", "i=8", "Z[i] = A[i]"),
    )
    assert known(source.func) == []
    assert known(marked(source, "W").func) == ["A", "G", "W"]
    assert known(marked(source, "W", "S").func) == ["A", "B", "G", "S", "W"]


def test_a_temporary_that_a_call_sees_in_two_states_is_not_constant():
    source = program(
        "X[8] W[8] Y[8] Z[8]",
        "A[8] B[8]",
        ("first", "i=8", "A[i] = W[i] + 1.0"),
        ("use", "i=8", "Y[i] = X[i] * A[i]"),
        ("second", "i=8", "A[i] = W[i] + 2.0"),
        ("derive", "i=8", "B[i] = A[i] * 3.0"),
        ("reuse", "i=8", "Z[i] = X[i] * B[i]"),
    )
    assert known(marked(source, "W").func) == ["W"]


def test_only_a_pack_outside_the_nest_is_constant():
    outside, inside = (tw.Schedule(marked(tw.workloads.matmul(8, 8, 8), "B")) for _ in range(2))
    outside.cache_write("matmul", 0, "global")
    outside.pack("matmul", "B", None)
    outside.pack("matmul", "A", None)
    inside.pack("matmul", "B", inside.get_loops("matmul")[1])
    assert known(scheduled_func(outside)) == ["B", "B_packed"]
    assert known(scheduled_func(inside)) == ["B"]


def test_keys_tell_which_inputs_are_constant():
    plain = tw.workloads.matmul(8, 8, 8)
    programs = [plain, marked(plain, "A"), marked(plain, "B")]
    assert len({p.key for p in programs}) == len({p.family for p in programs}) == 3
    assert marked(programs[1]).key == plain.key
    assert tw.parse(programs[2].script()).key == programs[2].key
