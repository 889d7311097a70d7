"""Principal component analysis with the interface of an autoencoder: our linear baseline."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from cmapss_jax.anomaly.fisher_autoencoder import BoundAutoencoder
from cmapss_jax.anomaly.losses import Posterior

_MIN_VARIANCE = 1e-4  # the inputs have unit noise variance


def compute_principal_axes(values: np.ndarray, axis_count: int) -> np.ndarray:
    """Computes the leading axes [features, axis_count] of `values` [rows, features], which are not centered here."""
    values = values.astype(float)
    _, eigenvectors = np.linalg.eigh(values.T @ values)
    return eigenvectors[:, ::-1][:, :axis_count].astype(np.float32)


@dataclasses.dataclass(frozen=True)
class PrincipalComponents:
    """A projection on the leading principal axes, with a single Gaussian as the latent prior."""

    latent_size: int

    def fit_params(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """Fits the projection to `values`, shape [row_count, feature_count]."""
        center = values.mean(axis=0)
        axes = compute_principal_axes(values - center, self.latent_size)
        variances = np.maximum(np.var((values - center) @ axes, axis=0), _MIN_VARIANCE)
        return {"center": center, "axes": axes, "log_variances": np.log(variances)}

    def bind(self, params: PyTree) -> BoundAutoencoder:
        """Returns the projection that `params` define."""
        center = params["center"][:, None]
        log_variances = params["log_variances"][None]

        def encode(x: Float[Array, "features batch"]) -> Posterior:
            z = jnp.matmul(params["axes"].T, x - center, precision="highest")
            return z, jnp.full_like(z, -jnp.inf)

        def decode(z: Float[Array, "latent batch"]) -> Float[Array, "features batch"]:
            return center + jnp.matmul(params["axes"], z, precision="highest")

        return BoundAutoencoder(encode, decode, jnp.zeros(1), jnp.zeros_like(log_variances), log_variances)
