"""The `weibull` model: a Weibull regression on each unit's fixed covariates, which is the default for a life table."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import ClassVar, Self

import numpy as np
import pandas as pd

from cmapss_jax.data.fleet import Fleet
from cmapss_jax.errors import InputError, escape_control_characters, format_names
from cmapss_jax.io.parsing import normalize_category
from cmapss_jax.preprocess.labels import assign_stratified_group_folds
from cmapss_jax.preprocess.scaling import Readings, fit_scaler, make_empty_scaler
from cmapss_jax.rul.base import LifeModel, validate_failure_count
from cmapss_jax.rul.calibration import EXTRAPOLATION_NOTES, FOLD_COUNT, TrainingSupport
from cmapss_jax.rul.forecast import LEVELS, Forecast
from cmapss_jax.rul.held_out_forecasts import MAX_ROW_COUNT, HeldOutForecasts, LifeSample, sample_lives
from cmapss_jax.rul.lifetimes import fit_lifetime_regression, fit_weibull
from cmapss_jax.rul.scoring_rule import CensoredScoringRule
from cmapss_jax.rul.validation import compute_validation_metrics, format_validation_summary
from cmapss_jax.settings import FieldSpec, Settings, validate_value
from cmapss_jax.survival.lives import resample_lives
from cmapss_jax.survival.targets import make_survival_targets
from cmapss_jax.survival.weibull import WeibullRegression
from cmapss_jax.training.task import TrainingResult

CONFIDENCE = 0.95
_LIFE_FRACTIONS = {"scale": -np.expm1(-1), "B10 life": 0.1, "median life": 0.5}
_MAX_SHAPE = 1e3  # a confidence bound beyond it or its inverse means that the shape is not identified
_MAX_VALIDATION_LIFE_COUNT = 1000
_MIN_FAILURES_PER_COEFFICIENT = 5  # with fewer, maximum likelihood overfits (Vittinghoff and McCulloch 2007)
_PENALTIES = (0.0, 1.0, 4.0, 16.0, 64.0, 256.0)


@dataclasses.dataclass(frozen=True)
class CovariateEncoder:
    """Centers attributes, and the indicators of each category's levels but its most frequent. Missing values are 0."""

    names: tuple[str, ...]  # [covariate_count] the attribute or category
    levels: tuple[str, ...]  # [covariate_count] empty for an attribute
    reference_levels: dict[str, str]  # by category
    means: np.ndarray  # [covariate_count]

    def encode_units(self, fleet: Fleet) -> np.ndarray:
        """Returns shape [unit_count, covariate_count]. A category has its value at the unit's first row."""
        return self.encode_table(_get_covariate_table(fleet))

    def encode_table(self, table: pd.DataFrame) -> np.ndarray:
        """Returns shape [row_count, covariate_count]. An omitted column and an unknown level count as missing."""
        columns = [np.empty((len(table), 0))]
        for name, level in zip(self.names, self.levels):
            values = table.get(name, pd.Series(np.nan, table.index))
            is_known = values.isin(self.list_levels(name))
            columns.append(np.where(is_known, values == level, np.nan) if level else values.to_numpy(float))
        return np.nan_to_num(np.column_stack(columns) - self.means)

    def list_levels(self, name: str) -> list[str]:
        """Returns the levels of a category, with its reference first, or none for an attribute."""
        levels = [level for other, level in zip(self.names, self.levels) if other == name and level]
        return [self.reference_levels[name], *levels] if levels else []


def _get_covariate_table(fleet: Fleet) -> pd.DataFrame:
    table = pd.DataFrame(fleet.attributes, columns=list(fleet.attribute_names))
    for name, levels, codes in zip(fleet.category_names, fleet.category_levels, fleet.categories[fleet.first_rows].T):
        table[name] = np.array([*map(normalize_category, levels), None], object)[codes]
    return table


def fit_covariate_encoder(fleet: Fleet) -> CovariateEncoder:
    """Selects the attributes and the categories that vary between the units of `fleet`."""
    table, columns, reference_levels = _get_covariate_table(fleet), [], {}
    for name in table.columns[table.nunique() > 1]:
        if name in fleet.attribute_names:
            columns.append((name, "", table[name].mean()))
        else:
            fractions = table[name].value_counts(normalize=True).sort_index()
            reference_levels[name] = fractions.idxmax()
            columns += [(name, *item) for item in fractions.drop(fractions.idxmax()).items()]
    names, levels, means = zip(*columns) if columns else ((), (), ())
    return CovariateEncoder(names, levels, reference_levels, np.array(means, float))


