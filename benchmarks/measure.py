"""Times an engine in this process, and counts the work that it did."""

import functools
import os
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from benchmarks.checkpoints import Shape
from vllm_prism.engine.cpu.products import has_products
from vllm_prism.launch import start_engine

# Fixed work: one token a step and no early end, on the window of PRISM's authors.
STANDARD_SEARCH = {
    "preset": "paper",
    "max_tokens": 256,
    "commit_threshold": 1,
    "window": (0.4, 0.9),
    "prune_interval": 4,
    "refresh_below": 0,
    "ignore_eos": True,
}
STANDARD_PROMPT_LENGTH = 128


@dataclass
class Measurement:
    """`host_seconds` is the scheduler, the searches and planning each step's attention for a GPU."""

    seconds: float = 0
    host_seconds: float = 0
    layouts: list[Any] = field(default_factory=list)
    results: list[torch.Tensor] = field(default_factory=list)
    reports: list[Any] = field(default_factory=list)

    @property
    def num_rows(self) -> int:
        return sum(len(layout.key_lengths) for layout in self.layouts)

    def flops(self, shape: Shape) -> float:
        """Of the matrix products that the steps need, those of attention included. Padding does not count."""
        width = shape.heads * shape.head_size
        projections = 2 * shape.hidden * (width + 2 * shape.kv_width)
        rest = 2 * shape.hidden * (width + 3 * shape.active_mlp)
        total = 0
        for layout in self.layouts:
            visible = (
                layout.key_lengths.repeat(layout.query_lengths) if layout.visible is None else layout.visible
            )
            by_token = rest + 4 * width * visible.astype(np.int64)
            total += shape.layers * projections * len(by_token) + (shape.layers - 1) * int(by_token.sum())
            total += int((by_token[layout.reads] + 2 * shape.hidden * shape.vocab).sum())
        return total


# An engine that shuts down takes the process groups of all others with it, so each is kept.
@functools.cache
def engine_here(model: Path | str, **arguments: Any) -> Any:
    with mock.patch.dict(os.environ, VLLM_ENABLE_V1_MULTIPROCESSING="0"):
        return start_engine(str(model), **arguments)


def in_new_process(case: Callable[..., None], *args: Any, threads: int = 1) -> None:
    """Run `case(*args, scratch_folder)`, so that no case inherits another's heap or kernel caches."""
    process = ProcessPoolExecutor(1, get_context("spawn"), torch.set_num_threads, (threads,))
    with process, tempfile.TemporaryDirectory() as scratch:
        process.submit(case, *args, Path(scratch)).result()


def random_prompt(length: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(8, 4096), k=length)


@contextmanager
def measuring(replay: Measurement | None = None, is_invented: bool = False) -> Iterator[Measurement]:
    """To `replay` an earlier run of the same work is to take each forward's result from it. The host's
    data then stays in the processor's cache, as it does when a GPU runs the forwards. With `is_invented`,
    the forwards run, and the search is given the predictions of `invented.py` in place of theirs.
    """
    from benchmarks.invented import invented_results
    from vllm_prism.engine.core.scheduler import PrismScheduler
    from vllm_prism.engine.worker.runner import PrismModelRunner

    result, run_forward = Measurement(), PrismModelRunner.run
    invention = np.random.default_rng(0) if is_invented else None

    def run(runner: Any, forward: Any, memory: Any) -> torch.Tensor:
        if not memory.pool.is_cuda:
            timed(_plan_as_for_a_gpu)(forward.layout, memory)
        results = replay.results[len(result.results)] if replay else run_forward(runner, forward, memory)
        if invention is not None:
            # They are invented while the GPU works.
            invented = torch.from_numpy(invented_results(forward, invention))
            results.cpu()
            results = invented
        result.results.append(results)
        return results

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any) -> Any:
            start = time.perf_counter()
            value = method(*args)
            result.host_seconds += time.perf_counter() - start
            if forward := getattr(value, "forward", None):
                result.layouts.append(forward.layout)
            return value

        return wrapper

    with ExitStack() as stack:
        for name in ("add_request", "schedule", "update_from_output"):
            stack.enter_context(mock.patch.object(PrismScheduler, name, timed(getattr(PrismScheduler, name))))
        stack.enter_context(mock.patch.object(PrismModelRunner, "run", run))
        start = time.perf_counter()
        yield result
        result.seconds = time.perf_counter() - start


def _plan_as_for_a_gpu(layout: Any, memory: Any) -> None:
    from vllm_prism.engine.attention.kernel_attention import LaunchShape, Sequences, plan_launch

    sequences = Sequences.of(layout)
    shape = LaunchShape(len(layout.places), len(sequences.key_lengths) + 1, 0, layout.page_table.shape[1])
    plan_launch(memory, layout, sequences, shape)


def run_default_searches(llm: Any, count: int = 1, **changes: Any) -> Measurement:
    """`count` searches with the defaults that users get, on invented predictions."""
    from benchmarks.invented import PROMPT_LENGTH, REPLY_LENGTH
    from vllm_prism import PrismParams

    llm.reset_prefix_cache()
    prompts = [{"prompt_token_ids": random_prompt(PROMPT_LENGTH, seed)} for seed in range(count)]
    with measuring(is_invented=True) as result:
        llm.generate(prompts, PrismParams(seed=0, max_tokens=REPLY_LENGTH, **changes), use_tqdm=False)
    return result


def run_searches(
    llm: Any,
    count: int = 1,
    prompt_length: int = STANDARD_PROMPT_LENGTH,
    replay: Measurement | None = None,
    **changes: Any,
) -> Measurement:
    """`count` standard searches at once, with these changes to their settings."""
    from vllm_prism import PrismParams, report

    llm.reset_prefix_cache()
    prompts = [{"prompt_token_ids": random_prompt(prompt_length, seed)} for seed in range(count)]
    params = [PrismParams(seed=seed, **STANDARD_SEARCH | changes) for seed in range(count)]
    with measuring(replay) as result:
        result.reports = [report(output) for output in llm.generate(prompts, params, use_tqdm=False)]
    return result


def matmul_rate(device: str = "cpu") -> float:
    """The best FLOP/s of torch's matrix product, over a few sizes; in bfloat16 if the device has it."""
    has_bfloat16 = device != "cpu" or has_products(torch.bfloat16)
    rates = []
    for size in (512, 1024, 2048) if device == "cpu" else (4096, 8192):
        first, second = torch.randn(2, size, size, device=device).to(
            torch.bfloat16 if has_bfloat16 else torch.float32
        )
        for _ in range(8):
            start = time.perf_counter()
            torch.nn.functional.linear(first, second)[0, 0].item()
            rates.append(2 * size**3 / (time.perf_counter() - start))
    return max(rates)
