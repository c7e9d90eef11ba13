"""Helpers that many tests share: short ways to write programs, check schedules and run commands."""

import re
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tilewright.cli import main
from tilewright.programs.reference.checking import Reference
from tilewright.scheduler.building.checks import find_mismatch

ROOT = Path(__file__).parent.parent


def _buffers(text):
    for name, shape, dtype in re.findall(r"(\w+)\[([^\]]*)\](?::(\w+))?", text):
        yield name, f'({shape}{"," * bool(shape)}), "{dtype or "float32"}"'


def script(arguments, temporaries, *blocks):
    """Returns the TVMScript of a program, from a short description.

    Buffers are written as ``X[4, 8]:int32``, and are float32 by default. A block is a tuple of its
    name, its axes, its statement and perhaps an ``init`` statement. Axes are written as ``i=4,
    k=8R``, where ``R`` marks a reduction axis.
    """
    signature = ", ".join(f"{name}: T.Buffer({rest})" for name, rest in _buffers(arguments))
    lines = ["@T.prim_func", f"def main({signature}):"]
    lines += [f"    {name} = T.alloc_buffer({rest})" for name, rest in _buffers(temporaries)]
    for name, axes, statement, *init in blocks:
        names, extents, kinds = zip(*re.findall(r"(\w+)=(\d+)(R?)", axes), strict=True)
        loops = ", ".join(f"{axis}_" for axis in names)
        remap = f'T.axis.remap("{"".join(kind or "S" for kind in kinds)}", [{loops}])'
        lines += [
            f"    for {loops} in T.grid({', '.join(extents)}):",
            f'        with T.block("{name}"):',
            f"            {', '.join(names)} = {remap}",
            *(f"            with T.init():\n                {first}" for first in init),
            *(f"            {line}" for line in statement.splitlines()),
        ]
    return "\n".join(lines) + "\n"


def program(arguments, temporaries, *blocks):
    """Returns the parsed program that ``script`` describes."""
    return tw.parse(script(arguments, temporaries, *blocks))


def chain(m=10, n=14):
    """Returns a program of two elementwise blocks: "scale" writes P, and "shift" reads it."""
    return program(
        f"X[{m}, {n}] Y[{m}, {n}]",
        f"P[{m}, {n}]",
        ("scale", f"i={m}, j={n}", "P[i, j] = X[i, j] * 2.0"),
        ("shift", f"i={m}, j={n}", "Y[i, j] = P[i, j] + 1.0"),
    )


def assert_matches_reference(sch, target="cpu", **checking):
    """Compiles a schedule, asserts that it matches the reference, and returns the kernel."""
    kernel = tw.compile(sch, target, check=False)
    assert find_mismatch(kernel, Reference(sch.program, **checking), tw.target(target)) is None
    return kernel


def refusal(sch, primitive, *args, **options):
    """Asserts that a step is refused cleanly and changes nothing, and returns the message."""
    before = str(sch), len(sch.trace)
    with pytest.raises(tw.ScheduleError) as caught:
        getattr(sch, primitive)(*args, **options)
    assert (str(sch), len(sch.trace)) == before
    assert not hasattr(caught.value, "__notes__"), caught.value.__notes__
    assert str(caught.value).startswith(f"{primitive}(")
    return str(caught.value)


def validation_errors(code):
    """Returns what spirv-val objects to in a SPIR-V module, or an empty string."""
    environment = {0: "vulkan1.0", 6: "vulkan1.3"}.get(code[5], "vulkan1.1")
    command = ["spirv-val", "--target-env", environment, "-"]
    done = subprocess.run(command, input=code, capture_output=True, check=False)
    return done.stderr.decode() if done.returncode else ""


def run_cli(capsys, *arguments):
    """Runs the ``tilewright`` command in this process. Returns its status, stdout and stderr."""
    try:
        status = main(list(map(str, arguments)))
    except SystemExit as stop:
        status = stop.code
    return status, *capsys.readouterr()


def output_of(*command, **options):
    """Runs a command, asserts that it succeeds, and returns its stdout."""
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=300, check=False, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_python(code, *arguments, **options):
    """Runs Python code in a new process, asserts that it succeeds, and returns its stdout."""
    return output_of(sys.executable, "-c", textwrap.dedent(code), *arguments, **options)


def is_alive(pid):
    """Whether a process exists and is not a zombie."""
    try:
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


def random_inputs(program, seed=0):
    rng, arrays = np.random.default_rng(seed), []
    for argument in program.arguments:
        if argument.role != "output":
            is_float = "float" in argument.dtype
            drawn = rng.uniform(*((-1, 1) if is_float else (-100, 100)), argument.shape)
            arrays.append(np.asarray(drawn).astype(argument.dtype))
    return arrays


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)
