"""Keras on TensorFlow, with or without XLA. A whole epoch is one graph, which is faster than `fit`."""

import functools
import math
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from experiments.peers.protocol import PARITY_EXAMPLE_COUNT, Arrays, Workload, serve_timing


def make_dense(arrays: Arrays, name: str, activation: str | None = None) -> layers.Dense:
    kernel = arrays[f"{name}.kernel"]
    layer = layers.Dense(kernel.shape[1], activation, use_bias=f"{name}.bias" in arrays)
    layer.build_workload((None, len(kernel)))
    layer.set_weights([kernel, arrays[f"{name}.bias"]] if layer.use_bias else [kernel])
    return layer


def convolve_and_pool(arrays: Arrays, name: str, inputs: tf.Tensor, as_products: bool) -> tf.Tensor:
    if as_products:
        pairs = layers.Reshape((-1, 2, inputs.shape[2]))(layers.ZeroPadding1D(1)(inputs))
        even, odd = pairs[:, :, 0], pairs[:, :, 1]
        patches = [even[:, :-1] + odd[:, :-1], odd[:, :-1] + even[:, 1:], even[:, 1:] + odd[:, 1:]]
        return make_dense(arrays, name)(ops.concatenate(patches, axis=2) / 2)
    layer = layers.Conv1D(len(arrays[f"{name}.bias"]), 3, padding="same")
    outputs = layer(inputs)
    layer.set_weights([arrays[f"{name}.kernel"].reshape(3, inputs.shape[2], -1), arrays[f"{name}.bias"]])
    return ops.mean(layers.Reshape((-1, 2, outputs.shape[2]))(outputs), axis=2)


def make_caelstm(arrays: Arrays, as_products: bool) -> keras.Model:
    """From windows to life and their reconstruction."""
    windows = keras.Input(arrays["windows"].shape[1:])
    padded = layers.ZeroPadding1D((2, 0))(windows + 4 * (windows - ops.mean(windows, axis=1, keepdims=True)))
    code = convolve_and_pool(
        arrays, "encoder_2", ops.relu(convolve_and_pool(arrays, "encoder_1", padded, as_products)), as_products
    )
    hidden = layers.Reshape((16, -1))(make_dense(arrays, "decoder_1", "relu")(code))
    reconstruction = layers.Reshape((32, -1))(make_dense(arrays, "decoder_2")(hidden))[:, 2:]
    lstm = layers.LSTM(len(arrays["lstm.recurrent"]), return_sequences=True, unroll=True)
    states = lstm(code)
    bias = arrays["lstm.input.bias"] + np.repeat([0, 1, 0, 0], lstm.units)
    lstm.set_weights([arrays["lstm.input.kernel"], arrays["lstm.recurrent"], bias])
    weights = ops.softmax(make_dense(arrays, "attention_2")(make_dense(arrays, "attention_1", "tanh")(states)), axis=1)
    summary = ops.concatenate([states[:, -1], ops.sum(weights * states, axis=1)], axis=1)
    life = make_dense(arrays, "head_2")(layers.Dropout(0.4)(make_dense(arrays, "head_1", "relu")(summary)))
    return keras.Model(windows, [1.1 * ops.sigmoid(life[:, 0] + 0.5), reconstruction])


