"""`RULEstimator`: any RUL model as a scikit-learn regressor."""

import dataclasses
from typing import Any, Self, cast

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags
from sklearn.utils.validation import check_consistent_length, check_is_fitted

from cmapss_jax.api.components import resolve_run
from cmapss_jax.api.training import train
from cmapss_jax.configs.evaluation import PlanningConfig
from cmapss_jax.data.fleet import Fleet
from cmapss_jax.data.load import Source
from cmapss_jax.errors import InputError
from cmapss_jax.models.registry import ModelLike, model_class
from cmapss_jax.preprocess.labels import BENCHMARK_RUL_CAP
from cmapss_jax.rul.base import LifeModel
from cmapss_jax.rul.forecast import Forecast
from cmapss_jax.rul.windowed import compute_capped_labels
from cmapss_jax.settings import pop_fields

_POSITION_COLUMN = "input_position"


class RULEstimator(RegressorMixin, BaseEstimator):
    """A regressor from a table of records to the RUL at each of its rows.

    A prediction uses its unit's earlier rows, so split by unit, as `GroupKFold` does.

    Args:
        model: The name or class of a RUL model.
        seed: Random seed.
        rul_cap: If given, predictions and scores are of `min(RUL, rul_cap)`.
        **options: Other keywords of `train`, such as hyperparameters. `set_params` accepts any of them.

    Attributes:
        run_: The fitted `Run`, which `predict`, `evaluate` and `report` accept.
    """

    def __init__(
        self, model: ModelLike = "history", *, seed: int = 0, rul_cap: float | None = None, **options: Any
    ) -> None:
        self.model, self.seed, self.rul_cap, self._options = model, seed, rul_cap, options

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Returns the constructor's arguments, including `options`."""
        return {"model": self.model, "seed": self.seed, "rul_cap": self.rul_cap} | self._options

    def set_params(self, **params: Any) -> Self:
        """Sets constructor arguments. Which ones exist depends on `model`, so `fit` validates their names."""
        RULEstimator.__init__(self, **self.get_params() | params)
        return self

    def fit(self, X: pd.DataFrame, y: Any = None) -> Self:
        """Trains the model.

        Args:
            X: Records with one row for each unit and cycle, in any order.
            y: The uncapped RUL at each row, NaN for a censored unit. Default: the outcomes that `train` finds in `X`.

        Returns:
            This estimator.
        """
        PlanningConfig(rul_cap=self.rul_cap)  # constructing a config validates its fields
        if not issubclass(model_class(self.model), LifeModel):
            raise InputError(f"model={self.model!r} is a detector, expected a RUL model such as 'history'.")
        table, label_options = self._attach_labels(X, y)
        options: dict[str, Any] = {"progress": False} | self._options | label_options
        self.run_ = resolve_run(train(table, model=self.model, seed=self.seed, **options))
        return self

    def predict(self, X: pd.DataFrame) -> np.ndarray:
        """Predicts the expected RUL at each row of `X`, shape [len(X)]. Outcome columns are not used."""
        return self.predict_distribution(X).mean()

    def predict_distribution(self, X: pd.DataFrame) -> Forecast:
        """Predicts the RUL distribution at each row of `X`, with its `quantile`, `cdf` and `hazard`."""
        fleet, row_indices = self._load_fleet(*self._attach_labels(X, None), with_outcomes=False)
        return self._forecast_rows(fleet).select_rows(row_indices).apply_cap(self.rul_cap)

    def score(self, X: pd.DataFrame, y: Any = None, sample_weight: Any = None) -> float:
        """Computes R^2 against `min(RUL, rul_cap)`, with the arguments of `fit`.

        With censored units, rows are weighted by IPCW, and `rul_cap` defaults to 125 cycles on the fleet's time scale.
        """
        if y is not None and not pd.isna(y).any():
            return super().score(X, np.minimum(y, self.rul_cap or np.inf), sample_weight)
        fleet, row_indices = self._load_fleet(*self._attach_labels(X, y), with_outcomes=True)
        default_cap = np.inf if fleet.event_observed.all() else BENCHMARK_RUL_CAP * self._model.time_scale
        labels = compute_capped_labels(fleet, self.rul_cap or default_cap)
        if not (fleet.has_outcomes and labels.weights.any()):
            raise InputError("X has no row with a known RUL. Give y or an outcome column, or reduce rul_cap.")
        predictions = self._forecast_rows(fleet).apply_cap(labels.rul_cap).mean()
        weights = labels.weights[row_indices] * (1 if sample_weight is None else np.asarray(sample_weight))
        return r2_score(labels.rul[row_indices], predictions[row_indices], sample_weight=weights)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required, tags.input_tags.allow_nan, tags.input_tags.string = False, True, True
        return tags

    def _attach_labels(self, X: pd.DataFrame, y: Any) -> tuple[pd.DataFrame, dict[str, Any]]:
        """Returns `X` with `y` as its RUL column, and the read option that names that column."""
        if not isinstance(X, pd.DataFrame):
            raise InputError(f"X has type {type(X).__name__}, expected a DataFrame of records.")
        if y is None:
            return X, {}
        check_consistent_length(X, y)
        name = self._options.get("rul_column") or "rul"
        return X.assign(**{name: np.ravel(y)}), {"rul_column": name}

    def _load_fleet(
        self, table: pd.DataFrame, label_options: dict[str, Any], with_outcomes: bool
    ) -> tuple[Fleet, np.ndarray]:
        """Returns the fleet, whose rows are sorted, and the index in it of each row of `table`."""
        check_is_fitted(self)
        required = self.run_.required_columns
        # The position is read as one more sensor, which no model uses.
        schema = dataclasses.replace(required.schema, sensors=(*(required.schema.sensors or ()), _POSITION_COLUMN))
        required = dataclasses.replace(required, schema=schema, sensors=(*required.sensors, _POSITION_COLUMN))
        table = table.assign(**{_POSITION_COLUMN: np.arange(len(table))})
        source = Source(table, **pop_fields(Source, self._options | label_options))
        source = dataclasses.replace(source, columns=None, sensor_columns=None)  # the run's schema has these roles
        fleet = source.load_inference_data(required, with_outcomes, all_lives=True)
        positions = fleet.get_sensor(_POSITION_COLUMN)
        row_indices = np.argsort(positions)[: len(table)]
        if not np.array_equal(positions[row_indices], np.arange(len(table))):
            raise InputError(
                f"X has {len(table):,} rows, but some are merged or excluded on reading, and have no prediction. "
                "Use the table that cmapss_jax.prepare(X) returns, which has one row for each life and cycle."
            )
        return fleet, row_indices

    @property
    def _model(self) -> LifeModel:
        return cast(LifeModel, self.run_.model)

    def _forecast_rows(self, fleet: Fleet) -> Forecast:
        return self._model.forecast(self._model.scaler.apply(fleet), np.arange(len(fleet.cycles)))
