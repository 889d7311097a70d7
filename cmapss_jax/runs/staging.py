"""Atomic publication of a run: training checkpoints go to `RUN.partial` under a lock, and one rename creates `RUN`."""

import contextlib
import errno
import json
import math
import shutil
import time
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import Any

import filelock

from cmapss_jax.errors import InputError, escape_control_characters, logger
from cmapss_jax.io.atomic import atomic_write, fsync_file
from cmapss_jax.runs.checkpoint import NamedArrays, load_state, save_state
from cmapss_jax.runs.run import Run
from cmapss_jax.runs.storage import get_component_directory, write_manifest, write_run

_CHECKPOINT_INTERVAL_SECONDS = 3.0


def is_occupied(directory: Path) -> bool:
    """Returns whether anything but an empty directory exists at that path."""
    return directory.exists() and (not directory.is_dir() or any(directory.iterdir()))


def validate_run_directory(out: str | Path, resume: bool, tensorboard_dir: str | Path | None = None) -> None:
    """Raises `InputError` if `out` cannot become a new run directory."""
    directory = Path(out).expanduser().resolve()
    if not resume and is_occupied(directory):
        name = escape_control_characters(out)
        raise InputError(f"{name} already exists, and is never replaced. Choose another --out, or delete it.")
    if tensorboard_dir and Path(tensorboard_dir).expanduser().resolve().is_relative_to(directory):
        raise InputError("--tensorboard_dir is inside --out, which must stay empty until the run is saved. Move it.")


class StagingDirectory:
    """The directory `RUN.partial` of the run `target`. It implements the training loop's `Checkpoints` protocol."""

    _FILE_PREFIXES: tuple[str, ...] = ("epoch-", "finished", "request.json", ".")

    def __init__(self, target: Path) -> None:
        self.target = target
        self.directory = target.with_name(target.name + ".partial")
        self._last_save_time = -math.inf

    def list_checkpoints(self) -> list[Path]:
        """Returns the complete checkpoints, oldest first."""
        return sorted(self.directory.glob("epoch-" + "[0-9]" * 5))

    def start_training(self, request: Any, resume: bool) -> None:
        """Records `request`, the JSON of all that determines the weights, or checks it when resuming."""
        name, request_path = escape_control_characters(self.directory), self.directory / "request.json"
        if any(not path.name.startswith(self._FILE_PREFIXES) for path in self.directory.glob("*")):
            raise InputError(f"{name} is needed for checkpoints, but contains other files. Choose another --out.")
        if not self.list_checkpoints():
            with atomic_write(request_path) as temporary_path:
                temporary_path.write_text(json.dumps(request))
        elif not resume:
            raise InputError(f"{name} contains an interrupted run. Add --resume to continue it, or delete it.")
        elif not request_path.is_file() or request_path.read_text() != json.dumps(request):
            raise InputError(
                f"Cannot resume from {name}: it was started with other data or hyperparameters. Restore those, or "
                "delete the directory."
            )

    def load(self) -> NamedArrays | None:
        """Returns the state in the latest checkpoint, if there is one."""
        checkpoints = self.list_checkpoints()
        if not checkpoints:
            return None
        try:
            state = load_state(checkpoints[-1])
        except (OSError, ValueError):
            name = escape_control_characters(checkpoints[-1])
            raise InputError(f"The checkpoint {name} is damaged. Delete it and train again.") from None
        logger.info(f"Resuming after epoch {int(checkpoints[-1].name[-5:])}.")
        return state

    def save(self, epoch: int, get_state: Callable[[], NamedArrays]) -> None:
        """Replaces the checkpoint, unless the last one is more recent than the checkpoint interval."""
        if time.monotonic() - self._last_save_time < _CHECKPOINT_INTERVAL_SECONDS:
            return
        previous_checkpoints = self.list_checkpoints()
        with self._write_directory(".checkpoint") as directory:
            save_state(directory, get_state())
        directory.rename(self.directory / f"epoch-{epoch + 1:05}")
        for checkpoint in previous_checkpoints:
            shutil.rmtree(checkpoint)
        self._last_save_time = time.monotonic()

    def publish_run(self, run: Run) -> None:
        """Writes and verifies `run`, and then renames it to the target."""
        with self._write_directory("finished") as directory:
            directory.mkdir()
            write_run(run, directory)
        self._rename_to_target(directory)

    def _rename_to_target(self, directory: Path) -> None:
        if self.target.is_dir():
            self.target.rmdir()  # fails, as it should, if a file has appeared there
        directory.rename(self.target)
        self.discard_files()

    def discard_files(self) -> None:
        """Deletes the staging directory."""
        shutil.rmtree(self.directory, ignore_errors=True)

    @contextlib.contextmanager
    def _write_directory(self, name: str) -> Generator[Path]:
        """Yields an unused path, and flushes the files that the block writes under it."""
        directory = self.directory / name
        shutil.rmtree(directory, ignore_errors=True)
        try:
            yield directory
            for path in directory.rglob("*"):
                if path.is_file():
                    fsync_file(path)
        except InputError:
            raise
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            shutil.rmtree(directory, ignore_errors=True)
            cause = getattr(error, "strerror", None) or str(error).partition(" [")[0][-120:]
            message = escape_control_characters(f"{self.target} could not be written ({cause})")
            raise InputError(f"{message}. Free some disk space, then add --resume.") from None


class ComponentStagingDirectory(StagingDirectory):
    """The directory `RUN.partial` of a `MultiComponentRun`. Its checkpoints are the components' own runs."""

    _FILE_PREFIXES = ("components", "request.json", ".")

    @property
    def run_directory(self) -> Path:
        """The directory that becomes the target."""
        return self.directory / "components"

    def list_checkpoints(self) -> list[Path]:
        """Returns the finished runs of components, and the checkpoints of an unfinished one."""
        return [*self.run_directory.glob("*/weights"), *self.run_directory.glob("*.partial/epoch-*")]

    def publish_components(self, names: Sequence[str]) -> None:
        """Writes the manifest of the finished components `names`, and renames the run to the target."""
        expected_paths = {get_component_directory(self.run_directory, index) for index in range(len(names))}
        for path in set(self.run_directory.iterdir()) - expected_paths:  # locks, or components that were dropped
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        write_manifest(names, self.run_directory)
        self._rename_to_target(self.run_directory)


@contextlib.contextmanager
def lock_run_directory(target: Path) -> Generator[StagingDirectory]:
    """Yields the staging directory of `target`, under a lock that does not outlive the process."""
    name = escape_control_characters(target)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with _acquire_lock(target):
            yield StagingDirectory(target)
    except filelock.Timeout:
        raise InputError(f"Another command is writing {name}. Wait for it, or choose another --out.") from None
    except OSError as error:
        raise InputError(f"{name} could not be written: {error.strerror}. Check the disk and the path.") from None


def _acquire_lock(target: Path) -> filelock.AcquireReturnProxy:
    """Acquires the kernel's lock for `target`, or a marker file on a file system without locks, such as some NFS."""
    try:
        return filelock.FileLock(target.with_name(f".{target.name}.lock")).acquire(blocking=False)
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOTSUP):
            raise
    # The timeout allows a second attempt, after the first has removed the marker of a dead process.
    return filelock.SoftFileLock(target.with_name(f".{target.name}.owner")).acquire(timeout=0.5)
