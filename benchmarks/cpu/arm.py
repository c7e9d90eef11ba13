"""Exports kernels for AArch64, and checks them under QEMU through their C interface.

twelve     the twelve workloads at their default shapes
ragged     the same workloads, at shapes that no tile size divides
sixteen    the wider kinds of program
others     16-bit floats, bytes of either sign, constants, symbolic sizes, and several groups
fuzz       random programs, by the routes of benchmarks.correctness.fuzz_programs

Each kernel runs on three threads, and is compared with the reference on tame and hard data, and
with NumPy. One that has sdot runs on a CPU with that instruction and on one without. Nothing is
timed. On Debian it needs qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross.
"""

import argparse
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import ml_dtypes
import numpy as np
from tvm import te

import tilewright as tw
from benchmarks.correctness.isolation import results_in_children
from benchmarks.correctness.program_fuzzing import judging
from benchmarks.correctness.program_fuzzing.programs import random_program
from benchmarks.correctness.workloads import RAGGED
from benchmarks.gpu.cases import SIXTEEN, TWELVE, program_named
from tilewright.programs.reference.checking import MAX_HARD_SETS, Reference
from tilewright.scheduler.building.provenance import identities_in, provenance_of

from . import symbolic_programs
from .emulation import TARGET, CrashError, emulated
from .numpy_formulas import formula_for
from .programs import axis, program_of

_ROUNDINGS = 200
"""NumPy's float64 result may differ by so many roundings of its largest element."""
_ROUNDINGS_OF_16_BITS = 4


@dataclass(frozen=True)
class ArmCase:
    name: str
    program: tw.Program
    numpy: Callable[..., np.ndarray]
    constants: tuple[str, ...] = ()
    sizes: dict[str, range] = field(default_factory=dict)


def named(name: str) -> ArmCase:
    return ArmCase(name, program_named(name), formula_for(name))


def byte_product(a: str, b: str, m: int, n: int, k: int) -> ArmCase:
    x, w, r = te.placeholder((m, k), a, "A"), te.placeholder((n, k), b, "B"), axis(k)
    y = te.compute(
        (m, n), lambda i, j: te.sum(x[i, r].astype("int32") * w[j, r].astype("int32"), r)
    )
    return ArmCase(f"{a} times {b}, {m} rows", program_of(x, w, y), lambda x, w: x @ w.T)


def layers(count: int, dtype: str = "float32") -> ArmCase:
    """A chain of products, which is cut into several groups. Those of bytes are cut to bytes."""
    x = y = te.placeholder((9, 44), dtype, "X")
    weights = [te.placeholder((44, 44), dtype, f"W{n}") for n in range(count)]
    wide = "int32" if dtype == "int8" else dtype

    def layer(x: te.Tensor, w: te.Tensor) -> te.Tensor:
        r = axis(44)
        y = te.compute(x.shape, lambda i, j: te.sum(x[i, r].astype(wide) * w[j, r].astype(wide), r))
        return te.compute(x.shape, lambda i, j: te.max(y[i, j], 0).astype(dtype))

    def formula(x: np.ndarray, *weights: np.ndarray) -> np.ndarray:
        for w in weights:
            x = np.maximum(x @ w.T, 0)
            x = x.astype(wide).astype(dtype).astype("float64") if dtype == "int8" else x
        return x

    for w in weights:
        y = layer(y, w)
    return ArmCase(f"{count} layers of {dtype}", program_of(x, *weights, y), formula)


def others() -> Iterator[ArmCase]:
    for dtype in ("float16", "bfloat16"):
        for spec in (RAGGED[0], RAGGED[4], RAGGED[7], RAGGED[9], RAGGED[11]):
            yield named(f"{spec},dtype={dtype}")
    for a in ("int8", "uint8"):
        for b in ("int8", "uint8"):
            yield from (byte_product(a, b, m, 211, 131) for m in (1, 97))
    for case in (named(RAGGED[0]), named(RAGGED[3]), byte_product("uint8", "int8", 97, 211, 131)):
        yield replace(case, name=f"{case.name}, B constant", constants=("B",))
    for name, (make, formula) in symbolic_programs.FIVE.items():
        constants = tuple(symbolic_programs.constants_of(program := make()))
        yield ArmCase(f"{name}, n symbolic", program, formula, constants, {"n": range(1, 65)})
    yield from (layers(12, dtype) for dtype in ("float32", "int8"))


