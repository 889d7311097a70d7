"""Storage of a plain tree as strict JSON plus an Orbax checkpoint of its arrays."""

import json
import math
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

type NamedArrays = dict[str, np.ndarray]

_INDEX_FILE = "index.json"
_ORBAX_OVERHEAD_BYTES = 2**17


def split_arrays(tree: Any, arrays: NamedArrays, path: str = "") -> Any:
    """Returns `tree` as strict JSON. Each array is added to `arrays` and replaced by its name, shape and dtype."""
    if isinstance(tree, dict):
        return {key: split_arrays(item, arrays, f"{path}-{key}") for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        items = [split_arrays(item, arrays, f"{path}-{index}") for index, item in enumerate(tree)]
        return items if isinstance(tree, list) else {"$tuple": items}
    if isinstance(tree, float) and not math.isfinite(tree):
        return {"$float": str(tree)}
    if not isinstance(tree, np.ndarray):
        return tree
    if tree.dtype.kind == "U":
        return {"$text": tree.tolist()}
    name = f"{len(arrays):03}{re.sub(r'[^A-Za-z0-9_-]', '_', path)[:100]}"
    if tree.size:  # Orbax rejects an empty array
        arrays[name] = tree
    return {"array": name, "shape": list(tree.shape), "dtype": tree.dtype.name}


def join_arrays(document: Any, read_array: Callable[[str], np.ndarray]) -> Any:
    """Inverts `split_arrays`. `read_array` returns the array with a given name."""
    if isinstance(document, list):
        return [join_arrays(item, read_array) for item in document]
    if not isinstance(document, dict):
        return document
    match sorted(document):
        case ["$tuple"]:
            return tuple(join_arrays(document["$tuple"], read_array))
        case ["$float"]:
            return float(document["$float"])
        case ["$text"]:
            return np.array(document["$text"], str)
        case ["array", "dtype", "shape"]:
            shape, dtype = tuple(document["shape"]), document["dtype"]
            array = np.zeros(shape, dtype) if 0 in shape else read_array(document["array"])
            if (array.shape, array.dtype.name) != (shape, dtype):
                raise ValueError(f"{document['array']} is {array.dtype}{array.shape}, expected {dtype}{shape}")
            return array
    return {key: join_arrays(item, read_array) for key, item in document.items()}


def save_arrays(directory: Path, arrays: NamedArrays) -> None:
    """Creates `directory` as an Orbax checkpoint of NumPy arrays, which unlike device arrays open on any device."""
    import orbax.checkpoint as ocp

    # Orbax treats its path as a glob pattern, and under a directory with brackets in its name it writes an unreadable
    # checkpoint with no error. So it writes to a temporary directory, and a `CheckpointManager` cannot own the run's.
    with tempfile.TemporaryDirectory() as scratch_directory:
        # Its threads report a full disk with tracebacks, so the free space is probed first.
        with tempfile.TemporaryFile(dir=scratch_directory) as probe:
            probe.write(bytes(_ORBAX_OVERHEAD_BYTES + 2 * sum(array.nbytes for array in arrays.values())))
        checkpoint = Path(scratch_directory, "weights")
        with ocp.PyTreeCheckpointer() as checkpointer:
            checkpointer.save(checkpoint, {name: np.array(array, order="C") for name, array in arrays.items()})
        for marker in checkpoint.glob("commit_success.txt"):
            marker.write_text("")  # it contains the temporary path, which a shared run should not disclose
        # Not `copytree`, which also copies permissions: CIFS and WSL mounts reject `chmod`.
        for parent, _, file_names in checkpoint.walk():
            destination = directory / parent.relative_to(checkpoint)
            destination.mkdir(parents=True)
            for file_name in file_names:
                shutil.copyfile(parent / file_name, destination / file_name)


def make_array_reader(directory: Path) -> Callable[[str], np.ndarray]:
    """Returns a reader of arrays by name, through TensorStore, which imports 20 times faster than Orbax."""
    import tensorstore

    base = {"driver": "file", "path": f"{directory.resolve()}/"}  # TensorStore rejects ".." in a path
    store = tensorstore.KvStore.open({"driver": "ocdbt", "base": base}).result()

    def read_array(name: str) -> np.ndarray:
        return tensorstore.open({"driver": "zarr"}, kvstore=store / f"{name}/", read=True).result().read().result()

    return read_array


def save_state(directory: Path, state: NamedArrays) -> None:
    """Saves a named training state for `load_state`."""
    arrays: NamedArrays = {}
    index = split_arrays(state, arrays)
    save_arrays(directory, arrays)
    (directory / _INDEX_FILE).write_text(json.dumps(index))


def load_state(directory: Path) -> NamedArrays:
    """Loads the training state that `save_state` saved."""
    return join_arrays(json.loads((directory / _INDEX_FILE).read_text()), make_array_reader(directory))
