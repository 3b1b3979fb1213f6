"""Turns a request's parameters into the settings of a search, or refuses them, whatever its prompts."""

import functools
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any, NamedTuple

import msgspec
from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.tokenizers import cached_tokenizer_from_config

from vllm_prism.config.engine_options import operator_options
from vllm_prism.config.inheritance import Level, resolve
from vllm_prism.config.settings import (
    MAX_CHOICES,
    MAX_QUESTION_CHARACTERS,
    MAX_STOP_CHARACTERS,
    SAMPLING_FIELDS,
    SettingError,
    Settings,
    checked_level,
)
from vllm_prism.engine.deployment import describe_model, read_levels
from vllm_prism.serving.constraints import check_allowed, checked_bias, checked_grammar, is_json
from vllm_prism.serving.infill import suffix_tokens, template_layout
from vllm_prism.serving.keys import settings_in_extra_args
from vllm_prism.serving.params import PrismParams
from vllm_prism.serving.refusals import check_unicode, is_neutral
from vllm_prism.verifiers import verifier_named
from vllm_prism.verifiers.judges.function import FunctionJudge

# Each placeholder repeats a text that is tokenized before it can be measured.
MAX_PLACEHOLDERS = 8
_DEFAULT_EDIT_STEPS = Settings.model_fields["max_edit_steps"].default

# Fields of `SamplingParams` that work as they do for any model. All others must be left neutral.
_PASSED_ON = (
    "n",
    "min_tokens",
    "allowed_token_ids",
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
    "logit_bias",
    "structured_outputs",
    "extra_args",
    "skip_clone",
    "output_text_buffer_length",
}
_NEUTRAL = {
    field.name: field.default
    for field in msgspec.structs.fields(SamplingParams)
    if field.name not in _HANDLED and not field.name.startswith("_")
}


class Resolution(NamedTuple):
    """`fixed` is a template's layout, or a suffix's tokens."""

    settings: Settings
    notes: list[str]
    stated: Level
    inherited: list[Level]
    call_id: str
    fixed: list[int]
    suffix: str
    is_verbatim: bool


class ResolvedParams(SamplingParams, kw_only=True):
    """The part of a request that vLLM acts on. It holds our settings until they are packed for the engine."""

    resolution: Resolution | None = None

    def _validate_structured_outputs(self, *args: Any) -> None:  # type: ignore[override]
        """Only once, since it parses the grammar, and a server would do so on its event loop."""
        if self.structured_outputs and not self.structured_outputs._backend:
            super()._validate_structured_outputs(*args)


