"""The operator's verifier, from transformers: a language model asked for Yes or No, or a reward model."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from vllm.config import VllmConfig
from vllm.tokenizers import cached_get_tokenizer

from vllm_prism.config.engine_options import operator_options
from vllm_prism.decoding.model_info import ModelInfo
from vllm_prism.engine.sample.verdict import yes_probability
from vllm_prism.verifiers.reward import RewardModelInfo

# The label of a two-way classifier that stands for a good answer is the second, unless it says otherwise.
_BAD_LABELS = ("no", "bad", "wrong", "incorrect", "false", "negative", "rejected")


def load_verifier(external: object, vllm_config: VllmConfig, device: torch.device) -> "VerifierModel | None":
    if isinstance(external, RewardModelInfo):
        return _RewardModel(external, vllm_config, device)
    return _LanguageModel(external, vllm_config, device) if isinstance(external, ModelInfo) else None


class VerifierModel(ABC):
    def __init__(self, kind: Any, max_length: int, vllm_config: VllmConfig, device: torch.device) -> None:
        config, name = vllm_config.model_config, operator_options(vllm_config).verifier_model
        model, loading = kind.from_pretrained(
            name,
            dtype=config.dtype,
            trust_remote_code=config.hf_config.trusts_verifier,
            output_loading_info=True,
        )
        if missing := sorted(loading["missing_keys"]):
            raise ValueError(
                f"The verifier {name} lacks tensors that would be left random, such as {missing[0]}."
            )
        self._model = model.to(device).eval()
        self._device = device
        self._max_length = max_length
        self._token_budget = vllm_config.scheduler_config.max_num_batched_tokens

    def score(self, prompts: list[list[int]]) -> list[float]:
        """Longest first, in batches that fit the token budget with their padding."""
        order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
        parts, done = [], 0
        while done < len(order):
            size = self._token_budget // len(prompts[order[done]])
            parts.append(self._score_batch([prompts[index] for index in order[done : done + size]]))
            done += size
        scores = dict(zip(order, torch.cat(parts).tolist(), strict=True))
        return [scores[index] for index in range(len(prompts))]

    def profile_run(self) -> None:
        # One prompt is shorter, since padding brings in an attention mask.
        prompts = [[0] * self._max_length] * (self._token_budget // self._max_length)
        self.score([*prompts[1:], [0] * (self._max_length - 1)])

    @abstractmethod
    def _score_batch(self, prompts: list[list[int]]) -> torch.Tensor: ...

    def _padded(self, prompts: list[list[int]], padding: int, side: str) -> tuple[torch.Tensor, torch.Tensor]:
        """The tokens, and the attention mask."""
        rows = list(map(torch.tensor, prompts))
        padded = nn.utils.rnn.pad_sequence(rows, True, -1, side).to(self._device)
        return padded.masked_fill(padded < 0, padding), (padded >= 0).long()


class _Float32Rows(nn.Module):
    """Some rows of an output head. The model goes on to scale or cap their logits as it would all."""

    def __init__(self, head: nn.Linear, ids: list[int]) -> None:
        super().__init__()
        self.weight = head.weight.detach()[ids].float()
        self.bias = None if head.bias is None else head.bias.detach()[ids].float()

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return nn.functional.linear(hidden.float(), self.weight, self.bias)


class _LanguageModel(VerifierModel):
    def __init__(self, info: ModelInfo, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(AutoModelForCausalLM, info.max_length, vllm_config, device)
        self._num_yes = len(info.vocabulary.yes_ids)
        ids = [*info.vocabulary.yes_ids, *info.vocabulary.no_ids]
        self._model.set_output_embeddings(_Float32Rows(self._model.get_output_embeddings(), ids))

    def _score_batch(self, prompts: list[list[int]]) -> torch.Tensor:
        tokens, is_token = self._padded(prompts, 0, "left")
        output = self._model(
            input_ids=tokens,
            attention_mask=is_token,
            position_ids=(is_token.cumsum(1) - 1).clamp(min=0),
            logits_to_keep=1,
            use_cache=False,
        )
        return yes_probability(output.logits[:, -1], self._num_yes)


class _RewardModel(VerifierModel):
    def __init__(self, info: RewardModelInfo, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(AutoModelForSequenceClassification, info.max_length, vllm_config, device)
        config, trust = self._model.config, vllm_config.model_config.hf_config.trusts_verifier
        config.use_cache = False
        tokenizer: Any = cached_get_tokenizer(
            config.name_or_path, tokenizer_mode="hf", trust_remote_code=trust
        )
        has_segments = "token_type_ids" in tokenizer.model_input_names and not tokenizer.chat_template
        self._separator = tokenizer.sep_token_id if has_segments else None
        self._text_config = config.get_text_config()
        self._padding = self._text_config.pad_token_id
        self._sign = -1 if str(config.id2label.get(1)).lower() in _BAD_LABELS else 1

    def _score_batch(self, prompts: list[list[int]]) -> torch.Tensor:
        padding = self._padding
        if padding is None:
            # A decoder's head reads the last token that is not padding, so any that ends no prompt will do.
            padding = min(set(range(len(prompts) + 1)) - {prompt[-1] for prompt in prompts})
            self._text_config.pad_token_id = padding
        tokens, is_token = self._padded(prompts, padding, "right")
        segments = {}
        if self._separator is not None:
            is_separator = (tokens == self._separator).long()
            segments["token_type_ids"] = (is_separator.cumsum(1) - is_separator).clamp(max=1)
        # In float64, where the sigmoid still tells large rewards apart.
        logits = self._model(input_ids=tokens, attention_mask=is_token, **segments).logits.double()
        reward = logits[:, 0] if logits.shape[1] == 1 else self._sign * (logits[:, 1] - logits[:, 0])
        return reward.sigmoid()