GROUPS: dict[str, Callable[[], Iterator[ArmCase]]] = {
    "twelve": lambda: map(named, TWELVE),
    "ragged": lambda: map(named, RAGGED),
    "sixteen": lambda: map(named, SIXTEEN),
    "others": others,
}


def _differs_from_numpy(found: np.ndarray, expected: np.ndarray) -> str | None:
    allowed = 0.0
    if "float" in found.dtype.name:
        roundings = _ROUNDINGS if found.itemsize > 2 else _ROUNDINGS_OF_16_BITS
        allowed = roundings * float(ml_dtypes.finfo(found.dtype).eps) * np.abs(expected).max()
    gap = np.abs(found.astype("float64") - expected.reshape(found.shape)).max()
    return None if gap <= allowed else f"it is {gap:.3g} from NumPy, and {allowed:.3g} is allowed"


def check(case: ArmCase, hard_sets: int = MAX_HARD_SETS) -> tuple[tw.Kernel, dict[str, str | None]]:
    """Returns a case's kernel, and for each emulated CPU what it did wrong there, if anything."""
    reference, arguments = Reference(case.program), case.program.arguments
    constants = {name: reference.inputs[name] for name in case.constants}
    options = {"constants": constants or None, "sizes": case.sizes or None}
    kernel = tw.compile(case.program, TARGET, check=False, **options)
    made = provenance_of(kernel)
    identities = [
        x for pair in zip(made.groups, made.built, strict=True) for x in identities_in(*pair)
    ]
    inputs = {a.name: reference.inputs[a.name] for a in arguments if a.role == "input"}
    expected = case.numpy(*(x.astype("float64") for x in inputs.values()))

    def fault_of(remote: tw.Kernel) -> str | None:
        def call(*values: object) -> None:
            remote(*(x for a, x in zip(arguments, values, strict=True) if a.name not in constants))

        allowing = reference.allowing(case.program, identities)
        verdict = allowing.check(call, True, constants, True, hard_sets)
        if verdict.mismatch or not verdict.is_informative:
            return verdict.mismatch or "the reference cannot tell right from wrong"
        found = remote(*(x for name, x in inputs.items() if name not in constants))
        return _differs_from_numpy(found, expected)

    with emulated(kernel) as remotes:
        return kernel, {cpu: fault_of(remote) for cpu, remote in remotes.items()}


def fuzz_failure(seed: int) -> str | None:
    """Returns what one random program's kernel does wrong, with the program's text."""
    drawn, route = random_program(seed), replace(judging.route_for(seed), target=TARGET)
    try:
        source = tw.parse(drawn.text)
        source = (
            source
            if route.schedule == "predicted"
            else judging.schedule_by_route(source, route, seed)
        )
        with emulated(tw.compile(source, TARGET, check=False)) as remotes:
            faults = (judging.fault_in_kernel(drawn, x, seed, "cpu") for x in remotes.values())
            fault = next(filter(None, faults), None)
    except (tw.Error, CrashError):
        fault = traceback.format_exc()
    return fault and f"program {seed} ({route.schedule}): {fault}\n{drawn.text}"


def _failures_in(group: str) -> int:
    failures = 0
    print("| Program | Origin | Products | Results |\n|---|---|---|---|")
    for case in GROUPS[group]():
        kernel, faults = check(case)
        failures += any(faults.values())
        used = sorted(set(re.findall(r"\t(fmla|[su]dot)\tv", kernel.source("asm"))))
        results = "; ".join(f"{cpu}: {fault or 'right'}" for cpu, fault in faults.items())
        print(f"| `{case.name}` | {kernel.origin} | {', '.join(used)} | {results} |", flush=True)
    return failures


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("groups", nargs="+", choices=[*GROUPS, "fuzz"])
    parser.add_argument("--first", type=int, default=0, help="the first seed to fuzz with")
    parser.add_argument("--count", type=int, default=500, help="how many random programs")
    parser.add_argument("--jobs", type=int, default=2, help="how many processes fuzz")
    options = parser.parse_args()
    failures = sum(_failures_in(group) for group in options.groups if group != "fuzz")
    if "fuzz" in options.groups:
        seeds = range(options.first, options.first + options.count)
        for failure in filter(None, results_in_children(fuzz_failure, seeds, options.jobs)):
            failures += 1
            print(failure, end="\n\n", flush=True)
        print(f"{len(seeds):,} random programs")
    print(f"{failures:,} failures")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
