import os

import jax
import numpy as np
import pytest

from cmapss_jax.training import devices

CGROUP_V2 = "0::/jobs/one\n"
CGROUP_V1 = "4:memory:/jobs/one\n3:cpu,cpuacct:/jobs/one\n"


@pytest.mark.parametrize(("is_cpu", "expected_size"), [(True, 4), (False, 64)])
@pytest.mark.parametrize("row_count", [1, 64, 203])
def test_map_blocks_fixed_shape(monkeypatch, is_cpu, expected_size, row_count):
    monkeypatch.setattr(devices, "is_cpu_backend", lambda: is_cpu)
    block_sizes = set()

    def gather_block(indices):
        block_sizes.add(len(indices))
        return indices

    row_indices = np.arange(row_count)[::-1]
    actual = devices.map_blocks(lambda gain, block: gain * block, 3, gather_block, row_indices, block_size=4)
    np.testing.assert_array_equal(actual, 3 * row_indices)
    assert block_sizes == {expected_size}


def test_unsupported_option_dropped():
    supported = ("xla_backend_optimization_level", 1)
    assert devices._filter_supported_options((supported, ("xla_no_such_option", True))) == (supported,)


@pytest.mark.parametrize(("user_values", "expected"), [({}, "false"), ({"XLA_PYTHON_CLIENT_PREALLOCATE": "1"}, "1")])
def test_gpu_preallocation_default(monkeypatch, user_values, expected):
    monkeypatch.setattr(os, "environ", dict(user_values))
    monkeypatch.setattr(jax.config, "update", lambda name, value: None)
    devices.use_all_cores()
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == expected


@pytest.mark.parametrize(
    ("membership", "files", "expected_bytes"),
    [
        (None, {}, 256e9),
        (CGROUP_V2, {"jobs/one/memory.max": "max"}, 256e9),
        (CGROUP_V2, {"jobs/memory.max": "7000000000"}, 7e9),
        (CGROUP_V1, {"memory/jobs/one/memory.limit_in_bytes": "1000000000"}, 1e9),
    ],
)
def test_cgroup_memory_limit(tmp_path, monkeypatch, membership, files, expected_bytes):
    monkeypatch.setattr(os, "sysconf", {"SC_PAGE_SIZE": 1000, "SC_PHYS_PAGES": 256_000_000}.get, raising=False)
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    if membership:
        contents["proc/self/cgroup"] = membership
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert devices.get_memory_limit(tmp_path) == expected_bytes


@pytest.mark.parametrize(
    ("job_count", "memory_limit", "expected"), [(5, 256e9, 5), (500, 256e9, 64), (100, 7e9, 3), (100, 1e9, 1)]
)
def test_worker_count_limits(monkeypatch, job_count, memory_limit, expected):
    monkeypatch.setattr(devices, "get_cpu_count", lambda: 64)
    monkeypatch.setattr(devices, "get_memory_limit", lambda: memory_limit)
    assert devices.compute_worker_count(job_count, 2e9) == expected
