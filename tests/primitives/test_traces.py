"""Reading a trace from its Python text, and replaying one at shapes with a size of 1."""

import math
from functools import cache

import pytest
from support import assert_matches_reference, chain, refusal

import tilewright as tw
from tilewright.primitives.schedule_files import schedule_from_file
from tilewright.primitives.trace_parsing import trace_from_text

HEAD = 'def schedule(sch):\n    i, j = sch.get_loops("scale")\n'


def test_every_kind_of_value_survives_printing():
    sch = tw.Schedule(chain())
    i, _ = sch.get_loops("scale")
    sample = sch.sample_categorical([-3, 4], [0.25, 1e-30], decision=0)
    values = [
        -math.inf,
        -2,
        1.5e300,
        True,
        'a"\\\n\r\0#',
        "é\u2028😀",
        {"a": [math.inf, sample]},
        [],
    ]
    for n, value in enumerate(values):
        sch.annotate(i, f"key{n}", value)
    sch.annotate_buffer_access("shift", 0, "read", lambda i, j: [(i ^ 0, i + 1), (0, j * -1 + 28)])
    sch.get_producers("scale")
    assert tw.Schedule.from_trace(chain(), str(sch.trace)).trace == sch.trace
    sch.annotate(i, "last", {"b": math.nan})
    assert str(tw.Schedule.from_trace(chain(), str(sch.trace)).trace) == str(sch.trace)
    assert len(tw.Schedule.from_trace(chain(), str(tw.Trace())).trace) == 0


def test_a_trace_may_be_edited_by_hand():
    text = """\ufeff# Tiles.

def schedule(s):  # Any name will do.
    _, j = s.get_loops('scale')

    tiles = s.sample_perfect_tile(j, n=2,
                                  decision=(2, 7))
    s.split(j, tiles)
    s.annotate("shift", "old", {'a': [inf, -inf]})
    s.annotate_buffer_access("shift", 0, "read", lambda r, c: [T.max(r, 0), T.min(-c + 13, c)])
""".replace("\n", "\r\n")
    sch = tw.Schedule.from_trace(chain(), text)
    assert "T.grid(10, 2, 7)" in str(sch)
    assert """{'a': [float("inf"), float("-inf")]}""" in str(sch.trace)
    assert "lambda x0, x1: (T.max(x0, 0), T.min(((x1 * -1) + 13), x1))" in str(sch.trace)
    assert trace_from_text("\ufeff" + sch.trace.to_json()) == sch.trace


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("    open(PATH, 'w')", "is not a step"),
        ("    sch.annotate(i, 'a', open(PATH, 'w'))", "is not a literal"),
        ("    sch.annotate(i, 'a', f\"{open(PATH, 'w')}\")", "is not a literal"),
        ("    sch.transform_layout('scale', 'P', lambda i, j: open(PATH, 'w'))", "not arithmetic"),
        ("    sch.transform_layout('scale', 'P', lambda i=open(PATH, 'w'): i)", "is not a literal"),
        ("open(PATH, 'w')", "outside the function"),
        ("    for _ in range(2): sch.unroll(i)", "is not a step"),
        ("    sch.paralel(i)", "Did you mean 'parallel'"),
        ("    sch.__init__(PATH)", "unknown primitive"),
        ("    sch.unroll(k)", "`k` is not the result of an earlier step"),
        ("    sch.unroll(**{'loop': i})", "by its name"),
        ("    *_, k = sch.get_loops('scale')", "cannot name a result"),
        ("    sch = sch.get_block('scale')", "cannot name a result"),
        ("    sch.annotate(i, 'a', float('x'))", "is not a number"),
        ("    sch.unroll(i", "was never closed"),
        ("    sch.unroll(i)\0", "null bytes"),
        ("    sch.unroll(" + "[" * 500, "too many nested"),
        ("    sch.split(i, [2, 2])", "covers 4 of the 10"),
        ("    a, b, c = sch.get_loops('scale')", "returns 2 results"),
    ],
    ids=lambda text: text[:30].replace("\0", ""),
)
def test_anything_else_is_refused_with_its_line_and_never_run(line, message, tmp_path):
    with pytest.raises(tw.ScheduleError, match=r"^line 3: ") as caught:
        tw.Schedule.from_trace(chain(), HEAD + line.replace("PATH", repr(str(tmp_path / "ran"))))
    assert message in str(caught.value)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("text", ["", "import os\n" + HEAD, "@print\n" + HEAD, "1" + "+1" * 20_000])
