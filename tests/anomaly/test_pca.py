"""The linear baseline, against scikit-learn."""

import chex
import numpy as np
from sklearn.decomposition import PCA

from cmapss_jax.anomaly.pca import PrincipalComponents


def test_reconstruction_matches_sklearn():
    rng = np.random.default_rng(0)
    values = (rng.standard_normal((200, 5)) @ rng.standard_normal((5, 5)) + 3).astype(np.float32)
    network, reference = PrincipalComponents(2), PCA(2).fit(values)
    model = network.bind(network.fit_params(values))
    chex.assert_shape(model.encode_mean(values.T), (2, 200))
    expected = reference.inverse_transform(reference.transform(values))
    np.testing.assert_allclose(model.reconstruct(values.T).T, expected, atol=1e-3)