def is_identified(regression: WeibullRegression) -> bool:
    """Returns whether the data bound the shape, which they do not if, for example, all failures have one age."""
    _, lower, upper = regression.estimate_parameter(0, CONFIDENCE)
    return bool(lower > 1 / _MAX_SHAPE and upper < _MAX_SHAPE)


def make_parameter_table(
    regression: WeibullRegression, encoder: CovariateEncoder, covariates: np.ndarray, confidence: float = CONFIDENCE
) -> pd.DataFrame:
    """Builds the table of `WeibullModel.summarize_parameters`, for encoded `covariates` [covariate_count]."""
    rows = {"shape": regression.estimate_parameter(0, confidence)}
    rows |= {name: regression.estimate_life(covariates, level, confidence) for name, level in _LIFE_FRACTIONS.items()}
    for index, (name, level) in enumerate(zip(encoder.names, encoder.levels), 2):
        change = f"{name}={level} against {encoder.reference_levels[name]}" if level else f"{name} + 1"
        rows[f"life ratio for {change}"] = regression.estimate_parameter(index, confidence)
    return pd.DataFrame.from_dict(rows, "index", columns=["estimate", "lower", "upper"]).rename_axis("parameter")


def format_parameters(regression: WeibullRegression, encoder: CovariateEncoder) -> list[str]:
    """Formats the parameters at the mean covariates, with their confidence intervals, as sentences."""
    table = make_parameter_table(regression, encoder, np.zeros(len(encoder.names)))
    texts = []
    for name, values in table.iterrows():
        # The interval's width determines the digits, which matters for a ratio near 1.
        digit_count = int(np.clip(2 - np.log10(max(1 - values["lower"] / max(values["upper"], 1e-300), 1e-9)), 3, 8))
        estimate, lower, upper = (f"{float(f'{value:.{digit_count}g}'):,.12g}" for value in values)
        unit = " cycles" * (name in _LIFE_FRACTIONS)
        texts.append(f"{escape_control_characters(name)} is {estimate}{unit} ({lower} to {upper})")
    _, lower, upper = table.loc["shape"]
    trend = "rises with age" if lower > 1 else "falls with age" if upper < 1 else "may be constant"
    subject = "At the mean covariates, the" if encoder.names else "The"
    return [
        f"With {CONFIDENCE:.0%} confidence intervals, the Weibull {texts[0]}, so the hazard {trend}.",
        f"{subject} {texts[1]}, the {texts[2]}, and the {texts[3]}.",
        *(f"The {text}." for text in texts[4:]),
    ]


