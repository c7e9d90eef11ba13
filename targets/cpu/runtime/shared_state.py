"""Finds the state that all the copies of ``runtime.c`` in a process share.

Exported libraries share it through unique symbols, which the dynamic linker binds to the first
definition that it meets. Code from the JIT compiler is unknown to the dynamic linker. So it takes
part through a tiny library that only defines those symbols, and that is written here byte by byte.
"""

import ctypes
import struct
from functools import cache

from ..instruction_sets import this_architecture
from .memory_files import open_library

_SYMBOLS = ("tilewright_pool_1", "tilewright_process_1")
_SYMBOL_BYTES = 1 << 17

_MACHINES = {"x86_64": 62, "aarch64": 183}
_ELF64_LITTLE_ENDIAN_GNU = b"\x7fELF\x02\x01\x01\x03"
_ET_DYN, _READ_WRITE, _UNIQUE_OBJECT = 3, 6, 0xA1
_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 1, 2, 0x6474E551
_DT_NULL, _DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT = 0, 4, 5, 6, 10, 11
_HEADER, _SEGMENT, _TAG, _SYMBOL = map(
    struct.Struct, ("<16sHHIQQQIHHH6x", "<IIQQQQQQ", "<qQ", "<IBxHQQ")
)
_LARGEST_PAGE = 1 << 16


def defining_library(architecture: str) -> bytes:
    """Returns an ELF library with no code, in which each of ``_SYMBOLS`` is zeroed memory."""
    names, symbols = b"\0", bytes(_SYMBOL.size)
    for n, name in enumerate(_SYMBOLS):
        address = _LARGEST_PAGE + n * _SYMBOL_BYTES
        symbols += _SYMBOL.pack(len(names), _UNIQUE_OBJECT, 1, address, _SYMBOL_BYTES)
        names += name.encode() + b"\0"
    # The hash table has one bucket. It starts at the last symbol, and each leads to the one before.
    count = len(_SYMBOLS)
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
    file_size, memory_size = names_at + len(names), _LARGEST_PAGE + count * _SYMBOL_BYTES
    identity = _ELF64_LITTLE_ENDIAN_GNU, _ET_DYN, _MACHINES[architecture], 1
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
def shared_addresses() -> list[ctypes.c_void_p]:
    """Returns where ``_SYMBOLS`` are in this process, whichever library defined them first."""
    library = open_library(defining_library(this_architecture()))
    addresses = (ctypes.addressof(ctypes.c_char.in_dll(library, name)) for name in _SYMBOLS)
    return list(map(ctypes.c_void_p, addresses))
