"""What is refused at start-up and offline, and what the plugin leaves alone."""

import copy
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import fields
from unittest import mock

import pytest
import torch
from vllm import LLM, SamplingParams
from vllm.engine.arg_utils import AsyncEngineArgs, EngineArgs
from vllm.entrypoints.common.cli_args import FrontendArgs, make_arg_parser
from vllm.sampling_params import BeamSearchParams, StructuredOutputsParams
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tests.helpers import GOLDEN
from tests.serving.servers import VLLM
from vllm_prism import DEMO_MODEL, PrismParams, report
from vllm_prism.serving.engine_flags import SPEED_HINTS, UNSUPPORTED, UNSUPPORTED_IN_SERVER

CHECKED_BY_VALUE = """profiler_config scheduler_reserve_full_isl
    block_size enable_prefix_caching max_num_batched_tokens override_generation_config"""
# These act before or around the scheduler and the runner, or ours read them.
HONOURED = """model model_weights served_model_name tokenizer.* hf_.* trust_remote_code download_dir
    .*revision .*safetensors.* (load|config)_format model_loader_extra_config ignore_patterns
    pt_load_map_location use_tqdm_on_load release_weight_page_cache
    dtype seed max_logprobs max_model_len generation_config additional_config
    .*quantization.* compilation_config optimization_level .*cudagraph_capture.* performance_mode attention_.*
    enforce_eager ir_op_priority kernel_config (moe|linear)_backend enable_flashinfer_autotune
    (tensor|data)_parallel_.* .*distributed_.* master_(addr|port) nnodes node_rank numa_bind.* device_ids
    .*dp_sync.* max_parallel_loading_workers disable_custom_all_reduce enable_shm_tensor_arena
    ray_workers_use_nsight worker_extension_cls _api_process_.* renderer_num_workers stream_interval
    gpu_memory_utilization kv_cache_memory_bytes num_gpu_blocks_override prefix_caching_hash_algo
    max_num_(seqs|queued_reqs|queued_tokens) scheduling_policy shutdown_timeout watchdog_config
    .*log_(stats|level|requests) logging_config aggregate_engine_logging show_hidden_metrics_for_version
    otlp_traces_endpoint collect_detailed_traces custom_histogram_buckets jit_monitor_.*
    fail_on_environ_validation structured_outputs_config reasoning_parser.*"""
# These tune parts that our models lack, and do nothing in vLLM for any model that lacks them.
FOR_OTHER_MODELS = """(.*_)?mm_.* .*media.* video_.* language_model_only encoder_cache_size .*mamba.*
    .*replayssm.* (gdn|kda)_.* engram_config sparse_indexer_topk_backend all2all_.* disable_sliding_window
    swa_bounded_replay disable_hybrid_kv_cache_manager"""
HONOURED_IN_SERVER = """host port uds root_path middleware api_key allow.* .*ssl_.* h11_.* .*_docs .*log.*
    .*chat_template.* response_role fingerprint_.* max_tokenize_tokens sse_keep_alive_interval
    enable_(prompt_tokens_details|per_request_metrics|server_load_tracking|force_include_usage)
    enable_(tokenizer_info_endpoint|request_id_headers) anthropic_disabled_thinking_effort
    .*supervisor.* endpoint_plugin_stop_timeout reasoning_effort_map return_tokens_as_token_ids
    enable_auto_tool_choice tool_(call_parser|parser_plugin|strict_level) exclude_tools_.*"""
FOR_OTHER_SERVERS = "trust_request_mm_kwargs mm_tensor_refs_config cohere_.* enable_flash_late_interaction"


def unclassed(arguments, *classes):
    patterns = [*UNSUPPORTED.values(), *SPEED_HINTS.values(), *" ".join(classes).split()]
    return [f.name for f in fields(arguments) if not any(re.fullmatch(p, f.name) for p in patterns)]


@pytest.fixture(scope="module")
def parser():
    return make_arg_parser(FlexibleArgumentParser())


@pytest.fixture
def configure(parser):
    def configure(model, flags=""):
        # vLLM writes into the parser's default objects.
        args = copy.deepcopy(parser.parse_args(["--model", str(model), *flags.split()]))
        return AsyncEngineArgs.from_cli_args(args).create_engine_config()

    return configure


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 1}
    config |= {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 512}
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(f"{DEMO_MODEL}/{name}", folder)
    return folder


def test_every_flag_of_vllms_is_classed():
    refused = [name for names in UNSUPPORTED_IN_SERVER.values() for name in names]
    assert unclassed(AsyncEngineArgs, CHECKED_BY_VALUE, HONOURED, FOR_OTHER_MODELS) == []
    assert unclassed(FrontendArgs, *refused, HONOURED_IN_SERVER, FOR_OTHER_SERVERS) == []


