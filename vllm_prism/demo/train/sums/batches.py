"""Attempts as training rows.

An abridged row keeps the names and numbers at their true positions, and few of the words between them. It
teaches the same arithmetic for a third of the cost.
"""

import numpy as np
import torch

from vllm_prism.decoding.vocabulary import Vocabulary
from vllm_prism.demo.sums import NAMES, question
from vllm_prism.demo.train.batches import GenerationBatch, VerificationBatch, verifier_row
from vllm_prism.demo.train.sums.attempts import LARGEST_SUM, Attempt
from vllm_prism.demo.train.sums.layout import (
    BLANK_REPLY,
    LISTED_SLOTS,
    MAX_TOKENS,
    SENTENCE_LENGTH,
    SENTENCE_STARTS,
    SLOTS,
    WORDINGS,
    blank,
)

_LIST = np.array([0, *(LISTED_SLOTS - 1), *LISTED_SLOTS])
_ABRIDGED_WORDS = 9


class Batcher:
    """Fills the slots of rows that are tokenized once."""

    def __init__(self, vocabulary: Vocabulary, rng: np.random.Generator) -> None:
        self._vocabulary = vocabulary
        self._rng = rng
        self._number_ids = np.array([vocabulary.encode(f" {number}")[0] for number in range(LARGEST_SUM + 1)])
        self._name_ids = np.array([vocabulary.encode(f" {name}")[0] for name in NAMES])
        self._wordings = np.array([vocabulary.encode(blank(wording)) for wording in WORDINGS])
        self._reply = vocabulary.encode(BLANK_REPLY)
        blank_question = question([0] * len(NAMES))
        self._prompt = vocabulary.chat_prompt(blank_question)
        self._verifier_row, self._verdict_position = verifier_row(vocabulary, blank_question, BLANK_REPLY)

    def generation(self, attempts: list[Attempt], weights: np.ndarray, abridged: bool) -> GenerationBatch:
        """Rows that hide each position of the reply that has a weight."""
        start = len(self._prompt)
        rows = self._filled([*self._prompt, *self._reply, self._vocabulary.end_ids[0]], start, attempts)
        kept = np.arange(rows.shape[1])
        if abridged:
            # Neighbours, so that a word can be told from the rest of its sentence.
            words = np.setdiff1d(np.arange(MAX_TOKENS), SLOTS)
            run = np.roll(words, self._rng.integers(len(words)))[:_ABRIDGED_WORDS]
            kept = np.unique([*_LIST, *(start + SLOTS), *(start + run)])
        canvas = kept[kept >= start] - start
        targets = rows[:, start + canvas]
        rows[:, start:][weights > 0] = self._vocabulary.mask_id
        return GenerationBatch(
            tokens=torch.tensor(rows[:, kept]),
            targets=torch.tensor(targets),
            weights=torch.tensor(weights[:, canvas]),
            position_ids=torch.tensor(kept[None]),
        )

    def verification(self, attempts: list[Attempt], abridged: bool) -> VerificationBatch:
        start = self._verifier_row.index(self._reply[0])
        rows = self._filled(self._verifier_row, start, attempts)
        kept = np.arange(rows.shape[1])
        if abridged:
            needed = [*_LIST, *(start + SLOTS), self._verdict_position]
            others = self._rng.choice(np.setdiff1d(kept, needed), _ABRIDGED_WORDS, replace=False)
            kept = np.unique([*needed, *others])
        yes, no = self._vocabulary.yes_ids[0], self._vocabulary.no_ids[0]
        failed, numbers = zip(*(attempt.checks() for attempt in attempts), strict=True)
        return VerificationBatch(
            tokens=torch.tensor(rows[:, kept]),
            verdict_position=int(kept.searchsorted(self._verdict_position)),
            verdicts=torch.tensor([yes if attempt.is_right else no for attempt in attempts]),
            check_positions=kept.searchsorted(start + SLOTS).tolist(),
            check_failed=torch.tensor(failed),
            check_numbers=torch.tensor(numbers),
            position_ids=torch.tensor(kept[None]),
        )

    def _filled(self, blank_row: list[int], reply_start: int, attempts: list[Attempt]) -> np.ndarray:
        rows = np.tile(blank_row, (len(attempts), 1))
        rows[:, LISTED_SLOTS] = self._number_ids[[attempt.listed for attempt in attempts]]
        replies = rows[:, reply_start:]
        sentences = SENTENCE_STARTS[:, None] + np.arange(SENTENCE_LENGTH)
        replies[:, sentences] = self._rng.choice(self._wordings, (len(attempts), len(sentences)))
        names = self._name_ids[[attempt.people for attempt in attempts]]
        numbers = self._number_ids[[[*attempt.terms, *attempt.sums, attempt.boxed] for attempt in attempts]]
        replies[:, SLOTS] = np.concatenate([names, numbers], axis=1)
        return rows
