"""Every setting, declared once. Fields, flags, request keys and the manual's table follow from here."""

import difflib
from collections.abc import Mapping
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from vllm_prism.answers.pattern import MAX_PATTERN_LENGTH, compile_pattern
from vllm_prism.config.function import VerifierFunction
from vllm_prism.config.template import parse_template
from vllm_prism.config.verifier_prompts import DEFAULT_PROMPTS

MAX_WIDTH = 256
MAX_CHOICES = 64
MAX_BLOCK_LENGTH = 4096
MAX_TEMPLATE_CHARACTERS = 8192
MAX_QUESTION_CHARACTERS = 200_000
MAX_STOP_CHARACTERS = 1024
MAX_DATA_CHARACTERS = 1_000_000
NEEDS_A_VERIFIER = "external needs --prism-verifier-fn, --prism-verifier-url or --prism-verifier-model"
API_KEY_VARIABLE = "PRISM_VERIFIER_API_KEY"

# Settings that vLLM's own requests already have a field for.
SAMPLING_FIELDS = ("max_tokens", "temperature", "top_p", "top_k", "min_p", "seed")

Width = Annotated[int, Field(ge=1, le=MAX_WIDTH)]
Count = Annotated[int, Field(ge=1, le=MAX_BLOCK_LENGTH)]
Share = Annotated[float, Field(ge=0, le=1)]


