"""Quantized weights are decoded in registers, in 32-bit lanes."""

import numpy as np
import pytest
from support import program
from vector_support import assembly, assert_computes, built, count, hot_loop, on_x86, small_integers

import tilewright as tw

ROWS, GROUP = 6, 64
FIELD = "(W[j, k // {per}] >> T.Cast('{dtype}', k % {per} * {bits})) & T.{dtype}({mask})"
DECODERS = {
    "offset": ("T.Cast('float32', {q}) - 8.0", lambda q, table: q.astype("float32") - 8),
    "wrapped": ("T.Cast('float32', ({q}) * T.{dtype}(37))", lambda q, table: q * q.dtype.type(37)),
    "table": ("T.Cast('float32', L[{q}])", lambda q, table: table[q]),
}
CASES = [
    ("offset", "uint8", 4, "float32"),
    ("offset", "uint8", 2, "bfloat16"),
    ("wrapped", "int8", 4, "float16"),
    ("wrapped", "uint8", 4, "float32"),
    ("table", "uint8", 4, "float32"),
    ("table", "uint8", 2, "float16"),
]


def product(decoder, dtype, bits, scales, terms):
    per = 8 // bits
    field = FIELD.format(per=per, dtype=dtype, bits=bits, mask=2**bits - 1)
    weight = DECODERS[decoder][0].format(q=field, dtype=dtype)
    update = f"Y[j] += X[k] * (({weight}) * T.Cast('float32', S[j, k // {GROUP}]))"
    arguments = f"X[{terms}] W[{ROWS}, {terms // per}]:{dtype} S[{ROWS}, {terms // GROUP}]:{scales}"
    block = ("dot", f"j={ROWS}, k={terms}R", update, "Y[j] = 0.0")
    sch = tw.Schedule(program(f"{arguments} L[{2**bits}]:{scales} Y[{ROWS}]", "", block))
    j, k = sch.get_loops("dot")
    outer, rows = sch.split(j, [None, 2])
    group, lanes, fields = sch.split(k, [None, GROUP // per, per])
    sch.reorder(outer, group, rows, fields, lanes)
    sch.unroll(rows)
    sch.unroll(fields)
    sch.vectorize(lanes)
    return sch


@pytest.mark.parametrize(("decoder", "dtype", "bits", "scales"), CASES)
def test_decoding_is_exact(decoder, dtype, bits, scales):
    x, s = small_integers((192,)), small_integers((ROWS, 3), scales)
    w, table = small_integers((ROWS, 24 * bits), dtype, 0, 256), small_integers((2**bits,), scales)
    fields = np.stack([w >> n & 2**bits - 1 for n in range(0, 8, bits)], -1).reshape(ROWS, -1)
    weights = DECODERS[decoder][1](fields, table).astype("float32")
    expected = (weights * s.astype("float32").repeat(GROUP, 1)) @ x
    assert_computes(built(product(decoder, dtype, bits, scales, 192)), [x, w, s, table], expected)


@on_x86
@pytest.mark.parametrize("isa", ["avx2", "avx512vnni"])
@pytest.mark.parametrize(("decoder", "dtype", "bits", "scales"), CASES)
def test_the_fields_of_a_byte_share_one_widening_load(decoder, dtype, bits, scales, isa):
    loop = hot_loop(assembly(product(decoder, dtype, bits, scales, 4096), isa), "vfmadd")
    assert count(loop, "vpmov[sz]xbd") * 8 // bits == count(loop, "vfmadd")
    assert not count(loop, "vps[lr][la]w|vpextr|vpinsrb|vinsertps|vgather|vpmin")
