"""A pool of worker processes, each pinned to its own CPU cores."""

import itertools
import logging
import multiprocessing.connection
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, wait
from typing import Any

import numpy as np

from cmapss_jax.errors import InputError

_WORKER_ENVIRONMENT = {
    "JAX_NUM_CPU_DEVICES": "1",  # small networks have a higher throughput with one core each
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # so that several workers fit on one GPU
}


def run_in_workers[Result](
    function: Callable[..., Result],
    jobs: Sequence[tuple[Any, ...]],
    worker_count: int,
    timeout_seconds: float | None = None,
) -> Iterator[tuple[int, Result]]:
    """Starts `jobs` in order, and yields `(job_index, function(*job))` as each completes, until the timeout.

    Unlike the standard library's workers, loky's do not rerun the user's script, and can unpickle its classes.
    """
    from joblib.externals import loky  # imported lazily, since the import sets an environment variable

    # loky restarts a worker whose memory has grown, as it does with compiled programs. No job is lost.
    warnings.filterwarnings("ignore", "A worker stopped while some jobs", module=loky.process_executor.__name__)
    core_ids = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    # Only this process holds the write end, so the operating system closes it however this process ends.
    parent_sentinel, write_end = multiprocessing.Pipe(duplex=False)
    # One executor for each set of cores, so that a restarted worker gets the same cores and not a busy worker's.
    executors = [
        loky.ProcessPoolExecutor(
            1, initializer=_start_worker, initargs=(worker_cores.tolist(), parent_sentinel), env=_WORKER_ENVIRONMENT
        )
        for worker_cores in np.array_split(core_ids, worker_count)
    ]
    deadline = None if timeout_seconds is None else time.monotonic() + timeout_seconds
    pending_jobs = enumerate(jobs)
    futures = {}

    def submit_next_job(executor: Executor) -> None:
        for job_index, job in itertools.islice(pending_jobs, 1):
            futures[executor.submit(function, *job)] = job_index, executor

    try:
        for executor in executors:
            submit_next_job(executor)
        while futures:
            completed, _ = wait(futures, None if deadline is None else deadline - time.monotonic(), FIRST_COMPLETED)
            if not completed:
                return
            future = completed.pop()
            job_index, executor = futures.pop(future)
            result = future.result()
            submit_next_job(executor)
            yield job_index, result
    except loky.process_executor.TerminatedWorkerError:
        raise InputError(
            f"A worker process was killed, possibly out of memory. Repeat with --workers below {worker_count}."
            if worker_count > 1
            else "The worker process was killed, possibly out of memory. Use less data, or more memory."
        ) from None
    finally:
        for executor in executors:
            executor.shutdown(kill_workers=True)
        write_end.close()
        parent_sentinel.close()


def _exit_with_parent(parent_sentinel: multiprocessing.connection.Connection) -> None:
    multiprocessing.connection.wait([parent_sentinel])
    os._exit(1)


def _start_worker(core_ids: list[int], parent_sentinel: multiprocessing.connection.Connection) -> None:
    threading.Thread(target=_exit_with_parent, args=(parent_sentinel,), daemon=True).start()
    logging.getLogger("cmapss_jax").setLevel(logging.ERROR)  # every fold and seed would repeat the same warnings
    if core_ids:
        os.sched_setaffinity(0, core_ids)
