"""What a verifier is."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from vllm_prism.config.settings import Settings
from vllm_prism.decoding.model_info import ModelInfo
from vllm_prism.decoding.rows import Rounds
from vllm_prism.decoding.stopping import End
from vllm_prism.decoding.trajectory import Trajectory
from vllm_prism.verifiers.prompt import VerifierPrompt


class Hypothesis(NamedTuple):
    """A trajectory's answer, with the likeliest token at each mask that is left."""

    trajectory: Trajectory
    text: str
    end: End


class Verifier(ABC):
    """Scores the hypotheses of one search. Its class methods run in the front end, before any compute."""

    num_calls = 0
    num_computed_tokens = 0

    def __init__(self, model: ModelInfo, prompt: VerifierPrompt | None) -> None:
        self._model = model
        self._prompt = prompt

    @classmethod
    def unavailable(cls, settings: Settings, model: ModelInfo) -> str | None:
        """Why this engine can't run it, if so."""
        return None

    @classmethod
    def prompt(
        cls, settings: Settings, model: ModelInfo, question: str, prefill: str
    ) -> VerifierPrompt | None:
        """What it will put to a language model, if it asks one."""
        return None

    @abstractmethod
    def score(self, hypotheses: list[Hypothesis], step: int) -> Rounds[list[float]]:
        """How likely each is to be right, from 0 to 1. `step` is 0 for finished candidates.

        It is a generator, so that it can wait for a forward. One that needs none starts with `yield from ()`.
        """
