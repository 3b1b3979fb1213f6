"""The question put to a verifier, and where its Yes or No is read."""

import re
import sys
from dataclasses import dataclass
from typing import ClassVar

from vllm_prism.decoding.model_info import ModelInfo
from vllm_prism.decoding.rows import Row
from vllm_prism.decoding.vocabulary import Vocabulary

# Up to the last place where a word starts, which is a boundary that tokenizers don't merge across.
_UP_TO_LAST_WORD = re.compile(r".*(?:\w(?= \w)|\n(?=\w))", re.DOTALL)


@dataclass(frozen=True)
class VerifierPrompt:
    """One request's prompt. The part before the answer, which holds the question, is tokenized once.

    Attributes:
        head: The tokens of that part.
        pieces: The rest of the message, around each place for the answer.
        tail: The tokens after the message.
        verdict_offset: How far from the end the verdict is read.
        prefill: The text that every answer starts with.
        max_length: The verifier's context.
        max_answer_tokens: How many tokens after the prefill fit in that.
    """

    head: list[int]
    pieces: list[str]
    tail: list[int]
    verdict_offset: int
    prefill: str
    max_length: int
    max_answer_tokens: int

    @classmethod
    def build(
        cls, model: ModelInfo, template: str, question: str, prefill: str, readout: str
    ) -> "VerifierPrompt":
        vocabulary = model.vocabulary
        pieces = _around_answer(template, question)
        pieces[0] = vocabulary.lead_in + pieces[0]
        message = vocabulary.encode(prefill.join(pieces))

        head = vocabulary.opening_ids
        if fixed := _UP_TO_LAST_WORD.match(pieces[0]):
            rest = [pieces[0][fixed.end() :], *pieces[1:]]
            ending = vocabulary.encode(prefill.join(rest))
            # A tokenizer that puts a space before any text can't start in the middle of one.
            if ending and message[-len(ending) :] == ending:
                head, pieces = head + message[: -len(ending)], rest

        tail, verdict_offset = vocabulary.reply_header_ids, 1
        if readout == "mask":
            tail, verdict_offset = (
                [*tail, vocabulary.mask_id, vocabulary.end_ids[0]],
                2 + model.conventions.shift,
            )
        spare = model.max_length - len(vocabulary.opening_ids) - len(message) - len(tail)
        return cls(head, pieces, tail, verdict_offset, prefill, model.max_length, spare // (len(pieces) - 1))

    def row(self, vocabulary: Vocabulary, answer: str, external: bool = False) -> Row:
        tokens = self.head + vocabulary.encode(answer.join(self.pieces)) + self.tail
        # A verdict that is not read at the prompt's last token has a mask and an end token after the prompt.
        reply_start = len(tokens) - (2 if self.verdict_offset > 1 else 0)
        return Row.whole(tokens, len(tokens) - self.verdict_offset, external, reply_start)


@dataclass(frozen=True)
class TextPrompt:
    """One request's prompt for a judge outside the engine, whose tokens and context are unknown."""

    question: str
    prefill: str
    template: str
    data: str | None

    max_answer_tokens: ClassVar[int] = sys.maxsize

    def message(self, answer: str) -> str:
        return answer.join(_around_answer(self.template, self.question))


type Prompt = VerifierPrompt | TextPrompt


def _around_answer(template: str, question: str) -> list[str]:
    # Split first, so that braces in the question stay text.
    return [piece.replace("{question}", question) for piece in template.split("{answer}")]
