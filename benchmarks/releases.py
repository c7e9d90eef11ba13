"""Running a script against an earlier revision of Tilewright, to measure beside it."""

import io
import os
import subprocess
import tarfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
FIRST_RELEASE = "742f0a4"
_LAYERS = ("scheduler", "cost_model", "targets", "primitives", "programs")


def environment_of(revision: str | None, folder: Path) -> dict[str, str]:
    """Returns an environment in which ``import tilewright`` finds that revision, or None for ours.

    The revision is unpacked in ``folder``, which also serves as the process's empty cache.
    """
    environment = {**os.environ, "XDG_CACHE_HOME": str(folder / "cache")}
    if revision is None:
        return environment
    archive = subprocess.check_output(["git", "archive", revision, "api", *_LAYERS], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    package = (folder / "api").rename(folder / "tilewright")
    for layer in _LAYERS:
        (folder / layer).rename(package / layer)
    paths = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
    return {**environment, "PYTHONPATH": os.pathsep.join(paths)}
