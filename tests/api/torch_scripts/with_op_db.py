"""Runs a sample of PyTorch's own operator tests through the back end."""

from benchmarks.models.op_db import outcome

NAMES = """
    addmm argmax as_strided_copy cat cumsum diagonal_copy div.floor_rounding expm1 gather index_copy
    log_softmax nn.functional.avg_pool2d nn.functional.conv_transpose2d nn.functional.group_norm
    nn.functional.interpolate.bilinear nn.functional.pad.reflect repeat roll slice_scatter var
    """
lines = [outcome(name, samples=2, schedules=n % 4 == 0) for n, name in enumerate(NAMES.split())]
assert all(line.startswith("compiled") for line in lines), lines
print("done")
