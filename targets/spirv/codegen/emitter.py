"""Emitting the SPIR-V module of a lowered shader: its buffers, its inputs and its statements.

Like expressions, statements are first translated into closures, which then emit the instructions.
"""

from collections.abc import Iterable

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import reads_data
from tilewright.programs.errors import TargetError
from tilewright.programs.ir import Buffer, Expr, Loop, Stmt, Store, Var

from ...passes.tails import is_straight_line
from ..profile import MATRIX_VERSION, MatrixShape, Profile
from ..shader import (
    AXES,
    FIRST_ERROR,
    IS_ELECTED,
    SUBGROUP_COUNT,
    SUBGROUP_ID,
    Shader,
    extents,
    is_barrier,
    is_matrix_loop,
    loop_vars,
    own_part,
    written_buffers,
)
from .cooperative_matrices import translate_matrix_nest
from .dot_products import DOT_FEATURES, dot_operands, translate_dot_product
from .expressions import EmitValue, ExpressionEmitter, is_contiguous
from .memory import LANES, ArrayBuffer, DeclaredBuffer, RegisterBuffer, StatusBuffer
from .module import EmitCode, ModuleBuilder
from .opcodes import FEATURES, BuiltIn, Capability, Decoration, Op, Scope, Semantics, StorageClass
from .values import Value, component

_MAX_PUSH_CONSTANTS = 32
"""Every device has room for this many words."""


def target_version(profile: Profile, has_matrices: bool) -> tuple[int, int]:
    """Return the SPIR-V version to emit. Only cooperative matrices need one later than 1.3.

    They need full subgroups, which 1.6 gives a workgroup whose rows are whole subgroups.
    """
    return MATRIX_VERSION if has_matrices else min(profile.spirv_version, (1, 3))


def emit(shader: Shader, profile: Profile) -> tuple[bytes, set[str], set[MatrixShape]]:
    """Return the module's binary, and the features and cooperative matrix shapes that it needs."""
    has_matrices = any(map(is_matrix_loop, ir.collect(shader.body, tirx.For)))
    module = ModuleBuilder(target_version(profile, has_matrices))
    if has_matrices:
        module.capabilities |= {Capability.VulkanMemoryModel, Capability.CooperativeMatrixKHR}
    _StatementEmitter(module, shader, profile).statement(shader.body)()
    code = module.binary(extents(shader.threads), profile.features)
    return code, {FEATURES[c] for c in module.capabilities if c in FEATURES}, module.matrices


def narrow_buffers(shader: Shader, profile: Profile) -> set[Buffer]:
    """Return the buffers in workgroup memory that matrices or dot products read as they are."""
    loads: list[Expr] = []
    for loop in ir.collect(shader.body, tirx.For):
        if is_matrix_loop(loop):
            loads += ir.collect(loop, ir.Load)
        elif DOT_FEATURES.issubset(profile.features):
            loads += dot_operands(loop, shader.ranges) or ()
    kinds = "float16", "int8", "uint8"
    sources = (load.source for load in loads if ir.dtype_of(load) in kinds)
    return {buffer for buffer in sources if shader.spaces[buffer] == "workgroup"}


def _lane_vars(loops: Iterable[Loop]) -> list[Var]:
    """Return the variables of the vectorized loops that cover whole vectors."""
    return [o.loop_var for o in loops if o.kind == ir.VECTORIZED and int(o.extent) % LANES == 0]


