"""Where an answer ends, and why."""

from array import array
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from vllm_prism.answers.boxes import has_boxed_answer
from vllm_prism.config.settings import Settings
from vllm_prism.decoding.vocabulary import Vocabulary


@dataclass(frozen=True)
class StopParams:
    """A request's own rules for ending and for its tokens, as `SamplingParams` names them."""

    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    min_tokens: int = 0
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None


class End(NamedTuple):
    """An answer's length in tokens, with the one that ended it."""

    length: int
    cause: Literal["token", "string", "box", "filled", "length"]

    @property
    def finish_reason(self) -> str:
        return "length" if self.cause == "length" else "stop"


class StopChecker:
    """The rules by which the answers of one search end.

    Args:
        is_infill: The answer is a template, or has a suffix, so at `max_tokens` it is whole.
        is_constrained: A grammar says where the answer may end.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        settings: Settings,
        stops: StopParams,
        prefill: str,
        is_infill: bool = False,
        is_constrained: bool = False,
    ) -> None:
        self._at_the_limit = End(settings.max_tokens, "filled" if is_infill else "length")
        self._vocabulary = vocabulary
        self._stops = stops
        self._prefill = prefill
        self._max_tokens = settings.max_tokens
        self._end_ids = set(stops.stop_token_ids)
        # In a template's hole, an end token is padding.
        if not stops.ignore_eos and settings.template is None:
            self._end_ids.update(vocabulary.end_ids)
        is_boxed = settings.task == "math" and settings.answer_pattern is None
        is_boxed = is_boxed and not (is_infill or is_constrained or stops.min_tokens)
        self._ends_at_box = is_boxed and not stops.ignore_eos and not has_boxed_answer(prefill)
        # Decoding is slow, so it waits for a token that could complete a stop string or a box.
        self._last_characters = {string[-1] for string in stops.stop}
        if self._ends_at_box:
            self._last_characters.add("}")
        if self._last_characters:
            # A token that holds part of a character is spelt as this.
            self._last_characters.add("\N{REPLACEMENT CHARACTER}")
        self._found: dict[bytes, End | None] = {}

    def find(self, answer: array, checked: int = 0) -> End | None:
        """The end of an answer with no masks, whose first `checked` tokens are known not to end it."""
        end = self._at_the_limit if len(answer) >= self._max_tokens else None
        new = answer[checked : self._max_tokens]
        if not self._end_ids.isdisjoint(new):
            new = new[: next(index for index, token in enumerate(new) if token in self._end_ids)]
            end = End(checked + len(new) + 1, "token")
        if self._last_characters and not self._last_characters.isdisjoint(self._vocabulary.spell(new)):
            text_tokens = answer[: checked + len(new)]
            key = text_tokens.tobytes()
            if key not in self._found:
                self._found[key] = self._find_in_text(text_tokens, checked)
            end = self._found[key] or end
        return end

    def text(self, answer: array, end: End | None) -> str:
        """The reply as its reader gets it."""
        if end is None:
            return self._decode(answer)
        with_stop = self._stops.include_stop_str_in_output
        hides_last_token = end.cause == "token" and not with_stop
        text = self._decode(answer[: end.length - 1 if hides_last_token else end.length])
        if end.cause != "string":
            return text
        start, string = min(self._stop_strings(answer, text), key=lambda match: match[0] + len(match[1]))
        return text[:start] + string if with_stop else text[:start]

    def _find_in_text(self, answer: array, checked: int) -> End | None:
        cause, length = self._cause(answer), len(answer)
        if cause is None:
            return None
        # Most often it is the newest token that ends the text.
        if self._cause(answer[:-1]):
            length = bisect_left(range(length), True, lo=checked, key=lambda n: bool(self._cause(answer[:n])))
            cause = self._cause(answer[:length]) or cause
        return End(length, cause)

    def _cause(self, answer: array) -> Literal["string", "box"] | None:
        text = self._decode(answer)
        if self._stop_strings(answer, text):
            return "string"
        return "box" if self._ends_at_box and has_boxed_answer(self._prefill + text) else None

    def _stop_strings(self, answer: array, text: str) -> list[tuple[int, str]]:
        """Where each first occurs. As in vLLM, one that ends within `min_tokens` does not count."""
        early = len(self._decode(answer[: self._stops.min_tokens])) if self._stops.min_tokens else 0
        found = ((text.find(string, max(0, early - len(string) + 1)), string) for string in self._stops.stop)
        return [(start, string) for start, string in found if start >= 0]

    def _decode(self, answer: array) -> str:
        return self._vocabulary.decode(answer, self._stops.skip_special_tokens)
