"""Compile a matmul within a phone's limits, and run it on any local device that meets them."""

import numpy as np

import tilewright as tw

kernel = tw.compile(tw.workloads.matmul(m=16, n=16, k=16), "vulkan:profile=mobile")

a, b = np.random.default_rng(0).random((2, 16, 16), np.float32)
np.testing.assert_allclose(kernel(a, b), a @ b, rtol=1e-5)
print("It matches NumPy.")
