"""What can be shown of the CUDA path without a GPU, and with one."""

import ast
import inspect
import os
import subprocess
import sys
import textwrap
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest
from vllm.config import CacheConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.worker.gpu_worker import Worker
from vllm.v1.worker.utils import request_memory

from benchmarks.dry_run.cases import misses
from benchmarks.dry_run.engine import Outcome
from tests.helpers import DEVICE, GOLDEN, copy_checkpoint, runner_of
from vllm_prism.engine.cpu import notice
from vllm_prism.engine.worker.worker import PrismWorker
from vllm_prism.plugin import fallback_platform

without_a_gpu = pytest.mark.skipif(DEVICE.type != "cpu", reason="for a machine with no GPU")


def run_python(*arguments, **variables):
    done = subprocess.run(
        [sys.executable, *arguments], env=os.environ | variables, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-4000:]
    return done.stdout


@without_a_gpu
@pytest.mark.slow
def test_kernels_under_tritons_interpreter():
    files = "tests/engine/test_sampler.py", "tests/engine/test_attention.py"
    assert "skipped" not in run_python(
        "-m", "pytest", "-q", "-m", "triton", *files, TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES=""
    )


@without_a_gpu
@pytest.mark.slow
def test_quantized_checkpoints_and_flags_on_a_pretended_gpu():
    assert "skipped" not in run_python("-m", "pytest", "-q", "tests/engine/on_a_pretended_gpu.py")


@without_a_gpu
@pytest.mark.slow
@pytest.mark.parametrize("card", ["h100", pytest.param("4090", marks=pytest.mark.exhaustive)])
def test_short_dry_run_meets_its_targets(card):
    assert run_python("-m", "benchmarks.dry_run", "--short", card).count(" 0 later") == 1


@pytest.mark.parametrize(
    ("step", "changes", "named"),
    [
        ({"launches": 121}, {}, "launches"),
        ({"Python calls": 2501}, {}, "Python calls"),
        ({"uploads": 3}, {}, "uploads"),
        ({"pageable uploads": 1}, {}, "pageable uploads"),
        ({}, {"compiled_later": ["_sample"]}, "_sample compiled late"),
        ({}, {"is_on_fast_path": False}, "the fast path failed"),
        ({}, {"num_cached_steps": 0}, "no step used the KV cache"),
    ],
)
def test_dry_run_names_each_miss(step, changes, named):
    assert misses(Outcome([Counter(step)], [], [], 0, 0, True, 0, 1)._replace(**changes)) == [named]


@pytest.mark.parametrize(
    ("free_gib", "stated", "expected_gib"), [(23.5, None, 22.08), (21, None, 20), (21, 0.5, 12)]
)
def test_a_card_that_is_partly_in_use_gives_what_is_free(free_gib, stated, expected_gib):
    def init_device(worker):
        worker.init_snapshot = SimpleNamespace(
            total_memory=24 * 2**30, free_memory=free_gib * 2**30, device_="cuda"
        )
        worker.requested_memory = request_memory(worker.init_snapshot, worker.cache_config)

    worker = object.__new__(PrismWorker)
    worker.cache_config = CacheConfig(gpu_memory_utilization=stated, enable_extensible_kv_cache=False)
    with mock.patch.object(Worker, "init_device", init_device):
        worker.init_device()
    assert worker.requested_memory / 2**30 == pytest.approx(expected_gib)
    assert worker.cache_config.gpu_memory_utilization == stated


@without_a_gpu
def test_running_on_the_cpu_is_said_and_said_loudly_for_a_large_model(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with mock.patch.object(notice.logger, "warning") as warning:
        EngineArgs(str(GOLDEN / "llada")).create_engine_config()
    assert "runs on the CPU" in warning.call_args.args[1]
    large = copy_checkpoint("llada", tmp_path, d_model=4096, n_layers=32, n_heads=32)
    with pytest.warns(UserWarning, match="runs on the CPU.*CUDA_VISIBLE_DEVICES is ''"):
        EngineArgs(str(large)).create_engine_config()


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
        and (
            method.name not in vars(PrismWorker)
            or f"super().{method.name}(" in inspect.getsource(PrismWorker)
        )
        and not any(word in method.name for word in UNREACHABLE)
        for node in ast.walk(method)
        if isinstance(node, ast.Attribute) and ast.unparse(node.value).endswith("model_runner")
    }
    assert {"profile_run", "model_memory_usage", "execute_model"} <= used
    assert {name for name in used - GUARDED if not hasattr(runner_of(engine("llada")), name)} == set()


def test_worker_overrides_only_methods_that_vllm_still_has():
    from vllm_prism.engine.cpu.worker import PrismCpuWorker

    for worker in (PrismWorker, PrismCpuWorker):
        own = [
            name for name, member in vars(worker).items() if inspect.isfunction(member) and "__" not in name
        ]
        assert {name for name in own if not hasattr(Worker, name)} <= {
            "verify",
            "useful_cache_bytes",
            "_full_step_bytes",
        }


def test_profile_covers_the_largest_step_and_spares_the_pool(engine):
    llm = engine("llada", max_model_len=128, max_num_batched_tokens=320)
    runner = runner_of(llm)
    pool = runner._memory.pool[1:64].fill_(1)
    with (
        mock.patch.object(runner.execution, "run", wraps=runner.execution.run) as spy,
        mock.patch.object(runner.vllm_config.cache_config, "kv_cache_memory_bytes", None),
    ):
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
