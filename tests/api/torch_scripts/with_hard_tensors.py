"""Checks kernels and custom ops on unusual tensors: types, views, devices, sizes and bad data."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

import tilewright as tw

TYPES = """
@T.prim_func
def main(B: T.Buffer((4,), "bfloat16"), M: T.Buffer((4,), "bool"), U: T.Buffer((4,), "uint64"),
         big: T.uint64, flag: T.bool, half: T.float16,
         Twice: T.Buffer((4,), "bfloat16"), Both: T.Buffer((4,), "bool"),
         Half: T.Buffer((), "float16")):
    for i in range(4):
        Twice[i] = B[i] + B[i]
        Both[i] = M[i] and flag
        U[i] = U[i] + big
    Half[()] = half
"""
LOOK_UP = """
@T.prim_func
def main(table: T.handle, row: T.handle, y: T.handle):
    rows, width, n = T.int32(), T.int32(), T.int32()
    Table = T.match_buffer(table, (rows, width), "float32")
    Row, Y = T.match_buffer(row, (n,), "int64"), T.match_buffer(y, (n, width), "float32")
    for i, j in T.grid(n, width):
        Y[i, j] = Table[Row[i], j]
"""


class Unversioned(torch.Tensor):
    """A tensor as PyTorch exports it before 2.9."""

    def __dlpack__(self):
        return self.as_subclass(torch.Tensor).__dlpack__()


types = tw.compile(tw.parse(TYPES))
b, m, u = torch.arange(4).bfloat16(), torch.arange(4) > 1, torch.ones(4, dtype=torch.uint64)
twice, both, half = tw.torch_op(types)(b, m, u, 2**63 + 1, True, 0.1)
assert (twice.dtype, twice.tolist(), both.tolist()) == (b.dtype, [0, 2, 4, 6], m.tolist())
assert (u.tolist(), half.item()) == ([2**63 + 2] * 4, torch.tensor(0.1).half().item())
types(b + 1, m, u, 2**63, torch.tensor(False), 0, twice.as_subclass(Unversioned), both, half)
assert (twice.tolist(), both.any(), u.tolist()) == ([2, 4, 6, 8], False, [2] * 4)

kernel = tw.compile(tw.parse(LOOK_UP))
op, table, row = tw.torch_op(kernel), torch.rand(5, 3), torch.tensor([4, 0])
negated = torch.tensor([[1 + 2j]]).conj().imag
assert op(negated, row[1:]).item() == -2
for tensor, message in (
    (negated, r"Table is a view whose memory lacks its sign\. Call \.resolve_neg"),
    (table.to("meta"), "Table cannot be shared"),
    (table.clone().requires_grad_(), "Table cannot be shared"),
    (table.to_sparse(), "Table cannot be shared"),
    (torch._efficientzerotensor(5, 3), "Table cannot be shared"),
):
    with pytest.raises(tw.TargetError, match=message):
        kernel(tensor, row[1:])
assert op(table, row[:0]).shape == kernel(table, row[:0]).shape == (0, 3)
assert torch.equal(tw.torch_op(kernel.bind(Table=table))(row), table[row])
with pytest.raises(tw.TargetError, match=r"Y has the shape \(1048576, 1048576\)"):
    op(torch.empty(1, 1 << 20), torch.empty(1 << 20, dtype=row.dtype))

on_meta = op(table.to("meta"), row.to("meta"))
assert (on_meta.device.type, on_meta.shape) == ("meta", (2, 3))
with pytest.raises(tw.TargetError, match=r"Row must be int64\[2\], not int32\[2\]"):
    op(table.to("meta"), row.int().to("meta"))
with pytest.raises(tw.TargetError, match="argument Row is on meta"):
    op(table, row.to("meta"))
with FakeTensorMode(), pytest.raises(tw.TargetError, match="argument Table is on cuda"):
    op(torch.empty(5, 3, device="cuda"), torch.empty(2, dtype=row.dtype, device="cuda"))

compiled = torch.compile(
    lambda r: op(table, r) + 1, fullgraph=True, dynamic=True, backend="aot_eager"
)
for call in (lambda r: op(table, r) + 1, compiled):
    with pytest.raises(tw.TargetError, match="an index into Table"):
        call(torch.tensor([1, 5, 2]))
    assert torch.equal(call(row), table[row] + 1)
print("done")
