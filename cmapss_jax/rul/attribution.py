"""Feature attribution by ablation: the change in expected RUL when a column is replaced by its training reference."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from cmapss_jax.preprocess.scaling import Readings
from cmapss_jax.rul.base import LifeModel

_MAX_LISTED_COUNT = 3
_MIN_EFFECT_FRACTION = 0.02  # of the expected RUL
_CANDIDATE_COUNT = 2 * _MAX_LISTED_COUNT
_SPACED_ROW_COUNT, _RECENT_ROW_COUNT = 2000, 100  # the rows of each unit on which the columns are ranked
_MAX_STACKED_CELL_COUNT = 18_000_000  # rows times sensors in one call of `estimate`, which bounds memory
_MAX_STACKED_FORECAST_COUNT = 256  # beyond this, a time step's overhead is already amortized


def compute_ablation_effects(model: LifeModel, readings: Readings, row_indices: np.ndarray) -> dict[str, np.ndarray]:
    """Computes the cycles that each column's history adds to expected RUL. The effects are not additive.

    Ablating every column of a long history costs rows times sensors squared. So the columns are ranked on a subsample
    of its rows, and only each unit's `_CANDIDATE_COUNT` best are ablated on all of them.

    Args:
        model: The RUL model.
        readings: The output of `model.scaler.apply`.
        row_indices: Increasing indices of the rows to explain, shape [row_count].

    Returns:
        Effects of shape [row_count] by column name. They are 0 for a column that the ranking eliminates.
    """
    fleet = readings.fleet
    covariate_names = fleet.setting_names + fleet.attribute_names + fleet.category_names
    names = np.array([*model.scaler.names, *(name for name in covariate_names if name in model.extra_input_names)])
    if not len(names):
        return {}
    all_names = np.repeat(names[:, None], len(fleet.units), axis=1)
    rows_to_end = fleet.last_rows[fleet.unit_index] - np.arange(len(fleet.cycles))
    strides = -(-fleet.lengths // _SPACED_ROW_COUNT)[fleet.unit_index]
    is_sampled = (rows_to_end < _RECENT_ROW_COUNT) | (rows_to_end % strides == 0)
    is_sampled[row_indices] = True
    if is_sampled.all() or len(names) <= _CANDIDATE_COUNT:
        return dict(zip(names.tolist(), _compute_effects(model, readings, row_indices, all_names)))

    sampled_indices = np.cumsum(is_sampled)[row_indices] - 1
    screening_effects = _compute_effects(model, _take_rows(readings, is_sampled), sampled_indices, all_names)
    unit_indices, scores = fleet.unit_index[row_indices], np.zeros(all_names.shape)
    np.maximum.at(scores.T, unit_indices, np.abs(screening_effects).T)
    candidate_indices = np.argsort(-scores, axis=0, kind="stable")[:_CANDIDATE_COUNT]
    effects = np.zeros_like(screening_effects)
    candidate_effects = _compute_effects(model, readings, row_indices, names[candidate_indices])
    np.put_along_axis(effects, candidate_indices[:, unit_indices], candidate_effects, axis=0)
    return dict(zip(names.tolist(), effects))


def format_attributions(
    model: LifeModel, readings: Readings, row_indices: np.ndarray, expected_rul: np.ndarray
) -> np.ndarray:
    """Formats each row's largest effects on `expected_rul` [row_count], such as 'vibration -42; load +7.5'."""
    effects_by_name = compute_ablation_effects(model, readings, row_indices)
    names, lifetimes = list(effects_by_name), model.lifetimes
    texts = np.full(len(row_indices), "", object)
    for row_index, (effects, rul) in enumerate(zip(np.transpose(list(effects_by_name.values())), expected_rul)):
        min_effect = _MIN_EFFECT_FRACTION * max(min(rul, lifetimes.max_observed_age), lifetimes.spans.horizon)
        texts[row_index] = "; ".join(
            f"{names[index]} {effects[index]:{'+.0f' if abs(effects[index]) >= 10 else '+.2g'}}"
            for index in np.argsort(-np.abs(effects), kind="stable")[:_MAX_LISTED_COUNT]
            if abs(effects[index]) >= min_effect
        )
    return texts


