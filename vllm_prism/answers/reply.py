"""One candidate's text: what it looks like, and its answer to each kind of task."""

import re
from functools import cached_property

from vllm_prism.answers.answer import Answer
from vllm_prism.answers.asides import before_new_question, first_turn, is_stub, without_thinking
from vllm_prism.answers.choices import choice, mentioned_choice
from vllm_prism.answers.conclusions import (
    closing_sentences,
    concluding_answer,
    sentences,
)
from vllm_prism.answers.fences import split_fences
from vllm_prism.answers.json_values import json_answer
from vllm_prism.answers.markers import marked_answer
from vllm_prism.answers.pattern import AnswerPattern
from vllm_prism.answers.programs import code_answer, looks_like_code
from vllm_prism.answers.question import Question
from vllm_prism.answers.statements import bare_answer, echoed_answer, stated_answer
from vllm_prism.answers.values import as_text, read_value

_ARITHMETIC = re.compile(
    r"[\d)}%] ?(?:[-+*/×÷x]|\\times|\\cdot|\\div) ?[\\$(]{0,3}\d[^=\n]{0,40}= ?[-\\$<]{0,3}\d"
)
_CONCLUDES = re.compile(
    r"\b(?:answer|result|total|therefore|thus|hence|equals|ergebnis|résultat|resultado)\b|^\W*so\b|所以|因此|合計|总共",
    re.IGNORECASE,
)
_OPENS_OBJECT = re.compile(r'\s*+(?:\[\s*+)?\{\s*+"')
_ENDS_SENTENCE = re.compile(r"[.!?。！？$*)\]}\"”]\s*\Z")
_MAX_TERSE_WORDS = 12
# A result may be followed by a pleasantry or two.
_CLOSING_SENTENCES = 3
_LOOKS = {"number": "math", "expression": "math", "parts": "math", "choice": "choice"}


