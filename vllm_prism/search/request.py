"""All that the front end settles for one prompt."""

from pydantic import BaseModel

from vllm_prism.config.settings import Settings
from vllm_prism.verifiers.prompt import Prompt


class SearchRequest(BaseModel, frozen=True):
    """`question` is the last user turn, and `prefill` the start that it gives the reply.

    All prompts and choices that were asked for together have one `call_id`, and one share of the engine.
    `layout` is the canvas's. With `is_verbatim`, the vote compares whole replies as they are.
    """

    call_id: str
    settings: Settings
    notes: list[str]
    question: str
    prefill: str
    verifier_prompt: Prompt | None
    layout: list[int] = []
    is_verbatim: bool = False
