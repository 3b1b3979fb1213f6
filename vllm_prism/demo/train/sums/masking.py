"""Which of a reply's positions a training row hides, as each one's weight in the loss: zero if in view."""

import numpy as np

from vllm_prism.demo.train.sums.layout import (
    BLOCK_LENGTH,
    BOX_SLOT,
    MAX_TOKENS,
    NAME_SLOTS,
    SLOTS,
    SUM_SLOTS,
    TERM_SLOTS,
)

_WORD_WEIGHT = 0.3
_GUESS_WEIGHT = 0.2
_LATER_BLOCK_WEIGHT = 0.06
_PREVIOUS_SUM_SLOTS = np.array([TERM_SLOTS[0], *SUM_SLOTS[:-1]])


def masked_anywhere(rng: np.random.Generator) -> np.ndarray:
    """Masks all over, most of which follow from what is in view: far more to learn from than one block.

    A turn hides its name or its term, never both, so each is learnt from the other. A fork that remasks a
    name needs that.
    """
    masked = _masked_words(rng)
    is_hidden = rng.random(len(NAME_SLOTS)) < rng.choice([0.0, 0.4, 1.0])
    hides_name = rng.random(len(NAME_SLOTS)) < 0.5
    masked[NAME_SLOTS], masked[TERM_SLOTS] = is_hidden & hides_name, is_hidden & ~hides_name
    masked[SUM_SLOTS] = rng.random(len(SUM_SLOTS)) < 0.45
    return _weights(masked)


def masked_as_decoded(rng: np.random.Generator) -> np.ndarray:
    """A state that block-by-block decoding passes through."""
    masked = _masked_words(rng)
    start = BLOCK_LENGTH * rng.integers(MAX_TOKENS // BLOCK_LENGTH)
    end = start + BLOCK_LENGTH
    slots = SLOTS[(start <= SLOTS) & (end > SLOTS)]
    if rng.random() < 0.6:
        # Slots fill from the left, but only roughly.
        masked[slots] = slots + rng.normal(0, 2, len(slots)) >= rng.choice(slots)
    else:
        masked[slots] = rng.random(len(slots)) < rng.random()
    masked[:start], masked[end:] = rng.random(start) < 0.01, True
    weights = _weights(masked)
    weights[end:] *= _LATER_BLOCK_WEIGHT
    return weights


def _masked_words(rng: np.random.Generator) -> np.ndarray:
    # One word gives away its sentence, so the states that matter have nearly all of them masked.
    return rng.random(MAX_TOKENS) < rng.choice([1.0, 0.88, 0.75, rng.random()])


def _weights(masked: np.ndarray) -> np.ndarray:
    weights = np.full(MAX_TOKENS, _WORD_WEIGHT, np.float32)
    weights[SLOTS] = 1
    # A number whose sources are not all in view is mostly a guess, and its loss mostly noise.
    weights[TERM_SLOTS[masked[NAME_SLOTS]]] = _GUESS_WEIGHT
    weights[SUM_SLOTS[masked[TERM_SLOTS[1:]] | masked[_PREVIOUS_SUM_SLOTS]]] = _GUESS_WEIGHT
    if masked[SUM_SLOTS[-1]]:
        weights[BOX_SLOT] = _GUESS_WEIGHT
    return weights * masked
