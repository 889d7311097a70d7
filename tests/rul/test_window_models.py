import dataclasses
import functools

import chex
import flax.linen as nn
import jax
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from support import compute_rul, make_fleet, read_saved_input

import cmapss_jax
from cmapss_jax.models.nnx_network import NNXNetwork
from cmapss_jax.models.registry import make_config, model_class
from cmapss_jax.preprocess.regimes import standardize_raw_rows
from cmapss_jax.rul import windowed

KEY = jax.random.key(0)
WINDOWS = np.random.default_rng(0).standard_normal((9, 3, 4), np.float32)
FAST_OPTIONS = {"run_to_failure": True, "epochs": 2, "window": 6, "learning_rate": 5e-3}


@pytest.fixture(scope="module")
def small_table(engines):
    return engines[engines["unit"] <= 24]


def make_network(model, **overrides):
    return model_class(model).network(make_config(model, None, None, overrides))


def get_variable_shapes(network):
    return jax.eval_shape(lambda: network.init(KEY, WINDOWS, False))


@pytest.mark.parametrize("model", ["cnn", "lstm", "gru", "tcn", "transformer"])
def test_baseline_beats_constant(small_table, model):
    run = cmapss_jax.train(small_table, model=model, **FAST_OPTIONS)
    metrics = run.model.held_out
    assert metrics["error"] < 0.7 * metrics["constant_error"]
    assert run.log["validation_mae"].min() < metrics["error"] < 2 * run.log["validation_mae"].min()


class BatchNormNetwork(nn.Module):
    @nn.compact
    def __call__(self, windows, training):
        shifted = 100 + 10 * windows.mean(axis=0)  # usable only if the batch statistics are learned and saved
        hidden = nn.BatchNorm(use_running_average=not training, momentum=0.9)(shifted)
        return nn.Dense(1, kernel_init=nn.initializers.zeros)(hidden)[:, 0] + 0.7


class BatchNormModel(cmapss_jax.WindowModel):
    @classmethod
    def network(cls, config):
        return BatchNormNetwork()


def test_batch_norm_roundtrip(small_table, tmp_path):
    cmapss_jax.train(small_table, tmp_path / "run", model=BatchNormModel, weight_decay=0.01, **FAST_OPTIONS)
    run = cmapss_jax.load_run(tmp_path / "run", BatchNormModel)
    np.testing.assert_allclose(run.model.params["batch_stats"]["BatchNorm_0"]["mean"], 100, atol=5)
    errors = cmapss_jax.predict(run, small_table, all_cycles=True)["rul"] - compute_rul(small_table).clip(upper=125)
    assert np.sqrt(np.mean(errors**2)) < 30


def test_uninformative_model_warning(small_table):
    shuffled = small_table.copy()
    sensor_names = shuffled.columns[5:]
    shuffled[sensor_names] = shuffled[sensor_names].sample(frac=1, random_state=0).to_numpy()
    run = cmapss_jax.train(shuffled, model=BatchNormModel, **FAST_OPTIONS)
    assert "no better than a constant" in run.model.quality()[-1]


class ConstantModel(cmapss_jax.WindowModel):
    @classmethod
    def network(cls, config):
        return nn.Sequential([lambda windows, training: 0 * windows[0], nn.Dense(1), lambda rul: rul[:, 0] + 0.5])


def test_ipcw_removes_censoring_bias():
    rng = np.random.default_rng(0)
    lifetimes, censoring_times = rng.geometric(1 / 40, 2000), rng.integers(2, 22, 2000)
    unit_indices = np.repeat(np.arange(2000), np.minimum(lifetimes, censoring_times))
    table = pd.DataFrame({"unit": unit_indices, "noise": rng.normal(size=len(unit_indices))})
    table["cycle"] = table.groupby("unit").cumcount() + 1
    true_rul = (lifetimes[unit_indices] - table["cycle"]).clip(upper=10)
    table["failed"] = true_rul == 0
    has_label = (lifetimes <= censoring_times)[unit_indices] | (compute_rul(table) >= 10)
    run = cmapss_jax.train(table, model=ConstantModel, window=1, training_cap=10, epochs=1, learning_rate=0.02)
    assert cmapss_jax.predict(run, table)["rul"].median() == pytest.approx(true_rul.mean(), abs=0.3)
    assert true_rul[has_label].mean() < true_rul.mean() - 1


