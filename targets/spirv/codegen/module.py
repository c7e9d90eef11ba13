"""Assembling one SPIR-V compute module: ids, types, constants, blocks and the binary form."""

import itertools
import struct
from array import array
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np

from ..profile import MatrixShape
from .opcodes import EXTENSIONS, FEATURES, Capability, Decoration, Op, StorageClass

EmitCode: TypeAlias = Callable[[], None]
"""A closure that appends some instructions to a module each time that it is called."""

_MAGIC = 0x07230203
_GL_COMPUTE, _LOCAL_SIZE, _LOGICAL, _GLSL450, _VULKAN = 5, 17, 0, 1, 3
_INLINE = 1
_FLOAT_MODES = {Capability.SignedZeroInfNanPreserve: 4461, Capability.RoundingModeRTE: 4462}
"""The execution mode that goes with each capability of SPV_KHR_float_controls."""


def _string_words(text: str) -> tuple[int, ...]:
    """Return a literal string as SPIR-V stores it: in words, with a terminating zero."""
    count = len(text) // 4 + 1
    return struct.unpack(f"<{count}I", text.encode().ljust(4 * count, b"\0"))


def _instruction(op: int, *operands: int) -> list[int]:
    """Return an instruction's words. The first holds its length and its opcode."""
    return [(len(operands) + 1) << 16 | op, *operands]


