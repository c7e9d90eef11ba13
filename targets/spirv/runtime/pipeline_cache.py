"""The driver's machine code for each shader, kept on disk so that it is compiled only once.

Each shader has a file of its own, so processes need no lock. Any file may be deleted at any time.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from tilewright.programs.errors import Error, warn
from tilewright.programs.files import cache_folder, cache_limit, write_atomically

_HEADER_BYTES = _CHECKSUM_BYTES = 32
_SHARE_OF_THE_LIMIT = 8
"""The pipelines may take the kernel cache's limit divided by this."""
_WRITES_BETWEEN_EVICTIONS = 64
_writes: dict[Path, int] = {}
_unwritable: set[Path] = set()


def _evict(folder: Path, limit: int) -> None:
    """Delete the least recently used files until the rest fit."""
    with suppress(FileNotFoundError):  # Another process is doing the same.
        files = sorted((f.stat().st_mtime_ns, f.stat().st_size, f.path) for f in os.scandir(folder))
        excess = sum(size for _, size, _ in files) - limit
        while excess > 0:
            _, size, path = files.pop(0)
            Path(path).unlink()
            excess -= size


class CachedPipeline:
    """The entry for one module and one driver."""

    def __init__(self, driver_key: bytes, code: bytes) -> None:
        self._limit = cache_limit() // _SHARE_OF_THE_LIMIT
        self._path = cache_folder() / "pipelines" / hashlib.sha256(driver_key + code).hexdigest()

    def read(self) -> bytes:
        """Return the stored data, or nothing. Drivers trust it, so it must pass its checksum."""
        try:
            content = self._path.read_bytes() if self._limit else b""
            os.utime(self._path)
        except OSError:
            return b""
        checksum, data = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        return data if hashlib.sha256(data).digest() == checksum else b""

    def write(self, data: bytes) -> None:
        """Store the data, unless it is only a header, as from a driver that keeps nothing."""
        folder = self._path.parent
        if not self._limit or len(data) <= _HEADER_BYTES or folder in _unwritable:
            return
        try:
            write_atomically({self._path: hashlib.sha256(data).digest() + data})
        except Error as error:
            _unwritable.add(folder)
            warn(f"pipelines are not cached: {error}")
            return
        if _writes.setdefault(folder, 0) % _WRITES_BETWEEN_EVICTIONS == 0:
            _evict(folder, self._limit)
        _writes[folder] += 1
