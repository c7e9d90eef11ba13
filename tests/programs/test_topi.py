"""TOPI's operators, and kernels in the style of LLM runtimes, against NumPy."""

import numpy as np
import pytest
from tvm import te, tirx, topi

import tilewright as tw

pytestmark = pytest.mark.filterwarnings("ignore:.*It runs in order")

RNG = np.random.default_rng(0)
X, UPDATES = (RNG.integers(-9, 9, (rows, 5)).astype("float32") for rows in (6, 4))
AT = RNG.integers(0, 6, (4, 5))


def load(operator, *arrays, rows=None):
    """Returns the program of a TOPI call. All its placeholders have the same, default name."""
    inputs = [
        te.placeholder(a.shape if rows is None else (rows, *a.shape[1:]), str(a.dtype))
        for a in arrays
    ]
    return tw.load(te.create_prim_func([*inputs, *operator(*inputs)]))


def assert_results(program, arrays, expected, target="cpu"):
    assert tw.parse(program.script()).arguments == program.arguments
    outputs = [np.zeros_like(array) for array in expected]
    tw.compile(program, target)(*arrays, *outputs)
    for output, wanted in zip(outputs, expected, strict=True):
        np.testing.assert_array_equal(output, wanted)


def scattered(ufunc, at, updates):
    result = X.copy()
    ufunc.at(result, at, updates)
    return result


@pytest.mark.parametrize("target", ["cpu", "vulkan"])
def test_scatters_apply_every_update(target):
    ufuncs = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}

    def scatters(x, at, updates, points, values):
        by_element = [topi.scatter_elements(x, at, updates, 0, name) for name in ufuncs]
        return [*by_element, topi.scatter_nd(x, points, values, "add")]

    arrays = X, AT, UPDATES, np.array([[1, 5, 1], [2, 0, 2]]), np.float32([1, 2, 4])
    expected = [scattered(ufunc, (AT, np.arange(5)), UPDATES) for ufunc in ufuncs.values()]
    expected.append(scattered(np.add, tuple(arrays[3]), arrays[4]))
    assert_results(load(scatters, *arrays), arrays, expected, target)


def test_gathers_and_searches():
    def operators(x, at, edges):
        return [
            topi.gather(x, 0, at),
            topi.take(x, at - 3, axis=0, mode="wrap"),
            topi.one_hot(at, tirx.const(1.0), tirx.const(0.0), 6, -1, "float32"),
            topi.searchsorted(edges, x, out_dtype="int64"),
            topi.nn.pad(x, [1, 0], [0, 2], 1.5),
        ]

    edges = np.float32([-4, 0, 0, 3])
    expected = [
        np.take_along_axis(X, AT, 0),
        X.take(AT - 3, 0, mode="wrap"),
        np.eye(6, dtype="float32")[AT],
        np.searchsorted(edges, X),
        np.pad(X, [(1, 0), (0, 2)], constant_values=1.5),
    ]
    assert_results(load(operators, X, AT, edges), (X, AT, edges), expected)


def test_reductions_and_scans_over_an_int64_size():
    def operators(x):
        return [topi.sum(x, 0), topi.argmax(x, 0), topi.cumsum(x, 1), topi.cumsum(x, 0)]

    expected = [X.sum(0), X.argmax(0), X.cumsum(1), X.cumsum(0)]
    assert_results(load(operators, X, rows=tirx.Var("n", "int64")), [X], expected)


def test_an_external_function_is_named():
    with pytest.raises(tw.ProgramError, match=r"external function tvm\.contrib\.sort\.sort"):
        load(lambda x: [topi.sort(x)], X)


def test_arguments_and_sizes_with_one_name_are_kept_apart():
    a, b = (te.placeholder((tirx.Var("n", "int32"),)) for _ in range(2))
    difference = te.compute((*a.shape, *b.shape), lambda i, j: a[i] - b[j])
    program = tw.load(te.create_prim_func([a, b, difference]))
    assert len({argument.name for argument in program.arguments}) == 3
    assert program.sizes == ["n", "n_1"]
    np.testing.assert_array_equal(tw.compile(program)(X[0], X[1, :3]), X[0, :, None] - X[1, :3])


@pytest.mark.parametrize("loop", ["T.parallel(64)", 'T.thread_binding(64, thread="threadIdx.x")'])
def test_a_declared_loop_that_may_race_runs_in_order(loop):
    text = f"""
        @T.prim_func
        def main(Logits: T.Buffer((4,), "int32"), Token: T.Buffer((64,), "int32")):
            for i in {loop}:
                Logits[Token[i]] = Logits[Token[i]] * 2 + i % 2
    """
    with pytest.warns(RuntimeWarning, match="loop i .* runs in order"):
        program = tw.parse(text)
    tokens, logits, expected = (
        np.arange(64, dtype="int32") // 16,
        np.zeros(4, "int32"),
        [0x5555] * 4,
    )
    tw.compile(program)(logits, tokens)
    assert logits.tolist() == expected


def test_an_output_is_filled_in_chunks_of_an_independent_count():
    program = tw.parse("""
        @T.prim_func
        def main(X: T.Buffer(("n",)), Gain: T.Buffer(("chunks",)), Y: T.Buffer(("n",))):
            for chunk, j in T.grid(chunks, 4):
                if chunk * 4 + j < n:
                    Y[chunk * 4 + j] = X[chunk * 4 + j] * Gain[chunk]
    """)
    x, gain = X.ravel()[:10], np.float32([2, 3, 5])
    assert_results(program, (x, gain), [x * gain.repeat(4)[:10]])
