"""Reading an ONNX file and its external data, which must lie in the model's own folder."""

import math
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from ...dtypes import Array
from ...errors import ProgramError
from ...files import cause_of
from ..graphs.graph import checked_type

_MAX_FILE_BYTES = 2**31
"""Protocol buffers' own limit. A larger model keeps its weights in external data."""


def read_model(path: Path) -> onnx.ModelProto:
    try:
        if not path.is_file() and path.exists():
            raise ProgramError(f"{path} is not a file.")
        if (size := path.stat().st_size) > _MAX_FILE_BYTES:
            raise ProgramError(f"{path} has {size:,} bytes; the limit is {_MAX_FILE_BYTES:,}.")
        model = onnx.load_model_from_string(path.read_bytes())
    except OSError as error:
        raise ProgramError(f"{path} cannot be read: {cause_of(error)}.") from None
    except DecodeError:
        raise ProgramError(f"{path} is not an ONNX model, or is damaged.") from None
    if not model.graph.output:
        raise ProgramError(f"{path} is not an ONNX model, or has no outputs.")
    return model


def type_named(code: int) -> str:
    """Returns the name of one of ONNX's element types, if programs have that type."""
    known = code in onnx.helper.get_all_tensor_dtypes()
    return checked_type(
        str(onnx.helper.tensor_dtype_to_np_dtype(code)) if known else f"number {code}"
    )


def _data_file(model: Path, location: str) -> Path:
    """A cache may keep a model and its data as links to files that lie side by side elsewhere."""
    if (
        "\0" not in location
        and not Path(location).is_absolute()
        and ".." not in Path(location).parts
    ):
        file = (model.parent / location).resolve()
        if file.is_relative_to(model.parent.resolve()) or file.parent == model.resolve().parent:
            return file
    raise ProgramError(f"{model} names the data file {location!r}, which is outside its folder.")


def array_in(tensor: onnx.TensorProto, model: Path) -> Array:
    """Returns the values of an initializer or of an attribute."""
    dtype = (
        onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        if type_named(tensor.data_type)
        else None
    )
    try:
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return np.asarray(onnx.numpy_helper.to_array(tensor))
        fields = {entry.key: entry.value for entry in tensor.external_data}
        file, count = _data_file(model, fields.get("location", "")), math.prod(tensor.dims)
        if not file.is_file():
            raise ProgramError(
                f"{model} needs the data file {fields.get('location')!r}, which is not there."
            )
        if (offset := int(fields.get("offset", 0))) + count * np.dtype(
            dtype
        ).itemsize > file.stat().st_size:
            raise ProgramError(f"{file} is too short to hold {tensor.name!r} of {model}.")
        return np.fromfile(file, dtype, count, offset=offset).reshape(tensor.dims)
    except (OSError, ValueError) as error:
        raise ProgramError(
            f"{model}: the tensor {tensor.name!r} cannot be read: {error}."
        ) from None
