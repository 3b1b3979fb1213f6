"""A causal language model from transformers, asked for Yes or No."""

from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM
from vllm.config import VllmConfig

from vllm_prism.decoding.model_info import ModelInfo
from vllm_prism.engine.sample.verdict import yes_probability


class _Float32Rows(nn.Module):
    """Some rows of an output head. The model goes on to scale or cap their logits as it would all."""

    def __init__(self, head: nn.Linear, ids: list[int]) -> None:
        super().__init__()
        self.weight = head.weight.detach()[ids].float()
        self.bias = None if head.bias is None else head.bias.detach()[ids].float()

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return nn.functional.linear(hidden.float(), self.weight, self.bias)


class VerifierModel:
    def __init__(
        self, name: str, model_info: ModelInfo, vllm_config: VllmConfig, device: torch.device
    ) -> None:
        config = vllm_config.model_config
        load: Any = AutoModelForCausalLM.from_pretrained
        model, loading = load(
            name, dtype=config.dtype, trust_remote_code=config.trust_remote_code, output_loading_info=True
        )
        if missing := sorted(loading["missing_keys"]):
            raise ValueError(
                f"The verifier {name} lacks tensors that would be left random, such as {missing[0]}."
            )
        self._model = model.to(device).eval()
        self._device = device
        self._max_length = model_info.max_length
        self._token_budget = vllm_config.scheduler_config.max_num_batched_tokens
        vocabulary = model_info.vocabulary
        self._num_yes = len(vocabulary.yes_ids)
        ids = [*vocabulary.yes_ids, *vocabulary.no_ids]
        model.set_output_embeddings(_Float32Rows(model.get_output_embeddings(), ids))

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

    def _score_batch(self, prompts: list[list[int]]) -> torch.Tensor:
        length = len(prompts[0])
        padded = torch.tensor([[-1] * (length - len(prompt)) + prompt for prompt in prompts]).to(self._device)
        is_token = (padded >= 0).long()
        output = self._model(
            input_ids=padded.clamp(min=0),
            attention_mask=is_token,
            position_ids=(is_token.cumsum(1) - 1).clamp(min=0),
            logits_to_keep=1,
            use_cache=False,
        )
        return yes_probability(output.logits[:, -1], self._num_yes)
