"""The GPU back end: Triton kernels, compiled ahead of time."""