@dataclasses.dataclass(frozen=True, kw_only=True)
class WeibullModel(LifeModel):
    """A Weibull regression on attributes and categories. It reads no sensor, and conditions on the current age."""

    requires_sensors: ClassVar[bool] = False

    encoder: CovariateEncoder
    regression: WeibullRegression  # by maximum likelihood, for the parameters and their intervals
    penalized_regression: WeibullRegression  # for forecasts; the same unless failures are few
    held_out_forecasts: HeldOutForecasts

    @classmethod
    def preprocess(cls, fleet: Fleet, config: Settings) -> Self:
        """Fits the whole model, which takes no seed, and cross-validates it."""
        validate_failure_count(fleet)
        encoder, lifetimes = fit_covariate_encoder(fleet), fit_weibull(fleet)
        covariates = encoder.encode_units(fleet)
        regression = fit_lifetime_regression(fleet, covariates)
        if not is_identified(regression):
            raise InputError(
                f"{fleet.source} does not determine the Weibull shape. It needs failures at several ages, and more "
                f"failures than coefficients: it has {fleet.event_observed.sum():,} and {len(encoder.names) + 1}. Add "
                "failures, or select fewer covariates with --sensor_columns."
            )

        sample, unit_indices = _sample_ages(fleet, lifetimes.spans.decision_interval)
        targets = make_survival_targets(sample.fleet, sample.row_indices, sample.lives.weights[sample.fleet.unit_index])
        folds = assign_stratified_group_folds(fleet, FOLD_COUNT)

        def predict_out_of_fold(columns: np.ndarray, penalty: float = 0.0) -> Forecast:
            quantiles = np.empty((len(unit_indices), len(LEVELS)))
            for fold in np.unique(folds[unit_indices]):
                fitted = fit_lifetime_regression(fleet.take_units(folds != fold), columns[folds != fold], penalty)
                mask = folds[unit_indices] == fold
                quantiles[mask] = fitted.predict_quantiles(columns[unit_indices[mask]], sample.ages[mask], LEVELS)
            return Forecast(quantiles)

        failure_count, penalty = int(fleet.event_observed.sum()), 0.0
        if failure_count < _MIN_FAILURES_PER_COEFFICIENT * len(encoder.names):
            rule = CensoredScoringRule(targets, 0.0, lifetimes.spans.decision_interval)
            forecasts = {value: predict_out_of_fold(covariates, value) for value in _PENALTIES}
            penalty = min(forecasts, key=lambda value: rule.compute_loss(rule.evaluate_cdf(forecasts[value])))
        forecast = predict_out_of_fold(covariates, penalty)
        metrics = {"units": float(len(fleet.units)), "failures": float(failure_count), "penalty": penalty}
        if encoder.names:
            baseline_forecast = predict_out_of_fold(covariates[:, :0])
            metrics = compute_validation_metrics(targets, forecast, baseline_forecast, lifetimes.spans) | metrics
        return cls(
            config=config,
            scaler=make_empty_scaler() if fleet.is_life_table else fit_scaler(fleet),
            held_out=metrics,
            lifetimes=lifetimes,
            encoder=encoder,
            regression=regression,
            penalized_regression=fit_lifetime_regression(fleet, covariates, penalty) if penalty else regression,
            held_out_forecasts=sample.encode_forecast(forecast),
        )

    @classmethod
    def calibrate(cls, prepared: Self, config: Settings, trained: Sequence[TrainingResult], seed: int) -> Self:
        """Returns the model that `preprocess` fitted."""
        return prepared

    @property
    def extra_input_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.encoder.names))

    def get_held_out_forecasts(self) -> HeldOutForecasts:
        return self.held_out_forecasts

    def estimate(self, readings: Readings, rows: np.ndarray) -> Forecast:
        fleet = readings.fleet
        covariates = self.encoder.encode_units(fleet)[fleet.unit_index[rows]]
        return Forecast(self.penalized_regression.predict_quantiles(covariates, fleet.cycles[rows], LEVELS))

    def forecast(self, readings: Readings, rows: np.ndarray) -> Forecast:
        """Returns `estimate(readings, rows)`, which no sensor fault affects, at the fleet's time resolution."""
        return Forecast(self.estimate(readings, rows).quantiles, self.lifetimes.spans.time_resolution)

    def describe_extrapolation(self, ages: np.ndarray, forecast: Forecast) -> np.ndarray:
        support = TrainingSupport(np.inf, self.lifetimes.max_observed_age)
        return np.array(EXTRAPOLATION_NOTES, object)[support.classify_extrapolation(forecast, ages)]

    def quality(self) -> list[str]:
        """Returns the parameters and, if there are covariates, the validation metrics as sentences."""
        sentences = format_parameters(self.regression, self.encoder)
        if penalty := self.held_out["penalty"]:
            sentences.append(
                f"Failures are few for {len(self.encoder.names)} coefficients, so forecasts shrink these effects by a "
                f"ridge penalty of {penalty:g}, chosen by cross-validation."
            )
        return sentences + format_validation_summary(self.held_out, "covariates")

    def summarize_parameters(
        self, covariates: Mapping[str, float | str] | None = None, confidence: float = CONFIDENCE
    ) -> pd.DataFrame:
        """Estimates the shape, the scale, the B10 and median lives, and each covariate's effect on life.

        Args:
            covariates: The values for which to state the scale and the lives. An omitted one has its training mean.
            confidence: Confidence level of the Wald intervals.

        Returns:
            A table indexed by parameter, with the columns `estimate`, `lower` and `upper`.
        """
        validate_value("confidence", confidence, FieldSpec(low=0.01, high=0.9999))
        values = {}
        for name, value in (covariates or {}).items():
            levels = self.encoder.list_levels(name)
            values[name] = normalize_category(value) if levels else value
            if name not in self.encoder.names or (values[name] not in levels if levels else isinstance(value, str)):
                expected = format_names(levels or self.extra_input_names) or "none"
                raise InputError(f"covariates has {name}={value!r}, which the run does not know. It has {expected}.")
        encoded = self.encoder.encode_table(pd.DataFrame(values, index=pd.RangeIndex(1)))[0]
        return make_parameter_table(self.regression, self.encoder, encoded, confidence)


def _sample_ages(fleet: Fleet, decision_interval: float) -> tuple[LifeSample, np.ndarray]:
    """Returns a sample of lives with a row at each decision time, and each row's unit index in `fleet`."""
    sample = sample_lives(resample_lives(fleet, 2 * fleet.durations.max(), 1), _MAX_VALIDATION_LIFE_COUNT)
    is_sampled = np.isin(np.arange(len(fleet.units)), sample.row_indices)
    resampled = resample_lives(fleet.take_units(is_sampled), decision_interval, MAX_ROW_COUNT)
    row_indices = np.arange(len(resampled.cycles))
    return LifeSample(resampled, sample.lives, row_indices), sample.row_indices[resampled.unit_index]
