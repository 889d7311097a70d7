"""Unsupervised degradation detection. `fisher_autoencoder` and `losses` hold the paper's method; the rest is ours."""
