"""What a request costs before its search starts is spent once."""

from types import SimpleNamespace
from unittest import mock

from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm_prism_patches.engine import _admit_before_starting

from tests.helpers import runner_of, scheduler_of
from vllm_prism import report
from vllm_prism.serving import resolution
from vllm_prism.serving.http_requests import PreparedRequest
from vllm_prism.verifiers.prompt import VerifierPrompt


def test_a_request_is_resolved_once_and_its_verifier_prompt_built_once(demo_llm):
    """It takes the server's three stages by hand, on an engine that this process can watch."""
    processor = demo_llm.input_processor
    request = CompletionRequest(prompt="Which two?", max_tokens=8, n=2, vllm_xargs={"prism_initial_width": 4})
    prompt = {"type": "token", "prompt_token_ids": demo_llm.get_tokenizer().encode(request.prompt)}
    front_end = SimpleNamespace(model_config=demo_llm.model_config, input_processor=processor)

    def generate(prompt, params, request_id):
        return demo_llm.generate({"prompt_token_ids": prompt["prompt_token_ids"]}, params, use_tqdm=False)

    with (
        mock.patch.object(resolution, "resolve", wraps=resolution.resolve) as resolve,
        mock.patch.object(VerifierPrompt, "build", wraps=VerifierPrompt.build) as build,
    ):
        params = PreparedRequest(request, processor.prism_admission, None).params_for(request)
        (output,) = _admit_before_starting(generate, front_end, (prompt, params, "0"), {})
    assert report(output, 1).verifier_calls == 4
    assert resolve.call_count == build.call_count == 1


def test_a_process_builds_one_vocabulary(demo_llm):
    front_end = demo_llm.input_processor.prism_admission.model
    assert front_end.vocabulary is scheduler_of(demo_llm)._model.vocabulary
    assert front_end.vocabulary is runner_of(demo_llm)._model_info.vocabulary
