"""Training curves as TensorBoard event files."""

import contextlib
import math
from collections.abc import Callable, Generator, Mapping
from pathlib import Path

from cmapss_jax.errors import InputError, escape_control_characters

type EpochWriter = Callable[[int, int, Mapping[str, float]], None]  # of (member, epoch, metrics)


def make_event_directory(path: str | Path) -> Path:
    """Creates the directory, and returns its absolute path, which tensorboardX cannot mistake for a URL."""
    directory = Path(path).expanduser().resolve()
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"{escape_control_characters(path)} could not be created: {error.strerror}. "
            "Choose another --tensorboard_dir."
        ) from None
    return directory


@contextlib.contextmanager
def open_epoch_writer(path: str | Path) -> Generator[EpochWriter]:
    """Yields a function that logs one network's metrics after an epoch, with the tags `<metric>/member_<index>`."""
    from tensorboardX import SummaryWriter

    with SummaryWriter(str(make_event_directory(path)), flush_secs=5) as writer:

        def write_epoch(member: int, epoch: int, metrics: Mapping[str, float]) -> None:
            for name, value in metrics.items():
                if not math.isnan(value):  # a network without validation examples, or without this metric
                    writer.add_scalar(f"{name}/member_{member}", value, epoch)

        yield write_epoch
