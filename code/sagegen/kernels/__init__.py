"""The arithmetic under the tuned models: numba kernels for CPUs, Triton's for CUDA, and torch's for both."""
