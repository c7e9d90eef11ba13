"""Declaring flat buffers in Vulkan's storage classes, and emitting their loads and stores."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tilewright.programs.dtypes import numpy_type

from .conversions import as_rounded, from_bits, rounded, to_bits
from .module import ModuleBuilder
from .opcodes import (
    NON_PRIVATE_POINTER,
    STORAGE_CLASS_EXTENSION,
    Capability,
    Decoration,
    Glsl,
    Op,
    Scope,
    StorageClass,
)
from .values import Value, component, register_type

LANES = 4
"""The number of elements in a vector, as in ``vec4``."""
_STORED_TYPES = {"bfloat16": "uint16", "bool": "uint8"}
"""How the types that SPIR-V cannot store are kept in a buffer that the host binds."""
_NARROW_ACCESS = {1: Capability.StorageBuffer8BitAccess, 2: Capability.StorageBuffer16BitAccess}
_NEAREST_EVEN = 0


@dataclass(frozen=True)
class Index:
    """An index at emission time: a sum of multiples of emitted values, plus a constant offset."""

    terms: tuple[tuple[int, int], ...]
    """The id of each 32-bit value, with its coefficient."""
    offset: int

    @property
    def is_aligned(self) -> bool:
        """Whether its lane within a vector is a constant."""
        return all(factor % LANES == 0 for _, factor in self.terms)

    @property
    def vector(self) -> "Index":
        """The index of the vector that holds the element. It is valid only for an aligned index."""
        return Index(tuple((id, f // LANES) for id, f in self.terms), self.offset // LANES)

    def value(self, module: ModuleBuilder) -> Value:
        """Emit the sum. Indices that differ only in their offsets share the rest of it."""
        if not self.terms:
            return Value(module, module.constant(self.offset), "int32")
        if self.terms not in module.available:
            values = [Value(module, id, "int32") for id, _ in self.terms]
            parts = [v if f == 1 else v * f for v, (_, f) in zip(values, self.terms, strict=True)]
            module.available[self.terms] = sum(parts[1:], parts[0]).id
        total = Value(module, module.available[self.terms], "int32")
        return total + self.offset if self.offset else total


class RegisterBuffer:
    """A private buffer whose indices are all constants.

    Each element is a variable of its own, which the driver can keep in a register.
    """

    def __init__(self, module: ModuleBuilder, dtype: str) -> None:
        self._module, self._dtype = module, dtype
        self._type = module.scalar(register_type(dtype))
        self._variables: dict[int, int] = defaultdict(
            lambda: module.variable(StorageClass.Function, self._type)
        )

    def forget_loads(self) -> None:
        """Do nothing, since no loads are remembered."""

    def load(self, index: Index, whole_vector: bool, clamps: bool) -> Value:
        loaded = self._module.result(Op.Load, self._type, self._variables[index.offset])
        return as_rounded(Value(self._module, loaded, self._dtype))

    def store(self, index: Index, values: Sequence[Value]) -> None:
        self._module.emit(Op.Store, self._variables[index.offset], rounded(values[0]).id)


class ArrayBuffer:
    """A buffer that is declared as a SPIR-V array, in any of the four memory spaces."""

    def __init__(
        self,
        module: ModuleBuilder,
        dtype: str,
        size: int | None,
        space: str,
        in_vectors: bool,
        binding: int = 0,
        offset: int | Value = 0,
        stays_narrow: bool = False,
    ) -> None:
        """``offset`` is where the elements start in the bound buffer, in bytes.

        Without a ``size``, the array reaches to the end of that buffer. With ``stays_narrow``,
        workgroup memory holds the elements in their own type, and not in that of a register.
        """
        self._module, self._dtype, self._space = module, dtype, space
        self.is_vectorized = in_vectors or space == "uniform"
        """Whether it is an array of vectors. Uniform arrays need strides of at least 16 bytes."""
        lanes = LANES if self.is_vectorized else 1
        # SPIR-V has no empty arrays.
        self._length = None if size is None else max(-(-size // lanes), 1)
        self._start: Value | None = None
        self._is_bound, self._version = space in ("storage", "uniform"), 0
        self._register_type = "uint32" if dtype == "bool" else register_type(dtype)
        self.stored_type = (
            _STORED_TYPES.get(dtype, dtype)
            if self._is_bound or stays_narrow
            else self._register_type
        )
        self._loaded_type = register_type(self.stored_type)
        self._scalar, itemsize = (
            module.scalar(self.stored_type),
            numpy_type(self.stored_type).itemsize,
        )
        self._element = (
            module.vector(self.stored_type, LANES) if self.is_vectorized else self._scalar
        )
        if isinstance(offset, Value):
            self._start = offset >> (itemsize * lanes).bit_length() - 1
            self._length, offset = None, 0
        declaration: tuple[int, ...] = Op.TypeRuntimeArray, self._element
        if self._length is not None:
            declaration = Op.TypeArray, self._element, module.constant(self._length)
        if not self._is_bound:
            self._storage_class = (
                StorageClass.Workgroup if space == "workgroup" else StorageClass.Function
            )
            self._variable = module.variable(self._storage_class, module.type(*declaration))
            return
        if itemsize in _NARROW_ACCESS:
            module.capabilities.add(_NARROW_ACCESS[itemsize])
        # Before SPIR-V 1.3, a storage buffer is a BufferBlock in the Uniform storage class.
        # Narrow elements would need a further feature there.
        is_legacy = space == "storage" and module.version < (1, 3) and itemsize >= 4
        if module.version < (1, 3) and itemsize < 4:
            module.extensions.add(STORAGE_CLASS_EXTENSION)
        self._storage_class = (
            StorageClass.Uniform if space == "uniform" or is_legacy else StorageClass.StorageBuffer
        )
        elements = module.new_type(*declaration)
        self._block = module.new_type(Op.TypeStruct, elements)
        self._variable = module.variable(self._storage_class, self._block)
        module.decorate(elements, Decoration.ArrayStride, itemsize * lanes)
        module.decorate(self._block, Decoration.BufferBlock if is_legacy else Decoration.Block)
        module.decorate_member(self._block, Decoration.Offset, offset)
        module.decorate(self._variable, Decoration.DescriptorSet, 0)
        module.decorate(self._variable, Decoration.Binding, binding)

    def decorate(self, decoration: int) -> None:
        self._module.decorate_member(self._block, decoration)

    def forget_loads(self) -> None:
        """Stop reusing earlier loads, because the contents may have changed."""
        self._version += 1

    @property
    def memory_operands(self) -> tuple[int, ...]:
        """The memory operands of an access. Vulkan's memory model orders only those so marked."""
        has_model = Capability.VulkanMemoryModel in self._module.capabilities
        return (NON_PRIVATE_POINTER,) * (has_model and self._space in ("storage", "workgroup"))

    def _last_index(self) -> Value | int:
        if self._length is not None:
            return self._length - 1
        length = self._module.pure(Op.ArrayLength, self._module.scalar("uint32"), self._variable, 0)
        return Value(self._module, length, "uint32").cast("int32") - 1

    def pointer(self, index: Index, whole_vector: bool = False, clamps: bool = False) -> int:
        """Return a pointer to an element, or to the whole vector that holds it."""
        module, lane = self._module, []
        if not self.is_vectorized:
            at = index.value(module)
        elif index.is_aligned:
            at, lane = index.vector.value(module), [module.constant(index.offset % LANES)]
        else:
            # Accesses that differ by whole vectors share the arithmetic on the rest.
            whole = tuple(term for term in index.terms if term[1] % LANES == 0)
            rest = Index(tuple(t for t in index.terms if t not in whole), index.offset % LANES)
            vectors = Index(whole, 0).vector.value(module) + (rest.value(module) >> 2)
            at, lane = vectors + index.offset // LANES, [(rest.value(module) & (LANES - 1)).id]
        if self._start is not None:
            at += self._start
        if clamps:
            at = at.glsl(Glsl.UMin, self._last_index())
        path = [*[module.constant(0)] * self._is_bound, at.id, *([] if whole_vector else lane)]
        type_id = module.pointer(
            self._storage_class, self._element if whole_vector else self._scalar
        )
        return module.pure(Op.AccessChain, type_id, self._variable, *path)

    def _convert(self, id: int, dtype: str, lanes: int) -> int:
        """Convert between the type in memory and the wider type of its register, either way."""
        if self.stored_type == self._register_type:
            return id
        module = self._module
        op = {"f": Op.FConvert, "i": Op.SConvert, "u": Op.UConvert}[dtype[0]]
        result = module.result(
            op, module.vector(dtype, lanes) if lanes > 1 else module.scalar(dtype), id
        )
        if dtype == "float16" and self._is_bound:
            module.decorate(result, Decoration.FPRoundingMode, _NEAREST_EVEN)
            # Otherwise a driver may cancel the rounding of a store against a later load.
            module.decorate(result, Decoration.NoContraction)
        return result

    def load(self, index: Index, whole_vector: bool, clamps: bool) -> Value:
        """Return one element, reusing an earlier load if nothing has been stored since.

        With ``whole_vector``, the vector around the element is loaded, and serves its neighbours
        too. With ``clamps``, an index that is out of bounds reads the array's last entry.
        """
        module, lanes = self._module, LANES if whole_vector else 1
        key = self._variable, self._version, index.vector if whole_vector else index, lanes, clamps
        if (loaded := module.available.get(key)) is None:
            pointer = self.pointer(index, whole_vector, clamps)
            type_id = self._element if whole_vector else self._scalar
            loaded = module.result(Op.Load, type_id, pointer, *self.memory_operands)
            loaded = module.available[key] = self._convert(loaded, self._loaded_type, lanes)
        if whole_vector:
            loaded = component(module, loaded, index.offset % LANES, self._loaded_type).id
        value = Value(module, loaded, self._loaded_type)
        if self.stored_type == "uint16" and self._dtype == "bfloat16":
            return from_bits(value, "bfloat16")
        return (
            value.cast("bool") if self._dtype == "bool" else as_rounded(value.bitcast(self._dtype))
        )

    @property
    def holds_words(self) -> bool:
        return self.is_vectorized and self.stored_type in ("int8", "uint8")

    def load_word(self, index: Index, clamps: bool) -> int:
        """Return the id of a uint32 with the four bytes that start at an aligned index."""
        module, key = self._module, (self._variable, self._version, index, "word", clamps)
        if key not in module.available:
            pointer = self.pointer(index, True, clamps)
            loaded = module.result(Op.Load, self._element, pointer, *self.memory_operands)
            module.available[key] = module.result(Op.Bitcast, module.scalar("uint32"), loaded)
        return module.available[key]

    def _encode(self, value: Value) -> int:
        """Return the id of a value in the form that is stored, but still at a register's width."""
        if self._dtype == "bool":
            return value.cast("uint32").id
        if not self._is_bound:
            return rounded(value).id
        return (to_bits(value) if self._dtype == "bfloat16" else value).id

    def store(self, index: Index, values: Sequence[Value]) -> None:
        """Store one value, or the four values of an aligned vector."""
        module, ids = self._module, list(map(self._encode, values))
        value = ids[0]
        if len(ids) > 1:
            value = module.pure(
                Op.CompositeConstruct, module.vector(self._loaded_type, LANES), *ids
            )
        pointer = self.pointer(index, whole_vector=len(ids) > 1)
        module.emit(
            Op.Store,
            pointer,
            self._convert(value, self.stored_type, len(ids)),
            *self.memory_operands,
        )
        self.forget_loads()


class StatusBuffer(ArrayBuffer):
    """The status of the bounds checks. Any invocation may set it, so its accesses are atomic."""

    def __init__(self, module: ModuleBuilder, binding: int, first_error: Value) -> None:
        self._first_error = first_error
        super().__init__(module, "int32", 1, "storage", False, binding)

    def _operands(self, index: Index) -> tuple[int, int, int]:
        """Return the pointer, the scope and the semantics, which order no other access."""
        # Under Vulkan's memory model, the scope of a whole device would need one more feature.
        scope = Scope.QueueFamily if self.memory_operands else Scope.Device
        return self.pointer(index), self._module.constant(scope), self._module.constant(0)

    def load(self, index: Index, whole_vector: bool, clamps: bool) -> Value:
        loaded = self._module.result(Op.AtomicLoad, self._scalar, *self._operands(index))
        return Value(self._module, loaded, "int32")

    def store(self, index: Index, values: Sequence[Value]) -> None:
        # The highest number wins, so the error does not depend on the order of the invocations.
        number = values[0] + self._first_error
        self._module.result(Op.AtomicSMax, self._scalar, *self._operands(index), number.id)


DeclaredBuffer: TypeAlias = RegisterBuffer | ArrayBuffer