class Resolver:
    """One per front end of an engine."""

    def __init__(self, vllm_config: VllmConfig) -> None:
        self._vllm_config = vllm_config
        self.model = describe_model(vllm_config)
        self._levels = read_levels(vllm_config.model_config, vllm_config)
        self._max_width = operator_options(vllm_config).max_width
        vocab_size, limit = self.model.num_logits, vllm_config.model_config.max_logprobs
        self._max_logprobs = vocab_size if limit == -1 else min(limit, vocab_size)
        self._call_id: str | None = None

    @functools.cached_property
    def _banned_ids(self) -> list[int]:
        return self.model.vocabulary.banned_ids(self.model.num_logits)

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
        self._check_fields(params)
        resolution = self._resolution(params, suffix)
        settings, stated = resolution.settings, resolution.stated
        self._check(settings, params.n, num_prompts)
        self._check_editing(settings, stated, is_constrained=bool(params.structured_outputs))
        self._check_verifier(settings, stated)
        grammar = checked_grammar(params, is_infill=bool(resolution.fixed))
        if params.allowed_token_ids:
            check_allowed(params, self._banned_ids, self.model.vocabulary.end_ids)

        resolved = ResolvedParams(
            **{name: copy(getattr(params, name)) for name in _PASSED_ON},
            max_tokens=settings.max_tokens,
            temperature=settings.temperature,
            top_p=settings.top_p,
            logit_bias=checked_bias(params),
            structured_outputs=grammar,
            skip_clone=True,
            resolution=resolution,
        )
        self._check_normalized(resolved)
        return resolved

    def check_grammar(self, params: ResolvedParams) -> None:
        """vLLM's own check of a structured output, ahead of its turn. Any thread may call it."""
        config = self._vllm_config
        tokenizer = cached_tokenizer_from_config(config.model_config)
        params._validate_structured_outputs(config.model_config, config.structured_outputs_config, tokenizer)

    def _resolution(self, params: SamplingParams, suffix: str) -> Resolution:
        if isinstance(params, PrismParams):
            # A batch or an evaluation that is resumed goes on with the settings that it began with.
            stated, resumed = params.stated(), checked_level(params.inherited or {})
        else:
            stated, resumed = checked_level({name: getattr(params, name) for name in SAMPLING_FIELDS}), {}
        stated |= settings_in_extra_args(params.extra_args or {})
        inherited, grammar = [resumed, *self._levels], params.structured_outputs
        if is_json(grammar):
            inherited.insert(0, {"task": "json"})
        settings, notes = resolve(stated, inherited, self.model.conventions)
        if fixed := self._fixed_tokens(settings, params, suffix):
            # Fixed text that lies past a horizon would go unseen.
            stated = {"horizon": -1} | stated
            if settings.template is not None:
                if stated.get("max_tokens", len(fixed)) < len(fixed):
                    raise SettingError("max_tokens", f"the template has {len(fixed)} tokens")
                stated["max_tokens"] = len(fixed)
            settings, notes = resolve(stated, inherited, self.model.conventions)
        if grammar and settings.edit_threshold is not None and "edit_threshold" not in stated:
            inherited.insert(0, {"edit_threshold": None})
            settings, notes = resolve(stated, inherited, self.model.conventions)
            notes.append("edit_threshold was turned off, since a rewritten token could break the grammar")
        if "verifier_data" in stated and (settings.verifier != "external" or settings.initial_width == 1):
            notes.append("verifier_data was not used, since the operator's function was not asked")
        is_verbatim = bool(grammar and grammar.choice) and not stated.keys() & {"task", "answer_pattern"}
        call_id = self._call_id or uuid.uuid4().hex
        return Resolution(settings, notes, stated, inherited, call_id, fixed, suffix, is_verbatim)

    def _check_fields(self, params: SamplingParams) -> None:
        for name, default in _NEUTRAL.items():
            if not is_neutral(getattr(params, name), default):
                raise SettingError(name, "vllm-prism can't honour this; leave it unset")
        if not (isinstance(params.n, int) and 1 <= params.n <= MAX_CHOICES):
            raise SettingError("n", f"must be a whole number from 1 to {MAX_CHOICES}")

    def _check_normalized(self, params: ResolvedParams) -> None:
        """The fields that vLLM puts into one form."""
        if params.logprobs is not None and not 0 <= params.logprobs <= self._max_logprobs:
            raise SettingError(
                "logprobs", f"must be from 0 to this engine's max_logprobs, {self._max_logprobs}"
            )
        if max(map(len, params.stop or [""])) > MAX_STOP_CHARACTERS:
            raise SettingError("stop", f"a stop string may have at most {MAX_STOP_CHARACTERS:,} characters")
        check_unicode("stop", "".join(params.stop or ()))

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

    def _check_editing(self, settings: Settings, stated: Level, is_constrained: bool) -> None:
        if settings.edit_threshold is None:
            if stated.get("max_edit_steps", _DEFAULT_EDIT_STEPS) != _DEFAULT_EDIT_STEPS:
                raise SettingError("max_edit_steps", "it needs an edit_threshold")
        elif not self.model.conventions.can_edit:
            raise SettingError("edit_threshold", "only LLaDA2.1 has learnt to rewrite its tokens")
        elif is_constrained or settings.cache == "shared":
            raise SettingError("edit_threshold", 'it can\'t go with a structured output or cache="shared"')

    def _check_verifier(self, settings: Settings, stated: Level) -> None:
        verifier = verifier_named(settings.verifier, self.model)
        if reason := verifier.unavailable(settings, self.model):
            raise SettingError("verifier", reason)
        for name in stated.keys() & verifier.refused_settings:
            raise SettingError(name, "this engine's external verifier has no use for it")
        if settings.verifier_data is not None and not isinstance(self.model.external, FunctionJudge):
            raise SettingError("verifier_data", "it needs an engine started with --prism-verifier-fn")