class Reply:
    """A candidate, without its thinking and anything after a new question.

    Args:
        is_cut_off: Whether it ran out of tokens; None if that is not known.
    """

    def __init__(
        self, text: str, question: Question, is_cut_off: bool | None, pattern: AnswerPattern | None
    ) -> None:
        self._question = question
        self._is_end_known = is_cut_off is not None
        self._reply = whole = without_thinking(text)
        self._text = first_turn(whole)
        earlier = before_new_question(self._text)
        if earlier and _has_answered(earlier):
            self._text = earlier
        self.is_cut_off = bool(is_cut_off) and self._text == whole
        self._matched = pattern.find(self._text, self.is_cut_off) if pattern else None
        self._outside, self._blocks = split_fences(self._text if self._matched is None else self._matched)

    @cached_property
    def marked(self) -> Answer | None:
        if self._matched is not None:
            return read_value(self._matched)
        # A box in a program's source is the program's business.
        is_program = looks_like_code(self._outside, self._blocks) if self._blocks else False
        return marked_answer(self._outside if is_program else self._text, self.is_cut_off)

    @cached_property
    def stated(self) -> Answer | None:
        """The answer that is marked, or else announced."""
        return self.marked or (None if self.is_cut_off else stated_answer(self._outside))

    @cached_property
    def is_stub(self) -> bool:
        return is_stub(self._text) and not (self.stated or self._blocks or self._json)

    @property
    def trails_off(self) -> bool:
        """Whether it may have been cut off, where nothing says."""
        if self._is_end_known or self.stated or _ENDS_SENTENCE.search(self._text[-20:]):
            return False
        return not self._clear or (self._clear.kind == "text" and len(self._text.split()) > 2)

    @cached_property
    def look(self) -> str | None:
        """The task that this alone suggests, or "prose"; None if it has nothing to say."""
        is_tagged_code = "<answer>" in self._text and looks_like_code(self._text, self._blocks)
        if self.marked and not (self.marked.kind == "text" and (is_tagged_code or self._json)):
            return _LOOKS.get(self.marked.kind, "text")
        if self._question.open_code and self._text.startswith((" ", "\t", "\n ")):
            return "code"
        if self._looks_like_json and not self.stated:
            return "json"
        if not (self.stated and self.stated.kind != "text") and looks_like_code(self._outside, self._blocks):
            return "code"
        if self.is_cut_off or self.is_stub:
            return None
        if self._question.options and self._mentioned:
            return "choice"
        if self._clear:
            return _LOOKS.get(self._clear.kind, "text")
        return "math" if self._concludes else "prose"

    def answer(self, task: str) -> Answer | None:
        if task == "json":
            return self._json or (None if self.is_cut_off else json_answer(self._outside, self._blocks, True))
        if task == "code":
            return self._code
        if self.is_cut_off and not self.marked:
            # A limit of one token is a common way to ask for a letter.
            return self._lone_letter if task == "choice" else None
        if self.is_stub:
            return None
        if task == "choice":
            return self._choice
        if task == "math":
            is_words = self._clear and self._clear.kind == "text" and not self.stated
            return (None if is_words else self._clear) or self._last_number
        return self._clear or self.whole

    @property
    def verbatim(self) -> Answer:
        return Answer(self._reply.strip(), "text", self._reply.strip())

    @cached_property
    def whole(self) -> Answer | None:
        return as_text(self._text)

    @cached_property
    def _clear(self) -> Answer | None:
        return (
            self.stated
            or (echoed_answer(self._text, self._question) if self._question.text else None)
            or bare_answer(self._text)
        )

    @cached_property
    def _json(self) -> Answer | None:
        return json_answer(self._outside, self._blocks, or_scalar=False)

    @property
    def _looks_like_json(self) -> bool:
        """Even if it is malformed."""
        languages = {block.language for block in self._blocks}
        if not languages <= {"", "json"} or looks_like_code(self._outside, []):
            return False
        return bool("json" in languages or _OPENS_OBJECT.match(self._text) or self._json)

    @cached_property
    def _code(self) -> Answer | None:
        text = self._text if self._matched is None else self._matched
        if self.is_cut_off and self._matched is None:
            # Only a fence that was closed is known to hold all of its code.
            closes_prompts_fence = self._blocks and self._question.open_code
            if not (closes_prompts_fence or any(block.is_closed for block in self._blocks)):
                return None
            if not self._blocks[-1].is_closed:
                text = text[: len(text) - len(self._blocks[-1].code)]
        return None if self.is_stub else code_answer(text, self._question.open_code)

    @property
    def _choice(self) -> Answer | None:
        if self._clear and self._clear.kind == "choice":
            return self._clear
        if self._clear and re.fullmatch("[a-j]", self._clear.text):
            return choice(self._clear.text)
        # A stated answer may be an option's words, which the vote matches with its letter.
        return self.stated or self._mentioned or self._clear

    @property
    def _lone_letter(self) -> Answer | None:
        letter = re.fullmatch(r"\W*([A-J])\W*", self._text[:20]) if len(self._text) <= 20 else None
        return choice(letter[1]) if letter else None

    @cached_property
    def _closing(self) -> list[str]:
        return closing_sentences(self._outside, _CLOSING_SENTENCES)

    @cached_property
    def _mentioned(self) -> Answer | None:
        """The option that the last sentence names, or else the first; none if they name two."""
        ends = {*self._closing[:1], *sentences(self._outside[:400])[:1]}
        found = {mentioned_choice(sentence, self._question.options) for sentence in ends} - {None}
        return found.pop() if len(found) == 1 else None

    @cached_property
    def _last_number(self) -> Answer | None:
        answers = (concluding_answer(sentence, True, self._question.numbers) for sentence in self._closing)
        return next(filter(None, answers), None)

    @property
    def _concludes(self) -> bool:
        """Tell a result from prose that happens to mention a number."""
        # A longer reply mentions other years too.
        gives_year = self._question.wants_year and len(self._closing) == 1
        if gives_year or self._question.wants_number or _ARITHMETIC.search(self._outside):
            return self._last_number is not None
        last = self._closing[0] if self._closing else ""
        answer = concluding_answer(last, or_any_number=False) if re.search(r"[\d$]", last) else None
        if not answer:
            return False
        if answer.kind == "expression" or _CONCLUDES.search(last):
            return True
        # With no question to go by, "She sold 72 clips." is taken for an answer.
        words = last.split()
        is_terse = len(self._closing) == 1 and len(words) <= _MAX_TERSE_WORDS and "=" not in last
        return is_terse and not self._question.text and bool(re.search(r"\d", " ".join(words[-4:])))


def _has_answered(text: str) -> bool:
    """Whether a "Question:" after this text is a new one, and not the model restating its own."""
    if marked_answer(text, False) or stated_answer(text) or bare_answer(text):
        return True
    return bool(_ARITHMETIC.search(text) or _CONCLUDES.search(text[-200:]) or split_fences(text)[1])
