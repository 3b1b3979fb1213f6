"""Train the demo model: `python -m vllm_prism.demo.train --out DIR`. The defaults made the packaged one."""

import argparse
import random
import time
from pathlib import Path

import torch
from transformers import LlamaForCausalLM, PreTrainedTokenizerFast

from vllm_prism.decoding.vocabulary import Vocabulary
from vllm_prism.demo.task import LIST_LENGTH, LIST_LENGTHS, Problem, draw_problem
from vllm_prism.demo.train.batches import BLOCK_LENGTH, MAX_TOKENS, Batcher
from vllm_prism.demo.train.export import save_checkpoint
from vllm_prism.demo.train.network import Network
from vllm_prism.demo.train.tokenizer import END_OF_TURN, build_tokenizer

STEPS = 5000
_ROWS = 24
_OWN_HYPOTHESES = 4
_LONGER_CANVASES = range(MAX_TOKENS + BLOCK_LENGTH, 129, BLOCK_LENGTH)
_WARMUP_STEPS = 50
_LOG_INTERVAL = 250


def train(tokenizer: PreTrainedTokenizerFast, seed: int, steps: int, list_length: int) -> LlamaForCausalLM:
    torch.manual_seed(seed)
    rng = random.Random(seed)
    end_ids = [tokenizer.vocab[END_OF_TURN], tokenizer.eos_token_id]
    vocabulary = Vocabulary(tokenizer, tokenizer.mask_token_id, end_ids)
    batcher = Batcher(vocabulary, rng)
    network = Network(vocabulary, len(tokenizer))
    optimizers = _optimizers(network)
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / _WARMUP_STEPS, 1, 2 - 2 * step / steps)
        )
        for optimizer in optimizers
    ]

    def draw_problems(count: int) -> list[Problem]:
        return [draw_problem(rng, list_length, held_out=False) for _ in range(count)]

    started = time.monotonic()
    loss_sums = torch.zeros(3)
    for step in range(1, steps + 1):
        progress = step / steps
        problems = draw_problems(_ROWS)
        canvas_length = rng.choice(_LONGER_CANVASES) if rng.random() < 0.05 else MAX_TOKENS
        with torch.autocast("cpu", torch.bfloat16):
            generation, hypotheses = network.generation_loss(batcher.generation(problems, canvas_length))
            attempts = []
            if progress > 0.35:
                own = zip(
                    problems, map(batcher.stated_numbers, hypotheses[:_OWN_HYPOTHESES].tolist()), strict=False
                )
                attempts = [(problem, stated) for problem, stated in own if stated]
            unrelated_share = max(0.1, 0.9 - 2 * progress)
            for problem in draw_problems(_ROWS - len(attempts)):
                invent = (
                    batcher.unrelated_numbers if rng.random() < unrelated_share else batcher.plausible_numbers
                )
                attempts.append((problem, invent(problem)))
            verdict, checks = network.verification_losses(batcher.verification(attempts))

        (0.5 * generation + verdict + checks).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()

        loss_sums += torch.stack([generation, verdict, checks]).detach()
        if step % _LOG_INTERVAL == 0:
            losses = "generation {:.3f}, verdict {:.3f}, checks {:.3f}".format(*loss_sums / _LOG_INTERVAL)
            print(f"step {step}/{steps}, {time.monotonic() - started:.0f} s, loss: {losses}", flush=True)
            loss_sums.zero_()
    return network.llama


def _optimizers(network: Network) -> list[torch.optim.Optimizer]:
    decoder = network.llama.model
    matrices = [parameter for parameter in decoder.layers.parameters() if parameter.ndim == 2]
    embeddings = decoder.embed_tokens.weight
    taken = {*matrices, embeddings}
    heads_and_norms = [parameter for parameter in network.parameters() if parameter not in taken]
    groups = [{"params": [embeddings], "lr": 0.01}, {"params": heads_and_norms, "lr": 0.003}]
    return [
        torch.optim.Muon(matrices, lr=0.01, weight_decay=0.03),
        torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=0.0, fused=True),
    ]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m vllm_prism.demo.train", description="Train the demo model."
    )
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="where to write the checkpoint"
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=STEPS, metavar="N", help="default: %(default)s")
    parser.add_argument(
        "--list-length",
        type=int,
        default=LIST_LENGTH,
        choices=LIST_LENGTHS,
        metavar="N",
        help="how many numbers a question lists; more is harder (default: %(default)s)",
    )
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error(f"--steps must be at least 1, got {args.steps}")
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out: {error}")

    # Sums split over threads round differently, which would tie the weights to the number of cores.
    torch.set_num_threads(1)
    tokenizer = build_tokenizer()
    save_checkpoint(train(tokenizer, args.seed, args.steps, args.list_length), tokenizer, args.out)
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    main()
