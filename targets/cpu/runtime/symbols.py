"""Connects code from the JIT compiler to the dynamic linker. This module does not import TVM.

The dynamic linker knows only libraries, and making one normally takes a C compiler. A library that
only defines symbols is simple enough to be written here byte by byte.
"""

import ctypes
import struct
from collections.abc import Mapping, Sequence
from functools import cache

from ..instruction_sets import this_architecture
from .memory_files import open_library

_SHARED_STATE = ("tilewright_pool_1", "tilewright_process_1")
_STATE_BYTES = 1 << 17

_MACHINES = {"x86_64": 62, "aarch64": 183}
_ELF64_LITTLE_ENDIAN_GNU = b"\x7fELF\x02\x01\x01\x03"
_ET_DYN, _READ_WRITE = 3, 6
_UNIQUE_OBJECT, _GLOBAL_FUNCTION, _IN_LIBRARY, _ABSOLUTE = 0xA1, 0x12, 1, 0xFFF1
_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 1, 2, 0x6474E551
_DT_NULL, _DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT = 0, 4, 5, 6, 10, 11
_HEADER, _SEGMENT, _TAG, _SYMBOL = map(
    struct.Struct, ("<16sHHIQQQIHHH6x", "<IIQQQQQQ", "<qQ", "<IBxHQQ")
)
_LARGEST_PAGE = 1 << 16


def _library(variables: Sequence[str], functions: Mapping[str, int]) -> bytes:
    """Returns an ELF library with zeroed unique variables, and functions at absolute addresses."""
    definitions = {
        name: (_UNIQUE_OBJECT, _IN_LIBRARY, _LARGEST_PAGE + n * _STATE_BYTES, _STATE_BYTES)
        for n, name in enumerate(variables)
    } | {name: (_GLOBAL_FUNCTION, _ABSOLUTE, address, 0) for name, address in functions.items()}
    names, symbols = b"\0", bytes(_SYMBOL.size)
    for name, definition in definitions.items():
        symbols += _SYMBOL.pack(len(names), *definition)
        names += name.encode() + b"\0"
    # The hash table has one bucket. It starts at the last symbol, and each leads to the one before.
    count = len(definitions)
    hashes = struct.pack(f"<{count + 4}I", 1, count + 1, count, 0, *range(count))

    tags_at, tags_size = _HEADER.size + 3 * _SEGMENT.size, 6 * _TAG.size
    symbols_at = tags_at + tags_size
    hashes_at = symbols_at + len(symbols)
    names_at = hashes_at + len(hashes)
    tags = {
        _DT_SYMTAB: symbols_at,
        _DT_SYMENT: _SYMBOL.size,
        _DT_HASH: hashes_at,
        _DT_STRTAB: names_at,
        _DT_STRSZ: len(names),
        _DT_NULL: 0,
    }
    file_size, memory_size = names_at + len(names), _LARGEST_PAGE + len(variables) * _STATE_BYTES
    identity = _ELF64_LITTLE_ENDIAN_GNU, _ET_DYN, _MACHINES[this_architecture()], 1
    return b"".join(
        [
            _HEADER.pack(*identity, 0, _HEADER.size, 0, 0, _HEADER.size, _SEGMENT.size, 3),
            _SEGMENT.pack(_PT_LOAD, _READ_WRITE, 0, 0, 0, file_size, memory_size, _LARGEST_PAGE),
            _SEGMENT.pack(_PT_DYNAMIC, _READ_WRITE, *[tags_at] * 3, tags_size, tags_size, 8),
            # Without this segment, the dynamic linker would make every stack executable.
            _SEGMENT.pack(_PT_GNU_STACK, _READ_WRITE, 0, 0, 0, 0, 0, 16),
            *(_TAG.pack(*tag) for tag in tags.items()),
            symbols,
            hashes,
            names,
        ]
    )


@cache
def shared_state() -> list[ctypes.c_void_p]:
    """Returns the addresses of the state that all copies of ``runtime.c`` in this process share.

    The dynamic linker binds a unique symbol to the first definition that it meets, which is either
    this one or that of an exported library.
    """
    library = open_library(_library(_SHARED_STATE, {}))
    addresses = (ctypes.addressof(ctypes.c_char.in_dll(library, name)) for name in _SHARED_STATE)
    return list(map(ctypes.c_void_p, addresses))


def publish(functions: Mapping[str, int]) -> None:
    """Makes the functions at these addresses global symbols, which the JIT compiler can find."""
    open_library(_library([], functions), ctypes.RTLD_GLOBAL)
