"""The disk cache of compiled and checked kernels."""

import numpy as np
import pytest
from support import chain, program

import tilewright as tw
from tilewright.scheduler.building.cache import KernelCache
from tilewright.targets.cpu.target import CpuTarget

X = np.ones((10, 14), "float32")


@pytest.fixture
def builds(monkeypatch):
    """The names of the programs that have been compiled."""
    names, build = [], CpuTarget.build

    def counted(self, subject, func):
        names.append(subject.name)
        return build(self, subject, func)

    monkeypatch.setattr(CpuTarget, "build", counted)
    return names


def test_a_second_compile_builds_nothing_and_gives_the_same_kernel(builds):
    first, second = tw.compile(chain()), tw.compile(chain())
    assert len(builds) == 1
    assert (second.origin, second.is_checked) == ("predicted", True)
    for form in ("asm", "llvm", "tir", "schedule"):
        assert second.source(form) == first.source(form)
    assert np.all(second(X) == 3)


def test_all_that_matters_is_in_the_key(builds, db):
    def scaled(factor="2.0", name="X"):
        return program(
            f"{name}[10, 14] Y[10, 14]",
            "",
            ("b", "i=10, j=14", f"Y[i, j] = {name}[i, j] * {factor}"),
        )

    assert not tw.compile(scaled(), check=False).is_checked
    assert tw.compile(scaled()).is_checked
    assert np.all(tw.compile(scaled("3.0"))(X) == 3)
    assert tw.compile(scaled(name="Z")).arguments[0].name == "Z"
    for options in (
        {"target": "cpu:isa=sse2"},
        {"tolerance": 0.1},
        {"inputs": [X]},
        {"inputs": [-X]},
    ):
        tw.compile(scaled(), **options)
    assert tw.compile(tw.Schedule(scaled())).origin == "given"
    assert len(builds) == 9
    tw.tune(scaled(), trials=1, db=db, progress=False)
    assert tw.compile(scaled(), db=db).origin == "tuned"


def test_it_is_private_and_a_folder_that_others_can_write_is_not_read(builds):
    tw.compile(chain())
    folder = KernelCache().folder
    assert not any(path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir()))
    folder.chmod(0o777)
    with pytest.warns(RuntimeWarning, match="another user could write there"):
        tw.compile(chain())
    assert len(builds) == 2


def test_a_damaged_or_deleted_entry_is_compiled_again(builds):
    tw.compile(chain())
    (entry,) = KernelCache().folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    with pytest.warns(RuntimeWarning, match="damaged"):
        assert np.all(tw.compile(chain())(X) == 3)
    entry.unlink()
    entry.parent.rmdir()
    assert np.all(tw.compile(chain())(X) == 3)
    assert len(builds) == 3


def test_it_stays_within_its_limit_and_keeps_what_is_in_use(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "1")
    cache = KernelCache()
    for n in range(40):
        cache.put(str(n), bytes(100_000))
        assert cache.get("0") is not None
    assert sum(entry.stat().st_size for entry in cache.folder.iterdir()) <= 1 << 20
    assert cache.get("1") is None


def test_a_limit_of_zero_turns_it_off_and_a_bad_one_is_named(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "0")
    tw.compile(chain())
    assert not KernelCache().folder.exists()
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "lots")
    with pytest.raises(tw.Error, match="TILEWRIGHT_CACHE_MB"):
        tw.compile(chain())
