"""The memory that a process may use."""

import pytest

from tilewright.programs.limits import cgroup_memory_limits


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/job/step/task", {"job": "100", "job/step": "max", "job/step/task": "300"}, 100),
        ("0::/job/step", {"": "900", "job/step": "200", "other": "1"}, 200),
        ("5:cpu:/other\n4:memory:/job/step", {"job": "500", "job/step": "700", "other": "1"}, 500),
        ("4:memory:/docker/id/inner", {"": "800", "inner": "600"}, 600),
        ("4:memory:/docker/id", {"": "800"}, 800),
        ("", {}, None),
    ],
)
def test_the_tightest_cgroup_counts(membership, files, expected, tmp_path):
    is_v1 = "memory" in membership
    for group, text in files.items():
        (folder := tmp_path / ("memory" * is_v1) / group).mkdir(parents=True, exist_ok=True)
        (folder / ("memory.limit_in_bytes" if is_v1 else "memory.max")).write_text(f"{text}\n")
    assert min(cgroup_memory_limits(tmp_path, membership), default=None) == expected
