"""An op's kernel runs while PyTorch's other threads wait, also after an error, and after a fork."""

import ctypes
import os
import signal

import torch

import tilewright as tw

torch.set_num_threads(2)
kernel, teams = tw.compile(tw.workloads.matmul(4, 4, 4)), []
team_size, enter = ctypes.CDLL(torch._C.__file__).omp_get_num_threads, kernel._enter
kernel._enter = lambda raw: (teams.append(team_size()), enter(raw))
op, ones = tw.torch_op(kernel), torch.ones(4, 4)
try:
    op(ones, torch.ones(4, 5))
except tw.TargetError:
    teams.append(team_size())
assert op(ones, ones).tolist() == [[4] * 4] * 4
assert torch.ones(1 << 20).sum() == 1 << 20
if not (child := os.fork()):
    signal.alarm(20)
    os._exit(op(ones, ones).tolist() != [[4] * 4] * 4)
print(teams, os.waitpid(child, 0)[1])
