"""The timing protocol of every framework: one process, the same arrays, and the same statistic."""

import json
import platform
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

type Arrays = dict[str, np.ndarray]
type Workload = tuple[Callable[[], object], np.ndarray]  # one timed pass, and outputs at the shared weights
READY = "ready to be timed"
MIN_REPEAT_COUNT = 5
PARITY_EXAMPLE_COUNT = 16  # examples on which the frameworks' outputs are compared


def serve_timing(prepare: Callable[[str, str, Arrays], Callable[[], Workload]], **properties: str) -> None:
    """The main function of a timed process, whose arguments are the arrays' file, the work's key and the variant.

    It builds the work and makes a first pass, which includes compiling. It then says READY, waits for a line of
    input, and prints as JSON the median seconds of later passes.
    """
    file, key, variant = sys.argv[1:]
    build = prepare(key, variant, dict(np.load(file)))
    start = time.perf_counter()
    work, outputs = build()
    work()
    first_seconds = time.perf_counter() - start
    print(READY, flush=True)
    sys.stdin.readline()

    durations: list[float] = []
    while len(durations) < MIN_REPEAT_COUNT or sum(durations) < 1:
        start = time.perf_counter()
        work()
        durations.append(time.perf_counter() - start)
    seconds = statistics.median(durations)
    timing = {"seconds": seconds, "compile_seconds": first_seconds - seconds, "outputs": np.ravel(outputs).tolist()}
    print(json.dumps(timing | properties))


def describe_processor() -> str:
    """Returns the CPU's name, and on Linux its family and model, which a virtual machine may not name."""
    cpuinfo_path = Path("/proc/cpuinfo")
    properties = {}
    for line in cpuinfo_path.read_text().splitlines() if cpuinfo_path.exists() else []:
        name, _, value = line.partition(":")
        properties[name.strip()] = value.strip()
    if "model name" not in properties:
        return platform.processor() or platform.machine()
    return f"{properties['model name']} (family {properties.get('cpu family')}, model {properties.get('model')})"
