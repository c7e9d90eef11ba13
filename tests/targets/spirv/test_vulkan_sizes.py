"""Tests of symbolic sizes on Vulkan: one set of shaders serves every size."""

import pickle

import numpy as np
import pytest

import tilewright as tw
from tilewright.primitives.schedule import scheduled_func
from tilewright.programs.deferred import Deferred
from tilewright.programs.size_ranges.conditions import first_match
from tilewright.targets.group_calls import GroupCall
from tilewright.targets.spirv import target as vulkan
from tilewright.targets.spirv.runtime import runner

pytestmark = [pytest.mark.usefixtures("validated"), pytest.mark.filterwarnings("ignore:.*unsched")]
CENTRED = """
@T.prim_func
def main(x: T.handle, y: T.handle):
    m, n = T.int64(), T.int64()
    X = T.match_buffer(x, (m, n), "int32")
    Y = T.match_buffer(y, (m, n), "int32")
    Total = T.alloc_buffer((m,), "int32")
    for i, k in T.grid(m, n):
        with T.block("sum"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                Total[vi] = 0
            Total[vi] += X[vi, vk]
    for i, j in T.grid(m, n):
        with T.block("centre"):
            vi, vj = T.axis.remap("SS", [i, j])
            Y[vi, vj] = X[vi, vj] - Total[vi]
"""
PREFIX = """
@T.prim_func
def main(Cache: T.Buffer((300,), "int32"), length: T.int32, Y: T.Buffer((300,), "int32")):
    for i in range(length):
        with T.block("double"):
            vi = T.axis.spatial(length, i)
            Y[vi] = Cache[vi] * 2
"""


def numbers(*shape):
    return np.random.default_rng(0).integers(-99, 99, shape, "int32")


def centred(threads=32):
    sch = tw.Schedule(tw.parse(CENTRED))
    for block in ("sum", "centre"):
        i, j = sch.get_loops(block)
        sch.bind(i, "blockIdx.x")
        sch.bind(sch.split(j, [None, threads])[1], "threadIdx.x")
    return sch


def assert_centres(kernel, shapes, place=np.asarray):
    for shape in shapes:
        x = numbers(*shape)
        np.testing.assert_array_equal(kernel(place(x)), x - x.sum(1, keepdims=True))


def test_no_call_compiles_and_exports_and_copies_take_any_size(tmp_path, monkeypatch):
    target = tw.target("vulkan:profile=minimum")
    compiled = tw.compile(centred(), target)
    compiled.export(tmp_path)
    loaded, copy = tw.load_kernel(tmp_path), pickle.loads(pickle.dumps(compiled))
    for kernel in (compiled, copy):
        assert_centres(kernel, [(2, 2)])
    monkeypatch.delattr(runner, "LoadedPipeline")
    shapes = [(1, 1), (5, 70), (0, 4), (3, 0), (2, 33), (5, 70), (40, 31)]
    for kernel in (compiled, loaded, copy):
        assert_centres(kernel, shapes)
    assert_centres(compiled, shapes, target.array)


def test_more_workgroups_than_the_grid_has_take_several_dispatches():
    kernel = tw.compile(centred(2), "vulkan", check=False)
    assert len(kernel.plan.at({"m": 70_000, "n": 2}, [65_535] * 3)) == 4
    assert_centres(kernel, [(70_000, 2)])


def test_a_bound_input_of_symbolic_shape_is_exported(tmp_path):
    x = numbers(3, 5)
    tw.compile(centred(), "vulkan", check=False).bind(X=x).export(tmp_path)
    np.testing.assert_array_equal(tw.load_kernel(tmp_path)(), x - x.sum(1, keepdims=True))


def test_the_host_runs_a_loop_of_symbolic_length():
    sch = tw.Schedule(tw.parse(CENTRED))
    sch.bind(sch.get_loops("centre")[1], "blockIdx.x")
    kernel = tw.compile(sch, "vulkan", check=False)
    assert [len(kernel.plan.at({"m": m, "n": 3})) for m in (1, 6)] == [2, 7]
    assert_centres(kernel, [(6, 3), (1, 9), (0, 2)])


