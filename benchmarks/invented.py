"""Predictions like a trained model's, for a default search on weights that are random or absent.

Random weights are unsure of everything, so a default search would refresh at each step and commit one token.
"""

import numpy as np

from vllm_prism.engine.messages import Forward

PROMPT_LENGTH = 110
# The predictions never end a reply, and a block-causal model's default length is a ceiling.
REPLY_LENGTH = 256
# About two and a half masks a step are then above the default threshold.
_SURE_SHARE = 0.15
_DOUBTFUL_ROW_SHARE = 0.05


def invented_results(forward: Forward, random: np.random.Generator) -> np.ndarray:
    """In the layout of a `Sampler`'s results."""
    layout, draws = forward.layout, forward.sampling
    counts, num_reads = layout.read_counts, len(layout.reads)
    top = np.where(random.random(num_reads) < _SURE_SHARE, 0.99, random.uniform(0.62, 0.94, num_reads))
    top[(random.random(len(counts)) < _DOUBTFUL_ROW_SHARE).repeat(counts)] = 0.4
    best = 40 + forward.positions[layout.reads] % 100
    statistics = np.stack([best, top, 1 - top, top, random.random(num_reads)], 1)
    reads = np.arange(num_reads).repeat(np.diff(draws.starts))
    tokens = np.where(
        draws.uniforms[0] < top[reads] ** 0.5, best[reads], random.integers(140, 250, len(reads))
    )
    return np.concatenate([statistics.ravel(), np.stack([tokens, top[reads]], 1).ravel()]).astype(np.float32)
