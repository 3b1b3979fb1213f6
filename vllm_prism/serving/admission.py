"""Turns a request into the settings of a search, or refuses it, before it costs any compute."""

import functools
import random
import uuid
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from typing import NamedTuple

import msgspec
from jinja2 import TemplateError
from vllm import SamplingParams
from vllm.config import VllmConfig

from vllm_prism.config.engine_options import operator_options
from vllm_prism.config.inheritance import Level, resolve
from vllm_prism.config.notes import lowered_max_tokens, shortened_conversation
from vllm_prism.config.settings import (
    MAX_QUESTION_CHARACTERS,
    MAX_STOP_CHARACTERS,
    SAMPLING_FIELDS,
    SettingError,
    Settings,
    checked_level,
)
from vllm_prism.decoding.canvas import HOLE
from vllm_prism.decoding.model_info import ModelInfo
from vllm_prism.engine.deployment import describe_model, read_levels
from vllm_prism.engine.transport import pack_request
from vllm_prism.search.request import SearchRequest
from vllm_prism.serving.conversation import Conversation
from vllm_prism.serving.infill import suffix_tokens, template_layout
from vllm_prism.serving.keys import settings_in_extra_args
from vllm_prism.serving.params import PrismParams
from vllm_prism.serving.refusals import check_unicode, is_neutral
from vllm_prism.verifiers import verifier_for, verifier_named
from vllm_prism.verifiers.judges.function import FunctionJudge
from vllm_prism.verifiers.prompt import Prompt

MAX_CHOICES = 64
# Each placeholder repeats a text that is tokenized before it can be measured.
MAX_PLACEHOLDERS = 8

# Fields of `SamplingParams` that work as they do for any model. All others must be left neutral.
_PASSED_ON = (
    "n",
    "logprobs",
    "flat_logprobs",
    "stop",
    "stop_token_ids",
    "ignore_eos",
    "detokenize",
    "skip_special_tokens",
    "spaces_between_special_tokens",
    "include_stop_str_in_output",
    "output_kind",
    "stream_interval",
    "skip_reading_prefix_cache",
)
_HANDLED = {
    *_PASSED_ON,
    *SAMPLING_FIELDS,
    "extra_args",
    "skip_clone",
    "output_text_buffer_length",
}
_NEUTRAL = {
    field.name: field.default
    for field in msgspec.structs.fields(SamplingParams)
    if field.name not in _HANDLED and not field.name.startswith("_")
}


class _Resolution(NamedTuple):
    """`fixed` is a template's layout, or a suffix's tokens."""

    settings: Settings
    notes: list[str]
    stated: Level
    inherited: list[Level]
    call_id: str
    fixed: list[int]
    suffix: str


class ResolvedParams(SamplingParams, kw_only=True):
    """The part of a request that vLLM acts on. It holds our settings until they are packed for the engine."""

    resolution: _Resolution | None = None