class _StatementEmitter:
    """Declares a shader's buffers and inputs, and translates its statements into closures."""

    def __init__(self, module: ModuleBuilder, shader: Shader, profile: Profile) -> None:
        self._module, self._shader, self._profile = module, shader, profile
        self._written = written_buffers(shader.body)
        self._pushed, self._origin = self._load_push_constants()
        self._memory = self._declare_buffers()
        self._expressions = ExpressionEmitter(module, shader.ranges, self._memory, profile)
        self._matrix_sums: dict[Var, list[int]] = {}
        self._load_inputs()

    def _declare_buffers(self) -> dict[Buffer, DeclaredBuffer]:
        """Declare each buffer as registers, scalars or vectors, according to how it is indexed."""
        shader, module = self._shader, self._module
        in_vectors, dynamic, in_matrices = set(), set(), set()
        for path in ir.walk(shader.body):
            node, loops = path[-1], ir.loops_on(path[:-1])
            static, lanes = loop_vars(filter(is_straight_line, loops)), _lane_vars(loops)
            for access in [] if isinstance(node, tirx.SeqStmt) else ir.accesses(own_part(node)):
                buffer, form = ir.buffer_of(access), shader.ranges.linear(access.indices[0])
                if not (form.is_affine and form.terms.keys() <= static):
                    dynamic.add(buffer)
                if any(map(is_matrix_loop, loops)):
                    in_matrices.add(buffer)
                elif is_contiguous(form, lanes) and shader.spaces[buffer] != "private":
                    in_vectors.add(buffer)
        memory: dict[Buffer, DeclaredBuffer] = {}
        bindings = {buffer: n for n, buffer in enumerate(shader.bindings)}
        has_barriers = any(map(is_barrier, ir.collect(shader.body, tirx.Evaluate)))
        narrow = narrow_buffers(shader, self._profile)
        for buffer, space in shader.spaces.items():
            dtype, size = ir.dtype_of(buffer), ir.constant_int(buffer.shape[0])
            if size is None and space == "uniform":
                raise TargetError(
                    f"{buffer.name} cannot be in uniform memory: its size is symbolic."
                )
            if buffer.same_as(shader.status):
                memory[buffer] = StatusBuffer(module, bindings[buffer], self._pushed[FIRST_ERROR])
                continue
            if space == "private" and buffer not in dynamic:
                memory[buffer] = RegisterBuffer(module, dtype)
                continue
            as_vectors, (bound, offset) = (
                buffer in in_vectors - in_matrices,
                shader.place_of(buffer),
            )
            start = offset if isinstance(offset, int) else self._pushed[offset]
            array = ArrayBuffer(
                module,
                dtype,
                size,
                space,
                as_vectors,
                bindings.get(bound, 0),
                start,
                buffer in narrow,
            )
            memory[buffer] = array
            if space == "storage" and buffer not in self._written:
                array.decorate(Decoration.NonWritable)
            elif space == "storage" and has_barriers and not array.memory_operands:
                # Without Vulkan's memory model, a barrier orders only coherent storage.
                array.decorate(Decoration.Coherent)
        return memory

    def _load_push_constants(self) -> tuple[dict[Var, Value], list[Value]]:
        """Return the values of the host's variables, and the first workgroup's id if it is one."""
        module, shader, signed = self._module, self._shader, self._module.scalar("int32")
        has_origin = any(ir.constant_int(count) is None for _, count in shader.groups.values())
        if not (count := len(shader.push_constants) + len(AXES) * has_origin):
            return {}, []
        if count > _MAX_PUSH_CONSTANTS:
            raise TargetError(
                f"a dispatch needs {count} sizes and loop variables from the host, and the limit "
                f"is {_MAX_PUSH_CONSTANTS}."
            )
        numbers = module.new_type(Op.TypeArray, signed, module.constant(count))
        block = module.new_type(Op.TypeStruct, numbers)
        module.decorate(numbers, Decoration.ArrayStride, 4)
        module.decorate(block, Decoration.Block)
        module.decorate_member(block, Decoration.Offset, 0)
        pushed, values = module.variable(StorageClass.PushConstant, block), []
        type_id = module.pointer(StorageClass.PushConstant, signed)
        for n in range(count):
            at = module.result(Op.AccessChain, type_id, pushed, *map(module.constant, (0, n)))
            values.append(Value(module, module.result(Op.Load, signed, at), "int32"))
        named = dict(zip(shader.push_constants, values, strict=False))
        return named, values[len(named) :]

    def _load_inputs(self) -> None:
        """Load the built-in ids, the push constants and the scalar arguments into their slots."""
        module, shader, slot = self._module, self._shader, self._expressions.slot
        used, unsigned = ir.variables(shader.body), module.scalar("uint32")
        for which, axes in (
            (BuiltIn.WorkgroupId, shader.groups),
            (BuiltIn.LocalInvocationId, shader.threads),
        ):
            for axis, (var, _) in axes.items():
                triple = module.built_in(which, module.vector("uint32", 3))
                slot(var)[0] = component(module, triple, AXES.index(axis), "uint32").cast("int32")
        for var, which in (SUBGROUP_ID, BuiltIn.SubgroupId), (SUBGROUP_COUNT, BuiltIn.NumSubgroups):
            if var in used:
                module.capabilities.add(Capability.GroupNonUniform)
                slot(var)[0] = Value(module, module.built_in(which, unsigned), "uint32").cast(
                    "int32"
                )
        if IS_ELECTED in used:
            scope = module.constant(Scope.Subgroup)
            elected = module.result(Op.GroupNonUniformElect, module.scalar("bool"), scope)
            slot(IS_ELECTED)[0] = Value(module, elected, "bool")
        for var, value in self._pushed.items():
            slot(var)[0] = value
        for axis, (var, _) in shader.groups.items() if self._origin else ():
            slot(var)[0] += self._origin[AXES.index(axis)]
        for var, buffer in shader.scalars.items():
            slot(var)[0] = self._expressions.value(buffer[0])()

    def _forget_loads(self) -> None:
        for buffer in self._written:
            self._memory[buffer].forget_loads()

    def statement(self, stmt: Stmt) -> EmitCode:
        if isinstance(stmt, tirx.BufferStore):
            return self._store(stmt)
        if is_matrix_loop(stmt):
            sums = self._matrix_sums.setdefault(stmt.loop_var, [])
            return translate_matrix_nest(stmt, self._expressions, self._profile, self._serial, sums)
        if isinstance(stmt, tirx.For):
            if is_straight_line(stmt) or ir.constant_int(stmt.extent) == 1:
                return self._dot_product(stmt) or self._unrolled(stmt)
            return self._serial(stmt, self.statement(stmt.body))
        if isinstance(stmt, tirx.Evaluate):
            return self._barrier(stmt.value) if isinstance(stmt.value, ir.Call) else lambda: None
        parts = list(map(self.statement, ir.children(stmt)))
        if isinstance(stmt, tirx.IfThenElse):
            return self._branch(stmt, parts)
        if isinstance(stmt, tirx.While):
            test = self._expressions.value(stmt.condition)
            return lambda: self._emit_while(test, parts[0])

        def run() -> None:
            for part in parts:
                part()

        return run

    def _stored_value(self, store: Store) -> EmitValue:
        return self._expressions.stored_value(store, store.buffer in self._shader.speculative)

    def _store(self, store: Store) -> EmitCode:
        index = self._expressions.index(self._shader.ranges.linear(store.indices[0]))
        memory, value = self._memory[store.buffer], self._stored_value(store)
        return lambda: memory.store(index(), [value()])

    def _branch(self, stmt: Stmt, branches: list[EmitCode]) -> EmitCode:
        """Translate an ``if``. If unrolling decides its condition, only one branch is emitted."""
        test = self._expressions.condition(stmt.condition)

        def run() -> None:
            if isinstance(holds := test(), Value):
                self._module.branch(holds.id, branches)
            elif holds or len(branches) > 1:
                branches[not holds]()

        return run

    def _emit_while(self, test: EmitValue, body: EmitCode) -> None:
        # Loads from before the loop are stale in later iterations, and its own are stale after it.
        self._forget_loads()
        self._module.loop(lambda: test().id, body)
        self._forget_loads()

    def _trip_count(self, extent: Expr) -> EmitValue:
        """Translate a loop's extent to an int32. One from data saturates if it does not fit."""
        if ir.dtype_of(extent) in ("uint32", "int64", "uint64") and reads_data(extent):
            value = self._expressions.value(extent)
            return lambda: value().max(0).min(2**31 - 1).cast("int32")
        index = self._expressions.index(self._shader.ranges.linear(extent))
        return lambda: index().value(self._module)

    def _serial(self, loop: Loop, body: EmitCode) -> EmitCode:
        """Return a closure that emits a real loop around the code that ``body`` emits."""
        module, slot = self._module, self._expressions.slot(loop.loop_var)
        extent = self._trip_count(loop.extent)

        def run() -> None:
            limit, int32 = extent(), module.scalar("int32")
            counter = module.variable(StorageClass.Function, int32)
            module.emit(Op.Store, counter, module.constant(0))

            def test() -> Value:
                slot[0] = count = Value(module, module.result(Op.Load, int32, counter), "int32")
                return count < limit

            def iteration() -> None:
                body()
                module.emit(Op.Store, counter, (slot[0] + 1).id)

            self._emit_while(test, iteration)

        return run

    def _dot_product(self, loop: Loop) -> EmitCode | None:
        if not DOT_FEATURES.issubset(self._profile.features):
            return None
        may_go_unused = getattr(loop.body, "buffer", None) in self._shader.speculative
        return translate_dot_product(loop, self._expressions, may_go_unused)

    def _unrolled(self, loop: Loop) -> EmitCode:
        """Translate an unrolled or vectorized loop. Contiguous stores merge into vector stores."""
        expressions, store = self._expressions, loop.body
        slot, extent, outer = expressions.slot(loop.loop_var), int(loop.extent), expressions.lanes
        expressions.lanes = [*outer, *(lanes := _lane_vars([loop]))]
        width = 1
        store_vector: EmitCode | None = None
        if isinstance(store, tirx.BufferStore):
            memory, form = self._memory[store.buffer], self._shader.ranges.linear(store.indices[0])
            if (
                isinstance(memory, ArrayBuffer)
                and memory.is_vectorized
                and is_contiguous(form, lanes)
            ):
                width, at, value = LANES, expressions.index(form), self._stored_value(store)

                def store_vector() -> None:
                    index, values = at(), []
                    for _ in range(LANES):
                        values.append(value())
                        slot[0] += 1
                    memory.store(index, values)

        body = self.statement(loop.body) if store_vector is None else store_vector
        expressions.lanes = outer

        def run() -> None:
            for slot[0] in range(0, extent, width):
                body()

        return run

    def _barrier(self, call: Expr) -> EmitCode:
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
            self._forget_loads()

        return run
