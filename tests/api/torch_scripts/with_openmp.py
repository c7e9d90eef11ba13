"""Checks that a kernel runs inside an OpenMP region, which ends even if the call fails.

It also checks that a forked child, which has no OpenMP threads, does not hang in a call, even
of an op that it made itself.
"""

import ctypes
import os
import signal

import torch

import tilewright as tw

torch.set_num_threads(2)
kernel, team_sizes = tw.compile(tw.workloads.matmul(4, 4, 4)), []
team_size, invoke = ctypes.CDLL(torch._C.__file__).omp_get_num_threads, kernel._invoke
kernel._invoke = lambda raw: (team_sizes.append(team_size()), invoke(raw))
op, ones = tw.torch_op(kernel), torch.ones(4, 4)
try:
    op(ones, torch.ones(4, 5))
except tw.TargetError:
    team_sizes.append(team_size())
assert op(ones, ones).tolist() == [[4] * 4] * 4
assert torch.ones(1 << 20).sum() == 1 << 20
if not (child := os.fork()):
    signal.alarm(20)
    os._exit(any(o(ones, ones).tolist() != [[4] * 4] * 4 for o in (op, tw.torch_op(kernel))))
print(team_sizes, os.waitpid(child, 0)[1])
