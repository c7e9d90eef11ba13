"""Finds the pretrained model with which the CPU space ranks candidates."""

from functools import lru_cache
from pathlib import Path

from tilewright.cost_model.cpu import pretrained
from tilewright.cost_model.cpu.pretrained import PretrainedModel
from tilewright.programs.errors import warn

from ...records.database import default_path

SHIPPED_MODEL_PATH = Path(pretrained.__file__).with_name("cpu.ubj")


def user_model_path() -> Path:
    """Returns where a model that the user trains is kept: beside the default database."""
    return default_path().with_name("cpu.ubj")


@lru_cache(maxsize=2)
def _read_cached(path: Path, modified_ns: int) -> PretrainedModel:
    """The modification time is part of the cache key, so a retrained model is read again."""
    return PretrainedModel.read(path)


def current_model() -> PretrainedModel | None:
    """Returns the model that the user trained, or else the one in the package."""
    for path in filter(Path.exists, (user_model_path(), SHIPPED_MODEL_PATH)):
        if (model := _read_cached(path, path.stat().st_mtime_ns)).is_current:
            return model
        warn(
            f"the cost model {path} is for an older search space, so it is not used. "
            "Run `tilewright model train` again, or delete it."
        )
    return None
