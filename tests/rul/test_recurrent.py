import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.decomposition import PCA
from support import make_fleet

import cmapss_jax
from cmapss_jax.models.registry import make_config, model_class
from cmapss_jax.rul import recurrent
from cmapss_jax.rul.input_stage import pool_windows

KEY = jax.random.key(0)
WINDOWS = np.random.default_rng(0).standard_normal((6, 3, 4), np.float32)
ATTENTION_LAYERS = "attention_1 attention_2"


def make_network(model, **overrides):
    return model_class(model).network(make_config(model, None, None, overrides))


def sample_variables(network):
    shapes = jax.eval_shape(lambda: network.init(KEY, WINDOWS, False))
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda leaf: rng.normal(0, 0.3, leaf.shape).astype(np.float32), shapes)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("rnn", "rnn_1"),
        ("gru_lstm", "gru_1 lstm_2"),
        ("attention_lstm", f"lstm_1 {ATTENTION_LAYERS}"),
        ("pca_lstm", "mean axes lstm_1"),
        ("cnn_bgru_sa", "convolution gru_1 gru_1_reverse self_attention"),
        ("abgru", f"gru_1 gru_1_reverse {ATTENTION_LAYERS}"),
        ("cnn_lstm_attention", f"convolution lstm_1 {ATTENTION_LAYERS}"),
        ("deep_quantile", "lstm_1"),
    ],
)
def test_preset_layers(model, expected):
    layer_names = {name for collection in sample_variables(make_network(model)).values() for name in collection}
    assert layer_names == {*expected.split(), "head_1", "head_2"}


def test_bidirectional_rnn_matches_numpy():
    network = make_network("rnn", bidirectional=True, width=2, head_layer_count=0, trend_gain=0.0)
    variables = sample_variables(network)
    params = variables["params"]

    def compute_final_state(cell, steps):
        state = np.zeros((3, 2))
        for step in steps:
            state = np.tanh(step @ cell["i"]["kernel"] + cell["i"]["bias"] + state @ cell["h"]["kernel"])
        return state

    forward = compute_final_state(params["rnn_1"], WINDOWS)
    summary = np.c_[forward, compute_final_state(params["rnn_1_reverse"], WINDOWS[::-1])]
    expected = summary @ params["head_1"]["kernel"][:, 0] + params["head_1"]["bias"] + 0.5
    np.testing.assert_allclose(jax.jit(network.apply, static_argnums=2)(variables, WINDOWS, False), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("max_step_count", "expected"), [(None, [1, 2, 3, 4, 8]), (9, [1, 2, 3, 4, 8]), (4, [1, 2.5, 6]), (2, [4 / 3, 5])]
)
def test_pool_windows(max_step_count, expected):
    windows = np.array([1.0, 2, 3, 4, 8]).reshape(5, 1, 1)
    np.testing.assert_allclose(pool_windows(windows, max_step_count).ravel(), expected, rtol=1e-6)


def test_pca_quantile_roundtrip(tmp_path):
    """The sensors are noise and no label is capped, so the best quantiles are those of a uniform distribution."""
    rng = np.random.default_rng(0)
    fleet = make_fleet(*rng.normal(size=(24, 101, 3)) @ rng.normal(size=(3, 3)))
    table = pd.DataFrame(fleet.sensors, columns=fleet.sensor_names).assign(unit=fleet.unit_index, cycle=fleet.cycles)
    options = {"front_end": "pca", "principal_components": 2, "cells": ["rnn"], "width": 4, "window": 1}
    options |= {"training_cap": 100, "learning_rate": 0.01, "run_to_failure": True}
    cmapss_jax.train(table, tmp_path / "run", model="deep_quantile", **options)
    model = cmapss_jax.load_run(tmp_path / "run").model
    readings, row_indices = model.scaler.apply(fleet), np.arange(500)

    quantiles = model.estimate_quantiles(readings, row_indices)
    np.testing.assert_allclose(quantiles.mean(axis=0), 100 * np.array(recurrent.QUANTILE_LEVELS), atol=6)
    np.testing.assert_allclose(model.estimate(readings, row_indices).mean(), quantiles[:, 2], atol=1e-3)
    is_validation = model.preprocess(fleet, model.config).is_validation
    expected_axes = PCA(2).fit(readings.values[~is_validation]).components_
    np.testing.assert_allclose(np.abs(expected_axes @ model.params["pca"]["axes"]), np.eye(2), atol=1e-4)


def test_invalid_use_errors(load_saved_run):
    with pytest.raises(cmapss_jax.InputError, match="--cells is empty"):
        make_config("rnn", None, None, {"cells": ()})
    with pytest.raises(cmapss_jax.InputError, match="--quantile_head"):
        load_saved_run("lstm").model.estimate_quantiles(None, None)


@pytest.mark.parametrize("model", ["cnn", "lstm", "abgru"])
def test_paper_preset_disables_input_stage(model):
    config = make_config(model, "paper", "FD001", {})
    assert (config.window, config.max_step_count, config.input_noise, config.trend_gain) == (30, None, 0, 0)
    assert config.weight_decay == 0
