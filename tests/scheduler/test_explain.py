"""``tw.explain``, on the command line and in the report too."""

import json
import re
from dataclasses import replace

import pytest
from support import chain, program, run_cli

import tilewright as tw
from tilewright.scheduler.reports.explanation import GroupExplanation
from tilewright.targets.cpu import roofline_probes
from tilewright.targets.roofline import Roofline

ROOFLINE = Roofline(1e11, [1 << 10, 1 << 30], [1e10, 1e10], 2)


@pytest.fixture(autouse=True)
def known_roofline(monkeypatch):
    monkeypatch.setattr("tilewright.scheduler.explaining._roofline", lambda *_: ROOFLINE)


def test_the_bound_is_whichever_takes_longer():
    group = GroupExplanation(["b"], 2, 4e-3, 1e8, 1e6, "float32", "given")
    assert group.bound(ROOFLINE, 1e6).startswith("arithmetic: 50.0 of 100.0 GFLOP/s, 50%")
    streaming = replace(group, bytes=1.6e7).bound(ROOFLINE, 1e6)
    assert streaming.startswith("memory: 8.0 of 10.0 GB/s, 80%")


def test_it_says_what_a_schedule_does():
    sch = tw.Schedule(tw.workloads.matmul(32, 32, 32))
    i, j, k = sch.get_loops("matmul")
    outer, lanes = sch.split(j, [None, 8])
    sch.reorder(outer, i, k, lanes)
    sch.pack("matmul", "B", outer)
    sch.vectorize(lanes)
    sch.parallel(outer)
    (group,) = tw.explain(tw.compile(sch, "cpu:threads=2")).groups
    assert group.vectorized == ["matmul along j_1 (8)"]
    assert group.parallel == ["B_packed, matmul over j_0 (4)"]
    assert group.packed == ["B into B_packed, in each iteration of j_0"]
    assert (group.operations, group.bytes) == (2 * 32**3, 3 * 4 * 32**2)
    assert group.origin.startswith("given")


def test_it_says_what_stands_in_the_way():
    scan = program("X[64] Y[65]", "", ("scan", "i=64", "Y[i + 1] = T.tan(Y[i]) + X[i]"))
    text = " ".join(tw.explain(tw.compile(scan, "cpu:threads=2")).groups[0].obstacles)
    assert re.search(r"scan runs one element at a time\. vectorize\(.*\bY\b", text)
    assert re.search(r"scan runs on one thread\. parallel\(", text)
    assert "calls tan, which has no vector form" in text
    sch = tw.Schedule(program("X[8, 8] Y[8, 8]", "", ("t", "i=8, j=8", "Y[i, j] = X[j, i] + 1.0")))
    sch.vectorize(sch.get_loops("t")[-1])
    assert "access X with a stride" in str(tw.explain(tw.compile(sch)))


@pytest.mark.parametrize("target", ["cpu", "vulkan"])
def test_each_group_has_its_share_and_the_slowest_comes_first(target):
    def product(name, out, n):
        term = f"{out}[i, j] += A[i, k] * B[k, j]"
        return name, f"i={n}, j={n}, k={n}R", term, f"{out}[i, j] = 0.0"

    blocks = product("small", "C", 4), product("large", "D", 256)
    kernel = tw.compile(program("A[256, 256] B[256, 256] C[4, 4] D[256, 256]", "", *blocks), target)
    explanation = tw.explain(kernel)
    assert [group.blocks for group in explanation.groups] == [["large"], ["small"]]
    assert 99 <= sum(map(int, re.findall(r"(\d+)% of the time", str(explanation)))) <= 101


def test_the_command_and_the_report_show_it(db, capsys, tmp_path):
    tw.tune(tw.workloads.dense_gelu(m=6, n=20, k=12), trials=2, db=db, progress=False)
    command = "explain", "dense_gelu:m=6,n=20,k=12", "--db", db
    assert "tuned: the fastest" in run_cli(capsys, *command)[1]
    (group,) = json.loads(run_cli(capsys, *command, "--json")[1])["groups"]
    assert run_cli(capsys, "db", "merge", db, "--db", tmp_path / "merged.db")[0] == 0
    tw.report(page := tmp_path / "report.html", db=tmp_path / "merged.db")
    assert all(text in page.read_text() for text in ("100% of the time", *group["vectorized"]))


def test_an_export_has_no_schedule_to_explain(tmp_path):
    tw.compile(chain()).export(tmp_path / "kernel")
    with pytest.raises(tw.TargetError, match="loaded from an export"):
        tw.explain(tw.load_kernel(tmp_path / "kernel"))


def test_a_kernels_source_takes_every_form_that_show_does(capsys):
    kernel = tw.compile(tw.workloads.matmul(16, 16, 16))
    assert "define " in kernel.source("llvm")
    for form in ("tir", "schedule", "asm"):
        shown = run_cli(capsys, "show", "matmul:m=16,n=16,k=16", "--as", form)[1]
        assert shown.strip() == kernel.source(form).strip() != ""


def test_the_probe_of_arithmetic_uses_fused_multiply_adds():
    call, _ = roofline_probes.arithmetic_probe(tw.target("cpu:isa=avx2"))
    assert "vfmadd" in call.func.source("asm") and "vmulps" not in call.func.source("asm")


def test_a_look_up_counts_only_the_rows_that_it_reads():
    body = ("take", "i=8, j=16", "Y[i, j] = W[I[i], j]")
    kernel = tw.compile(program("I[8]:int32 W[5000, 16] Y[8, 16]", "", body))
    assert tw.explain(kernel).groups[0].bytes == 8 * 4 + 2 * 8 * 16 * 4
