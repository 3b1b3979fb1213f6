"""Two toy tasks, and a small model trained on each. `problems` are those of the first, pairs."""

from vllm_prism.demo import pairs, sums
from vllm_prism.demo.pairs import problems

__all__ = ["pairs", "problems", "sums"]
