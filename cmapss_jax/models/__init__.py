"""The base class of all models, the model registry and shared network layers."""
