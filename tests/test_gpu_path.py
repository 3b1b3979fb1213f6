"""What can be shown of the CUDA path without a GPU, and with one."""

import ast
import inspect
import os
import subprocess
import sys
import textwrap
from collections import Counter
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm.config import set_current_vllm_config
from vllm.v1.worker.gpu_worker import Worker
from vllm_prism.compute.logits import LogitReducer

from tests.helpers import ask, runner_of
from vllm_prism.engine.runner import PrismModelRunner
from vllm_prism.engine.worker import PrismWorker
from vllm_prism.models.decoder import DiffusionDecoder
from vllm_prism.plugin import fallback_platform

KERNEL_CHECK = """
import functools, torch
from vllm.v1.attention.ops.triton_unified_attention import unified_attention
from tests.reference.kernels import attention_error
from vllm_prism.compute.attention import KernelAttention

build = functools.partial(KernelAttention, kernel=unified_attention)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
cases = [(torch.float32, 0, (2, 2, 32), 1e-4), (torch.float32, 12, (4, 2, 16), 1e-4)]
cases += [(torch.float16, 32, (7, 1, 32), 5e-3)]
if device.type == "cuda":
    # The interpreter has no bfloat16.
    cases += [(torch.bfloat16, 0, (28, 4, 128), 4e-2)]
for dtype, causal_block, heads, tolerance in cases:
    error = attention_error(build, device, dtype, causal_block, heads)
    assert error < tolerance, (dtype, causal_block, heads, error)
"""


def test_kernel_equals_sdpa():
    interpreter = {} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(
        [sys.executable, "-c", KERNEL_CHECK],
        env=os.environ | interpreter | {"TRITON_F32_DEFAULT": "ieee"},
        check=True,
        timeout=600,
    )


class OnDeviceOnly(TorchDispatchMode):
    """Counts operations, and fails one that mixes in a CPU tensor. A meta tensor can't be read back."""

    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        tensors = [
            leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor) and leaf.dim()
        ]
        if operation not in (
            torch.ops.aten._to_copy.default,
            torch.ops.aten.to.device,
            torch.ops.aten.to.dtype_layout,
            torch.ops.aten.lift_fresh.default,
        ):
            assert all(tensor.is_meta for tensor in tensors), f"{operation} got a CPU tensor"
        self.calls[operation] += 1
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("family", ["llada", "dream"])
def test_runner_on_another_device_never_waits_or_loops_over_rows(engine, family):
    llm = engine(family)
    with mock.patch.object(runner_of(llm), "run", wraps=runner_of(llm).run) as spy:
        for width in (3, 12):
            ask(
                llm,
                "Hi",
                initial_width=width,
                final_width=2,
                block_length=8,
                max_tokens=16,
                refresh_below=0,
                top_p=0.9,
                seed=0,
            )
    forwards = [call.args[0] for call in spy.call_args_list]
    assert any(forward.layout.copies.size for forward in forwards)

    config, meta = llm.llm_engine.vllm_config, torch.device("meta")
    runner = PrismModelRunner(config, meta)
    with (
        set_current_vllm_config(config),
        meta,
        mock.patch.dict("vllm.model_executor.layers.rotary_embedding._ROPE_DICT", clear=True),
        # vLLM's own layers, as on a GPU, in place of our CPU ones.
        mock.patch.dict("vllm.model_executor.custom_op.op_registry_oot", clear=True),
    ):
        runner.model = DiffusionDecoder(vllm_config=config)
    runner._reduce = LogitReducer(320, [281], [257], [258], meta)
    memory, num_calls = runner._allocate(num_pages=1024), {}
    for forward in forwards:
        with (
            mock.patch("vllm.v1.attention.ops.triton_unified_attention.unified_attention") as kernel,
            torch.inference_mode(),
            OnDeviceOnly() as mode,
        ):
            assert runner.run(forward, memory).is_meta
        assert kernel.call_count == config.model_config.hf_config.num_hidden_layers
        assert all(
            value.is_meta for value in kernel.call_args.kwargs.values() if isinstance(value, torch.Tensor)
        )
        kind = bool(forward.layout.copies.size), bool(forward.draws.reads.size)
        num_calls.setdefault(kind, set()).add(mode.calls.total())
    assert len({len(forward.layout.key_lengths) for forward in forwards}) > 3
    assert all(len(counts) == 1 for counts in num_calls.values()), (
        "the number of launches depends on the rows"
    )


# Methods of vLLM's worker that only options refused at start-up can reach.
UNREACHABLE = (
    *(
        "sleep",
        "wake_up",
        "discard",
        "lora",
        "weight",
        "extend_kv_cache",
        "poll_kv_transfers",
        "take_draft_token_ids",
    ),
    *("sample_tokens", "cudagraph_capture", "_compile_or_warm_up_model", "get_encoder_timing_stats"),
)
# Members that reachable methods use only behind such an option.
GUARDED = {"extensible_kv_cache", "_init_kv_zero_meta", "pool"}


def test_runner_has_every_member_that_the_inherited_worker_uses(engine):
    (worker,) = ast.parse(textwrap.dedent(inspect.getsource(Worker))).body
    used = {
        node.attr
        for method in worker.body
        if isinstance(method, ast.FunctionDef)
        and method.name not in vars(PrismWorker)
        and not any(word in method.name for word in UNREACHABLE)
        for node in ast.walk(method)
        if isinstance(node, ast.Attribute) and ast.unparse(node.value).endswith("model_runner")
    }
    assert {"profile_run", "model_memory_usage", "execute_model"} <= used
    assert {name for name in used - GUARDED if not hasattr(runner_of(engine("llada")), name)} == set()


def test_worker_overrides_only_methods_that_vllm_still_has():
    from vllm_prism.engine.cpu.worker import PrismCpuWorker

    for worker in (PrismWorker, PrismCpuWorker):
        own = [name for name, member in vars(worker).items() if inspect.isfunction(member)]
        assert {name for name in own if not hasattr(Worker, name)} <= {"verify"}


def test_profile_covers_the_largest_step_and_spares_the_pool(engine):
    llm = engine("llada", max_model_len=128, max_num_batched_tokens=320)
    runner = runner_of(llm)
    pool = runner._memory.keys[: runner._memory.num_layers * runner._memory.num_pages][:64].fill_(1)
    with mock.patch.object(runner, "run", wraps=runner.run) as spy:
        runner.profile_run(randomize_inputs=False)
    forward = spy.call_args.args[0]
    assert len(forward.tokens) == len(forward.layout.reads) == 320 and forward.layout.key_lengths.max() == 128
    assert (pool == 1).all()
    assert llm.collective_rpc("probe_forward") == [None]


def test_cpu_fallback_stands_down_for_any_other_platform():
    def broken():
        raise RuntimeError

    with mock.patch.dict(
        "vllm.platforms.builtin_platform_plugins", {"tpu": broken, "cuda": lambda: None}, clear=True
    ):
        assert fallback_platform().endswith("FallbackPlatform")
        other = mock.Mock(load=lambda: lambda: "another.Platform")
        with mock.patch("vllm_prism.engine.cpu.detection.plugins_to_load", return_value=[other]):
            assert fallback_platform() is None
    with mock.patch.dict(
        "vllm.platforms.builtin_platform_plugins", cuda=lambda: "vllm.platforms.cuda.CudaPlatform"
    ):
        assert fallback_platform() is None
