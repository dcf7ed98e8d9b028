"""Passes over torch tensors: their layout, KV cache and CUDA graphs, and each kernel's torch form."""
