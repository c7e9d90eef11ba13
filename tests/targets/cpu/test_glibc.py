"""The glibc that an export needs, as ``readelf`` tells it."""

import json
import re

import numpy as np
import pytest
from support import chain, output_of, program
from vector_support import needs_arm_tools

import tilewright as tw
from tilewright.targets.cpu import glibc

ARCHITECTURES = ["sse2", pytest.param("neon", marks=needs_arm_tools)]
ONE_ARGUMENT = "exp exp2 log log2 log10 log1p sin cos tan sinh cosh tanh asin acos atan round"
TWO_ARGUMENTS = {"pow": np.power, "atan2": np.atan2, "hypot": np.hypot, "fmod": np.fmod}


def imports_of(library):
    """Returns the file and the version in which a library asks for each function."""
    files, file = {}, None
    for line in output_of("readelf", "--version-info", "-W", library).splitlines():
        file = found[1] if (found := re.search(r"File: (\S+)", line)) else file
        if found := re.search(r"Name: (\S+) +Flags: \w+ +Version: (\d+)", line):
            files[found[2]] = file, found[1]
    symbols = output_of("readelf", "--dyn-syms", "-W", library)
    return {name: files[n] for name, n in re.findall(r"UND (\w+)@\S+ \((\d+)\)", symbols)}


def newest_version(library):
    versions = (version.removeprefix("GLIBC_") for _, version in imports_of(library).values())
    return max(tuple(map(int, version.split("."))) for version in versions)


def calling_libm(size):
    """Returns a schedule whose first outputs are the functions of two arguments."""
    calls = [f"T.{f}({{x}}, {{y}})" for f in TWO_ARGUMENTS]
    calls += [f"T.{f}({{x}})" for f in (*ONE_ARGUMENT.split(), "exp10", "asinh", "acosh", "erf")]
    arguments, stores = [], []
    for bits in (32, 64):
        x, y, out = (f"{name}{bits}" for name in ("X", "Y", "Out"))
        shapes = {x: size, y: size, out: f"{len(calls)}, {size}"}
        arguments += [f"{name}[{shape}]:float{bits}" for name, shape in shapes.items()]
        operands = {"x": f"{x}[i]", "y": f"{y}[i]"}
        stores += [f"{out}[{n}, i] = {call.format(**operands)}" for n, call in enumerate(calls)]
    return tw.Schedule(program(" ".join(arguments), "", ("all", f"i={size}", "\n".join(stores))))


@pytest.mark.parametrize("isa", ARCHITECTURES)
def test_an_export_asks_for_each_function_where_an_old_glibc_has_it(isa, tmp_path):
    tw.compile(calling_libm(5), f"cpu:isa={isa}", check=False).export(tmp_path)
    imports = imports_of(library := tmp_path / "libtw_main.so")
    assert newest_version(library) == (2, 17)
    assert "It needs glibc 2.17 or later." in (tmp_path / "tw_main.h").read_text()
    homes = {name: imports[name][0] for name in ("pthread_create", "dlopen", "pow", "hypotf")}
    assert list(homes.values()) == ["libpthread.so.0", "libdl.so.2", "libm.so.6", "libm.so.6"]
    # On x86-64, their first versions have another layout and other parameters.
    for name in ("pthread_cond_wait", "pthread_setaffinity_np"):
        assert imports[name][1] not in ("GLIBC_2.2.5", "GLIBC_2.3.3")


def test_the_old_math_functions_agree_with_the_new_at_their_edges(tmp_path):
    edges = [0, -0.0, 1, -1, 0.5, -2.5, 3, 1e-40, 1e-310, 1e3, -1e3, 1e38, np.inf, -np.inf, np.nan]
    x, y = (grid.ravel() for grid in np.meshgrid(edges, edges))
    inputs = x.astype("float32"), y.astype("float32"), x, y
    compiled = tw.compile(calling_libm(x.size), check=False)
    compiled.export(tmp_path)
    narrow, wide = tw.load_kernel(tmp_path)(*inputs)
    for found, expected in zip((narrow, wide), compiled(*inputs), strict=True):
        np.testing.assert_array_equal(found, expected)
        assert (np.signbit(found) == np.signbit(expected))[~np.isnan(found)].all()
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(wide[:4], [f(x, y) for f in TWO_ARGUMENTS.values()], 1e-14)


@pytest.mark.parametrize("isa", ARCHITECTURES)
def test_the_libraries_of_an_mpi_export_need_no_newer_glibc(isa, tmp_path):
    tw.compile(chain(), f"mpi:2,isa={isa}", check=False).export(tmp_path)
    shares = json.loads((tmp_path / "manifest.json").read_text())["shares"]
    libraries = [tmp_path / f"lib{share['symbol']}.so" for share in shares]
    assert set(map(newest_version, libraries)) == {(2, 17)}
    machine = "AArch64" if isa == "neon" else "X86-64"
    assert all(machine in output_of("readelf", "--file-header", x) for x in libraries)


def test_an_export_that_needs_a_newer_glibc_says_so(tmp_path, monkeypatch):
    kernel = tw.compile(calling_libm(5), check=False)
    monkeypatch.setattr(glibc, "old_math_versions", lambda *_: [])
    monkeypatch.setattr(glibc, "NEWEST_ALLOWED", glibc.GlibcVersion(2, 17))
    with pytest.warns(RuntimeWarning, match="needs glibc") as caught:
        kernel.export(tmp_path)
    needed = "needs glibc {}.{} or later".format(*newest_version(tmp_path / "libtw_main.so"))
    assert needed in str(caught[0].message) and needed in (tmp_path / "tw_main.h").read_text()
