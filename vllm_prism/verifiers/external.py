from vllm_prism.config.settings import Settings
from vllm_prism.decoding.model_info import ModelInfo
from vllm_prism.decoding.rows import Row
from vllm_prism.verifiers.language_model import SelfVerifier
from vllm_prism.verifiers.prompt import VerifierPrompt


class ExternalVerifier(SelfVerifier):
    """The same question, put to the operator's causal language model."""

    @classmethod
    def unavailable(cls, settings: Settings, model: ModelInfo) -> str | None:
        return None if model.external else "external needs an engine started with --prism-verifier-model"

    @classmethod
    def prompt(cls, settings: Settings, model: ModelInfo, question: str, prefill: str) -> VerifierPrompt:
        assert model.external is not None
        return VerifierPrompt.build(model.external, settings.verifier_prompt, question, prefill, "last")

    def row(self, answer: str) -> Row:
        assert self._model.external is not None
        return self._prompt.row(self._model.external.vocabulary, answer, external=True)
