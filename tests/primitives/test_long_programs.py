"""Steps on a program of many nests look only at the nests that matter, and lose nothing by it."""

import pytest
from support import assert_matches_reference, program, refusal

import tilewright as tw
from tilewright.primitives.core import tvm_bridge
from tilewright.programs.analysis import dataflow


def layers(count):
    """Returns a chain of products, each with its weights and a second block that also reads X."""
    names = ["X", *(f"Q{n}" for n in range(count - 1)), "Y"]
    blocks = []
    for n in range(count):
        term = f"{names[n]}[i, k] * W{n}[k, j]"
        blocks += [
            (f"dot{n}", "i=4, j=8, k=8R", f"P{n}[i, j] += {term}", f"P{n}[i, j] = 0"),
            (f"add{n}", "i=4, j=8", f"{names[n + 1]}[i, j] = P{n}[i, j] + X[i, j]"),
        ]
    weights = " ".join(f"W{n}[8, 8]:int32" for n in range(count))
    temporaries = (
        f"{name}[4, 8]:int32" for name in (*names[1:-1], *map("P{}".format, range(count)))
    )
    return program(f"X[4, 8]:int32 {weights} Y[4, 8]:int32", " ".join(temporaries), *blocks)


def schedule_layer(sch, n):
    i, j, k = sch.get_loops(f"dot{n}")
    outer, inner = sch.split(j, [None, 4])
    sch.reorder(outer, i, k, inner)
    sch.compute_at(sch.cache_read(f"dot{n}", f"W{n}", "local"), outer)
    sch.reverse_compute_at(f"add{n}", i)
    sch.vectorize(inner)
    sch.parallel(outer)
    sch.decompose_reduction(f"dot{n}", k)
    sch.cache_write(f"dot{n + 1}", 0, "local")
    sch.compute_inline(f"add{n + 1}")


def test_proofs_do_not_grow_with_the_program(monkeypatch):
    listed, list_statements = [], dataflow.list_statements

    def counting(*args):
        listed.append(list_statements(*args))
        return listed[-1]

    sizes = []
    for count in (10, 30):
        sch = tw.Schedule(layers(count))
        with monkeypatch.context() as patch:
            patch.setattr(dataflow, "list_statements", counting)
            schedule_layer(sch, count // 2)
        sizes.append(list(map(len, listed)))
        listed.clear()
    assert sizes[0] == sizes[1] != []


def test_an_excerpt_gives_what_tvm_makes_of_the_whole(monkeypatch):
    def scheduled():
        sch = tw.Schedule(layers(9))
        schedule_layer(sch, 4)
        sch.cache_read("add7", "X", "local")
        sch.cache_read("dot8", "W8", "local")
        sch.storage_align("dot7", 0, 0, 16, 1)
        return sch

    sch = scheduled()
    monkeypatch.setattr(tvm_bridge, "_FEW_NESTS", 1000)
    assert str(sch) == str(scheduled())
    monkeypatch.undo()
    sch.set_scope("dot7", 0, "local")
    assert_matches_reference(sch)


def test_a_producer_may_not_pass_a_nest_that_overwrites_its_operand():
    sch = tw.Schedule(
        program(
            "X[8] Y[8] Z[8]",
            "P[8]",
            ("scale", "i=8", "P[i] = X[i] * 2.0"),
            ("other", "i=8", "Z[i] = 3.0"),
            ("clear", "i=8", "X[i] = 0.0"),
            ("shift", "i=8", "Y[i] = P[i] + 1.0"),
        )
    )
    message = refusal(sch, "compute_at", "scale", sch.get_loops("shift")[0])
    assert 'after "clear" overwrites it' in message


def test_a_distant_nest_decides_which_operator_reduces():
    sch = tw.Schedule(
        program(
            "X[8] Y[1]",
            "",
            ("sum", "i=1, k=8R", "Y[i] += X[k]"),
            ("peak", "i=1, k=8R", "Y[i] = T.max(Y[i], X[k])"),
        )
    )
    with pytest.raises(tw.ScheduleError, match="depends on another iteration"):
        sch.bind(sch.get_loops("peak")[1], "threadIdx.x")


def test_a_block_around_whole_nests_has_no_layout():
    sch = tw.Schedule(layers(2))
    group = sch.blockize(["dot0", "add0"])
    assert "loops around it" in refusal(sch, "transform_block_layout", group, lambda: ())
