"""The names inside vLLM that we lean on. A failure here says which one moved."""

import inspect
import pkgutil

import pytest

ENTRYPOINTS = "vllm.entrypoints"
CHAT = f"{ENTRYPOINTS}.openai.chat_completion"
COMPLETION = f"{ENTRYPOINTS}.openai.completion"
RESPONSES = f"{ENTRYPOINTS}.openai.responses"
OUTPUTS = "vllm.v1.engine.output_processor"

# Each with the arguments that we take or pass by position, in order.
CALLABLES = {
    "vllm.engine.arg_utils:EngineArgs.__init__": "self model",
    "vllm.engine.arg_utils:AsyncEngineArgs.__init__": "self model",
    "vllm.engine.arg_utils:EngineArgs.add_cli_args": "parser",
    "vllm.engine.arg_utils:EngineArgs.from_cli_args": "args",
    "vllm.engine.arg_utils:EngineArgs.create_model_config": "self",
    "vllm.v1.engine.input_processor:InputProcessor.__init__": "self vllm_config",
    "vllm.v1.engine.input_processor:InputProcessor.process_inputs": "self request_id prompt params "
    "supported_tasks",
    f"{OUTPUTS}:RequestState.make_request_output": "self new_token_ids pooling_output finish_reason "
    "stop_reason kv_transfer_params",
    f"{OUTPUTS}:RequestState._new_completion_output": "self",
    "vllm.v1.engine.async_llm:AsyncLLM.__init__": "self",
    "vllm.v1.engine.async_llm:AsyncLLM.generate": "self prompt sampling_params request_id",
    f"{ENTRYPOINTS}.llm:LLM.generate": "self prompts sampling_params",
    f"{ENTRYPOINTS}.llm:LLM.chat": "self messages sampling_params",
    f"{ENTRYPOINTS}.llm:LLM.enqueue": "self prompts sampling_params",
    f"{ENTRYPOINTS}.llm:LLM.enqueue_chat": "self messages sampling_params",
    f"{ENTRYPOINTS}.llm:LLM.get_default_sampling_params": "self",
    "vllm.v1.engine.core_client:MPClient.start_engine_core_monitor": "self",
    f"{ENTRYPOINTS}.llm:LLM._run_engine": "self",
    "vllm.engine.arg_utils:EngineArgs._set_default_chunked_prefill_and_prefix_caching_args": "self "
    "model_config",
    "vllm.sampling_params:SamplingParams._validate_structured_outputs": "self model_config "
    "structured_outputs_config tokenizer",
    "vllm.v1.structured_output:StructuredOutputManager._get_backend": "self backend_name",
    "vllm.v1.structured_output:StructuredOutputManager._get_reasoner": "self request",
    "vllm.v1.structured_output:StructuredOutputManager.grammar_init": "self request",
    f"{CHAT}.serving:resolve_finish_reason": "engine_finish_reason",
    f"{CHAT}.stream_processor:resolve_finish_reason": "engine_finish_reason",
    f"{RESPONSES}.api_router:_convert_stream_to_sse_events": "generator",
    f"{RESPONSES}.serving:OpenAIServingResponses.responses_full_generator": "self request sampling_params "
    "result_generator context",
    "vllm.v1.engine.core:EngineCore.collective_rpc": "self method",
    "vllm.model_executor.model_loader.reload.inplace:reload_weights": "vllm_config model weights_iterator "
    "weights_path is_checkpoint_format",
    "vllm.v1.engine.core:EngineCoreProc.run_busy_loop": "self",
    "vllm.v1.executor.multiproc_executor:WorkerProc.worker_busy_loop": "self",
    "vllm.v1.engine.core:cleanup_dist_env_and_memory": "",
    f"{ENTRYPOINTS}.llm:LLM.beam_search": "self",
    f"{ENTRYPOINTS}.launchers.app:register_api_routers": "args app",
    f"{ENTRYPOINTS}.generate.base.serving:GenerateBaseServing._check_model": "self request",
    f"{CHAT}.protocol:ChatCompletionRequest.to_sampling_params": "self",
    f"{CHAT}.protocol:BatchChatCompletionRequest.to_chat_completion_request": "self messages",
    f"{COMPLETION}.protocol:CompletionRequest.to_sampling_params": "self",
    f"{ENTRYPOINTS}.anthropic.api_router:create_messages": "request raw_request",
    f"{ENTRYPOINTS}.anthropic.api_router:translate_error_response": "response",
    f"{ENTRYPOINTS}.serve:create_error_response": "message",
    f"{ENTRYPOINTS}.serve.utils.api_utils:validate_json_request": "raw_request",
    f"{ENTRYPOINTS}.serve.utils.sse_keep_alive:with_sse_keep_alive": "generator interval",
}

