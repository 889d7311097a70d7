import os
import signal
import subprocess
import sys
import time

import pytest

from cmapss_jax.evaluation.workers import run_in_workers


@pytest.mark.skipif(len(getattr(os, "sched_getaffinity", lambda _: ())(0)) < 2, reason="needs two cores to pin")
def test_restarted_worker_keeps_affinity(tmp_path):
    release_marker = tmp_path / "released"

    def run_job(action):
        from joblib.externals.loky import process_executor

        while action == "wait" and not release_marker.exists():
            time.sleep(0.01)
        if action == "release":
            release_marker.touch()
        # loky then restarts this worker after its second job, as it does one whose memory has grown.
        process_executor._MAX_MEMORY_LEAK_SIZE = -(10**12)
        process_executor._MEMORY_LEAK_CHECK_DELAY = -1
        return os.getpid(), frozenset(os.sched_getaffinity(0))

    results = dict(run_in_workers(run_job, [("wait",), *[("pass",)] * 4, ("release",)], worker_count=2))
    _, busy_cores = results.pop(0)
    process_ids, affinities = zip(*results.values())
    assert len(set(process_ids)) == 3
    assert all(affinity.isdisjoint(busy_cores) for affinity in affinities)


def test_timeout_drops_unfinished_jobs():
    assert list(run_in_workers(time.sleep, [(600,), (0,)], worker_count=1, timeout_seconds=0.1)) == []


def test_job_timeout_error_propagates():
    def raise_timeout():
        raise TimeoutError("raised by the job")

    with pytest.raises(TimeoutError, match="raised by the job"):
        list(run_in_workers(raise_timeout, [()], worker_count=1, timeout_seconds=600))


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_workers_exit_with_parent(signal_number):
    script = (
        "import time; from cmapss_jax.evaluation.workers import run_in_workers\n"
        "list(run_in_workers(lambda: (print('started', flush=True), time.sleep(120)), [()], worker_count=1))"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) as parent:
        assert parent.stdout.readline() == "started\n"
        parent.send_signal(signal_number)
        # Every descendant inherits stdout, so it reaches end of file only when all of them have exited.
        parent.communicate(timeout=60)
    assert parent.returncode == -signal_number
