"""The part of the GPU check that needs only torch and numpy: attention and logit reduction.

The CUDA attention kernel is vLLM's, so it is checked here only where vLLM is installed.
"""

import functools
import importlib.util
import time

import numpy as np
import torch

from tests.reference.kernels import attention_error, reduction_error, sdpa_kernel
from vllm_prism.compute.attention import KernelAttention
from vllm_prism.compute.logits import Draws, LogitReducer

HIDDEN, VOCABULARY = 4096, 126464


def check(name: str, error: float, tolerance: float) -> None:
    print(f"{name}: largest error {error:.1e}, allowed {tolerance:.0e}")
    if not error < tolerance:
        raise SystemExit(f"FAILED: {name}")


def time_reduction(device: torch.device, num_reads: int) -> None:
    """At LLaDA-8B's head, with one draw a position."""
    weight = torch.randn(VOCABULARY, HIDDEN, device=device, dtype=torch.bfloat16).div_(16)
    hidden = torch.randn(num_reads, HIDDEN, device=device, dtype=torch.bfloat16)
    head = functools.partial(torch.nn.functional.linear, weight=weight)
    reduce = LogitReducer(VOCABULARY, [0], [1], [2], device)
    for name, top_p in (("head and reduction", 1), ("the same with top_p", 0.9)):
        sampling = np.tile(np.array([[0.7], [0], [top_p], [0]], np.float32), num_reads)
        draws = Draws(sampling, np.arange(num_reads), torch.rand(2, num_reads).numpy(), wants_margin=False)
        seconds = []
        for _ in range(3):
            start = time.perf_counter()
            reduce(head, hidden, draws).cpu()
            seconds.append(time.perf_counter() - start)
        print(f"{name}, {num_reads} positions: {1e3 * min(seconds):.1f} ms")


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    print(f"On {torch.cuda.get_device_name() if device.type == 'cuda' else 'the CPU: no GPU was found'}")
    kernels = {"pages under a stand-in kernel": sdpa_kernel}
    if device.type == "cuda" and importlib.util.find_spec("vllm"):
        from vllm.v1.attention.ops.triton_unified_attention import unified_attention

        kernels["vLLM's kernel"] = unified_attention
    for name, kernel in kernels.items():
        build = functools.partial(KernelAttention, kernel=kernel)
        for causal_block in (0, 32):
            error = attention_error(build, device, torch.bfloat16, causal_block, heads=(28, 4, 128))
            check(f"{name} against SDPA, bfloat16, causal block {causal_block}", error, 4e-2)
    check("logit reduction against float64", reduction_error(device, VOCABULARY, num_reads=300), 1e-4)
    time_reduction(device, num_reads=256 if device.type == "cuda" else 32)
    print("All checks passed.")


if __name__ == "__main__":
    main()
