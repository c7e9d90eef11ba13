"""Links a kernel's object code with its runtime into a shared library, and writes its header."""

import os
import re
import resource
import struct
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path

import numpy as np

from tilewright.programs.errors import TargetError, warn
from tilewright.programs.files import cause_of
from tilewright.programs.signature import Argument, ArgumentValue, Size

from . import glibc
from .c_compiler import CCompiler, find_c_compiler
from .instruction_sets import CPUID, INSTRUCTION_SETS
from .runtime.jit import KernelCode, not_loaded_message, runtime_symbols
from .runtime.memory_files import memory_file

_C_TYPES = {"float32": "float", "float64": "double", "bool": "bool"}
_PREFIXES = {"input": "in", "output": "out", "inout": "inout", "scalar": "value"}
_MAX_NAME_LENGTH = 64
_HEADER = """/* {symbol}, for {isa} and up to {threads} threads. Link with -l{symbol}.{needs} */
#ifndef {symbol}_H
#define {symbol}_H
#include <stdbool.h>
#include <stdint.h>
#ifdef __cplusplus
extern "C" {{
#endif

/* Arrays are dense and row-major. One that is written must not overlap another. One that is
   empty may be null.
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
_CONSTANTS_FILE, _CACHE_LINE = "constants.bin", 64
# A large section is laid out after all others, and is reached through a pointer, so that weights of
# gigabytes put nothing out of the reach of 32-bit offsets.
_CONSTANTS = f"""
__asm__(".pushsection .lrodata, \\"a\\"\\n.balign {_CACHE_LINE}\\n"
        "constant_bytes: .incbin \\"{_CONSTANTS_FILE}\\"\\n.popsection\\n"
        ".pushsection .data.rel.ro, \\"aw\\"\\n.balign 8\\n"
        "constants: .quad constant_bytes\\n.popsection");
