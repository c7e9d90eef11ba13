"""Steps keep what a program means on hard data: its rounding, NaN, wrapping and index errors."""

import ml_dtypes
import numpy as np
import pytest
from support import chain, program, refusal

import tilewright as tw
from tilewright.primitives import loops
from tilewright.primitives.schedule import scheduled_func
from tilewright.programs import ir
from tilewright.scheduler.spaces.nests import try_steps

TARGETS = ("cpu", "vulkan")


def run(sch, *arguments, target="cpu"):
    return tw.compile(sch, target, check=False)(*arguments)


def normal(*shape, dtype="float32"):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def scheduled(start, steps):
    sch = tw.Schedule(start)
    exec(steps, {"sch": sch, "loops": sch.get_loops})
    return sch


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    "steps",
    [
        "sch.compute_inline('product')",
        "sch.fuse_blocks('product', 'error')",
        "sch.unsafe_set_dtype('product', 0, 'float32'); sch.compute_inline('product')",
        "sch.compute_inline('product'); sch.blockize(loops('error')[0])",
    ],
)
def test_a_16_bit_temporary_keeps_its_rounding(steps, dtype):
    name = np.dtype(dtype).name
    start = program(
        " ".join(f"{buffer}[64]:{name}" for buffer in "ABCY"),
        f"P[64]:{name}",
        ("product", "i=64", "P[i] = A[i] * B[i]"),
        ("error", "i=64", "Y[i] = P[i] - C[i]"),
    )
    a, b = normal(2, 64, dtype=dtype)
    assert not run(scheduled(start, steps), a, b, a * b).astype("float32").any()


@pytest.mark.parametrize("target", TARGETS)
def test_predicted_schedules_keep_stored_values(target):
    start = program(
        "X[4, 16] H[4, 16]:float16 Top[4, 16]:bool Y[4, 16]",
        "P[4, 16] M[4] E[4, 16] S[4] Q[4, 16]:float16 N[4]:float16",
        ("scale", "i=4, j=16", "P[i, j] = X[i, j] * 0.3"),
        ("max", "i=4, k=16R", "M[i] = T.max(M[i], P[i, k])", "M[i] = T.min_value('float32')"),
        ("exp", "i=4, j=16", "E[i, j] = T.exp(P[i, j] - M[i])"),
        ("sum", "i=4, k=16R", "S[i] += E[i, k]", "S[i] = 0.0"),
        ("divide", "i=4, j=16", "Y[i, j] = E[i, j] / S[i]"),
        ("square", "i=4, j=16", "Q[i, j] = H[i, j] * H[i, j]"),
        ("peak", "i=4, k=16R", "N[i] = T.max(N[i], Q[i, k])", "N[i] = T.float16(0)"),
        ("top", "i=4, j=16", "Top[i, j] = Q[i, j] == N[i]"),
    )
    x, h = normal(4, 16), normal(4, 16, dtype="float16")
    x[1], x[2] = -1e30, -1e10
    top, y = run(start, x, h, target=target)
    powers = np.exp(x * np.float32(0.3) - (x * np.float32(0.3)).max(1, keepdims=True))
    np.testing.assert_allclose(y, powers / powers.sum(1, keepdims=True), rtol=1e-5)
    np.testing.assert_array_equal(top, h * h == (h * h).max(1, keepdims=True))


@pytest.mark.parametrize("target", TARGETS)
def test_an_inlined_value_does_not_merge_into_an_update(target):
    start = program(
        "A[8] B[8] C[8] Big[8] Z[8] Y[8] W[8] V[8]",
        "P[8] Q[8] U[8]",
        ("product", "i=8", "P[i] = A[i] * B[i]"),
        ("shared", "i=8, k=1R", "Y[i] += P[i]", "Y[i] = 0.0 - C[i]"),
        ("other", "i=8", "W[i] = P[i]"),
        ("cancel", "i=8", "Q[i] = Big[i] - Big[i]"),
        ("sum", "i=8, k=2R", "V[i] += Q[i]", "V[i] = 1.0"),
        ("save", "i=8", "U[i] = Z[i]"),
        ("in_place", "i=8", "Z[i] = U[i] + A[i] * B[i]"),
    )
    sch = scheduled(start, "for b in ('product', 'cancel', 'save'): sch.compute_inline(b)")
    a, b = normal(2, 8)
    z, outputs = -(a * b), np.empty((3, 8), "float32")
    run(sch, a, b, a * b, np.full(8, 1e30, "float32"), z, *outputs, target=target)
    np.testing.assert_array_equal([z, *outputs], [0 * a, 0 * a, a * b, 0 * a + 1])


