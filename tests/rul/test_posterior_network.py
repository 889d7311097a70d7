import chex
import numpy as np
import pytest
from scipy import stats

from cmapss_jax.data.fleet import Fleet
from cmapss_jax.preprocess.health_indicators import HealthIndicators
from cmapss_jax.rul import posterior_examples
from cmapss_jax.rul.degradation import DegradationParams, sample_units
from cmapss_jax.rul.degradation_em import fit_degradation_params
from cmapss_jax.rul.posterior_examples import EXAMPLES_PER_BLOCK, sample_synthetic_units
from cmapss_jax.rul.posterior_network import compute_sinh_arcsinh_nll
from cmapss_jax.rul.posterior_summaries import fit_summarizer

TYPICAL_LIFE = 80.0
POOL_SIZE = 600
COEFFICIENTS = np.zeros((1, 2, 5, 3))
COEFFICIENTS[0, 0, 2, 0], COEFFICIENTS[0, 1, 3, 0], COEFFICIENTS[0, 0, 0, 2] = 12, -6, 1
PARAMS = DegradationParams(np.ones(1), np.log([TYPICAL_LIFE]), np.array([0.25]), COEFFICIENTS)
PRECISIONS = np.array([[1.0, 0.5], [2.0, 1.0]])


def make_irregular_indicators(lengths, final_rul=0.0):
    """Builds units with random time steps, values and precisions."""
    rng, lengths = np.random.default_rng(0), np.array(lengths)
    row_count, unit_ids = lengths.sum(), np.arange(len(lengths))
    cycles = np.concatenate([np.cumsum(rng.uniform(0.5, 2, length)) for length in lengths])
    values = rng.normal(0, 3, (row_count, 2)).astype(np.float32)
    final_rul = np.broadcast_to(final_rul, len(lengths))
    fleet = Fleet("test", unit_ids, lengths, final_rul, cycles, values, np.empty((row_count, 0)), ("a", "b"))
    return HealthIndicators(fleet, rng.uniform(0.5, 2, (row_count, 2)).astype(np.float32))


def prepare_units(indicators):
    summarizer, summaries = fit_summarizer(indicators, np.arange(len(indicators.precision)), TYPICAL_LIFE)
    return summarizer, summaries, posterior_examples.make_training_units(indicators, summarizer)


def generate_examples(summarizer, units, pool, block_count=1):
    pool = pool._replace(age_offsets=np.zeros(POOL_SIZE), observed_fractions=np.ones(POOL_SIZE))
    keys = np.arange(2 * block_count, dtype=np.uint32).reshape(block_count, 2)
    examples = posterior_examples.make_examples(summarizer, units.table, [pool], np.zeros(block_count, int), keys)
    chex.assert_shape(examples["summaries"], (block_count, EXAMPLES_PER_BLOCK, len(summarizer.center)))
    return {name: blocks.reshape(-1, *blocks.shape[2:]) for name, blocks in examples.items()}


def copy_observed_units(units):
    """Builds a pool of the observed units, without augmentation."""
    unit_indices = np.resize(np.arange(len(units.initial_values)), POOL_SIZE)
    pool = posterior_examples.UnitPool(*(field[unit_indices] for field in units.observed[:7]))
    return pool._replace(noise_scales=np.zeros(POOL_SIZE))


def test_summaries_match_definition():
    indicators = make_irregular_indicators([3, 300, 1, 40])  # the second unit spans three blocks
    fleet = indicators.fleet
    summarizer, summaries, _ = prepare_units(indicators)
    for row_index in (0, 2, 3, 131, 302, 303, 343):
        history = np.arange(fleet.first_rows[fleet.unit_index[row_index]], row_index + 1)
        age_fractions = fleet.cycles[history] / fleet.cycles[row_index]
        decay = age_fractions[:, None, None] ** np.array(summarizer.powers)[:, None]
        weights = decay * indicators.precision[history, None]
        means = (weights * fleet.sensors[history, None]).sum(axis=0) / weights.sum(axis=0)
        age = fleet.cycles[row_index] / TYPICAL_LIFE
        time_features = [np.log(age), age, age_fractions[0], *np.log1p(weights.sum(axis=0)[[0, 4], 0])]
        np.testing.assert_allclose(summaries[row_index], np.r_[means.ravel(), time_features], rtol=1e-4, atol=2e-4)


def test_summaries_match_filter_bank():
    indicators = make_irregular_indicators([3, 300, 1, 40])
    summarizer, summaries, _ = prepare_units(indicators)
    means, _ = indicators.compute_weighted_means(np.array(summarizer.powers), np.arange(len(summaries)))
    np.testing.assert_allclose(summaries[:, :-5], means.reshape(len(summaries), -1), rtol=1e-4, atol=2e-4)


def test_summaries_causal_per_unit():
    indicators = make_irregular_indicators(np.arange(1, 200))
    summarizer, summaries, _ = prepare_units(indicators)
    mask = (indicators.fleet.unit_index % 3 == 1) & (indicators.fleet.time_index < 150)
    actual = summarizer.compute_summaries(indicators.take_rows(mask), np.arange(mask.sum()))
    np.testing.assert_array_equal(actual, summaries[mask])


