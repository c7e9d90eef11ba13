"""The element types that programs may use."""

from importlib import import_module
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

SUPPORTED = (
    *("float16", "bfloat16", "float32", "float64"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "bool"),
)


def numpy_type(dtype: str) -> np.dtype:
    # ml_dtypes is imported on first use, because exported kernels must run with NumPy alone.
    return np.dtype(import_module("ml_dtypes").bfloat16 if dtype == "bfloat16" else dtype)


def float_limits(dtype: str) -> "np.finfo[np.floating]":
    """Returns the ``finfo`` of a float type, bfloat16 included."""
    return (import_module("ml_dtypes") if dtype == "bfloat16" else np).finfo(numpy_type(dtype))


def roundoff(dtype: str) -> float:
    """The largest relative error of one rounding to a float type."""
    return float(float_limits(dtype).eps) / 2
