"""Runs a CPU export in another process, such as an emulator, through its header and C interface."""

import struct
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import tilewright as tw
from tilewright.programs.dtypes import numpy_type
from tilewright.programs.signature import Argument
from tilewright.targets.cpu.c_compiler import find_c_compiler
from tilewright.targets.cpu.instruction_sets import INSTRUCTION_SETS
from tilewright.targets.runtime.manifest import Manifest, arguments_from_json, bound_sizes_from_json

TARGET = "cpu:isa=neon,threads=3"
WITH_DOTPROD, WITHOUT_DOTPROD = "neoverse-n1", "cortex-a53"
"""Two of QEMU's CPUs: one of Armv8.2, and one of Armv8.0."""
_DEBIAN_LIBRARIES = "/usr/aarch64-linux-gnu"

_CALLER = """
#define _GNU_SOURCE
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#include "{symbol}.h"

/* An export starts no more threads than it has cores, so this claims to have eight. */
int sched_getaffinity(pid_t process, size_t size, cpu_set_t *cpus) {{
    memset(cpus, 0, size);
    for (int n = 0; n < 8; n++) CPU_SET(n, cpus);
    return 0;
}}

typedef struct {{ char *pages, *data; size_t mapped, size; }} Block;

/* Reads an argument into memory that starts or ends at a page which faults. */
static Block receive(int is_at_end) {{
    Block b;
    if (!fread(&b.size, 8, 1, stdin)) exit(0);
    size_t page = getpagesize(), rounded = (b.size + page - 1) / page * page;
    b.pages = mmap(NULL, b.mapped = rounded + 2 * page, 0, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (b.pages == MAP_FAILED) abort();
    if (rounded && mprotect(b.pages + page, rounded, PROT_READ | PROT_WRITE)) abort();
    b.data = b.pages + page + is_at_end * (rounded - b.size);
    if (fread(b.data, 1, b.size, stdin) != b.size) abort();
    return b;
}}

int main(void) {{
    for (int call = 1;; call++) {{
        Block b[{count}];
        for (int n = 0; n < {count}; n++) b[n] = receive(call % 2);
        int status = {symbol}({arguments});
        for (int n = 0; n < {count}; n++) {{
            fwrite(b[n].data, 1, b[n].size, stdout);
            munmap(b[n].pages, b[n].mapped);
        }}
        printf("%d %s\\n", status, {symbol}_error(status));
        fflush(stdout);
    }}
}}
"""


class CrashError(Exception):
    """The process died. This is no ``tw.Error``, which a check might expect of bad data."""


def qemu(cpu: str) -> list[str]:
    return ["qemu-aarch64", "-cpu", cpu, "-L", _DEBIAN_LIBRARIES]


def _sent_type(argument: Argument) -> str:
    """A scalar travels in 64 bits, and C converts it to the parameter's type."""
    if "float" in argument.dtype:
        return "float64"
    return "uint64" if argument.dtype == "uint64" else "int64"


def build_caller(folder: Path, fields: dict, arguments: Sequence[Argument]) -> Path:
    """Compiles a program that calls a library with the arguments that it reads from its input."""
    c_types = {"float64": "double", "uint64": "uint64_t", "int64": "int64_t"}
    casts = [
        f"*({c_types[_sent_type(a)]} *)" if a.role == "scalar" else "(void *)" for a in arguments
    ]
    passed = ", ".join(f"{cast}b[{n}].data" for n, cast in enumerate(casts))
    symbol = fields["symbol"]
    text = _CALLER.format(symbol=symbol, count=len(arguments), arguments=passed)
    (folder / "caller.c").write_text(text)
    compiler = find_c_compiler(INSTRUCTION_SETS[fields["isa"]].architecture)
    compiler.run(["caller.c", "-L.", f"-l{symbol}", "-Wl,-rpath,$ORIGIN", "-o", "caller"], folder)
    return folder / "caller"


class RemoteKernel(tw.Kernel):
    """An export that a C program calls. ``launcher`` is the command that runs that program.

    Calls take turns to put the end and the start of every array beside a page that faults.
    """

    def __init__(self, folder: Path, launcher: Sequence[str]) -> None:
        fields = Manifest(folder)
        arguments = arguments_from_json(fields["arguments"])
        super().__init__(fields["name"], arguments, bound_sizes_from_json(fields))
        self._sizes = [Argument(name, (), "int64", "scalar") for name in fields["sizes"]]
        if not (caller := folder / "caller").exists():
            build_caller(folder, fields, [*arguments, *self._sizes])
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen([*launcher, str(caller)], cwd=folder, **pipes)

    def __enter__(self) -> "RemoteKernel":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.communicate()

    @property
    def threads(self) -> int:
        """How many threads the process has, with any that an emulator keeps for itself."""
        return len(list(Path(f"/proc/{self._process.pid}/task").iterdir()))

    def _run(self, values: Sequence[object], sizes: dict[str, int]) -> None:
        arrays = [
            np.array(self._checked_scalar(n, value), _sent_type(argument))
            if argument.role == "scalar"
            else self._checked_array(n, value, sizes)
            for n, (argument, value) in enumerate(zip(self.arguments, values, strict=True))
        ]
        arrays += [np.array(sizes[size.name], numpy_type(size.dtype)) for size in self._sizes]
        views = [array.reshape(-1).view(np.uint8) for array in arrays]
        for view in views:
            self._process.stdin.write(struct.pack("<Q", view.size))
            self._process.stdin.write(view.data)
        self._process.stdin.flush()
        # Inputs come back too, so that a check sees one that the kernel has changed.
        for view in views:
            self._process.stdout.readinto(view if view.flags.writeable else view.copy())
        if not (line := self._process.stdout.readline().decode()):
            raise CrashError(f"{self.name} ended its process with status {self._process.wait()}")
        status, message = line.strip().split(" ", 1)
        if int(status):
            raise tw.TargetError(f"{self.name}: {message}.")


@contextmanager
def emulated(kernel: tw.Kernel) -> Iterator[dict[str, RemoteKernel]]:
    """Exports an AArch64 kernel, and yields it on an emulated CPU for each version of its code."""
    has_dot = "dot\t" in kernel.source("asm")
    cpus = [WITHOUT_DOTPROD, *[WITH_DOTPROD] * has_dot]
    with TemporaryDirectory() as folder, ExitStack() as stack:
        kernel.export(folder)
        yield {cpu: stack.enter_context(RemoteKernel(Path(folder), qemu(cpu))) for cpu in cpus}
