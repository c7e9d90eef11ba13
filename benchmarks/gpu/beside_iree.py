"""Tunes workloads on Vulkan, and times each kernel beside IREE's on the same device.

Both sides take arrays that are already on the device, allocate their output, and are timed through
their Python call. It needs ``pip install '.[vulkan,bench]'`` and an otherwise idle machine.
"""

import argparse
import gc
import statistics
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from iree import compiler, runtime

import tilewright as tw
from benchmarks.gpu.iree_programs import module_for
from tilewright.primitives.schedule import scheduled_func
from tilewright.programs.dtypes import Array
from tilewright.programs.reference.checking import Reference
from tilewright.scheduler.measuring.timing import format_seconds, median_turns
from tilewright.targets.spirv.target import VulkanTarget

SHAPES = [
    "matmul:m=512,n=512,k=512",
    "matmul_prime:m=251,n=257,k=241",
    "matmul_f64:m=256,n=256,k=256",
    "int8_matmul_add:m=256,n=256,k=256",
    "dense_gelu:m=64,n=768,k=256",
    "batch_matmul",
    "gemv:m=2048,k=2048",
    "conv_relu:height=28,width=28",
    "depthwise",
    "softmax:rows=1024",
    "layer_norm",
    "attention:heads=4,length=128",
]
"""The twelve workloads, made smaller where a software driver would take too long."""


def iree_call(program: tw.Program, inputs: list[Array]) -> Callable[[], runtime.DeviceArray]:
    """Compiles a workload with IREE, and returns a call of it on device copies of ``inputs``."""
    flags = ["--iree-hal-target-device=vulkan"]
    if any(array.dtype in (np.float64, np.int8) for array in inputs):
        flags += ["--iree-input-demote-f64-to-f32=false", "--iree-vulkan-target=ampere"]
    code = compiler.compile_str(
        module_for(program.name, inputs), extra_args=flags, input_type="stablehlo"
    )
    context = runtime.SystemContext(config=runtime.Config("vulkan"))
    context.add_vm_module(runtime.VmModule.copy_buffer(context.instance, code))
    resident = [runtime.asdevicearray(context.config.device, array) for array in inputs]
    return lambda: context.modules.module["main"](*resident)


def to_host(array: runtime.DeviceArray) -> Array:
    """Copies through a staging buffer, since IREE's own ``to_host`` fails on Vulkan's alignment."""
    device, view = array._device, array._buffer_view
    source, usage = view.get_buffer(), runtime.BufferUsage
    staging = device.allocator.allocate_buffer(
        memory_type=int(runtime.MemoryType.HOST_LOCAL | runtime.MemoryType.DEVICE_VISIBLE),
        allowed_usage=int(usage.TRANSFER_TARGET | usage.MAPPING_SCOPED),
        allocation_size=source.byte_length(),
    )
    semaphore = device.create_semaphore(0)
    before, after = (runtime.HalFence.create_at(semaphore, n) for n in (0, 1))
    device.queue_copy(source, staging, wait_semaphores=before, signal_semaphores=after)
    after.wait()
    return np.array(staging.map().asarray(view.shape, array.dtype))


def measure(spec: str, target: VulkanTarget, seconds: float, db: Path) -> float | None:
    """Prints a workload's row. Returns IREE's time divided by ours, or None if IREE fails."""
    program = tw.workloads.from_spec(spec)
    reference, output = Reference(program), program.arguments[-1].name
    inputs = [np.array(reference.inputs[a.name]) for a in program.arguments if a.role == "input"]
    result = tw.tune(program, target, seconds=seconds, db=db, progress=False)
    resident = list(map(target.array, inputs))
    if fault := reference.compare({output: result.kernel(*resident).numpy()}):
        raise SystemExit(f"{spec}: {fault}")
    emit = partial(target.plan, program, scheduled_func(result.schedule))
    emit_seconds = statistics.median(
        timeit.repeat(emit, "gc.enable()", number=1, globals={"gc": gc})
    )
    calls, ratio, theirs = (
        [lambda: (result.kernel(*resident), target.wait())],
        None,
        "does not compile",
    )
    try:
        calls.append(iree_call(program, inputs))
        np.testing.assert_allclose(to_host(calls[1]()), calls[0]().numpy(), rtol=1e-3, atol=1e-3)
    except AssertionError:
        theirs = "wrong result"
        calls.pop()
    except compiler.CompilerToolError:
        pass
    own, *other = median_turns(calls, rounds=5, turn=0.1)
    if other:
        ratio, theirs = other[0] / own, format_seconds(other[0])
    columns = [f"`{spec}`", format_seconds(own), theirs, f"{ratio:.2f}" if ratio else ""]
    failures = f" {result.failures}" if result.failures else ""
    columns += [f"{result.trials}{failures}", f"{emit_seconds * 1e3:.0f} ms"]
    print(f"| {' | '.join(columns)} |", flush=True)
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=SHAPES)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--db", type=Path, help="keep the records here; by default they are new")
    options, target = parser.parse_args(), tw.target("vulkan")
    headings = "| Workload | Ours | IREE | Speed ratio | Trials | To SPIR-V |"
    print(f"{target.machine}\n\n{headings}\n{'|---' * 6}|")
    with tempfile.TemporaryDirectory() as folder:
        db = options.db or Path(folder, "tuning.db")
        ratios = [measure(spec, target, options.seconds, db) for spec in options.workloads]
    found = list(filter(None, ratios))
    mean, median = statistics.geometric_mean(found), statistics.median(found)
    print(f"\nGeometric mean {mean:.2f}, median {median:.2f}")


if __name__ == "__main__":
    main()
