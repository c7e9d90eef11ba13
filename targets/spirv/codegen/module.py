"""Assembling one SPIR-V compute module: ids, types, constants, blocks and the binary form."""

import struct
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from .opcodes import EXTENSIONS, Capability, Decoration, Op, Storage

_MAGIC = 0x07230203
_GL_COMPUTE, _LOCAL_SIZE, _LOGICAL, _GLSL450, _VULKAN = 5, 17, 0, 1, 3
_PRESERVE_SPECIALS = 4461


def _text(text: str) -> tuple[int, ...]:
    count = len(text) // 4 + 1
    return struct.unpack(f"<{count}I", text.encode().ljust(4 * count, b"\0"))


def _instruction(op: int, *operands: int) -> list[int]:
    return [(len(operands) + 1) << 16 | op, *operands]


class Module:
    def __init__(self, version: tuple[int, int]) -> None:
        self.version = version
        self.capabilities = {Capability.Shader}
        self.matrices: set[tuple[Any, ...]] = set()
        """The cooperative matrix products that it uses."""
        self._bound = 1
        self._decorations: list[int] = []
        self._decorated: set[tuple[int, tuple[int, ...]]] = set()
        self._globals: list[int] = []
        self._locals: list[int] = []
        self._code: list[int] = []
        self._declared: dict[Any, int] = {}
        self._inputs: list[int] = []
        self.known: dict[Any, Any] = {}
        """What the blocks that dominate this one have computed, oldest first."""
        self._glsl = self.fresh()

    def fresh(self) -> int:
        self._bound += 1
        return self._bound - 1

    def decorate(self, target: int, *decoration: int) -> None:
        if (target, decoration) not in self._decorated:
            self._decorated.add((target, decoration))
            self._decorations += _instruction(Op.Decorate, target, *decoration)

    def decorate_member(self, target: int, *decoration: int) -> None:
        self._decorations += _instruction(Op.MemberDecorate, target, 0, *decoration)

    def new_type(self, op: int, *operands: int) -> int:
        """A type of its own, which can take decorations."""
        self._globals += _instruction(op, made := self.fresh(), *operands)
        return made

    def type(self, op: int, *operands: int) -> int:
        key = op, operands
        return self._declared.get(key) or self._declared.setdefault(
            key, self.new_type(op, *operands)
        )

    def scalar(self, dtype: str) -> int:
        """The type of a NumPy name. Narrow ones need a capability that depends on their use."""
        if dtype not in self._declared:
            bits = 8 * np.dtype(dtype).itemsize
            if bits == 64:
                self.capabilities.add(Capability.Float64 if dtype[0] == "f" else Capability.Int64)
            kinds = {"b": (Op.TypeBool,), "f": (Op.TypeFloat, bits)}
            shape = kinds.get(dtype[0], (Op.TypeInt, bits, int(dtype[0] == "i")))
            self._declared[dtype] = self.type(*shape)
        return self._declared[dtype]

    def vector(self, dtype: str, lanes: int) -> int:
        return self.type(Op.TypeVector, self.scalar(dtype), lanes)

    def pointer(self, storage: int, pointee: int) -> int:
        return self.type(Op.TypePointer, storage, pointee)

    def constant(self, value: float, dtype: str = "int32") -> int:
        key = dtype, value if dtype[0] != "f" else float(value).hex()
        if key not in self._declared:
            op, words = (Op.ConstantTrue if value else Op.ConstantFalse), ()
            if dtype != "bool":
                size = np.dtype(dtype).itemsize
                with np.errstate(over="ignore"):
                    is_float = dtype[0] == "f"
                    held = np.array(
                        value if is_float else int(value) % 256**size,
                        dtype if is_float else f"u{size}",
                    )
                op, words = Op.Constant, struct.unpack(f"={size // 4}I", held.tobytes())
            kind, self._declared[key] = self.scalar(dtype), self.fresh()
            self._globals += _instruction(op, kind, self._declared[key], *words)
        return self._declared[key]

    def variable(self, storage: int, pointee: int) -> int:
        instruction = _instruction(
            Op.Variable, self.pointer(storage, pointee), self.fresh(), storage
        )
        (self._locals if storage == Storage.Function else self._globals).extend(instruction)
        return instruction[2]

    def built_in(self, which: int, kind: int) -> int:
        if ("built in", which) not in self._declared:
            self._inputs.append(self.variable(Storage.Input, kind))
            self.decorate(self._inputs[-1], Decoration.BuiltIn, which)
            self._declared["built in", which] = self._inputs[-1]
        return self.pure(Op.Load, kind, self._declared["built in", which])

    def emit(self, op: int, *operands: int) -> None:
        self._code += _instruction(op, *operands)

    def result(self, op: int, kind: int, *operands: int) -> int:
        made = self.fresh()
        self._code += ((len(operands) + 3) << 16 | op, kind, made, *operands)
        return made

    def pure(self, *instruction: int) -> int:
        """The result of an instruction with no effects, emitted once where it dominates."""
        made = self.known.get(instruction)
        if made is None:
            made = self.known[instruction] = self.result(*instruction)
        return int(made)

    def glsl(self, op: int, kind: int, *operands: int) -> int:
        return self.pure(Op.ExtInst, kind, self._glsl, op, *operands)

    @contextmanager
    def _block(self, label: int, successor: int) -> Iterator[None]:
        count = len(self.known)
        self.emit(Op.Label, label)
        yield
        self.emit(Op.Branch, successor)
        while len(self.known) > count:
            self.known.popitem()

    def branch(self, condition: int, branches: Sequence[Callable[[], None]]) -> None:
        """An ``if`` with one or two branches."""
        merge, labels = self.fresh(), [self.fresh() for _ in branches]
        self.emit(Op.SelectionMerge, merge, 0)
        self.emit(Op.BranchConditional, condition, *[*labels, merge][:2])
        for label, fill in zip(labels, branches, strict=True):
            with self._block(label, merge):
                fill()
        self.emit(Op.Label, merge)

    def loop(self, test: Callable[[], int], body: Callable[[], None]) -> None:
        header, check, inside, again, merge = (self.fresh() for _ in range(5))
        self.emit(Op.Branch, header)
        self.emit(Op.Label, header)
        self.emit(Op.LoopMerge, merge, again, 0)
        self.emit(Op.Branch, check)
        self.emit(Op.Label, check)
        self.emit(Op.BranchConditional, test(), inside, merge)
        with self._block(inside, again):
            body()
        with self._block(again, header):
            pass
        self.emit(Op.Label, merge)

    def binary(self, local_size: Sequence[int], preserves_specials: bool) -> bytes:
        """Unless told to preserve them, a driver may assume that there is no NaN or infinity."""
        widths = [n for n in (32, 64) if preserves_specials and f"float{n}" in self._declared]
        if widths:
            self.capabilities.add(Capability.SignedZeroInfNanPreserve)
        void = self.type(Op.TypeVoid)
        signature, main, entry = self.type(Op.TypeFunction, void), self.fresh(), self.fresh()
        capabilities = sorted(self.capabilities)
        model = _VULKAN if Capability.VulkanMemoryModel in capabilities else _GLSL450
        parts = [
            [_MAGIC, self.version[0] << 16 | self.version[1] << 8, 0, self._bound, 0],
            *(_instruction(Op.Capability, capability) for capability in capabilities),
            *(
                _instruction(Op.Extension, *_text(EXTENSIONS[c]))
                for c in capabilities
                if c in EXTENSIONS
            ),
            _instruction(Op.ExtInstImport, self._glsl, *_text("GLSL.std.450")),
            _instruction(Op.MemoryModel, _LOGICAL, model),
            _instruction(Op.EntryPoint, _GL_COMPUTE, main, *_text("main"), *self._inputs),
            _instruction(Op.ExecutionMode, main, _LOCAL_SIZE, *local_size),
            *(_instruction(Op.ExecutionMode, main, _PRESERVE_SPECIALS, n) for n in widths),
            self._decorations,
            self._globals,
            _instruction(Op.Function, void, main, 0, signature),
            _instruction(Op.Label, entry),
            self._locals,
            self._code,
            _instruction(Op.Return),
            _instruction(Op.FunctionEnd),
        ]
        return b"".join(array("I", part).tobytes() for part in parts)
