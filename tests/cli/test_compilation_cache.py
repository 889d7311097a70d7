import os

import pytest
from support import SAVED_RUNS, start_python, wait_for_process

from cmapss_jax.cli.compilation_cache import compute_cpu_key, make_private_directory

COUNT_CACHE_EVENTS_SCRIPT = """
import runpy, sys
from cmapss_jax.cli import flags
events, configure_jax = [], flags.configure_jax

def configure_jax_with_listener():
    import jax
    jax.monitoring.register_event_listener(lambda event, **details: events.append(event))
    configure_jax()

flags.configure_jax = configure_jax_with_listener
try:
    runpy.run_module("cmapss_jax")
finally:
    print(*(events.count(f"/jax/compilation_cache/cache_{name}") for name in ("hits", "misses")), file=sys.stderr)
    assert not {"orbax", "sklearn", "matplotlib"} & set(sys.modules), "predict imported an unused library"
"""


def test_only_corrupt_entry_recompiles(tmp_path, monkeypatch):
    for name in ("JAX_COMPILATION_CACHE_DIR", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"):
        monkeypatch.delenv(name, raising=False)

    def run_predict():
        arguments = ["predict", f"--run={SAVED_RUNS / 'history'}", f"--data={SAVED_RUNS / 'input.csv'}"]
        environment = {"HOME": str(tmp_path), "XDG_CACHE_HOME": ""}
        process = start_python("-c", COUNT_CACHE_EVENTS_SCRIPT, *arguments, env=environment)
        exit_code, stdout, stderr = wait_for_process(process)
        assert exit_code == 0 and "Warning" not in stderr, stderr
        return stdout, [int(count) for count in stderr.splitlines()[-1].split()]

    first_output, (hit_count, miss_count) = run_predict()
    assert hit_count == 0 and miss_count > 0
    next(tmp_path.rglob("*-cache")).write_bytes(b"corrupt")
    second_output, (hit_count, _) = run_predict()
    assert second_output == first_output and hit_count == miss_count - 1


def test_cache_directory_permissions(tmp_path, monkeypatch):
    assert make_private_directory(tmp_path / "private")
    (tmp_path / "file").touch()
    assert not make_private_directory(tmp_path / "file" / "child")
    (tmp_path / "public").mkdir()
    (tmp_path / "public").chmod(0o777)
    assert not make_private_directory(tmp_path / "public")
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # chmod cannot make a directory read-only for root
    assert not make_private_directory(tmp_path / "private")


@pytest.mark.parametrize(
    ("cpu_info", "is_equal"), [("flags: sse avx2\ncpu MHz: 900", True), ("flags: sse avx512f", False)]
)
def test_cpu_key_tracks_features(cpu_info, is_equal):
    assert (compute_cpu_key("flags: sse avx2\ncpu MHz: 3000") == compute_cpu_key(cpu_info)) == is_equal
