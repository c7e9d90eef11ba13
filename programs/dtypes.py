"""The element types that programs may use."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

SUPPORTED = (
    *("float16", "bfloat16", "float32", "float64"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "bool"),
)


def _ml_dtypes() -> Any:
    """Imported late, since exported kernels run where there is NumPy alone."""
    import ml_dtypes

    return ml_dtypes


def numpy_type(dtype: str) -> np.dtype[Any]:
    return np.dtype(_ml_dtypes().bfloat16 if dtype == "bfloat16" else dtype)


def float_limits(dtype: str) -> Any:
    return _ml_dtypes().finfo(numpy_type(dtype))


def roundoff(dtype: str) -> float:
    """The largest relative error of one rounding to a float type."""
    return float(float_limits(dtype).eps) / 2
