"""The package's error types and logger, and helpers that put user-supplied text into messages."""

import contextlib
import logging
import re
from collections.abc import Callable, Generator, Iterable

logger = logging.getLogger("cmapss_jax")

_CONTROL_CHARACTER_PATTERN = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_FLAG_PATTERN = re.compile(r"(?<![\w-])--([a-z][a-z_]+)")
_MAX_NAME_LENGTH = 40


class InputError(ValueError):
    """Invalid data or arguments. The message states the cause and the remedy.

    Messages name command-line flags. An exception note, shown only in a Python traceback, gives each flag's keyword.
    """

    def __init__(self, message: str) -> None:
        super().__init__(message)
        for flag_name in dict.fromkeys(_FLAG_PATTERN.findall(message)):
            self.add_note(f"In Python, --{flag_name} is the keyword {flag_name}=.")


class MissingInputError(InputError):
    """A table lacks a sensor or setting that a run requires."""


class DivergedError(InputError):
    """The training loss became NaN or infinite."""


@contextlib.contextmanager
def filter_messages(log_filter: Callable[[logging.LogRecord], bool]) -> Generator[None]:
    """Applies `log_filter` to the messages that the block logs, before the logger's other filters."""
    logger.filters.insert(0, log_filter)
    try:
        yield
    finally:
        logger.removeFilter(log_filter)


def escape_control_characters(value: object) -> str:
    """Returns `str(value)` with control characters escaped, which prevents terminal escape injection."""
    return _CONTROL_CHARACTER_PATTERN.sub(lambda match: repr(match[0])[1:-1], str(value))


def format_names(names: Iterable[object], max_count: int = 6, max_length: int | None = _MAX_NAME_LENGTH) -> str:
    """Joins the first `max_count` names, each cut to `max_length`, and appends the number of omitted names."""
    escaped_names = [escape_control_characters(name)[:max_length] for name in names]
    omitted_count = len(escaped_names) - max_count
    return ", ".join(escaped_names[:max_count]) + (f" and {omitted_count} more" if omitted_count > 0 else "")
