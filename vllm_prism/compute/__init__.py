"""Attention over pages, and sampling. Each comes in plain torch, and as kernels for a GPU."""
