from vllm_prism.decoding.rows import Rounds
from vllm_prism.verifiers.base import Hypothesis, Verifier


class ConfidenceVerifier(Verifier):
    """The geometric mean probability of a hypothesis's tokens, which takes no forward."""

    def score(self, hypotheses: list[Hypothesis], step: int) -> Rounds[list[float]]:
        yield from ()
        return [trajectory.state.confidence(end.length) for trajectory, _, end, _ in hypotheses]
