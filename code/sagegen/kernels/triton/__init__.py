"""Triton kernels for CUDA. Each does the same as its torch form in `kernels/torch`."""
