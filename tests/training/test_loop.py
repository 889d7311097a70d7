import dataclasses
import re

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cmapss_jax
from cmapss_jax import InputError
from cmapss_jax.training import devices
from cmapss_jax.training.loop import train
from cmapss_jax.training.task import Task, make_training_log, scheduled_rates

INPUTS = np.random.default_rng(0).standard_normal((64, 3), np.float32)
DATA = {"x": INPUTS, "y": INPUTS @ np.float32([1, -2, 0.5])}
DECAY_SCHEDULE = optax.exponential_decay(0.1, 2, 0.5)
DESCENT_THEN_ASCENT_RATES = np.repeat([[0.1], [-0.3]], 4, axis=0)


@dataclasses.dataclass(frozen=True)
class LinearObjective:
    def init(self, key, data):
        return {"w": jnp.zeros(3)}

    def sample_noise(self, key, example_count):
        return key

    def compute_loss(self, params, data, indices, noise):
        return self.compute_metrics(params, data, indices).mean()

    def compute_metrics(self, params, data, indices):
        return (data["x"][indices] @ params["w"] - data["y"][indices]) ** 2


@dataclasses.dataclass(frozen=True)
class BatchNormObjective(LinearObjective):
    def init(self, key, data):
        return nn.BatchNorm(False).init(key, data["x"])

    def compute_loss(self, params, data, indices, noise):
        outputs, state = nn.BatchNorm(False, momentum=0.5).apply(params, data["x"][indices], mutable="batch_stats")
        return jnp.mean((outputs - 1) ** 2), state

    def compute_metrics(self, params, data, indices):
        return jnp.mean((nn.BatchNorm(True).apply(params, data["x"][indices]) - 1) ** 2, axis=1)


@dataclasses.dataclass(frozen=True)
class PenalizedObjective(LinearObjective):
    def compute_loss(self, params, data, indices, noise):
        return self.compute_metrics(params, data, indices)["loss"].mean() + 100

    def compute_metrics(self, params, data, indices):
        squared_errors = super().compute_metrics(params, data, indices)
        return {"loss": squared_errors, "mae": jnp.sqrt(squared_errors), "error > 1": 1.0 * (squared_errors > 1)}


def make_task(**overrides):
    task = Task(LinearObjective(), DATA, lambda epoch, rng: np.arange(64), np.arange(9), np.full((8, 1), 0.1), 64, (0,))
    return dataclasses.replace(task, **overrides)


def make_mixed_tasks():
    doubled_data = jax.tree.map(lambda array: np.concatenate([array, array]), DATA)
    return [
        make_task(batch_size=16),
        make_task(objective=BatchNormObjective(), rates=np.full((3, 2), 0.1)),
        make_task(batch_size=16, seed=(1,)),
        make_task(objective=PenalizedObjective(), data=doubled_data),
    ]


def convert_to_trees(results):
    return [(result.params, result.log) for result in results]


def train_reference(optimizer, initial_weights=(0, 0, 0)):
    params = {"w": np.float32(initial_weights)}
    state = optimizer.init(params)
    for _ in range(8):
        gradient = {"w": 2 * INPUTS.T @ (INPUTS @ params["w"] - DATA["y"]) / 64}
        update, state = optimizer.update(gradient, state, params)
        params = optax.apply_updates(params, update)
    return params


def make_partitioned_optimizer(rate):
    return optax.partition({"trainable": optax.sgd(rate, momentum=0.5)}, {"w": "trainable"})


def make_injected_optimizer(rate):
    """Returns Adam with a function of `rate` injected under another name, in a nested state."""
    injected = optax.inject_hyperparams(optax.scale)(step_size=-0.5 * rate)
    return optax.chain(optax.scale_by_adam(), injected, optax.scale(2.0))


@pytest.mark.parametrize(
    ("overrides", "reference"),
    [
        ({}, optax.adam(0.1)),
        ({"micro_batch_size": 8}, optax.adam(0.1)),
        ({"data": jax.device_put(DATA, jax.devices()[-1])}, optax.adam(0.1)),
        ({"weight_decay": 0.5}, optax.adamw(0.1, weight_decay=0.5)),
        ({"rates": scheduled_rates(DECAY_SCHEDULE, 8, 1)}, optax.adam(DECAY_SCHEDULE)),
        ({"optimiser": make_partitioned_optimizer}, optax.sgd(0.1, momentum=0.5)),
        ({"optimiser": optax.inject_hyperparams(optax.sgd)}, optax.sgd(0.1)),
        (
            {"optimiser": make_injected_optimizer, "rates": scheduled_rates(DECAY_SCHEDULE, 4, 2), "weight_decay": 0.5},
            optax.adamw(DECAY_SCHEDULE, weight_decay=0.5),
        ),
    ],
)
def test_updates_match_optax(overrides, reference):
    (result,) = train([make_task(validation_indices=np.arange(0), **overrides)])
    chex.assert_trees_all_close(result.params, train_reference(reference), atol=1e-5)


def test_initial_params():
    (result,) = train([make_task(initial_params={"w": np.float32([0, -1, 0])})])
    chex.assert_trees_all_close(result.params, train_reference(optax.adam(0.1), (0, -1, 0)), atol=1e-5)


