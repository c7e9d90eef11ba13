"""Loading programs from text, files and TVM objects, and refusing bad ones."""

import numpy as np
import pytest
import tvm
from support import ROOT, chain, program, random_inputs, script

import tilewright as tw
from tilewright import T

SAMPLES = {
    "handle_spelling": lambda x: (x * x).sum(1),
    "pasted_printout": lambda x, w, r: x.astype("int32") @ w.T.astype("int32") + r,
    "tutorial_spelling": lambda x, w: np.maximum(x @ w, 0),
}
COPY = script("X[4] Y[4]", "", ("copy", "i=4", "Y[i] = X[i]"))


def sample(name):
    return (ROOT / "tests/programs/spellings" / f"{name}.txt").read_text()


@pytest.mark.parametrize("name", SAMPLES)
def test_older_tvmscript_loads_and_runs(name):
    loaded = tw.parse(sample(name))
    inputs = random_inputs(loaded)
    np.testing.assert_allclose(tw.compile(loaded)(*inputs), SAMPLES[name](*inputs), atol=1e-5)
    assert tw.parse(loaded.script()).key == loaded.key


def test_an_older_alloc_buffer_can_be_inlined():
    sch = tw.Schedule(tw.parse(sample("handle_spelling")))
    assert "Q[" in str(sch)
    sch.compute_inline("square")
    assert "Q" not in str(sch)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.rstrip().encode(),
        lambda text: text.replace("    ", "\t").encode(),
        lambda text: text.replace("\n", "  \n\n").encode(),
    ],
)
def test_line_endings_boms_and_whitespace_do_not_matter(save, tmp_path):
    text = sample("tutorial_spelling")
    (tmp_path / "layer.py").write_bytes(save(text))
    assert tw.load(tmp_path / "layer.py").key == tw.parse(text).key


def test_utf16_is_named_as_the_cause(tmp_path):
    (tmp_path / "copy.py").write_bytes(COPY.encode("utf-16"))
    with pytest.raises(tw.ProgramError, match="not UTF-8"):
        tw.load(tmp_path / "copy.py")


@pytest.mark.parametrize("name", SAMPLES)
def test_an_error_points_at_the_users_line(name, tmp_path):
    lines = sample(name).rstrip().splitlines()
    lines[-1] += " + missing"
    (tmp_path / "bad.py").write_text("\n".join(lines))
    with pytest.raises(tw.ProgramError, match=rf"bad\.py, line {len(lines)}: .*missing"):
        tw.load(tmp_path / "bad.py")


def test_tw_t_works_in_an_ordinary_python_file():
    size = 6

    @T.prim_func
    def double(X: T.Buffer((size,), "int32"), Y: T.Buffer((size,), "int32")):
        for i in range(size):
            with T.block("double"):
                vi = T.axis.spatial(size, i)
                Y[vi] = X[vi] * 2

    assert tw.compile(double)(np.arange(6, dtype="int32")).tolist() == [0, 2, 4, 6, 8, 10]


def test_tvm_objects_load():
    original = chain()
    assert tw.load(original.func).key == original.key
    assert tw.load(tvm.IRModule({"only": original.func})).key == original.key


def test_the_entry_is_main_the_only_function_or_named():
    text = COPY.replace("main", "first") + COPY.replace("main", "second")
    with pytest.raises(tw.ProgramError, match="first, second"):
        tw.parse(text)
    with pytest.raises(tw.ProgramError, match="Did you mean 'second'"):
        tw.parse(text, entry="secnd")
    assert tw.parse(text, entry="second").name == "second"
    assert tw.parse(text + COPY).name == "main"


def test_calls_are_inlined():
    module = tw.parse("""
        class Module:
            @T.prim_func
            def twice(A: T.Buffer((4,), "int32"), B: T.Buffer((4,), "int32")):
                for i in range(4):
                    B[i] = A[i] * 2

            @T.prim_func
            def main(X: T.Buffer((4,), "int32"), Y: T.Buffer((4,), "int32")):
                P = T.alloc_buffer((4,), "int32")
                Module.twice(X, P)
                Module.twice(P, Y)
    """)
    assert tw.compile(module)(np.arange(4, dtype="int32")).tolist() == [0, 4, 8, 12]


def test_roles_follow_from_the_accesses():
    found = program(
        "X[4] Whole[4] Added[4] Part[4]",
        "",
        ("all", "i=4", "Whole[i] = X[i]\nAdded[i] += X[i]"),
        ("some", "i=3", "Part[i] = X[i]"),
    )
    assert [a.role for a in found.arguments] == ["input", "output", "inout", "inout"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1", "no TIR function"),
        (COPY.replace("X[i]", "X[i + 1]"), r"touches X\[4\]"),
        (script("X[4] Y[4]", "P[4]", ("b", "i=4", "Y[i] = P[i]")), "nothing has initialised"),
        (COPY.replace("4,", "65536, 65536").replace("[i]", "[i, i]"), "the limit is 2,147"),
        (COPY + "#" * (1 << 24), "the limit is 16,777,216"),
        (COPY.replace("X[i]", "(" * 500 + "X[i]" + ")" * 500), "nested"),
    ],
    ids=["empty", "overrun", "unwritten", "huge", "long", "deep"],
)
def test_bad_programs_are_refused(text, message):
    with pytest.raises(tw.ProgramError, match=message):
        tw.parse(text)


def test_the_key_follows_structure_and_not_names():
    assert tw.parse(COPY).key == tw.parse(COPY.replace("X", "Source").replace("copy", "c")).key
    assert tw.parse(COPY).key != tw.parse(COPY.replace("X[i]", "X[3 - i]")).key


SYMBOLIC = """
@T.prim_func
def main(x: T.handle, y: T.handle):
    m, n = T.int32(), T.int32()
    X = T.match_buffer(x, (m, n))
    Y = T.match_buffer(y, (m,))
    for i, k in T.grid(m, n):
        with T.block("sum"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                Y[vi] = 0.0
            Y[vi] += X[vi, vk]
"""


def test_a_symbolic_shape_runs_at_any_size():
    sch = tw.Schedule(tw.parse(SYMBOLIC))
    i, k = sch.get_loops("sum")
    sch.parallel(sch.split(i, [None, 3])[0])
    sch.vectorize(sch.split(k, [None, 8])[1])
    kernel = tw.compile(sch)
    for shape in ((1, 1), (7, 8), (10, 37)):
        x = np.random.default_rng(0).random(shape, "float32")
        np.testing.assert_allclose(kernel(x), x.sum(1), rtol=1e-5)


def test_tuning_a_symbolic_shape_asks_for_sizes():
    with pytest.raises(tw.ProgramError, match=r"specialize\(m=1024, n=1024\)"):
        tw.tune(tw.parse(SYMBOLIC))
    assert tw.parse(SYMBOLIC).specialize(m=3, n=5).arguments[0].shape == (3, 5)