def test_a_product_that_only_a_sum_reads_stays_fusable():
    start = program(
        "A[8] B[8] Y[1]",
        "P[8]",
        ("product", "i=8", "P[i] = A[i] * B[i]"),
        ("sum", "i=1, k=8R", "Y[i] += P[k]", "Y[i] = 0.0"),
    )
    assert "Y[i] + A[k] * B[k]" in str(scheduled(start, "sch.compute_inline('product')"))


def sum_and(dtype, *consumers):
    total = ("sum", "i=4, k=3R", "S[i] += X[i, k]", f"S[i] = T.{dtype}(0)")
    arguments = f"X[4, 3]:{dtype} b[4]:{dtype} Y[4]:{dtype}"
    blocks = [(f"c{n}", "i=4", store) for n, store in enumerate(consumers)]
    sch = tw.Schedule(program(arguments, f"S[4]:{dtype} P[4]:{dtype}", total, *blocks))
    for name, _, _ in blocks:
        sch.fuse_blocks("sum", name)
    return sch


@pytest.mark.parametrize(
    "consumers",
    [
        ["Y[i] = S[i] + b[i] - b[i]"],
        ["P[i] = S[i] + b[i]", "Y[i] = P[i] - b[i]"],
        ["P[i] = S[i] + 1e30", "Y[i] = P[i] - 1e30"],
    ],
)
def test_addends_do_not_cancel_in_an_initial_value(consumers):
    x, big = np.ones((4, 3), "float32"), np.full(4, 1e30, "float32")
    assert not run(sum_and("float32", *consumers), x, big).any()


def test_operands_have_one_index_wherever_the_addends_go():
    for dtype in ("float32", "float16"):
        sch = sum_and(dtype, "Y[i] = S[i] + b[i]")
        assert sch.pack("sum", 1).name == "X_packed"


def test_only_a_wide_sum_takes_an_addend_as_its_initial_value():
    assert not ir.temporaries(sum_and("float32", "Y[i] = S[i] + b[i]").mod["main"])
    x, bias = np.ones((4, 3), "float16"), np.full(4, 4096, "float16")
    np.testing.assert_array_equal(run(sum_and("float16", "Y[i] = S[i] + b[i]"), x, bias), 4100)