def test_examples_match_prediction_inputs():
    indicators = make_irregular_indicators([2, 5, 9, 30], final_rul=[0, 3, np.nan, 7])
    fleet = indicators.fleet
    summarizer, summaries, units = prepare_units(indicators)
    examples = generate_examples(summarizer, units, copy_observed_units(units), block_count=2)

    distances = np.abs(examples["summaries"][:, None] - summarizer.whiten_summaries(summaries, np)).max(axis=2)
    assert distances.min(axis=1).max() < 2e-3
    row_indices = distances.argmin(axis=1)
    unit_indices = fleet.unit_index[row_indices]
    expected_times = fleet.durations[unit_indices] - fleet.cycles[row_indices]
    np.testing.assert_allclose(examples["residual_times"] * TYPICAL_LIFE, expected_times, atol=1e-4)
    np.testing.assert_array_equal(examples["event_observed"], fleet.event_observed[unit_indices])
    np.testing.assert_allclose(np.bincount(row_indices), len(row_indices) / len(fleet.cycles), rtol=0.2)


def test_synthetic_example_moments():
    rng = np.random.default_rng(0)
    indicators = sample_units(PARAMS, 400, 1.0, PRECISIONS, rng)
    summarizer, summaries, units = prepare_units(indicators)
    pool = sample_synthetic_units(units, PARAMS, rng.standard_normal((1, 1000, 1)), summarizer, POOL_SIZE, rng)
    examples = generate_examples(summarizer, units, pool, block_count=4)

    fleet = indicators.fleet
    residual_times = (fleet.durations[fleet.unit_index] - fleet.cycles) / TYPICAL_LIFE
    expected = np.c_[summarizer.whiten_summaries(summaries, np), 3 * residual_times]
    actual = np.c_[examples["summaries"], 3 * examples["residual_times"]]
    np.testing.assert_allclose(actual.mean(axis=0), expected.mean(axis=0), atol=0.1)
    np.testing.assert_allclose(np.cov(actual.T), np.cov(expected.T), atol=0.15)


def test_data_fault_fractions():
    _, _, units = prepare_units(make_irregular_indicators([40] * 6))
    clean, ages = copy_observed_units(units), units.table.ages
    faulty = posterior_examples.augment_with_data_faults(clean, units.table, np.random.default_rng(0))
    np.testing.assert_array_equal(faulty.first_row_indices + faulty.lengths, clean.first_row_indices + clean.lengths)
    assert faulty.lengths.min() >= 1
    assert np.mean(faulty.lengths < 40) == pytest.approx(0.16, abs=0.04)
    assert np.mean(faulty.observed_fractions < 1) == pytest.approx(0.07, abs=0.03)
    is_reset = faulty.age_offsets > 0
    assert is_reset.mean() == pytest.approx(0.08, abs=0.03)
    entry_ages = ages[faulty.first_row_indices] - faulty.age_offsets
    np.testing.assert_allclose(entry_ages[is_reset], ages[clean.first_row_indices][is_reset], atol=1e-6)


def test_long_record_fits_lane():
    indicators = make_irregular_indicators([2, 9, 5000] + [60] * 50, final_rul=[0, 0, 0] + [np.nan] * 50)
    summarizer, _, units = prepare_units(indicators)
    rng = np.random.default_rng(0)
    pool = sample_synthetic_units(units, *fit_degradation_params(indicators, 3, rng), summarizer, POOL_SIZE, rng)
    assert max(pool.lengths.max(), units.observed.lengths.max()) <= 1024
    chex.assert_tree_all_finite(generate_examples(summarizer, units, pool))


@pytest.mark.parametrize("lengths", [[1, 1, 1, 1], [1, 2, 30, 7]])
@pytest.mark.parametrize("final_rul", [0.0, np.nan])
def test_degenerate_fold_finite(lengths, final_rul):
    indicators = make_irregular_indicators(lengths, final_rul)
    summarizer, _, units = prepare_units(indicators)
    rng = np.random.default_rng(0)
    synthetic = sample_synthetic_units(units, *fit_degradation_params(indicators, 7, rng), summarizer, POOL_SIZE, rng)
    augmented = posterior_examples.augment_units(units, np.ones(4, bool), POOL_SIZE, rng)
    for pool in (synthetic, augmented):
        chex.assert_tree_all_finite(generate_examples(summarizer, units, pool))


def test_sinh_arcsinh_nll():
    location, log_scale, skew = 0.3, -0.5, 0.4
    log_times = np.linspace(-1, 3, 9)

    def compute_cdf(values):
        return stats.norm.cdf(np.sinh(np.arcsinh((values - location) / np.exp(log_scale)) - skew))

    outputs = [np.full(9, value) for value in (location, log_scale, skew)]
    density = (compute_cdf(log_times + 1e-5) - compute_cdf(log_times - 1e-5)) / 2e-5
    event_nll = compute_sinh_arcsinh_nll(*outputs, log_times, np.ones(9, bool))
    censored_nll = compute_sinh_arcsinh_nll(*outputs, log_times, np.zeros(9, bool))
    np.testing.assert_allclose(event_nll, -np.log(density), atol=1e-4)
    np.testing.assert_allclose(censored_nll, -np.log(1 - compute_cdf(log_times)), atol=1e-4)
