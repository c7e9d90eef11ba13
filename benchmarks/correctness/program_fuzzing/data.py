"""The element types, and the data that is most likely to expose a fault in each."""

import ml_dtypes
import numpy as np

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
DTYPES = (*FLOATS, *INTEGERS, "bool")
KINDS = ("tame", "sprinkled", "special", "any bits", "ties")


def storage_type(dtype: str) -> np.dtype:
    return np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)


def register_type(dtype: str) -> np.dtype:
    """The type in which arithmetic runs: 16-bit floats are computed in float32."""
    return np.dtype("float32" if dtype.endswith("float16") else dtype)


def special_values(dtype: str) -> np.ndarray:
    if dtype == "bool":
        return np.array([False, True])
    if dtype in INTEGERS:
        low, high, bits = np.iinfo(dtype).min, np.iinfo(dtype).max, np.iinfo(dtype).bits
        values = [0, 0, 1, 2, 7, bits - 1, bits, high, high - 1, high // 2 + 1, low, low + 1]
        return np.array(values + [-1, -1, -7] * (low < 0), dtype)
    limits = ml_dtypes.finfo(storage_type(dtype))
    huge, tiny, eps = float(limits.max), float(limits.smallest_normal), float(limits.eps)
    sizes = [0, 1, 0.5, 2.5, 0.1, 1 + eps, 1 / eps, huge, huge**0.5, tiny, tiny / 4, 1e30, np.inf]
    sizes += [65519.999, 2**31, 2**63, 255.5]
    return np.array([np.nan, np.nan, *sizes, *np.negative(sizes)]).astype(storage_type(dtype))


def random_array(rng: np.random.Generator, shape: tuple[int, ...], dtype: str, kind: str):
    stored = storage_type(dtype)
    special = rng.choice(special_values(dtype), shape)
    if dtype == "bool" or kind == "special":
        return np.asarray(special)
    if kind == "any bits":
        return rng.integers(0, 256, (*shape, stored.itemsize), "uint8").view(stored).reshape(shape)
    if kind == "ties":
        return np.asarray(rng.integers(-2, 3, shape)).astype(stored)
    tame = np.asarray(rng.normal(0, 3 if dtype in FLOATS else 40, shape))
    tame = tame.astype("int64" if dtype in INTEGERS else "float64").astype(stored)
    return np.where(rng.random(shape) < 0.1, special, tame) if kind == "sprinkled" else tame
