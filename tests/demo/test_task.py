"""The pairs toy's task, its training rows, and the checkpoint's files."""

import json
import random
import re
import subprocess
import sys
from itertools import combinations
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import PreTrainedTokenizerFast

from vllm_prism import DEMO_MODEL, DEMO_SUMS_MODEL
from vllm_prism.decoding.vocabulary import Vocabulary
from vllm_prism.demo import problems
from vllm_prism.demo.drawing import is_held_out
from vllm_prism.demo.pairs import LIST_LENGTH, LIST_LENGTHS, Problem, draw_problem
from vllm_prism.demo.train import __main__ as train
from vllm_prism.demo.train.network import Network
from vllm_prism.demo.train.pairs.batches import MAX_TOKENS, Batcher
from vllm_prism.demo.train.pairs.recipe import DESIGN
from vllm_prism.serving.conversation import Conversation

CHECKPOINT = Path(DEMO_MODEL)
GENERATION_CONFIG = json.loads((CHECKPOINT / "generation_config.json").read_text())
EXAMPLE = Problem((1, 2, 5, 8, 14, 17, 20, 24, 25, 29, 36, 40), 8, 25)


@pytest.fixture(scope="module")
def tokenizer() -> PreTrainedTokenizerFast:
    return PreTrainedTokenizerFast.from_pretrained(CHECKPOINT)


@pytest.fixture(scope="module")
def vocabulary(tokenizer: PreTrainedTokenizerFast) -> Vocabulary:
    return Vocabulary(tokenizer, tokenizer.mask_token_id, GENERATION_CONFIG["eos_token_id"])


@pytest.mark.parametrize("list_length", [LIST_LENGTHS[0], LIST_LENGTH, LIST_LENGTHS[-1]])
def test_each_problem_is_held_out_and_has_one_solution(list_length: int) -> None:
    for problem in problems(200, 0, list_length=list_length):
        *numbers, target = map(int, re.findall(r"\d+", problem["question"]))
        gaps = [str(high - low) for low, high in combinations(numbers, 2) if low + high == target]
        assert gaps == [problem["answer"]]
        assert len(numbers) == list_length
        assert is_held_out(tuple(numbers))


def test_training_never_draws_a_held_out_list() -> None:
    rng = random.Random(0)
    assert not any(is_held_out(draw_problem(rng, LIST_LENGTH, held_out=False).numbers) for _ in range(500))


def test_problems_are_distinct_and_follow_the_seed() -> None:
    drawn = problems(3000, 1, list_length=LIST_LENGTHS[0])
    assert len({problem["question"] for problem in drawn}) == 3000
    assert problems(5, 1) == problems(9, 1)[:5]
    assert problems(5, 2) != problems(5, 1) != problems(5, -1)
    assert problems(0, 1) == []


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("count", -1, ValueError),
        ("count", 10**9, ValueError),
        ("count", 2.0, TypeError),
        ("count", True, TypeError),
        ("seed", None, TypeError),
        ("list_length", 1, ValueError),
        ("list_length", 31, ValueError),
    ],
)
def test_bad_arguments_are_refused_by_name(name: str, value: int, error: type[Exception]) -> None:
    with pytest.raises(error, match=name):
        problems(**{"count": 1, "seed": 0, name: value})


def test_importing_the_task_loads_no_framework() -> None:
    script = "import sys, vllm_prism.demo; assert not {'torch', 'vllm', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("text", ["", "  two\tspaces \r\n", "naïve 数学 🙂", "x = 1234.5 ,", "<|eot_id|>"])
def test_any_text_round_trips(vocabulary: Vocabulary, text: str) -> None:
    assert vocabulary.decode(vocabulary.encode(text)) == text


def test_words_and_numbers_are_single_tokens(vocabulary: Vocabulary) -> None:
    words = re.findall(r" ?\w+", EXAMPLE.question + EXAMPLE.reply)
    assert all(len(vocabulary.encode(word)) == 1 for word in [*words, "Yes", "No"])