@pytest.mark.parametrize(
    "steps",
    [
        "sch.blockize(sch.split(loops('use')[0], [None, 2])[1])",
        "sch.transform_block_layout('use', lambda i: (i // 2, i % 2))",
        "sch.transform_layout('pad', 'P', lambda i: (i // 3, i % 3), 0)",
        "sch.decompose_padding('pad', loops('pad')[0])",
        "sch.compute_inline('pad')",
    ],
)
def test_tvms_primitives_do_not_simplify_data(steps):
    wrapped = "X[i] * 4 // 2 + i * 1000000007 % 10 + T.Select(X[i] + 1 > X[i], 0, 100)"
    start = program(
        "X[8]:int32 F[8] Y[8]:int32 Z[8]",
        "P[8]:int32",
        ("pad", "i=8", f"P[i] = T.if_then_else(i < 7, {wrapped}, 0)"),
        ("use", "i=8", "Y[i] = P[i] * 4 // 2\nZ[i] = T.Select(F[i] != F[i], 1.0, F[i] - F[i])"),
    )
    x, i = (
        np.array([2**31 - 1, 2**30, -(2**31), 2**29, 1, 2, 3, 4], "int32"),
        np.arange(8, dtype="int32"),
    )
    f = np.array([np.nan, np.inf, *range(6)], "float32")
    p = np.where(i < 7, x * 4 // 2 + i * 1000000007 % 10 + np.where(x + 1 > x, 0, 100), 0)
    y, z = run(scheduled(start, steps), x, f)
    np.testing.assert_array_equal(y, p.astype("int32") * 4 // 2)
    np.testing.assert_array_equal(z, [1, np.nan, *[0] * 6])


def test_padding_does_not_multiply_an_infinity_by_zero():
    dot = ("dot", "i=2, k=3R", "Y[i] += X[i, k] * s[i]", "Y[i] = 0.0")
    sch = scheduled(program("X[2, 3] s[2] Y[2]", "", dot), "sch.pad_einsum('dot', [1, 4])")
    got = run(sch, np.ones((2, 3), "float32"), np.array([np.inf, 2], "float32"))
    np.testing.assert_array_equal(got, [np.inf, 6])


@pytest.mark.parametrize("step", ["rfactor", "pad_einsum", "vectorize"])
def test_partial_results_start_from_true_identities(step):
    folds = {
        "float32": ("T.max({}, {})", "T.float32('-inf')", -np.inf),
        "float64": ("T.min({}, {})", "T.float64('inf')", np.inf),
        "float16": ("T.max({}, {})", "T.float16(0)", np.nan),
        "uint64": ("T.min({}, {})", "T.max_value('uint64')", 2**64 - 1),
        "int8": ("{} & {}", "T.int8(-1)", -1),
        "bool": ("T.min({}, {})", "T.bool(True)", True),
    }
    arguments = [
        f"{name}{t}[2{rest}]:{t}" for name, rest in (("X", ", 9"), ("Y", "")) for t in folds
    ]
    blocks = [
        (
            t,
            "i=2, k=9R",
            f"Y{t}[i] = " + fold.format(f"Y{t}[i]", f"X{t}[i, k]"),
            f"Y{t}[i] = {init}",
        )
        for t, (fold, init, _) in folds.items()
    ]
    sch = tw.Schedule(program(" ".join(arguments), "", *blocks))
    for block in folds:
        if step == "pad_einsum":
            sch.pad_einsum(block, [1, 4])
        else:
            inner = sch.split(sch.get_loops(block)[1], [None, 4])[1]
            sch.rfactor(inner, 0) if step == "rfactor" else sch.vectorize(inner)
    inputs = [np.full((2, 9), value, dtype) for dtype, (_, _, value) in folds.items()]
    for got, x in zip(run(sch, *inputs), inputs, strict=True):
        np.testing.assert_array_equal(got, x[:, 0])


def gather(read="P[At[i]]", dtype="int32"):
    return program(
        f"X[10] At[4]:{dtype} Y[4]",
        "P[10]",
        ("scale", "i=10", "P[i] = X[i] * 2.0"),
        ("gather", "i=4", f"Y[i] = T.abs({read})"),
    )


@pytest.mark.parametrize(
    ("steps", "target"),
    [
        ("sch.compute_inline('scale')", "cpu"),
        ("sch.compute_inline('scale'); sch.bind(loops('gather')[0], 'threadIdx.x')", "vulkan"),
        ("sch.compute_inline('scale'); sch.vectorize(loops('gather')[0])", "cpu"),
        ("sch.transform_layout('scale', 'P', lambda i: (i // 4, i % 4), 0.0)", "cpu"),
        ("sch.transform_layout('scale', 'P', lambda i: (i + 1,))", "cpu"),
        ("sch.reindex('gather', 'P')", "cpu"),
        ("sch.pack('gather', 'P')", "cpu"),
        ("sch.cache_read('gather', 'P', 'local')", "cpu"),
    ],
)
def test_an_index_out_of_range_stays_an_error(steps, target):
    kernel, x = tw.compile(scheduled(gather(), steps), target, check=False), normal(10)
    at = np.array([9, 0, 3, 3], "int32")
    np.testing.assert_array_equal(kernel(x, at), abs(x[at] * 2))
    for index in (10, -1):
        with pytest.raises(tw.TargetError, match="index into P"):
            kernel(x, np.array([0, 1, index, 2], "int32"))


def test_an_inlined_gather_checks_all_the_bits_of_its_index():
    sch, x = scheduled(gather(dtype="uint64"), "sch.compute_inline('scale')"), normal(10)
    kernel = tw.compile(sch, check=False)
    np.testing.assert_array_equal(kernel(x, np.arange(4, dtype="uint64")), abs(x[:4] * 2))
    with pytest.raises(tw.TargetError, match="index into P"):
        kernel(x, np.full(4, 2**32 + 1, "uint64"))


def test_a_copy_does_not_check_an_index_that_is_masked():
    sch = tw.Schedule(gather("T.Select(At[i] >= 0, P[At[i]], 0.0)"))
    assert "only under a condition" in refusal(sch, "pack", "gather", "P")
    assert "only under a condition" in refusal(sch, "reindex", "gather", "P")


def test_indices_of_elements_that_nothing_reads_are_still_checked():
    start = program(
        "X[10] At[4]:int32 Y[2]",
        "P[4]",
        ("gather", "i=4", "P[i] = X[At[i]]"),
        ("crop", "i=2", "Y[i] = P[i]"),
    )
    sch = tw.Schedule(start)
    assert "each checks an index" in refusal(sch, "compute_at", "gather", *sch.get_loops("crop"))
    for source in (start, scheduled(start, "sch.compute_inline('gather')")):
        with pytest.raises(tw.TargetError, match="index into X"):
            run(source, normal(10), np.array([0, 1, 2, 10], "int32"))


def test_a_bug_in_a_primitive_is_not_taken_for_a_refusal(monkeypatch):
    sch = tw.Schedule(chain())
    i, _ = sch.get_loops("scale")
    before = str(sch), len(sch.trace)
    monkeypatch.setattr(loops.LoopShapes, "_loop_handle", lambda self, var: {}[var])
    with pytest.raises(KeyError, match=r"bug in Tilewright, in split\(i_"):
        sch.split(i, [None, 2])
    with pytest.raises(KeyError):
        try_steps(sch, tw.Schedule.split, i, [None, 2])
    assert (str(sch), len(sch.trace)) == before


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (("pad_einsum", "scale", 4), "a list of multiples"),
        (("reorder_block_iter_var", "scale", ["j", 0]), "an axis to be an integer"),
        (("cache_read", "shift", 0, "local", 3), "a list of consumer blocks"),
        (("cache_read", "shift", np.arange(2), "local"), "a trace cannot hold"),
        (("sample_categorical", [1, 2], None), "a list of weights"),
        (("sample_compute_location", "scale", [0]), "Known: -2, -1"),
        (("unannotate", "scale", ["a"]), "unknown annotation"),
        (("annotate", "scale", "a", 2**70), "at most 64 bits"),
        (("transform_layout", "scale", "P", lambda i, j: (i, j), "zero"), "as pad_value"),
        (("transform_block_layout", "scale", lambda i, j: (i, 0.5)), "not an index"),
        (("annotate_buffer_access", "scale", 0, "read", lambda i, j: i), "lists indices"),
        (("unsafe_hide_buffer_access", "scale", "read", 0), "a list of buffers"),
    ],
)
def test_an_argument_of_the_wrong_type_is_explained(step, message):
    assert message in refusal(tw.Schedule(chain()), *step)


