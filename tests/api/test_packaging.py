"""The package installs, and its layers import only from those below them."""

import ast
import configparser
import json
import os
import shutil
import sys
from collections import Counter
from pathlib import Path

import pytest
from support import ROOT, output_of

LAYERS = ["api", "scheduler", "cost_model", "targets", "primitives", "programs"]


def test_setup_cfg_lists_every_package():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    folders = {f.parent.relative_to(ROOT) for top in LAYERS for f in (ROOT / top).rglob("*.py")}
    names = {".".join(["tilewright", *(p for p in f.parts if p != "api")]) for f in folders}
    assert set(setup["options"]["packages"].split()) == names


def imported_layers(file, text):
    """Yields the layer of each import from ``tilewright`` in a file's text."""
    package = ["tilewright", *file.parent.parts]
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, module = getattr(node, "level", 0), getattr(node, "module", None)
            start = package[: len(package) + 1 - level] if level else []
            for alias in node.names:
                top, *rest = ".".join(filter(None, [*start, module, alias.name])).split(".")
                if top == "tilewright":
                    yield rest[0] if rest and rest[0] in LAYERS else "api"


@pytest.mark.parametrize("layer", LAYERS[1:])
def test_a_folder_imports_only_from_those_below_it(layer):
    for file in (ROOT / layer).rglob("*.py"):
        text = file.read_text()
        found = set(imported_layers(file.relative_to(ROOT), text))
        assert found <= set(LAYERS[LAYERS.index(layer) :]), file
        assert "meta_schedule" not in text, file


def test_the_import_check_sees_every_spelling():
    text = "from ... import scheduler\nimport tilewright\n"
    text += "from tilewright.cost_model import x\nfrom . import y"
    found = imported_layers(Path("targets/cpu/x.py"), text)
    assert list(found) == ["scheduler", "api", "cost_model", "targets"]


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_it_installs_and_tunes_beside_a_users_own_scheduler(route, tmp_path):
    source, site, home = tmp_path / "source", tmp_path / "site", tmp_path / "home"
    for layer in LAYERS:
        shutil.copytree(ROOT / layer, source / layer, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip = sys.executable, "-m", "pip"
    if route == "wheel":
        output_of(*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, source)
        (package,) = tmp_path.glob("*.whl")
    else:
        git = "git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"
        for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "source"]):
            output_of(*git, *arguments)
        package = f"git+{source.as_uri()}"
    output_of(*pip, "install", "--no-deps", "--no-build-isolation", "--target", site, package)
    home.mkdir()
    for name in ("scheduler", "targets", "programs"):
        (home / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    (home / "mine.py").write_text(
        "import json, tilewright as tw\n"
        "result = tw.tune(tw.workloads.matmul(16, 16, 16), trials=2)\n"
        "result.kernel.export('out')\n"
        "print(json.dumps([tw.__file__, result.trials, result.failures]))"
    )
    out = output_of(sys.executable, "mine.py", cwd=home, env=os.environ | {"PYTHONPATH": str(site)})
    assert json.loads(out) == [str(site / "tilewright" / "__init__.py"), 2, {}]


def test_no_two_classes_share_a_name():
    trees = [ast.parse(f.read_text()) for layer in LAYERS for f in (ROOT / layer).rglob("*.py")]
    classes = [node for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)]
    counts = Counter(node.name for node in classes)
    assert [name for name, count in counts.items() if count > 1] == []
