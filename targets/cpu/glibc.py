"""Lets an export load with a glibc that is older than the one it was linked with.

A linker binds each function to its newest version, such as ``pthread_create@GLIBC_2.34``, and an
older glibc then refuses the library. glibc keeps every version for ever, so we ask for the first.
"""

import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .c_compiler import CCompiler


class GlibcVersion(NamedTuple):
    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


NEWEST_ALLOWED = GlibcVersion(2, 28)
"""That of RHEL 8, which many clusters run. An export that needs a newer one gets a warning."""

_FIRST_VERSION = {"x86_64": "GLIBC_2.2.5", "aarch64": "GLIBC_2.17"}
_MATH_FUNCTIONS = (
    "acos acosh asin asinh atan atan2 atanh cbrt ceil cos cosh erf erfc exp exp10 exp2 expm1 floor "
    "fma fmod hypot ldexp lgamma log log10 log1p log2 nearbyint nextafter pow remainder rint round "
    "sin sincos sinh sqrt tan tanh tgamma trunc"
)
"""Each is in libm from the first version on, and so is its float form."""
_MATH_NAME = re.compile(rf"(?<![\w.$])(?:{_MATH_FUNCTIONS.replace(' ', '|')})f?(?![\w.$])")
_MOVED_FUNCTIONS = {
    "libpthread.so.0": (
        *("pthread_create", "pthread_getspecific", "pthread_key_create", "pthread_once"),
        *("pthread_setaffinity_np", "pthread_setspecific", "pthread_sigmask"),
    ),
    "libdl.so.2": ("dlclose", "dlopen", "dlsym"),
}
"""The functions of ``runtime.c`` that glibc 2.32 and 2.34 moved to libc, by their former home."""
_LATER_VERSIONS = {("x86_64", "pthread_setaffinity_np"): "GLIBC_2.3.4"}
"""Where the first version took other parameters."""

_SECTION, _NEED, _NEEDED_VERSION = map(struct.Struct, ("<4xI16xQ8xII16x", "<2xH4xII", "<8xII"))
_SECTION_TABLE = struct.Struct("<40xQ12xH")
_SHT_GNU_VERNEED = 0x6FFFFFFE
_MARKERS = {"GLIBC_ABI_DT_RELR": "GLIBC_2.36"}
"""A version that stands for a feature of the loader, and the release that brought that."""


def old_math_versions(assembly: str, compiler: CCompiler) -> list[str]:
    """Returns the directives that bind some code's math functions to their first versions."""
    names, version = set(_MATH_NAME.findall(assembly)), _FIRST_VERSION[compiler.architecture]
    # A micro-kernel may bring its own function of such a name.
    imported = (name for name in sorted(names) if f"\n{name}:" not in assembly)
    return [f".symver {name}, {name}@{version}" for name in imported]


def write_stubs(compiler: CCompiler, folder: Path) -> list[str]:
    """Builds stand-ins for an old libpthread and libdl, to link before libc. Returns their names.

    ``.symver`` would not do. The export would then ask for these functions in libc, and before
    glibc 2.30 the loader gives up if the file that it is asked for lacks the function.
    """
    architecture = compiler.architecture
    for library, functions in _MOVED_FUNCTIONS.items():
        by_version = dict[str, str]()
        for name in functions:
            version = _LATER_VERSIONS.get((architecture, name), _FIRST_VERSION[architecture])
            by_version[version] = f"{by_version.get(version, '')} {name};"
        script = "".join(f"{version} {{{names} }};\n" for version, names in by_version.items())
        (folder / "stub.map").write_text(script)
        labels = (f".globl {name}\n.type {name}, %function\n{name}: ret\n" for name in functions)
        (folder / "stub.s").write_text("".join(labels))
        flags = f"-Wl,--version-script=stub.map,-soname,{library},-z,noexecstack"
        compiler.run(["-shared", "-nostdlib", flags, "stub.s", "-o", library], folder)
    return [f"./{library}" for library in _MOVED_FUNCTIONS]


def _needed_versions(library: bytes) -> Iterator[str]:
    """Yields the names of the symbol versions that a 64-bit ELF library needs."""
    table, count = _SECTION_TABLE.unpack_from(library)
    sections = [_SECTION.unpack_from(library, table + n * _SECTION.size) for n in range(count)]
    for kind, need_at, string_section, files in sections:
        for _ in range(files if kind == _SHT_GNU_VERNEED else 0):
            versions, to_version, to_next_need = _NEED.unpack_from(library, need_at)
            for _ in range(versions):
                name_at, step = _NEEDED_VERSION.unpack_from(library, need_at + to_version)
                start = sections[string_section][1] + name_at
                yield library[start : library.index(0, start)].decode()
                to_version += step
            need_at += to_next_need


def version_needed(library: bytes) -> GlibcVersion:
    """Returns the oldest glibc that can load a library."""
    names = (_MARKERS.get(name, name) for name in _needed_versions(library))
    found = filter(None, (re.match(r"GLIBC_(\d+)\.(\d+)", name) for name in names))
    return max((GlibcVersion(int(x[1]), int(x[2])) for x in found), default=GlibcVersion(2, 0))