def test_a_scalar_sets_the_number_of_workgroups():
    sch = tw.Schedule(tw.parse(PREFIX))
    groups, threads = sch.split(sch.get_loops("double")[0], [None, 64])
    sch.bind(groups, "blockIdx.x")
    sch.bind(threads, "threadIdx.x")
    kernel, cache = tw.compile(sch, "vulkan", check=False), numbers(300)
    assert [launch.groups[0] for launch in kernel.plan.at({"length": 130})] == [3]
    for length in (130, 0, -5, 1, 300, -(2**31)):
        kernel(cache, length, y := np.zeros(300, "int32"))
        np.testing.assert_array_equal(y, np.where(np.arange(300) < length, cache * 2, 0))
    with pytest.raises(tw.TargetError, match="out of range"):
        kernel(cache, 301, y)


def test_buffers_of_symbolic_size_share_a_binding():
    source = """
@T.prim_func
def main(a: T.handle, b: T.handle, c: T.handle, d: T.handle, y: T.handle):
    n = T.int32()
    A, B = T.match_buffer(a, (n,), "int32"), T.match_buffer(b, (n,), "int32")
    C, D = T.match_buffer(c, (n,), "int32"), T.match_buffer(d, (n,), "int32")
    Y = T.match_buffer(y, (n,), "int32")
    for i in range(n):
        Y[i] = A[i] + 2 * B[i] + T.if_then_else(i > 0, C[i - 1], 0) * D[i]
"""
    kernel = tw.compile(tw.parse(source), "vulkan:profile=minimum", check=False)
    for n in (1, 70, 0, 9):
        a, b, c, d = numbers(4, n)
        np.testing.assert_array_equal(kernel(a, b, c, d), a + 2 * b + np.r_[0, c][:n] * d)


def test_linked_variants_keep_their_conditions_through_another_link():
    target, program = tw.target("vulkan"), tw.parse(CENTRED)

    def call(kernel, condition=None):
        names = {name: name for name in "XY"}
        return GroupCall(kernel, Deferred(lambda: program.func), names, condition=condition)

    variants = [target.build(s.program, scheduled_func(s)) for s in map(centred, (2, 8, 32))]
    conditions = first_match([{"n": 4, "m": 3}, {"n": 20}, {}])
    inner = target.link(program, list(map(call, variants, conditions)))
    outer = target.link(program, [call(inner)])
    shapes = [(3, 4), (4, 4), (1, 20), (2, 21)]
    for variant, (m, n) in zip((0, 1, 1, 2), shapes, strict=True):
        ran = [outer.plan.pipelines[x.pipeline].code for x in outer.plan.at({"m": m, "n": n})]
        assert ran == [pipeline.code for pipeline in variants[variant].plan.pipelines[:2]]
    assert_centres(outer, [*shapes, (0, 3)])


def test_linked_plans_number_their_errors_apart():
    text = """
@T.prim_func
def main(P: T.Buffer((3,)), Q: T.Buffer((4,)), At: T.Buffer((2,), "int32"), Y: T.Buffer((2,))):
    Y[{0}] = {1}[At[{0}]]
"""
    target, parts = tw.target("vulkan"), [tw.parse(text.format(*x)) for x in enumerate("PQ")]
    names = {name: name for name in ("P", "Q", "At", "Y")}
    calls = [GroupCall(target.build(p, p.func), Deferred(lambda p=p: p.func), names) for p in parts]
    kernel = target.link(parts[0], calls)
    for at, name in (([3, 0], "P"), ([0, 4], "Q")):
        with pytest.raises(tw.TargetError, match=f"index into {name}"):
            kernel(*(np.ones(n, "f4") for n in (3, 4)), np.array(at, "int32"), np.ones(2, "f4"))


def test_a_driver_that_truncates_loops_refuses_only_the_calls_that_are_too_long(monkeypatch):
    monkeypatch.setattr(vulkan, "truncates_long_loops", lambda device: True)
    kernel = tw.compile(centred(2), "vulkan", check=False)
    assert_centres(kernel, [(2, 1000)])
    with pytest.raises(tw.TargetError, match="silently stops after 65,535"):
        kernel(numbers(1, 140_000))
