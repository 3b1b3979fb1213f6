"""Verifiers that take a forward of a language model in the engine."""

from typing import cast

from vllm_prism.config.settings import NEEDS_A_VERIFIER, Settings
from vllm_prism.decoding.model_info import ModelInfo
from vllm_prism.decoding.rows import Rounds, Row
from vllm_prism.verifiers.base import TextVerifier
from vllm_prism.verifiers.prompt import VerifierPrompt


class SelfVerifier(TextVerifier):
    """The model's own probability of Yes against No."""

    _prompt: VerifierPrompt

    @classmethod
    def unavailable(cls, settings: Settings, model: ModelInfo) -> str | None:
        if settings.initial_width > 1 and not model.vocabulary.has_yes_and_no:
            return "this model has no single token for Yes or for No; use confidence"
        return None

    @classmethod
    def prompt(cls, settings: Settings, model: ModelInfo, question: str, prefill: str) -> VerifierPrompt:
        return VerifierPrompt.build(
            model, settings.verifier_prompt, question, prefill, settings.verifier_readout
        )

    def row(self, answer: str) -> Row:
        """The prompt for a whole answer, however long."""
        return self._prompt.row(self._model.vocabulary, answer)

    def _score_answers(self, answers: list[str], is_final: bool) -> Rounds[list[float]]:
        rows = list(map(self._fitted_row, answers))
        self.num_computed_tokens += sum(row.length for row in rows)
        predictions = yield rows
        return [prediction.yes_probabilities[0] for prediction in predictions]

    def _fitted_row(self, answer: str) -> Row:
        # Text can encode to more tokens than it was sampled as. The end of an answer matters most.
        while (row := self.row(answer)).length > self._prompt.max_length and answer:
            answer = answer[len(answer) // 10 + 1 :]
        return row


class OtherModelVerifier(SelfVerifier):
    """The same question, put to the operator's causal language model."""

    @classmethod
    def unavailable(cls, settings: Settings, model: ModelInfo) -> str | None:
        return None if model.external else NEEDS_A_VERIFIER

    @classmethod
    def prompt(cls, settings: Settings, model: ModelInfo, question: str, prefill: str) -> VerifierPrompt:
        external = cast(ModelInfo, model.external)
        return VerifierPrompt.build(external, settings.verifier_prompt, question, prefill, "last")

    def row(self, answer: str) -> Row:
        return self._prompt.row(cast(ModelInfo, self._model.external).vocabulary, answer, external=True)
