"""The Fisher loss (equation 7 of Sanami and Aghdam 2025), the VAE loss and the Gaussian-mixture prior.

The encoder, decoder and prior are plain functions of a batch, with one latent sample per example. A score is the
gradient of a log-density. Examples do not interact, so the gradient of their sum holds the score of each one.
"""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

type Posterior = tuple[Array, Array]  # the mean and log-variance of q(z | x)
type Encoder = Callable[[Array], Posterior]
type Function = Callable[[Array], Array]


class FisherTerms(NamedTuple):
    """The terms of equation 7 for each example. With k = 1, their sum is the loss.

    Attributes:
        divergence: 1/2 |grad_z log q(z | x) - grad_z log p(z) - grad_z log p(x | z)|^2.
        reconstruction: 1/2 |x - f(z)|^2.
        penalty: 1/2 |grad_x log q(z | x)|^2.
    """

    divergence: Float[Array, " batch"]
    reconstruction: Float[Array, " batch"]
    penalty: Float[Array, " batch"]


def log_normal(value: Array, mean: Array, log_variance: Array | float) -> Array:
    """Computes the elementwise Gaussian log-density."""
    squared_distance = (value - mean) ** 2 * jnp.exp(-log_variance)
    return -0.5 * (squared_distance + log_variance + jnp.log(2 * jnp.pi))


def mixture_log_joint(
    z: Array, logits: Array, means: Array, log_variances: Array, *, feature_axis: int = -1
) -> Float[Array, "components batch"]:
    """Computes log p(z, component). The arguments are those of `mixture_log_prior`."""
    z = jnp.moveaxis(z, feature_axis, 0)
    chex.assert_shape([means, log_variances], (len(logits), len(z)))
    log_densities = log_normal(z, means[..., None], log_variances[..., None]).sum(axis=1)
    return jax.nn.log_softmax(logits)[:, None] + log_densities


def mixture_log_prior(
    z: Float[Array, "batch latent"],
    logits: Float[Array, " components"],
    means: Float[Array, "components latent"],
    log_variances: Float[Array, "components latent"],
    *,
    feature_axis: int = -1,
) -> Float[Array, " batch"]:
    """Computes the log-density of a mixture of diagonal Gaussians.

    Args:
        z: Latent samples.
        logits: Unnormalized log mixture weights.
        means: Component means.
        log_variances: Component log-variances.
        feature_axis: The latent axis of `z`; 0 puts the batch axis last.

    Returns:
        log p(z) of each example.
    """
    return jax.nn.logsumexp(mixture_log_joint(z, logits, means, log_variances, feature_axis=feature_axis), axis=0)


def posterior_score(posterior: Posterior, z: Array) -> Array:
    """Computes grad_z log q(z | x), in the shape of `z`."""
    return jax.grad(lambda z: log_normal(z, *posterior).sum())(z)


def prior_score(log_prior: Function, z: Array) -> Array:
    """Computes grad_z log p(z), in the shape of `z`."""
    return jax.grad(lambda z: log_prior(z).sum())(z)


def decoder_score(decode: Function, x: Array, z: Array) -> tuple[Array, Array]:
    """Computes grad_z log p(x | z), in the shape of `z`, and the reconstruction f(z)."""

    def compute_log_likelihood(z: Array) -> tuple[Array, Array]:
        reconstruction = decode(z)
        chex.assert_equal_shape([x, reconstruction])
        return log_normal(x, reconstruction, 0.0).sum(), reconstruction

    return jax.grad(compute_log_likelihood, has_aux=True)(z)


def input_score(posterior: Posterior, to_inputs: Callable[[Posterior], tuple[Array]], z: Array) -> Array:
    """Computes grad_x log q(z | x), given the encoder's vector-Jacobian product `to_inputs`."""
    # z is held fixed: differentiating through it would cancel the Jacobian of the mean.
    return to_inputs(jax.grad(lambda posterior: log_normal(z, *posterior).sum())(posterior))[0]


