"""A mixture density network for censored log RUL.

The ensemble's members are evaluated as one network and share each batch. Member k is trained outside fold k.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, cast

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.typing import VariableDict
from jaxtyping import Array, Bool, Float, Int

from cmapss_jax.survival.targets import SurvivalTargets, compute_log_likelihood
from cmapss_jax.training.devices import get_compiler_options, map_blocks
from cmapss_jax.training.task import Task, make_learning_rates

MEMBER_COUNT = 8
_HIDDEN_SIZE = 24
_EPOCH_COUNT, _STEPS_PER_EPOCH, _BATCH_SIZE = 6, 200, 128
_LEARNING_RATE = 0.01
_PENALTY = 1e-3  # L1 on the gates and L2 on the kernels at 50 failures; it scales with 1 / sqrt(failure_count)
_VALIDATION_COUNT = 2048  # examples in the logged validation loss
_MIN_SCALE = 0.004

type _Data = dict[str, jax.Array]


class LogisticMixture(NamedTuple):
    """The parameters of a mixture of logistic distributions."""

    locations: Float[Array, "members rows components"]
    scales: Float[Array, "members rows components"]
    log_weights: Float[Array, "members rows components"]


class SurvivalMLP(nn.Module):
    """A gate on each feature, two hidden layers, and a linear skip connection to the locations, which extrapolates."""

    member_count: int
    hidden_size: int

    @nn.compact
    def __call__(self, features: Float[Array, "rows features"]) -> LogisticMixture:
        chex.assert_rank(features, 2)
        (row_count, feature_count), member_count, size = features.shape, self.member_count, self.hidden_size
        normal, zeros = nn.initializers.normal(0.15), nn.initializers.zeros
        gates = self.param("gates", nn.initializers.constant(0.5), (feature_count, member_count, 1))
        first_kernel = self.param("first_kernel", normal, (feature_count, member_count, size))
        linear_kernel = self.param("linear_kernel", zeros, (feature_count, member_count, 1))
        kernel = gates * jnp.concatenate([first_kernel, linear_kernel], axis=2)
        projected = (features @ kernel.reshape(feature_count, -1)).reshape(row_count, member_count, -1).swapaxes(0, 1)

        hidden = nn.silu(projected[..., :-1] + self.param("first_bias", zeros, (member_count, 1, size)))
        residual = hidden @ self.param("second_kernel", normal, (member_count, size, size))
        hidden += nn.silu(residual + self.param("second_bias", zeros, (member_count, 1, size)))
        outputs = hidden @ self.param("output_kernel", zeros, (member_count, size, 6))
        outputs += self.param("output_bias", _initialize_output_bias, (member_count, 1, 6))
        locations, log_scales, logits = jnp.split(outputs, 3, axis=-1)
        return LogisticMixture(
            locations + projected[..., -1:], jnp.exp(log_scales) + _MIN_SCALE, nn.log_softmax(logits)
        )


def _initialize_output_bias(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Starts both components near a third of the time unit: one narrow with a high weight, the other wide."""
    return jnp.broadcast_to(jnp.array([-0.8, -1.0, -2.0, -1.0, 1.0, -1.0]), shape)


def compute_mixture_nll(
    mixture: LogisticMixture,
    log_rul: Float[Array, " rows"],
    event_observed: Bool[Array, " rows"],
    lower_log_rul: Float[Array, " rows"] | None = None,
) -> Float[Array, "members rows"]:
    """Computes the negative of `compute_log_likelihood`, with `log_rul` as the upper times."""
    chex.assert_shape([log_rul, event_observed], mixture.locations.shape[1:2])

    def log_survival(log_times: jax.Array) -> jax.Array:
        return -nn.softplus((log_times - mixture.locations) / mixture.scales)

    def log_density(log_times: jax.Array) -> jax.Array:
        return (log_times - mixture.locations) / mixture.scales + 2 * log_survival(log_times) - jnp.log(mixture.scales)

    columns = jax.tree.map(lambda values: jnp.asarray(values)[:, None], (log_rul, event_observed, lower_log_rul))
    return -nn.logsumexp(mixture.log_weights + compute_log_likelihood(log_survival, log_density, *columns), axis=-1)


