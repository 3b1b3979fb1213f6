"""Turns a request into the settings of a search, or refuses it, before it costs any compute."""

import random
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec
from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError

from vllm_prism.engine.deployment import describe_model, operator_options, read_levels
from vllm_prism.engine.messages import RESOLVED_KEY
from vllm_prism.engine.sequence_group import worst_case_pages
from vllm_prism.search.canvas import Canvas
from vllm_prism.search.inheritance import Level, resolve
from vllm_prism.search.notes import dropped_cache, lowered_max_tokens
from vllm_prism.search.scorer import Scorer
from vllm_prism.search.settings import (
    MAX_QUESTION_CHARACTERS,
    SAMPLING_FIELDS,
    SettingError,
    Settings,
    checked_level,
)
from vllm_prism.serving.keys import settings_in_extra_args
from vllm_prism.serving.params import PrismParams

MAX_CHOICES = 64
# Each placeholder repeats a text that is tokenized before it can be measured.
MAX_PLACEHOLDERS = 8

# Fields of `SamplingParams` that work as they do for any model. All others must be left neutral.
_PASSED_ON = (
    "n",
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
    "flat_logprobs",
}
_NEUTRAL = {
    field.name: field.default
    for field in msgspec.structs.fields(SamplingParams)
    if field.name not in _HANDLED and not field.name.startswith("_")
}
_SURROGATE = re.compile("[\ud800-\udfff]")


class RequestRefused(VLLMValidationError, ValueError):
    """A 400 over HTTP, and a ValueError in Python."""

    @classmethod
    def of(cls, error: SettingError) -> "RequestRefused":
        # A key can hold half of a surrogate pair, which a reply could not be encoded with.
        message, name = (text.encode(errors="backslashreplace").decode() for text in (str(error), error.name))
        return cls(message, parameter=name)


@contextmanager
def refusing() -> Iterator[None]:
    try:
        yield
    except SettingError as error:
        raise RequestRefused.of(error) from None


def check_unicode(name: str, text: str) -> None:
    """JSON can hold half of a surrogate pair, but a message to the engine can't."""
    if _SURROGATE.search(text):
        raise SettingError(name, "must be valid Unicode")


def is_neutral(value: Any, default: Any) -> bool:
    """Whether a field asks for nothing, so that leaving it out changes nothing."""
    if isinstance(value, str | list | dict):
        return not value or value == default
    return value is None or value is False or (isinstance(value, int | float) and value == default)


