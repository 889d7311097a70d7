"""The score terms and losses, against closed forms computed in NumPy from the weights."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy import special, stats

import cmapss_jax
from cmapss_jax.anomaly import losses
from cmapss_jax.anomaly.detectors import VAE, Fisher
from cmapss_jax.anomaly.fisher_autoencoder import Autoencoder

NETWORK = Autoencoder(input_size=5, output_size=5, latent_size=2, component_count=3, hidden_size=32)
RNG = np.random.default_rng(0)
X, NOISE = RNG.standard_normal(5), RNG.standard_normal(2)
PARAMS = jax.tree.map(lambda leaf: RNG.normal(0, 0.3, leaf.shape), jax.eval_shape(NETWORK.init, jax.random.key(0)))
WEIGHTS = PARAMS["params"]


def linearize_network(name, inputs):
    """Returns the output and Jacobian of the encoder or decoder."""
    first, second = WEIGHTS[f"{name}_hidden"], WEIGHTS[f"{name}_output"]
    hidden = inputs @ first["kernel"] + first["bias"]
    return np.maximum(hidden, 0) @ second["kernel"] + second["bias"], first["kernel"] * (hidden > 0) @ second["kernel"]


ENCODED, ENCODER_JACOBIAN = linearize_network("encoder", X)
MEAN, VARIANCE = ENCODED[:2], np.exp(6 * np.tanh(ENCODED[2:] / 6))
Z = MEAN + np.sqrt(VARIANCE) * NOISE
RECONSTRUCTION, DECODER_JACOBIAN = linearize_network("decoder", Z)
PRIOR_VARIANCES = np.exp(6 * np.tanh(WEIGHTS["prior_log_variances"] / 6))
COMPONENT_DENSITIES = stats.norm(WEIGHTS["prior_means"], np.sqrt(PRIOR_VARIANCES)).pdf(Z).prod(axis=1)
JOINT_DENSITIES = special.softmax(WEIGHTS["prior_logits"]) * COMPONENT_DENSITIES

POSTERIOR_SCORE = (MEAN - Z) / VARIANCE
PRIOR_SCORE = JOINT_DENSITIES / JOINT_DENSITIES.sum() @ ((WEIGHTS["prior_means"] - Z) / PRIOR_VARIANCES)
DECODER_SCORE = DECODER_JACOBIAN @ (X - RECONSTRUCTION)
INPUT_SCORE = ENCODER_JACOBIAN @ np.r_[-POSTERIOR_SCORE, (NOISE**2 - 1) / 2 / np.cosh(ENCODED[2:] / 6) ** 2]

FISHER_TERMS = {
    "divergence": np.sum((POSTERIOR_SCORE - PRIOR_SCORE - DECODER_SCORE) ** 2) / 2,
    "reconstruction": np.sum((X - RECONSTRUCTION) ** 2) / 2,
    "penalty": np.sum(INPUT_SCORE**2) / 2,
}
EQUATION_7 = np.dot([1, 1, 0.3], list(FISHER_TERMS.values()))
KL_ESTIMATE = stats.norm(MEAN, np.sqrt(VARIANCE)).logpdf(Z).sum() - np.log(JOINT_DENSITIES.sum())
VAE_TERMS = {"divergence": KL_ESTIMATE, "reconstruction": -stats.norm(RECONSTRUCTION).logpdf(X).sum()}


def make_objective(model, **overrides):
    return model.make_objective(5, 5, model.Config(latent_size=2, **overrides))


def make_batch(example):
    """Adds a second example, which must not affect the result for the first."""
    return np.c_[example, 1 - example]


def linearize_encoder(model):
    return jax.vjp(model.encode, make_batch(X))


@pytest.mark.parametrize(
    ("compute_score", "expected"),
    [
        (lambda model: losses.posterior_score(linearize_encoder(model)[0], make_batch(Z)), POSTERIOR_SCORE),
        (lambda model: losses.prior_score(model.compute_log_prior, make_batch(Z)), PRIOR_SCORE),
        (lambda model: losses.decoder_score(model.decode, make_batch(X), make_batch(Z))[0], DECODER_SCORE),
        (lambda model: losses.input_score(*linearize_encoder(model), make_batch(Z)), INPUT_SCORE),
    ],
    ids=["posterior", "prior", "decoder", "input"],
)
def test_score_closed_form(compute_score, expected):
    with jax.enable_x64(True):
        actual = np.asarray(jax.jit(lambda params: compute_score(NETWORK.bind(params)))(PARAMS))[..., 0]
    np.testing.assert_allclose(actual, expected, rtol=1e-9)


@pytest.mark.parametrize(("model", "terms"), [(Fisher, FISHER_TERMS), (VAE, VAE_TERMS)])
def test_objective_closed_form(model, terms):
    objective = make_objective(model, divergence_weight=2.0, reconstruction_weight=0.7, penalty_weight=0.3)
    expected = terms | {"loss": sum(weight * term for weight, term in zip([2, 0.7, 0.3], terms.values()))}
    with jax.enable_x64(True):
        actual = jax.jit(objective.compute_example_losses)(PARAMS, make_batch(X), make_batch(NOISE)[:, None])
    chex.assert_shape(list(actual.values()), (2,))
    assert {name: float(values[0]) for name, values in actual.items()} == pytest.approx(expected)


def compute_batch_first_loss(weights, x, noise):
    """Evaluates the same networks as a user would write them, with the batch axis first."""

    def apply_network(name, inputs):
        hidden = jax.nn.relu(inputs @ weights[f"{name}_hidden"]["kernel"] + weights[f"{name}_hidden"]["bias"])
        return hidden @ weights[f"{name}_output"]["kernel"] + weights[f"{name}_output"]["bias"]

    def encode(x):
        mean, log_variance = jnp.split(apply_network("encoder", x), 2, axis=1)
        return mean, 6 * jnp.tanh(log_variance / 6)

    def compute_log_prior(z):
        log_variances = 6 * jnp.tanh(weights["prior_log_variances"] / 6)
        return cmapss_jax.mixture_log_prior(z, weights["prior_logits"], weights["prior_means"], log_variances)

    return cmapss_jax.fisher_loss(encode, lambda z: apply_network("decoder", z), compute_log_prior, x, noise, 0.3)


def test_jvp_matches_grad():
    batch = make_batch(X).T, make_batch(NOISE).T
    with jax.enable_x64(True):
        flat_weights, unravel = ravel_pytree(WEIGHTS)
        direction = np.random.default_rng(2).standard_normal(len(flat_weights))

        def compute_loss(flat_weights):
            return compute_batch_first_loss(unravel(flat_weights), *batch)[0]

        value, forward = jax.jit(lambda flat: jax.jvp(compute_loss, (flat,), (direction,)))(flat_weights)
        reverse = jax.jit(jax.grad(compute_loss))(flat_weights) @ direction
    assert float(value) == pytest.approx(EQUATION_7)
    assert float(forward) == pytest.approx(float(reverse), rel=1e-9)


def test_separate_decoder_target():
    # q = N(2x, 1), f(z) = z and p(z) = N(0, 1). At x = 1 and noise = 1, z = 3, and the target is 5.
    # The scores are -1, -3 and 2, so their difference is 0; the residual is 2; and the input score is 2.
    networks = (lambda x: (2 * x, 0 * x)), (lambda z: z), (lambda z: -(z[:, 0] ** 2) / 2)
    ones = np.ones((1, 1))
    assert cmapss_jax.fisher_loss(*networks, ones, ones, 0.5, target=5 * ones) == pytest.approx((0 + 4 + 0.5 * 4) / 2)
    assert np.ravel(cmapss_jax.compute_fisher_terms(*networks, ones, ones, target=5 * ones)).tolist() == [0, 2, 2]
    # The KL estimate is (9 - 1) / 2.
    assert cmapss_jax.vae_loss(*networks, ones, ones, target=5 * ones) == pytest.approx(4 + 2)


@pytest.mark.parametrize("model", [Fisher, VAE])
def test_gradient_finite_differences(model):
    objective, rng = make_objective(model, samples=3), np.random.default_rng(1)
    data, noise = rng.standard_normal((4, 5)), rng.standard_normal((2, 3, 4))
    with jax.enable_x64(True):
        flat, unravel = ravel_pytree(PARAMS)
        loss = jax.jit(jax.value_and_grad(lambda x: objective.compute_loss(unravel(x), data, np.arange(4), noise)))
        for direction in rng.standard_normal((5, len(flat))):
            expected = (loss(flat + 1e-7 * direction)[0] - loss(flat - 1e-7 * direction)[0]) / 2e-7
            assert float(loss(flat)[1] @ direction) == pytest.approx(float(expected), rel=1e-5)


def test_shape_mismatch_error():
    with pytest.raises(AssertionError):
        compute_batch_first_loss(WEIGHTS, X[None], NOISE[:, None])
