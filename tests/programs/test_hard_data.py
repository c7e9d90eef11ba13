"""The check must catch faults that tame data hides, and accept all that a kernel may rightly do.

The kernels here are NumPy functions, so each fault is made on purpose.
"""

import pickle

import numpy as np
import pytest
from support import program

import tilewright as tw
from benchmarks.correctness.program_fuzzing import judging
from benchmarks.correctness.program_fuzzing.programs import random_program
from tilewright.programs.dtypes import numpy_type
from tilewright.programs.reference.checking import Reference
from tilewright.programs.reference.evaluation import ALL_TERMS, BadDataError, Effort, Evaluator
from tilewright.programs.reference.nests import Nests
from tilewright.programs.signature import solve_sizes

F32, F64 = np.float32, np.float64


def mismatch(reference, function, **promises):
    """Checks a function of the inputs, as the kernel of a program whose last argument is output."""

    def kernel(*values):
        with np.errstate(all="ignore"):
            values[-1][...] = function(*values[:-1])

    return reference.check(kernel, **promises).mismatch


def each(arguments, statement, temporaries=""):
    return program(arguments, temporaries, ("each", "i=200", statement))


def scaled_softmax(rows, columns):
    grid, row = f"i={rows}, j={columns}", f"i={rows}, j={columns}R"
    return program(
        f"X[{rows}, {columns}] Y[{rows}, {columns}]",
        f"S[{rows}, {columns}] Peak[{rows}] E[{rows}, {columns}] Total[{rows}]",
        ("scale", grid, "S[i, j] = X[i, j] * 0.3"),
        ("max", row, "Peak[i] = T.max(Peak[i], S[i, j])", 'Peak[i] = T.float32("-inf")'),
        ("exp", grid, "E[i, j] = T.exp(S[i, j] - Peak[i])"),
        ("sum", row, "Total[i] += E[i, j]", "Total[i] = 0.0"),
        ("divide", grid, "Y[i, j] = E[i, j] / Total[i]"),
    )


def softmax(x, product_type=F32):
    shifted = x.astype(product_type) * product_type(F32(0.3)) - (x * F32(0.3)).max(1, keepdims=True)
    powers = np.exp(shifted.astype(F32))
    return powers / powers.sum(1, keepdims=True)


def row_maximum():
    update = "Y[i] = T.max(Y[i], X[i, k])", 'Y[i] = T.float32("-inf")'
    return program("X[3, 40] Y[3]", "", ("max", "i=3, k=40R", *update))


COMPENSATED_SUM = """
@T.prim_func
def main(X: T.Buffer((8, 300), "float32"), Y: T.Buffer((8,), "float32")):
    lost = T.alloc_buffer((1,), "float32")
    term = T.alloc_buffer((1,), "float32")
    before = T.alloc_buffer((1,), "float32")
    for i in range(8):
        Y[i] = 0.0
        lost[0] = 0.0
        for k in range(300):
            term[0] = X[i, k] - lost[0]
            before[0] = Y[i]
            Y[i] = Y[i] + term[0]
            lost[0] = (Y[i] - before[0]) - term[0]
"""


def compensated_sum(x):
    total = lost = np.zeros(len(x), F32)
    for column in x.T:
        term = column - lost
        total, lost = total + term, ((total + term) - total) - term
    return total


def in_order(terms, start=0):
    """Sums along the last axis one term at a time, in the terms' own type."""
    first = np.broadcast_to(np.asarray(start, terms.dtype), terms.shape[:-1])[..., None]
    return np.cumsum(np.concatenate([first, terms], -1), -1)[..., -1]


