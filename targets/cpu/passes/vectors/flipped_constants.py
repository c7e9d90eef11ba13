"""Chooses the prepared constants whose signed bytes are stored plus 128, as VNNI takes them.

A setup writes such a buffer and the call reads it, and the two are lowered apart. So the choice is
made before they are split, and noted in an attribute that both keep.
"""

from tilewright.programs import ir
from tilewright.programs.constants import constant_buffers
from tilewright.programs.ir import Func

from ...instruction_sets import InstructionSet
from ...micro_kernels import VPDPBUSD, dot_instructions
from .dot_factors import narrow_factors

_FLIPPED = "tilewright.flipped"


def with_flipped_constants(func: Func, isa: InstructionSet) -> Func:
    """Notes each prepared factor of a product of signed bytes that moves with the lanes."""
    if VPDPBUSD not in dot_instructions(["int8", "int8"], isa):
        return func
    prepared, names = constant_buffers(func).difference(func.params), set()
    for path in ir.walk(func.body) if prepared else ():
        if not isinstance(block := path[-1], ir.BlockRealize):
            continue
        factors = narrow_factors(block.block.body) or []
        loads = [x.value for x in factors if isinstance(x.value, ir.Load) and x.dtype == "int8"]
        lanes = [loop.loop_var for loop in ir.loops_on(path) if loop.kind == ir.VECTORIZED]
        moving = [x for x in loads if ir.uses(ir.substitute(x, ir.bindings(block)), lanes)]
        if len(loads) == 2 and len(moving) == 1 and moving[0].source in prepared:
            names.add(str(moving[0].source.name))
    return func.with_attr(_FLIPPED, sorted(names)) if names else func


def flipped_constants(func: Func) -> set[str]:
    """Returns the names of the buffers that ``with_flipped_constants`` chose."""
    return set(map(str, func.attrs.get(_FLIPPED, ())))