# What no signature shows: instance attributes, import order and how a value is passed on.
SOURCES = [
    (f"{ENTRYPOINTS}.llm", f"from {ENTRYPOINTS}.common.offline import"),
    (f"{ENTRYPOINTS}.launchers.app:build_app", "register_api_routers(args, app,"),
    (f"{ENTRYPOINTS}.generate.api_router", "args.anthropic_disabled_thinking_effort"),
    (f"{CHAT}.api_router", "sse_keep_alive_interval"),
    (f"{CHAT}.serving", "self.override_max_tokens ="),
    (f"{CHAT}.serving", "self._check_model(request)"),
    (f"{CHAT}.batch_serving", "self._check_model(request)"),
    (f"{COMPLETION}.serving", "self.override_max_tokens ="),
    (f"{COMPLETION}.serving", "self._check_model(request)"),
    (f"{COMPLETION}.protocol", 'cls.model_fields["max_tokens"].default'),
    (f"{OUTPUTS}:OutputProcessor.process_outputs", "finish_reason, stop_reason, kv_transfer_params, ec_"),
    ("vllm.v1.engine.async_llm", "self.input_processor ="),
    ("vllm.v1.engine.async_llm", "self.log_stats ="),
    ("vllm.v1.engine.parallel_sampling", "seed = seed + index"),
    ("vllm.v1.worker.gpu_worker:Worker._init_workspace_and_model_runner", "self._make_model_runner()"),
    ("vllm.v1.engine.core:EngineCore.__init__", "self.scheduler.ec_connector"),
    ("vllm.v1.core.block_pool:BlockPool.cache_full_blocks", "request.block_hashes"),
    ("vllm.model_executor.layers.linear:RowParallelLinear", "self.quant_method.apply, self, bias="),
    ("vllm.config.parallel", "_api_process_rank:"),
]


@pytest.mark.parametrize(("name", "arguments"), CALLABLES.items(), ids=CALLABLES)
def test_a_wrapped_or_private_callable_keeps_its_arguments(name, arguments):
    expected = arguments.split()
    assert list(inspect.signature(pkgutil.resolve_name(name)).parameters)[: len(expected)] == expected


@pytest.mark.parametrize(("name", "fragment"), SOURCES)
def test_vllms_source_still_does_what_we_assume(name, fragment):
    is_there = fragment in " ".join(inspect.getsource(pkgutil.resolve_name(name)).split())
    assert is_there, f"{name} no longer has {fragment!r}"


@pytest.mark.parametrize(
    "name",
    [
        f"{CHAT}.protocol:ChatCompletionRequest",
        f"{CHAT}.protocol:BatchChatCompletionRequest",
        f"{CHAT}.protocol:ChatCompletionResponseChoice",
        f"{CHAT}.protocol:ChatCompletionResponseStreamChoice",
        f"{COMPLETION}.protocol:CompletionRequest",
        f"{COMPLETION}.protocol:CompletionResponseChoice",
        f"{COMPLETION}.protocol:CompletionResponseStreamChoice",
    ],
)
def test_requests_and_choices_can_carry_a_field_of_ours(name):
    assert pkgutil.resolve_name(name).model_config["extra"] == "allow"
