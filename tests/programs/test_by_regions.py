"""Tests of the check by regions, on kernels that hold whole arrays and only pretend otherwise."""

import catalogue
import numpy as np
import pytest
import unusual_programs
from support import program

import tilewright as tw
from benchmarks.correctness.schedule_fuzzing.sequences import program_for
from benchmarks.correctness.schedule_fuzzing.stepping_programs import random_stepping_program
from benchmarks.mpi.rank_cases import stencil_in_time
from tilewright.programs.dtypes import numpy_type
from tilewright.programs.reference.by_regions import samples
from tilewright.programs.reference.by_regions.contents import Contents, VirtualArray
from tilewright.programs.reference.by_regions.reference import RegionReference
from tilewright.programs.regions import blocks_of, slices_within, whole_region
from tilewright.programs.signature import Argument


@pytest.fixture(autouse=True)
def tiny_windows(monkeypatch):
    """Small programs are then cut as large ones would be."""
    monkeypatch.setattr(samples, "_MAX_WINDOW", 150)
    monkeypatch.setattr(samples, "_MAX_SAMPLE", 16)
    monkeypatch.setattr(samples, "_MAX_SAMPLES", 3)


def on_virtual_arrays(function):
    """Returns a kernel for virtual arrays, given a function that takes all arguments whole."""

    def whole(value):
        if not isinstance(value, VirtualArray):
            return value
        shape, dtype = value.argument.shape, numpy_type(value.argument.dtype)
        return (
            value.contents.read(whole_region(shape)) if value.contents else np.empty(shape, dtype)
        )

    def call(*values):
        with np.errstate(all="ignore"):
            function(*(arrays := list(map(whole, values))))
        for value, array in zip(values, arrays, strict=True):
            if isinstance(value, VirtualArray) and value.argument.is_written:
                outer = whole_region(array.shape)
                chosen = value.choose_samples([outer])
                value.pieces = [(r, r, array[slices_within(r, outer)]) for r in chosen]

    return call


@pytest.mark.parametrize("spec", catalogue.RAGGED)
def test_numpy_passes_and_a_small_error_does_not(spec):
    def with_numpy(*arrays):
        *inputs, result = arrays
        result[...] = catalogue.RAGGED[spec](*(x.astype(np.float64) for x in inputs))
        result[(-1,) * result.ndim] += error

    reference = RegionReference(tw.workloads.from_spec(spec))
    error = 0
    verdict = reference.check(on_virtual_arrays(with_numpy), max_hard_sets=0)
    assert (verdict.mismatch, verdict.is_informative) == (None, True)
    error = 1 if "int8" in spec else 1e-3
    last = [size - 1 for size in reference.arguments[-1].shape]
    assert f"{last} is" in reference.check(on_virtual_arrays(with_numpy)).mismatch


def assert_a_plain_kernel_passes(subject):
    kernel = tw.compile(tw.Schedule(subject), check=False)
    assert RegionReference(subject).check(on_virtual_arrays(kernel)).mismatch is None


@pytest.mark.parametrize("name", unusual_programs.UNUSUAL_PROGRAMS)
def test_odd_program(name):
    assert_a_plain_kernel_passes(tw.parse(unusual_programs.UNUSUAL_PROGRAMS[name][0]))


def test_random_programs():
    for number in range(12):
        assert_a_plain_kernel_passes(program_for(number))
    for number in range(4):
        assert_a_plain_kernel_passes(tw.parse(random_stepping_program(number)))


def test_the_cone_of_a_repeated_stencil_grows_only_by_its_halos():
    stencil = stencil_in_time(4096, 5)
    result = next(argument for argument in stencil.arguments if argument.is_written)
    cone = samples.Sampler(stencil.func, "", None)._cone(result, ((100, 101), (100, 101)))
    assert cone.most_live < 2000


def test_hard_data_finds_a_maximum_that_loses_nan():
    rows = program(
        "X[300, 9] Y[300]",
        "",
        ("top", "i=300, k=9R", "Y[i] = T.max(Y[i], X[i, k])", "Y[i] = -T.infinity('float32')"),
    )
    reference = RegionReference(rows)
    assert reference.check(on_virtual_arrays(lambda x, y: np.max(x, 1, out=y))).mismatch is None
    losing = on_virtual_arrays(lambda x, y: np.fmax.reduce(x, 1, out=y))
    assert reference.check(losing).mismatch.startswith("with NaN")


def test_no_window_is_large_even_where_every_element_counts():
    text = program(
        "X[64, 64] W[64, 64] Y[1]",
        "P[64, 64]",
        ("product", "i=64, j=64, k=64R", "P[i, j] += X[i, k] * W[k, j]", "P[i, j] = 0.0"),
        ("total", "n=1, i=64R, j=64R", "Y[n] += P[i, j] * P[i, j]", "Y[n] = 0.0"),
    )
    reference = RegionReference(text)
    assert reference.tame.sampler._cone(text.arguments[-1], ((0, 1),)).most_live < 64 * 64 / 8
    for factor, passes in ((1, True), (1.001, False)):
        total = on_virtual_arrays(lambda x, w, y, f=factor: y.fill(f * ((x @ w) ** 2).sum()))
        assert (reference.check(total, max_hard_sets=0).mismatch is None) == passes


@pytest.mark.parametrize("hardening", [None, ("rows", 1, 0), ("rows", 0, -1), ("special", 0, -1)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_any_region_of_an_input_is_a_part_of_the_whole(dtype, hardening):
    shape = (7, 60, 90)
    contents, outer = (
        Contents(Argument("X", shape, dtype, "input"), hardening=hardening),
        whole_region(shape),
    )
    whole, inner = contents.read(outer), ((2, 7), (13, 60), (5, 71))
    for region in (inner, *blocks_of(inner, 5000)):
        assert contents.read(region).tobytes() == whole[slices_within(region, outer)].tobytes()
    assert np.isnan(whole).any() == (hardening is not None)


def test_drawn_values_look_random():
    x, y = (
        Contents(Argument(n, (200, 200), "float64", "input")).read(((0, 200),) * 2) for n in "XY"
    )
    assert np.linalg.matrix_rank(x) == 200
    assert np.allclose(
        [x.mean(), x.var(), (x * y).mean(), (x * x.T).mean()], [0, 1 / 3, 0, 0], atol=0.01
    )