def test_the_chat_template_separates_turns(
    tokenizer: PreTrainedTokenizerFast, vocabulary: Vocabulary
) -> None:
    turns = [("system", "a"), ("user", "b"), ("assistant", "c"), ("user", "d")]
    messages = [{"role": role, "content": content} for role, content in turns]
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert text == "".join(f"<|{role}|>{content}<|eot_id|>" for role, content in turns) + "<|assistant|>"
    assert Conversation.from_prompt(tokenizer.encode(text), vocabulary).question == "d"


def test_the_verifier_trains_on_the_prompt_that_a_search_builds(vocabulary: Vocabulary) -> None:
    batcher = Batcher(vocabulary, random.Random(0))
    right = batcher.stated_numbers(vocabulary.encode(EXAMPLE.reply))
    assert right is not None
    unlisted, wrong_sum, wrong_box = [9, 24, *right[2:-1], 15], [8, 24, *right[2:-1], 16], [*right[:-1], 18]
    batch = batcher.verification([(EXAMPLE, stated) for stated in (right, unlisted, wrong_sum, wrong_box)])

    template = GENERATION_CONFIG["prism"]["verifier_prompt"]
    prompt = vocabulary.chat_prompt(template.format(question=EXAMPLE.question, answer=EXAMPLE.reply))
    assert batch.tokens[0].tolist() == [*prompt, vocabulary.mask_id, vocabulary.end_ids[0]]
    assert batch.verdict_position == len(prompt)
    assert vocabulary.decode(batch.verdicts.tolist()) == "YesNoNoNo"
    assert batch.check_failed.nonzero().tolist() == [[1, 0], [2, 2], [3, 3]]
    assert vocabulary.decode(batch.tokens[0, batch.check_positions].tolist()) == " 8 25 3317"


def test_generation_rows_hide_what_the_loss_asks_for(vocabulary: Vocabulary) -> None:
    batch = Batcher(vocabulary, random.Random(0)).generation([EXAMPLE] * 50, MAX_TOKENS)
    assert torch.equal(batch.tokens[:, -MAX_TOKENS:] == vocabulary.mask_id, batch.weights > 0)
    end_of_turn, end_of_text = vocabulary.end_ids
    reply = [*vocabulary.encode(EXAMPLE.reply), end_of_turn]
    assert batch.targets[0].tolist() == reply + [end_of_text] * (MAX_TOKENS - len(reply))


def test_the_network_attends_to_later_tokens(
    tokenizer: PreTrainedTokenizerFast, vocabulary: Vocabulary
) -> None:
    network = Network(vocabulary, len(tokenizer), DESIGN)
    _, states = network.read(torch.tensor([[1, 2, 3], [1, 2, 4]]))
    assert not torch.allclose(states[0, 0], states[1, 0], atol=1e-3)


@pytest.mark.parametrize(
    ("flags", "checkpoint"),
    [([], CHECKPOINT), pytest.param(["--toy", "sums"], Path(DEMO_SUMS_MODEL), marks=pytest.mark.exhaustive)],
    ids=["pairs", "sums"],
)
def test_the_recipe_is_seeded_and_writes_the_packaged_layout(
    tmp_path: Path, flags: list[str], checkpoint: Path
) -> None:
    num_threads = torch.get_num_threads()
    try:
        for run in ("first", "second"):
            train.main(["--out", str(tmp_path / run), "--steps", "2", *flags])
    finally:
        torch.set_num_threads(num_threads)

    first, second = (tmp_path / run / "model.safetensors" for run in ("first", "second"))
    assert first.read_bytes() == second.read_bytes()
    trained, packaged = load_file(first), load_file(checkpoint / first.name)
    assert {name: trained[name].shape for name in trained} == {
        name: packaged[name].shape for name in packaged
    }
    for path in checkpoint.glob("*.json"):
        assert json.loads((tmp_path / "first" / path.name).read_text()) == json.loads(path.read_text())
    assert sum(path.stat().st_size for path in checkpoint.iterdir()) < 4_000_000


@pytest.mark.parametrize("flags", ["--steps 0", "--list-length 0", "--toy 0", "--list-length 9 --toy sums"])
def test_the_recipe_refuses_bad_flags(tmp_path: Path, capsys: pytest.CaptureFixture[str], flags: str) -> None:
    with pytest.raises(SystemExit):
        train.main(["--out", str(tmp_path), *flags.split()])
    assert flags.split()[0] in capsys.readouterr().err.splitlines()[-1]
