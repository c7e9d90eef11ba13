"""Finds the C compiler that links an export, which is a cross compiler for another architecture."""

import os
import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tilewright.programs.errors import TargetError
from tilewright.programs.files import cause_of

from .instruction_sets import this_architecture

_DEBIAN_NAMES = {"aarch64": ("aarch64", "arm64"), "x86_64": ("x86-64", "amd64")}


@dataclass(frozen=True)
class CCompiler:
    command: Sequence[str]
    architecture: str
    has_glibc: bool
    """Whether the C library that it links with is glibc, as opposed to musl, for example."""

    def run(self, arguments: Sequence[str], folder: Path) -> None:
        """Raises ``CalledProcessError``, with the compiler's messages, if it fails."""
        command = [*self.command, *arguments]
        subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)


def _probed(text: str, architecture: str) -> CCompiler | str:
    """Returns the compiler that a command line runs, or else why it is of no use."""
    try:
        command = shlex.split(text)
        probe = [*command, "-E", "-dM", "-x", "c", "-"]
        source = "#include <pthread.h>\n"
        done = subprocess.run(probe, input=source, capture_output=True, text=True, check=False)
    except (OSError, ValueError) as error:
        return f"{text} cannot be run: {cause_of(error)}"
    if done.returncode:
        return f"{text} failed: {' '.join(done.stderr.split())}"
    if f"#define __{architecture}__ " not in done.stdout:
        return f"{text} compiles for another architecture"
    return CCompiler(command, architecture, "#define __GLIBC__ " in done.stdout)


def find_c_compiler(architecture: str) -> CCompiler:
    """Returns ``$CC`` if that is set, and else the usual compiler for an architecture."""
    is_native, given = architecture == this_architecture(), os.environ.get("CC", "").strip()
    cross = [f"{architecture}-{vendor}linux-gnu-gcc" for vendor in ("", "conda-")]
    causes = []
    for text in [given] if given else ["cc"] if is_native else cross:
        if isinstance(found := _probed(text, architecture), CCompiler):
            return found
        causes.append(found)
    advice = "CC names another compiler."
    if not is_native:
        compiler, library = _DEBIAN_NAMES[architecture]
        advice = (
            f"Set CC to a cross compiler, or leave it unset and install {cross[0]} "
            f"(on Debian, gcc-{compiler}-linux-gnu and libc6-dev-{library}-cross)."
        )
    raise TargetError(
        f"exporting needs a C compiler for {architecture}. {'; '.join(causes)}. {advice}"
    )
