"""Point models that regress the capped RUL on a sliding window of sensor readings."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from cmapss_jax import transforms
from cmapss_jax.configs.rul import WindowConfig
from cmapss_jax.data.fleet import Fleet
from cmapss_jax.errors import InputError
from cmapss_jax.preprocess import labels
from cmapss_jax.preprocess.regimes import standardize_raw_rows
from cmapss_jax.preprocess.scaling import Readings, Scaler, fit_scaler
from cmapss_jax.rul.base import LifeModel, validate_failure_count
from cmapss_jax.rul.forecast import Forecast
from cmapss_jax.rul.lifetimes import WeibullBaseline, fit_time_scales, fit_weibull
from cmapss_jax.rul.validation import compute_evaluation_cap, evaluate_validation_rows
from cmapss_jax.survival.kaplan_meier import compute_ipcw_labels
from cmapss_jax.survival.targets import make_survival_targets
from cmapss_jax.training.devices import get_compiler_options, is_cpu_backend, map_blocks
from cmapss_jax.training.task import Task, TrainingResult, make_learning_rates

type Windows = Float[Array, "time batch sensors"]

PAPER_SENSORS = (
    "T24", "T30", "T50", "P30", "Nf", "Nc", "Ps30", "phi", "NRf", "NRc", "BPR", "htBleed", "W31", "W32",
)  # fmt: skip
OUTPUT_OFFSET = 0.5  # added to a network's last layer, so that initial predictions lie inside the label range
_FOLD_COUNT = 8  # one fold is the validation set
_MICRO_BATCH_SIZE = 64


@dataclasses.dataclass(frozen=True)
class CappedLabels:
    """Piecewise-linear RUL labels with inverse-probability-of-censoring weights (IPCW).

    A censored unit's label is known only where it survives `rul_cap` more cycles, so the unweighted known labels would
    overrepresent failures.
    """

    rul_cap: float
    rul: np.ndarray  # [row_count] min(RUL, rul_cap), or 0 where censored
    weights: np.ndarray  # [row_count] 0 where censored, with mean 1 elsewhere


def compute_default_rul_cap(fleet: Fleet) -> float:
    """Computes the benchmark's RUL cap scaled to the fleet's lifetimes, or less if follow-up is short."""
    return compute_evaluation_cap(make_survival_targets(fleet, np.arange(len(fleet.cycles))), fit_time_scales(fleet))


def compute_capped_labels(fleet: Fleet, rul_cap: float) -> CappedLabels:
    """Computes the capped label and IPCW weight of every row."""
    event_observed = fleet.event_observed[fleet.unit_index]
    _, weights = compute_ipcw_labels(labels.compute_residual_times(fleet), event_observed, rul_cap)
    if weights.any():
        weights = weights / weights[weights > 0].mean()
    failure_ages = np.maximum(fleet.imputed_durations[fleet.unit_index], fleet.cycles)
    rul = transforms.compute_piecewise_rul(fleet.cycles, failure_ages, rul_cap, event_observed)
    return CappedLabels(float(rul_cap), np.nan_to_num(rul), weights.astype(np.float32))


@dataclasses.dataclass(frozen=True)
class WindowTrainingData:
    """A training fleet as windows and labels."""

    readings: Readings
    scaler: Scaler
    lifetimes: WeibullBaseline
    labels: CappedLabels
    is_validation: np.ndarray  # [row_count]
    window_indices: np.ndarray  # [row_count, window_length] rows of `readings`


def _unpack_outputs(outputs: Any, batch_size: int) -> tuple[Float[Array, " batch"], Array | float]:
    """Returns a network's outputs as `(predictions, penalty)`."""
    predictions, penalty = outputs if isinstance(outputs, tuple) else (outputs, 0.0)
    if predictions.shape != (batch_size,):
        raise InputError(
            f"The network's output has shape {predictions.shape}, expected ({batch_size},). Its input has shape "
            "[time, batch, sensors], and it must return one RUL per window."
        )
    return predictions, penalty