FAULTS = {
    "a product that is fused into a subtraction": (
        lambda: scaled_softmax(64, 128),
        softmax,
        lambda x: softmax(x, F64),
    ),
    "the same in one row": (lambda: scaled_softmax(1, 50), softmax, lambda x: softmax(x, F64)),
    "a comparison that ignores NaN": (
        lambda: each("A[200] X[200] Y[200]:bool", "Y[i] = X[i] != X[i] or A[i] > 5.0"),
        lambda a, x: np.isnan(x) | (a > 5),
        lambda a, x: a > 5,
    ),
    "a float16 temporary that is not rounded": (
        lambda: each(
            "X[200]:float16 Y[200]:float16",
            "H[i] = X[i] * X[i]\nY[i] = H[i] * X[i]",
            "H[200]:float16",
        ),
        lambda x: x * x * x,
        lambda x: x.astype(F32) * x * x,
    ),
    "a maximum that forgets NaN": (row_maximum, lambda x: x.max(1), lambda x: np.fmax.reduce(x, 1)),
    "an index that does not wrap": (
        lambda: each("A[200]:int32 Table[1000] Y[200]", "Y[i] = Table[A[i] * 50000 % 1000]"),
        lambda a, table: table[a * 50000 % 1000],
        lambda a, table: table[a.astype("int64") * 50000 % 1000],
    ),
    "a division by zero that gives the dividend": (
        lambda: each("A[200]:int64 B[200]:int64 Y[200]:int64", "Y[i] = A[i] // (B[i] * B[i] - 1)"),
        lambda a, b: a // (b * b - 1),
        lambda a, b: a // np.where(b * b == 1, 1, b * b - 1),
    ),
    "a compensation that is cancelled": (
        lambda: tw.parse(COMPENSATED_SUM),
        compensated_sum,
        in_order,
    ),
    "a tie that is broken the other way": (
        lambda: each("A[200] B[200] Y[200]:bool", "Y[i] = A[i] < B[i]"),
        np.less,
        np.less_equal,
    ),
    "a scalar that loses its top bit": (
        lambda: tw.parse("""
@T.prim_func
def main(seed: T.uint64, Y: T.Buffer((), "uint64")):
    Y[()] = seed
"""),
        np.uint64,
        lambda seed: seed % 2**63,
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_that_tame_data_or_float64_would_hide_is_caught(name):
    make, right, wrong = FAULTS[name]
    reference = Reference(make())
    assert mismatch(reference, right) is None
    assert " instead of " in mismatch(reference, wrong)


def test_the_masked_row_of_a_large_program_is_tried():
    assert "masked rows" in mismatch(
        Reference(scaled_softmax(2048, 512)), lambda x: softmax(x, F64)
    )


def flushed(x):
    return np.where(np.abs(x) < np.finfo(F32).smallest_normal, F32(0), x)


def test_any_order_of_a_sum_is_accepted_with_fused_or_flushed_terms_and_an_early_addend():
    reference = Reference(
        program(
            "A[20, 300] B[24, 300] Bias[24] Y[20, 24]",
            "Total[20, 24]",
            ("dot", "i=20, j=24, k=300R", "Total[i, j] += A[i, k] * B[j, k]", "Total[i, j] = 0.0"),
            ("add", "i=20, j=24", "Y[i, j] = Total[i, j] + Bias[j] * 1000.0"),
        )
    )
    for compute in (
        lambda a, b, bias: in_order(a[:, None] * b) + bias * 1000,
        lambda a, b, bias: in_order((a[:, None] * b)[..., ::-1], bias * 1000),
        lambda a, b, bias: flushed(a[:, None] * b).sum(-1) + flushed(bias * 1000),
        lambda a, b, bias: (a[:, None].astype(F64) * b).sum(-1).astype(F32) + bias * 1000,
    ):
        assert mismatch(reference, compute) is None


def test_flushing_is_a_fault_only_in_a_kernel_that_must_keep_subnormals():
    reference = Reference(each("A[200] Y[200]", "Y[i] = A[i] * 0.125"))
    assert mismatch(reference, lambda a: a / 8, keeps_subnormals=True) is None
    assert mismatch(reference, lambda a: flushed(a / 8)) is None
    assert mismatch(reference, lambda a: flushed(a / 8), keeps_subnormals=True)


def test_an_fma_must_round_once():
    source = each("A[200] B[200] Y[200]", "Y[i] = T.fma(A[i], B[i], T.float32(-1) * (A[i] * B[i]))")
    reference = Reference(source)
    assert mismatch(reference, lambda a, b: a.astype(F64) * b - a * b) is None
    assert mismatch(reference, lambda a, b: a * b - a * b)


@pytest.mark.parametrize("target", ["cpu", "vulkan"])
def test_the_error_of_an_operand_passes_through_an_fma(target):
    source = each("A[200] B[200] Y[200]", "Y[i] = T.fma(T.exp(A[i]), B[i], T.sin(B[i]))")
    assert tw.compile(source, target).is_checked


def test_the_sign_of_a_zero_maximum_is_free():
    reference = Reference(each("A[200] B[200] Y[200]", "Y[i] = 1.0 / T.max(A[i], B[i])"))
    for zero in (F32(0), -F32(0)):
        assert (
            mismatch(reference, lambda a, b, z=zero: 1 / np.where((m := np.maximum(a, b)), m, z))
            is None
        )


def test_a_long_sum_of_equal_numbers_may_drift():
    x = np.full((2, 100_000), 0.1, F32)
    total = program(
        "X[2, 100000] Y[2]", "", ("sum", "i=2, k=100000R", "Y[i] += X[i, k]", "Y[i] = 0.0")
    )
    assert mismatch(Reference(total, [x]), in_order) is None


def test_a_deep_chain_of_sums_is_still_checked_closely():
    layers = [
        (
            f"layer{n}",
            "i=8, j=32, k=32R",
            f"H{n + 1}[i, j] += H{n}[i, k] * W[k, j]",
            f"H{n + 1}[i, j] = 0.0",
        )
        for n in range(16)
    ]
    hidden = " ".join(f"H{n}[8, 32]" for n in range(1, 16))
    reference = Reference(program("H0[8, 32] W[32, 32] H16[8, 32]", hidden, *layers))
    right = np.linalg.multi_dot([reference.inputs["H0"], *[reference.inputs["W"]] * 16])
    assert reference.compare({"H16": right}) is None
    assert reference.compare({"H16": right * F32(1.01)})


SYMBOLIC = """
@T.prim_func
def main(x: T.handle, y: T.handle):
    n = T.int32()
    X = T.match_buffer(x, (n,), "float32")
    Y = T.match_buffer(y, (SIZE,), "float32")
    for i in range(SIZE):
        Y[i] = X[INDEX] * 2.0
"""


@pytest.mark.parametrize("size", [0, 1, 32])
def test_a_symbolic_program_is_tried_at_several_sizes(size):
    def doubled(x):
        if len(x) == size:
            raise tw.TargetError("no")
        return x * 2

    reference = Reference(tw.parse(SYMBOLIC.replace("SIZE", "n").replace("INDEX", "i")))
    assert mismatch(reference, doubled) == f"at n={size}, the call failed: no"


@pytest.mark.parametrize(
    ("size", "index", "function"),
    [("n - 50", "i + 50", lambda x: x[50:] * 2), ("n", "5", lambda x: x[5:6].sum() * 2)],
)
def test_sizes_that_a_program_is_not_valid_for_are_skipped(size, index, function):
    reference = Reference(tw.parse(SYMBOLIC.replace("SIZE", size).replace("INDEX", index)))
    assert mismatch(reference, function) is None
    assert mismatch(reference, lambda x: function(x) + 1)


@pytest.mark.parametrize(
    "loop",
    [
        "while Y[0] != -1:\n        Y[0] = Next[Y[0]]",
        "for k in range(Next[0] * Next[0] + 2000000000):\n        Y[0] = Y[0] * 3 + k",
    ],
)
def test_a_loop_that_does_not_end_on_random_data_asks_for_inputs(loop):
    header = 'def main(Next: T.Buffer((50,), "int32"), Y: T.Buffer((1,), "int32")):'
    with pytest.raises(tw.ProgramError, match=r"still in one loop .* Pass inputs="):
        Reference(tw.parse(f"@T.prim_func\n{header}\n    Y[0] = 0\n    {loop}"))


def test_random_offsets_stay_inside_their_buffers():
    window = tw.parse("""
@T.prim_func
def main(X: T.Buffer((9,), "float32"), At: T.Buffer((30,), "int32"), start: T.int32, Y: T.Buffer((30, 8), "float32")):
    for i, j in T.grid(30, 8):
        Y[i, j] = X[start + At[i] + j]
""")  # noqa: E501
    assert mismatch(Reference(window), lambda x, at, s: x[s + at[:, None] + np.arange(8)]) is None


def test_a_buffer_of_the_highest_rank_takes_no_more_memory_than_any_other():
    shape, at = (2,) * 10 + (1,) * 38, ", ".join(f"i{n}" for n in range(48))
    reference = Reference(
        tw.parse(f"""
@T.prim_func
def main(A: T.Buffer({shape}, "float32"), B: T.Buffer({shape}, "float32")):
    for {at} in T.grid{shape}:
        B[{at}] = A[{at}] + 1.0
""")
    )
    assert mismatch(pickle.loads(pickle.dumps(reference)), lambda a: a + 1) is None


@pytest.mark.parametrize("seed", range(20))
def test_the_reference_computes_what_numpy_does(seed):
    drawn = random_program(seed)
    parsed = tw.parse(drawn.text)
    evaluator = Evaluator(Nests(parsed.func), ())

    def kernel(*values):
        pairs = list(zip(parsed.arguments, values, strict=True))
        arrays = {a.name: np.asarray(value, numpy_type(a.dtype)) for a, value in pairs}
        sizes = solve_sizes(parsed.arguments, {name: x.shape for name, x in arrays.items()}, {})
        inputs = {a.name: arrays[a.name] for a, _ in pairs if a.role != "output"}
        try:
            results = evaluator.run(inputs, sizes, Effort(ALL_TERMS, max_work=1000)).values
        except BadDataError as error:
            raise tw.TargetError(f"an index into one of {list(arrays)}") from error
        for name, result in results.items():
            arrays[name][...] = result

    assert judging.fault_in_kernel(drawn, kernel, seed, "cpu") is None
