"""What a kernel accepts as an argument, on any target: tensors, scalars and symbolic sizes."""

import gc
import math
import pickle
import weakref
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import tvm

import tilewright as tw
from tilewright.programs.dlpack import view_of
from tilewright.programs.dtypes import SUPPORTED, numpy_type
from tilewright.programs.signature import Argument
from tilewright.targets.runtime.kernel import Kernel

VECTORS = """
@T.prim_func
def main(x: T.handle, y: T.handle, z: T.handle):
    n, m = T.int32(), T.int32()
    X, Y = T.match_buffer(x, (n,), "int8"), T.match_buffer(y, (m,), "int8")
    Z = T.match_buffer(z, (n + m,), "int8")
    for i in range(n):
        Z[i] = X[i]
"""
N, M, N_PLUS_M = (argument.shape[0] for argument in tw.parse(VECTORS).arguments)


class Recorder(Kernel):
    """Checks its arguments as a target's kernel does, and keeps what it would run on."""

    def __init__(self, *arguments):
        super().__init__("recorder", [Argument(*argument) for argument in arguments])

    def _run(self, values, sizes):
        self.sizes = sizes
        self.values = [
            self._checked_scalar(n, v) if a.role == "scalar" else self._checked_array(n, v, sizes)
            for n, (a, v) in enumerate(zip(self.arguments, values, strict=True))
        ]


class Foreign:
    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__


class Unversioned:
    def __init__(self, array):
        self.__dlpack__ = lambda: array.__dlpack__()


@pytest.mark.parametrize("dtype", SUPPORTED)
def test_a_tensor_of_any_type_is_shared(dtype):
    values = np.arange(6).reshape(2, 3).astype(numpy_type(dtype))
    tensor = tvm.runtime.tensor(values)
    view = view_of(tensor, "it")
    assert view.dtype == values.dtype
    assert view.tolist() == values.tolist()
    view[0, 0] = 1
    assert tensor.numpy()[0, 0] == 1


@pytest.mark.parametrize("index", [np.s_[::-1, 1::2], np.s_[:0], np.s_[1, 2, ...]])
def test_a_view_keeps_its_strides_and_its_memory(index):
    array = np.arange(12.0).reshape(3, 4)[index]
    view, expected, watcher = view_of(Foreign(array), "it"), array.copy(), weakref.ref(array)
    del array
    gc.collect()
    assert watcher() is not None
    np.testing.assert_array_equal(view, expected, strict=True)
    del view
    assert watcher() is None


def test_a_tensor_is_written_only_if_its_producer_allows_it():
    kernel, array = Recorder(("Y", (3,), "float64", "inout")), np.ones(3)
    assert view_of(Unversioned(array), "it").tolist() == [1, 1, 1]
    for tensor in (Unversioned(array), Foreign(np.broadcast_to(array, 3))):
        with pytest.raises(tw.TargetError, match="Y is written, but the array is read-only"):
            kernel(tensor)
    with pytest.raises(tw.TargetError, match="Y cannot be shared through DLPack"):
        kernel(Foreign(np.array(["text"])))


@pytest.mark.parametrize(
    ("dtype", "given", "expected"),
    [
        ("int8", np.array(-128), -128),
        ("int32", np.True_, 1),
        ("int64", Foreign(np.array(7)), 7),
        ("uint64", np.uint64(2**64 - 1), 2**64 - 1),
        ("bool", np.array(True), True),
        ("float16", 0.1, float(np.float16(0.1))),
        ("bfloat16", 2**70, 2.0**70),
        ("bfloat16", Fraction(1, 4), 0.25),
        ("float32", ml_dtypes.bfloat16(1.5), 1.5),
        ("float32", -math.inf, -math.inf),
        ("float64", np.array(np.nan, "float32"), math.nan),
    ],
)
def test_scalars_in_any_form(dtype, given, expected):
    (kernel := Recorder(("s", (), dtype, "scalar")))(given)
    assert repr(kernel.values) == repr([expected])


@pytest.mark.parametrize(
    ("dtype", "given"),
    [("int8", 128), ("uint8", np.int8(-1)), ("int32", 1.0), ("int32", math.nan), ("bool", 2)]
    + [("float32", x) for x in (1j, "1", None, np.ones(1), np.timedelta64(1, "s"))]
    + [pytest.param(dtype, 10**5000, id=dtype) for dtype in ("int64", "float64")],
)
def test_a_scalar_that_does_not_fit_is_named(dtype, given):
    with pytest.raises(tw.TargetError, match=r"argument s (must be a number|is too large)"):
        Recorder(("s", (), dtype, "scalar"))(given)


def test_sizes_may_be_zero_but_not_past_the_limit():
    vectors = ("X", (N,), "int8", "input"), ("Y", (M,), "int8", "input")
    outer, long = Recorder(*vectors, ("Z", (N, M), "int8", "output")), np.empty(1 << 20, "int8")
    assert outer(long[:0], long[:3]).shape == (0, 3)
    with pytest.raises(tw.TargetError, match=r"Z has the shape \(1048576, 1048576\), and the lim"):
        outer(long, long)
    with pytest.raises(tw.TargetError, match=r"X has the shape \(0, 4294967296\), and the limit"):
        Recorder(("X", (N, M), "int8", "input"))(np.empty((0, 1 << 32), "int8"))
    with pytest.raises(tw.TargetError, match=r"Y: the inputs give it the shape \(-1,\)"):
        Recorder(("n", (), "int32", "scalar"), ("Y", (N,), "int8", "output"))(-1)


def test_a_size_may_follow_from_a_later_argument():
    kernel = Recorder(("X", (N_PLUS_M,), "float64", "input"), ("Y", (N,), "float64", "input"))
    kernel.bind(X=np.ones(5))(np.ones(2))
    assert kernel.sizes == {"n": 2, "m": 3}
    with pytest.raises(tw.TargetError, match="do not determine"):
        Recorder(("X", (N_PLUS_M,), "float64", "input"))(np.ones(5))


def test_a_bound_kernel_pickles():
    kernel = Recorder(("W", (9000,), "float64", "input"), ("s", (), "int32", "scalar"))
    kernel.is_checked, kernel.origin = True, "tuned"
    copy = pickle.loads(pickle.dumps(kernel.bind(W=np.arange(9000.0))))
    copy(3)
    weights, scalar = copy._kernel.values
    assert (copy.is_checked, copy.origin, scalar) == (True, "tuned", 3)
    assert (weights.ctypes.data % 64, weights.tolist()) == (0, list(range(9000)))
