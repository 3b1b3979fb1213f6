"""How likely a hypothesis is to be right, by whichever verifier the settings name."""

from dataclasses import dataclass
from typing import NamedTuple

from vllm_prism.search import seeds
from vllm_prism.search.ending import End
from vllm_prism.search.family import Conventions
from vllm_prism.search.rows import YES, Rounds, Row
from vllm_prism.search.settings import Settings
from vllm_prism.search.trajectory import Trajectory
from vllm_prism.search.verifier import verifier_message, verifier_tokens
from vllm_prism.search.vocabulary import Vocabulary


@dataclass(frozen=True)
class Model:
    """All that a search knows of the engine that runs it.

    Attributes:
        max_length: The longest row.
        external: The external verifier, if the operator named one.
    """

    vocabulary: Vocabulary
    conventions: Conventions
    max_length: int
    external: "Model | None" = None


class Hypothesis(NamedTuple):
    """A trajectory's answer with every mask guessed."""

    trajectory: Trajectory
    text: str
    end: End


class Scorer:
    """Scores the hypotheses of one search. A text that it has seen costs no second forward."""

    def __init__(self, model: Model, settings: Settings, question: str, prefill: str) -> None:
        # One trajectory has no rival, so it is not worth a forward.
        self._kind = settings.verifier if settings.initial_width > 1 else "confidence"
        self._is_external = self._kind == "external"
        self._model = model.external if self._is_external and model.external else model
        self._readout = "last" if self._is_external else settings.verifier_readout
        self._template = settings.verifier_prompt
        self._question = question if settings.question is None else settings.question
        self._prefill = prefill
        self._known: dict[str, float] = {}
        self.uses_model = self._kind in ("self", "external")
        self.max_length = self._model.max_length
        self.num_calls = 0

    def room(self) -> int:
        """How many answer tokens the verifier's prompt has room for."""
        spare = self.max_length - self.row(self._prefill).length
        return spare // self._template.count("{answer}")

    def score(self, hypotheses: list[Hypothesis], step: int) -> Rounds[list[float]]:
        if self._kind == "random":
            return [seeds.uniform(h.trajectory.seed, "score", step) for h in hypotheses]
        if self._kind == "confidence":
            return [h.trajectory.draft.confidence(h.end.length) for h in hypotheses]
        self.num_calls += len(hypotheses)
        if unseen := list(dict.fromkeys(h.text for h in hypotheses if h.text not in self._known)):
            predictions = yield [self._fitted_row(self._prefill + text) for text in unseen]
            self._known.update(
                zip(unseen, (prediction.statistics[YES] for prediction in predictions), strict=True)
            )
        return [self._known[h.text] for h in hypotheses]

    def _fitted_row(self, answer: str) -> Row:
        # Text can encode to more tokens than it was drawn as. The end of an answer matters most.
        while (row := self.row(answer)).length > self.max_length and answer:
            answer = answer[len(answer) // 10 + 1 :]
        return row

    def row(self, answer: str) -> Row:
        """The verifier's prompt for a whole answer, however long."""
        message = verifier_message(self._template, self._question, answer)
        tokens, slot = verifier_tokens(self._model.vocabulary, message, self._readout)
        read = slot - self._model.conventions.shift if self._readout == "mask" else slot
        return Row.whole(tokens, read, self._is_external)
