"""Polynomial features and ridge regression, shared by every correction for operating settings."""

import math

import numpy as np


def make_polynomial_features(values: np.ndarray, degree: int) -> np.ndarray:
    """Computes every monomial of the variables up to `degree`.

    Args:
        values: Variables, shape [variable_count, row_count].
        degree: Maximum total degree.

    Returns:
        Monomials in graded lexicographic order, the constant first, shape [term_count, row_count].
    """
    variable_count = len(values)
    features = np.empty((math.comb(variable_count + degree, degree), values.shape[1]), values.dtype)
    features[0] = 1
    # Each variable multiplies the previous degree's terms from its own first term on, so no monomial repeats.
    starts, stop = [0] * variable_count, 1
    for _ in range(degree):
        end = stop
        for index in range(variable_count):
            factors = features[starts[index] : stop]
            starts[index] = end
            np.multiply(factors, values[index], out=features[end : end + len(factors)])
            end += len(factors)
        stop = end
    return features


def solve_ridge(gram: np.ndarray, moments: np.ndarray, penalty: float | np.ndarray) -> np.ndarray:
    """Solves the ridge normal equations `(gram + diag(penalty)) @ coefficients = moments`.

    Args:
        gram: `X.T @ X`, shape [term_count, term_count].
        moments: `X.T @ y`, shape [term_count] or [term_count, output_count].
        penalty: L2 penalty, a scalar or shape [term_count].

    Returns:
        Coefficients, with the shape of `moments`.
    """
    return np.linalg.solve(gram + penalty * np.eye(len(gram)), moments)
