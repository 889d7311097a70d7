import numpy as np
import pytest

from cmapss_jax.maintenance.replay import (
    CensoringWeights,
    Outcomes,
    compute_cost_rate,
    exclude_overdue_entries,
    find_decisions,
    replay_advice,
)
from cmapss_jax.survival.lives import Lives


def make_array_lives(durations, event_observed, is_replaced=False, entry_ages=0.0):
    arrays = np.broadcast_arrays(entry_ages, np.asarray(durations, float), event_observed, is_replaced)
    return Lives(*arrays, np.arange(len(durations)), np.ones(len(durations)))


def test_decision_rows():
    decisions = find_decisions(np.array([0, 0, 0, 0, 1, 1]), np.array([1.0, 9, 10, 35, 36, 37]), 10)
    assert decisions.row_indices.tolist() == [0, 2, 3, 4]
    assert decisions.expiry_times == pytest.approx([9, 25, np.inf, np.inf], abs=1e-3)


def test_advice_expires_at_next_decision():
    lives = make_array_lives([50, 50, 30, 40], np.array([1, 1, 1, 0], bool), np.array([0, 0, 0, 1], bool))
    decisions = find_decisions(np.repeat(np.arange(4), 2), np.tile([10.0, 30], 4), 10)
    outcomes = replay_advice(lives, decisions, np.array([20, 10, 10, 0, 20, 0, np.nan, np.inf]))
    assert outcomes.end_ages.tolist() == [40, 20, 30, 40]
    assert outcomes.compute_costs(5).tolist() == [1, 1, 5, 1]


@pytest.mark.parametrize("replacement_age", [70, np.inf])
def test_weights_undo_censoring_and_truncation(replacement_age):
    rng = np.random.default_rng(0)
    lifetimes, censoring_ages = 100 * rng.weibull(4, 20_000), rng.uniform(20, 200, 20_000)
    entry_ages = rng.uniform(-60, 60, 20_000).clip(min=0)
    lives = make_array_lives(np.minimum(lifetimes, censoring_ages), lifetimes < censoring_ages, False, entry_ages)
    lives = lives.select_lives(lives.durations > entry_ages)
    totals = CensoringWeights(lives).compute_totals(Outcomes.from_replacement_ages(lives, replacement_age), 5)
    expected = np.where(lifetimes <= replacement_age, 5, 1).sum() / np.minimum(lifetimes, replacement_age).sum()
    assert compute_cost_rate(totals.sum(axis=1)) == pytest.approx(expected, rel=0.02)


def test_overdue_entries_have_no_weight():
    lives = make_array_lives([50, 50, 50], np.ones(3, bool), entry_ages=np.array([0.0, 9, 39]))
    outcomes = Outcomes.from_replacement_ages(lives, np.array([1, 30, 40]))
    assert exclude_overdue_entries(outcomes, lives.entry_ages + 1).lives.weights.tolist() == [1, 1, 0]
