"""The network in training: a small Llama run bidirectionally, and its losses."""

import math
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F
from transformers import LlamaConfig, LlamaForCausalLM

from vllm_prism.decoding.vocabulary import Vocabulary
from vllm_prism.demo.train.batches import GenerationBatch, VerificationBatch

_WIDTH = 128


@dataclass(frozen=True)
class Design:
    """Where the toys' networks differ.

    Attributes:
        numbers: Those that are one token each, from zero.
        number_prefixes: What may stand before the digits in such a token.
        number_periods: Of the Fourier features that those tokens start from.
    """

    numbers: range
    number_prefixes: tuple[str, ...]
    number_periods: tuple[int, ...]
    rope_theta: float


class Network(nn.Module):
    """`llama` is what ships. The two check heads only shape its training.

    A lone Yes/No label is too weak a signal: the verdict stays at chance. So the heads ask the input of the
    last layer for the outcome of each check, which leaves that layer only to collect them.
    """

    def __init__(self, vocabulary: Vocabulary, vocab_size: int, design: Design) -> None:
        super().__init__()
        settings = {
            "vocab_size": vocab_size,
            "hidden_size": _WIDTH,
            "intermediate_size": 192,
            "num_hidden_layers": 4,
            "num_attention_heads": 4,
            "rms_norm_eps": 1e-5,
            "rope_parameters": {"rope_type": "default", "rope_theta": design.rope_theta},
            "initializer_range": 0.04,
            "use_cache": False,
        }
        # On a CPU, with rows this short, eager attention trains twice as fast as SDPA.
        self.llama = LlamaForCausalLM(LlamaConfig.from_dict(settings, attn_implementation="eager"))
        self.failure_head = nn.Linear(_WIDTH, 1)
        self.number_head = nn.Linear(_WIDTH, len(design.numbers), bias=False)
        self._initialize_tokens(vocabulary, design)

    def generation_loss(self, batch: GenerationBatch) -> tuple[torch.Tensor, torch.Tensor]:
        """The loss, and each row's hypothesis: its canvas completed with the argmax."""
        canvas = slice(-batch.targets.shape[1], None)
        masked = batch.weights > 0
        _, output = self.read(batch.tokens, batch.position_ids)
        logits = self.llama.lm_head(output[:, canvas][masked])
        losses = F.cross_entropy(logits, batch.targets[masked], reduction="none")
        hypotheses = batch.targets.masked_scatter(masked, logits.argmax(dim=-1))
        return (losses * batch.weights[masked]).sum() / len(batch.tokens), hypotheses

    def verification_losses(self, batch: VerificationBatch) -> tuple[torch.Tensor, torch.Tensor]:
        """The loss of the verdict, and that of the checks."""
        last_layer_input, output = self.read(batch.tokens, batch.position_ids)
        verdict_logits = self.llama.lm_head(output[:, batch.verdict_position])
        checks = F.rms_norm(last_layer_input[:, batch.check_positions], [_WIDTH])
        failure = F.binary_cross_entropy_with_logits(
            self.failure_head(checks)[..., 0], batch.check_failed.float()
        )
        number = F.cross_entropy(self.number_head(checks).flatten(0, 1), batch.check_numbers.flatten())
        return F.cross_entropy(verdict_logits, batch.verdicts), 4 * failure + number

    def read(
        self, tokens: torch.Tensor, position_ids: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The last layer's input and its normalized output, each [rows, length, width]."""
        length = tokens.shape[1]
        # A ready-made additive mask replaces the causal one.
        see_everything = torch.zeros(1, 1, length, length, dtype=torch.bfloat16)
        output = self.llama.model(
            tokens, attention_mask=see_everything, position_ids=position_ids, output_hidden_states=True
        )
        return output.hidden_states[-2], output.last_hidden_state

    @torch.no_grad()
    def _initialize_tokens(self, vocabulary: Vocabulary, design: Design) -> None:
        """Start numbers as points on circles, where adding is a rotation and so quick to learn."""
        angles = 2 * math.pi * torch.tensor(design.numbers)[:, None] / torch.tensor(design.number_periods)
        waves = torch.cat([angles.cos(), angles.sin()], dim=1)
        features = F.pad(waves, (0, _WIDTH - waves.shape[1]))
        embeddings, head = self.llama.model.embed_tokens.weight, self.llama.lm_head.weight
        embeddings.normal_(std=0.5)
        for prefix in design.number_prefixes:
            ids = [vocabulary.encode(f"{prefix}{number}")[0] for number in design.numbers]
            spelling = torch.randn(_WIDTH)
            embeddings[ids] = 0.1 * embeddings[ids] + 0.3 * spelling + 1.5 * features
            head[ids] = 0.1 * head[ids] + 0.04 * spelling + 0.2 * features.roll(waves.shape[1], dims=1)
        self.number_head.weight.copy_(0.2 * features.roll(waves.shape[1], dims=1))
