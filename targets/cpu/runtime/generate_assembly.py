"""Regenerates ``jit_x86_64.s`` and ``jit_aarch64.s`` from ``runtime.c`` and ``jit.c``.

Only a developer who changes those two files runs this. It needs a Clang that is no newer than TVM's
LLVM, and glibc's headers for both architectures, since they differ in the size of a mutex::

    micromamba create -p .clang -c conda-forge clang=19 sysroot_linux-64=2.28 \\
        sysroot_linux-aarch64=2.28
    python targets/cpu/runtime/generate_assembly.py .clang
"""

import hashlib
import subprocess
import sys
from pathlib import Path

ARCHITECTURES = ("x86_64", "aarch64")
_FOLDER = Path(__file__).parent
_FLAGS = ["-std=gnu11", "-O1", "-fPIC", "-Wall", "-Wextra", "-Werror", "-S", "-fno-ident"]
_FLAGS += ["-fno-addrsig", "-fno-verbose-asm"]


def source_text() -> str:
    return "".join((_FOLDER / name).read_text() for name in ("runtime.c", "jit.c"))


def first_line(source: str) -> str:
    """Returns the comment by which a test sees whether the assembly is stale."""
    digest = hashlib.sha256(source.encode()).hexdigest()
    return f"/* Do not edit. generate_assembly.py made this from SHA-256 {digest}. */\n"


def generate(prefix: Path, architecture: str) -> str:
    source, triple = source_text(), f"{architecture}-conda-linux-gnu"
    # Outlined atomics are calls into a static library, which the JIT compiler does not have.
    flags = [*_FLAGS, *["-mno-outline-atomics"] * (architecture == "aarch64")]
    target = [f"--target={architecture}-linux-gnu", f"--sysroot={prefix / triple / 'sysroot'}"]
    command = [str(prefix / "bin" / "clang"), *target, *flags, "-x", "c", "-", "-o", "-"]
    made = subprocess.run(command, input=source, stdout=subprocess.PIPE, text=True, check=True)
    return first_line(source) + made.stdout


if __name__ == "__main__":
    for name in ARCHITECTURES:
        (_FOLDER / f"jit_{name}.s").write_text(generate(Path(sys.argv[1]), name))