def make_fisher_loss(arrays: Arrays, examples_last: bool) -> tuple[Callable[..., tf.Tensor], list]:
    """With `examples_last`, arrays are laid out as this package's are, and not as Keras's layers expect."""
    axis = -2 if examples_last else -1  # of the features
    parts = [make_dense(arrays, f"{part}_{layer}") for part in ("encoder", "decoder") for layer in ("hidden", "output")]
    prior = [keras.Variable(arrays[f"prior_{name}"]) for name in ("logits", "means", "log_variances")]

    def apply(layer: layers.Dense, inputs: tf.Tensor) -> tf.Tensor:
        if examples_last:
            return tf.matmul(layer.kernel, inputs, transpose_a=True) + layer.bias[:, None]
        return layer(inputs)

    def compute_normal_logpdf(value: tf.Tensor, mean: tf.Tensor, log_variance: tf.Tensor) -> tf.Tensor:
        squared = (value - mean) ** 2 * tf.exp(-log_variance)
        return -tf.reduce_sum(squared + log_variance + math.log(2 * math.pi), axis) / 2

    def losses(x: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
        if examples_last:
            x, noise = tf.transpose(x), tf.transpose(noise)
        mean, raw = tf.split(apply(parts[1], tf.nn.relu(apply(parts[0], x))), 2, axis)
        log_variance = 6 * tf.tanh(raw / 6)
        z = mean + tf.exp(log_variance / 2) * noise
        error = tf.reduce_sum((x - apply(parts[3], tf.nn.relu(apply(parts[2], z)))) ** 2, axis)
        log_weights, means, log_variances = tf.nn.log_softmax(prior[0]), prior[1], 6 * tf.tanh(prior[2] / 6)
        if examples_last:
            components = log_weights[:, None] + compute_normal_logpdf(z, means[..., None], log_variances[..., None])
        else:
            components = log_weights + compute_normal_logpdf(z[:, None], means, log_variances)
        posterior = compute_normal_logpdf(z, mean, log_variance)
        (mismatch,) = tf.gradients(posterior - tf.reduce_logsumexp(components, axis) + error / 2, z)
        (sensitivity,) = tf.gradients(posterior, x, stop_gradients=[z])
        return (tf.reduce_sum(mismatch**2, axis) + error + tf.reduce_sum(sensitivity**2, axis)) / 2

    return losses, [weight for layer in parts for weight in layer.weights] + prior


def make_epoch_function(
    loss: Callable[..., tf.Tensor], weights: list, data: list[np.ndarray], batch: int, variant: str
) -> Callable:
    optimizer = keras.optimizers.Adam(1e-3, global_clipnorm=10.0)
    optimizer.build_workload(weights)
    tensors, examples = [tf.constant(array) for array in data], len(data[0])

    @tf.function(jit_compile="xla" in variant)
    def step(*inputs: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            value = loss(*inputs)
        optimizer.apply(tape.gradient(value, weights), weights)
        return value

    @tf.function(jit_compile="xla_epoch" in variant)
    def epoch(batches: tf.Tensor, tensors: list[tf.Tensor]) -> tf.Tensor:
        total = 0.0
        for rows in batches:
            total += step(*(tf.gather(tensor, rows) for tensor in tensors))
        return total

    steps = -(-examples // batch)
    return lambda: epoch(np.resize(np.random.default_rng().permutation(examples), (steps, batch)), tensors).numpy()


def build_workload(key: str, variant: str, arrays: Arrays) -> Workload:
    if key == "fisher":
        losses, weights = make_fisher_loss(arrays, "examples_last" in variant)
        outputs = tf.function(losses)(arrays["normal"][:PARITY_EXAMPLE_COUNT], arrays["noise"]).numpy()
        return make_epoch_function(
            lambda x: tf.reduce_mean(losses(x, tf.random.normal((16, 2)))), weights, [arrays["normal"]], 16, variant
        ), outputs

    model, sample = make_caelstm(arrays, "products" in variant), arrays["windows"][:PARITY_EXAMPLE_COUNT]
    life, reconstruction = model(sample)
    outputs = np.r_[life, 0.1 * np.mean((reconstruction - sample) ** 2)]
    if key == "caelstm_inference":
        predict = tf.function(lambda part: model(part)[0], jit_compile="xla" in variant)
        parts = [
            tf.constant(arrays["test_windows"][start : start + 1024])
            for start in range(0, len(arrays["test_windows"]), 1024)
        ]
        return lambda: np.concatenate([predict(part) for part in parts]), outputs

    def loss(windows: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        noise = tf.random.uniform((windows.shape[0], windows.shape[1] + 1, windows.shape[2])) - 0.5
        life, reconstruction = model(windows + 0.5 * noise[:, 1:] + 0.7 * noise[:, :1], training=True)
        return tf.reduce_mean((life - targets) ** 2) + 0.1 * tf.reduce_mean((reconstruction - windows) ** 2)

    batch = int(key.removeprefix("caelstm_batch"))
    return make_epoch_function(
        loss, model.trainable_weights, [arrays["windows"], arrays["targets"]], batch, variant
    ), outputs


if __name__ == "__main__":
    serve_timing(lambda *arguments: functools.partial(build_workload, *arguments))