class BatchMajorModel(cmapss_jax.WindowModel):
    @classmethod
    def network(cls, config):
        return nn.Sequential([lambda windows, training: windows.mean(axis=1), nn.Dense(1)])


def test_output_shape_error(small_table):
    with pytest.raises(cmapss_jax.InputError, match=r"\[time, batch, sensors\]"):
        cmapss_jax.train(small_table, model=BatchMajorModel, **FAST_OPTIONS)


@pytest.mark.parametrize("model", ["caelstm", "transformer"])
def test_prediction_matmul_precision(model):
    network = make_network(model)
    predict = windowed._compile_predictor(windowed.WindowObjective(network, "mse", 125.0))
    program = predict.lower(get_variable_shapes(network), (WINDOWS[0], np.zeros((64, 9), np.int32))).as_text()
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


def test_caelstm_gradient_reaches_layers():
    network = make_network("caelstm")

    def compute_loss(variables):
        return sum(output.sum() for output in network.apply(variables, WINDOWS, False))

    gradients = jax.jit(lambda: jax.grad(compute_loss)(network.init(KEY, WINDOWS, False)))()["params"]
    assert {name.partition("_")[0] for name in gradients} == {"encoder", "decoder", "lstm", "attention", "head"}
    assert all(np.abs(leaf).max() > 0 for leaf in jax.tree.leaves(gradients))


def test_caelstm_layer_sizes():
    network = make_network("caelstm", filter_count=5, latent_size=6, lstm_size=7, attention_size=8, head_size=9)
    params = get_variable_shapes(network)["params"]
    assert params["encoder_2"]["kernel"].shape == (3 * 5, 6)
    assert params["attention_1"]["kernel"].shape == (7, 8)
    assert params["head_1"]["kernel"].shape == (2 * 7, 9)


def test_caelstm_additions_disabled(load_saved_run):
    model = load_saved_run("caelstm").model

    def predict_rul(windows, training=False, **overrides):
        apply = jax.jit(make_network("caelstm", dropout=0.0, **overrides).apply, static_argnums=2)
        return apply(model.params, windows, training, rngs={"dropout": jax.random.key(1)})[0]

    windows = np.resize(WINDOWS, (9, 3, len(model.scaler.names)))
    expected = predict_rul(windows)
    chex.assert_trees_all_close(predict_rul(windows, training=True, input_noise=0.0), expected, atol=1e-6)
    assert np.abs(predict_rul(windows, training=True) - expected).max() > 1e-3
    amplified = windows + 4 * (windows - windows.mean(axis=0))
    chex.assert_trees_all_close(predict_rul(amplified, trend_gain=0.0), expected, atol=1e-5)


def test_tcn_receptive_field():
    network = make_network("tcn")
    params = jax.tree.map(lambda leaf: np.full(leaf.shape, 0.01, np.float32), get_variable_shapes(network))
    gradient = jax.jit(jax.grad(lambda windows: network.apply(params, windows, False)[0]))(np.abs(WINDOWS))
    assert (gradient[:, 0] > 0).all() and (gradient[:, 1:] == 0).all()


