"""Speeds on a GPU, at the published models' sizes. The weights are random, so nothing is downloaded."""

import argparse
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors.torch import save_file

from benchmarks import checkpoints
from benchmarks.checkpoints import Shape, draw_tensors, random_tensors, write_checkpoint
from benchmarks.measure import (
    STANDARD_PROMPT_LENGTH,
    Measurement,
    engine_here,
    in_new_process,
    matmul_rate,
    random_prompt,
    run_default_searches,
    run_searches,
)
from tests.reference.loop import PlainLoop

CASES: dict[str, tuple[Shape, dict[str, Any]]] = {
    "llada": (checkpoints.LLADA_8B, {}),
    "llada-fp8": (checkpoints.LLADA_8B, {"quantization": "fp8"}),
    "llada-eager": (checkpoints.LLADA_8B, {"enforce_eager": True}),
    "dream": (checkpoints.DREAM_7B, {}),
    "llada2": (checkpoints.LLADA2_MINI, {}),
    "sdar": (checkpoints.SDAR_8B, {}),
    "mdlm": (checkpoints.MDLM_06B, {}),
}
ONE = {"initial_width": 1, "final_width": 1}


def start(shape: Shape, folder: Path, **arguments: Any) -> Any:
    from vllm.model_executor.model_loader import DefaultModelLoader

    began = time.perf_counter()
    # vLLM's dummy weights are so small that every token would go to the same experts.
    tensors = draw_tensors(shape, "cuda")
    write_checkpoint(shape, folder, with_weights=False)
    save_file({}, folder / "model.safetensors")
    with mock.patch.object(DefaultModelLoader, "get_all_weights", lambda *args: tensors):
        llm = engine_here(folder, **arguments)
    runner = llm.llm_engine.model_executor.driver_worker.model_runner
    if not runner.execution.is_fast:
        raise SystemExit("The fast path failed its start-up check.")
    seconds, cache_gib = time.perf_counter() - began, runner._memory.pool.nbytes / 2**30
    print(f"  start-up: {seconds:.0f} s, KV cache {cache_gib:.1f} GiB")
    return llm


def time_engine(llm: Any, shape: Shape) -> Measurement:
    """Returns the standard search."""
    rate = matmul_rate("cuda")

    def show(name: str, run: Measurement) -> Measurement:
        steps, tokens = len(run.layouts), sum(len(layout.places) for layout in run.layouts)
        print(
            f"  {name}: {run.seconds:.2f} s, {steps} steps of {1e3 * run.seconds / steps:.2f} ms and "
            f"{tokens / steps:.0f} tokens, "
            f"{run.flops(shape) / run.seconds / rate:.0%} of {rate / 1e12:.0f} TFLOP/s",
            flush=True,
        )
        return run

    standard = show("standard search", run_searches(llm))
    show("default search on invented predictions", run_default_searches(llm))
    show("8 of those at once", run_default_searches(llm, count=8))
    show("plain sampler", run_searches(llm, **ONE))
    show("plain sampler, prompt of 2,000", run_searches(llm, prompt_length=2000, max_tokens=64, **ONE))
    show("standard search of 64 tokens", run_searches(llm, max_tokens=64))
    show("the same with top_p", run_searches(llm, max_tokens=64, top_p=0.9))
    return standard


def time_plain_loop(shape: Shape, folder: Path, standard: Measurement) -> None:
    loop = PlainLoop(folder, torch.bfloat16, "cuda", random_tensors(shape, "cuda"))
    prompt, settings = (
        random_prompt(STANDARD_PROMPT_LENGTH, seed=0),
        standard.reports[0].settings | {"cache": "exact"},
    )
    loop.search(prompt, loop.decode(prompt), settings | {"max_tokens": 2}, ignore_eos=True)
    began = time.perf_counter()
    plain = loop.search(prompt, loop.decode(prompt), settings, ignore_eos=True)
    seconds = time.perf_counter() - began
    print(
        f"  plain loop: {seconds:.1f} s for {plain.nfe} + {plain.verifier_calls} forwards, "
        f"{seconds / standard.seconds:.1f} times the standard search"
    )


def run_case(name: str, folder: Path) -> None:
    shape, arguments = CASES[name]
    print(f"{name} on {torch.cuda.get_device_name()}", flush=True)
    # The plain loop needs room for its own weights and logits.
    has_plain_loop = name == "llada" and torch.cuda.get_device_properties().total_memory > 60 << 30
    room = {"gpu_memory_utilization": 0.6} if has_plain_loop else {}
    standard = time_engine(start(shape, folder, **arguments | room), shape)
    if has_plain_loop:
        time_plain_loop(shape, folder, standard)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["llada"], help=f"any of {', '.join(CASES)}")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("No GPU was found.")
    for case in args.cases:
        in_new_process(run_case, case)
