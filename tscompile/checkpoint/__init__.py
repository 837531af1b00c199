"""Reads a checkpoint's configuration, tensors and text settings. No code from a checkpoint is ever run."""
