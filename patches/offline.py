"""`LLM`: the `params` argument, our defaults when there are none, and a clean state after Ctrl-C."""

import functools
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from types import ModuleType
from typing import Any

import wrapt

from vllm_prism.engine.config import is_ours


def patch(module: ModuleType) -> None:
    for method in ("generate", "chat", "enqueue", "enqueue_chat"):
        wrapt.wrap_function_wrapper(module.LLM, method, _accept_params)
        wrapt.wrap_function_wrapper(module.LLM, method, _as_one_call)
        wrapt.wrap_function_wrapper(module.LLM, method, _drop_requests_on_error)
    # Its outputs so far are lost with it, so the rest of what was enqueued would come back with gaps.
    wrapt.wrap_function_wrapper(
        module.LLM, "_run_engine", functools.partial(_drop_requests_on_error, drop_all=True)
    )
    wrapt.wrap_function_wrapper(module.LLM, "generate", _warn_of_raw_text)
    wrapt.wrap_function_wrapper(module.LLM, "get_default_sampling_params", _default_params)
    wrapt.wrap_function_wrapper(module.LLM, "beam_search", _refuse_beam_search)


def _accept_params(method: Callable[..., Any], llm: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if "params" in kwargs:
        if "sampling_params" in kwargs or len(args) > 1:
            raise TypeError("params is another name for sampling_params; pass one of them")
        kwargs = {"sampling_params" if name == "params" else name: value for name, value in kwargs.items()}
    return method(*args, **kwargs)


def _as_one_call(method: Callable[..., Any], llm: Any, args: Any, kwargs: Any) -> Any:
    admission = llm.input_processor.prism_admission
    with admission.one_call() if admission else nullcontext():
        return method(*args, **kwargs)


def _drop_requests_on_error(
    method: Callable[..., Any], llm: Any, args: Any, kwargs: Any, drop_all: bool = False
) -> Any:
    """vLLM leaves an interrupted call's requests in the engine, and returns their outputs from the next."""
    front_end = llm.llm_engine.output_processor
    num_kept = 0 if drop_all else len(front_end.request_states)
    try:
        return method(*args, **kwargs)
    except BaseException:
        if is_ours(llm.model_config):
            # Not `abort_request`, which trips over a request that is half entered in these tables.
            dropped = list(front_end.request_states)[num_kept:]
            for state in map(front_end.request_states.pop, dropped):
                front_end.external_req_ids.pop(state.external_req_id, None)
                front_end.parent_requests.pop(state.parent_req and state.parent_req.request_id, None)
            llm.llm_engine.engine_core.abort_requests(dropped)
        raise


def _warn_of_raw_text(generate: Callable[..., Any], llm: Any, args: Any, kwargs: Any) -> Any:
    admission = llm.input_processor.prism_admission
    prompts = args[0] if args else kwargs.get("prompts")
    first = prompts[0] if isinstance(prompts, list | tuple) and prompts else prompts
    text = first.get("prompt") if isinstance(first, dict) else first
    is_due = admission is not None and not hasattr(llm, "prism_has_warned")
    if is_due and isinstance(text, str) and admission.model.vocabulary.lacks_chat_markup(text):
        llm.prism_has_warned = True
        warnings.warn(
            "LLM.generate sends text as it is, without this model's chat template, and an Instruct model "
            "then writes rubbish. To ask it a question, use LLM.chat.",
            stacklevel=2,
        )
    return generate(*args, **kwargs)


def _default_params(default: Callable[..., Any], llm: Any, args: Any, kwargs: Any) -> Any:
    from vllm_prism import PrismParams

    return PrismParams(sampler=None) if is_ours(llm.model_config) else default(*args, **kwargs)


def _refuse_beam_search(search: Callable[..., Any], llm: Any, args: Any, kwargs: Any) -> Any:
    if is_ours(llm.model_config):
        raise ValueError("beam_search is not supported by vllm-prism; use generate with PrismParams")
    return search(*args, **kwargs)
