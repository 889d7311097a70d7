"""The chain of run-format migrations. Each step converts the plain trees of one format to those of the next."""

from typing import Any

from cmapss_jax.runs.migrations import format_1, format_2

_MIGRATIONS = {1: format_1.upgrade_run, 2: format_2.upgrade_run}  # by the format that each reads
FORMAT_VERSION = max(_MIGRATIONS) + 1


def migrate_run(version: int, recipe: dict[str, Any], model: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Converts the recipe and model trees of a run in format `version` to the current format."""
    for source_version in range(version, FORMAT_VERSION):
        recipe, model = _MIGRATIONS[source_version](recipe, model)
    return recipe, model
