"""The optimizers, and the loop that steps them."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from vllm_prism.demo.train.network import Network

_WARMUP_STEPS = 50
_LOG_INTERVAL = 250


class Losses(NamedTuple):
    generation: torch.Tensor
    verdict: torch.Tensor
    checks: torch.Tensor


@dataclass(frozen=True)
class LearningRates:
    """The peak rates outside the layers' matrices, and the share of every peak that is left after a step."""

    embeddings: float
    heads_and_norms: float
    decay: Callable[[int], float]


def optimize(
    network: Network,
    steps: int,
    rates: LearningRates,
    losses_at: Callable[[int], Losses],
    after_step: Callable[[], None] = lambda: None,
) -> None:
    optimizers = _optimizers(network, rates)
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / _WARMUP_STEPS, 1, rates.decay(step))
        )
        for optimizer in optimizers
    ]
    started = time.monotonic()
    loss_sums = torch.zeros(3)
    for step in range(1, steps + 1):
        with torch.autocast("cpu", torch.bfloat16):
            losses = losses_at(step)
        (0.5 * losses.generation + losses.verdict + losses.checks).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        after_step()

        loss_sums += torch.stack(losses).detach()
        if step % _LOG_INTERVAL == 0:
            means = "generation {:.3f}, verdict {:.3f}, checks {:.3f}".format(*loss_sums / _LOG_INTERVAL)
            print(f"step {step}/{steps}, {time.monotonic() - started:.0f} s, loss: {means}", flush=True)
            loss_sums.zero_()


def _optimizers(network: Network, rates: LearningRates) -> list[torch.optim.Optimizer]:
    decoder = network.llama.model
    matrices = [parameter for parameter in decoder.layers.parameters() if parameter.ndim == 2]
    embeddings = decoder.embed_tokens.weight
    taken = {*matrices, embeddings}
    heads_and_norms = [parameter for parameter in network.parameters() if parameter not in taken]
    groups = [
        {"params": [embeddings], "lr": rates.embeddings},
        {"params": heads_and_norms, "lr": rates.heads_and_norms},
    ]
    return [
        torch.optim.Muon(matrices, lr=0.01, weight_decay=0.03),
        torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=0.0, fused=True),
    ]
