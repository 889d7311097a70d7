"""Augmentation of a target fleet with synthetic units from a source domain, usable by any RUL model.

Source units are copied, or resimulated in the target's regimes and noise if those differ. Target units with a fault
mode that the source lacks are extrapolated to failure and jittered. To prevent negative transfer, each kind is added
only if the target's own records are consistent with it.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from cmapss_jax.data.column_names import get_canonical_name
from cmapss_jax.data.fleet import Fleet
from cmapss_jax.errors import InputError, format_names
from cmapss_jax.transfer import synthetic_units
from cmapss_jax.transfer.decomposition import align_columns, decompose_fleet, has_same_conditions, map_source_trends
from cmapss_jax.transfer.synthetic_units import FailureProfile, SyntheticUnit, TrajectoryCandidates

_MIN_FAILURE_COUNT = 3
_MAX_FINAL_RUL_FRACTION = 0.15  # of the lifetime, for a record to count as run to failure
_MAX_UNIT_COUNT = 400  # analyzed per fleet, and therefore synthesized per kind
_MAX_RELATIVE_ERROR = 0.06  # standard error of a clearly degraded unit's failure level, over its total drift
_MAX_DRIFT_TANGENT = 0.35  # tangent of the angle between two drifts of the same fault mode
_MIN_PREVALENCE = 0.15  # of a common fault mode, among the clearly degraded units
_MIN_SENSOR_COUNT = 3
_SIGNIFICANCE_LEVEL = 0.1  # high, because accepting a wrong source costs more than rejecting a right one
_EQUIVALENT_DRIFT_RATIOS = np.geomspace(0.8, 1.25, 9)  # between two fleets' drifts at failure
_DOMAIN_SHIFT_LOG_STD = 0.04  # uncertainty in the scale of a synthetic unit's drift
_UNMATCHED_SHIFT_LOG_STD = 0.15  # the same, if no sensor's physical values match between the fleets
_SENSOR_SHIFT_LOG_STD = 0.06  # additional independent uncertainty per sensor
_CONCATENATED_UNIT_FIELDS = ("lengths", "life_left", "censoring_offset", "failure_interval", "has_known_origin")
_CONCATENATED_DATA_FIELDS = ("machine_index", "attributes", "cycles", "sensors", "settings", "categories")


@dataclasses.dataclass(frozen=True)
class TransferSummary:
    """Provenance and counts of the units added from a source fleet."""

    source: str
    source_sha256: str
    copied_count: int = 0  # source units added unchanged
    resimulated_count: int = 0  # source units resimulated in the target's regimes and noise
    new_fault_count: int = 0  # target units with a fault mode that the source lacks
    extrapolated_count: int = 0  # synthetic copies of those, extrapolated to failure
    sensor_names: tuple[str, ...] = ()  # on which that fault mode is assumed to fail at the source's levels

    @property
    def added_count(self) -> int:
        """Number of units added to the target."""
        return self.copied_count + self.resimulated_count + self.extrapolated_count

    def format_summary(self) -> str:
        """Formats the summary as a message for the user."""
        sentences, source = [], self.source
        if self.copied_count:
            sentences.append(f"Learning from {self.copied_count:,} units of {source}, which are like this fleet's.")
        if self.resimulated_count:
            count = self.resimulated_count
            sentences.append(f"Learning from {count:,} units of {source}, resimulated in this fleet's regimes.")
        if self.new_fault_count:
            sentences.append(f"{self.new_fault_count:,} units have a fault mode that is absent from {source}.")
        if self.extrapolated_count:
            names = format_names(self.sensor_names)
            sentences.append(f"They are assumed to fail when {names} reach the source's failure levels.")
        elif self.new_fault_count:
            sentences.append("No sensor has a transferable failure level, so they are not extrapolated.")
        if not self.added_count:
            sentences.append(f"Nothing in {source} transfers to this fleet, so it is not used.")
        return " ".join(sentences)


@dataclasses.dataclass(frozen=True)
class _FaultGroups:
    """Target unit indices by drift direction. Units with no significant drift are in no group."""

    known: dict[int, float]  # clearly degraded in a source unit's direction, with the posterior mean lifetime
    new: list[int]  # clearly degraded in another direction
    incipient_new: list[int]  # drifting in another direction, too little to identify a failure level

    def compute_weight(self, unit_count: int) -> float:
        """Returns 1 for a common fault mode with `unit_count` degraded units, and proportionally less if rarer."""
        min_count = _MIN_PREVALENCE * (len(self.known) + len(self.new))
        return 1.0 if unit_count >= min_count else unit_count / min_count


def augment_from_source_domain(target: Fleet, source: Fleet, seed: int) -> tuple[Fleet, TransferSummary]:
    """Appends to `target` the units that can be transferred from `source`.

    Args:
        target: Fleet to train on, possibly fully censored.
        source: Fleet with run-to-failure records.
        seed: Seeds the subsampling and the synthetic units.

    Returns:
        The augmented fleet, or `target` itself if nothing transfers, and a summary of the added units.
    """
    failure_count = _is_run_to_failure(source).sum()
    if failure_count < _MIN_FAILURE_COUNT:
        raise InputError(
            f"{source.source} has {failure_count} units recorded up to their failure; transfer learning requires at "
            f"least {_MIN_FAILURE_COUNT}. Give --learn_from a fleet with run-to-failure records."
        )
    rng = np.random.default_rng(seed)
    summary = TransferSummary(source.source, source.compute_digest())
    decomposition = decompose_fleet(target)
    source = _match_sensor_names(target, source)
    source = dataclasses.replace(source, machine_index=source.machine_index + target.machine_index.max() + 1)
    shared_names = [name for name in decomposition.trends.sensor_names if name in source.sensor_names]
    if not shared_names:
        return target, summary

    source_decomposition = decompose_fleet(source, shared_names)
    source_trends, is_matching = map_source_trends(decomposition, source_decomposition)
    failed_trends = _subsample_units(source_trends.take_units(_is_run_to_failure(source_trends)), rng)
    profile = synthetic_units.fit_failure_profile(failed_trends)
    unit_indices = np.sort(rng.permutation(len(target.units))[:_MAX_UNIT_COUNT]).tolist()
    fits = {i: synthetic_units.fit_trajectory_candidates(decomposition.trends, i, profile) for i in unit_indices}
    faults = _group_by_fault_mode(fits, target, profile)

    added_fleets, units = [], []
    known_trends = decomposition.trends.take_units(np.isin(np.arange(len(target.units)), list(faults.known)))
    if faults.compute_weight(len(faults.known)) == 1 and _has_same_failure_level(known_trends, failed_trends, profile):
        lifetime_ratio = _estimate_lifetime_ratio(list(faults.known.values()), profile)
        if lifetime_ratio == 1 and is_matching.all() and has_same_conditions(decomposition, source_decomposition):
            added_fleets.append(align_columns(target, source))  # resimulation would only lose detail
            summary = dataclasses.replace(summary, copied_count=len(source.units))
        else:
            sampled_trends = _subsample_units(source_trends, rng)
            units += synthetic_units.resimulate_source_units(sampled_trends, target, lifetime_ratio, rng)
            summary = dataclasses.replace(summary, resimulated_count=len(units))

    # A few anomalous trends may be sensor faults, but one observed failure confirms a fault mode.
    new_fault_weight = faults.compute_weight(len(faults.new))
    if faults.new and (new_fault_weight == 1 or _is_run_to_failure(target)[faults.new].any()):
        degraded_fits = [fits[index] for index in faults.new]
        new_fault_fits = {index: fits[index] for index in faults.new + faults.incipient_new}
        summary = dataclasses.replace(summary, new_fault_count=len(new_fault_fits))
        is_measured = np.isin(source_trends.sensor_names, shared_names)
        transferability = synthetic_units.estimate_sensor_transferability(degraded_fits, profile, is_measured)
        names = tuple(name for name, fraction in zip(source_trends.sensor_names, transferability) if fraction > 0.5)
        # One or two sensors can match by coincidence, so they suffice only if the fleets also share a fault mode.
        if len(names) >= (1 if summary.added_count and faults.known else _MIN_SENSOR_COUNT):
            new_profile = synthetic_units.fit_new_fault_profile(degraded_fits, profile, transferability)
            unit_count = math.ceil(new_fault_weight * len(failed_trends.units))
            units += synthetic_units.extrapolate_to_failure(new_fault_fits, new_profile, unit_count, target, rng)
            summary = dataclasses.replace(summary, extrapolated_count=unit_count, sensor_names=names)

    if units:
        log_std = _DOMAIN_SHIFT_LOG_STD if is_matching.any() else _UNMATCHED_SHIFT_LOG_STD
        units = [_sample_domain_shift(unit, log_std, rng) for unit in units]
        added_fleets.append(synthetic_units.render_synthetic_fleet(units, decomposition, rng))
    return (concatenate_fleets(target, added_fleets) if added_fleets else target), summary


def concatenate_fleets(target: Fleet, added_fleets: Sequence[Fleet]) -> Fleet:
    """Appends the units of `added_fleets`, which must have the columns of `target`, under sequential ids."""
    added_count = sum(len(fleet.units) for fleet in added_fleets)
    unit_ids = np.array([*target.units, *(f"borrowed {index + 1}" for index in range(added_count))], object)
    fields = {"units": unit_ids, "has_outcomes": True}
    for name in _CONCATENATED_UNIT_FIELDS + _CONCATENATED_DATA_FIELDS:
        fields[name] = np.concatenate([getattr(fleet, name) for fleet in (target, *added_fleets)])
    return target.replace_units(**fields)


def _sample_domain_shift(unit: SyntheticUnit, log_std: float, rng: np.random.Generator) -> SyntheticUnit:
    """Rescales the drift at random, so that prediction intervals allow for differences between the fleets."""
    return unit.scale_drift(rng.lognormal(0, log_std) * rng.lognormal(0, _SENSOR_SHIFT_LOG_STD, unit.trend.shape[1]))


def _match_sensor_names(target: Fleet, source: Fleet) -> Fleet:
    """Renames each source sensor to the target sensor with the same canonical name."""
    target_names = {get_canonical_name(name): name for name in target.sensor_names if name not in source.sensor_names}
    names = tuple(target_names.pop(get_canonical_name(name), name) for name in source.sensor_names)
    return dataclasses.replace(source, sensor_names=names)


def _is_run_to_failure(fleet: Fleet) -> np.ndarray:
    return fleet.life_left <= _MAX_FINAL_RUL_FRACTION * fleet.durations


def _subsample_units(fleet: Fleet, rng: np.random.Generator) -> Fleet:
    return fleet.take_units(rng.permutation(len(fleet.units)) < _MAX_UNIT_COUNT)


def _group_by_fault_mode(fits: dict[int, TrajectoryCandidates], target: Fleet, profile: FailureProfile) -> _FaultGroups:
    source_drifts = profile.drifts
    source_norms = np.linalg.norm(source_drifts, axis=1) + 1e-9
    prior = 0.5 * profile.is_prognosable
    posteriors, _ = synthetic_units.compute_candidate_posteriors(list(fits.values()), profile, prior)
    is_run_to_failure = _is_run_to_failure(target)
    faults = _FaultGroups({}, [], [])
    for (unit_index, fit), posterior in zip(fits.items(), posteriors):
        mode_index = posterior.argmax()
        drift = fit.final_levels[mode_index] - fit.initial_levels[mode_index]
        parallel = max((source_drifts @ drift / source_norms).max(), 0)
        noise_allowance = 2 * len(drift) * fit.standard_errors[mode_index] ** 2
        is_known = drift @ drift - parallel**2 < (_MAX_DRIFT_TANGENT * parallel) ** 2 + noise_allowance

        max_error = _MAX_RELATIVE_ERROR * min(np.median(source_norms), np.linalg.norm(drift))
        is_degraded = is_run_to_failure[unit_index] or posterior @ fit.standard_errors < max_error
        if is_degraded and is_known:
            faults.known[unit_index] = float(posterior @ fit.lifetimes)
        elif is_degraded:
            faults.new.append(unit_index)
        elif not is_known:
            faults.incipient_new.append(unit_index)
    return faults


def _has_same_failure_level(target: Fleet, source: Fleet, profile: FailureProfile) -> bool:
    """Compares two fleets' trends by a log-rank test with drift as the time axis, at each equivalent drift ratio.

    Drift is projected on the direction in which the source's failure levels are most consistent.
    """
    if not len(target.units):
        return True
    target_drifts = target.sensors[target.last_rows] - target.sensors[target.first_rows]
    source_drifts = source.sensors[source.last_rows] - source.sensors[source.first_rows]
    max_norm = _EQUIVALENT_DRIFT_RATIOS[-1] * np.linalg.norm(source_drifts, axis=1).max()
    if np.median(np.linalg.norm(target_drifts, axis=1)) > max_norm:
        return False  # the source barely drifts, so its direction is noise

    from scipy import stats

    direction = source_drifts.mean(axis=0) / profile.level_variance
    for ratio in _EQUIVALENT_DRIFT_RATIOS:
        sample = stats.CensoredData.right_censored(ratio * (target_drifts @ direction), ~_is_run_to_failure(target))
        with np.errstate(invalid="ignore", divide="ignore"):
            p_value = stats.logrank(sample, source_drifts @ direction).pvalue
        if not p_value < _SIGNIFICANCE_LEVEL:  # NaN if every target unit is censored before the first failure
            return True
    return False


def _estimate_lifetime_ratio(target_lifetimes: list[float], profile: FailureProfile) -> float:
    """Returns the target's median lifetime over the source's.

    It is 1 within the source's own dispersion, because the first units to degrade are biased toward short lifetimes.
    """
    if not target_lifetimes:
        return 1.0
    log_lifetimes = np.log(profile.lifetimes)
    log_ratio = np.median(np.log(target_lifetimes)) - np.median(log_lifetimes)
    tolerance = log_lifetimes.std() * (1 + 2 / np.sqrt(len(target_lifetimes)))
    return float(np.exp(log_ratio)) if abs(log_ratio) > tolerance else 1.0
