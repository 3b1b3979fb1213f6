"""Starts the real engine on the stand-in device, and counts the work of a default search's steps."""

import functools
import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch._dynamo.utils import counters as dynamo_counters
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes

from benchmarks.dry_run import card as cards
from benchmarks.dry_run.device import Device

_WORKER_METHODS = """init_device load_model determine_available_memory initialize_from_config
    compile_or_warm_up_model execute_model"""


class Outcome(NamedTuple):
    steps: list[Counter[str]]
    compiled_at_start: list[str]
    compiled_later: list[str]
    cache_bytes: int
    peak_bytes: int
    is_on_fast_path: bool
    computed_tokens: int
    num_cached_steps: int


def pretend(card: cards.Card, bytes_in_use: int = 0) -> Device:
    """Once in a process, before vLLM is imported."""
    os.environ.update(
        VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_DISABLE_COMPILE_CACHE="1", VLLM_HOST_IP="127.0.0.1"
    )
    # Both would have vLLM build kernels with CUDA's own compiler, which is not part of this.
    os.environ.update(VLLM_USE_DEEP_GEMM="0", VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER="0")
    device = Device(card, bytes_in_use)
    device.install()
    cards.install(card)
    _adapt_vllm(device)
    _adapt_worker(device)
    return device


def run_search(
    device: Device, folder: Path, flags: list[str], prompt_length: int | None, max_tokens: int | None
) -> Outcome:
    """Start as `vllm serve` would. Inductor needs a real device, so Dynamo's pieces run as traced."""
    from vllm import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import make_arg_parser
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser
    from vllm.v1.engine.llm_engine import LLMEngine

    from benchmarks.invented import PROMPT_LENGTH, REPLY_LENGTH, invented_results
    from benchmarks.measure import random_prompt
    from vllm_prism import PrismParams, report

    args = make_arg_parser(FlexibleArgumentParser()).parse_args(
        ["--model", str(folder), "-cc.backend=eager", *flags]
    )
    config = AsyncEngineArgs.from_cli_args(args).create_engine_config(UsageContext.OPENAI_API_SERVER)
    engine = LLMEngine.from_vllm_config(config, disable_log_stats=True)
    runner = engine.model_executor.driver_worker.worker.model_runner
    run, random, at_start = runner.run, np.random.default_rng(0), device.compiled[:]

    layouts = []

    def run_and_invent(forward: Any, memory: Any) -> Any:
        layouts.append(forward.layout)
        output, results = run(forward, memory).cpu(), invented_results(forward, random)
        assert (output.shape, output.dtype) == (results.shape, torch.float32)
        return SimpleNamespace(cpu=lambda: SimpleNamespace(numpy=lambda: results))

    runner.run, num_traced = run_and_invent, dynamo_counters["stats"]["unique_graphs"]
    prompt = random_prompt(prompt_length or PROMPT_LENGTH, 0)
    engine.add_request(
        "0", {"prompt_token_ids": prompt}, PrismParams(seed=0, max_tokens=max_tokens or REPLY_LENGTH)
    )
    steps = []
    while engine.has_unfinished_requests():
        device.counts.clear()
        with device.counting_calls():
            outputs = engine.step()
        steps.append(device.counts.copy())
        for output in outputs:
            assert output.outputs[0].finish_reason != "error", output.outputs[0].stop_reason
    return Outcome(
        steps,
        at_start,
        device.compiled[len(at_start) :]
        + ["a Dynamo graph"] * (dynamo_counters["stats"]["unique_graphs"] - num_traced),
        runner._memory.pool.nbytes,
        device.peak_bytes,
        runner.execution.is_fast,
        report(output).computed_tokens,
        sum((layout.query_lengths < layout.key_lengths).any() for layout in layouts),
    )


def _within(context: Callable[[], Any], function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with context():
            return function(*args, **kwargs)

    return call


def _adapt_vllm(device: Device) -> None:
    from vllm.model_executor.model_loader import default_loader
    from vllm.model_executor.models import registry
    from vllm.v1.attention.backends import fa_utils  # noqa: F401
    from vllm.v1.worker import gpu_worker

    from benchmarks.dry_run.checkpoints import read_hollow_tensors
    from benchmarks.dry_run.parameters import keep_parameter_classes

    default_loader.safetensors_weights_iterator = read_hollow_tensors
    # vLLM would inspect the model in a new process, which has no pretended card.
    registry._run_in_subprocess = lambda function: function()
    set_up = gpu_worker.init_worker_distributed_environment
    gpu_worker.init_worker_distributed_environment = _within(_disable_current_modes, set_up)
    gpu_worker.set_random_seed = lambda seed: None
    for name, num_outputs in (("_vllm_fa3_C::fwd", 4), ("_vllm_fa2_C::varlen_fwd", 2)):
        torch.library.register_fake(name, functools.partial(_like_query, num_outputs))
    # vLLM's shape function for this one takes too few arguments.
    torch.library.register_fake("_moe_C::moe_wna16_marlin_gemm", _second_argument, allow_override=True)
    torch.ops._C.weak_ref_tensor = device.weak_ref

    keep_parameter_classes()


def _zeros_like(tensor: torch.Tensor) -> np.ndarray:
    return np.zeros(tensor.shape, str(tensor.dtype).removeprefix("torch."))


def _second_argument(inputs: torch.Tensor, output: torch.Tensor, *args: Any) -> torch.Tensor:
    return torch.empty_like(output)


def _like_query(count: int, query: torch.Tensor, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, ...]:
    return (torch.empty_like(query),) * count


def _adapt_worker(device: Device) -> None:
    from vllm_prism.engine.worker import probe
    from vllm_prism.engine.worker.worker import PrismWorker

    load_model = PrismWorker.load_model

    def load_plain_parameters(worker: Any, **kwargs: Any) -> None:
        # Some zero points are repacked by numpy.
        with mock.patch.object(FakeTensor, "numpy", _zeros_like, create=True):
            load_model(worker, **kwargs)
        # Their classes served only for loading, and Dynamo does not know the fake ones for tensors.
        for parameter in worker.get_model().parameters():
            parameter.__class__ = FakeTensor

    PrismWorker.load_model = load_plain_parameters
    for name in _WORKER_METHODS.split():
        setattr(PrismWorker, name, _within(device.active, getattr(PrismWorker, name)))
    # Both paths run the probe, but they have no values to compare.
    probe.check_results = lambda *args: None
