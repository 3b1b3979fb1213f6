"""The verifiers, by their names in the `verifier` setting."""

from vllm_prism.config.settings import Settings
from vllm_prism.verifiers.base import Verifier
from vllm_prism.verifiers.chance import RandomVerifier
from vllm_prism.verifiers.confidence import ConfidenceVerifier
from vllm_prism.verifiers.external import ExternalVerifier
from vllm_prism.verifiers.language_model import SelfVerifier

VERIFIERS: dict[str, type[Verifier]] = {
    "self": SelfVerifier,
    "external": ExternalVerifier,
    "confidence": ConfidenceVerifier,
    "random": RandomVerifier,
}


def verifier_for(settings: Settings) -> type[Verifier]:
    # One trajectory has no rival, so it is not worth a forward.
    return VERIFIERS[settings.verifier] if settings.initial_width > 1 else ConfidenceVerifier