def test_batch_statistics_unsplit_undecayed():
    (result,) = train([make_task(objective=BatchNormObjective(), micro_batch_size=8, weight_decay=0.1)])
    expected = (1 - 0.5**8) * INPUTS.mean(axis=0)
    np.testing.assert_allclose(result.params["batch_stats"]["mean"], expected, atol=1e-6)
    assert (result.params["params"]["bias"] > 0.5).all()


def test_logged_metrics_exclude_penalty():
    (result,) = train([make_task(objective=PenalizedObjective(), validation_indices=np.arange(64))])
    last_row = make_training_log([result]).iloc[-1]
    assert last_row["epoch"] == 8 and last_row["minimised_loss"] > 100
    assert last_row["training_loss"] == pytest.approx(last_row["validation_loss"])
    mae = np.abs(INPUTS @ result.params["w"] - DATA["y"]).mean()
    assert last_row[["training_mae", "validation_mae"]].tolist() == pytest.approx([mae, mae], rel=1e-5)


def test_grouped_matches_separate():
    epochs = []
    grouped = train(make_mixed_tasks(), callback=epochs.append)
    separate = [train([task])[0] for task in make_mixed_tasks()]
    chex.assert_trees_all_close(convert_to_trees(grouped), convert_to_trees(separate), rtol=1e-5)
    assert [result.member for result in epochs] == [0, 2] * 8 + [1] * 3 + [3] * 8
    assert epochs[-1].epoch == 8 and epochs[-1].metrics["validation_mae"] == grouped[3].log["validation_mae"][-1]


@dataclasses.dataclass
class InterruptingCheckpoints:
    interrupt_epoch: int
    state: dict | None = None

    def load(self):
        return self.state

    def save(self, epoch, get_state):
        self.state = get_state()
        if epoch + 1 == self.interrupt_epoch:
            raise KeyboardInterrupt


@pytest.mark.parametrize("interrupt_epoch", [3, 8, 10, 19])
def test_resume_bitwise_identical(interrupt_epoch):
    checkpoints, epochs = InterruptingCheckpoints(interrupt_epoch), []
    with pytest.raises(KeyboardInterrupt):
        train(make_mixed_tasks(), checkpoints)
    resumed, expected = train(make_mixed_tasks(), checkpoints, callback=epochs.append), train(make_mixed_tasks())
    chex.assert_trees_all_equal(convert_to_trees(resumed), convert_to_trees(expected))
    assert list(resumed[3].log) == list(expected[3].log)
    assert sum(result.member != 2 for result in epochs) == 19 - interrupt_epoch
    assert "group_0.flat_params" in checkpoints.state
    assert all(re.fullmatch(r"[A-Za-z0-9_.]+", name) for name in checkpoints.state)
    with pytest.raises(InputError, match=r"Cannot resume .* has shape \(2,.*expected shape \(1,"):
        train([make_task()], checkpoints)


def test_best_epoch_selected():
    (result,) = train([make_task(rates=DESCENT_THEN_ASCENT_RATES)])
    validation_losses = result.log["validation_loss"]
    assert validation_losses.argmin() == 3
    actual = LinearObjective().compute_metrics(result.params, DATA, np.arange(9)).mean()
    assert actual == pytest.approx(validation_losses[3], rel=1e-5)


@pytest.mark.parametrize(
    ("overrides", "expected_epoch"), [({"first_eligible_epoch": 6}, 6), ({"validation_indices": np.arange(0)}, 7)]
)
def test_ineligible_epochs_skipped(overrides, expected_epoch):
    epochs = []
    (result,) = train([make_task(rates=DESCENT_THEN_ASCENT_RATES, **overrides)], callback=epochs.append)
    chex.assert_trees_all_equal(result.params, epochs[expected_epoch].params)


def test_nonfinite_loss_raises():
    with pytest.raises(InputError, match="validation_loss is nan at epoch 1 for member 0.*--learning_rate"):
        train([make_task(data=DATA | {"y": DATA["y"] * np.inf})])


def test_gpu_layout_matches_cpu(monkeypatch):
    tasks = [make_task(seed=(seed,), batch_size=32, micro_batch_size=8) for seed in range(4)]
    expected = [result.params["w"] for result in train(tasks)]
    monkeypatch.setattr(devices, "is_cpu_backend", lambda: False)
    layout = devices.plan_layout(4, 32, 8)
    assert (layout.vectorize_members, layout.data_shard_count, layout.micro_batch_count) == (True, 1, 1)
    np.testing.assert_allclose([result.params["w"] for result in train(tasks)], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("model", "overrides"),
    [
        ("history", {"epochs": 1, "sampled_units": 200, "trees": 8}),
        ("wear", {}),
        ("caelstm", {"epochs": 1, "window": 4}),
        ("fisher", {"epochs": 1}),
    ],
)
def test_seed_determinism(engines, model, overrides):
    table = engines[engines["unit"] <= 26]
    inference_table = table[table["cycle"] <= 120]
    table = table.assign(failed=table["unit"] > 1)  # `wear` draws random numbers only for a censored unit
    apply_run = cmapss_jax.detect if model == "fisher" else cmapss_jax.predict
    runs = [cmapss_jax.train(table, model=model, seed=seed, **overrides) for seed in (3, 3, 4)]
    first, same_seed, other_seed = (apply_run(run, inference_table) for run in runs)
    assert first.equals(same_seed) and not first.equals(other_seed)
