"""The commit rules, by their names in the `commit_by` setting."""

from vllm_prism.decoding.commit.base import CommitRule
from vllm_prism.decoding.commit.entropy import LeastEntropy
from vllm_prism.decoding.commit.margin import WidestMargin
from vllm_prism.decoding.commit.sampled import SampledProbability
from vllm_prism.decoding.commit.top import TopProbability

COMMIT_RULES: dict[str, CommitRule] = {
    "top": TopProbability(),
    "sampled": SampledProbability(),
    "entropy": LeastEntropy(),
    "margin": WidestMargin(),
}
