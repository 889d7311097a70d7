"""Scoring of models and external predictions against ground truth, and benchmarks."""