def test_apply_matches_predict(load_saved_run):
    run, table = load_saved_run("caelstm"), read_saved_input()
    table = table[table["unit"] == table["unit"].iloc[0]].iloc[:-1]
    model = run.model
    windows = cmapss_jax.transforms.make_windows(table[list(model.input_names)].to_numpy(), model.config.window, True)
    expected = cmapss_jax.predict(run, table, all_cycles=True)["rul"]
    np.testing.assert_allclose(jax.jit(model.apply)(model.params, windows).clip(0, model.rul_cap), expected, atol=0.1)
    saliency = jax.jit(jax.grad(model.apply, argnums=1))(model.params, windows[-1])
    assert np.isfinite(saliency).all() and np.abs(saliency[:, : len(model.scaler.names)]).max(axis=0).all()
    with pytest.raises(cmapss_jax.InputError, match="input_names"):
        model.apply(model.params, windows[..., 1:])


def test_raw_rows_match_scaler():
    rng = np.random.default_rng(0)
    mode, load, speed = rng.integers(3, size=2000), *rng.random((2, 2000))
    sensors = np.c_[9 * mode + 5 * load**2, 4 * load * speed - mode] + rng.normal(0, 0.1, (2000, 2)) * (
        1 + mode[:, None]
    )
    fleet = make_fleet(*np.split(sensors, 10))
    fleet = dataclasses.replace(fleet, settings=np.c_[load, mode, speed], setting_names=("load", "mode", "speed"))
    scaler = cmapss_jax.fit_scaler(fleet)
    assert len(scaler.mean) == 3 and len(scaler.standardizer.coefficients) == 5
    fleet.settings[::7, 1] = 0.4  # between two regimes

    def standardize(rows):
        return standardize_raw_rows(scaler.standardizer, scaler.regimes, rows, scaler.config)

    rows = np.c_[fleet.sensors, fleet.settings]
    np.testing.assert_allclose(jax.jit(standardize)(rows), scaler.compute_z_scores(fleet), atol=1e-3)
    assert np.isfinite(jax.jit(jax.grad(lambda rows: standardize(rows).sum()))(rows)).all()


class NNXModule(nnx.Module):
    def __init__(self, sensor_count, rngs):
        self.layers = nnx.Sequential(
            nnx.BatchNorm(sensor_count, momentum=0.9, rngs=rngs),
            nnx.Dropout(0.1, rngs=rngs),
            nnx.Linear(sensor_count, 1, rngs=rngs),
        )

    def __call__(self, windows):
        return nnx.sigmoid(self.layers(100 + 10 * windows.mean(axis=0))[:, 0])


class NNXModel(cmapss_jax.WindowModel):
    @classmethod
    def network(cls, config):
        return NNXModule


def test_nnx_roundtrip(small_table, tmp_path):
    cmapss_jax.train(small_table, tmp_path / "run", model=NNXModel, **FAST_OPTIONS | {"learning_rate": 0.03})
    run = cmapss_jax.load_run(tmp_path / "run", NNXModel)
    np.testing.assert_allclose(run.model.params["state"]["layers"]["layers"]["0"]["mean"], 100, atol=5)
    errors = cmapss_jax.predict(run, small_table, all_cycles=True)["rul"] - compute_rul(small_table).clip(upper=125)
    assert np.sqrt(np.mean(errors**2)) < 30


@pytest.mark.parametrize("is_instance", [False, True])
def test_nnx_randomness(is_instance):
    module = NNXModule(4, nnx.Rngs(0)) if is_instance else NNXModule
    network, keys = NNXNetwork(lambda config: module, None), jax.random.split(KEY)
    variables = jax.jit(jax.vmap(lambda key: network.init(key, WINDOWS, False)))(keys)
    assert np.array_equal(*variables["params"]["layers"]["layers"]["2"]["kernel"]) == is_instance
    variables, windows = jax.tree.map(lambda leaf: leaf[0], variables), np.tile(WINDOWS, (1, 9, 1))
    for training in (False, True):
        apply = functools.partial(network.apply, variables, windows, training)
        assert np.array_equal(*jax.jit(jax.vmap(apply))({"dropout": keys})) != training


def test_invalid_network_error():
    with pytest.raises(cmapss_jax.InputError, match="expected a Linen module, an NNX module"):
        NNXNetwork(lambda config: BatchNormNetwork, None).init(KEY, WINDOWS, False)
