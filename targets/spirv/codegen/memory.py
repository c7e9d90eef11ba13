"""A flat buffer in one of Vulkan's storage classes, with its loads and stores."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.programs.dtypes import numpy_type

from .module import Module
from .opcodes import NON_PRIVATE_POINTER, Capability, Decoration, Glsl, Op, Storage
from .values import Value, register_type

LANES = 4
_STORED = {"bfloat16": "uint16", "bool": "uint8"}
_ACCESS = {1: Capability.StorageBuffer8BitAccess, 2: Capability.StorageBuffer16BitAccess}
_NEAREST_EVEN = 0


@dataclass(frozen=True)
class Index:
    """A sum of multiples of 32-bit values, by their ids, and a constant."""

    terms: tuple[tuple[int, int], ...]
    offset: int

    @property
    def is_aligned(self) -> bool:
        """Whether its place in a vector is a constant."""
        return all(factor % LANES == 0 for _, factor in self.terms)

    @property
    def vector(self) -> "Index":
        return Index(tuple((id, f // LANES) for id, f in self.terms), self.offset // LANES)

    def value(self, module: Module) -> Value:
        if not self.terms:
            return Value(module, module.constant(self.offset), "int32")
        if (total := module.known.get(self.terms)) is None:
            values = [Value(module, id, "int32") for id, _ in self.terms]
            parts = [v if f == 1 else v * f for v, (_, f) in zip(values, self.terms, strict=True)]
            total = module.known[self.terms] = sum(parts[1:], parts[0])
        return total + self.offset if self.offset else total


class Cells:
    """A private buffer that only constants index. Each cell is a variable, and so a register."""

    def __init__(self, module: Module, dtype: str) -> None:
        self._module, self._dtype = module, dtype
        self._type = module.scalar(register_type(dtype))
        self._variables: dict[int, int] = {}

    def _variable(self, index: Index) -> int:
        if index.offset not in self._variables:
            self._variables[index.offset] = self._module.variable(Storage.Function, self._type)
        return self._variables[index.offset]

    def forget(self) -> None:
        """Nothing is remembered of its contents."""

    def load(self, index: Index, whole_vector: bool, clamps: bool) -> Value:
        loaded = self._module.result(Op.Load, self._type, self._variable(index))
        return Value(self._module, loaded, self._dtype)

    def store(self, index: Index, values: Sequence[Value]) -> None:
        self._module.emit(Op.Store, self._variable(index), values[0].rounded().id)


class Array:
    def __init__(
        self, module: Module, dtype: str, size: int, space: str, in_vectors: bool, binding: int = 0
    ) -> None:
        self._module, self._dtype, self._space = module, dtype, space
        self.in_vectors = in_vectors or space == "uniform"
        self._length = -(-size // LANES) if self.in_vectors else size
        self._is_bound, self._epoch = space in ("storage", "uniform"), 0
        self._held = "uint32" if dtype == "bool" else register_type(dtype)
        self.stored = _STORED.get(dtype, dtype) if self._is_bound else self._held
        self._scalar, itemsize = module.scalar(self.stored), numpy_type(self.stored).itemsize
        self._element = module.vector(self.stored, LANES) if self.in_vectors else self._scalar
        shape = Op.TypeArray, self._element, module.constant(self._length)
        if not self._is_bound:
            self._class = Storage.Workgroup if space == "workgroup" else Storage.Function
            self._variable = module.variable(self._class, module.type(*shape))
            return
        if itemsize in _ACCESS:
            module.capabilities.add(_ACCESS[itemsize])
        is_legacy = space == "storage" and module.version < (1, 3)
        self._class = Storage.Uniform if space == "uniform" or is_legacy else Storage.StorageBuffer
        elements = module.new_type(*shape)
        self._block = module.new_type(Op.TypeStruct, elements)
        self._variable = module.variable(self._class, self._block)
        module.decorate(
            elements, Decoration.ArrayStride, itemsize * (LANES if self.in_vectors else 1)
        )
        module.decorate(self._block, Decoration.BufferBlock if is_legacy else Decoration.Block)
        module.decorate_member(self._block, Decoration.Offset, 0)
        module.decorate(self._variable, Decoration.DescriptorSet, 0)
        module.decorate(self._variable, Decoration.Binding, binding)

    def decorate(self, decoration: int) -> None:
        self._module.decorate_member(self._block, decoration)

    def forget(self) -> None:
        """Its contents may have changed, so earlier loads no longer serve."""
        self._epoch += 1

    @property
    def access(self) -> tuple[int, ...]:
        """Under Vulkan's memory model, barriers order only accesses that are marked."""
        is_modelled = Capability.VulkanMemoryModel in self._module.capabilities
        return (NON_PRIVATE_POINTER,) * (is_modelled and self._space in ("storage", "workgroup"))

    def pointer(self, index: Index, whole_vector: bool = False, clamps: bool = False) -> int:
        module, lane = self._module, []
        if not self.in_vectors:
            at = index.value(module)
        elif index.is_aligned:
            at, lane = index.vector.value(module), [module.constant(index.offset % LANES)]
        else:
            at, lane = index.value(module) >> 2, [(index.value(module) & (LANES - 1)).id]
        if clamps:
            at = at.glsl(Glsl.UMin, self._length - 1)
        path = [*[module.constant(0)] * self._is_bound, at.id, *([] if whole_vector else lane)]
        kind = module.pointer(self._class, self._element if whole_vector else self._scalar)
        return module.pure(Op.AccessChain, kind, self._variable, *path)

    def _converted(self, id: int, dtype: str, lanes: int) -> int:
        if self.stored == self._held:
            return id
        module = self._module
        op = {"f": Op.FConvert, "i": Op.SConvert, "u": Op.UConvert}[dtype[0]]
        made = module.result(
            op, module.vector(dtype, lanes) if lanes > 1 else module.scalar(dtype), id
        )
        if dtype == "float16":
            module.decorate(made, Decoration.FPRoundingMode, _NEAREST_EVEN)
        return made

    @property
    def _wide(self) -> str:
        return register_type(self.stored)

    def load(self, index: Index, whole_vector: bool, clamps: bool) -> Value:
        module = self._module
        key = (
            self._variable,
            self._epoch,
            index.vector if whole_vector else index,
            whole_vector,
            clamps,
        )
        if (loaded := module.known.get(key)) is None:
            pointer = self.pointer(index, whole_vector, clamps)
            kind = self._element if whole_vector else self._scalar
            loaded = module.result(Op.Load, kind, pointer, *self.access)
            loaded = module.known[key] = self._converted(
                loaded, self._wide, LANES if whole_vector else 1
            )
        if whole_vector:
            loaded = module.pure(
                Op.CompositeExtract, module.scalar(self._wide), loaded, index.offset % LANES
            )
        value = Value(module, loaded, self._wide)
        if self.stored == "uint16" and self._dtype == "bfloat16":
            return value.as_bits_of("bfloat16")
        return value.cast("bool") if self._dtype == "bool" else value.relabelled(self._dtype)

    def _prepared(self, value: Value) -> int:
        if self._dtype == "bool":
            return value.cast("uint32").id
        if not self._is_bound:
            return value.rounded().id
        return (value.bits() if self._dtype == "bfloat16" else value).id

    def store(self, index: Index, values: Sequence[Value]) -> None:
        """Store one value, or the four of an aligned vector."""
        module, ids = self._module, list(map(self._prepared, values))
        whole = ids[0]
        if len(ids) > 1:
            whole = module.pure(Op.CompositeConstruct, module.vector(self._wide, LANES), *ids)
        pointer = self.pointer(index, whole_vector=len(ids) > 1)
        module.emit(Op.Store, pointer, self._converted(whole, self.stored, len(ids)), *self.access)
        self.forget()
