from vllm_prism.config.settings import Settings
from vllm_prism.decoding.model_info import ModelInfo
from vllm_prism.decoding.rows import Rounds, Row
from vllm_prism.verifiers.base import Hypothesis, Verifier
from vllm_prism.verifiers.prompt import VerifierPrompt


class SelfVerifier(Verifier):
    """The model's own probability of Yes against No. A text that it has scored costs no second forward."""

    _prompt: VerifierPrompt

    def __init__(self, model: ModelInfo, prompt: VerifierPrompt | None) -> None:
        super().__init__(model, prompt)
        self._scores: dict[str, float] = {}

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

    def score(self, hypotheses: list[Hypothesis], step: int) -> Rounds[list[float]]:
        self.num_calls += len(hypotheses)
        texts = [hypothesis.text for hypothesis in hypotheses]
        if unseen := [text for text in dict.fromkeys(texts) if text not in self._scores]:
            rows = [self._fitted_row(self._prompt.prefill + text) for text in unseen]
            self.num_computed_tokens += sum(row.length for row in rows)
            predictions = yield rows
            for text, prediction in zip(unseen, predictions, strict=True):
                self._scores[text] = prediction.yes_probabilities[0]
        return [self._scores[text] for text in texts]

    def row(self, answer: str) -> Row:
        """The prompt for a whole answer, however long."""
        return self._prompt.row(self._model.vocabulary, answer)

    def _fitted_row(self, answer: str) -> Row:
        # Text can encode to more tokens than it was sampled as. The end of an answer matters most.
        while (row := self.row(answer)).length > self._prompt.max_length and answer:
            answer = answer[len(answer) // 10 + 1 :]
        return row
