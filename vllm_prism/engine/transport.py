"""How a search's request and report travel in vLLM's messages, which have no fields for them."""

from typing import Any

from vllm import SamplingParams

from vllm_prism.search.report import SearchReport
from vllm_prism.search.request import SearchRequest

_KEY = "prism_search"


def pack_request(request: SearchRequest, params: SamplingParams) -> None:
    params.extra_args = {_KEY: request.model_dump()}
    # The real seed is among the settings. vLLM adds each choice's index to this one, and to nothing else.
    params.seed = 0


def unpack_request(params: SamplingParams | None) -> tuple[SearchRequest, int]:
    """The request, and which of its `n` choices this is."""
    if params is None or _KEY not in (packed := params.extra_args or {}):
        raise ValueError("The request bypassed vllm-prism's front end; is its prism_patches plugin enabled?")
    return SearchRequest.model_validate(packed[_KEY]), params.seed or 0


def pack_report(report: SearchReport) -> dict[str, Any]:
    """As `kv_transfer_params`, the one free-form field of an output that reaches the front end."""
    return {_KEY: report.to_dict()}


def unpack_report(kv_transfer_params: dict[str, Any] | None) -> dict[str, Any] | None:
    return kv_transfer_params.get(_KEY) if kv_transfer_params else None