def test_text_that_is_no_trace(text):
    with pytest.raises(tw.ScheduleError, match="not a trace"):
        tw.Schedule.from_trace(chain(), text)


@cache
def layer(**sizes):
    return tw.workloads.dense_gelu(**{"m": 12, "n": 24, "k": 8, **sizes})


TILED = """def schedule(sch):
    i, j, k = sch.get_loops("dense")
    i0, i1 = sch.split(i, [None, 4])
    j0, j1 = sch.split(j, [None, 8])
    k0, k1 = sch.split(k, [None, 4])
    sch.reorder(i0, j0, k0, k1, i1, j1)
"""
# Each makes a block whose last two loops are `first` and `last`, with the sizes that they span.
PLACED = {
    'sch.reverse_compute_at("gelu", j0); _, _, first, last = sch.get_loops("gelu")': "mn",
    'b = sch.write_at(j0, "dense", 0, "local"); _, _, first, last = sch.get_loops(b)': "mn",
    'b = sch.cache_read("dense", "X", "shared"); sch.compute_at(b, k0); '
    "_, _, _, first, last = sch.get_loops(b)": "mk",
    'sch.reverse_compute_at("gelu", j0); b = sch.pack("gelu", "total", j0); '
    "_, _, first, last = sch.get_loops(b)": "mn",
}


@pytest.mark.parametrize("steps", PLACED, ids=lambda text: text[:50])
def test_a_trace_replays_where_a_size_is_1_and_each_loop_keeps_its_axis(steps):
    text = f"{TILED}    {steps}\n    sch.unroll(first)\n    sch.vectorize(last)\n"
    trace, (rows, lanes) = tw.Schedule.from_trace(layer(), text).trace, PLACED[steps]
    for ones in (rows, lanes, "mnk"):
        sch = tw.Schedule.from_trace(layer(**dict.fromkeys(ones, 1)), trace)
        assert ("T.unroll(1)" in str(sch), "T.vectorized(1)" in str(sch)) == (
            rows in ones,
            lanes in ones,
        )
        assert_matches_reference(sch)
    names, again = {}, tw.Schedule(sch.program)
    exec(str(sch.trace), names)
    names["schedule"](again)
    assert str(again) == str(sch)


def test_a_tile_of_one_element_keeps_its_loop_too():
    text = f"{TILED}    {next(iter(PLACED))}\n    sch.vectorize(last)\n"
    sch = tw.Schedule.from_trace(layer(n=3), text.replace("[None, 8]", "[3, None]"))
    assert "T.vectorized(1)" in str(sch)


def test_the_initial_values_of_a_new_block_keep_their_loops():
    text = """def schedule(sch):
        i, j, k = sch.get_loops("dense")
        sch.blockize(i)
        first, last = sch.get_loops("dense_init")
        sch.vectorize(last)
    """
    for size, loop in {"m": "T.vectorized(24)", "n": "T.vectorized(1)"}.items():
        sch = tw.Schedule.from_trace(layer(**{size: 1}), text)
        assert loop in str(sch)
        assert_matches_reference(sch)


def test_a_trace_that_was_made_at_a_size_of_1_gains_no_loop():
    text = f'{TILED}    sch.reverse_compute_at("gelu", j0); _, _, last = sch.get_loops("gelu")'
    sch = tw.Schedule.from_trace(layer(m=1), text)
    assert [int(sch.get(loop).extent) for loop in sch.get_loops("gelu")] == [1, 3, 8]
    assert "finds 3 loops" in refusal(sch, "restore_unit_loops", "gelu", 5)
    with pytest.raises(tw.ScheduleError, match="made at a shape with a size of 1"):
        tw.Schedule.from_trace(layer(), text)


def test_a_schedule_file_fits_a_size_of_1_or_says_how(tmp_path):
    text = f"{TILED}    {next(iter(PLACED))}\n    sch.unroll(first)\n"
    (file := tmp_path / "tiled.py").write_text(text)
    assert "T.unroll(1)" in str(schedule_from_file(file, layer(m=1)))
    file.write_text(f"import math\n{text}")
    with pytest.raises(tw.ScheduleError, match=r"line 8: .* call restore_unit_loops"):
        schedule_from_file(file, layer(m=1))
