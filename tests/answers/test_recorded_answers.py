"""Extraction and voting on real model output, against counts made with math-verify and published labels."""

import json
from itertools import permutations
from pathlib import Path
from typing import Any

import pytest

from vllm_prism.answers.equality import same_answer
from vllm_prism.answers.extraction import extract_answer
from vllm_prism.answers.values import read_value
from vllm_prism.answers.voting import vote
from vllm_prism.config.settings import Settings
from vllm_prism.search.quorum import is_settled

DATA = Path(__file__).parents[3] / "shared" / "data"
SYSTEMS = ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")

pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="the recorded answers (shared/data) are absent")


def rows(name: str) -> list[dict[str, Any]]:
    with (DATA / f"{name}.jsonl").open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def is_right(text, truth):
    return same_answer(extract_answer(text, "math"), read_value(truth))


def llada_texts(row: dict[str, Any]) -> list[str]:
    """Longest run first, so that it wins ties, as in the reference counts."""
    samples = sorted(row["samples"], key=lambda sample: -sample["gen_length"])
    return [sample["text"].partition("<|eot_id|>")[0] for sample in samples]


@pytest.mark.parametrize(
    ("name", "samples_right", "votes_right"), [("gsm8k", 1386, 504), ("math500", 271, 104)]
)
@pytest.mark.slow
def test_llada_answers_reach_the_reference_counts(name: str, samples_right: int, votes_right: int) -> None:
    truths = [row["answer"].rpartition("####")[2] for row in rows(f"{name}_test")]
    num_samples = num_votes = 0
    for row in rows(f"llada_{name}_generations"):
        right = [is_right(text, truths[row["index"]]) for text in llada_texts(row)]
        num_samples += sum(right)
        num_votes += right[vote(llada_texts(row), prefix=row["question"]).index]
    print(f"{name}: {num_samples} samples and {num_votes} votes right")
    assert num_samples >= samples_right
    assert num_votes >= votes_right


def test_stopping_on_agreement_loses_nothing():
    """In whatever order a question's three replies finish. They have no scores, so all are accepted."""
    settings, num_early = Settings(quorum=2), 0
    for row in rows("llada_gsm8k_generations"):
        for texts in permutations(llada_texts(row)):
            early = vote(texts[:2], task="math")
            if is_settled(early, [1, 1], 1, settings):
                num_early += 1
                assert early.index in vote(texts, task="math").groups[0]
    assert num_early > 2000


def test_grading_agrees_with_the_publishers_labels() -> None:
    agreed = [
        is_right(row[system]["solution"], row["ground_truth"].rpartition("A:")[2])
        == row[system]["is_correct"]
        for row in rows("gsm8k_model_solutions")
        for system in SYSTEMS
    ]
    print(f"{sum(agreed)} of {len(agreed)} labels agree")
    assert sum(agreed) >= 0.99 * len(agreed)


def test_auto_recognises_recorded_maths() -> None:
    questions = [llada_texts(row) for row in rows("llada_gsm8k_generations")]
    questions += [[row[system]["solution"] for system in SYSTEMS] for row in rows("gsm8k_model_solutions")]
    assert {vote(texts).task for texts in questions} == {"math"}


def test_humaneval_solutions_beat_a_broken_majority() -> None:
    for row in rows("humaneval"):
        body = row["canonical_solution"].rstrip()
        assert vote([body + "(", body + "(", body], prefix=row["prompt"]).index == 2, row["task_id"]
