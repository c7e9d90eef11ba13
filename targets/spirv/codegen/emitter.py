"""From a lowered shader to a SPIR-V module."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.ir import Buffer, Loop, Stmt

from ...passes.tails import is_static
from ..profile import Profile
from ..shader import AXES, IS_ELECTED, MATRIX, SUBGROUP_COUNT, SUBGROUP_ID, Shader, extents
from . import cooperative_matrices
from .expressions import Expressions, is_contiguous
from .memory import LANES, Array, Cells
from .module import Module
from .opcodes import FEATURES, BuiltIn, Capability, Decoration, Op, Scope, Semantics, Storage
from .values import Value

_Run: TypeAlias = Callable[[], None]


def emit(shader: Shader, profile: Profile) -> tuple[bytes, set[str], set[tuple[Any, ...]]]:
    """The module's binary, and the features and matrix products that it needs."""
    module = Module(min(profile.spirv_version, (1, 3)))
    _Emitter(module, shader, profile).statement(shader.body)()
    code = module.binary(extents(shader.threads), "inf_nan_preserve" in profile.features)
    return code, {FEATURES[c] for c in module.capabilities if c in FEATURES}, module.matrices


def _lanes_of(loops: Iterable[Loop]) -> list[ir.Var]:
    return [o.loop_var for o in loops if o.kind == ir.VECTORIZED and int(o.extent) % LANES == 0]


