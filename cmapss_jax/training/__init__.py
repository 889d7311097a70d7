"""The training step, the training loop and device placement. Nothing here depends on a model."""
