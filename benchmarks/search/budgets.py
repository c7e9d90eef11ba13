"""How well a budget is spent and kept, and what ``compile`` takes, beside an earlier revision.

Each measurement runs in a new process with an empty cache folder. Imports are not timed.
"""

import argparse
import json
import sqlite3
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import closing
from pathlib import Path

import tilewright as tw

_BUSY_WORKLOADS = ("matmul", "conv_relu", "attention")


def layers(blocks: int) -> tw.Program:
    """Returns alternating products and tanh blocks. No two layers have the same widths."""
    widths = [32 + n % 23 for n in range((blocks + 3) // 2)]
    widths = [width + n // 23 * (n % 2) for n, width in enumerate(widths)]
    shapes = [f'((32, {widths[(n + 1) // 2]}), "float32")' for n in range(blocks + 1)]
    weights = [
        f'W{n}: T.Buffer(({widths[n // 2]}, {widths[n // 2 + 1]}), "float32")'
        for n in range(0, blocks, 2)
    ]
    arguments = [f"T0: T.Buffer{shapes[0]}", *weights, f"T{blocks}: T.Buffer{shapes[-1]}"]
    lines = ["@T.prim_func", f"def main({', '.join(arguments)}):"]
    lines += [f"    T{n} = T.alloc_buffer{shapes[n]}" for n in range(1, blocks)]
    for n in range(blocks):
        inner, width, result = widths[n // 2], widths[n // 2 + 1], f"T{n + 1}[vi, vj]"
        product = f"""\
    for i, j, k in T.grid(32, {width}, {inner}):
        with T.block("b{n}"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                {result} = 0.0
            {result} += T{n}[vi, vk] * W{n}[vk, vj]"""
        activation = f"""\
    for i, j in T.grid(32, {width}):
        with T.block("b{n}"):
            vi, vj = T.axis.remap("SS", [i, j])
            {result} = T.tanh(T{n}[vi, vj] * {0.2 + n / 4096})"""
        lines.append(activation if n % 2 else product)
    return tw.parse("\n".join(lines))


def _program(name: str) -> tw.Program:
    return layers(int(name)) if name.isdecimal() else tw.workloads.from_spec(name)


def _tuned(name: str, seconds: float) -> dict[str, float]:
    program, tune = _program(name), tw.tune
    with tempfile.TemporaryDirectory() as folder:
        db, start = Path(folder, "tuning.db"), time.time()
        trials = tune(program, seconds=seconds, db=db, progress=False).trials
        taken = time.time() - start
        with closing(sqlite3.connect(db)) as connection:
            (first,) = connection.execute("SELECT min(created) FROM trials").fetchone()
    return {"trials": trials, "taken": taken, "first": first - start if first else float("nan")}


def _compiled(name: str) -> dict[str, float]:
    program, build, _ = _program(name), tw.compile, tw.target("cpu")
    start = time.time()
    assert build(program).is_checked
    return {"taken": time.time() - start}


def _in_a_process(environment: dict[str, str], *calls: list[object]) -> list[dict[str, float]]:
    """Makes some calls in one new process: a program and its seconds, or a program to compile."""
    command = [sys.executable, __file__, "--calls", json.dumps(calls)]
    return json.loads(subprocess.check_output(command, env=environment))


def _starts(ours: dict[str, str], theirs: dict[str, str]) -> None:
    calls = [["matmul:m=96,n=96,k=96", 5], ["matmul:m=128,n=128,k=128", 5]]
    results = [_in_a_process(environment, *calls) for environment in (ours, theirs)]
    for name, new, old in zip(("first", "second"), *results, strict=True):
        print(
            f"{name} call: first trial after {new['first']:.2f} s against {old['first']:.2f} s "
            f"({new['first'] / old['first']:.2f}), {new['trials']} trials against {old['trials']}"
        )


def _trials(ours: dict[str, str], theirs: dict[str, str]) -> None:
    for name in _BUSY_WORKLOADS:
        new, old = (_in_a_process(e, [name, 30])[0]["trials"] for e in (ours, theirs))
        print(f"{name}: {new} trials in 30 s against {old} ({new / old:.2f})")


def _overruns(ours: dict[str, str], _: dict[str, str]) -> None:
    cases = [(name, 5) for name in ("matmul", "attention", "10", "50", "200")] + [("200", 20)]
    for name, seconds in cases:
        (run,) = _in_a_process(ours | {"TILEWRIGHT_CACHE_MB": "0"}, [name, seconds])
        print(
            f"{name}{' blocks' * name.isdecimal()}, {seconds} s: took "
            f"{run['taken'] / seconds:.2f} of the budget, for {run['trials']} trials"
        )


def _compiles(ours: dict[str, str], _: dict[str, str]) -> None:
    cold = {}
    for name in ("matmul:m=128,n=128,k=128", "matmul", "attention", "50", "500"):
        cold[name], warm = (_in_a_process(ours, [name])[0]["taken"] for _ in range(2))
        print(
            f"{name}{' blocks' * name.isdecimal()}: {cold[name]:.2f} s cold, {warm:.3f} s warm "
            f"({warm / cold[name]:.3f})"
        )
    print(f"500 blocks over 50 blocks: {cold['500'] / cold['50']:.1f}")


def main() -> None:
    # A measurement runs as a plain script under another revision, which has no `benchmarks`.
    from benchmarks.releases import FIRST_RELEASE, environment_of

    parts = {"starts": _starts, "trials": _trials, "overruns": _overruns, "compiles": _compiles}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    parser.add_argument("--revision", default=FIRST_RELEASE)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        environments = (
            environment_of(None, Path(ours)),
            environment_of(options.revision, Path(theirs)),
        )
        for part in options.parts or parts:
            parts[part](*environments)
            sys.stdout.flush()


if __name__ == "__main__":
    if sys.argv[1:2] == ["--calls"]:
        warnings.simplefilter("ignore", RuntimeWarning)
        requested = json.loads(sys.argv[2])
        print(json.dumps([_tuned(*call) if call[1:] else _compiled(*call) for call in requested]))
    else:
        main()