class ModuleBuilder:
    """Collects the declarations and the code of a module with one entry point.

    The methods that declare or compute something return its id.
    """

    def __init__(self, version: tuple[int, int]) -> None:
        self.version = version
        self.capabilities = {Capability.Shader}
        self.extensions: set[str] = set()
        """Those that it needs beyond the extensions of its capabilities."""
        self.matrices: set[MatrixShape] = set()
        """The cooperative matrix products that it uses."""
        self.subroutines: dict[Hashable, int] = {}
        """The functions that have been defined, under keys of their callers' choice."""
        self._ids = itertools.count(1)
        self._decorations: list[int] = []
        self._decorated: set[tuple[int, tuple[int, ...]]] = set()
        self._globals: list[int] = []
        self._locals: list[int] = []
        self._code: list[int] = []
        self._functions: list[int] = []
        self._declared: dict[Hashable, int] = {}
        """The ids of the types, constants and built-ins, each of which is declared only once."""
        self._interface: list[int] = []
        """The variables that the entry point lists: its inputs, and from 1.4 on all globals."""
        self.available: dict[Hashable, int] = {}
        """The ids of the reusable results that dominate the current point, oldest first."""
        self._glsl = self.new_id()

    def new_id(self) -> int:
        return next(self._ids)

    def decorate(self, target: int, *decoration: int) -> None:
        if (target, decoration) not in self._decorated:
            self._decorated.add((target, decoration))
            self._decorations += _instruction(Op.Decorate, target, *decoration)

    def decorate_member(self, target: int, *decoration: int) -> None:
        """Decorate the first member of a struct. The structs emitted here have no others."""
        self._decorations += _instruction(Op.MemberDecorate, target, 0, *decoration)

    def new_type(self, op: int, *operands: int) -> int:
        """Declare a type that is distinct from all others, so that it can be decorated."""
        self._globals += _instruction(op, result := self.new_id(), *operands)
        return result

    def type(self, op: int, *operands: int) -> int:
        """Return a type, declaring it if this is its first use."""
        if (key := (op, operands)) not in self._declared:
            self._declared[key] = self.new_type(op, *operands)
        return self._declared[key]

    def scalar(self, dtype: str) -> int:
        """Return the type with a NumPy name.

        A 64-bit type adds its capability here. That of a narrow type depends on how the type is
        used, so the caller adds it.
        """
        if dtype not in self._declared:
            bits = 8 * np.dtype(dtype).itemsize
            if bits == 64:
                self.capabilities.add(Capability.Float64 if dtype[0] == "f" else Capability.Int64)
            declarations = {"b": (Op.TypeBool,), "f": (Op.TypeFloat, bits)}
            self._declared[dtype] = self.type(
                *declarations.get(dtype[0], (Op.TypeInt, bits, int(dtype[0] == "i")))
            )
        return self._declared[dtype]

    def vector(self, dtype: str, lanes: int) -> int:
        return self.type(Op.TypeVector, self.scalar(dtype), lanes)

    def pointer(self, storage: int, pointee: int) -> int:
        return self.type(Op.TypePointer, storage, pointee)

    def constant(self, value: float, dtype: str = "int32") -> int:
        # Floats are told apart by their hex form, because 0.0 == -0.0 and NaN != NaN.
        key = dtype, value if dtype[0] != "f" else float(value).hex()
        if key not in self._declared:
            op, words = (Op.ConstantTrue if value else Op.ConstantFalse), ()
            if dtype != "bool":
                size = np.dtype(dtype).itemsize
                number = value if dtype[0] == "f" else int(value) % 256**size
                with np.errstate(over="ignore"):
                    raw = np.array(number, dtype if dtype[0] == "f" else f"u{size}").tobytes()
                op, words = Op.Constant, struct.unpack(f"={size // 4}I", raw)
            type_id, self._declared[key] = self.scalar(dtype), self.new_id()
            self._globals += _instruction(op, type_id, self._declared[key], *words)
        return self._declared[key]

    def switch(self, number: int) -> int:
        """Return a boolean specialization constant, which is false unless the host sets it."""
        if (key := ("switch", number)) not in self._declared:
            type_id, self._declared[key] = self.scalar("bool"), self.new_id()
            self._globals += _instruction(Op.SpecConstantFalse, type_id, self._declared[key])
            self.decorate(self._declared[key], Decoration.SpecId, number)
        return self._declared[key]

    def variable(self, storage: int, pointee: int) -> int:
        type_id, result = self.pointer(storage, pointee), self.new_id()
        section = self._locals if storage == StorageClass.Function else self._globals
        section += _instruction(Op.Variable, type_id, result, storage)
        if storage == StorageClass.Input or (section is self._globals and self.version >= (1, 4)):
            self._interface.append(result)
        return result

    def built_in(self, which: int, type_id: int) -> int:
        """Return the value of a built-in input, such as the workgroup's id."""
        if ("built in", which) not in self._declared:
            self._declared["built in", which] = self.variable(StorageClass.Input, type_id)
            self.decorate(self._declared["built in", which], Decoration.BuiltIn, which)
        return self.pure(Op.Load, type_id, self._declared["built in", which])

    def emit(self, op: int, *operands: int) -> None:
        """Append an instruction that has no result."""
        self._code += _instruction(op, *operands)

    def result(self, op: int, type_id: int, *operands: int) -> int:
        """Append an instruction that has a result."""
        result = self.new_id()
        self._code += ((len(operands) + 3) << 16 | op, type_id, result, *operands)
        return result

    def pure(self, *instruction: int) -> int:
        """Return the result of an instruction with no side effects, reusing one that dominates."""
        result = self.available.get(instruction)
        if result is None:
            result = self.available[instruction] = self.result(*instruction)
        return result

    def glsl(self, op: int, type_id: int, *operands: int) -> int:
        """Return the result of an instruction from the extended set GLSL.std.450."""
        return self.pure(Op.ExtInst, type_id, self._glsl, op, *operands)

    @contextmanager
    def _block(self, label: int, successor: int) -> Iterator[None]:
        """Emit a block that branches to its successor. Its results are not reused after it."""
        count = len(self.available)
        self.emit(Op.Label, label)
        yield
        self.emit(Op.Branch, successor)
        while len(self.available) > count:
            self.available.popitem()

    def branch(self, condition: int, branches: Sequence[EmitCode]) -> None:
        """Emit an ``if`` with one or two branches."""
        merge, labels = self.new_id(), [self.new_id() for _ in branches]
        self.emit(Op.SelectionMerge, merge, 0)
        self.emit(Op.BranchConditional, condition, *[*labels, merge][:2])
        for label, emit_branch in zip(labels, branches, strict=True):
            with self._block(label, merge):
                emit_branch()
        self.emit(Op.Label, merge)

    def loop(self, test: Callable[[], int], body: EmitCode) -> None:
        """Emit a ``while`` loop. ``test`` emits the condition and returns its id."""
        header, check, inside, continue_target, merge = (self.new_id() for _ in range(5))
        self.emit(Op.Branch, header)
        self.emit(Op.Label, header)
        self.emit(Op.LoopMerge, merge, continue_target, 0)
        self.emit(Op.Branch, check)
        self.emit(Op.Label, check)
        self.emit(Op.BranchConditional, test(), inside, merge)
        with self._block(inside, continue_target):
            body()
        with self._block(continue_target, header):
            pass
        self.emit(Op.Label, merge)

    def function(
        self, result_type: int, types: Sequence[int], body: Callable[[list[int]], int]
    ) -> int:
        """Define a function. ``body`` emits its code, from its parameters' ids to its result's."""
        caller = self._locals, self._code, self.available
        self._locals, self._code, self.available = [], [], {}
        function, parameters = self.new_id(), [self.new_id() for _ in types]
        self.emit(Op.ReturnValue, body(parameters))
        signature = self.type(Op.TypeFunction, result_type, *types)
        self._functions += _instruction(Op.Function, result_type, function, _INLINE, signature)
        for declaration in zip(types, parameters, strict=True):
            self._functions += _instruction(Op.FunctionParameter, *declaration)
        self._functions += [*_instruction(Op.Label, self.new_id()), *self._locals, *self._code]
        self._functions += _instruction(Op.FunctionEnd)
        self._locals, self._code, self.available = caller
        return function

    def binary(self, local_size: Sequence[int], features: Collection[str]) -> bytes:
        """Return the finished module, with the float modes that are among a device's features.

        Without them, a driver may round either way, and assume that there is no NaN or infinity.
        """
        widths = [n for n in (32, 64) if f"float{n}" in self._declared]
        controls = [c for c in _FLOAT_MODES if widths and FEATURES[c] in features]
        self.capabilities.update(controls)
        modes = itertools.product(map(_FLOAT_MODES.__getitem__, controls), widths)
        void = self.type(Op.TypeVoid)
        signature, main, entry = self.type(Op.TypeFunction, void), self.new_id(), self.new_id()
        capabilities = sorted(self.capabilities)
        needed = (EXTENSIONS[c] for c in capabilities if c in EXTENSIONS)
        extensions = dict.fromkeys(name for name, core in needed if self.version < core)
        extensions |= dict.fromkeys(sorted(self.extensions))
        model = _VULKAN if Capability.VulkanMemoryModel in capabilities else _GLSL450
        parts = [
            # The header's fourth word is a bound on the ids, which any unused id is.
            [_MAGIC, self.version[0] << 16 | self.version[1] << 8, 0, self.new_id(), 0],
            *(_instruction(Op.Capability, capability) for capability in capabilities),
            *(_instruction(Op.Extension, *_string_words(name)) for name in extensions),
            _instruction(Op.ExtInstImport, self._glsl, *_string_words("GLSL.std.450")),
            _instruction(Op.MemoryModel, _LOGICAL, model),
            _instruction(
                Op.EntryPoint, _GL_COMPUTE, main, *_string_words("main"), *self._interface
            ),
            _instruction(Op.ExecutionMode, main, _LOCAL_SIZE, *local_size),
            *(_instruction(Op.ExecutionMode, main, mode, width) for mode, width in modes),
            self._decorations,
            self._globals,
            self._functions,
            _instruction(Op.Function, void, main, 0, signature),
            _instruction(Op.Label, entry),
            self._locals,
            self._code,
            _instruction(Op.Return),
            _instruction(Op.FunctionEnd),
        ]
        return b"".join(array("I", part).tobytes() for part in parts)