def _predict_rul_fraction(
    network: nn.Module, params: PyTree, values: Float[Array, "rows sensors"], window_indices: Int[Array, "batch time"]
) -> Float[Array, " batch"]:
    chex.assert_rank([values, window_indices], 2)
    return _unpack_outputs(network.apply(params, values[window_indices.T], training=False), len(window_indices))[0]


@dataclasses.dataclass(frozen=True)
class WindowObjective:
    """The IPCW-weighted error of the RUL as a fraction of `rul_cap`, plus the network's penalty."""

    network: Any
    loss_name: str  # "mse" or "mae"
    rul_cap: float

    def __hash__(self) -> int:
        return hash(type(self.network))  # a module with a list attribute is comparable but not hashable

    def init(self, key: Array, data: PyTree) -> PyTree:
        variables = self.network.init(key, data["values"][data["windows"][:1].T], training=False)
        return variables | data.get("fitted_variables", {})  # collections fitted before training, such as a PCA

    def sample_noise(self, key: Array, example_count: int) -> Array:
        return key

    def compute_loss(self, params: PyTree, data: PyTree, example_indices: Array, key: Array) -> tuple[Array, PyTree]:
        windows = data["values"][data["windows"][example_indices].T]
        state_names = [name for name in params if name != "params"]
        outputs, state = self.network.apply(params, windows, training=True, rngs={"dropout": key}, mutable=state_names)
        predictions, penalty = _unpack_outputs(outputs, len(example_indices))
        losses = self._compute_example_losses(predictions - data["targets"][example_indices])
        return jnp.mean(data["weights"][example_indices] * losses) + penalty, state

    def compute_metrics(self, params: PyTree, data: PyTree, example_indices: Array) -> dict[str, Array]:
        predictions = _predict_rul_fraction(self.network, params, data["values"], data["windows"][example_indices])
        targets, weights = data["targets"][example_indices], data["weights"][example_indices]
        absolute_errors = self.rul_cap * jnp.abs(jnp.clip(predictions, 0, 1) - targets)
        return {"loss": weights * self._compute_example_losses(predictions - targets), "mae": weights * absolute_errors}

    def _compute_example_losses(self, residuals: Float[Array, " batch"]) -> Float[Array, " batch"]:
        return residuals**2 if self.loss_name == "mse" else jnp.abs(residuals)


@functools.lru_cache(maxsize=16)
def _compile_predictor(objective: WindowObjective) -> Callable[..., Array]:
    def predict_block(params: PyTree, inputs: tuple[Array, Array]) -> Array:
        values, window_indices = inputs
        micro_batch_size = _MICRO_BATCH_SIZE if is_cpu_backend() else len(window_indices)
        micro_batches = window_indices.reshape(-1, micro_batch_size, window_indices.shape[1])
        predict = functools.partial(_predict_rul_fraction, objective.network, params, values)
        with jax.default_matmul_precision("highest"):  # a GPU defaults to TF32, which changes the predictions
            return jax.lax.map(predict, micro_batches).ravel()

    return jax.jit(predict_block, compiler_options=get_compiler_options(single_threaded=True))


