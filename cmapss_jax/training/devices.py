"""Host resources, compiler options, and the placement of members, micro-batches and row blocks on devices."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PyTree

_MAX_CPU_DEVICE_COUNT = 16
_BYTES_PER_DEVICE = 2.5e8
_BYTES_PER_WORKER = 1.5e9
_GPU_BLOCK_MULTIPLIER = 16


def get_cpu_count() -> int:
    """Returns the number of cores available under the CPU affinity and the container's quota."""
    import joblib  # imported lazily, since the import sets an environment variable

    return joblib.cpu_count()


def get_memory_limit(root: Path = Path("/")) -> float:
    """Returns the minimum of physical memory and the cgroup limits under `root`, in bytes; infinite if unknown."""
    limits = [math.inf]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for directory in _iterate_memory_cgroups(root):
        for path in (directory / "memory.max", directory / "memory.limit_in_bytes"):
            if os.access(path, os.R_OK):
                limits += [int(token) for token in path.read_text().split() if token.isdigit()]  # "max" is no limit
    return min(limits)


def _iterate_memory_cgroups(root: Path) -> Iterator[Path]:
    """Yields the directories of this process's cgroup and its ancestors, any of which may set a limit."""
    membership_path = root / "proc/self/cgroup"
    for line in membership_path.read_text().splitlines() if membership_path.is_file() else []:
        _, controllers, path = line.split(":", 2)
        # cgroup v2 has one hierarchy and lists no controller; v1 has one hierarchy per controller.
        if controllers == "" or "memory" in controllers.split(","):
            hierarchy = root / "sys/fs/cgroup" / ("memory" if controllers else "")
            cgroup = Path(path.lstrip("/"))
            yield from (hierarchy / ancestor for ancestor in (cgroup, *cgroup.parents))


def compute_worker_count(job_count: int, bytes_per_worker: float = _BYTES_PER_WORKER) -> int:
    """Computes how many of `job_count` jobs can run in parallel: one per core, subject to the memory limit."""
    return int(max(1, min(job_count, get_cpu_count(), get_memory_limit() / bytes_per_worker)))


def use_all_cores() -> None:
    """Configures one JAX device per CPU core, and deterministic GPU operations without memory preallocation.

    Call it before JAX computes anything. XLA gains little from threads within a small operation, so training uses the
    cores as separate devices. It changes global options, except those that the user has set.
    """
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # by default each process takes 75% of a GPU
    flags = os.environ.get("XLA_FLAGS", "")
    if "xla_gpu_deterministic_ops" not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} --xla_gpu_deterministic_ops=true"
    if jax.config.values["jax_num_cpu_devices"] < 0 and "host_platform_device_count" not in flags:
        jax.config.update("jax_num_cpu_devices", compute_worker_count(_MAX_CPU_DEVICE_COUNT, _BYTES_PER_DEVICE))


def describe_devices() -> str:
    """Formats the number and kind of local devices, such as "2 x cpu"."""
    devices = jax.local_devices()
    return f"{len(devices)} x {devices[0].device_kind}"


def is_cpu_backend() -> bool:
    """Returns whether JAX runs without an accelerator."""
    return jax.default_backend() == "cpu"


def get_compiler_options(single_threaded: bool = False) -> dict[str, Any]:
    """Returns `compiler_options` for one `jax.jit`. `single_threaded` keeps each operation on one thread."""
    if not is_cpu_backend():
        return {}
    # LLVM's higher optimization levels make these small loops slower both to compile and to run.
    options = {"xla_cpu_prefer_vector_width": 512, "xla_backend_optimization_level": 1}
    # YNNPACK, Eigen and the scheduler would each dispatch small work items to cores that other devices are using.
    thread_options = {
        "xla_cpu_experimental_ynn_fusion_type": "",
        "xla_cpu_multi_thread_eigen": False,
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    }
    return options | dict(_filter_supported_options(tuple(thread_options.items()))) if single_threaded else options


@functools.cache
def _filter_supported_options(options: tuple[tuple[str, Any], ...]) -> tuple[tuple[str, Any], ...]:
    """Drops the options that XLA rejects: its experimental options differ between releases."""
    try:
        jax.jit(lambda: 0, compiler_options=dict(options)).lower().compile()
    except jax.errors.JaxRuntimeError:
        return () if len(options) == 1 else tuple(option for option in options if _filter_supported_options((option,)))
    return options


@dataclasses.dataclass(frozen=True)
class DeviceLayout:
    """The assignment of members and micro-batches to devices."""

    mesh: Mesh  # axes: "members", and the "data_shards" that divide one member's micro-batches
    micro_batch_count: int  # per batch; independent of the device count, so that random draws are too
    vectorize_members: bool  # whether members on one device run under `vmap` rather than sequentially

    @property
    def data_shard_count(self) -> int:
        """The number of devices per member."""
        return self.mesh.shape["data_shards"]


def plan_layout(member_count: int, batch_size: int, micro_batch_size: int | None) -> DeviceLayout:
    """Plans the device mesh. A CPU splits each batch so that activations stay in cache; a GPU does not."""
    devices, micro_batch_count = jax.local_devices(), 1
    if micro_batch_size and is_cpu_backend():
        micro_batch_count = _find_largest_divisor(batch_size, max(2, batch_size // micro_batch_size))
    member_shard_count = _find_largest_divisor(member_count, len(devices))
    data_shard_count = _find_largest_divisor(micro_batch_count, len(devices) // member_shard_count)
    device_grid = np.array(devices[: member_shard_count * data_shard_count]).reshape(member_shard_count, -1)
    return DeviceLayout(Mesh(device_grid, ("members", "data_shards")), micro_batch_count, not is_cpu_backend())


def _find_largest_divisor(number: int, max_divisor: int) -> int:
    return max(divisor for divisor in range(1, max_divisor + 1) if number % divisor == 0)


def map_blocks(
    function: Callable[..., PyTree],
    params: PyTree,
    gather: Callable[[np.ndarray], PyTree],
    row_indices: np.ndarray,
    block_size: int,
    blocks_per_device: int = 16,
) -> Any:
    """Evaluates `function(params, gather(row_indices))` in fixed-size blocks, round-robin over the devices.

    All blocks have one shape, so a new row count causes no compilation and does not change any row's result.

    Args:
        function: A jitted function whose outputs have a leading row axis.
        params: Its first argument, copied to each device.
        gather: Builds its second argument from a block of row indices of any length.
        row_indices: The rows to evaluate, shape [row_count].
        block_size: Rows per block, sized for a CPU's cache. A GPU uses a multiple of it.
        blocks_per_device: The number of blocks that amortizes compiling for one more device.

    Returns:
        The outputs of `function` as NumPy arrays, shape [row_count, ...].
    """
    if not is_cpu_backend():
        block_size *= _GPU_BLOCK_MULTIPLIER
    devices = jax.local_devices()[: max(1, len(row_indices) // (blocks_per_device * block_size))]
    replicas = [jax.device_put(params, device) for device in devices]
    outputs = []
    for block_index, start in enumerate(range(0, len(row_indices), block_size)):
        inputs = gather(np.resize(row_indices[start : start + block_size], block_size))
        outputs.append(function(replicas[block_index % len(replicas)], inputs))
        if block_index >= 2 * len(replicas):
            jax.block_until_ready(outputs[block_index - 2 * len(replicas)])  # bounds the inputs held in memory
    return jax.tree.map(lambda *blocks: np.concatenate(blocks)[: len(row_indices)], *outputs)
