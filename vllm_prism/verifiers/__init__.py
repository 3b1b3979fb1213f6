"""The verifiers, by their names in the `verifier` setting."""

from vllm_prism.config.settings import Settings
from vllm_prism.decoding.model_info import ModelInfo
from vllm_prism.verifiers.base import Verifier
from vllm_prism.verifiers.chance import RandomVerifier
from vllm_prism.verifiers.confidence import ConfidenceVerifier
from vllm_prism.verifiers.judged import FunctionVerifier, JudgedVerifier
from vllm_prism.verifiers.judges.function import FunctionJudge
from vllm_prism.verifiers.judges.remote import RemoteJudge
from vllm_prism.verifiers.language_model import OtherModelVerifier, SelfVerifier
from vllm_prism.verifiers.reward import RewardModelInfo, RewardVerifier

BUILT_IN: dict[str, type[Verifier]] = {
    "self": SelfVerifier,
    "confidence": ConfidenceVerifier,
    "random": RandomVerifier,
}
# By what the operator gave the engine.
_EXTERNAL: dict[type, type[Verifier]] = {
    FunctionJudge: FunctionVerifier,
    RemoteJudge: JudgedVerifier,
    RewardModelInfo: RewardVerifier,
}


def verifier_named(name: str, model: ModelInfo) -> type[Verifier]:
    return BUILT_IN.get(name) or _EXTERNAL.get(type(model.external), OtherModelVerifier)


def verifier_for(settings: Settings, model: ModelInfo) -> type[Verifier]:
    # One trajectory has no rival, so it is not worth a forward.
    return verifier_named(settings.verifier, model) if settings.initial_width > 1 else ConfidenceVerifier
