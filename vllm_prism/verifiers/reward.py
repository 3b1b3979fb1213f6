"""A reward model, which is shown the question and the answer as it was in training."""

from dataclasses import dataclass
from typing import cast

from vllm_prism.config.settings import Settings
from vllm_prism.decoding.model_info import ModelInfo
from vllm_prism.decoding.vocabulary import Vocabulary
from vllm_prism.verifiers.language_model import OtherModelVerifier
from vllm_prism.verifiers.prompt import VerifierPrompt


@dataclass(frozen=True)
class RewardModelInfo:
    """`exchange` is the markup before, between and after a question and its answer."""

    vocabulary: Vocabulary
    max_length: int
    exchange: tuple[str, str, str]


class RewardVerifier(OtherModelVerifier):
    refused_settings = ("verifier_prompt",)
    goes_on = ""

    @classmethod
    def prompt(cls, settings: Settings, model: ModelInfo, question: str, prefill: str) -> VerifierPrompt:
        reward = cast(RewardModelInfo, model.external)
        encode = reward.vocabulary.encode
        opening, between, closing = map(reward.vocabulary.split_markup, reward.exchange)
        head, asked = encode(opening.before) + opening.ids, opening.after + question + between.before
        if between.ids:
            head, asked = head + encode(asked) + between.ids, ""
        pieces = [asked + between.after, closing.before]
        tail = closing.ids + encode(closing.after)
        spare = reward.max_length - len(head) - len(encode(prefill.join(pieces))) - len(tail)
        return VerifierPrompt(head, pieces, tail, 1, prefill, reward.max_length, spare)
