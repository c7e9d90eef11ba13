"""Links a kernel's object code with ``runtime.c`` into a shared library, and writes its header."""

import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from tvm.runtime import Module

from tilewright.programs.errors import TargetError
from tilewright.programs.signature import Argument, Size

from .instruction_sets import CPUID, INSTRUCTION_SETS

_C_TYPES = {"float32": "float", "float64": "double", "bool": "bool"}
_PREFIXES = {"input": "in", "output": "out", "inout": "inout", "scalar": "value"}
_MAX_NAME_LENGTH = 64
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
   Returns 0, or a status for {symbol}_error. Any number of threads may call it at once. */
int {symbol}({parameters});

/* Returns 0 if this CPU can run the kernel, or the status that a call would return. */
int {symbol}_check(void);

const char *{symbol}_error(int status);

/* The most threads that one call uses; 0 restores the default. */
void {symbol}_set_threads(int count);

#ifdef __cplusplus
}}
#endif
#endif
"""
_ENTRY_POINTS = """
int {symbol}({parameters}) {{
    const Value arguments[] = {{{packed}}};
    const Span spans[] = {{{spans}}};
    return call(arguments, sizeof arguments / sizeof(Value), spans, sizeof spans / sizeof(Span));
}}
int {symbol}_check(void) {{ return load_status; }}
const char *{symbol}_error(int status) {{ return status_message(status); }}
void {symbol}_set_threads(int count) {{ limit_threads(count); }}
"""


def _sanitized(name: str) -> str:
    """Returns a name reduced to what is safe inside a C identifier."""
    return re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:_MAX_NAME_LENGTH]


def symbol_for(program_name: str, name: str | None) -> str:
    """Returns the C function's name, from the user's ``name`` or else the program's.

    The prefix ``tw_`` avoids clashes with ``main``, with keywords and with the C library.
    """
    if name is not None and not (isinstance(name, str) and name and name == _sanitized(name)):
        raise TargetError(
            f"a kernel's name has up to {_MAX_NAME_LENGTH} ASCII letters and digits, with single "
            f"underscores between them; {name!r} is not such a name."
        )
    return f"tw_{name or _sanitized(program_name) or 'kernel'}"


def _c_type(dtype: str) -> str:
    """Returns the C type of an array's elements. A 16-bit float is passed as its bits."""
    return _C_TYPES.get(dtype, "uint16_t" if "float" in dtype else f"{dtype}_t")


def _template_fields(arguments: Sequence[Argument], sizes: Sequence[str]) -> dict[str, str]:
    """Returns the fields of ``_HEADER`` and ``_ENTRY_POINTS`` that depend on the signature."""
    names: dict[str, str] = {}
    all_arguments = [*arguments, *(Argument(size, (), "int64", "scalar") for size in sizes)]
    for n, argument in enumerate(all_arguments):
        name = f"{_PREFIXES[argument.role]}_{_sanitized(argument.name)}"
        names[argument.name] = f"{name}__{n}" if name in names.values() else name

    def extent(size: int | Size) -> str:
        if isinstance(size, int):
            return str(size)
        return str(Size(tuple((names[name], factor) for name, factor in size.terms), size.offset))

    parameters, packed, spans, shapes = [], [], [], []
    for argument in all_arguments:
        name, c_type = names[argument.name], _c_type(argument.dtype)
        if argument.role == "scalar":
            is_real, is_bool = "float" in argument.dtype, argument.dtype == "bool"
            kind = "REAL" if is_real else "BOOLEAN" if is_bool else "INTEGER"
            parameters.append(f"{'float' if is_real and '16' in c_type else c_type} {name}")
            packed.append(f"{{{kind}, 0, {{.{'real' if is_real else 'integer'} = {name}}}}}")
            continue
        extents = list(map(extent, argument.shape))
        parameters.append(f"{'const ' * (not argument.is_written)}{c_type} *{name}")
        packed.append(f"{{POINTER, 0, {{.pointer = {name}}}}}")
        count = " * ".join(f"extent({size})" for size in extents) or "1"
        spans.append(f"{{{name}, {count}, sizeof *{name}, {argument.is_written:d}}}")
        shapes.append(f"     {name}: {argument.dtype}[{', '.join(extents)}]")
    lists = {"parameters": parameters, "packed": packed, "spans": spans}
    return {"shapes": "\n".join(shapes), **{key: ", ".join(part) for key, part in lists.items()}}


def link_library(
    module: Module,
    symbol: str,
    arguments: Sequence[Argument],
    sizes: Sequence[str],
    isa: str,
    threads: int,
) -> dict[str, bytes]:
    """Returns the contents of the shared library and of its header, by file name."""
    fields = {"symbol": symbol, **_template_fields(arguments, sizes)}
    features = "".join(f"{{{str(CPUID[flag])[1:-1]}}}, " for flag in INSTRUCTION_SETS[isa].features)
    settings = f'#define THREADS {threads}\n#define ISA "{isa}"\n#define NEEDS {features}\n'
    runtime = (files(__package__) / "runtime" / "runtime.c").read_text()
    library, compiler = f"lib{symbol}.so", shlex.split(os.environ.get("CC") or "cc")
    with tempfile.TemporaryDirectory() as directory:
        folder = Path(directory)
        module.write_to_file(str(folder / "kernel.o"), "o")
        source = f"{settings}#include <stdbool.h>\n{runtime}{_ENTRY_POINTS.format(**fields)}"
        (folder / "entry.c").write_text(source)
        (folder / "symbols").write_text(f"{{ global: {symbol}*; tilewright_pool_*; local: *; }};")
        # The pool's threads outlive a dlclose, so -z nodelete keeps their code loaded.
        flags = f"-Wl,--version-script=symbols,-soname,{library},-z,nodelete,-z,defs,-S"
        command = [*compiler, "-std=gnu11", "-O2", "-shared", "-fPIC", "-pthread", flags]
        command += ["entry.c", "kernel.o", "-lm", "-o", library]
        try:
            subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            cause = getattr(error, "stderr", None) or getattr(error, "strerror", error)
            raise TargetError(
                f"exporting needs a C compiler for {INSTRUCTION_SETS[isa].architecture}, and "
                f"{compiler[0]} failed: {str(cause).strip()}. CC names another."
            ) from None
        header = _HEADER.format(isa=isa, threads=threads, **fields).encode()
        return {library: (folder / library).read_bytes(), f"{symbol}.h": header}