class SettingError(ValueError):
    """A setting that can't be honoured. `name` says which."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(name, problem)
        self.name, self.problem = name, problem

    def __str__(self) -> str:
        return f"{self.name}: {self.problem}"


class SecretError(ValueError):
    """A bad value that must not be shown."""


class _Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_truth_value_as_number(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation is not bool:
            raise ValueError("it is not a yes-or-no setting")
        return value


class Settings(_Options):
    """What one search does. The defaults here are the last level of `inheritance.resolve`."""

    sampler: Literal["prism", "plain"] = "plain"
    """`prism` searches; `plain` denoises one trajectory."""
    preset: Literal["default", "fast", "paper", "reference"] = "default"
    """A named group of settings. `fast` has a `quorum` of 2, and refreshes less. `paper` follows the text of
    PRISM's paper, and `reference` its authors' code."""

    initial_width: Width = 16
    """The most trajectories that start (the paper's N)."""
    final_width: Width = Field(default_factory=lambda earlier: earlier["initial_width"])
    """The most that finish and vote (K). Stating it turns off a `quorum` that nothing states. Stated equal to
    `initial_width`, the search is best-of-N.
    Defaults to `initial_width`, and to 8 with a `window`."""
    with_greedy: bool = True
    """One trajectory of a search always takes its likeliest token, so that the greedy answer is a candidate.
    With `n` choices, only the first has one. Stating `final_width` or a `window` turns it off."""
    prune_at: Literal["block", "window"] = "block"
    """Trajectories are scored and pruned once, when they have filled their first block; or several times,
    in the paper's `window`. Stating `window`, `decay` or `prune_interval` chooses that."""
    prune_after: Count = 1
    """The search's clock takes this many tokens, in whole blocks, for its first block. A block-causal model
    shows the verifier no further, so there it is 64, and 32 with a `window`."""
    prune_margin: Share = 0.5
    """A prune keeps every trajectory that scores less than this below the best, as far as the width allows.
    So a verifier that can't tell them apart leaves a plain vote."""
    survivors: Width = 1
    """The fewest trajectories that a prune keeps (S). They are forked to replace the others. With a `window`
    it defaults to 2."""
    decay: Annotated[float, Field(gt=1, le=MAX_WIDTH)] = 1.8
    """How fast the search narrows (d). A prune s steps into the `window` leaves max(K, N / d^s)
    trajectories."""
    window: tuple[Share, Share] = (0.1, 0.6)
    """When prunes may happen, as (end, start), each the share of the first block's steps that are left. With
    (0.1, 0.6) the window opens when 60% are left, and closes when 10% are."""
    prune_interval: Count = 3
    """The fewest steps between two prunes in the `window` (i)."""
    branching: Literal["even", "by_score"] = "even"
    """Whether survivors get equal numbers of children, or numbers in proportion to their scores."""
    quorum: Annotated[int, Field(ge=0, le=MAX_WIDTH)] = 3
    """Run trajectories this many at a time, the most promising first, and stop once this many accepted
    candidates agree, or the rest could not change the winner. Their answer wins, whatever the `vote`; if two
    have one, the `vote` decides. 0 runs all at once, and prunes only down to a stated `final_width`."""
    quorum_score: Share = 0.2
    """For a `quorum`, a candidate is accepted if the verifier scores it this high. It is low so that only a
    clear No counts against an agreement."""

    block_length: Count = 32
    """Positions in a block. Blocks fill from left to right."""
    steps_per_block: Count = Field(default_factory=lambda earlier: earlier["block_length"])
    """The most steps that a block takes (T). Defaults to `block_length`, which is one token a step."""
    commit_threshold: Share = 0.95
    """A step also commits every position whose confidence is above this; 1 turns that off. With
    `commit_by="sampled"`, it is the sampled token's probability that counts."""
    early_commit: Literal["refine", "always"] = "always"
    """Whether `commit_threshold` applies only after the last prune, or from the first step. With a `window`
    it defaults to `refine`."""
    commit_by: Literal["top", "sampled", "entropy", "margin"] = Field(
        default_factory=lambda earlier: "sampled" if earlier["sampler"] == "plain" else "top"
    )
    """Which positions commit first: by top probability, the sampled token's probability, least entropy
    or the gap between the top two. Defaults to `top`, and to `sampled` for the plain sampler."""
    edit_threshold: Share | None = None
    """LLaDA2.1 rewrites a committed token of the current block when it samples another with a probability
    above this. Unset, nothing is rewritten."""
    max_edit_steps: Annotated[int, Field(ge=0, le=MAX_BLOCK_LENGTH)] = 16
    """The most steps that only rewrite, once a block has no masks."""

    remask_count: Annotated[int, Field(ge=0, le=MAX_BLOCK_LENGTH)] = 2
    """How many committed tokens a forked child masks again."""
    remask_pool: Count = 6
    """A forked child picks the tokens to remask from this many of its least confident ones."""
    remask_by: Literal["entropy", "top", "random"] = "entropy"
    """Which tokens are in the `remask_pool`: those committed at the highest entropy, those committed at the
    lowest top probability, or all of them."""

    task: Literal["auto", "math", "choice", "json", "code", "text"] = "auto"
    """How answers are found and compared. `math` also ends a reply at its first boxed answer."""
    answer_pattern: Annotated[str, Field(max_length=MAX_PATTERN_LENGTH)] | None = None
    """A regular expression whose last match, or its first group, is the answer."""
    verifier: Literal["self", "external", "confidence", "random"] = "self"
    """What scores a trajectory: the model itself, the operator's own verifier, the
    geometric mean of its tokens' probabilities (no extra forward), or chance."""
    verifier_prompt: Annotated[str, Field(max_length=MAX_TEMPLATE_CHARACTERS)] = Field(
        default_factory=lambda earlier: DEFAULT_PROMPTS[earlier["task"]]
    )
    """The verifier's question, a template with `{question}` and `{answer}`. Defaults to one per task."""
    verifier_readout: Literal["mask", "last"] = "mask"
    """Where the model's Yes or No is read: at a mask after the verifier's prompt, or at its last token."""
    question: Annotated[str, Field(max_length=MAX_QUESTION_CHARACTERS)] | None = None
    """The text for `{question}` in that prompt. Defaults to the conversation, or a whole raw prompt."""
    verifier_data: Annotated[str, Field(max_length=MAX_DATA_CHARACTERS)] | None = None
    """Text for the operator's `verifier_fn`, such as unit tests. Reports leave it out."""
    vote: Literal["majority", "weighted", "best"] = "weighted"
    """The answer with the most candidates wins, or the largest sum of scores, or the best score."""

    cache: Literal["adaptive", "exact", "shared"] = "adaptive"
    """What a step recomputes. `exact`: every position. `adaptive`: the current block, and at a refresh every
    position. `shared`: only masks and the last step's commits; the prompt is computed once for all
    trajectories."""
    horizon: Annotated[int, Field(ge=-1, lt=2**31)] = Field(
        default_factory=lambda earlier: -1 if earlier["cache"] == "exact" else 512
    )
    """The most masks past the current block that a bidirectional model sees, so that a short reply does not
    pay for a large `max_tokens`. -1 is all. Defaults to 512, and to -1 with `cache="exact"`."""
    refresh_below: Share = 0.85
    """If no mask's confidence reaches this in a cached step, the KV cache is refreshed and the step is
    taken again. 0 turns that off."""
    refresh_after: Count = 3
    """After this many steps in a row below `refresh_below`, the next goes straight to a refresh."""
    template: Annotated[str, Field(max_length=MAX_QUESTION_CHARACTERS)] | None = None
    """The reply itself, with holes to fill: `<|mask|>` is one token, and `<|mask:8|>` eight."""
    details: bool = False
    """Report each candidate's `token_ids`, their `logprobs`, and the `steps` that committed them."""
    trace: bool = False
    """Add each step's widths, entropies, commits, scores and forks to the report."""

    max_tokens: Annotated[int, Field(ge=1, lt=2**31)] = 256
    """The longest reply. It defaults to 2,048 for a block-causal model. An inherited value shrinks to what
    the context has room for."""
    temperature: Annotated[float, Field(ge=0, le=2)] = 0.7
    """0 is greedy for one trajectory. A search needs trajectories that differ, so there 0 means
    "repeatable": it samples at the inherited temperature, with a fixed seed."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample from the likeliest tokens that hold this much probability."""
    top_k: Annotated[int, Field(ge=-1, lt=2**63)] = 0
    """Sample from this many of the likeliest tokens; 0 is all."""
    min_p: Share = 0.0
    """Sample from tokens whose probability is at least this share of the likeliest's."""
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    """Fixes every sample. Unset, one is chosen and reported."""

    @field_validator("window")
    @classmethod
    def _window_is_ordered(cls, window: tuple[float, float]) -> tuple[float, float]:
        if window[0] > window[1]:
            raise ValueError("the smaller share comes first")
        return window

    @field_validator("answer_pattern")
    @classmethod
    def _pattern_compiles(cls, pattern: str | None) -> str | None:
        if pattern is not None:
            compile_pattern(pattern)
        return pattern

    @field_validator("template")
    @classmethod
    def _template_has_holes(cls, template: str | None) -> str | None:
        if template is not None:
            parse_template(template)
        return template

    @field_validator("verifier_prompt")
    @classmethod
    def _template_shows_the_answer(cls, template: str) -> str:
        if "{answer}" not in template:
            raise ValueError("the template needs an {answer} placeholder")
        return template


class OperatorOptions(_Options):
    """What only the engine's operator may set, never a request."""

    verifier_fn: Annotated[VerifierFunction, PlainValidator(VerifierFunction.of)] | None = None
    """A function that scores answers: a callable, `module:function` or `file.py:function`."""
    verifier_url: str | None = None
    """An OpenAI-compatible server whose model scores answers, by its log-probabilities of Yes and No. Its key
    is read from `PRISM_VERIFIER_API_KEY`."""
    verifier_model: str | None = None
    """A causal language model or a reward model that scores answers, by hub name or path. With
    `verifier_url`, it is the model's name on that server."""
    verifier_timeout: Annotated[float, Field(gt=0)] = 60
    """The seconds that one call of `verifier_fn`, or one request to `verifier_url`, may take."""
    verifier_concurrency: Annotated[int, Field(ge=1, le=1024)] = 32
    """The most such calls or requests at once. Each call of the function has a process to itself."""
    adapter: str | None = None
    """A PEFT LoRA, by hub name or path, which is merged into the weights as they load."""
    max_width: Annotated[int, Field(ge=1)] = 1024
    """The most trajectories that one request may start: its prompts times `n` times `initial_width`."""

    @property
    def has_verifier(self) -> bool:
        return bool(self.verifier_fn or self.verifier_url or self.verifier_model)

    @field_validator("verifier_url", "verifier_model")
    @classmethod
    def _is_the_only_verifier(cls, value: str, info: ValidationInfo) -> str:
        if info.data.get("verifier_fn"):
            raise ValueError("an engine has one external verifier, and verifier_fn is set too")
        return value

    @field_validator("verifier_url")
    @classmethod
    def _is_a_base_url(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("it must be like http://HOST:PORT/v1")
        if "@" in parts.netloc or parts.query:
            raise SecretError(f"options are logged, so it may hold no key or query; use {API_KEY_VARIABLE}")
        return url.rstrip("/").removesuffix("/chat/completions") + ("" if parts.path.strip("/") else "/v1")


def checked[Model: BaseModel](model: type[Model], stated: Mapping[str, Any]) -> Model:
    """Build `model` from stated values; None counts as unstated.

    Raises:
        SettingError: For the first value that is unknown or out of bounds.
    """
    for name in stated.keys() - model.model_fields.keys():
        if name in OperatorOptions.model_fields:
            raise SettingError(name, "only the operator can set this, when the engine starts")
        name = str(name)[:64]
        if close := difflib.get_close_matches(name, model.model_fields, n=1):
            raise SettingError(name, f"no such setting; did you mean {close[0]}?")
        raise SettingError(name, "no such setting")
    try:
        return model(**{name: value for name, value in stated.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        problem = first["msg"].removeprefix("Value error, ")
        if not isinstance(first.get("ctx", {}).get("error"), SecretError):
            problem += f", got {_shown(stated[name])}"
        raise SettingError(name, problem[0].lower() + problem[1:]) from None


def checked_level(stated: Mapping[str, Any]) -> dict[str, Any]:
    """The stated settings alone, each checked and in its declared type."""
    return checked(Settings, stated).model_dump(exclude_unset=True) if stated else {}


def _shown(value: Any) -> str:
    huge = isinstance(value, int) and value.bit_length() > 128
    return "a huge number" if huge else ascii(value)[:80]
