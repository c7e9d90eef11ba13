"""Files in memory, for loaders that take only a path. This module does not import TVM."""

import ctypes
import itertools
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_CLOSE_ON_EXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
_library_numbers = itertools.count(1)


@contextmanager
def memory_file(content: bytes = b"") -> Iterator[Path]:
    """Yields the path of a file that needs no disk, and that only this process can open by it."""
    # Many builds of Python from uv and conda lack os.memfd_create.
    if (descriptor := _libc.memfd_create(b"tilewright", _CLOSE_ON_EXEC)) < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    with os.fdopen(descriptor, "wb") as file:
        file.write(content)
        file.flush()
        yield Path(f"/proc/self/fd/{descriptor}")


def _opened(path: Path, mode: int) -> ctypes.CDLL:
    # dlopen returns the old library for a path that it has seen, and descriptors are reused. So
    # each path spells a new number in binary, with components that lead nowhere.
    detour = "".join("./" if bit == "1" else "/" for bit in f"{next(_library_numbers):b}")
    return ctypes.CDLL(f"{path.parent}/{detour}{path.name}", mode)


def open_library(code: bytes, mode: int = ctypes.RTLD_LOCAL) -> ctypes.CDLL:
    """Loads a shared library from the contents of its file, and keeps no descriptor open."""
    with memory_file(code) as path:
        return _opened(path, mode)


def open_library_with_contents(code: bytes) -> tuple[ctypes.CDLL, memoryview]:
    """Also returns the contents again, in the library's own pages, so its weights are held once."""
    with memory_file(code) as path:
        library = _opened(path, ctypes.RTLD_LOCAL)
        # Python's own mmap would keep a descriptor open.
        address = _libc.mmap(None, len(code), mmap.PROT_READ, mmap.MAP_SHARED, int(path.name), 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return library, memoryview((ctypes.c_char * len(code)).from_address(address)).toreadonly()
