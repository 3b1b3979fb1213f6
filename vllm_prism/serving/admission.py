"""Fits a resolved request to each of its prompts, or refuses it, before it costs any compute."""

import functools
import random
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from jinja2 import TemplateError
from vllm.config import VllmConfig

from vllm_prism.config.inheritance import resolve
from vllm_prism.config.notes import lowered_max_tokens, shortened_conversation
from vllm_prism.config.settings import (
    SettingError,
    Settings,
)
from vllm_prism.decoding.canvas import HOLE
from vllm_prism.decoding.model_info import ModelInfo
from vllm_prism.engine.transport import pack_request
from vllm_prism.search.request import SearchRequest
from vllm_prism.serving.conversation import Conversation
from vllm_prism.serving.resolution import ResolvedParams, Resolver
from vllm_prism.verifiers import verifier_for
from vllm_prism.verifiers.prompt import Prompt


class Admission(Resolver):
    """A request goes through `resolve`, and then each of its prompts through `admit`."""

    def __init__(self, vllm_config: VllmConfig) -> None:
        super().__init__(vllm_config)
        self._seeds = random.Random(
            f"{vllm_config.model_config.seed} {vllm_config.parallel_config._api_process_rank}"
        )

    def admit(
        self,
        params: ResolvedParams,
        prompt: Sequence[int],
        conversation: Conversation | None,
        chat_template: str | None,
    ) -> None:
        """Fit the settings to the prompt, and pack them into `params`, which is vLLM's copy for it.

        Args:
            conversation: That which the prompt was rendered from, if it was.
            chat_template: The engine's, if that is not the model's own.
        """
        if params.resolution is None:
            return
        settings, notes, stated, inherited, call_id, fixed, suffix, is_verbatim = params.resolution
        params.resolution = None
        conversation = conversation or self._read(prompt, chat_template)
        notes = [*notes, *self._check_masks(prompt, conversation.prefill)]
        if conversation.tool_names and conversation.tool_names[0] not in self.model.vocabulary.decode(prompt):
            notes.append("the chat template does not show tools, so the model was not told of them")
        if suffix:
            conversation = conversation.followed_by(suffix)
        prompt_length = len(prompt) + (len(fixed) if suffix else 0)
        room = self._room(settings, prompt_length)
        verifier_prompt, num_left_out = self._verifier_prompt(
            settings, conversation, min(room, settings.max_tokens)
        )
        if num_left_out:
            notes.append(shortened_conversation(num_left_out, len(conversation.turns)))
        if verifier_prompt:
            room = min(room, verifier_prompt.max_answer_tokens)
        if settings.max_tokens > room:
            if "max_tokens" in stated or room < 1:
                raise self._too_long(settings, prompt_length, room, is_verified=verifier_prompt is not None)
            # A family's preset may follow from the reply's length.
            settings, _ = resolve({**stated, "max_tokens": room}, inherited, self.model.conventions)
            notes.append(lowered_max_tokens(room))
        if settings.seed is None:
            # Small enough to survive a JSON reader that takes every number for a double.
            settings = settings.model_copy(update={"seed": self._seeds.getrandbits(53)})

        # vLLM's metrics and traces report this.
        params.max_tokens = settings.max_tokens
        request = SearchRequest(
            call_id=call_id,
            settings=settings,
            notes=notes + conversation.notes,
            question=conversation.question,
            prefill=conversation.prefill,
            verifier_prompt=verifier_prompt,
            is_verbatim=is_verbatim,
            layout=[HOLE] * settings.max_tokens + fixed if suffix else fixed,
        )
        pack_request(request, params)

    def _check_masks(self, prompt: Sequence[int], prefill: str) -> list[str]:
        """Returns notes for the report."""
        vocabulary = self.model.vocabulary
        if vocabulary.mask_id not in prompt:
            return []
        mask = vocabulary.spell([vocabulary.mask_id])
        if mask in prefill:
            raise SettingError(
                "messages",
                f"the start of the assistant's reply holds mask tokens ({mask}), which would stay unfilled; "
                "for a reply with holes, use the template setting",
            )
        return [f"the prompt's mask tokens ({mask}) were read, not filled"]

    def _read(self, prompt: Sequence[int], chat_template: str | None) -> Conversation:
        try:
            vocabulary = self._under(chat_template).vocabulary
        except SettingError:  # This prompt may have no use for the template.
            chat_template, vocabulary = None, self.model.vocabulary
        return replace(Conversation.from_prompt(prompt, vocabulary), chat_template=chat_template)

    def _under(self, chat_template: str | None) -> ModelInfo:
        if chat_template is None:
            return self.model
        try:
            return replace(self.model, vocabulary=self.model.vocabulary.with_template(chat_template))
        except (ValueError, TemplateError) as error:
            raise SettingError("chat_template", f"it can't frame a verifier's question: {error}") from None

    def _verifier_prompt(
        self, settings: Settings, conversation: Conversation, num_answer_tokens: int
    ) -> tuple[Prompt | None, int]:
        """With as many turns as leave room for the answer. Returns how many were left out, too."""
        if settings.initial_width == 1:
            return None, 0
        verifier, model = verifier_for(settings, self.model), self._under(conversation.chat_template)

        @functools.cache
        def prompt(num_left_out: int) -> Prompt | None:
            asked = conversation.transcript(num_left_out) if settings.question is None else settings.question
            return verifier.prompt(settings, model, asked, conversation.prefill)

        def fits(num_left_out: int) -> bool:
            own = prompt(num_left_out)
            return own is None or own.max_answer_tokens >= num_answer_tokens

        if settings.question is not None or fits(0):
            return prompt(0), 0
        num_left_out = bisect_left(range(conversation.num_earlier), True, key=fits)
        return prompt(num_left_out), num_left_out

    def _room(self, settings: Settings, prompt_length: int) -> int:
        """The largest `max_tokens` with which the canvas fits the context."""
        length = self.model.max_length
        family = self.model.conventions
        if (block := family.attention_block(settings.block_length)) and not family.aligns_to_reply:
            length -= length % block
        return length - prompt_length

    def _too_long(self, settings: Settings, prompt_length: int, room: int, is_verified: bool) -> SettingError:
        verified = ", with the verifier's prompt," if is_verified else ""
        advice = (
            f"the largest max_tokens that fits is {room}"
            if room > 0
            else "no answer fits; shorten the prompt"
        )
        if settings.template is not None and room > 0:
            advice = f"the longest template that fits has {room} tokens"
        return SettingError(
            "max_tokens" if settings.template is None else "template",
            f"a prompt of {prompt_length} tokens and an answer of {settings.max_tokens}{verified} "
            f"don't fit the context (max_model_len {self.model.max_length}); {advice}",
        )
