"""Verifiers that ask a judge outside the engine, whose steps go on meanwhile."""

from collections.abc import Hashable
from typing import cast

from vllm_prism.config.settings import Settings
from vllm_prism.decoding.model_info import ModelInfo
from vllm_prism.decoding.rows import Rounds
from vllm_prism.verifiers.base import TextVerifier
from vllm_prism.verifiers.judges.base import Judge
from vllm_prism.verifiers.prompt import TextPrompt


class JudgedVerifier(TextVerifier):
    _prompt: TextPrompt

    @classmethod
    def prompt(cls, settings: Settings, model: ModelInfo, question: str, prefill: str) -> TextPrompt:
        return TextPrompt(question, prefill, settings.verifier_prompt, settings.verifier_data)

    def _score_answers(self, answers: list[str], is_final: bool) -> Rounds[list[float]]:
        return (yield cast(Judge, self._model.external).submit(self._prompt, answers, is_final))


class FunctionVerifier(JudgedVerifier):
    refused_settings = ("verifier_prompt",)
    goes_on = ""

    def _stage(self, is_final: bool) -> Hashable:
        return is_final
