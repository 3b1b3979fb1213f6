"""The KV cache's memory, and attention over it: in torch, and by a GPU's kernels."""
