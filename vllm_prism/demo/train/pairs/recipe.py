"""What the pairs toy sees at each step of its training."""

import random

import torch

from vllm_prism.demo.pairs import LARGEST_NUMBER, LIST_LENGTH, Problem, draw_problem
from vllm_prism.demo.train.export import Checkpoint
from vllm_prism.demo.train.loop import LearningRates, Losses, optimize
from vllm_prism.demo.train.network import Design, Network
from vllm_prism.demo.train.pairs.batches import BLOCK_LENGTH, MAX_TOKENS, Batcher
from vllm_prism.demo.train.tokenizer import VERIFIER_PROMPT, build_tokenizer, vocabulary_of

STEPS = 5000
DESIGN = Design(
    numbers=range(2 * LARGEST_NUMBER + 1),
    number_prefixes=("", " "),
    number_periods=(2, 3, 5, 7, 11, 19, 41, 128),
    rope_theta=100.0,
)
SEARCH_SETTINGS = {
    "max_tokens": MAX_TOKENS,
    "block_length": BLOCK_LENGTH,
    "verifier_prompt": VERIFIER_PROMPT,
}
_ROWS = 24
_OWN_HYPOTHESES = 4
_LONGER_CANVASES = range(MAX_TOKENS + BLOCK_LENGTH, 129, BLOCK_LENGTH)


def train(seed: int, steps: int = STEPS, list_length: int = LIST_LENGTH) -> Checkpoint:
    torch.manual_seed(seed)
    rng = random.Random(seed)
    example = Problem((1, 2), 1, 2)
    spellings = [f"{number} {number}" for number in DESIGN.numbers]
    tokenizer = build_tokenizer(example.question, example.reply, spellings)
    vocabulary = vocabulary_of(tokenizer)
    batcher = Batcher(vocabulary, rng)
    network = Network(vocabulary, len(tokenizer), DESIGN)

    def draw_problems(count: int) -> list[Problem]:
        return [draw_problem(rng, list_length, held_out=False) for _ in range(count)]

    def losses_at(step: int) -> Losses:
        progress = step / steps
        problems = draw_problems(_ROWS)
        canvas_length = rng.choice(_LONGER_CANVASES) if rng.random() < 0.05 else MAX_TOKENS
        generation, hypotheses = network.generation_loss(batcher.generation(problems, canvas_length))
        attempts = []
        if progress > 0.35:
            own = zip(
                problems, map(batcher.stated_numbers, hypotheses[:_OWN_HYPOTHESES].tolist()), strict=False
            )
            attempts = [(problem, stated) for problem, stated in own if stated]
        unrelated_share = max(0.1, 0.9 - 2 * progress)
        for problem in draw_problems(_ROWS - len(attempts)):
            is_unrelated = rng.random() < unrelated_share
            invent = batcher.unrelated_numbers if is_unrelated else batcher.plausible_numbers
            attempts.append((problem, invent(problem)))
        return Losses(generation, *network.verification_losses(batcher.verification(attempts)))

    rates = LearningRates(embeddings=0.01, heads_and_norms=0.003, decay=lambda step: 2 - 2 * step / steps)
    optimize(network, steps, rates, losses_at)
    return Checkpoint(network.llama, tokenizer, SEARCH_SETTINGS)
