"""The two ways to score readings with trained networks: the paper's reconstruction error, and our statistics."""

import dataclasses
from typing import NamedTuple

import numpy as np

from cmapss_jax.anomaly import calibration, fisher_autoencoder
from cmapss_jax.anomaly.base import Verdict
from cmapss_jax.anomaly.diagnosis import AttributionConfig, FaultModes, fit_fault_modes
from cmapss_jax.anomaly.ensemble import NominalEnsemble
from cmapss_jax.anomaly.failure_proximity import FailureProximityRegressor
from cmapss_jax.anomaly.filters import MEDIUM, FilterBank
from cmapss_jax.anomaly.nominal import FOLD_COUNT, NominalData
from cmapss_jax.anomaly.statistics import (
    DATA_FAULTS,
    DRIFT,
    STUCK,
    TREND,
    Counters,
    DetectionStatistics,
    StatisticValues,
    fit_stuck_threshold,
)
from cmapss_jax.anomaly.thresholds import find_first_exceedance_rows, find_run_start_rows, find_running_max_rows
from cmapss_jax.configs.anomaly import DetectorConfig
from cmapss_jax.errors import format_names, logger
from cmapss_jax.preprocess.scaling import Readings

_INITIAL_ROW_RANGE = (3, 8)  # the mean of fewer rows is mostly noise, and more would delay the alarm


@dataclasses.dataclass(frozen=True)
class ReconstructionScorer:
    """Applies the paper's Algorithm 2 to each row independently, so an alarm does not latch. Attribution is ours."""

    ensemble: NominalEnsemble  # of one member
    filter_bank: FilterBank  # its running means serve only the diagnosis
    attribution: AttributionConfig = dataclasses.field(default_factory=AttributionConfig)

    def encode_rows(self, readings: Readings) -> np.ndarray:
        """Computes the posterior means, shape [row_count, latent_size]."""
        return self.ensemble.encode_inputs(self.filter_bank.scale_inputs(readings.values))

    def compute_errors(self, inputs: np.ndarray) -> np.ndarray:
        """Computes the reconstruction errors, or the latent NLL without the decoder (Remark 2), shape [row_count]."""
        latent_nll, errors = self.ensemble.score_inputs(inputs)
        return errors if self.ensemble.use_decoder else latent_nll

    def score_rows(self, readings: Readings, row_indices: np.ndarray, threshold: float) -> Verdict:
        """Computes the scores, alarms and attributions at `row_indices`."""
        fleet, bank = readings.fleet, self.filter_bank
        inputs = bank.scale_inputs(readings.values)
        errors = self.compute_errors(inputs) * ~readings.is_unseen_regime
        is_anomalous = fisher_autoencoder.flag_anomalies(errors, threshold)

        running_means = bank.compute_running_means(fleet, inputs)[row_indices]
        contributions = bank.scale_contributions(bank.compute_contrasts(running_means).trend)
        return Verdict(
            score=errors[row_indices],
            alarm=is_anomalous[row_indices],
            first_alarm_row=find_first_exceedance_rows(fleet, is_anomalous)[row_indices],
            max_score=errors[find_running_max_rows(fleet, errors)[row_indices]],
            sensors=self.attribution.format_contributions(contributions, readings.names),
            drift=bank.compute_standardized_drift(running_means),
        )


