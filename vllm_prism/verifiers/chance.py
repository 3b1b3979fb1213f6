from vllm_prism.decoding import seeds
from vllm_prism.decoding.rows import Rounds
from vllm_prism.verifiers.base import Hypothesis, Verifier


class RandomVerifier(Verifier):
    """A baseline that knows nothing."""

    def score(self, hypotheses: list[Hypothesis], step: int) -> Rounds[list[float]]:
        yield from ()
        return [seeds.uniform(hypothesis.trajectory.seed, "score", step) for hypothesis in hypotheses]
