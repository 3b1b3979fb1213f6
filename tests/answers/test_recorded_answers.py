"""Extraction and voting on real model output, against counts made with math-verify and published labels."""

import json
from pathlib import Path
from typing import Any

import pytest

from vllm_prism.answers.equality import same_answer
from vllm_prism.answers.extraction import detect_task, extract_answer
from vllm_prism.answers.voting import vote

DATA = Path(__file__).parents[3] / "shared" / "data"
SYSTEMS = ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")

pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="the recorded answers (shared/data) are absent")


def rows(name: str) -> list[dict[str, Any]]:
    with (DATA / f"{name}.jsonl").open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def llada_texts(row: dict[str, Any]) -> list[str]:
    """Longest run first, so that it wins ties, as in the reference counts."""
    samples = sorted(row["samples"], key=lambda sample: -sample["gen_length"])
    return [sample["text"].partition("<|eot_id|>")[0] for sample in samples]


@pytest.mark.parametrize(
    ("name", "samples_right", "votes_right"), [("gsm8k", 1377, 504), ("math500", 270, 104)]
)
@pytest.mark.slow
def test_llada_answers_reach_the_reference_counts(name: str, samples_right: int, votes_right: int) -> None:
    truths = [row["answer"].rpartition("####")[2] for row in rows(f"{name}_test")]
    num_samples = num_votes = 0
    for row in rows(f"llada_{name}_generations"):
        result = vote(llada_texts(row), task="math")
        right = {answer: same_answer(answer, truths[row["index"]]) for answer in set(result.answers)}
        num_samples += sum(right[answer] for answer in result.answers)
        num_votes += right[result.answer]
    print(f"{name}: {num_samples} samples and {num_votes} votes right")
    assert num_samples >= samples_right
    assert num_votes >= votes_right


def test_grading_agrees_with_the_publishers_labels() -> None:
    agreed = [
        same_answer(extract_answer(row[system]["solution"], "math"), row["ground_truth"].rpartition("A:")[2])
        == row[system]["is_correct"]
        for row in rows("gsm8k_model_solutions")
        for system in SYSTEMS
    ]
    print(f"{sum(agreed)} of {len(agreed)} labels agree")
    assert sum(agreed) >= 0.99 * len(agreed)


def test_auto_recognises_recorded_maths() -> None:
    questions = [llada_texts(row) for row in rows("llada_gsm8k_generations")]
    questions += [[row[system]["solution"] for system in SYSTEMS] for row in rows("gsm8k_model_solutions")]
    assert {detect_task(texts) for texts in questions} == {"math"}


def test_humaneval_solutions_beat_a_broken_majority() -> None:
    for row in rows("humaneval"):
        body = row["canonical_solution"]
        assert vote([body + "(", body + "(", body], prefix=row["prompt"]).index == 2, row["task_id"]
