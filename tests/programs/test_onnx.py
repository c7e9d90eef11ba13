"""Loading ONNX files, with the standard's own evaluator and node tests as the oracle."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from support import output_of

import tilewright as tw
from benchmarks.models import onnx_nodes
from tilewright.cli import main

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.standard_normal(shape, "float32")


def model_of(text, version=18, **weights):
    header = f'<ir_version: 8, opset_import: ["": {version}, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(header + text)
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def saved(model, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(onnx.ModelProto.FromString(model.SerializeToString()), path, "protobuf", **options)
    return path


def unscheduled(program):
    return tw.compile(tw.Schedule(program), check=False)


def assert_same(kernel, model, *inputs):
    names = [info.name for info in model.graph.input]
    (expected,) = ReferenceEvaluator(model).run(None, dict(zip(names, inputs, strict=True)))
    np.testing.assert_allclose(kernel(*inputs), expected, rtol=1e-4, atol=1e-4)


def assert_same_as_runtime(model, x, folder, environment):
    path = saved(model, folder / "m.onnx")
    np.save(folder / "x.npy", x)
    script = """import numpy, onnxruntime
(y,) = onnxruntime.InferenceSession("m.onnx").run(None, {"x": numpy.load("x.npy")})
numpy.save("y.npy", y)"""
    output_of(sys.executable, "-c", script, env=environment, cwd=folder)
    expected = np.load(folder / "y.npy")
    np.testing.assert_allclose(tw.compile(path)(x), expected, atol=1e-5 * np.abs(expected).max())


def linear():
    text = "g (float[4, 24] x) => (float[4, 16] y) { p = Gemm <transB = 1> (x, w, b) y = Relu(p) }"
    return model_of(text, w=floats(16, 24), b=floats(16))


ENCODER = """g (int64[batch, n] ids, float[batch, keys] mask) => (float[batch, n, 8] y)
    <int64[1] zero = {0}, int64[1] one = {1}, int64[2] heads = {2, 4}, int64[3] flat = {0, 0, -1},
     int64[2] middle = {1, 2}> {
    both = Shape(ids)
    length = Gather(both, one)
    first = Slice(positions, zero, length, zero)
    words = Gather(table, ids)
    x = Add(words, first)
    shape = Concat <axis = 0> (both, heads)
    split = Reshape(x, shape)
    q = Transpose <perm = [0, 2, 1, 3]> (split)
    k = Transpose <perm = [0, 2, 3, 1]> (split)
    scores = MatMul(q, k)
    bias = Unsqueeze(mask, middle)
    masked = Add(scores, bias)
    weights = Softmax(masked)
    mixed = MatMul(weights, q)
    back = Transpose <perm = [0, 2, 1, 3]> (mixed)
    joined = Reshape(back, flat)
    y = MatMul(joined, w)
}"""


def encoder():
    return model_of(ENCODER, table=floats(50, 8), positions=floats(12, 8), w=floats(8, 8))


@pytest.mark.filterwarnings("ignore:.* is not checked")
def test_a_sample_of_the_standards_node_tests():
    names = list(onnx_nodes.node_tests())[::12]
    lines = [onnx_nodes.outcome(name, schedules=n % 10 == 0) for n, name in enumerate(names)]
    assert [line for line in lines if line.startswith("wrong")] == []
    assert sum(line.startswith("right") for line in lines) > 0.6 * len(lines)


def test_named_dimensions_become_sizes_and_reshapes_become_indices(tmp_path):
    program = tw.load(saved(model := encoder(), tmp_path / "Encoder.ONNX"))
    # The graph shows that `keys` is `n`.
    assert program.sizes == ["batch", "n"] and set(program.constants) == {"table", "positions", "w"}
    assert "//" not in program.script() and tw.parse(program.script()).key == program.key
    kernel = unscheduled(program)
    for shape in ((1, 1), (3, 12), (2, 5)):
        assert_same(kernel, model, RNG.integers(-50, 50, shape), floats(*shape))
    with pytest.raises(tw.TargetError, match="out of range"):
        kernel(np.zeros((1, 13), "int64"), floats(1, 13))
    with pytest.raises(tw.TargetError, match="an index into table"):
        kernel(np.full((1, 2), 50), floats(1, 2))


@pytest.mark.parametrize("target", ["cpu", "vulkan"])
def test_token_ids_need_no_inputs(target, tmp_path):
    program = tw.load(saved(model := encoder(), tmp_path / "encoder.onnx"))
    kernel = tw.compile(program.specialize(batch=2, n=7), target)
    assert kernel.is_checked and kernel.origin == "predicted"
    assert_same(kernel, model, RNG.integers(0, 50, (2, 7)), floats(2, 7))


@pytest.mark.parametrize(("bits", "has_zeros"), [(4, False), (4, True), (8, True), (2, True)])
def test_quantized_weights_are_decoded_as_onnx_runtime_does(bits, has_zeros, tmp_path, extras):
    blocks, zeros = 3, ", zeros" * has_zeros
    text = f"""g (float[2, 90] x) => (float[2, 5] y) {{
        y = com.microsoft.MatMulNBits <K = 90, N = 5, bits = {bits}, block_size = 32>
            (x, w, scales{zeros}) }}"""
    weights = {
        "w": RNG.integers(0, 256, (5, blocks, 4 * bits), "uint8"),
        "scales": floats(5, blocks),
    }
    if has_zeros:
        weights["zeros"] = RNG.integers(0, 256, (5, -(-blocks * bits // 8)), "uint8")
    assert_same_as_runtime(model_of(text, **weights), floats(2, 90), tmp_path, extras)


def test_onnx_runtimes_fused_activations_and_norms(tmp_path, extras):
    text = """g (float[2, 3, 8] x) => (float[2, 3, 8] y) {
        a = com.microsoft.BiasGelu(x, u)
        b = com.microsoft.FastGelu(a, v)
        c, "", "", sum = com.microsoft.SkipLayerNormalization <epsilon = 0.01> (b, x, u, v, v)
        d = com.microsoft.QuickGelu <alpha = 1.5> (c)
        e = com.microsoft.SkipSimplifiedLayerNormalization <epsilon = 0.01> (d, sum, u)
        f = com.microsoft.Gelu(e)
        y = SimplifiedLayerNormalization <epsilon = 0.01> (f, v) }"""
    model = model_of(text, u=floats(8), v=floats(8))
    assert_same_as_runtime(model, floats(2, 3, 8), tmp_path, extras)


def test_all_that_is_unsupported_is_listed_at_once(tmp_path):
    text = """g (float[2, 2] x, int64[2] shape) => (float y) {
        a = Det(x)  b = Reshape(x, shape)  c = NonZero(a)  y = com.microsoft.Mine(c) }"""
    with pytest.raises(
        tw.ProgramError, match=r"Det .*Reshape .*on data.*NonZero .*microsoft\.Mine"
    ):
        tw.load(saved(model_of(text), tmp_path / "m.onnx"))


def with_external_data(folder):
    options = {"save_as_external_data": True, "location": "m.data", "size_threshold": 0}
    return saved(linear(), folder / "m.onnx", **options)


def test_external_data_loads_also_through_a_caches_links(tmp_path):
    model = onnx.load(path := with_external_data(tmp_path / "blobs"))
    (snapshot := tmp_path / "snapshots/main").mkdir(parents=True)
    for name, blob in (("m.onnx", "0a"), ("m.data", "1b")):
        path.with_name(name).rename(path.with_name(blob))
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    assert_same(unscheduled(tw.load(snapshot / "m.onnx")), model, floats(4, 24))


@pytest.mark.parametrize("location", ["../m.data", "{outside}", "link", "sub/../../m.data"])
def test_a_path_in_a_model_cannot_lead_out_of_its_folder(location, tmp_path):
    model = onnx.load(with_external_data(tmp_path), load_external_data=False)
    for entry in (x for tensor in model.graph.initializer for x in tensor.external_data):
        if entry.key == "location":
            entry.value = location.format(outside=tmp_path / "m.data")
    (folder := tmp_path / "inner").mkdir()
    (folder / "link").symlink_to(tmp_path / "m.data")
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(tw.ProgramError, match="outside its folder"):
        tw.load(folder / "m.onnx")


def test_damaged_files_are_explained(tmp_path):
    path = with_external_data(tmp_path)
    (tmp_path / "m.data").write_bytes(b"short")
    with pytest.raises(tw.ProgramError, match="too short"):
        tw.load(path)
    (tmp_path / "m.data").unlink()
    with pytest.raises(tw.ProgramError, match=r"needs the data file 'm\.data'"):
        tw.load(path)
    for content in (b"", b"version https://git-lfs", linear().SerializeToString()[:300]):
        path.write_bytes(content)
        with pytest.raises(tw.ProgramError, match="not an ONNX model"):
            tw.load(path)
    with pytest.raises(tw.ProgramError, match="cannot be read"):
        tw.load(tmp_path / "absent.onnx")
    mismatched = model_of("g (float[2, 3] x) => (float[2, 3] y) { y = MatMul(x, x) }")
    with pytest.raises(tw.ProgramError, match="3 and 2 do not match"):
        tw.load(saved(mismatched, path))


def test_a_function_that_calls_itself_is_refused(tmp_path):
    text = """g (float[2] x) => (float[2] y) { y = mine.F(x) }
        <domain: "mine", opset_import: ["mine": 1]> F (a) => (b) { b = mine.F(a) }"""
    with pytest.raises(tw.ProgramError, match="past the limits"):
        tw.load(saved(model_of(text), tmp_path / "m.onnx"))


def test_names_in_a_model_stay_text(tmp_path):
    name = 'x"); import os #\n'
    info = [
        helper.make_tensor_value_info(own, TensorProto.FLOAT, [name]) for own in (name, "class")
    ]
    graph = helper.make_graph(
        [helper.make_node("Neg", [name], ["class"], name)], name, info[:1], info[1:]
    )
    program = tw.load(saved(helper.make_model(graph), tmp_path / "a b.onnx"))
    assert tw.parse(program.script()).key == program.key
    assert unscheduled(program)(np.ones(3, "float32")).tolist() == [-1] * 3


def test_the_command_line_tunes_and_exports_a_model_for_c(tmp_path, db):
    path, out = saved(model := linear(), tmp_path / "layer.onnx"), tmp_path / "out"
    assert main(["tune", str(path), "--trials", "2", "--db", str(db)]) == 0
    assert main(["export", str(path), "-o", str(out), "--db", str(db)]) == 0
    path.unlink()
    (tmp_path / "main.c").write_text(
        """#include <stdio.h>
        #include "tw_layer.h"
        int main(void) {
            float x[96], y[64];
            return !fread(x, sizeof x, 1, stdin) || tw_layer(x, y)
                || !fwrite(y, sizeof y, 1, stdout);
        }"""
    )
    output_of("cc", "main.c", "-Iout", "-Lout", "-ltw_layer", f"-Wl,-rpath,{out}", cwd=tmp_path)

    def from_c(x):
        done = subprocess.run(
            tmp_path / "a.out", input=x.tobytes(), capture_output=True, check=True
        )
        return np.frombuffer(done.stdout, "float32").reshape(4, 16)

    assert_same(from_c, model, floats(4, 24))


def test_a_model_can_be_swept(tmp_path):
    saved(encoder(), tmp_path / "encoder.onnx")
    (tmp_path / "sweep.toml").write_text(
        'trials = 0\n[[programs]]\nprogram = "encoder.onnx"\nshapes = [{batch = 1, n = 5}]'
    )
    assert [row["status"] for row in tw.sweep(tmp_path / "sweep.toml", progress=False).rows] == [
        "ok"
    ]
