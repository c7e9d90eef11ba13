"""Viewing another library's tensor as a NumPy array. Importing this module does not import TVM.

``np.from_dlpack`` does not serve: it refuses bfloat16, its views are all read-only before NumPy
2.2.5, and so are those of PyTorch before 2.9. The structures here are those of DLPack 1.
"""

import ctypes
import sys
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from .dtypes import Array, numpy_type
from .errors import Error, TargetError, last_line

Tensor: TypeAlias = Any
"""An object of any library that has ``__dlpack__``."""

_VERSION = (1, 0)
_HOST_DEVICES = (1, 3, 11, 13)
"""The CPU, and the pinned or managed memory of CUDA and ROCm."""
_TYPE_NAMES = {0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 5: "complex{}", 6: "bool"}
_READ_ONLY, _IS_COPY = 1, 2

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


@cache
def _element_type(code: int, bits: int, lanes: int) -> np.dtype[np.generic]:
    if code not in _TYPE_NAMES or lanes != 1:
        raise BufferError(f"its type (code {code}, {lanes} lanes of {bits} bits) is not supported")
    return numpy_type(_TYPE_NAMES[code].format(bits))


class _SharedMemory:
    """The base of a view. It holds the capsule, whose destructor releases the producer's memory."""

    def __init__(self, capsule: object, is_known_mutable: bool) -> None:
        self._capsule, name = capsule, _capsule_name(capsule)
        if name == b"dltensor_versioned":
            managed = _DLManagedTensorVersioned.from_address(_capsule_pointer(capsule, name))
            if managed.major != _VERSION[0]:
                raise BufferError(f"it uses version {managed.major}")
            tensor, is_writable = managed.tensor, not managed.flags & (_READ_ONLY | _IS_COPY)
        else:
            # The older protocol has no flags, and libraries of immutable arrays use it too.
            tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
            is_writable = is_known_mutable
        if tensor.device_type not in _HOST_DEVICES:
            raise BufferError("it is not in the CPU's memory")
        self.dtype = _element_type(tensor.code, tensor.bits, tensor.lanes)
        shape, size = tuple(tensor.shape[: tensor.ndim]), self.dtype.itemsize
        if not tensor.data and 0 not in shape:
            raise BufferError("it has no memory")
        strides = tensor.strides[: tensor.ndim] if tensor.strides else ()
        self.__array_interface__ = {
            "version": 3,
            # This notation has no bfloat16, and NumPy 2.1 crashes on raw bytes.
            "typestr": "<u2" if self.dtype.kind == "V" else self.dtype.str,
            "shape": shape,
            "strides": tuple([stride * size for stride in strides]) or None,
            # An empty tensor may have a null pointer, which NumPy refuses.
            "data": (tensor.data + tensor.byte_offset or id(self), not is_writable),
        }


def _capsule_of(tensor: Tensor) -> object:
    try:
        return tensor.__dlpack__(max_version=_VERSION)
    except TypeError:
        # This is how the protocol tells a producer that predates its versions.
        return tensor.__dlpack__()


def is_foreign_tensor(value: object) -> bool:
    """Whether a value is a DLPack tensor other than a NumPy array or scalar."""
    return hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray | np.generic)


def view_of(tensor: Tensor, what: str, kind: type[Error] = TargetError) -> Array:
    """Returns a DLPack tensor as a NumPy array, which is writable if the producer allows that.

    Nothing is copied. A failure is an error of class ``kind`` whose subject is ``what``.
    """
    is_torch = isinstance(tensor, getattr(sys.modules.get("torch"), "Tensor", ()))
    if is_torch and (tensor.is_neg() or tensor.is_conj()):
        # PyTorch applies these signs when it reads the memory, and DLPack does not carry them.
        method = "resolve_neg" if tensor.is_neg() else "resolve_conj"
        raise kind(f"{what} is a view whose memory lacks its sign. Call .{method}() on it.")
    try:
        memory = _SharedMemory(_capsule_of(tensor), is_torch)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        cause = last_line(error).rstrip(".")
        raise kind(f"{what} cannot be shared through DLPack: {cause}.") from None
    return np.asarray(memory).view(memory.dtype)
