"""Tensor intrinsics for tests, registered from short descriptions."""

import itertools

import tvm
from support import program

import tilewright as tw
from tilewright.programs.frontends.user_scripts import run_script

_NAMES = (f"intrinsic{n}" for n in itertools.count())


def register_intrinsic(shapes, reads, description, implementation, dtype="float32", scope="global"):
    """Registers an intrinsic that writes C, from the lines of its two bodies. Returns its name."""

    def region(name):
        return f"{name}[{', '.join(f'0:{size}' for size in shapes[name])}]"

    def function(body):
        lines = [
            f"{name} = T.match_buffer({name.lower()}, {shape}, {dtype!r}, offset_factor=1, "
            f"scope={scope!r}, strides=[{'T.int32(), ' * (len(shape) - 1)}1])"
            for name, shape in shapes.items()
        ]
        root = f"T.reads({', '.join(map(region, reads))})", f"T.writes({region('C')})", *body
        lines += ['with T.sblock("root"):', *(f"    {line}" for line in root)]
        handles = ", ".join(f"{name.lower()}: T.handle" for name in shapes)
        head = f"@T.prim_func(s_tir=True)\ndef main({handles}):"
        return run_script("\n    ".join([head, *lines]) + "\n", intrinsic)["main"]

    intrinsic = next(_NAMES)
    tvm.s_tir.TensorIntrin.register(intrinsic, function(description), function(implementation))
    return intrinsic


def nest(loops, *statements):
    """Returns the lines of a loop nest around one block."""
    return [f"for {loops}:", '    with T.sblock("b"):', *(f"        {s}" for s in statements if s)]


def map_of_four(value, *implementation):
    """Registers an intrinsic that stores a ``value`` such as ``A[vi] * 2`` in four elements of C.

    Unless the lines of an implementation are given, it does so with one vector.
    """
    store = f"C[vi] = {value}"
    description = nest("i in range(4)", 'vi = T.axis.remap("S", [i])', store)
    lines = implementation or [store.replace("vi", "T.ramp(0, 1, 4)")]
    return register_intrinsic({"A": (4,), "C": (4,)}, "A", description, lines)


def tensorized_doubling(*implementation):
    """Returns a schedule that claims to double 16 numbers, with these lines of ``map_of_four``."""
    sch = tw.Schedule(program("X[16] Y[16]", "", ("double", "i=16", "Y[i] = X[i] * 2.0")))
    _, inner = sch.split(sch.get_loops("double")[0], [None, 4])
    sch.tensorize(inner, map_of_four("A[vi] * T.float32(2)", *implementation))
    return sch