@dataclasses.dataclass(frozen=True)
class SurvivalObjective:
    """The penalized negative log likelihood of each member on the examples outside its fold."""

    network: SurvivalMLP

    def init(self, key: jax.Array, data: _Data) -> VariableDict:
        return self.network.init(key, data["features"][:1])

    def sample_noise(self, key: jax.Array, example_count: int) -> jax.Array:
        return key

    def compute_loss(
        self, params: VariableDict, data: _Data, example_indices: Int[Array, " rows"], key: jax.Array
    ) -> Float[Array, ""]:
        features = data["features"][example_indices]
        # Without input noise the network identifies its training units and memorizes their lifetimes.
        noise = jax.random.uniform(key, features.shape, minval=-(3**0.5), maxval=3**0.5)
        losses = self._compute_nll(params, data, example_indices, features + data["input_noise_std"] * noise)
        is_training = data["fold_indices"][example_indices] != jnp.arange(self.network.member_count)[:, None]
        weights = params["params"]
        norm = sum(jnp.sum(weight**2) for name, weight in weights.items() if name.endswith("kernel"))
        norm += jnp.abs(weights["gates"]).sum()
        return jnp.mean(losses * is_training) + data["penalty"] * norm / self.network.member_count

    def compute_metrics(
        self, params: VariableDict, data: _Data, example_indices: Int[Array, " rows"]
    ) -> Float[Array, " rows"]:
        losses = self._compute_nll(params, data, example_indices, data["features"][example_indices])
        return losses[data["fold_indices"][example_indices], jnp.arange(len(example_indices))]

    def _compute_nll(self, params: VariableDict, data: _Data, indices: jax.Array, features: jax.Array) -> jax.Array:
        mixture = cast(LogisticMixture, self.network.apply(params, features))
        lower_log_rul = data["lower_log_rul"][indices] if "lower_log_rul" in data else None
        losses = compute_mixture_nll(mixture, data["log_rul"][indices], data["event_observed"][indices], lower_log_rul)
        return losses * data["weights"][indices]


def build_training_spec(
    features: np.ndarray,
    compute_log_rul: Callable[[np.ndarray], np.ndarray],
    targets: SurvivalTargets,
    fold_indices: np.ndarray,
    input_noise_std: np.ndarray,
    seed: tuple[int, ...],
) -> Task:
    """Returns the task that trains all members. `input_noise_std` has shape [feature_count]."""
    example_count = len(features)
    # Padded to a power of two, so that fleets of similar size share a compiled program.
    padded_indices = np.resize(np.arange(example_count), 2 ** (example_count - 1).bit_length())
    data = {
        "features": features[padded_indices],
        "log_rul": compute_log_rul(targets.upper_times)[padded_indices].astype(np.float32),
        "event_observed": targets.event_observed[padded_indices],
        "weights": targets.weights[padded_indices].astype(np.float32),
        "fold_indices": fold_indices[padded_indices].astype(np.int32),
        "input_noise_std": input_noise_std.astype(np.float32),
        "penalty": np.float32(_PENALTY * np.sqrt(50 / targets.failure_count)),
    }
    if targets.is_interval_censored.any():
        data["lower_log_rul"] = compute_log_rul(targets.lower_times)[padded_indices].astype(np.float32)
    return Task(
        SurvivalObjective(SurvivalMLP(MEMBER_COUNT, _HIDDEN_SIZE)),
        data,
        sample_indices=lambda epoch, rng: rng.integers(example_count, size=_STEPS_PER_EPOCH * _BATCH_SIZE),
        validation_indices=np.linspace(0, example_count - 1, _VALIDATION_COUNT).astype(int),
        rates=make_learning_rates(_LEARNING_RATE, _EPOCH_COUNT, _STEPS_PER_EPOCH),
        batch_size=_BATCH_SIZE,
        seed=seed,
        first_eligible_epoch=_EPOCH_COUNT - 1,
        single_threaded=True,
    )


@dataclasses.dataclass(frozen=True)
class SurvivalNetwork:
    """A trained ensemble."""

    params: dict

    def predict_cdf(
        self, features: np.ndarray, log_times: np.ndarray, fold_indices: np.ndarray | None = None
    ) -> np.ndarray:
        """Returns the CDF [row_count, time_count]: the members' mean, or out of fold given each row's fold index."""
        member_count, _, hidden_size = self.params["params"]["first_bias"].shape

        def gather_inputs(row_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            if fold_indices is None:
                member_weights = np.full((len(row_indices), member_count), 1 / member_count)
            else:
                member_weights = np.eye(member_count)[fold_indices[row_indices]]
            return features[row_indices], member_weights.astype(np.float32)

        function = _compile_cdf(member_count, hidden_size)
        shared = self.params, log_times.astype(np.float32)
        return map_blocks(function, shared, gather_inputs, np.arange(len(features)), block_size=1024)


@functools.lru_cache(maxsize=4)
def _compile_cdf(member_count: int, hidden_size: int) -> Callable[..., jax.Array]:
    def predict_cdf(
        shared: tuple[VariableDict, Float[Array, " times"]],
        inputs: tuple[Float[Array, "rows features"], Float[Array, "rows members"]],
    ) -> Float[Array, "rows times"]:
        (params, log_times), (features, member_weights) = shared, inputs
        chex.assert_shape(member_weights, (len(features), member_count))
        with jax.default_matmul_precision("highest"):  # a GPU defaults to TF32
            mixture = cast(LogisticMixture, SurvivalMLP(member_count, hidden_size).apply(params, features))
        weights = member_weights.T[..., None] * jnp.exp(mixture.log_weights)
        cdf = jnp.zeros((len(features), len(log_times)))
        for member, component in np.ndindex(member_count, weights.shape[-1]):
            location, scale, weight = (array[member, :, component, None] for array in (*mixture[:2], weights))
            cdf += weight * (1 + jnp.tanh((log_times - location) / (2 * scale))) / 2
        return cdf

    return jax.jit(predict_cdf, compiler_options=get_compiler_options(single_threaded=True))
