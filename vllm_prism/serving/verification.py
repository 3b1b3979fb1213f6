"""The verifier's scores on their own, for reranking or as a reward."""

from collections.abc import Callable, Sequence
from typing import Any

from vllm import LLM

from vllm_prism.config.settings import SettingError
from vllm_prism.serving.params import PrismParams
from vllm_prism.serving.refusals import check_unicode
from vllm_prism.verifiers import verifier_named
from vllm_prism.verifiers.base import TextVerifier
from vllm_prism.verifiers.judged import JudgedVerifier
from vllm_prism.verifiers.judges.base import Judge

_Pair = tuple[str, str]

_SETTINGS = (
    "task",
    "verifier",
    "verifier_prompt",
    "verifier_readout",
    "verifier_data",
    "block_length",
    "preset",
)


def verify(llm: LLM, question: str | Sequence[str], answers: Sequence[str], **settings: Any) -> list[float]:
    """How likely the verifier finds each answer to be right, from 0 to 1, as a search would score it.

    Args:
        question: One for all the answers, or one for each.
        settings: Any of `task`, `verifier`, `verifier_prompt`, `verifier_readout`, `verifier_data`,
            `preset`, and `block_length`, which shapes LLaDA2's attention.

    Raises:
        ValueError: For a bad setting, or an answer too long for the context; before any compute.
        RuntimeError: If the operator's function or server gives no scores.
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
    kind = verifier_named(resolved.verifier, model)
    if not issubclass(kind, TextVerifier):
        raise SettingError(
            "verifier", f"{resolved.verifier} can't score a text on its own; use self or external"
        )
    prompts = {asked: kind.prompt(resolved, model, asked, prefill="") for asked in dict(pairs)}
    if issubclass(kind, JudgedVerifier):
        scores = _ask_judge(model.external, prompts, pairs)
    else:
        scores = _run_in_engine(
            llm, lambda asked: kind(model, prompts[asked]), prompts, pairs, resolved.block_length
        )
    return [scores[pair] for pair in pairs]


def _ask_judge(judge: Judge, prompts: dict[str, Any], pairs: list[_Pair]) -> dict[_Pair, float]:
    answers: dict[str, list[str]] = {asked: [] for asked in prompts}
    for asked, answer in dict.fromkeys(pairs):
        answers[asked].append(answer)
    futures = {asked: judge.submit(prompts[asked], own, is_final=True) for asked, own in answers.items()}
    try:
        return {
            (asked, answer): score
            for asked, future in futures.items()
            for answer, score in zip(answers[asked], future.result(), strict=True)
        }
    finally:
        for future in futures.values():
            future.cancel()


def _run_in_engine(
    llm: LLM,
    verifier_of: Callable[[str], Any],
    prompts: dict[str, Any],
    pairs: list[_Pair],
    block_length: int,
) -> dict[_Pair, float]:
    rows = {}
    for asked, answer in dict.fromkeys(pairs):
        rows[asked, answer] = row = verifier_of(asked).row(answer)
        if row.length > prompts[asked].max_length:
            raise ValueError(
                f"answers[{pairs.index((asked, answer))}] makes a verifier prompt of {row.length} tokens; "
                f"the limit is {prompts[asked].max_length}"
            )
    plain_rows = [(row.tokens.tolist(), row.reads[0], row.external, row.reply_start) for row in rows.values()]
    by_rank = llm.collective_rpc("verify", args=(plain_rows, block_length))
    if None in by_rank[0]:
        raise FloatingPointError("the verifier's logits were NaN or infinite")
    return dict(zip(rows, by_rank[0], strict=True))


def _pairs(question: str | Sequence[str], answers: Sequence[str]) -> list[_Pair]:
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