class Intake:
    """One per front end of an engine."""

    def __init__(self, vllm_config: VllmConfig) -> None:
        self._config = vllm_config
        self.model = describe_model(vllm_config)
        self._levels = read_levels(vllm_config)
        self._max_width = operator_options(vllm_config).max_width
        self._seeds = random.Random(
            f"{vllm_config.model_config.seed} {vllm_config.parallel_config._api_process_rank}"
        )

    def split(self, params: SamplingParams) -> tuple[SamplingParams, list[Level]]:
        """The part of `params` for vLLM to check and act on, and the levels that settle the rest."""
        for name, default in _NEUTRAL.items():
            if not is_neutral(getattr(params, name), default):
                raise SettingError(name, "vllm-prism can't honour this; leave it unset")
        if isinstance(params, PrismParams):
            stated, inherited = params.stated(), checked_level(params.inherited or {})
        else:
            stated, inherited = checked_level({name: getattr(params, name) for name in SAMPLING_FIELDS}), {}
        if not (isinstance(params.n, int) and 1 <= params.n <= MAX_CHOICES):
            raise SettingError("n", f"must be a whole number from 1 to {MAX_CHOICES}")
        # vLLM adds each choice's index to the seed, which is how the scheduler learns that index.
        plain = SamplingParams(**{name: getattr(params, name) for name in _PASSED_ON}, seed=0, max_tokens=1)
        check_unicode("stop", "".join(plain.stop or ()))
        return plain, [stated | settings_in_extra_args(params.extra_args or {}), inherited, *self._levels]

    def preview(self, params: SamplingParams, num_prompts: int) -> Settings:
        """The settings of a request with this many prompts, checked as far as they can be without them."""
        plain, (stated, *inherited) = self.split(params)
        settings, _ = resolve(stated, inherited, self.model.conventions)
        self._check(settings, plain.n, num_prompts)
        return settings

    def settle(self, params: SamplingParams, levels: Sequence[Level], prompt: Sequence[int]) -> None:
        """Resolve the settings for this prompt, and write them into `params` for the scheduler."""
        stated, *inherited = levels
        settings, notes = resolve(stated, inherited, self.model.conventions)
        self._check(settings, params.n)
        notes += self._check_masks(prompt)
        room = self._room(settings, prompt)
        if settings.max_tokens > room:
            if "max_tokens" in stated or room < 1:
                raise SettingError("max_tokens", self._too_long(settings, len(prompt), room))
            settings, _ = resolve({**stated, "max_tokens": room}, inherited, self.model.conventions)
            notes.append(lowered_max_tokens(room))

        values = settings.model_dump()
        if settings.seed is None:
            # Small enough to survive a JSON reader that takes every number for a double.
            values["seed"] = self._seeds.getrandbits(53)
        if not self._fits_pool(settings, len(prompt)):
            values["cache"] = "exact"
            notes.append(dropped_cache(settings.cache))
        params.max_tokens, params.temperature, params.top_p = (
            settings.max_tokens,
            settings.temperature,
            settings.top_p,
        )
        params.extra_args = {RESOLVED_KEY: {"settings": values, "notes": notes}}

    def _check(self, settings: Settings, num_choices: int, num_prompts: int = 1) -> None:
        if num_prompts * num_choices * settings.initial_width > self._max_width:
            prompts = f" times {num_prompts} prompts" if num_prompts > 1 else ""
            raise SettingError(
                "initial_width",
                f"initial_width ({settings.initial_width}) times n ({num_choices}){prompts} is above this "
                f"engine's max_width of {self._max_width} trajectories for one request",
            )
        if sum(map(settings.verifier_prompt.count, ("{question}", "{answer}"))) > MAX_PLACEHOLDERS:
            raise SettingError("verifier_prompt", f"may hold at most {MAX_PLACEHOLDERS} placeholders")
        if (
            settings.verifier_prompt.count("{question}") * len(settings.question or "")
            > MAX_QUESTION_CHARACTERS
        ):
            raise SettingError(
                "question", f"may fill at most {MAX_QUESTION_CHARACTERS} characters of a template"
            )
        if num_choices > 1 and settings.temperature == 0:
            raise SettingError("n", "must be 1 for one trajectory at temperature 0, which has one outcome")
        if settings.verifier == "external" and self.model.external is None:
            raise SettingError("verifier", "external needs an engine started with --prism-verifier-model")
        vocabulary = self.model.vocabulary
        if (
            settings.verifier == "self"
            and settings.initial_width > 1
            and not (vocabulary.yes_ids and vocabulary.no_ids)
        ):
            raise SettingError("verifier", "this model has no single token for Yes or for No; use confidence")

    def _check_masks(self, prompt: Sequence[int]) -> list[str]:
        """Returns notes for the report."""
        vocabulary = self.model.vocabulary
        if vocabulary.mask_id not in prompt:
            return []
        mask = vocabulary.spell([vocabulary.mask_id])
        if mask in vocabulary.split_prompt(prompt)[1]:
            raise SettingError(
                "messages",
                f"the start of the assistant's reply holds mask tokens ({mask}), which would stay unfilled; "
                "vllm-prism writes only after the end of a prompt",
            )
        return [f"the prompt's mask tokens ({mask}) were read, not filled"]

    def _room(self, settings: Settings, prompt: Sequence[int]) -> int:
        """The largest `max_tokens` with which the canvas, and the verifier's prompt, fit the context."""
        model = self.model
        last_block = model.max_length % (model.conventions.attention_block(settings.block_length) or 1)
        room = model.max_length - last_block - len(prompt)
        scorer = Scorer(model, settings, *model.vocabulary.split_prompt(prompt))
        return min(room, scorer.room()) if scorer.uses_model else room

    def _too_long(self, settings: Settings, prompt_length: int, room: int) -> str:
        is_verified = settings.initial_width > 1 and settings.verifier in ("self", "external")
        verified = ", with the verifier's prompt," if is_verified else ""
        advice = (
            f"the largest max_tokens that fits is {room}"
            if room > 0
            else "no answer fits; shorten the prompt"
        )
        return (
            f"a prompt of {prompt_length} tokens and an answer of {settings.max_tokens}{verified} "
            f"don't fit the context (max_model_len {self.model.max_length}); {advice}"
        )

    def _fits_pool(self, settings: Settings, prompt_length: int) -> bool:
        canvas = Canvas(prompt_length, settings, self.model.conventions)
        needed = worst_case_pages(canvas, settings.initial_width)
        # The count is summed over data-parallel engines, and each pool holds one page back.
        num_pages = (
            self._config.cache_config.num_gpu_blocks or 0
        ) // self._config.parallel_config.data_parallel_size - 1
        if needed > num_pages and canvas.block_causal:
            raise SettingError(
                "initial_width",
                f"this search may need {needed} KV pages and the engine has {num_pages}; "
                "lower it or max_tokens",
            )
        return needed <= num_pages
