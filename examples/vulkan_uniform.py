"""A weight tagged with an encoding, which a hook places in uniform memory."""

import numpy as np

import tilewright as tw

program = tw.workloads.matmul(m=100, n=32, k=32).with_encoding("B", "constant")


def memory_space(shape, dtype, encoding):
    return "uniform" if encoding == "constant" else None


target = tw.target("vulkan")
kernel = tw.compile(program, target, memory_space=memory_space)

rng = np.random.default_rng(0)
x, weight = rng.random((100, 32), np.float32), rng.random((32, 32), np.float32)
resident = target.array(weight)
np.testing.assert_allclose(kernel(x, resident).numpy(), x @ weight, rtol=1e-5)
print("It matches NumPy.")
