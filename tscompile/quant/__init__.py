"""Quantizing weights, and reading checkpoints that are already quantized."""
