"""Fixtures for all tests, and the set-up of the software Vulkan driver."""

import ctypes
import os
from pathlib import Path

import pytest

VULKAN = Path(__file__).parent.parent / ".vulkan"
EXTRAS = Path(__file__).parent.parent / ".venv/extras"


def pytest_configure():
    """Use the Vulkan driver and tools that ``make test`` set up, with the validation layer on."""
    os.environ["VK_INSTANCE_LAYERS"] = "VK_LAYER_KHRONOS_validation"
    os.environ["VK_KHRONOS_VALIDATION_VALIDATE_SYNC"] = "true"
    os.environ["VK_KHRONOS_VALIDATION_SYNCVAL_SHADER_ACCESSES_HEURISTIC"] = "true"
    if (VULKAN / "ready").exists():
        os.environ["VK_ICD_FILENAMES"] = str(next(VULKAN.glob("share/vulkan/icd.d/lvp_*.json")))
        os.environ["VK_LAYER_PATH"] = str(VULKAN / "loader")
        for name, folder in (("PATH", "bin"), ("LD_LIBRARY_PATH", "loader")):
            paths = [str(VULKAN / folder), os.environ.get(name)]
            os.environ[name] = os.pathsep.join(filter(None, paths))
        # LD_LIBRARY_PATH reaches only later processes, so this one loads the libraries by path.
        # With the system's older C++ library, the layer would silently fail to load.
        for library in ("libstdc++.so.6", "libvulkan.so.1"):
            ctypes.CDLL(str(VULKAN / "lib" / library))


@pytest.fixture
def validated(capfd, monkeypatch):
    """Asserts that each shader passes spirv-val, and that the validation layer reports nothing."""
    from support import validation_errors

    from tilewright.targets.spirv import building

    emit = building.emit

    def checked(shader, profile):
        result = emit(shader, profile)
        assert validation_errors(result[0]) == ""
        return result

    monkeypatch.setattr(building, "emit", checked)
    yield
    ctypes.CDLL(None).fflush(None)
    assert "Validation " not in "".join(capfd.readouterr())


@pytest.fixture
def extras():
    """The environment of a process that finds what ``make extras`` installed."""
    if not EXTRAS.exists() and not os.environ.get("TILEWRIGHT_NO_SKIPS"):
        pytest.skip("needs `make extras`")
    paths = filter(None, [str(EXTRAS), os.environ.get("PYTHONPATH")])
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    """Keep the default database out of the user's own cache folder."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def db(tmp_path):
    return tmp_path / "tuning.db"