@pytest.mark.parametrize(
    "flags",
    [
        "--enable-lora",
        "--max-lora-rank 64",
        "--lora-modules a=b",
        "--pipeline-parallel-size 2",
        "--decode-context-parallel-size 2",
        "--kv-cache-dtype fp8",
        '--kv-transfer-config {"kv_connector":"NixlConnector","kv_role":"kv_both"}',
        "--cpu-offload-gb 1",
        "--enable-return-routed-experts",
        "--logits-processors a:B",
        "--logprobs-mode processed_logprobs",
        "--skip-tokenizer-init",
        "--enable-prompt-embeds",
        "--scheduler-cls a.B",
        "--enable-scale-out",
        "--grpc",
        "--grpc-port 50051",
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused_by_name(configure, flags):
    with pytest.raises(ValueError, match=f"{flags.split()[0].replace('--no-', '--')} .* can't be honoured"):
        configure(DEMO_MODEL, flags)


def test_each_speed_hint_that_cannot_apply_gets_one_line_and_changes_nothing(configure):
    hints = """--enable-expert-parallel,--async-scheduling,--enable-chunked-prefill,--enable-prefix-caching,
        --no-scheduler-reserve-full-isl,--block-size 16,--max-num-batched-tokens 512,--enable-mfu-metrics,
        --spec-method ngram,--spec-tokens 2""".split(",")  # noqa: SIM905
    with mock.patch("vllm_prism.serving.engine_flags.logger") as logger:
        config = configure(DEMO_MODEL, " ".join(hints))
    warned = sorted(call.args[1].split()[0] for call in logger.warning.call_args_list)
    assert warned == sorted(hint.split()[0].replace("--no-", "--") for hint in hints)
    scheduler, cache = config.scheduler_config, config.cache_config
    assert not (scheduler.enable_chunked_prefill or scheduler.async_scheduling or cache.enable_prefix_caching)
    assert (
        config.speculative_config is None
        and scheduler.max_num_batched_tokens >= config.model_config.max_model_len
    )


@pytest.mark.slow
def test_the_server_names_all_that_it_refuses_at_once_with_no_traceback():
    flags = [
        "--enable-lora",
        "--kv-cache-dtype",
        "fp8",
        "--prism-final-width",
        "0",
        "--host",
        "127.0.0.1",
        "--port",
        "0",
    ]
    done = subprocess.run([*VLLM, "serve", DEMO_MODEL, *flags], capture_output=True, text=True, timeout=200)
    assert done.returncode and "Traceback" not in done.stdout + done.stderr
    assert all(name in done.stderr for name in ("--enable-lora (", "--kv-cache-dtype (", "final_width: "))


@pytest.mark.parametrize("variable", ["VLLM_USE_RUST_FRONTEND", "VLLM_ENABLE_COHERE_API"])
def test_a_front_end_that_bypasses_ours_is_refused(configure, monkeypatch, variable):
    # An engine in this process freezes vLLM's view of the environment, so this sets the view itself.
    monkeypatch.setattr(f"vllm.envs.{variable}", True)
    with pytest.raises(ValueError, match=f"{variable} can't be honoured"):
        configure(DEMO_MODEL)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--prism-final-width 0", "final_width"),
        ("--prism-initial-width 2 --prism-final-width 4", "above initial_width"),
        ("--prism-initial-width 32 --prism-max-width 16", "max_width"),
        ("--prism-verifier external", "--prism-verifier-model"),
        ('--override-generation-config {"repetition_penalty":1.1}', "repetition_penalty"),
    ],
)
def test_settings_that_no_request_could_use_are_refused(configure, flags, expected):
    with pytest.raises(ValueError, match=expected):
        configure(DEMO_MODEL, flags)


def test_flags_that_ask_for_what_happens_anyway_pass(configure):
    flags = "--enforce-eager -O0 --no-enable-prefix-caching --no-enable-chunked-prefill --no-async-scheduling"
    config = configure(DEMO_MODEL, f"{flags} --runner generate --block-size 32 --scheduling-policy priority")

    assert config.scheduler_config.scheduler_cls.endswith("PrismScheduler")
    assert configure(GOLDEN / "llada2", "--enable-prefix-caching").cache_config.enable_prefix_caching


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU keeps vLLM's default")
@pytest.mark.parametrize(
    ("stated", "budget"),
    [({}, 4096), ({"max_num_batched_tokens": 8192}, 8192), ({"max_num_seqs": 5000}, 5024)],
)
def test_token_budget_on_a_cpu(stated, budget):
    config = EngineArgs(DEMO_MODEL, **stated).create_engine_config()
    assert config.scheduler_config.max_num_batched_tokens == budget


@pytest.mark.skipif(torch.cuda.is_available(), reason="for a machine with no GPU")
def test_options_for_a_gpu_are_refused_if_they_change_results_and_warned_of_if_not(configure):
    with pytest.raises(ValueError, match=r"quantization \(fp8\) needs a GPU"):
        configure(DEMO_MODEL, "--quantization fp8")
    for flags in (
        "--attention-backend FLASH_ATTN",
        "--max-cudagraph-capture-size 64",
        "-cc.cudagraph_mode=FULL",
        "",
    ):
        with mock.patch("vllm_prism.engine.compilation.logger") as logger:
            assert not configure(DEMO_MODEL, flags).compilation_config.mode
        assert logger.warning.called == bool(flags)


