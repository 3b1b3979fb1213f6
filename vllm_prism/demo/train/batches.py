"""What the network trains on: partly masked replies to fill in, and right or wrong replies to judge."""

from dataclasses import dataclass

import torch

from vllm_prism.config.conventions import Conventions
from vllm_prism.decoding.model_info import ModelInfo
from vllm_prism.decoding.vocabulary import Vocabulary
from vllm_prism.demo.train.tokenizer import MAX_SEQUENCE_LENGTH, VERIFIER_PROMPT
from vllm_prism.verifiers.prompt import VerifierPrompt


@dataclass(frozen=True)
class GenerationBatch:
    tokens: torch.Tensor  # [rows, prompt + canvas]
    targets: torch.Tensor  # [rows, canvas]
    weights: torch.Tensor  # [rows, canvas], zero where nothing is masked
    position_ids: torch.Tensor | None = None  # [1, prompt + canvas], if the rows leave tokens out


@dataclass(frozen=True)
class VerificationBatch:
    tokens: torch.Tensor  # [rows, length]
    verdict_position: int
    verdicts: torch.Tensor  # [rows], the id of Yes or No
    check_positions: list[int]
    check_failed: torch.Tensor  # [rows, checks]
    check_numbers: torch.Tensor  # [rows, checks], the number that follows from what the reply states
    position_ids: torch.Tensor | None = None  # [1, length], if the rows leave tokens out


def verifier_row(vocabulary: Vocabulary, question: str, reply: str) -> tuple[list[int], int]:
    """The tokens that a search gives its verifier, and where it reads the verdict."""
    model = ModelInfo(vocabulary, Conventions(), MAX_SEQUENCE_LENGTH)
    prompt = VerifierPrompt.build(model, VERIFIER_PROMPT, question, prefill="", readout="mask")
    row = prompt.row(vocabulary, reply)
    return row.tokens.tolist(), row.reads[0]
