"""The element types that programs may use."""

from typing import Any

import ml_dtypes
import numpy as np

SUPPORTED = (
    *("float16", "bfloat16", "float32", "float64"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "bool"),
)


def numpy_type(dtype: str) -> np.dtype[Any]:
    return np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)


def float_limits(dtype: str) -> Any:
    return ml_dtypes.finfo(numpy_type(dtype))


def roundoff(dtype: str) -> float:
    """The largest relative error of one rounding to a float type."""
    return float(float_limits(dtype).eps) / 2
