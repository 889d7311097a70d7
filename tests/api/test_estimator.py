import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.utils import estimator_checks
from support import compute_rul

import cmapss_jax
from cmapss_jax import InputError, RULEstimator


class Countdown(cmapss_jax.LifeModel):
    """Predicts 200 - age + seed, so that each row's prediction is known."""

    @classmethod
    def preprocess(cls, fleet, config):
        return fleet

    @classmethod
    def calibrate(cls, fleet, config, trained, seed):
        scaler, lifetimes = cmapss_jax.fit_scaler(fleet), cmapss_jax.fit_weibull(fleet)
        return cls(config=config, scaler=scaler, lifetimes=lifetimes, held_out={"seed": seed})

    def estimate(self, readings, rows):
        return cmapss_jax.Forecast(200 + self.held_out["seed"] - readings.fleet.cycles[rows, None])


@pytest.fixture(scope="module")
def records(engines):
    table = engines[engines["unit"] <= 12]
    table = table.assign(rul=compute_rul(table)).sample(frac=1, random_state=0)
    return table.drop(columns="rul"), table["rul"]


@pytest.mark.parametrize(
    "name", ["estimator_cloneable", "no_attributes_set_in_init", "get_params_invariance", "set_params", "mixin_order"]
)
def test_sklearn_conventions(name):
    getattr(estimator_checks, f"check_{name}")("RULEstimator", RULEstimator())


def test_clone_keeps_options(records):
    estimator = clone(RULEstimator("lstm", epochs=2).set_params(window=9, seed=1))
    assert estimator.get_params() == {"model": "lstm", "seed": 1, "rul_cap": None, "epochs": 2, "window": 9}
    assert is_regressor(estimator) and "window=9" in repr(estimator)
    with pytest.raises(NotFittedError):
        estimator.predict(records[0])


def test_predictions_follow_input_order(records):
    X, y = records
    estimator = RULEstimator(Countdown, rul_cap=150, sensor_columns=["T50", "phi"]).fit(X, y)
    estimator = pickle.loads(pickle.dumps(estimator))
    expected = np.minimum(200 - X["cycle"], 150)
    np.testing.assert_array_equal(estimator.predict(X.assign(rul=y)), expected)  # even at a recorded failure
    expected_score = r2_score(y.clip(upper=150), expected)
    assert estimator.score(X, y) == pytest.approx(expected_score) == estimator.score(X.assign(rul=y))


def test_grid_search_over_units(records):
    X, y = records
    search = GridSearchCV(RULEstimator(Countdown), {"seed": [500, 0]}, cv=GroupKFold(2), error_score="raise")
    assert search.fit(X, y, groups=X["unit"]).best_params_ == {"seed": 0}
    np.testing.assert_array_equal(search.predict(X), 200 - X["cycle"])


def test_score_under_censoring(records):
    X, y = records
    is_censored = X["unit"] % 2 == 0
    labels, weights = cmapss_jax.compute_ipcw_labels(y.to_numpy(), ~is_censored.to_numpy(), 125)
    assert (weights == 0).any() and weights[labels].max() > 1.2
    expected = r2_score(y.clip(upper=125), (200 - X["cycle"]).clip(upper=125), sample_weight=weights)
    assert RULEstimator(Countdown).fit(X, y).score(X, y.mask(is_censored)) == pytest.approx(expected)


def test_invalid_inputs(records):
    X, y = records
    estimator = RULEstimator(Countdown).fit(X, y)
    for call, message in [
        (lambda: estimator.predict(X.to_numpy()), "expected a DataFrame"),
        (lambda: estimator.predict(pd.concat([X, X[:1]])), "prepare|twice|duplicate"),
        (lambda: estimator.score(X), "no row with a known RUL"),
        (lambda: RULEstimator("pca").fit(X, y), "is a detector"),
        (lambda: RULEstimator("lstm", widow=3).fit(X, y), "no hyperparameter widow"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
