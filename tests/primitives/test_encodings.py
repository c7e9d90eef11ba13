"""Encodings of buffers survive every primitive, and decide storage classes on Vulkan."""

import pytest
from support import chain
from test_primitives import STEPS, layer, scheduled

import tilewright as tw
from tilewright.programs.encodings import buffers_of


@pytest.mark.parametrize("steps", STEPS)
def test_no_primitive_drops_an_encoding(steps):
    tagged = layer()
    for name in "XWYZPQS":
        tagged = tagged.with_encoding(name, {"origin": name})
    sch = scheduled(steps, tagged)
    names = [str(b.name) for b in buffers_of(sch.mod["main"]) if not b.name.startswith("index_")]
    assert sch.encodings == {name: {"origin": name[0]} for name in names}


def test_a_fused_accumulator_keeps_its_encoding():
    sch = tw.Schedule(tw.workloads.int8_matmul_add(4, 4, 4).with_encoding("temp", 7))
    sch.fuse_blocks("multiply", "add")
    assert sch.encodings == {"temp": 7}


def test_an_encoding_survives_printing_and_tells_records_apart():
    tagged = chain().with_encoding("P", ['a"\n', 1.5])
    again = tw.parse(tagged.script())
    assert again.encodings == {"P": ['a"\n', 1.5]}
    assert again.key == tagged.key != chain().key == tagged.with_encoding("P", None).key


def test_a_bad_encoding_is_explained():
    with pytest.raises(tw.ProgramError, match="Known: X, Y, P"):
        chain().with_encoding("Q", 1)
    with pytest.raises(tw.ProgramError, match="not JSON serializable"):
        chain().with_encoding("P", object())


def compiled_with_space(buffer, space):
    """Returns a Vulkan kernel whose hook puts one buffer in a memory space."""
    sch = tw.Schedule(chain().with_encoding(buffer, "here"))
    i, _ = sch.get_loops("shift")
    sch.compute_at("scale", i)
    sch.bind(i, "blockIdx.x")
    return tw.compile(sch, "vulkan", memory_space=lambda shape, dtype, tag: tag and space)


@pytest.mark.usefixtures("validated")
@pytest.mark.parametrize(
    ("buffer", "space", "classes"),
    [
        ("X", "uniform", ["StorageBuffer", "Uniform"]),
        ("P", "storage", ["StorageBuffer"] * 3),
        ("P", "workgroup", ["StorageBuffer", "StorageBuffer", "Workgroup"]),
        ("P", "private", ["StorageBuffer"] * 2),
    ],
)
def test_the_hook_decides_the_storage_class(buffer, space, classes):
    lines = compiled_with_space(buffer, space).source("spirv").splitlines()
    found = [line.split()[-1] for line in lines if "OpVariable" in line]
    assert sorted(name for name in found if name not in ("Function", "Input")) == classes


@pytest.mark.parametrize(
    ("buffer", "space", "message"),
    [
        ("Y", "uniform", "writes it"),
        ("X", "private", "argument"),
        ("P", "unifrom", "mean 'uniform'"),
    ],
)
def test_an_impossible_choice_is_an_error(buffer, space, message):
    with pytest.raises(tw.TargetError, match=message):
        compiled_with_space(buffer, space)
