"""Finds the trained model with which the Vulkan space ranks candidates."""

from functools import lru_cache
from pathlib import Path

from tilewright.cost_model.gpu import pretrained
from tilewright.cost_model.gpu.pretrained import GpuModel
from tilewright.programs.errors import warn
from tilewright.programs.files import cache_folder

SHIPPED_MODEL_PATH = Path(pretrained.__file__).with_name("vulkan.ubj")


def user_model_path() -> Path:
    return cache_folder() / SHIPPED_MODEL_PATH.name


@lru_cache(maxsize=2)
def _read_cached(path: Path, modified_ns: int) -> GpuModel:
    return GpuModel.read(path)


def current_model(is_software: bool) -> GpuModel | None:
    """Returns the user's model, or else the package's, if it is for this kind of device."""
    paths = [user_model_path(), *[SHIPPED_MODEL_PATH] * (not is_software)]
    for path in filter(Path.exists, paths):
        if not (model := _read_cached(path, path.stat().st_mtime_ns)).is_current:
            warn(
                f"the cost model {path} is for an older search space, so it is not used. "
                "Run `tilewright model train --target vulkan` again, or delete it."
            )
        elif model.is_software == is_software:
            return model
    return None
