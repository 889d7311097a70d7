import numpy as np
import pytest
from support import make_fleet

from cmapss_jax.preprocess.scaling import fit_scaler
from cmapss_jax.rul.features import fit_feature_extractor
from cmapss_jax.survival.targets import sample_survival_targets


def fit_extractor(loads, make_settings):
    """Returns the extractor of units whose lifetime is 100 / load, with a sensor that depends on the first setting."""
    rng = np.random.default_rng(0)
    lengths = (100 / loads * rng.uniform(0.95, 1.05, len(loads))).astype(int)
    settings = make_settings(np.repeat(loads, lengths), rng.standard_normal(lengths.sum()))
    sensor = np.concatenate([np.linspace(0, 1, length) for length in lengths]) + settings[:, 0]
    sensor += 0.1 * rng.standard_normal(len(sensor))
    fleet = make_fleet(*np.split(sensor, np.cumsum(lengths)[:-1]), settings=settings)
    scaler = fit_scaler(fleet)
    return fit_feature_extractor(scaler, scaler.apply(fleet), sample_survival_targets(fleet, 500))[0]


def test_covariates_exclude_noise_and_duplicates():
    extractor = fit_extractor(np.linspace(1, 2, 30), lambda load, noise: np.c_[noise, load, load + 0.1 * noise])
    assert extractor.input_encoder.setting_names == ("setting1",)


def test_lifetime_prior_follows_load():
    prior = fit_extractor(np.tile([1.0, 2.0], 30), lambda load, _: load[:, None]).lifetime_prior
    features = prior.compute_features(np.array([[1.0], [2.0]]), np.array([20.0, 20.0]))
    assert features[0, 1] - features[1, 1] == pytest.approx(50, rel=0.5)
    np.testing.assert_allclose(features[:, 2], 20 / (features[:, 1] + 20))


def test_no_lifetime_prior_for_switching_regimes():
    assert fit_extractor(np.ones(10), lambda _, noise: np.sign(noise)[:, None]).lifetime_prior is None