def test_one_set_of_arguments_can_make_two_configs():
    arguments = EngineArgs(DEMO_MODEL, sampler="prism")
    first, second = arguments.create_engine_config(), arguments.create_engine_config()
    assert first.additional_config == second.additional_config == {"prism": {"sampler": "prism"}}


def test_an_autoregressive_model_is_told_why_it_cannot_search(configure, llama):
    for start in (lambda: configure(llama, "--sampler prism"), lambda: LLM(str(llama), prism_final_width=2)):
        with pytest.raises(ValueError, match=r"LlamaForCausalLM is not one: .* no masks to fill"):
            start()


def test_the_plugin_changes_nothing_for_an_autoregressive_model(parser, llama):
    flags = ["--model", str(llama), "--enable-lora", "--tool-call-parser", "hermes", "--block-size", "16"]
    patched = AsyncEngineArgs.from_cli_args(parser.parse_args(flags))
    unpatched = AsyncEngineArgs.from_cli_args.__wrapped__(parser.parse_args(flags))

    assert repr(patched) == repr(unpatched)
    config = patched.create_model_config()
    assert repr(config) == repr(EngineArgs.create_model_config.__wrapped__(unpatched))
    assert (config.max_model_len, config.enforce_eager, patched.additional_config) == (2048, False, {})


@pytest.mark.slow
def test_llm_takes_our_keywords_with_no_import_of_ours():
    script = f"""
from vllm import LLM
llm = LLM({DEMO_MODEL!r}, sampler="prism", prism_final_width=3, kv_cache_memory_bytes=1 << 26)
(output,) = llm.generate("1 2")
from vllm_prism import report
print("widths", *(report(output).settings[name] for name in ("initial_width", "final_width")))
"""
    environment = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=environment, timeout=300
    )
    assert "widths 16 3" in done.stdout, done.stderr[-4000:]


@pytest.mark.parametrize("kind", [SamplingParams, PrismParams])
@pytest.mark.parametrize(
    ("mistake", "expected"),
    [
        ({"logprobs": 21}, "logprobs"),
        ({"prompt_logprobs": 1}, "prompt_logprobs"),
        ({"presence_penalty": 0.5}, "presence_penalty"),
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"repetition_penalty": 1.1}, "repetition_penalty"),
        ({"logit_bias": {5: float("nan")}}, "logit_bias"),
        ({"bad_words": ["pair"]}, "bad_words"),
        ({"allowed_token_ids": [5], "stop_token_ids": [5], "min_tokens": 1}, "allowed_token_ids"),
        ({"structured_outputs": StructuredOutputsParams(regex="a" * 100_001)}, "structured_outputs"),
        ({"n": 65}, "n: "),
        ({"max_tokens": 5000}, "the largest max_tokens that fits is"),
        ({"extra_args": {"prism_final_widht": 2}}, "did you mean prism_final_width"),
        ({"extra_args": {"final_width": 2}}, "prism_NAME"),
        ({"extra_args": {"prism": {"final_width": 2}}}, "prism_NAME"),
        ({"extra_args": {"prism_max_width": 2}}, "only the operator"),
        ({"extra_args": {"kv_transfer_params": {"remote": True}}}, "kv_transfer_params"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_offline_the_same_mistakes_raise_and_leave_nothing_queued(demo_llm, kind, mistake, expected):
    with pytest.raises(ValueError, match=expected):
        demo_llm.generate(["1 2", "3 4"], [PrismParams(n=2), kind(**mistake)], use_tqdm=False)
    assert not demo_llm.llm_engine.has_unfinished_requests()


def test_offline_extra_args_state_settings(demo_llm):
    params = SamplingParams(max_tokens=4, repetition_penalty=1.0, extra_args={"prism_initial_width": 3})
    (output,) = demo_llm.generate("1 2", params, use_tqdm=False)
    assert report(output).settings["initial_width"] == 3


def test_offline_beam_search_and_two_sets_of_params_are_refused(demo_llm):
    with pytest.raises(ValueError, match="beam_search"):
        demo_llm.beam_search([{"prompt": "1 2"}], BeamSearchParams(beam_width=2, max_tokens=4))
    with pytest.raises(TypeError, match="params"):
        demo_llm.generate("1 2", SamplingParams(), params=PrismParams())


@pytest.mark.parametrize("model", ["llada", "llada2"])
@pytest.mark.parametrize("max_tokens", [1, 27])
def test_rounding_up_to_a_block_never_overflows_the_context(engine, model, max_tokens):
    llm, prompt = engine(model, max_model_len=128), {"prompt_token_ids": [5] * 100}
    params = PrismParams(sampler="plain", block_length=32, max_tokens=max_tokens, ignore_eos=True)

    (output,) = llm.generate(prompt, params, use_tqdm=False)

    assert len(output.outputs[0].token_ids) == max_tokens
    params.max_tokens = 29
    with pytest.raises(ValueError, match="the largest max_tokens that fits is 28"):
        llm.generate(prompt, params, use_tqdm=False)