class _Emitter:
    def __init__(self, module: Module, shader: Shader, profile: Profile) -> None:
        self._module, self._shader, self._profile = module, shader, profile
        if any(MATRIX in loop.annotations for loop in ir.collect(shader.body, tirx.For)):
            module.capabilities |= {Capability.VulkanMemoryModel, Capability.CooperativeMatrixKHR}
        self._written = {store.buffer for store in ir.collect(shader.body, tirx.BufferStore)}
        self._memory = self._declare_buffers()
        self._expressions = Expressions(module, shader.ranges, self._memory)
        self._load_inputs()

    def _declare_buffers(self) -> dict[Buffer, Array | Cells]:
        shader, module = self._shader, self._module
        in_vectors, indexed, in_matrices = set(), set(), set()
        for path in ir.walk(shader.body):
            node, loops = path[-1], ir.loops_on(path[:-1])
            static, lanes = {loop.loop_var for loop in loops if is_static(loop)}, _lanes_of(loops)
            own = getattr(node, "condition", getattr(node, "extent", node))
            for access in [] if isinstance(node, tirx.SeqStmt) else ir.accesses(own):
                buffer, form = ir.buffer_of(access), shader.ranges.linear(access.indices[0])
                if not (form.is_affine and form.terms.keys() <= static):
                    indexed.add(buffer)
                if any(MATRIX in loop.annotations for loop in loops):
                    in_matrices.add(buffer)
                elif is_contiguous(form, lanes) and shader.spaces[buffer] != "private":
                    in_vectors.add(buffer)
        memory: dict[Buffer, Array | Cells] = {}
        bindings = {buffer: n for n, buffer in enumerate(shader.bindings)}
        has_barriers = any(ir.collect(x, ir.Call) for x in ir.collect(shader.body, tirx.Evaluate))
        for buffer, space in shader.spaces.items():
            dtype, size = ir.dtype_of(buffer), int(buffer.shape[0])
            if space == "private" and buffer not in indexed:
                memory[buffer] = Cells(module, dtype)
                continue
            is_viewed = buffer in in_vectors - in_matrices
            memory[buffer] = array = Array(
                module, dtype, size, space, is_viewed, bindings.get(buffer, 0)
            )
            if space == "storage" and buffer not in self._written:
                array.decorate(Decoration.NonWritable)
            elif space == "storage" and has_barriers and not array.access:
                array.decorate(Decoration.Coherent)
        return memory

    def _load_inputs(self) -> None:
        module, shader, slot = self._module, self._shader, self._expressions.slot
        used, unsigned, signed = ir.variables(shader.body), *map(module.scalar, ("uint32", "int32"))
        for which, axes in (
            (BuiltIn.WorkgroupId, shader.groups),
            (BuiltIn.LocalInvocationId, shader.threads),
        ):
            for axis, (var, _) in axes.items():
                triple = module.built_in(which, module.vector("uint32", 3))
                part = module.pure(Op.CompositeExtract, unsigned, triple, AXES.index(axis))
                slot(var)[0] = Value(module, part, "uint32").cast("int32")
        for var, which in (
            (SUBGROUP_ID, BuiltIn.SubgroupId),
            (SUBGROUP_COUNT, BuiltIn.NumSubgroups),
        ):
            if var in used:
                module.capabilities.add(Capability.GroupNonUniform)
                slot(var)[0] = Value(module, module.built_in(which, unsigned), "uint32").cast(
                    "int32"
                )
        if IS_ELECTED in used:
            scope = module.constant(Scope.Subgroup)
            elected = module.result(Op.GroupNonUniformElect, module.scalar("bool"), scope)
            slot(IS_ELECTED)[0] = Value(module, elected, "bool")
        if shader.constants:
            numbers = module.new_type(Op.TypeArray, signed, module.constant(len(shader.constants)))
            block = module.new_type(Op.TypeStruct, numbers)
            module.decorate(numbers, Decoration.ArrayStride, 4)
            module.decorate(block, Decoration.Block)
            module.decorate_member(block, Decoration.Offset, 0)
            pushed, kind = (
                module.variable(Storage.PushConstant, block),
                module.pointer(Storage.PushConstant, signed),
            )
            for n, var in enumerate(shader.constants):
                at = module.result(Op.AccessChain, kind, pushed, *map(module.constant, (0, n)))
                slot(var)[0] = Value(module, module.result(Op.Load, signed, at), "int32")
        for var, buffer in shader.scalars.items():
            slot(var)[0] = self._expressions.value(buffer[0])()

    def _forget(self) -> None:
        for buffer in self._written:
            self._memory[buffer].forget()

    def statement(self, stmt: Stmt) -> _Run:
        if isinstance(stmt, tirx.BufferStore):
            return self._store(stmt)
        if isinstance(stmt, tirx.For):
            if MATRIX in stmt.annotations:
                return cooperative_matrices.translate(
                    stmt, self._expressions, self._profile, self.repeated
                )
            return (
                self._unrolled(stmt)
                if is_static(stmt)
                else self.repeated(stmt, self.statement(stmt.body))
            )
        if isinstance(stmt, tirx.Evaluate):
            return self._barrier(stmt.value) if isinstance(stmt.value, ir.Call) else lambda: None
        parts = list(map(self.statement, ir.children(stmt)))
        if isinstance(stmt, tirx.IfThenElse):
            return self._branch(stmt, parts)
        if isinstance(stmt, tirx.While):
            test = self._expressions.value(stmt.condition)
            return lambda: self._loop(test, parts[0])

        def run() -> None:
            for part in parts:
                part()

        return run

    def _stored_value(self, store: Stmt) -> Callable[[], Value]:
        self._expressions.is_speculative = store.buffer in self._shader.speculative
        value, self._expressions.is_speculative = self._expressions.value(store.value), False
        return value

    def _store(self, store: Stmt) -> _Run:
        at = self._expressions.index(self._shader.ranges.linear(store.indices[0]))
        memory, value = self._memory[store.buffer], self._stored_value(store)
        return lambda: memory.store(at(), [value()])

    def _branch(self, stmt: Stmt, branches: list[_Run]) -> _Run:
        test = self._expressions.condition(stmt.condition)

        def run() -> None:
            if isinstance(holds := test(), Value):
                self._module.branch(holds.id, branches)
            elif holds or len(branches) > 1:
                branches[not holds]()

        return run

    def _loop(self, test: Callable[[], Value], body: _Run) -> None:
        self._forget()
        self._module.loop(lambda: test().id, body)
        self._forget()

    def repeated(self, loop: Loop, body: _Run) -> _Run:
        """A loop that stays one, around the code of its body."""
        module, slot = self._module, self._expressions.slot(loop.loop_var)
        extent = self._expressions.index(self._shader.ranges.linear(loop.extent))

        def run() -> None:
            limit, kind = extent().value(module), module.scalar("int32")
            counter = module.variable(Storage.Function, kind)
            module.emit(Op.Store, counter, module.constant(0))

            def test() -> Value:
                slot[0] = count = Value(module, module.result(Op.Load, kind, counter), "int32")
                return count < limit

            def step() -> None:
                body()
                module.emit(Op.Store, counter, (slot[0] + 1).id)

            self._loop(test, step)

        return run

    def _unrolled(self, loop: Loop) -> _Run:
        expressions, store = self._expressions, loop.body
        slot, extent, outer = expressions.slot(loop.loop_var), int(loop.extent), expressions.lanes
        expressions.lanes = [*outer, *(lanes := _lanes_of([loop]))]
        width = 1
        step: _Run | None = None
        if isinstance(store, tirx.BufferStore):
            memory, form = self._memory[store.buffer], self._shader.ranges.linear(store.indices[0])
            if isinstance(memory, Array) and memory.in_vectors and is_contiguous(form, lanes):
                width, at, value = LANES, expressions.index(form), self._stored_value(store)

                def step() -> None:
                    index, values = at(), []
                    for _ in range(LANES):
                        values.append(value())
                        slot[0] += 1
                    memory.store(index, values)

        body = self.statement(loop.body) if step is None else step
        expressions.lanes = outer

        def run() -> None:
            for slot[0] in range(0, extent, width):
                body()

        return run

    def _barrier(self, call: ir.Expr) -> _Run:
        module, semantics = self._module, Semantics.AcquireRelease | Semantics.WorkgroupMemory
        if ir.constant_int(call.args[1]):
            semantics |= Semantics.UniformMemory
        if Capability.VulkanMemoryModel in module.capabilities:
            semantics |= Semantics.MakeAvailable | Semantics.MakeVisible

        def run() -> None:
            module.emit(
                Op.ControlBarrier,
                *map(module.constant, (Scope.Workgroup, Scope.Workgroup, semantics)),
            )
            self._forget()

        return run