class Admission:
    """One per front end of an engine. A request goes through `resolve`, and each prompt through `admit`."""

    def __init__(self, vllm_config: VllmConfig) -> None:
        self.model = describe_model(vllm_config)
        self._levels = read_levels(vllm_config)
        self._max_width = operator_options(vllm_config).max_width
        vocab_size, limit = vllm_config.model_config.get_vocab_size(), vllm_config.model_config.max_logprobs
        self._max_logprobs = vocab_size if limit == -1 else min(limit, vocab_size)
        self._call_id: str | None = None
        self._seeds = random.Random(
            f"{vllm_config.model_config.seed} {vllm_config.parallel_config._api_process_rank}"
        )

    @contextmanager
    def one_call(self) -> Iterator[None]:
        """The requests that are resolved within this have one share of the engine between them."""
        self._call_id = uuid.uuid4().hex
        try:
            yield
        finally:
            self._call_id = None

    def resolve(self, params: SamplingParams, num_prompts: int = 1, suffix: str = "") -> ResolvedParams:
        """Fill in what is inherited, and check all that does not depend on a prompt."""
        if isinstance(params, ResolvedParams):
            return params
        for name, default in _NEUTRAL.items():
            if not is_neutral(getattr(params, name), default):
                raise SettingError(name, "vllm-prism can't honour this; leave it unset")
        if not (isinstance(params.n, int) and 1 <= params.n <= MAX_CHOICES):
            raise SettingError("n", f"must be a whole number from 1 to {MAX_CHOICES}")
        if isinstance(params, PrismParams):
            # A batch or an evaluation that is resumed goes on with the settings that it began with.
            stated, resumed = params.stated(), checked_level(params.inherited or {})
        else:
            stated, resumed = checked_level({name: getattr(params, name) for name in SAMPLING_FIELDS}), {}
        stated |= settings_in_extra_args(params.extra_args or {})
        inherited = [resumed, *self._levels]
        settings, notes = resolve(stated, inherited, self.model.conventions)
        if fixed := self._fixed_tokens(settings, params, suffix):
            # Fixed text that lies past a horizon would go unseen.
            stated = {"horizon": -1} | stated
            if settings.template is not None:
                if stated.get("max_tokens", len(fixed)) < len(fixed):
                    raise SettingError("max_tokens", f"the template has {len(fixed)} tokens")
                stated["max_tokens"] = len(fixed)
            settings, notes = resolve(stated, inherited, self.model.conventions)
        self._check(settings, params.n, num_prompts)
        self._check_verifier(settings, stated)

        resolved = ResolvedParams(
            **{name: copy(getattr(params, name)) for name in _PASSED_ON},
            max_tokens=settings.max_tokens,
            skip_clone=True,
            resolution=_Resolution(
                settings, notes, stated, inherited, self._call_id or uuid.uuid4().hex, fixed, suffix
            ),
        )
        if resolved.logprobs is not None and not 0 <= resolved.logprobs <= self._max_logprobs:
            raise SettingError(
                "logprobs", f"must be from 0 to this engine's max_logprobs, {self._max_logprobs}"
            )
        if max(map(len, resolved.stop or [""])) > MAX_STOP_CHARACTERS:
            raise SettingError("stop", f"a stop string may have at most {MAX_STOP_CHARACTERS:,} characters")
        check_unicode("stop", "".join(resolved.stop or ()))
        return resolved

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
        (settings, notes, stated, inherited, call_id, fixed, suffix), params.resolution = (
            params.resolution,
            None,
        )
        conversation = conversation or self._read(prompt, chat_template)
        notes = [*notes, *self._check_masks(prompt, conversation.prefill)]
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

        # vLLM's metrics and traces report these.
        params.max_tokens, params.temperature, params.top_p = (
            settings.max_tokens,
            settings.temperature,
            settings.top_p,
        )
        request = SearchRequest(
            call_id=call_id,
            settings=settings,
            notes=notes + conversation.notes,
            question=conversation.question,
            prefill=conversation.prefill,
            verifier_prompt=verifier_prompt,
            layout=[HOLE] * settings.max_tokens + fixed if suffix else fixed,
        )
        pack_request(request, params)

    def _fixed_tokens(self, settings: Settings, params: SamplingParams, suffix: str) -> list[int]:
        if settings.template is None:
            return suffix_tokens(suffix, self.model) if suffix else []
        if suffix:
            raise SettingError("suffix", "it can't go with a template; put it at the template's end")
        stop = [params.stop] if isinstance(params.stop, str) else params.stop
        return template_layout(settings.template, self.model, stop or (), params.stop_token_ids or ())

    def _check(self, settings: Settings, num_choices: int, num_prompts: int) -> None:
        if num_prompts * num_choices * settings.initial_width > self._max_width:
            prompts = f" times {num_prompts} prompts" if num_prompts > 1 else ""
            raise SettingError(
                "initial_width",
                f"initial_width ({settings.initial_width}) times n ({num_choices}){prompts} is above this "
                f"engine's max_width of {self._max_width} trajectories for one request",
            )
        num_questions, num_answers = map(settings.verifier_prompt.count, ("{question}", "{answer}"))
        if num_questions + num_answers > MAX_PLACEHOLDERS:
            raise SettingError("verifier_prompt", f"may hold at most {MAX_PLACEHOLDERS} placeholders")
        if num_questions * len(settings.question or "") > MAX_QUESTION_CHARACTERS:
            raise SettingError(
                "question", f"may fill at most {MAX_QUESTION_CHARACTERS} characters of a template"
            )
        if num_choices > 1 and settings.temperature == 0:
            raise SettingError("n", "must be 1 for one trajectory at temperature 0, which has one outcome")

    def _check_verifier(self, settings: Settings, stated: Level) -> None:
        verifier = verifier_named(settings.verifier, self.model)
        if reason := verifier.unavailable(settings, self.model):
            raise SettingError("verifier", reason)
        for name in stated.keys() & verifier.refused_settings:
            raise SettingError(name, "this engine's external verifier has no use for it")
        if settings.verifier_data is not None and not isinstance(self.model.external, FunctionJudge):
            raise SettingError("verifier_data", "it needs an engine started with --prism-verifier-fn")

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
        if block := self.model.conventions.attention_block(settings.block_length):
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