@pytest.mark.parametrize("element", ["i // 3", "(i + j) // 2", "i + j"])
@pytest.mark.parametrize("value", ["T.Cast('float32', i)", "X[i * i % 7]"])
def test_a_block_that_overwrites_its_elements_is_not_inlined(element, value):
    """Each reader sees the latest instance, which the element alone does not tell."""
    start = program("X[7] Y[6, 2]", "", ("write", "i=6, j=2", f"Y[i, j] = {value}"))
    sch = tw.Schedule(start)
    sch.reindex_cache_write("write", 0, "global", eval(f"lambda i, j: [{element}]"))
    refusal(sch, "compute_inline", "write")
    expected = np.arange(6) if "Cast" in value else normal(7)[np.arange(6) ** 2 % 7]
    assert (run(sch, normal(7)) == expected[:, None]).all()


def test_a_block_that_writes_the_same_value_again_is_inlined():
    start = program(
        "X[2] Y[2]",
        "P[2]",
        ("write", "i=6", "P[i // 3] = X[i // 3] + T.Cast('float32', i // 3)"),
        ("read", "i=2", "Y[i] = P[i]"),
    )
    sch = scheduled(start, "sch.compute_inline('write')")
    assert (run(sch, normal(2)) == normal(2) + np.float32([0, 1])).all()


def test_blockize_keeps_the_offset_of_a_partitioned_loop():
    sch = tw.Schedule(
        tw.parse("""
@T.prim_func
def main(X: T.Buffer((6, 1)), At: T.Buffer((6,), "int32"), Y: T.Buffer((6,))):
    Top = T.alloc_buffer((6,))
    for i in range(6):
        Top[i] = -9.0
        for j in range(1):
            Top[i] = T.max(Top[i], X[i, j])
    for i in range(6):
        Y[i] = Top[At[i] % 6]
""")
    )
    _, later = sch.loop_partition(sch.get_loops("Top")[0], [2, None])
    sch.blockize(sch.get_loops(sch.get_child_blocks(later)[-1])[-1])
    x, at = np.arange(6, dtype="float32"), np.arange(6, dtype="int32")
    assert tw.compile(sch, check=False)(x[:, None], at).tolist() == x.tolist()


def test_a_cache_inside_a_block_is_not_sized_by_its_axes():
    body = "Y[i, j] = X[i // 2, j] + X[i, j]"
    sch = tw.Schedule(program("X[8,4] Y[8,4]", "", ("add", "i=8 j=4", body)))
    sch.blockize(sch.get_loops("add")[1])
    sch.cache_read("add", 0, "local")
    (cache,) = ir.temporaries(scheduled_func(sch))
    assert not any(map(ir.variables, cache.shape))
    x = np.arange(32, dtype="float32").reshape(8, 4)
    assert (tw.compile(sch, check=False)(x) == x[np.arange(8) // 2] + x).all()


def test_the_elements_that_a_scatter_writes_are_not_interchangeable():
    start = program(
        "At[9]:int32 H[6]:int32 Y[6]:int32",
        "",
        ("count", "i=9", "H[At[i]] = H[At[i]] + 1"),
        ("copy", "i=6", "Y[i] = H[i]"),
    )
    sch = tw.Schedule(start)
    sch.reindex_cache_read("copy", "H", "global", lambda i: [i // 3])
    sch.cache_write("count", 0, "global")
    at, counts = np.arange(9, dtype="int32") ** 2 % 6, np.zeros(6, "int32")
    assert run(sch, at, counts).tolist() == np.bincount(at, minlength=6).tolist()
