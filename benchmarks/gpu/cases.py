"""The programs that the GPU benchmarks take: the twelve of the catalogue, and sixteen others."""

from collections.abc import Callable
from functools import partial

import tilewright as tw
from benchmarks.cpu import programs
from tilewright.programs.catalogue.workloads import CATALOGUE

LARGE_MATMUL = "matmul:m=4096,n=4096,k=4096"
TWELVE = list(CATALOGUE)[:12]
SIXTEEN: dict[str, Callable[[], tw.Program]] = {
    "rms_norm": partial(programs.rms_norm, 512, 2048),
    "rope": partial(programs.rope, 32, 256, 128),
    "swiglu": partial(programs.swiglu, 64, 1536, 576),
    "causal_attention": partial(programs.causal_attention, 8, 1024, 64),
    "decode_attention": partial(programs.decode_attention, 32, 8, 2048, 64),
    "int4_gemv": partial(programs.int4_linear, 1, 4096, 4096),
    "skinny_linear": partial(programs.linear, 8, 3072, 768),
    "conv_nchw": partial(programs.conv_nchw, 14, 256, 256, 3, 1),
    "conv_stem": partial(programs.conv_nchw, 224, 3, 64, 7, 2),
    "max_pool": partial(programs.pool, 64, 112),
    "heat_3d": partial(programs.heat_3d, 130),
    "harris": partial(programs.harris, 1080, 1920),
    "contraction": partial(programs.contraction, 28),
    "nearest_centre": partial(programs.nearest_centre, 8192, 256, 64),
    "transpose": partial(programs.transpose, 2048, 1024),
    "dot": partial(programs.dot, 2_000_000),
}
ALL = [*TWELVE, *SIXTEEN]


def program_named(name: str) -> tw.Program:
    """Takes one of the sixteen names, or any workload of the catalogue with its options."""
    return SIXTEEN[name]() if name in SIXTEEN else tw.workloads.from_spec(name)