@dataclasses.dataclass(frozen=True)
class MultiStatisticScorer:
    """Our default: the score is the largest ratio of a statistic to its threshold, and an alarm latches."""

    statistics: DetectionStatistics
    thresholds: dict[str, float]
    primary_statistic: str  # it gets the false-alarm rate; the other statistics have conservative thresholds
    non_latching_statistics: tuple[str, ...] = DATA_FAULTS  # their alarms clear when they fall below the threshold
    attribution: AttributionConfig = dataclasses.field(default_factory=AttributionConfig)

    def encode_rows(self, readings: Readings) -> np.ndarray | None:
        """Computes the posterior means of the first nominal autoencoder, shape [row_count, latent_size]."""
        ensemble = self.statistics.nominal_ensemble
        return ensemble.encode_inputs(self.statistics.filter_bank.scale_inputs(readings.values)) if ensemble else None

    def score_rows(self, readings: Readings, row_indices: np.ndarray, threshold: float) -> Verdict:
        """Computes the scores, alarms and attributions at `row_indices`."""
        fleet = readings.fleet
        result = self.statistics.compute_values(readings)
        latching = {name: value for name, value in self.thresholds.items() if name not in self.non_latching_statistics}
        scores = calibration.combine_statistics(result.values, self.thresholds) * ~readings.is_unseen_regime
        latching_scores = calibration.combine_statistics(result.values, latching) * ~readings.is_unseen_regime
        exceeds = scores.astype(float) > threshold

        onset_indices = find_first_exceedance_rows(fleet, latching_scores.astype(float) > threshold)[row_indices]
        onset_indices = np.where(onset_indices >= 0, onset_indices, find_run_start_rows(fleet, exceeds)[row_indices])
        max_indices = find_running_max_rows(fleet, latching_scores)[row_indices]
        # A latched alarm whose score has fallen below the threshold is attributed at the unit's highest score.
        attributed_indices = np.where((onset_indices >= 0) & ~exceeds[row_indices], max_indices, row_indices)
        sensor_labels, drifts = self._diagnose_rows(readings, result, attributed_indices)
        std = result.stds.get(self.primary_statistic)
        return Verdict(
            score=scores[row_indices],
            alarm=onset_indices >= 0,
            first_alarm_row=onset_indices,
            max_score=np.maximum(latching_scores[max_indices], scores[row_indices]),
            sensors=sensor_labels,
            drift=drifts,
            score_std=None if std is None else std[row_indices] / self.thresholds[self.primary_statistic],
        )

    def _diagnose_rows(
        self, readings: Readings, result: StatisticValues, row_indices: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the attribution labels of the highest statistic, and the drifts that identify the fault mode."""
        ratios = [result.values[name][row_indices] / np.float32(value) for name, value in self.thresholds.items()]
        highest_indices = np.argmax(ratios, axis=0)
        is_highest = {name: highest_indices == index for index, name in enumerate(self.thresholds)}
        contributions, drifts = self.statistics.compute_contributions(readings, result, row_indices, is_highest)
        labels = self.attribution.format_contributions(contributions, readings.names)
        stuck_labels = np.array([f"{name} stuck" for name in readings.names], object)
        return np.where(is_highest[STUCK], stuck_labels[result.stuck_sensor_indices[row_indices]], labels), drifts


class CalibrationResult(NamedTuple):
    """The fields of a detector that calibration sets."""

    scorer: MultiStatisticScorer | ReconstructionScorer
    threshold: float
    time_scale: float
    modes: FaultModes
    calibration_scores: np.ndarray
    held_out: dict[str, float]


def calibrate_reconstruction_scorer(
    data: NominalData, config: DetectorConfig, ensemble: NominalEnsemble
) -> CalibrationResult:
    """Sets the paper's percentile threshold, fits our fault modes, and validates on the units held out of training."""
    fleet = data.fleet
    scorer = ReconstructionScorer(ensemble, data.filter_bank)
    errors = scorer.compute_errors(data.inputs)
    threshold = fisher_autoencoder.compute_percentile_threshold(errors[data.is_nominal])
    alarms = errors > threshold

    final_indices = fleet.last_rows[alarms[fleet.last_rows]]
    final_drifts = data.filter_bank.compute_standardized_drift(data.running_means[final_indices])
    labels = calibration.make_detection_labels(data, config)
    validation_labels = labels.select_units(fleet.unit_index % FOLD_COUNT == 0)
    return CalibrationResult(
        scorer=scorer,
        threshold=threshold,
        time_scale=labels.time_scale,
        modes=fit_fault_modes(final_drifts, data.scaler.names, scorer.attribution),
        calibration_scores=labels.compute_early_maxima(errors)[labels.is_at_risk],
        held_out=calibration.compute_validation_metrics(alarms, validation_labels, config.false_alarm_rate),
    )


def calibrate_multi_statistic_scorer(
    data: NominalData,
    config: DetectorConfig,
    ensemble: NominalEnsemble | None,
    regressor: FailureProximityRegressor | None,
    seed: int,
) -> CalibrationResult:
    """Fits the thresholds to out-of-fold statistics, cross-validates them, and fits the fault modes.

    Args:
        data: The preprocessed training fleet.
        config: Sets the false-alarm rate and the warning horizon.
        ensemble: The nominal autoencoders, of which member k was not trained on fold k.
        regressor: The failure-proximity ensemble, cross-fitted likewise.
        seed: Seeds the bootstrap of pure noise.

    Returns:
        The scorer and the other calibrated fields of the detector.
    """
    fleet, rate, fold_indices = data.fleet, config.false_alarm_rate, data.fold_indices
    labels = calibration.make_detection_labels(data, config)
    statistics = _fit_statistics(data, ensemble, regressor, labels.is_early)
    values = statistics.compute_values(data.readings, fold_indices).values
    null_values = statistics.compute_values(data.sample_null_readings(np.random.default_rng(seed)), fold_indices).values

    maxima = calibration.compute_statistic_maxima(values, null_values, labels)
    primary = calibration.select_primary_statistic(values, maxima, labels, rate)
    at_risk_maxima = {name: unit_maxima[labels.is_at_risk] for name, unit_maxima in maxima.items()}
    thresholds = calibration.fit_thresholds(at_risk_maxima, primary, rate)
    logger.info(f"The first {data.nominal_span} rows are assumed nominal, and the primary statistic is {primary}.")
    alarms = calibration.cross_validate_alarms(values, maxima, labels, fold_indices, primary, rate)
    if ensemble and primary not in (TREND, DRIFT):
        # Secondary thresholds have a wide margin, so one member suffices, at a quarter of the cost.
        statistics = dataclasses.replace(statistics, nominal_ensemble=ensemble.select_first_member())
    scorer = MultiStatisticScorer(statistics, thresholds, primary)

    degradation_thresholds = {name: value for name, value in thresholds.items() if name not in DATA_FAULTS}
    ends_in_alarm = calibration.combine_statistics(values, degradation_thresholds)[fleet.last_rows] > 1
    final_drifts = data.filter_bank.compute_standardized_drift(data.running_means[fleet.last_rows[ends_in_alarm]])
    modes = fit_fault_modes(final_drifts, data.scaler.names, scorer.attribution)
    logger.info(f"Fault modes: {format_names(modes.labels) or 'none, as too few training units degrade alike'}.")
    return CalibrationResult(
        scorer=scorer,
        threshold=1.0,
        time_scale=labels.time_scale,
        modes=modes,
        calibration_scores=calibration.combine_statistics(at_risk_maxima, thresholds),
        held_out=calibration.compute_validation_metrics(alarms, labels, rate),
    )


def _fit_statistics(
    data: NominalData,
    ensemble: NominalEnsemble | None,
    regressor: FailureProximityRegressor | None,
    is_early: np.ndarray,
) -> DetectionStatistics:
    bank, sensor_names, is_counter = data.filter_bank, data.scaler.names, data.scaler.is_counter
    counters = None
    if is_counter.any():
        time_constant = float(bank.time_constants[MEDIUM] * bank.cycle_step)
        counters = Counters.fit(data.readings, np.flatnonzero(is_counter), time_constant, is_early)
    stuck_thresholds = np.full(len(sensor_names), np.inf)
    for sensor_index in np.flatnonzero(~is_counter):
        stuck_thresholds[sensor_index] = fit_stuck_threshold(data.fleet, sensor_names[sensor_index], is_early)
    min_row_count, max_row_count = (min(row_count, data.nominal_span) for row_count in _INITIAL_ROW_RANGE)
    return DetectionStatistics(
        bank, ensemble, regressor, counters, (min_row_count, max_row_count), stuck_thresholds, has_range_statistic=True
    )
