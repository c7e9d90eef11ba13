"""A module whose ``main`` allocates its operands and calls a matmul, run on Vulkan in float64."""

import sys

import tilewright as tw

N = int(sys.argv[1]) if len(sys.argv) > 1 else 2048

program = tw.parse(f"""
class Module:
    @T.prim_func
    def matmul(A: T.Buffer(({N}, {N}), "float64"), B: T.Buffer(({N}, {N}), "float64"),
               C: T.Buffer(({N}, {N}), "float64")):
        for i, j, k in T.grid({N}, {N}, {N}):
            with T.block("update"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                C[vi, vj] += A[vi, vk] * B[vk, vj]

    @T.prim_func
    def main(C: T.Buffer(({N}, {N}), "float64")):
        A = T.alloc_buffer(({N}, {N}), "float64")
        B = T.alloc_buffer(({N}, {N}), "float64")
        for i, j in T.grid({N}, {N}):
            with T.block("ones"):
                vi, vj = T.axis.remap("SS", [i, j])
                A[vi, vj] = T.float64(1)
                B[vi, vj] = T.float64(1)
                C[vi, vj] = T.float64(1)
        Module.matmul(A, B, C)
""")

c = tw.compile(program, "vulkan")()
assert (c == N + 1).all()
print(f"Every element is {c[0, 0]:.0f}.")
