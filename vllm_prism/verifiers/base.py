"""What a verifier is."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any, ClassVar, NamedTuple

from vllm_prism.config.settings import Settings
from vllm_prism.config.verifier_prompts import UNFINISHED
from vllm_prism.decoding.model_info import ModelInfo
from vllm_prism.decoding.rows import Rounds
from vllm_prism.decoding.stopping import End
from vllm_prism.decoding.trajectory import Trajectory
from vllm_prism.verifiers.prompt import Prompt


class Hypothesis(NamedTuple):
    """A trajectory's answer, with the likeliest token at each mask that is left.

    With `is_beginning`, the verifier should be told that the answer goes on past what the model could guess.
    """

    trajectory: Trajectory
    text: str
    end: End
    is_beginning: bool = False


class Verifier(ABC):
    """Scores the hypotheses of one search. Its class methods run in the front end, before any compute.

    Attributes:
        refused_settings: Those that a request may think shape it, and that don't.
    """

    refused_settings: ClassVar[tuple[str, ...]] = ()
    num_calls = 0
    num_computed_tokens = 0

    def __init__(self, model: ModelInfo, prompt: Prompt | None) -> None:
        self._model = model
        self._prompt = prompt

    @classmethod
    def unavailable(cls, settings: Settings, model: ModelInfo) -> str | None:
        """Why this engine can't run it, if so."""
        return None

    @classmethod
    def prompt(cls, settings: Settings, model: ModelInfo, question: str, prefill: str) -> Prompt | None:
        """What it will put each answer into, if it reads them."""
        return None

    @abstractmethod
    def score(self, hypotheses: list[Hypothesis], step: int) -> Rounds[list[float]]:
        """How likely each is to be right, from 0 to 1. `step` is 0 for finished candidates.

        It is a generator, so that it can wait for a forward. One that needs none starts with `yield from ()`.
        """


class TextVerifier(Verifier):
    """One that reads only an answer's text, and so is not asked about the same one twice.

    Attributes:
        goes_on: What it puts after an answer that is only a beginning.
    """

    goes_on: ClassVar[str] = UNFINISHED
    _prompt: Any

    def __init__(self, model: ModelInfo, prompt: Prompt | None) -> None:
        super().__init__(model, prompt)
        self._scores: dict[Hashable, dict[str, float]] = {}

    def score(self, hypotheses: list[Hypothesis], step: int) -> Rounds[list[float]]:
        self.num_calls += len(hypotheses)
        texts, is_final = [own.text + self.goes_on * own.is_beginning for own in hypotheses], step == 0
        known = self._scores.setdefault(self._stage(is_final), {})
        if unseen := [text for text in dict.fromkeys(texts) if text not in known]:
            scores = yield from self._score_answers(
                [self._prompt.prefill + text for text in unseen], is_final
            )
            known.update(zip(unseen, scores, strict=True))
        return [known[text] for text in texts]

    def _stage(self, is_final: bool) -> Hashable:
        """Within one, a text always has the same score."""
        return None

    @abstractmethod
    def _score_answers(self, answers: list[str], is_final: bool) -> Rounds[list[float]]: ...
