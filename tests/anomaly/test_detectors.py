"""Trained detectors on simulated engines."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from support import compute_rul, load_fleet

import cmapss_jax
from cmapss_jax import InputError, detect
from cmapss_jax.anomaly.detectors import VAE, Fisher
from cmapss_jax.configs.anomaly import AutoencoderConfig


@pytest.fixture
def healthy_engine(test_engines):
    """The first 90 cycles of the longest-lived engine."""
    unit_id = test_engines.loc[test_engines["cycle"].idxmax(), "unit"]
    return test_engines[(test_engines["unit"] == unit_id) & (test_engines["cycle"] <= 90)].copy()


def compute_metrics(run, data):
    return cmapss_jax.evaluate(run, data, run_to_failure=True).set_index(["scope", "metric"])["value"]


def test_detection_accuracy(fisher_run, test_engines):
    metrics = compute_metrics(fisher_run, test_engines)
    assert metrics["ranking", "auroc"] > 0.97
    assert metrics["at_own_threshold", "lead"] > 65
    assert metrics["at_own_threshold", "false_alarm_rate"] < 0.15
    assert metrics["at_own_threshold", "misses"] == 0


def test_lead_time_exceeds_pca(fisher_run, engines, test_engines):
    pca_run = cmapss_jax.train(engines, model="pca", run_to_failure=True)
    runs = fisher_run, pca_run
    fisher_lead, pca_lead = (compute_metrics(run, test_engines)["at_5%_false_alarms", "lead"] for run in runs)
    assert fisher_lead >= pca_lead + 5
    assert [run.model.scorer.primary_statistic for run in runs] == ["outlook", "trend"]


def test_alarm_latches_with_mode(fisher_run, test_engines):
    table = detect(fisher_run, test_engines, all_cycles=True)
    assert (table["score"] >= 0).all() and (table["threshold"] > 0).all()
    assert (table.groupby("unit")["alarm"].diff().dropna() >= 0).all()
    assert ((table["fault_mode"] != "") == (table["cycle"] >= table["first_alarm_cycle"]).fillna(False)).all()
    assert table.loc[table["alarm"] == 1, "p_value"].max() <= 0.05


def test_score_causality(fisher_run, test_engines, healthy_engine):
    expected = detect(fisher_run, test_engines, all_cycles=True).loc[healthy_engine.index, "score"]
    actual = detect(fisher_run, healthy_engine, all_cycles=True)["score"]
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def test_fault_mode_recovery(fisher_run, test_engines):
    phi = test_engines.groupby("unit")["phi"]
    fault_modes = detect(fisher_run, test_engines)["fault_mode"]
    confusion_matrix = pd.crosstab(fault_modes.to_numpy(), (phi.last() > phi.first()).to_numpy())
    assert len(fisher_run.model.modes.labels) == 2
    assert confusion_matrix.max(axis=1).sum() >= 57


@pytest.mark.parametrize(("step", "label"), [(25, "T50 up"), (-25, "T50 down"), (5000, "T50 up"), (None, "T50 stuck")])
def test_sensor_fault_attribution(fisher_run, healthy_engine, step, label):
    table = healthy_engine[healthy_engine["cycle"] <= 70].copy()
    assert detect(fisher_run, table)["alarm"].item() == 0
    is_faulty = table["cycle"] > 45
    stuck_value = table.loc[~is_faulty, "T50"].iloc[-1]
    table.loc[is_faulty, "T50"] = stuck_value if step is None else table.loc[is_faulty, "T50"] + step
    row = detect(fisher_run, table).iloc[0]
    assert 45 < row["first_alarm_cycle"] <= 57
    assert row["sensors"].startswith(label)


@pytest.mark.parametrize(("value", "row_count"), [(0, 1), (-999, 2), ([3000.1, 3020.5, 2990.3], 3), (None, 20)])
def test_data_fault_alarm_clears(fisher_run, healthy_engine, value, row_count):
    is_faulty = healthy_engine["cycle"].between(40, 39 + row_count)
    healthy_engine.loc[is_faulty, "T50"] = healthy_engine.loc[is_faulty, "T50"].iloc[0] if value is None else value
    table = detect(fisher_run, healthy_engine, all_cycles=True)
    assert table["alarm"].any() == (row_count > 2)
    assert table["alarm"].iloc[-1] == 0 and pd.isna(table["first_alarm_cycle"].iloc[-1])
    assert set(table["fault_mode"]) <= {"", "unclassified"}


def test_degraded_start_alarms(fisher_run, test_engines):
    table = test_engines[compute_rul(test_engines).between(1, 12)].copy()
    table["cycle"] = table.groupby("unit").cumcount() + 1
    alarm_cycles = detect(fisher_run, table)["first_alarm_cycle"].fillna(99)
    assert (alarm_cycles <= 5).mean() >= 0.9 and (alarm_cycles <= 12).mean() > 0.95


def test_no_alarm_from_age(fisher_run, engines):
    nominal_rows = engines.query("cycle <= 20 and unit <= 20")
    table = pd.concat([nominal_rows.assign(cycle=nominal_rows["cycle"] + 20 * repeat) for repeat in range(75)])
    assert detect(fisher_run, table)["alarm"].mean() <= 0.1


def test_training_ignores_failure_times(engines):
    def make_training_data(fleet):
        config = AutoencoderConfig()
        tasks = Fisher.tasks(Fisher.preprocess(fleet, config), config, 0)
        return [(task.data, task.validation_indices) for task in tasks]

    fleet = load_fleet(engines, run_to_failure=True)
    relabeled = dataclasses.replace(fleet, life_left=np.where(np.arange(len(fleet.units)) % 2, 60.0, np.nan))
    expected = make_training_data(fleet)
    jax.tree.map(np.testing.assert_array_equal, make_training_data(relabeled), expected)
    assert len(expected) == 8


def test_validation_metrics(fisher_run, test_engines):
    metrics = fisher_run.model.held_out
    assert metrics["failures"] == 80 == metrics["caught"] + metrics["false_alarms"] + metrics["misses"]
    assert abs(metrics["lead"] - compute_metrics(fisher_run, test_engines)["at_own_threshold", "lead"]) < 15
    assert f"detected {metrics['caught']:.0f} of 80 failures in time" in fisher_run.model.quality()[-1]


def test_paper_percentile_threshold(engines):
    run = cmapss_jax.train(engines, model="fisher", preset="paper")
    detector, nominal_rows = run.model, engines[engines["cycle"] <= 30]
    assert len(detector.scaler.names) == 21
    assert detect(run, nominal_rows, all_cycles=True)["alarm"].mean() == pytest.approx(0.1, abs=0.002)
    assert np.ptp(detector.scorer.ensemble.member_params["params"]["prior_means"][0], axis=0).max() > 0.5
    assert detector.quality()[0].startswith("Do not rely on this detector: it gives a false alarm")
    chex.assert_shape(detector.encode_rows(detector.scaler.apply(load_fleet(nominal_rows))), (len(nominal_rows), 2))


@dataclasses.dataclass(frozen=True)
class ConstantObjective:
    base: object

    def __getattr__(self, name):
        return getattr(self.base, name)

    def compute_loss(self, params, data, example_indices, noise):
        return jnp.float32(7)

    def compute_metrics(self, params, data, example_indices):
        return jnp.zeros(len(example_indices))


@pytest.mark.parametrize("base_class", [Fisher, VAE])
def test_paper_preset_subclass_overrides(base_class, engines, tmp_path):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class CustomDetector(base_class):
        score_value: float = 3.0

        @classmethod
        def tasks(cls, prepared, config, seed):
            (task,) = super().tasks(prepared, config, seed)  # the paper trains one network
            assert task.objective.compute_terms.__func__ is base_class.compute_loss_terms.__func__
            return [dataclasses.replace(task, objective=ConstantObjective(task.objective))]

        @classmethod
        def assemble_ensembles(cls, data, config, trained):
            ensemble, regressor = super().assemble_ensembles(data, config, trained)
            return dataclasses.replace(ensemble, use_decoder=False), regressor

        def judge(self, readings, rows):
            return super().judge(readings, rows)._replace(score=np.full(len(rows), self.score_value))

    table, run_directory = engines[engines["unit"] <= 8], tmp_path / "run"
    options = {"preset": "paper", "epochs": 1, "hidden_size": 5, "run_to_failure": True}
    run = cmapss_jax.train(table, run_directory, model=CustomDetector, **options)
    assert run.log["minimised_loss"].tolist() == pytest.approx([7])
    loaded = cmapss_jax.load_run(run_directory, CustomDetector)
    assert type(loaded.model) is type(run.model) is CustomDetector
    ensemble = loaded.model.scorer.ensemble
    assert not ensemble.use_decoder
    chex.assert_shape(ensemble.member_params["params"]["encoder_hidden"]["kernel"], (1, 21, 5))
    assert detect(loaded, table)["score"].tolist() == [3] * 8


def test_vae_latent_scoring(engines, test_engines):
    run = cmapss_jax.train(engines, model="vae", score="latent", run_to_failure=True)
    assert detect(run, test_engines)["alarm"].all()
    assert detect(run, test_engines[test_engines["cycle"] <= 30])["alarm"].mean() < 0.1


def test_wrong_run_kind_error(load_saved_run, engines):
    with pytest.raises(InputError, match="RUL model.*predict"):
        detect(load_saved_run("history"), engines)
    with pytest.raises(InputError, match="detector.*detect"):
        cmapss_jax.predict(load_saved_run("fisher"), engines)


def test_out_of_distribution_score_withheld(fisher_run, test_engines):
    table = test_engines[(test_engines["unit"] <= 3) & (test_engines["cycle"] <= 20)].assign(rul="not read")
    table.loc[table["unit"] == 2, "T50"] /= 1.8  # kelvin in place of degrees Rankine
    row = detect(fisher_run, table).iloc[1]
    assert np.isnan(row["score"]) and row["note"] and (row["alarm"], row["fault_mode"]) == (1, "unclassified")


@dataclasses.dataclass(frozen=True)
class SparseConfig(AutoencoderConfig):
    sparsity_weight: float = 3.0


class SparseDetector(Fisher):
    Config = SparseConfig

    @classmethod
    def compute_loss_terms(cls, model, x, noise, target):
        return {"sparsity": jnp.abs(model.encode_mean(x)).sum(axis=0)}


@pytest.mark.parametrize(("as_published", "objective_count"), [(True, 1), (False, 2)])
def test_custom_loss_reaches_every_network(engines, as_published, objective_count):
    config = SparseConfig(as_published=as_published)
    prepared = SparseDetector.preprocess(load_fleet(engines[engines["unit"] <= 8]), config)
    objectives = {task.objective for task in SparseDetector.tasks(prepared, config, 0)}
    assert len(objectives) == objective_count
    for objective in objectives:
        params = jax.eval_shape(objective.network.init, jax.random.key(0))
        batch, noise = np.ones((objective.network.input_size, 2)), np.ones((config.latent_size, 1, 2))
        assert jax.eval_shape(objective.compute_example_losses, params, batch, noise).keys() == {"loss", "sparsity"}
        assert dict(objective.term_weights)["sparsity"] == 3
