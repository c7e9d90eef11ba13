"""The disk cache of compiled and checked kernels, so that a script's second run need not compile.

An entry is a pickle that holds machine code, so it is read only from a folder that no other user
can write to. Any entry, or the whole folder, may be deleted at any time.
"""

import hashlib
import os
import pickle
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from tilewright import cost_model, primitives, programs, scheduler, targets
from tilewright.programs.errors import warn
from tilewright.programs.files import CACHE_LIMIT_VARIABLE, cache_limit, cause_of

from ..records.database import default_path

_CHECKSUM_BYTES = 32
_EVICTION_STEP = 1 / 16
"""The folder is measured again whenever this fraction of the limit has been written to it."""
_unmeasured_bytes: dict[Path, float] = {}


def _stamps(folder: str) -> Iterator[tuple[str, int, int]]:
    for entry in os.scandir(folder):
        if not entry.is_dir():
            yield entry.name, entry.stat().st_size, entry.stat().st_mtime_ns
        elif entry.name != "__pycache__":
            yield from _stamps(entry.path)


@cache
def _compiler_stamp() -> str:
    """Changes with any file of Tilewright, and with the versions of what it compiles with."""
    layers = cost_model, primitives, programs, scheduler, targets
    stamps = sorted(stamp for layer in layers for stamp in _stamps(layer.__path__[0]))
    return key_of(stamps, tvm.__version__, np.__version__, sys.version)


def key_of(*parts: object) -> str:
    """Returns a digest of some values, each of which must show all that matters in its ``repr``."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def user_models_stamp() -> list[tuple[str, int, int]]:
    """Changes when the user trains a cost model, which then predicts other schedules."""
    models = ((file.name, file.stat()) for file in default_path().parent.glob("*.ubj"))
    return sorted((name, found.st_size, found.st_mtime_ns) for name, found in models)


class KernelCache:
    """The entries in the user's cache folder. The least recently used go when it is full."""

    def __init__(self) -> None:
        self._limit, self.folder = cache_limit(), default_path().with_name("kernels")

    def _give_up(self, cause: str) -> None:
        self._limit = 0
        warn(
            f"kernels are not cached in {self.folder}: {cause}. "
            f"{CACHE_LIMIT_VARIABLE}=0 says so too."
        )

    def _is_private(self, found: os.stat_result) -> bool:
        if found.st_uid != os.geteuid() or found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            self._give_up("another user could write there")
        return bool(self._limit)

    def _file(self, key: str) -> Path:
        return self.folder / key_of(_compiler_stamp(), key)

    def get(self, key: str | None) -> Any:
        """Returns the value that was stored under a key, or None."""
        if key is None or not self._limit:
            return None
        try:
            if not self._is_private(self.folder.stat()):
                return None
            with self._file(key).open("rb") as file:
                if not self._is_private(os.fstat(file.fileno())):
                    return None
                checksum, content = file.read(_CHECKSUM_BYTES), file.read()
                with suppress(OSError):  # On a read-only disk, entries are never evicted anyway.
                    os.utime(file.fileno())
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            self._give_up(cause_of(error))
            return None
        if checksum != hashlib.sha256(key.encode() + content).digest():
            warn(f"the cached kernel {self._file(key)} is damaged, and is compiled again.")
            return None
        return pickle.loads(content)

    def put(self, key: str | None, value: object) -> None:
        if key is None or not self._limit or len(content := pickle.dumps(value)) > self._limit:
            return
        try:
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            self.folder.mkdir(0o700, exist_ok=True)
            if self._is_private(self.folder.stat()):
                self._write(key, hashlib.sha256(key.encode() + content).digest() + content)
        except FileNotFoundError:
            return  # The folder is being deleted, which is allowed at any time.
        except OSError as error:
            self._give_up(cause_of(error))

    def _write(self, key: str, content: bytes) -> None:
        descriptor, staged = tempfile.mkstemp(dir=self.folder)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(content)
            Path(staged).replace(self._file(key))
        finally:
            Path(staged).unlink(missing_ok=True)
        unmeasured = _unmeasured_bytes.get(self.folder, self._limit) + len(content)
        is_due = unmeasured > _EVICTION_STEP * self._limit
        _unmeasured_bytes[self.folder] = 0 if is_due else unmeasured
        if is_due:
            self._evict((1 - _EVICTION_STEP) * self._limit)

    def _evict(self, room: float) -> None:
        """Deletes all but the most recently used entries that fit in some bytes."""
        entries = []
        for entry in os.scandir(self.folder):
            with suppress(FileNotFoundError):  # Another process has evicted it.
                entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        for _, size, path in sorted(entries, reverse=True):
            if (room := room - size) < 0:
                Path(path).unlink(missing_ok=True)
