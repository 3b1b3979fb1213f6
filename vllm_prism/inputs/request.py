"""What one row asks of an engine."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import msgspec

from vllm_prism.inputs.conversations import Message
from vllm_prism.serving.keys import PREFIX

if TYPE_CHECKING:
    from vllm import LLM, SamplingParams


@dataclass(frozen=True)
class RowRequest:
    """Plain values only, so that it can travel as JSON.

    Attributes:
        prompt: Messages, or text to send as it is.
        settings: Arguments of `PrismParams`, which rank above the run's.
        template_options: Arguments of `LLM.chat`.
        reference: The assistant's turn that ended the row's conversation, and is not in `prompt`.
    """

    prompt: str | list[Message]
    settings: dict[str, Any] = field(default_factory=dict)
    template_options: dict[str, Any] = field(default_factory=dict)
    reference: str | None = None

    def enqueue(self, llm: "LLM", params: "SamplingParams") -> str:
        """Returns the `request_id` that its output will have."""
        params = self.params_over(params)
        prompts: list[Any] = [self.prompt]
        if isinstance(self.prompt, str):
            ids = llm.enqueue(prompts, params, use_tqdm=False)
        else:
            ids = llm.enqueue_chat(prompts, params, use_tqdm=False, **self.template_options)
        # vLLM adds a suffix to a request's id, and leaves it off the output.
        return ids[0].partition("-")[0]

    def params_over(self, params: "SamplingParams") -> "SamplingParams":
        from vllm.sampling_params import StructuredOutputsParams

        if not self.settings:
            return params
        changes, keys = {}, dict(params.extra_args or {})
        for name, value in self.settings.items():
            keys.pop(PREFIX + name, None)
            if hasattr(params, name):
                changes[name] = value
            else:  # Plain `SamplingParams` take a search's settings as keys.
                keys[PREFIX + name] = value
        if grammar := changes.get("structured_outputs"):
            changes["structured_outputs"] = StructuredOutputsParams(**grammar)
        return msgspec.structs.replace(params, **changes, extra_args=keys)
