"""Refusing programs that no kernel could compute safely."""

import math

from tvm import tirx

from .. import ir
from ..analysis.dataflow import Dataflow
from ..analysis.statements import size_variables
from ..dtypes import SUPPORTED, numpy_type
from ..errors import ProgramError, warn
from ..ir import Func, Loop, Stmt
from ..limits import MAX_BYTES, MAX_ELEMENTS

MATH_FUNCTIONS = frozenset(
    """
    acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf exp exp10 exp2 fabs floor
    fma fmod hypot log log10 log1p log2 nearbyint pow round rsqrt sigmoid sin sinh sqrt tan tanh
    trunc
    """.split()
)
_OTHER_FUNCTIONS = frozenset(
    """
    if_then_else likely isnan isinf isfinite reinterpret popcount clz q_multiply_shift
    """.split()
)


def check_types(func: Func) -> None:
    """Refuse unsupported types, sizes and functions, and variables that nothing defines."""
    known, total = {*func.params, *size_variables(func)}, 0
    for buffer in (*func.params, *ir.temporaries(func)):
        if ir.dtype_of(buffer) not in SUPPORTED:
            listed = ", ".join(SUPPORTED)
            raise ProgramError(
                f"{buffer.name} has type {ir.dtype_of(buffer)}. Supported: {listed}."
            )
        if tirx.is_buffer_var(buffer):
            sizes = [n for n in map(ir.constant_int, buffer.shape) if n is not None]
            if min(sizes, default=0) < 0:
                raise ProgramError(
                    f"{buffer.name} has shape {buffer.shape}; no size can be negative."
                )
            if math.prod(sizes) > MAX_ELEMENTS:
                count = f"{math.prod(sizes):,} elements"
                raise ProgramError(f"{buffer.name} has {count}; the limit is {MAX_ELEMENTS:,}.")
            total += math.prod(sizes) * numpy_type(ir.dtype_of(buffer)).itemsize
            if not ir.variables(buffer.shape) <= known:
                raise ProgramError(f"the shape of {buffer.name} must depend on arguments alone.")
    if total > MAX_BYTES:
        raise ProgramError(f"the buffers have {total:,} bytes; the limit is {MAX_BYTES:,}.")
    if ir.collect(func.body, (tirx.Ramp, tirx.Broadcast, tirx.Shuffle)):
        raise ProgramError("vector expressions are not supported. Write a loop and vectorize it.")
    for call in ir.collect(func.body, ir.Call):
        if ir.call_name(call) not in MATH_FUNCTIONS | _OTHER_FUNCTIONS:
            name = ir.call_name(call) or call.op.name_hint
            raise ProgramError(f"T.{name} is not supported: its result could not be checked.")
    known |= {loop.loop_var for loop in ir.collect(func.body, tirx.For)}
    known |= {axis.var for axis in ir.collect(func.body, tirx.IterVar)}
    for var in ir.variables(func.body) - known - set(ir.temporaries(func)):
        raise ProgramError(f"{var.name} is used but is not an argument, size, loop or axis.")


def check_dataflow(dataflow: Dataflow) -> None:
    """Refuse reads of unwritten temporaries, and a program that overruns a buffer in every call.

    An overrun for only some sizes or scalars is an error of those calls.
    """
    if dataflow.valid_calls.is_empty():
        overruns = [(s, *found) for s in dataflow.statements for found in dataflow.overruns(s)]
        always = (o for o in overruns if dataflow.all_calls.is_subset(o[2].params()))
        statement, buffer, outside = next(always, overruns[0])
        element, when = dataflow.example(buffer, outside)
        raise ProgramError(
            f'block "{statement.block}" touches {element}, '
            f"outside the shape {tuple(buffer.shape)}{when}."
        )
    for buffer in ir.temporaries(dataflow.func):
        if found := dataflow.first_unwritten_read(buffer, only_exact=True):
            name, elements = found
            statement = next(user for user in dataflow.users(buffer) if user.name == name)
            element, when = dataflow.example(buffer, elements)
            raise ProgramError(
                f'block "{statement.block}" reads {element}, which nothing has '
                f"initialised{when}. A reduction needs `with T.init():`."
            )


def without_races(dataflow: Dataflow) -> Func:
    """Returns the function with each parallel loop that may have a race made serial, and warns.

    Running in order is one of the ways in which such a loop could run. That is not so for vector
    lanes, or for threads that share memory, which run in step. A race between those is refused.
    """
    racing = set()
    for loop in ir.collect(dataflow.func.body, tirx.For):
        if loop.kind not in (ir.SERIAL, ir.UNROLLED) and (race := dataflow.find_race(loop)):
            problem = f"loop {loop.loop_var.name} cannot run its iterations at once: {race}"
            if _runs_in_step(loop):
                raise ProgramError(problem)
            warn(f"{problem} It runs in order.")
            racing.add(loop.loop_var)

    def in_order(stmt: Stmt) -> Stmt:
        is_racing = isinstance(stmt, tirx.For) and stmt.loop_var in racing
        return ir.loop(stmt.loop_var, stmt.extent, stmt.body) if is_racing else stmt

    func = dataflow.func
    return func.with_body(ir.transform(func.body, in_order)) if racing else func


def _runs_in_step(loop: Loop) -> bool:
    if loop.kind == ir.PARALLEL or ir.thread_axis(loop).startswith("blockIdx"):
        return False
    scopes = {store.buffer.scope() for store in ir.collect(loop, tirx.BufferStore)}
    return loop.kind == ir.VECTORIZED or not scopes <= {"global", "local"}
