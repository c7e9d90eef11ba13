"""A float64 matrix product on two ranks, by ScaLAPACK and by PyTorch's DTensor.

Each function yields the library's routes by name, after comparing each one's result with NumPy's.
"""

import ctypes
import itertools
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

Routes = Iterator[tuple[str, Callable[[], object]]]
BLOCK_SIZES = (64, 128, 256, 512, 1024)
_PANEL_WIDTH = (
    "int panel_width = 32; int pilaenv_(int *context, char *type) { return panel_width; }"
)
"""PBLAS takes the width of its panels from this function, which sites are meant to replace."""


def _references(*values: object) -> list[object]:
    """Returns the arguments of a Fortran routine."""
    kinds = {int: ctypes.c_int, float: ctypes.c_double, bytes: ctypes.c_char}
    return [
        ctypes.c_void_p(v.ctypes.data)
        if isinstance(v, np.ndarray)
        else ctypes.pointer(kinds[type(v)](v))
        for v in values
    ]


class Scalapack:
    """Debian's ScaLAPACK for Open MPI, on the system's OpenBLAS."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._rank, shim = rank, folder / f"panel_width{rank}.so"
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", shim]
        subprocess.run(command, input=_PANEL_WIDTH, text=True, check=True)
        self._width = ctypes.c_int.in_dll(ctypes.CDLL(str(shim), ctypes.RTLD_GLOBAL), "panel_width")
        self._library, self._contexts = ctypes.CDLL("libscalapack-openmpi.so.2.2"), []
        blas = ctypes.CDLL("libopenblas.so.0")
        blas.openblas_get_config.restype = ctypes.c_char_p
        self.blas = blas.openblas_get_config().decode()
        for grid in ((2, 1), (1, 2)):
            self._library.Cblacs_get(0, 0, ctypes.byref(context := ctypes.c_int()))
            self._library.Cblacs_gridinit(ctypes.byref(context), b"R", *grid)
            self._contexts.append(context.value)

    def _share(self, whole: np.ndarray, dim: int, block: int) -> tuple[np.ndarray, list[object]]:
        """Returns this rank's blocks of a matrix, and the four arguments that describe them."""
        is_own = np.arange(whole.shape[dim]) // block % 2 == self._rank
        own = np.asfortranarray(np.compress(is_own, whole, dim))
        fields = [1, self._contexts[dim], *whole.shape, block, block, 0, 0, max(len(own), 1)]
        return own, [own, 1, 1, np.array(fields, np.int32)]

    def routes(self, a: np.ndarray, b: np.ndarray, c: np.ndarray, a_dim: int) -> Routes:
        """Its operands lie in blocks already, so it pays nothing to reach its own layout.

        The same dimensions are cut as for the others, along either axis of its grid.
        """
        for block, dim in itertools.product(BLOCK_SIZES, (0, 1)):
            if 2 * block > len(c):
                continue
            # On a grid of one row, ranks hold columns, so it computes the transposed product.
            a_part = self._share(a if a_dim == dim else a.T, dim, block)[1]
            b_part, (expected, c_part) = (
                self._share(x.T if dim else x, dim, block) for x in (b, c)
            )
            c_part[0] = got = np.empty_like(expected)
            flag = b"T" if a_dim else b"N"
            head = [b"N", flag, *c.T.shape, len(b), 1.0, *b_part[1], *a_part]
            head = head if dim else [flag, b"N", *c.shape, len(b), 1.0, *a_part, *b_part[1]]

            def call(values=(*head, 0.0, *c_part), block=block) -> None:
                self._width.value = block
                self._library.pdgemm_(*_references(*values))

            call()
            np.testing.assert_allclose(got, expected, atol=1e-9)
            yield f"blocks of {block} on {('2x1', '1x2')[dim]}", call


class DTensor:
    """PyTorch's sharded tensors over Gloo, the one back end for CPUs that its wheel has."""

    def __init__(self, folder: Path, rank: int) -> None:
        import torch.distributed

        torch.set_num_threads(1)
        store = f"file://{folder / 'gloo'}"
        torch.distributed.init_process_group("gloo", store, world_size=2, rank=rank)
        self._rank, self._mesh = rank, torch.distributed.init_device_mesh("cpu", (2,))

    def routes(self, a: np.ndarray, b: np.ndarray, c: np.ndarray, a_dim: int) -> Routes:
        import torch
        from torch.distributed import tensor

        def sharded(whole: np.ndarray, dim: int) -> torch.Tensor:
            own = torch.from_numpy(np.array_split(whole, 2, dim)[self._rank].copy())
            return tensor.DTensor.from_local(own, self._mesh, [tensor.Shard(dim)])

        x, y, rows = sharded(a, a_dim), sharded(b, 0), [tensor.Shard(0)]
        products = {"its own choice": lambda: x @ y}
        if not a_dim:
            products["B gathered"] = lambda: x @ y.redistribute(placements=[tensor.Replicate()])
        for name, product in products.items():

            def call(product=product) -> np.ndarray:
                return product().redistribute(placements=rows).to_local().numpy()

            np.testing.assert_allclose(call(), np.array_split(c, 2)[self._rank], atol=1e-9)
            yield name, call
