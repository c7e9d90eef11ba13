"""Which pretrained model the CPU space ranks with."""

from functools import lru_cache
from pathlib import Path

from tilewright.cost_model.cpu import pretrained
from tilewright.cost_model.cpu.pretrained import Model

from ...records.database import default_path

SHIPPED = Path(pretrained.__file__).with_name("cpu.ubj")


def own_model_path() -> Path:
    return default_path().with_name("cpu.ubj")


@lru_cache(maxsize=2)
def _read(path: Path, modified: int) -> Model:
    return Model.read(path)


def current_model() -> Model | None:
    """The one that the user trained, else the one in the package."""
    path = next((path for path in (own_model_path(), SHIPPED) if path.exists()), None)
    return None if path is None else _read(path, path.stat().st_mtime_ns)
