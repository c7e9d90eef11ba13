"""From a kernel's object code to a shared library and its C header."""

import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from tilewright.programs.errors import TargetError
from tilewright.programs.signature import Argument, Size

from .instruction_sets import CPUID, INSTRUCTION_SETS

_TYPES = {"float32": "float", "float64": "double", "bool": "bool"}
_PREFIXES = {"input": "in", "output": "out", "inout": "inout", "scalar": "value"}
_LONGEST_NAME = 64
_HEADER = """/* {symbol}, for {isa} and up to {threads} threads. Link with -l{symbol}. */
#ifndef {symbol}_H
#define {symbol}_H
#include <stdbool.h>
#include <stdint.h>
#ifdef __cplusplus
extern "C" {{
#endif

/* Arrays are dense and row-major. One that is written must not overlap another.
{shapes}
   Gives 0, or a status for {symbol}_error. Any number of threads may call it at once. */
int {symbol}({parameters});

/* Gives 0 if this CPU can run the kernel, or the status that a call would give. */
int {symbol}_check(void);

const char *{symbol}_error(int status);

/* The most threads that one call uses; 0 restores the default. */
void {symbol}_set_threads(int count);

#ifdef __cplusplus
}}
#endif
#endif
"""
_ENTRIES = """
int {symbol}({parameters}) {{
    const Any arguments[] = {{{packed}}};
    const Span spans[] = {{{spans}}};
    return call(arguments, sizeof arguments / sizeof(Any), spans, sizeof spans / sizeof(Span));
}}
int {symbol}_check(void) {{ return readiness; }}
const char *{symbol}_error(int status) {{ return explain(status); }}
void {symbol}_set_threads(int count) {{ limit_threads(count); }}
"""


def _plain(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:_LONGEST_NAME]


def symbol_for(program_name: str, wanted: str | None) -> str:
    """The prefix keeps it apart from ``main``, from keywords, and from the C library's names."""
    if wanted is not None and not (isinstance(wanted, str) and wanted and wanted == _plain(wanted)):
        raise TargetError(
            f"a kernel's name has up to {_LONGEST_NAME} ASCII letters and digits, with single "
            f"underscores between them; {wanted!r} is not such a name."
        )
    return f"tw_{wanted or _plain(program_name) or 'kernel'}"


def _element(dtype: str) -> str:
    """A 16-bit float is held as its bits."""
    return _TYPES.get(dtype, "uint16_t" if "float" in dtype else f"{dtype}_t")


def _parts_of_the_entry(arguments: Sequence[Argument], sizes: Sequence[str]) -> dict[str, str]:
    names: dict[str, str] = {}
    everything = [*arguments, *(Argument(size, (), "int64", "scalar") for size in sizes)]
    for n, argument in enumerate(everything):
        name = f"{_PREFIXES[argument.role]}_{_plain(argument.name)}"
        names[argument.name] = f"{name}__{n}" if name in names.values() else name

    def extent(size: int | Size) -> str:
        if isinstance(size, int):
            return str(size)
        return str(Size(tuple((names[name], factor) for name, factor in size.terms), size.offset))

    parameters, packed, spans, shapes = [], [], [], []
    for argument in everything:
        name, element = names[argument.name], _element(argument.dtype)
        if argument.role == "scalar":
            is_real, is_bool = "float" in argument.dtype, argument.dtype == "bool"
            kind = "REAL" if is_real else "BOOLEAN" if is_bool else "INTEGER"
            parameters.append(f"{'float' if is_real and '16' in element else element} {name}")
            packed.append(f"{{{kind}, 0, {{.{'real' if is_real else 'integer'} = {name}}}}}")
            continue
        extents = list(map(extent, argument.shape))
        parameters.append(f"{'const ' * (not argument.is_written)}{element} *{name}")
        packed.append(f"{{POINTER, 0, {{.pointer = {name}}}}}")
        cells = " * ".join(f"extent({size})" for size in extents) or "1"
        spans.append(f"{{{name}, {cells}, sizeof *{name}, {argument.is_written:d}}}")
        shapes.append(f"     {name}: {argument.dtype}[{', '.join(extents)}]")
    listed = {"parameters": parameters, "packed": packed, "spans": spans}
    return {"shapes": "\n".join(shapes), **{key: ", ".join(part) for key, part in listed.items()}}


def linked(
    module: Any,
    symbol: str,
    arguments: Sequence[Argument],
    sizes: Sequence[str],
    isa: str,
    threads: int,
) -> dict[str, bytes]:
    """The library and the header, by file name."""
    parts = {"symbol": symbol, **_parts_of_the_entry(arguments, sizes)}
    needs = "".join(f"{{{str(CPUID[name])[1:-1]}}}, " for name in INSTRUCTION_SETS[isa].needs)
    settings = f'#define THREADS {threads}\n#define ISA "{isa}"\n#define NEEDS {needs}\n'
    runtime = (files(__package__) / "runtime" / "runtime.c").read_text()
    library, compiler = f"lib{symbol}.so", shlex.split(os.environ.get("CC") or "cc")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        module.write_to_file(str(folder / "kernel.o"), "o")
        source = f"{settings}#include <stdbool.h>\n{runtime}{_ENTRIES.format(**parts)}"
        (folder / "entry.c").write_text(source)
        (folder / "symbols").write_text(f"{{ global: {symbol}*; tilewright_pool_*; local: *; }};")
        # The pool's threads outlive a dlclose, so their code must too.
        linking = f"-Wl,--version-script=symbols,-soname,{library},-z,nodelete,-z,defs,-S"
        command = [*compiler, "-std=gnu11", "-O2", "-shared", "-fPIC", "-pthread", linking]
        command += ["entry.c", "kernel.o", "-lm", "-o", library]
        try:
            subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            cause = getattr(error, "stderr", None) or getattr(error, "strerror", error)
            raise TargetError(
                f"exporting needs a C compiler for {INSTRUCTION_SETS[isa].architecture}, and "
                f"{compiler[0]} failed: {str(cause).strip()}. CC names another."
            ) from None
        header = _HEADER.format(isa=isa, threads=threads, **parts).encode()
        return {library: (folder / library).read_bytes(), f"{symbol}.h": header}