@dataclasses.dataclass(frozen=True, kw_only=True)
class WindowModel(LifeModel):
    """An RUL model that a subclass defines by `network` alone. An eighth of the units selects the best epoch."""

    Config = WindowConfig
    config: WindowConfig
    params: dict
    rul_cap: float  # of the training labels, in cycles

    @classmethod
    @abc.abstractmethod
    def network(cls, config: Any) -> Any:
        """Builds the network.

        Args:
            config: An instance of `cls.Config`.

        Returns:
            A Flax module that is called with windows [time, batch, sensors] and `training`. It returns the RUL as a
            fraction of the cap, shape [batch], or a pair of that and a scalar penalty to add to the loss.
            An NNX module may omit `training`. For initial weights that depend on the seed, return its class or another
            constructor, which is called as `constructor(sensor_count, rngs=rngs)`.
        """

    @classmethod
    def _make_network(cls, config: Any) -> Any:
        """Returns `network(config)` with Linen's `init` and `apply`."""
        if isinstance(network := cls.network(config), nn.Module):
            return network
        from cmapss_jax.models.nnx_network import NNXNetwork  # some pairs of jax and flax cannot import flax.nnx

        return NNXNetwork(cls.network, config)

    @classmethod
    def get_paper_preset(cls, subset: str | None) -> dict[str, Any]:
        """Returns the CAELSTM paper's hyperparameters for FD003 or else FD001. The baselines use them too."""
        shared = {"epochs": 25, "window": 30, "training_cap": 125.0, "paper_sensors": True}
        shared |= {"anneal": False, "weight_decay": 0.0}
        if subset == "FD003":
            return shared | {"learning_rate": 1e-4, "batch_size": 32, "dropout": 0.6}
        return shared | {"learning_rate": 1e-3, "batch_size": 512, "dropout": 0.4}

    @property
    def training_cap(self) -> float:
        return self.rul_cap

    @property
    def input_names(self) -> tuple[str, ...]:
        """The columns of the windows that `apply` takes: the sensors, then any settings that their z-scores need."""
        return (*self.scaler.names, *self.scaler.regimes.required_names)

    def apply(self, params: PyTree, raw_windows: Float[Array, "*batch window inputs"]) -> Float[Array, "*batch"]:
        """Predicts the RUL as a pure function, for `jax.jit`, `jax.vmap` and `jax.grad`.

        Args:
            params: The network's variables, such as `self.params`.
            raw_windows: Finite readings in physical units, with the columns `input_names`. They are standardized as
                in `predict`, but not screened for faults or imputed.

        Returns:
            The RUL in cycles. `predict` clips it to [0, rul_cap]; this does not, because that would zero the gradient.
        """
        raw_windows, scaler = jnp.asarray(raw_windows), self.scaler
        window_shape = self.config.window, len(self.input_names)
        if raw_windows.shape[-2:] != window_shape:
            raise InputError(
                f"raw_windows has shape {raw_windows.shape}, expected [..., {window_shape[0]}, {window_shape[1]}] "
                f"with the columns input_names={self.input_names}."
            )
        rows = raw_windows.reshape(-1, len(self.input_names))
        window_indices = jnp.arange(len(rows)).reshape(-1, self.config.window)
        with jax.default_matmul_precision("highest"):
            values = standardize_raw_rows(scaler.standardizer, scaler.regimes, rows, scaler.config)
            rul_fractions = _predict_rul_fraction(self._make_network(self.config), params, values, window_indices)
        return self.rul_cap * rul_fractions.reshape(raw_windows.shape[:-2])

    @classmethod
    def preprocess(cls, fleet: Fleet, config: WindowConfig) -> WindowTrainingData:
        """Splits off the validation units, fits the scaler to the others, and builds windows and labels."""
        validate_failure_count(fleet)
        # Folds are assigned in order of duration, so a middle fold has typical units.
        failed_machine_count = len(np.unique(fleet.machine_index[fleet.event_observed]))
        validation_fold = np.clip(failed_machine_count // 2, 1, _FOLD_COUNT // 2)
        is_validation = labels.assign_stratified_group_folds(fleet, _FOLD_COUNT) == validation_fold
        use_paper_sensors = config.paper_sensors and set(PAPER_SENSORS) <= set(fleet.sensor_names)
        scaler = fit_scaler(fleet.take_units(~is_validation), PAPER_SENSORS if use_paper_sensors else None)
        capped = compute_capped_labels(fleet, config.training_cap or compute_default_rul_cap(fleet))
        window_indices = transforms.make_window_indices(fleet.time_index, np.arange(len(fleet.cycles)), config.window)
        return WindowTrainingData(
            scaler.apply(fleet), scaler, fit_weibull(fleet), capped, is_validation[fleet.unit_index], window_indices
        )

    @classmethod
    def tasks(cls, prepared: WindowTrainingData, config: WindowConfig, seed: int) -> list[Task]:
        """Builds one training specification, over the rows with an uncensored label."""
        capped = prepared.labels
        has_label = capped.weights > 0
        training_indices = np.flatnonzero(has_label & ~prepared.is_validation)
        data = {
            "values": np.ascontiguousarray(prepared.readings.values),
            "windows": prepared.window_indices,
            "targets": (capped.rul / capped.rul_cap).astype(np.float32),
            "weights": capped.weights,
        }
        step_count = -(-len(training_indices) // config.batch_size)
        task = Task(
            WindowObjective(cls._make_network(config), config.loss, capped.rul_cap),
            data,
            sample_indices=lambda epoch, rng: training_indices,
            validation_indices=np.flatnonzero(has_label & prepared.is_validation),
            rates=make_learning_rates(config.learning_rate, config.epochs, step_count, config.anneal),
            batch_size=config.batch_size,
            seed=(seed,),
            micro_batch_size=_MICRO_BATCH_SIZE,
            weight_decay=config.weight_decay,
        )
        return [task]

    @classmethod
    def calibrate(
        cls, prepared: WindowTrainingData, config: WindowConfig, trained: Sequence[TrainingResult], seed: int
    ) -> Self:
        """Builds the model from the trained network, and computes its validation metrics."""
        readings, lifetimes, rul_cap = prepared.readings, prepared.lifetimes, prepared.labels.rul_cap
        params = trained[0].params
        model = cls(config=config, scaler=prepared.scaler, lifetimes=lifetimes, params=params, rul_cap=rul_cap)
        row_indices = np.flatnonzero(prepared.is_validation)
        forecast = model.estimate(readings, row_indices)
        metrics = evaluate_validation_rows(readings.fleet, row_indices, forecast, lifetimes.spans, rul_cap)
        return dataclasses.replace(model, held_out=metrics)

    def estimate(self, readings: Readings, rows: np.ndarray) -> Forecast:
        """Predicts the RUL from the window that ends at each row.

        Args:
            readings: The preprocessed fleet.
            rows: Row indices, shape [row_count].

        Returns:
            A point forecast, with `quantiles` of shape [row_count, 1].
        """
        values = np.ascontiguousarray(readings.values)

        def gather_windows(row_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """Returns readings and each window's indices into them. Overlapping windows share readings."""
            indices = transforms.make_window_indices(readings.fleet.time_index, row_indices, self.config.window)
            start = indices.min()
            stop = start + len(row_indices) + self.config.window
            if indices.max() < stop:
                return values.take(np.arange(start, stop), axis=0, mode="clip"), indices - start
            return values[indices.ravel()], np.arange(indices.size, dtype=np.int32).reshape(indices.shape)

        predict = _compile_predictor(WindowObjective(self._make_network(self.config), self.config.loss, self.rul_cap))
        rul_fractions = map_blocks(predict, self.params, gather_windows, rows, block_size=1024)
        return Forecast(np.clip(rul_fractions, 0, 1)[:, None] * self.rul_cap)

    def compute_attention_weights(self, readings: Readings, row_indices: np.ndarray) -> np.ndarray | None:
        """Computes weights [row_count, steps], oldest first, if the network sows "attention" [steps, batch]."""
        indices = transforms.make_window_indices(readings.fleet.time_index, row_indices, self.config.window)
        apply = functools.partial(self._make_network(self.config).apply, training=False, mutable="intermediates")
        with jax.default_matmul_precision("highest"):
            _, collections = jax.jit(apply)(self.params, readings.values[indices.T])
        weights = collections.get("intermediates", {}).get("attention")
        return None if weights is None else np.asarray(weights[0]).T
