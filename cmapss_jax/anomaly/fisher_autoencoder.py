"""The Fisher autoencoder of Sanami and Aghdam (2025), "Aero-engines Anomaly Detection using an Unsupervised Fisher
Autoencoder", in four steps:

1. The encoder, decoder and Gaussian-mixture prior (equation 4, Table I).
2. The loss (equation 7), whose score terms are in `losses.py`.
3. Training on nominal data (Algorithm 1).
4. Detection by reconstruction error (equation 1, Algorithm 2), or without the decoder (Remark 2).

`--preset=paper` runs exactly these steps. Arrays have shape [features, batch], because a last axis of two to four
latent features would leave most of a CPU's vector lanes empty.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from cmapss_jax.anomaly import losses
from cmapss_jax.configs.anomaly import AutoencoderConfig
from cmapss_jax.training.task import Task, make_learning_rates

THRESHOLD_PERCENTILE = 90  # Example 1
_MIN_THRESHOLD = 1e-6

# 1. The model (equation 4, Table I)


class BoundAutoencoder(NamedTuple):
    """An autoencoder with its parameters bound.

    Attributes:
        encode: Maps x to the mean and log-variance of the Gaussian posterior q(z | x).
        decode: Maps z to f(z), the mean of the unit-variance Gaussian likelihood p(x | z).
        logits: Unnormalized log weights of the mixture prior p(z).
        means: Component means of the prior.
        log_variances: Component log-variances of the prior.
    """

    encode: losses.Encoder
    decode: losses.Function
    logits: Float[Array, " components"]
    means: Float[Array, "components latent"]
    log_variances: Float[Array, "components latent"]

    def compute_log_prior(self, z: Float[Array, "latent batch"]) -> Float[Array, " batch"]:
        """Computes log p(z)."""
        return losses.mixture_log_prior(z, self.logits, self.means, self.log_variances, feature_axis=0)

    def encode_mean(self, x: Float[Array, "features batch"]) -> Float[Array, "latent batch"]:
        """Computes the posterior mean."""
        return self.encode(x)[0]

    def reconstruct(self, x: Float[Array, "features batch"]) -> Float[Array, "outputs batch"]:
        """Decodes the posterior mean."""
        return self.decode(self.encode_mean(x))


@dataclasses.dataclass(frozen=True)
class Autoencoder:
    """The architecture of Table I: one ReLU hidden layer in the encoder and one in the decoder."""

    input_size: int
    output_size: int  # equal to input_size in the paper
    latent_size: int
    component_count: int
    hidden_size: int
    log_variance_bound: float = 6.0  # our choice: scores grow as 1 / variance, so they overflow without a bound

    def init(self, key: Array) -> PyTree:
        """Initializes the parameters (Algorithm 1, line 2)."""
        return _AutoencoderModule(self).init(key, jnp.zeros((self.input_size, 1)))

    def bind(self, params: PyTree) -> BoundAutoencoder:
        """Returns the encoder, decoder and prior that `params` define."""
        apply = cast(Callable[..., Any], functools.partial(_AutoencoderModule(self).apply, params))
        encode, decode = functools.partial(apply, method="encode"), functools.partial(apply, method="decode")
        return BoundAutoencoder(encode, decode, *apply(method="get_prior_params"))


def make_autoencoder(input_size: int, output_size: int, config: AutoencoderConfig) -> Autoencoder:
    """Returns the architecture with the layer sizes of `config`."""
    return Autoencoder(input_size, output_size, config.latent_size, config.components, config.hidden_size)


class _AutoencoderModule(nn.Module):
    sizes: Autoencoder

    def setup(self) -> None:
        sizes = self.sizes
        self.encoder_hidden = _Dense(sizes.hidden_size)
        self.encoder_output = _Dense(2 * sizes.latent_size)
        self.decoder_hidden = _Dense(sizes.hidden_size)
        self.decoder_output = _Dense(sizes.output_size)
        prior_shape = (sizes.component_count, sizes.latent_size)
        self.prior_logits = self.param("prior_logits", nn.initializers.zeros, (sizes.component_count,))
        # Table I has zero means. We add noise, because identical components get identical gradients.
        self.prior_means = self.param("prior_means", nn.initializers.normal(0.1), prior_shape)
        self.prior_log_variances = self.param("prior_log_variances", nn.initializers.zeros, prior_shape)

    def __call__(self, x: Float[Array, "features batch"]) -> Float[Array, "outputs batch"]:
        return self.decode(self.encode(x)[0])

    def encode(self, x: Float[Array, "features batch"]) -> losses.Posterior:
        chex.assert_shape(x, (self.sizes.input_size, None))
        hidden = nn.relu(self.encoder_hidden(x))
        mean, log_variance = jnp.split(self.encoder_output(hidden), 2)
        return mean, self._clip_log_variance(log_variance)

    def decode(self, z: Float[Array, "latent batch"]) -> Float[Array, "outputs batch"]:
        chex.assert_shape(z, (self.sizes.latent_size, None))
        return self.decoder_output(nn.relu(self.decoder_hidden(z)))

    def get_prior_params(self) -> tuple[Array, Array, Array]:
        return self.prior_logits, self.prior_means, self._clip_log_variance(self.prior_log_variances)

    def _clip_log_variance(self, log_variance: Array) -> Array:
        bound = self.sizes.log_variance_bound
        return bound * jnp.tanh(log_variance / bound)


class _Dense(nn.Module):
    output_size: int

    @nn.compact
    def __call__(self, inputs: Float[Array, "features batch"]) -> Float[Array, "outputs batch"]:
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (len(inputs), self.output_size))
        bias = self.param("bias", nn.initializers.zeros, (self.output_size,))
        return _multiply_matrices(kernel.T, inputs) + bias[:, None]


@jax.custom_vjp
def _multiply_matrices(a: Float[Array, "m k"], b: Float[Array, "k n"]) -> Float[Array, "m n"]:
    # The barrier keeps transposes out of the product, so that XLA inlines a small one and calls no library.
    # A GPU's default precision is too coarse for differences of scores.
    return jnp.matmul(*jax.lax.optimization_barrier((a, b)), precision=jax.lax.Precision.HIGHEST)


_multiply_matrices.defvjp(
    lambda a, b: (_multiply_matrices(a, b), (a, b)),
    lambda saved, gradient: (_multiply_matrices(gradient, saved[1].T), _multiply_matrices(saved[0].T, gradient)),
)

# 2. The loss (equation 7)

type LossTerms = dict[str, Float[Array, " batch"]]


@dataclasses.dataclass(frozen=True)
class AutoencoderObjective:
    """The training objective. A row of `data` holds the inputs, followed by the targets if they differ."""

    network: Autoencoder
    sample_count: int  # L
    compute_terms: Callable[[BoundAutoencoder, Array, Array, Array], LossTerms]  # of (model, x, noise, target)
    term_weights: tuple[tuple[str, float], ...] = ()  # (name, weight); the other terms have weight 1

    def compute_example_losses(
        self, params: PyTree, batch: Float[Array, "columns batch"], noise: Float[Array, "latent samples batch"]
    ) -> LossTerms:
        """Computes each unweighted term and "loss", their weighted sum, as means over an example's L latent samples."""
        chex.assert_shape(noise, (self.network.latent_size, self.sample_count, batch.shape[1]))
        batch = jnp.tile(batch, self.sample_count)
        x, target = batch[: self.network.input_size], batch[-self.network.output_size :]
        terms = self.compute_terms(self.network.bind(params), x, noise.reshape(len(noise), -1), target)
        chex.assert_shape(list(terms.values()), x.shape[1:], custom_message="A loss term needs one value per example.")
        weights = dict(self.term_weights)
        terms = terms | {"loss": sum(weights.get(name, 1) * values for name, values in terms.items())}
        return jax.tree.map(lambda values: values.reshape(self.sample_count, -1).mean(axis=0), terms)

    def init(self, key: Array, data: Array) -> PyTree:
        """Initializes the parameters."""
        return self.network.init(key)

    def sample_noise(self, key: Array, example_count: int) -> Float[Array, "latent samples batch"]:
        """Samples the standard normal noise of the reparameterization."""
        return jax.random.normal(key, (self.network.latent_size, self.sample_count, example_count))

    def compute_loss(self, params: PyTree, data: Array, example_indices: Int[Array, " batch"], noise: Array) -> Array:
        """Computes the mean loss of a minibatch (Algorithm 1, line 5)."""
        return self.compute_example_losses(params, data[example_indices].T, noise)["loss"].mean()

    def compute_metrics(self, params: PyTree, data: Array, example_indices: Int[Array, " batch"]) -> LossTerms:
        """Computes the validation loss of each example and its terms, with fixed noise."""
        noise = self.sample_noise(jax.random.key(0), len(example_indices))
        return self.compute_example_losses(params, data[example_indices].T, noise)


