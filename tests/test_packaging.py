import configparser
import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from support import ROOT

LAYERS = ["api", "scheduler", "cost_model", "targets", "primitives", "programs"]


def test_setup_cfg_lists_every_package():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    folders = {f.parent.relative_to(ROOT) for top in LAYERS for f in (ROOT / top).rglob("*.py")}
    names = {".".join(["tilewright", *(p for p in f.parts if p != "api")]) for f in folders}
    assert set(setup["options"]["packages"].split()) == names


@pytest.mark.parametrize("layer", LAYERS[1:])
def test_a_folder_imports_only_from_those_below_it(layer):
    above = "|".join(LAYERS[: LAYERS.index(layer)])
    for file in (ROOT / layer).rglob("*.py"):
        dots = len(file.relative_to(ROOT).parts)
        assert not re.search(rf"from \.{{{dots}}}({above})\b", file.read_text()), file


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_it_installs_and_tunes_beside_a_users_own_scheduler(route, tmp_path):
    source, site, home = tmp_path / "source", tmp_path / "site", tmp_path / "home"
    for layer in LAYERS:
        shutil.copytree(ROOT / layer, source / layer, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip = sys.executable, "-m", "pip"
    if route == "wheel":
        run(*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, source)
        (package,) = tmp_path.glob("*.whl")
    else:
        git = "git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"
        for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "source"]):
            run(*git, *arguments)
        package = f"git+{source.as_uri()}"
    run(*pip, "install", "--no-deps", "--no-build-isolation", "--target", site, package)
    home.mkdir()
    for name in ("scheduler", "targets", "programs"):
        (home / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    (home / "mine.py").write_text(
        "import json, tilewright as tw\n"
        "result = tw.tune(tw.workloads.matmul(16, 16, 16), trials=2)\n"
        "print(json.dumps([tw.__file__, result.trials, result.failures]))"
    )
    out = run(sys.executable, "mine.py", cwd=home, env={**os.environ, "PYTHONPATH": str(site)})
    assert json.loads(out) == [str(site / "tilewright" / "__init__.py"), 2, {}]
