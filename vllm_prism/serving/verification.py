"""The verifier's scores on their own, for reranking or as a reward."""

from collections.abc import Sequence
from typing import Any

from vllm import LLM

from vllm_prism.config.settings import SettingError
from vllm_prism.serving.params import PrismParams
from vllm_prism.serving.refusals import check_unicode
from vllm_prism.verifiers import VERIFIERS
from vllm_prism.verifiers.language_model import SelfVerifier

_SETTINGS = ("task", "verifier", "verifier_prompt", "verifier_readout", "block_length", "preset")


def verify(llm: LLM, question: str | Sequence[str], answers: Sequence[str], **settings: Any) -> list[float]:
    """How likely the verifier finds each answer to be right, from 0 to 1, as a search would score it.

    Args:
        question: One for all the answers, or one for each.
        settings: Any of `task`, `verifier`, `verifier_prompt`, `verifier_readout`, `preset`, and
            `block_length`, which shapes LLaDA2's attention.

    Raises:
        ValueError: For a bad setting, or an answer too long for the context; before any compute.
    """
    admission = getattr(llm.input_processor, "prism_admission", None)
    if admission is None:
        raise ValueError(
            f"verify needs a masked-diffusion model, and {llm.model_config.architecture} is not one"
        )
    pairs = _pairs(question, answers)
    for name in settings.keys() - _SETTINGS:
        raise SettingError(name, f"verify takes only {', '.join(_SETTINGS)}")
    resolution = admission.resolve(PrismParams(initial_width=2, **settings)).resolution
    resolved, model = resolution.settings, admission.model
    kind = VERIFIERS[resolved.verifier]
    if not issubclass(kind, SelfVerifier):
        raise SettingError(
            "verifier", f"{resolved.verifier} can't score a text on its own; use self or external"
        )

    prompts = {asked: kind.prompt(resolved, model, asked, prefill="") for asked in dict(pairs)}
    rows = {}
    for asked, answer in dict.fromkeys(pairs):
        rows[asked, answer] = row = kind(model, prompts[asked]).row(answer)
        if row.length > prompts[asked].max_length:
            raise ValueError(
                f"answers[{pairs.index((asked, answer))}] makes a verifier prompt of {row.length} tokens; "
                f"the limit is {prompts[asked].max_length}"
            )
    plain_rows = [(row.tokens.tolist(), row.reads[0], row.external) for row in rows.values()]
    by_rank = llm.collective_rpc("verify", args=(plain_rows, resolved.block_length))
    scores = dict(zip(rows, by_rank[0], strict=True))
    if None in scores.values():
        raise FloatingPointError("the verifier's logits were NaN or infinite")
    return [scores[pair] for pair in pairs]


def _pairs(question: str | Sequence[str], answers: Sequence[str]) -> list[tuple[str, str]]:
    if isinstance(answers, str):
        raise TypeError("answers must be a list of strings, not one string")
    questions = [question] * len(answers) if isinstance(question, str) else question
    if len(questions) != len(answers):
        raise ValueError(f"there are {len(questions)} questions for {len(answers)} answers")
    for name, texts in (("question", questions), ("answers", answers)):
        for text in texts:
            if not isinstance(text, str):
                raise TypeError(f"{name} must hold strings, not {type(text).__name__}")
            check_unicode(name, text)
    return list(zip(questions, answers, strict=True))
