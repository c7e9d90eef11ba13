"""Tune a float32 matmul on a real GPU, and time it beside cuBLAS with TF32 off.

Needs a CUDA build of PyTorch. Both sides work on arrays that stay on the device, and are timed by
the device's own clock.
"""

import argparse
import statistics

import numpy as np
import torch

import tilewright as tw


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=4096)
    parser.add_argument("--seconds", type=float, default=60)
    options, target = parser.parse_args(), tw.target("vulkan")
    if target.profile.kind != "gpu" or not torch.cuda.is_available():
        raise SystemExit(f"This needs a GPU with Vulkan and CUDA, and has {target.profile.name}.")
    torch.backends.cuda.matmul.allow_tf32 = False
    program = tw.workloads.matmul(*[options.size] * 3)
    kernel = tw.tune(program, target, seconds=options.seconds).kernel
    arrays = np.random.default_rng(0).random((3, options.size, options.size), np.float32)
    ours, (a, b, c) = list(map(target.array, arrays)), torch.from_numpy(arrays).cuda()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    ratios = []
    for _ in range(21):
        kernel(*ours)
        start.record()
        torch.matmul(a, b, out=c)
        end.record()
        end.synchronize()
        ratios.append(start.elapsed_time(end) / 1e3 / kernel.seconds)
    np.testing.assert_allclose(ours[2].numpy(), c.cpu().numpy(), rtol=1e-4)
    print(f"{target.machine}: {statistics.median(ratios):.2f} times cuBLAS's speed")


if __name__ == "__main__":
    main()
