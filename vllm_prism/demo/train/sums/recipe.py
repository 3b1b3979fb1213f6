"""What the sums toy sees at each step of its training."""

import random
from typing import cast

import numpy as np
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from transformers import LlamaForCausalLM, PreTrainedTokenizerFast

from vllm_prism.demo.sums import NAMES, question
from vllm_prism.demo.train.export import Checkpoint
from vllm_prism.demo.train.loop import LearningRates, Losses, optimize
from vllm_prism.demo.train.network import Design, Network
from vllm_prism.demo.train.sums.attempts import LARGEST_SUM, Attempt, attempt_with_slips, right_attempt
from vllm_prism.demo.train.sums.batches import Batcher
from vllm_prism.demo.train.sums.layout import BLANK_REPLY, BLOCK_LENGTH, MAX_TOKENS, WORDINGS, blank
from vllm_prism.demo.train.sums.masking import masked_anywhere, masked_as_decoded
from vllm_prism.demo.train.tokenizer import VERIFIER_PROMPT, build_tokenizer, vocabulary_of

STEPS = 3000
DESIGN = Design(
    numbers=range(LARGEST_SUM + 1),
    number_prefixes=(" ",),
    number_periods=(2, 3, 5, 7, 11, 19, 41, 128, 1024),
    rope_theta=10_000.0,
)
SEARCH_SETTINGS = {"max_tokens": MAX_TOKENS, "block_length": BLOCK_LENGTH, "verifier_prompt": VERIFIER_PROMPT}
_RAMP_STEPS = 3500
_ORDERLY_STEPS = 2000
# The checks' loss is a mean, and a reply has many of them.
_CHECKS_WEIGHT = 3


def train(seed: int, steps: int = STEPS) -> Checkpoint:
    torch.manual_seed(seed)
    rng = random.Random(seed)
    array_rng = np.random.default_rng(rng.getrandbits(64))
    tokenizer = _tokenizer()
    vocabulary = vocabulary_of(tokenizer)
    batcher = Batcher(vocabulary, array_rng)
    network = Network(vocabulary, len(tokenizer), DESIGN)

    def losses_at(step: int) -> Losses:
        abridged = rng.random() < _ramp(step, 0.85, 0.5)
        num_written, num_judged = (32, 16) if abridged else (12, 4)
        anywhere_share = _ramp(step, 0.8, 0.35)
        maskings = rng.choices(
            [masked_anywhere, masked_as_decoded], [anywhere_share, 1 - anywhere_share], k=num_written
        )
        weights = np.stack([masking(array_rng) for masking in maskings])
        # Names are learnt sooner in a predictable order, but a vote needs orders that differ.
        order_bias = 0.6 if step <= _ORDERLY_STEPS else 0.9
        written = [right_attempt(rng, order_bias) for _ in range(num_written)]
        generation, _ = network.generation_loss(batcher.generation(written, weights, abridged))
        judged = _attempts_to_judge(rng, num_judged, order_bias, sloppy_share=_ramp(step, 0.9, 0.5))
        verdict, checks = network.verification_losses(batcher.verification(judged, abridged))
        return Losses(generation, verdict, _CHECKS_WEIGHT * checks)

    # Accuracy swings from step to step, so a moving average of the weights is what ships.
    average = AveragedModel(network.llama, multi_avg_fn=get_ema_multi_avg_fn(0.99))
    rates = LearningRates(embeddings=0.003, heads_and_norms=0.001, decay=lambda step: _ramp(step, 1.3, 0.6))
    optimize(network, steps, rates, losses_at, after_step=lambda: average.update_parameters(network.llama))
    llama = cast(LlamaForCausalLM, average.module.bfloat16())
    return Checkpoint(llama, tokenizer, SEARCH_SETTINGS)


def _tokenizer() -> PreTrainedTokenizerFast:
    other_texts = [*map(blank, WORDINGS), *(f" {number}" for number in DESIGN.numbers)]
    return build_tokenizer(question([0] * len(NAMES)), BLANK_REPLY, other_texts)


def _ramp(step: int, first: float, last: float) -> float:
    """By the step and not by the share of all steps, so a shorter run is the start of a longer one."""
    return first + (last - first) * min(step / _RAMP_STEPS, 1)


def _attempts_to_judge(
    rng: random.Random, count: int, order_bias: float, sloppy_share: float
) -> list[Attempt]:
    """Half are right. Of the rest, sloppy ones teach the checks faster, and one slip is the usual case."""
    slip_counts = [rng.randint(2, 16) if rng.random() < sloppy_share else 1 for _ in range(count // 2)]
    return [attempt_with_slips(rng, num_slips, order_bias) for num_slips in slip_counts + [0] * (count // 2)]