def parse_attributions(text: str) -> dict[str, float]:
    """Returns the effects by column name in one result of `format_attributions`."""
    return {name: float(effect) for name, effect in re.findall(r"(.+?) ([+-]\d[\d.e+-]*)(?:; |$)", text, re.DOTALL)}


def _compute_effects(
    model: LifeModel, readings: Readings, row_indices: np.ndarray, ablated_names: np.ndarray
) -> np.ndarray:
    """Returns the effects [ablation_count, row_count] of the columns `ablated_names` [ablation_count, unit_count].

    A model's filters step through time for all units at once, so ablations are stacked as further units.
    """
    variants = [np.full(len(readings.fleet.units), None), *ablated_names]
    cell_count = max(readings.values.size, 1)
    stack_size = min(_MAX_STACKED_CELL_COUNT // cell_count, _MAX_STACKED_FORECAST_COUNT // len(row_indices)) or 1
    expected_ruls = []
    for start in range(0, len(variants), stack_size):
        stack = [_ablate_columns(readings, unit_names) for unit_names in variants[start : start + stack_size]]
        stacked_indices = (row_indices + len(readings.values) * np.arange(len(stack))[:, None]).ravel()
        forecast = model.estimate(_concatenate_fields(stack), stacked_indices)
        # Extrapolation beyond the greatest observed age would dominate the effects.
        expected_ruls += np.split(forecast.apply_cap(model.lifetimes.max_observed_age).mean(), len(stack))
    return expected_ruls[0] - np.array(expected_ruls[1:])


def _ablate_columns(readings: Readings, unit_names: np.ndarray) -> Readings:
    """Makes each unit's column in `unit_names` [unit_count] missing (which models impute), with z-scores of 0."""
    fleet = readings.fleet

    def fill_columns(matrix: np.ndarray, names: Sequence[str], value: float, unit_index: Any) -> np.ndarray:
        mask = unit_names[:, None] == np.array(names, object)
        if mask.any():
            matrix = matrix.copy(order="K")
            matrix[mask[unit_index]] = value
        return matrix

    ablated_fleet = dataclasses.replace(
        fleet,
        sensors=fill_columns(fleet.sensors, fleet.sensor_names, np.nan, fleet.unit_index),
        settings=fill_columns(fleet.settings, fleet.setting_names, np.nan, fleet.unit_index),
        categories=fill_columns(fleet.categories, fleet.category_names, -1, fleet.unit_index),
        attributes=fill_columns(fleet.attributes, fleet.attribute_names, np.nan, slice(None)),
    )
    z_scores = fill_columns(readings.values, readings.names, 0, fleet.unit_index)
    return dataclasses.replace(readings, fleet=ablated_fleet, values=z_scores)


def _take_rows(readings: Readings, mask: np.ndarray) -> Readings:
    values = {field.name: getattr(readings, field.name) for field in dataclasses.fields(readings)}
    arrays = {name: value[mask] for name, value in values.items() if isinstance(value, np.ndarray)}
    return dataclasses.replace(readings, fleet=readings.fleet.take_rows(mask), **arrays)


def _concatenate_fields(instances: Sequence[Any]) -> Any:
    """Concatenates the arrays of dataclass instances, recursively. Other fields are those of the first instance."""
    first = instances[0]
    if isinstance(first, np.ndarray):
        return np.concatenate(instances)
    if not dataclasses.is_dataclass(first):
        return first
    names = [field.name for field in dataclasses.fields(first)]
    return type(first)(**{name: _concatenate_fields([getattr(item, name) for item in instances]) for name in names})
