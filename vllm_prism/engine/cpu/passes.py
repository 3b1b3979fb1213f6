"""vLLM's compiler passes look up its CUDA operations, which a machine with no GPU never loads."""

import torch
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.config import VllmConfig


class NoPasses(InductorPass):
    """Takes the place of vLLM's pass manager."""

    def __call__(self, graph: torch.fx.Graph) -> None: ...
    def configure(self, config: VllmConfig) -> None: ...