def _sample_posterior(posterior: Posterior, noise: Array) -> Array:
    chex.assert_equal_shape([*posterior, noise])
    mean, log_variance = posterior
    return mean + jnp.exp(log_variance / 2) * noise


def compute_fisher_terms(
    encode: Encoder,
    decode: Function,
    log_prior: Function,
    x: Float[Array, "batch features"],
    noise: Float[Array, "batch latent"],
    *,
    target: Float[Array, "batch outputs"] | None = None,
    feature_axis: int = -1,
) -> FisherTerms:
    """Computes the three unweighted terms of the Fisher loss (equation 7), evaluating each network once.

    Args:
        encode: Maps `x` to the posterior mean and log-variance, each of shape [batch, latent].
        decode: Maps z, shape [batch, latent], to the shape of `target`.
        log_prior: Maps z to log p(z), shape [batch].
        x: Inputs.
        noise: Standard normal samples for the reparameterization.
        target: What the decoder should output. Default: `x`.
        feature_axis: The feature axis of every array; 0 puts the batch axis last.

    Returns:
        `(divergence, reconstruction, penalty)`, each of shape [batch].
    """
    chex.assert_rank([x, noise], 2)
    target = x if target is None else target
    posterior, encoder_vjp = jax.vjp(encode, x)
    z = _sample_posterior(posterior, noise)
    likelihood_score, reconstruction = decoder_score(decode, target, z)
    score_difference = posterior_score(posterior, z) - prior_score(log_prior, z) - likelihood_score
    input_gradient = input_score(posterior, encoder_vjp, z)
    residuals = score_difference, target - reconstruction, input_gradient
    return FisherTerms(*(jnp.sum(residual**2, axis=feature_axis) / 2 for residual in residuals))


def fisher_loss(
    encode: Encoder,
    decode: Function,
    log_prior: Function,
    x: Float[Array, "batch features"],
    noise: Float[Array, "batch latent"],
    penalty_weight: float = 1.0,
    *,
    target: Float[Array, "batch outputs"] | None = None,
    feature_axis: int = -1,
) -> Float[Array, " batch"]:
    """Computes the Fisher autoencoder loss (equation 7).

    Args:
        encode, decode, log_prior, x, noise, target, feature_axis: As for `compute_fisher_terms`.
        penalty_weight: Weight of the input-gradient penalty, the paper's k.

    Returns:
        The loss of each example.
    """
    terms = compute_fisher_terms(encode, decode, log_prior, x, noise, target=target, feature_axis=feature_axis)
    return terms.divergence + terms.reconstruction + penalty_weight * terms.penalty


def compute_vae_terms(
    encode: Encoder, decode: Function, log_prior: Function, x: Array, noise: Array, target: Array, feature_axis: int
) -> tuple[Float[Array, " batch"], Float[Array, " batch"]]:
    """Computes the KL divergence from the prior, and the negative log-likelihood of `target`."""
    posterior = encode(x)
    z = _sample_posterior(posterior, noise)
    # The KL divergence from a mixture has no closed form, so this is a one-sample estimate.
    kl_divergence = log_normal(z, *posterior).sum(axis=feature_axis) - log_prior(z)
    return kl_divergence, -log_normal(target, decode(z), 0.0).sum(axis=feature_axis)


def vae_loss(
    encode: Encoder,
    decode: Function,
    log_prior: Function,
    x: Float[Array, "batch features"],
    noise: Float[Array, "batch latent"],
    *,
    target: Float[Array, "batch outputs"] | None = None,
    feature_axis: int = -1,
) -> Float[Array, " batch"]:
    """Computes the negative evidence lower bound (ELBO) of each example. The arguments are those of `fisher_loss`."""
    target = x if target is None else target
    return jnp.add(*compute_vae_terms(encode, decode, log_prior, x, noise, target, feature_axis))
