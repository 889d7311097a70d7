"""Our cross-fitted ensembles: compiled inference, and the statistics of autoencoders trained on nominal rows.

Nominal units differ mainly in their initial wear, so these autoencoders learn the subspace of degradation.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from cmapss_jax.anomaly import fisher_autoencoder
from cmapss_jax.anomaly.filters import FilterBank, compute_contrasts
from cmapss_jax.anomaly.fisher_autoencoder import Autoencoder, BoundAutoencoder
from cmapss_jax.anomaly.losses import Function
from cmapss_jax.anomaly.pca import PrincipalComponents
from cmapss_jax.training.devices import get_compiler_options, map_blocks

# (one member, inputs with the row axis last, *constants) -> one array of shape [rows] per output
type MemberFunction = Callable[..., list[Array]]

_BLOCK_SIZE = 2016  # with a power of two, the feature rows of a block would compete for the same cache sets


def apply_ensemble(
    function: MemberFunction,
    network: Autoencoder | PrincipalComponents,
    member_params: PyTree,
    inputs: np.ndarray,
    fold_indices: np.ndarray | None = None,
    constants: tuple[Any, ...] = (),
) -> tuple[np.ndarray, np.ndarray]:
    """Evaluates `function` for every member of an ensemble, in compiled blocks of rows.

    Args:
        function: Computes the outputs of one member.
        network: The architecture that the members share.
        member_params: Parameters, with a leading member axis.
        inputs: Shape [row_count, ...].
        fold_indices: If given, the one member whose outputs replace the mean at each row, shape [row_count].
        constants: Further array arguments of `function`.

    Returns:
        The mean and standard deviation over members, each of shape [row_count, output_count].
    """
    member_count = len(jax.tree.leaves(member_params)[0])
    inputs = np.ascontiguousarray(inputs)  # otherwise `take` copies the whole array for each block

    def gather_block(row_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if fold_indices is None:
            weights = np.full((member_count, len(row_indices)), 1 / member_count, np.float32)
        else:
            weights = np.eye(member_count, dtype=np.float32)[:, fold_indices[row_indices]]
        return inputs.take(row_indices, axis=0), weights

    compiled = _compile_ensemble(function, network)
    return map_blocks(compiled, (member_params, constants), gather_block, np.arange(len(inputs)), _BLOCK_SIZE)


@functools.lru_cache(maxsize=32)
def _compile_ensemble(function: MemberFunction, network: Autoencoder | PrincipalComponents) -> Callable[..., Any]:
    def apply_block(arguments: PyTree, block: tuple[Array, Float[Array, "members rows"]]) -> tuple[Array, Array]:
        member_params, constants = arguments
        inputs, weights = block
        chex.assert_shape(weights, (None, len(inputs)))
        outputs = jax.lax.map(
            lambda params: jnp.stack(function(network.bind(params), inputs.T, *constants)), member_params
        )
        return jnp.sum(outputs * weights[:, None], axis=0).T, outputs.std(axis=0).T

    return jax.jit(apply_block, compiler_options=get_compiler_options(single_threaded=True))


@dataclasses.dataclass(frozen=True)
class NominalEnsemble:
    """Autoencoders, or PCA projections, fitted to nominal rows. `fold_indices` is as in `apply_ensemble`."""

    network: Autoencoder | PrincipalComponents
    member_params: dict[str, Any]  # with a leading member axis
    use_decoder: bool  # False scores in the latent space alone (the paper's Remark 2)

    def select_first_member(self) -> Self:
        """Returns an ensemble of the first member alone."""
        return dataclasses.replace(self, member_params=jax.tree.map(lambda leaf: leaf[:1], self.member_params))

    def encode_inputs(self, inputs: np.ndarray) -> np.ndarray:
        """Computes the first member's posterior means, shape [row_count, latent_size]."""
        return apply_ensemble(_encode_means, self.network, self.select_first_member().member_params, inputs)[0]

    def score_inputs(self, inputs: np.ndarray, fold_indices: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Computes the latent NLL and the reconstruction error (0 without the decoder), each of shape [row_count]."""
        function = _score_with_decoder if self.use_decoder else _score_without_decoder
        latent_nll, errors = apply_ensemble(function, self.network, self.member_params, inputs, fold_indices)[0].T
        return latent_nll, errors

    def score_contrasts(
        self, filter_bank: FilterBank, running_means: np.ndarray, fold_indices: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Computes the trend, drift and jump statistics and their standard deviations, each [row_count, 3]."""
        function = _score_decoded_contrasts if self.use_decoder else _score_latent_contrasts
        constants = filter_bank.between_unit_std, np.float32(filter_bank.drift_allowance)
        return apply_ensemble(function, self.network, self.member_params, running_means, fold_indices, constants)


def _encode_means(model: BoundAutoencoder, inputs: Float[Array, "sensors rows"]) -> list[Array]:
    return list(model.encode_mean(inputs))


def _score_with_decoder(model: BoundAutoencoder, inputs: Float[Array, "sensors rows"]) -> list[Array]:
    latent_nll = fisher_autoencoder.compute_latent_nll(model, inputs)
    return [latent_nll, fisher_autoencoder.compute_reconstruction_error(model, inputs)]


def _score_without_decoder(model: BoundAutoencoder, inputs: Float[Array, "sensors rows"]) -> list[Array]:
    return [fisher_autoencoder.compute_latent_nll(model, inputs), jnp.zeros(inputs.shape[1])]


def _score_decoded_contrasts(
    model: BoundAutoencoder, running_means: Float[Array, "sensors 4 rows"], sensor_std: Array, drift_allowance: Array
) -> list[Array]:
    """Returns the norms of the reconstructed trend and drift, and the largest reconstruction residual of the jump."""
    contrasts = compute_contrasts(running_means, drift_allowance)
    trend = _compute_scaled_norm(_compute_response(model.reconstruct, contrasts.trend), sensor_std)
    drift = _compute_scaled_norm(_compute_response(model.reconstruct, contrasts.drift), sensor_std)
    jump_residuals = contrasts.jump - _compute_response(model.reconstruct, contrasts.jump)
    return [trend, drift, jnp.abs(jump_residuals).max(axis=0)]


def _score_latent_contrasts(
    model: BoundAutoencoder, running_means: Float[Array, "sensors 4 rows"], _: Array, drift_allowance: Array
) -> list[Array]:
    """Returns the latent norms of the trend and drift, and the largest element of the jump."""
    contrasts = compute_contrasts(running_means, drift_allowance)
    trend = _compute_scaled_norm(_compute_response(model.encode_mean, contrasts.trend), _compute_prior_std(model))
    drift = _compute_scaled_norm(_compute_response(model.encode_mean, contrasts.drift), _compute_prior_std(model))
    return [trend, drift, jnp.abs(contrasts.jump).max(axis=0)]


def _compute_prior_std(model: BoundAutoencoder) -> Float[Array, " latent"]:
    weights = jax.nn.softmax(model.logits)
    offsets = model.means - weights @ model.means
    return jnp.sqrt(weights @ (jnp.exp(model.log_variances) + offsets**2))


def _compute_response(function: Function, change: Float[Array, "sensors rows"]) -> Float[Array, "features rows"]:
    """Returns the change in `function` when a unit at the fleet mean, which is 0, moves by `change`."""
    return function(change) - function(jnp.zeros_like(change[:, :1]))


def _compute_scaled_norm(change: Float[Array, "features rows"], std: Float[Array, " features"]) -> Array:
    return jnp.linalg.norm(change / std[:, None], axis=0)