extern const char *const constants __attribute__((visibility("hidden")));
"""
_CONSTANTS_LAST = """
SECTIONS {
  .lrodata ALIGN(CONSTANT(MAXPAGESIZE)) + (. & (CONSTANT(MAXPAGESIZE) - 1)) : { *(.lrodata) }
} INSERT AFTER .bss;
"""
"""Only x86-64 has large sections, so on AArch64 this script puts the constants last."""
_MAX_BYTES_BESIDE_CODE = 1 << 30
"""Fewer bytes of constants do without the script, which not every linker can read."""
_ENTRY_POINTS = """
int {symbol}({parameters}) {{
    if (load_status) return load_status;{held_scalars}
    const Span spans[] = {{{spans}}};
    if ({bad_sizes}!are_valid(spans, sizeof spans / sizeof(Span))) return BAD_ARGUMENTS;
    int32_t failed_check = 0;
    const Value arguments[] = {{{packed}}};
    return call(arguments, sizeof arguments / sizeof(Value), &failed_check);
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


def _c_string(text: str) -> str:
    """Returns a C literal for any text, such as a message with a user's names in it."""
    escaped = re.sub(rb"[^\w ,.\[\]]", lambda found: b"\\%03o" % ord(found[0]), text.encode())
    return f'"{escaped.decode()}"'


def _c_number(number: float) -> str:
    """Returns a C expression with a scalar's exact value, which may be NaN or the lowest int64."""
    if isinstance(number, float):
        (bits,) = struct.unpack("Q", struct.pack("d", number))
        return f"(union {{ uint64_t bits; double real; }}){{{bits:#x}u}}.real"
    return f"(int64_t){number % 2**64:#x}u"


def _offsets(held: Mapping[str, ArgumentValue]) -> dict[str, int]:
    """Returns where each held array starts among the library's constants.

    Arrays that share their memory, as the variants' packed copies may, share their place too.
    """
    offsets, places, end = {}, dict[tuple[int, int], int](), 0
    for name, value in held.items():
        if isinstance(value, np.ndarray):
            if (memory := (value.ctypes.data, value.nbytes)) not in places:
                places[memory], end = end, end + -(-value.nbytes // _CACHE_LINE) * _CACHE_LINE
            offsets[name] = places[memory]
    return offsets


def _write_constants(path: Path, held: Mapping[str, ArgumentValue]) -> None:
    with path.open("wb") as file:
        for name, offset in _offsets(held).items():
            file.seek(offset)
            file.write(np.ravel(held[name]).view(np.uint8).data)
        file.truncate(file.seek(0, os.SEEK_END) + _CACHE_LINE)


def _template_fields(
    arguments: Sequence[Argument], code: KernelCode, held: Mapping[str, ArgumentValue]
) -> dict[str, str]:
    """Returns the fields of ``_HEADER`` and ``_ENTRY_POINTS`` that depend on the signature."""
    all_arguments = [*arguments, *(Argument(n, (), "int64", "scalar") for n in code.size_names)]
    names: dict[str, None] = {}
    for n, argument in enumerate(all_arguments):
        name = f"{_PREFIXES[argument.role]}_{_sanitized(argument.name)}"
        names[f"{name}__{n}" if name in names else name] = None
    named = list(zip(all_arguments, names, strict=True))
    scalars = {argument.name: name for argument, name in named if argument.role == "scalar"}

    parameters, packed, spans, shapes = [], [], [], []
    offsets, held_scalars, tests = _offsets(held), [], []
    for argument, name in named:
        c_type = _c_type(argument.dtype)
        if argument.role == "scalar":
            is_real, is_bool = "float" in argument.dtype, argument.dtype == "bool"
            kind = "REAL" if is_real else "BOOLEAN" if is_bool else "INTEGER"
            declaration = f"{'float' if is_real and '16' in c_type else c_type} {name}"
            if argument.name in held:
                held_scalars.append(
                    f"\n    const {declaration} = {_c_number(held[argument.name])};"
                )
                shapes.append(f"     {name} is {held[argument.name]}")
            else:
                parameters.append(declaration)
            packed.append(f"{{{kind}, 0, {{.{'real' if is_real else 'integer'} = {name}}}}}")
            continue
        if argument.name in held:
            packed.append(f"{{POINTER, 0, {{.pointer = constants + {offsets[argument.name]}}}}}")
            for size, actual in zip(argument.shape, held[argument.name].shape, strict=True):
                if isinstance(size, Size):
                    tests.append(f"{size.as_c(scalars)} != {actual}")
                    shapes.append(f"     {size.renamed(scalars)} must be {actual}")
            continue
        parameters.append(f"{'const ' * (not argument.is_written)}{c_type} *{name}")
        packed.append(f"{{POINTER, 0, {{.pointer = {name}}}}}")
        extents = (s if isinstance(s, int) else s.as_c(scalars) for s in argument.shape)
        count = " * ".join(f"extent({size})" for size in extents) or "1"
        spans.append(f"{{{name}, {count}, sizeof *{name}, {argument.is_written:d}}}")
        shape = (s if isinstance(s, int) else s.renamed(scalars) for s in argument.shape)
        shapes.append(f"     {name}: {argument.dtype}[{', '.join(map(str, shape))}]")
    if code.errors:
        packed.append("{POINTER, 0, {.pointer = &failed_check}}")
    # A shape such as n + 1 or n // 32 can be valid for an n that is not.
    in_shapes = {v for a in arguments for s in a.shape if isinstance(s, Size) for v in s.variables}
    tests += [f"{scalars[size]} < 0" for size in sorted(in_shapes.union(code.size_names))]
    tests += [f"{scalars[size]} > INT32_MAX" for size in code.size_names]
    lists = {"parameters": parameters, "packed": packed, "spans": spans}
    return {
        "shapes": "\n".join(shapes),
        "held_scalars": "".join(held_scalars),
        "bad_sizes": "".join(f"{test} || " for test in tests),
        **{key: ", ".join(part) for key, part in lists.items()},
    }


def _c_source(code: KernelCode, fields: dict[str, str], has_constants: bool) -> str:
    features = (CPUID[flag] for flag in INSTRUCTION_SETS[code.isa].features)
    settings = {
        "THREADS": code.threads_used,
        "ISA": _c_string(code.isa),
        "NEEDS": "".join(f"{{{str(feature)[1:-1]}}}, " for feature in features),
        "ERRORS": ", ".join(map(_c_string, code.errors)),
        **runtime_symbols(code.threads),
    }
    parts = [f"#define {name} {value}\n" for name, value in settings.items()]
    parts += [(files(__package__) / "runtime" / f).read_text() for f in ("runtime.c", "export.c")]
    return "".join(parts) + _CONSTANTS * has_constants + _ENTRY_POINTS.format(**fields)


def _object_code(code: KernelCode, compiler: CCompiler) -> bytes:
    """Returns the contents of the kernel's object file.

    LLVM ends the process if a write fails. So it writes to memory, where no disk can be full,
    and only if the limit on the size of files is well above that of the much longer assembly.
    """
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    if limit != resource.RLIM_INFINITY and limit < 2 * len(code.assembly):
        raise OSError(f"files are limited to {limit:,} bytes (ulimit -f)")
    directives = glibc.old_math_versions(code.assembly, compiler) if compiler.has_glibc else []
    with memory_file() as path:
        code.module(directives).write_to_file(str(path), "o")
        return path.read_bytes()


def _link(name: str, code: KernelCode, compiler: CCompiler, folder: Path, library: str) -> None:
    """Runs the C compiler on the files that ``link_library`` put in ``folder``."""
    missing = code.missing_symbols()
    # The pool's threads outlive a dlclose, so -z nodelete keeps their code loaded.
    flags = f"-Wl,--version-script=symbols,-soname,{library},-z,nodelete,-S"
    # The micro-kernels' functions that this process has are left for the library's user to load.
    if missing or not code.externals:
        flags += ",-z,defs"
    is_large = (folder / _CONSTANTS_FILE).stat().st_size > _MAX_BYTES_BESIDE_CODE
    if is_large and compiler.architecture == "aarch64":
        (folder / "layout").write_text(_CONSTANTS_LAST)
        flags += ",-T,layout"
    options = ["-std=gnu11", "-O2", "-shared", "-fPIC", "-pthread", flags, "-o", library]
    try:
        stubs = glibc.write_stubs(compiler, folder) if compiler.has_glibc else []
        compiler.run([*options, "entry.c", "kernel.o", *stubs, "-lm", "-ldl"], folder)
    except subprocess.CalledProcessError as error:
        cause = error.stderr.strip()
        if undefined := [symbol for symbol in missing if symbol in cause]:
            raise TargetError(not_loaded_message(name, undefined)) from None
        raise TargetError(
            f"exporting needs a C compiler for {compiler.architecture}, and room in "
            f"{folder.parent}. {compiler.command[0]} failed: {cause}. CC names another compiler."
        ) from None


def link_library(
    name: str,
    code: KernelCode,
    symbol: str,
    arguments: Sequence[Argument],
    held: Mapping[str, ArgumentValue],
) -> dict[str, bytes]:
    """Returns the contents of the shared library and of its header, by file name.

    The library holds the ``held`` values of some arguments, and its function takes the others.
    """
    if "load ptr, ptr @__TVMFFIFunctionCall" in code.llvm_ir:
        raise TargetError(
            f"a micro-kernel of {name} calls a packed function, which only TVM's runtime can do, "
            "so it cannot be exported. Call a C function with T.call_extern."
        )
    fields = {"symbol": symbol, **_template_fields(arguments, code, held)}
    compiler = find_c_compiler(INSTRUCTION_SETS[code.isa].architecture)
    source, library = _c_source(code, fields, bool(held)), f"lib{symbol}.so"
    exported = f"{symbol}*; tilewright_pool_*; tilewright_process_*;"
    try:
        with tempfile.TemporaryDirectory() as directory:
            folder = Path(directory)
            (folder / "kernel.o").write_bytes(_object_code(code, compiler))
            (folder / "entry.c").write_text(source)
            _write_constants(folder / _CONSTANTS_FILE, held)
            (folder / "symbols").write_text(f"{{ global: {exported} local: *; }};")
            _link(name, code, compiler, folder, library)
            contents = (folder / library).read_bytes()
    except OSError as error:
        raise TargetError(
            f"exporting {name} cannot write its temporary files: {cause_of(error)}. "
            "TMPDIR names their folder."
        ) from None
    needed = glibc.version_needed(contents)
    if needed > glibc.NEWEST_ALLOWED:
        warn(
            f"the export of {name} needs glibc {needed} or later, since a micro-kernel or the C "
            "compiler's options use something that older ones lack."
        )
    needs = f"\n   It needs glibc {needed} or later." * compiler.has_glibc
    header = _HEADER.format(isa=code.isa, threads=code.threads_used, needs=needs, **fields)
    return {library: contents, f"{symbol}.h": header.encode()}
