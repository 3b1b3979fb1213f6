"""Offline batches on Ray. Ray is an extra, so it is imported only when these are called."""

from vllm_prism.batch.cluster import local_ray
from vllm_prism.batch.dataset import generate

__all__ = ["generate", "local_ray"]
