"""Checks custom ops, and that each baseline library computes the same as each workload."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright.programs.catalogue.library_calls import LIBRARIES
from tilewright.programs.reference.checking import Reference
from tilewright.scheduler.sweeps.baselines import checked_baselines

sys.path.append(str(Path(__file__).parents[2]))
from support import program

SYMBOLIC = """
@T.prim_func
def main(x: T.handle, total: T.Buffer((3,), "float32"), y: T.handle, alpha: T.float32):
    n = T.int32()
    X, Y = T.match_buffer(x, (n, 3), "float32"), T.match_buffer(y, (n, 3), "float32")
    for i, j in T.grid(n, 3):
        Y[i, j] = X[i, j] * alpha
        total[j] += X[i, j]
"""

kernel, addresses = tw.compile(tw.workloads.matmul(5, 6, 7)), []
invoke = kernel._invoke
kernel._invoke = lambda raw: (addresses.append([address.value for address in raw]), invoke(raw))
product, a, b = tw.torch_op(kernel, "product"), torch.rand(5, 7), torch.rand(7, 6)
c = torch.ops.tilewright.product(a, b)
assert addresses == [[a.data_ptr(), b.data_ptr(), c.data_ptr()]]
torch.testing.assert_close(product(a, b.T.contiguous().T), a @ b)
torch.library.opcheck(product, (a, b))
with pytest.raises(tw.TargetError, match="argument A must have type float32"):
    product(a.double(), b)
with pytest.raises(tw.TargetError, match="already"):
    tw.torch_op(kernel, "product")
with pytest.raises(RuntimeError, match="no autograd formula"):
    product(a.clone().requires_grad_(), b).sum().backward()

layer = tw.torch_op(tw.compile(tw.workloads.matmul(5, 6, 7), constants={"B": b.T.contiguous().T}))
torch.testing.assert_close(layer(a), a @ b)
torch.library.opcheck(layer, (a,))

scale, total = tw.torch_op(tw.compile(tw.parse(SYMBOLIC))), torch.zeros(3, 2)[:, 0]
compiled = torch.compile(
    lambda x, t: scale(x, t, 2.0) + 1, fullgraph=True, dynamic=True, backend="aot_eager"
)
for rows in (4, 9):
    assert compiled(torch.ones(rows, 3), total).tolist() == [[3] * 3] * rows
assert total.tolist() == [13] * 3

weights = {"B": b.contiguous()}
ranged = tw.compile(tw.workloads.matmul(None, 6, 7), sizes={"m": [1, 99]}, constants=weights)
compiled = torch.compile(tw.torch_op(ranged), fullgraph=True, dynamic=True, backend="aot_eager")
compiled(torch.ones(5, 7))
with torch.compiler.set_stance("fail_on_recompile"):
    for x in map(torch.randn, [(2, 7), (50, 7), (131, 7)]):
        torch.testing.assert_close(compiled(x), x @ b)

two_outputs = program(
    "X[4]:bfloat16 Y[4]:bfloat16 Z[4]:int32",
    "",
    ("twice", "i=4", "Y[i] = X[i] + X[i]"),
    ("whole", "i=4", "Z[i] = T.int32(X[i])"),
)
y, z = tw.torch_op(tw.compile(two_outputs))(torch.full([4], 1.5, dtype=torch.bfloat16))
assert (y.dtype, y.tolist(), z.tolist()) == (torch.bfloat16, [3] * 4, [1] * 4)

for spec in [
    "matmul_f64:m=5,n=6,k=7",
    "int8_matmul_add:m=24,n=8,k=16",
    "dense_gelu:m=5,n=6,k=7",
    "batch_matmul:batch=2,m=5,n=6,k=7",
    "gemv:m=5,k=7",
    "conv_relu:height=9,width=8,channels=3,filters=4,stride=2,padding=2,dilation=2",
    "depthwise:height=9,width=8,channels=3,kernel=2,padding=0",
    "softmax:rows=3,cols=5",
    "layer_norm:rows=3,cols=5",
    "attention:heads=2,length=5,width=3",
]:
    workload = tw.workloads.from_spec(spec)
    inputs = list(map(np.array, Reference(workload).inputs.values()))
    expected = [tw.compile(tw.Schedule(workload))(*inputs)]
    options = tw.workloads.parsed_spec(spec)
    calls, reasons = checked_baselines(LIBRARIES, workload, options, inputs, expected)
    assert "torch" in calls, (spec, reasons)
    assert set(reasons.values()) <= {"it has no such operation"}, (spec, reasons)
print("done")