# 3. Training (Algorithm 1)


def make_training_task(
    objective: AutoencoderObjective,
    data: np.ndarray,
    training_indices: np.ndarray,
    validation_indices: np.ndarray,
    pass_row_count: int,
    config: AutoencoderConfig,
    seed: tuple[int, ...],
) -> Task:
    """Specifies Algorithm 1, minibatch Adam on the encoder, decoder and prior, for `training.loop.train`.

    Args:
        objective: The loss and the network.
        data: Examples, shape [row_count, column_count].
        training_indices: The rows of `data` to train on.
        validation_indices: The rows of `data` whose loss is logged. They do not select the epoch: the last is kept.
        pass_row_count: An epoch has `config.duplication` times this many rows (the duplication of Example 1).
        config: The learning rate, batch size and epoch count. The rate is constant if `config.as_published`.
        seed: Seeds the initialization, the minibatches and the noise.

    Returns:
        The task that trains one network.
    """
    if len(training_indices) <= pass_row_count:
        training_indices = np.tile(training_indices, config.duplication)
    step_count = -(-config.duplication * pass_row_count // config.batch_size)
    return Task(
        objective,
        data,
        lambda epoch, rng: training_indices,
        validation_indices,
        make_learning_rates(config.learning_rate, config.epochs, step_count, anneal=not config.as_published),
        config.batch_size,
        seed,
        first_eligible_epoch=config.epochs - 1,
        single_threaded=True,
    )


# 4. Detection (equation 1, Algorithm 2)


def compute_reconstruction_error(model: BoundAutoencoder, x: Float[Array, "features batch"]) -> Float[Array, " batch"]:
    """Computes the squared reconstruction error of each example (Algorithm 2, lines 2 and 3)."""
    chex.assert_rank(x, 2)
    return jnp.sum((x - model.reconstruct(x)) ** 2, axis=0)


def compute_latent_nll(model: BoundAutoencoder, x: Float[Array, "features batch"]) -> Float[Array, " batch"]:
    """Computes a score that needs no decoder. Remark 2 gives no formula, so this one is our choice.

    It is -2 log p(z) at the posterior mean, relative to the densest component mean: for a single Gaussian, the squared
    Mahalanobis distance.
    """
    chex.assert_rank(x, 2)
    max_log_density = model.compute_log_prior(model.means.T).max()
    return 2 * jnp.maximum(max_log_density - model.compute_log_prior(model.encode_mean(x)), 0)


def compute_percentile_threshold(nominal_errors: np.ndarray) -> float:
    """Computes the threshold lambda of equation 1 from the errors of the nominal rows (Example 1)."""
    return max(float(np.percentile(nominal_errors, THRESHOLD_PERCENTILE)), _MIN_THRESHOLD)


def flag_anomalies(errors: np.ndarray, threshold: float) -> np.ndarray:
    """Returns True for each error above `threshold` (equation 1; Algorithm 2, lines 4 and 5)."""
    return errors.astype(float) > threshold
