"""The sums toy: its problems, its training rows, and the packaged model through the engine."""

import json
import random
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import PreTrainedTokenizerFast

from tests.helpers import user
from vllm_prism import DEMO_SUMS_MODEL, PrismParams, cli, report
from vllm_prism.demo import sums
from vllm_prism.demo.drawing import is_held_out
from vllm_prism.demo.train.batches import verifier_row
from vllm_prism.demo.train.sums.attempts import Attempt, attempt_with_slips, right_attempt
from vllm_prism.demo.train.sums.batches import Batcher
from vllm_prism.demo.train.sums.layout import MAX_TOKENS, NAME_SLOTS, SLOTS, TERM_SLOTS
from vllm_prism.demo.train.sums.masking import masked_anywhere, masked_as_decoded
from vllm_prism.demo.train.tokenizer import vocabulary_of
from vllm_prism.evaluate.command import prepare

EXAMPLE = Attempt(
    listed=[1, 2, 3, 4, 5, 6, 7, 8, 90],
    people=[8, 0, 1, 2, 3, 4, 5, 6, 7],
    terms=[90, 1, 2, 3, 4, 5, 6, 7, 8],
    sums=[91, 93, 96, 100, 105, 111, 118, 126],
    boxed=126,
)
QUESTION = sums.question(EXAMPLE.listed)


@pytest.fixture(scope="module")
def vocabulary():
    return vocabulary_of(PreTrainedTokenizerFast.from_pretrained(DEMO_SUMS_MODEL))


@pytest.fixture
def batcher(vocabulary):
    return Batcher(vocabulary, np.random.default_rng(0))


def test_problems_are_distinct_held_out_and_follow_the_seed():
    problems = sums.problems(300, 1)
    assert len({problem["question"] for problem in problems}) == 300
    assert problems[:5] == sums.problems(5, 1) != sums.problems(5, 2)
    for problem in problems:
        numbers = [int(number) for number in re.findall(r"\d+", problem["question"])]
        assert problem["answer"] == str(sum(numbers))
        assert len(set(numbers)) == len(sums.NAMES) and is_held_out(numbers)


def test_training_imitates_only_right_replies_to_lists_that_are_never_asked():
    rng = random.Random(0)
    for attempt in (right_attempt(rng) for _ in range(300)):
        assert attempt.is_right and not any(attempt.checks()[0])
        assert not is_held_out(attempt.listed)


def test_every_wrong_reply_fails_a_check():
    rng = random.Random(0)
    wrong = [attempt for _ in range(300) if not (attempt := attempt_with_slips(rng, 1)).is_right]
    assert len(wrong) > 250 and all(any(attempt.checks()[0]) for attempt in wrong)


def test_the_verifier_trains_on_the_prompt_that_a_search_builds(vocabulary, batcher):
    batch = batcher.verification([EXAMPLE, replace(EXAMPLE, boxed=127)], abridged=False)
    row = batch.tokens[0].tolist()
    reply = vocabulary.decode(row).splitlines()[1]
    assert (row, batch.verdict_position) == verifier_row(vocabulary, QUESTION, reply)
    assert vocabulary.decode(batch.verdicts.tolist()) == "YesNo"
    assert batch.check_failed.nonzero().tolist() == [[1, len(SLOTS) - 1]]


@pytest.mark.parametrize("abridged", [False, True])
def test_rows_hold_each_name_and_number_in_its_slot(vocabulary, batcher, abridged):
    names = [sums.NAMES[person] for person in EXAMPLE.people]
    stated = [*names, *map(str, [*EXAMPLE.terms, *EXAMPLE.sums, EXAMPLE.boxed])]
    judged = batcher.verification([EXAMPLE], abridged)
    assert vocabulary.decode(judged.tokens[0, judged.check_positions].tolist()).split() == stated
    assert judged.tokens[0, judged.verdict_position] == vocabulary.mask_id

    written = batcher.generation([EXAMPLE], np.zeros((1, MAX_TOKENS)), abridged)
    tokens = dict(zip(written.position_ids[0].tolist(), written.tokens[0].tolist(), strict=True))
    slots = len(vocabulary.chat_prompt(QUESTION)) + SLOTS
    assert vocabulary.decode([tokens[slot] for slot in slots]).split() == stated


@pytest.mark.parametrize("abridged", [False, True])
@pytest.mark.parametrize("masking", [masked_anywhere, masked_as_decoded])
def test_generation_rows_hide_what_the_loss_asks_for(vocabulary, batcher, masking, abridged):
    rng = np.random.default_rng(0)
    weights = np.stack([masking(rng) for _ in range(50)])
    assert ((weights[:, NAME_SLOTS] > 0) & (weights[:, TERM_SLOTS] == 0)).any()
    batch = batcher.generation([EXAMPLE] * 50, weights, abridged)
    canvas = batch.tokens[:, -batch.targets.shape[1] :]
    assert torch.equal(canvas, batch.targets.masked_fill(batch.weights > 0, vocabulary.mask_id))
    assert vocabulary.mask_id not in batch.targets


def test_the_checkpoint_states_only_its_format():
    config = json.loads(Path(DEMO_SUMS_MODEL, "generation_config.json").read_text())
    assert config["prism"].keys() == {"max_tokens", "block_length", "verifier_prompt"}


def test_the_commands_know_the_toy(tmp_path, capsys):
    assert cli.main(["demo", "--toy", "sums", "--model-path"]) == 0
    assert capsys.readouterr().out == DEMO_SUMS_MODEL + "\n"
    flags = ["--task", "demo-sums", "--limit", "3", "--seed", "5", "--out", str(tmp_path)]
    evaluation = prepare(cli.build_parser().parse_args(["eval", DEMO_SUMS_MODEL, *flags]))
    asked = [{"question": problem.prompt, "answer": problem.answer} for problem in evaluation.problems]
    assert asked == sums.problems(3, 5)


def test_the_model_boxes_a_total_that_is_mostly_right(engine):
    problems = sums.problems(12, 0)
    chats = [user(problem["question"]) for problem in problems]
    outputs = engine(DEMO_SUMS_MODEL).chat(chats, PrismParams(sampler="plain", temperature=0), use_tqdm=False)
    assert all(re.search(r"\\boxed\{ \d+\}$", output.outputs[0].text) for output in outputs)
    right = [report(o).answer == problem["answer"] for o, problem in zip(outputs, problems, strict=True)]
    assert sum(right) > len(problems) / 2
