"""Chat markup, the verifier's prompt, where an answer ends, and what a step commits and shares."""

from array import array

import pytest
from transformers import PreTrainedTokenizerFast

from tests.helpers import FAMILIES, GOLDEN, user
from vllm_prism.models import FAMILIES as CONFIGS
from vllm_prism.search.canvas import Canvas
from vllm_prism.search.denoiser import Denoiser, _above, _choose
from vllm_prism.search.draft import Draft
from vllm_prism.search.ending import Ending, Stops
from vllm_prism.search.family import Conventions
from vllm_prism.search.rows import Prediction
from vllm_prism.search.schedule import Schedule
from vllm_prism.search.settings import Settings
from vllm_prism.search.trajectory import Trajectory
from vllm_prism.search.verifier import verifier_message, verifier_tokens


def load(family):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(GOLDEN / family)
    return tokenizer, CONFIGS[FAMILIES.index(family)].from_pretrained(GOLDEN / family).vocabulary(tokenizer)


@pytest.mark.parametrize("family", FAMILIES)
def test_question_is_the_last_user_turn_and_prefill_starts_the_answer(family):
    tokenizer, vocabulary = load(family)
    history = [
        {"role": "system", "content": "Be brief."},
        *user("One?"),
        {"role": "assistant", "content": "1"},
    ]

    def split(messages, **options):
        return vocabulary.split_prompt(tokenizer.apply_chat_template(messages, **options)["input_ids"])

    assert split([*history, *user("Two\nlines?")], add_generation_prompt=True) == ("Two\nlines?", "")
    assert split(
        [*history, *user("Two?"), {"role": "assistant", "content": "It is"}], continue_final_message=True
    ) == ("Two?", "It is")
    assert vocabulary.split_prompt(tokenizer.encode("def f(x):\n")) == ("def f(x):\n", "")
    assert (
        vocabulary.chat_prompt("Hi")
        == tokenizer.apply_chat_template(user("Hi"), add_generation_prompt=True)["input_ids"]
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_text_put_to_the_verifier_stays_text(family):
    tokenizer, vocabulary = load(family)
    controls = tokenizer.get_added_vocab()
    hostile = "".join(controls) + "{answer} {0} \\1"
    message = verifier_message("{x} {question}|{answer}", hostile, "{question}")
    assert message == "{x} " + hostile + "|{question}"
    (tokens, slot), (empty, _) = (verifier_tokens(vocabulary, text, "mask") for text in (message, ""))
    assert [t for t in tokens if t in controls.values()] == [t for t in empty if t in controls.values()]
    assert tokens[slot:] == [vocabulary.mask_id, vocabulary.end_ids[0]]
    assert hostile in vocabulary.decode(tokens, skip_special_tokens=False)


@pytest.mark.parametrize(
    ("answer", "options", "text", "cause"),
    [
        ("a<|eot_id|>b", {}, "a", "token"),
        ("a<|endoftext|>b", {}, "a", "token"),
        ("a<|endoftext|>b", {"ignore_eos": True}, "ab", None),
        ("abc", {"stop_token_ids": [98]}, "a", "token"),
        ("abcdef", {"stop": ["cde", "d"]}, "ab" + "c", "string"),
        ("abcdef", {"stop": ["cd"], "include_stop_str_in_output": True}, "abcd", "string"),
        ("a€b", {"stop": ["€"]}, "a", "string"),
        ("a<|eot_id|>b", {"stop": ["b"]}, "a", "token"),
        ("abcdef", {"max_tokens": 3, "stop": ["d"]}, "abc", "length"),
        (
            r"\boxed{} \boxed{\frac{1}{2}} or \boxed{3}",
            {"task": "math"},
            r"\boxed{} \boxed{\frac{1}{2}}",
            "box",
        ),
        (r"\boxed{1} and \boxed{2}", {}, r"\boxed{1} and \boxed{2}", None),
        (r"\boxed{\frac{1}{2}", {"task": "math"}, r"\boxed{\frac{1}{2}", None),
        ("7} so", {"task": "math", "prefill": "\\boxed{"}, "7}", "box"),
        ("7} so", {"task": "math", "prefill": "\\boxed{", "max_tokens": 2}, "7}", "length"),
    ],
)
def test_where_an_answer_ends(answer, options, text, cause):
    tokenizer, vocabulary = load("llada")
    options = dict(options)
    settings = Settings(**{name: options.pop(name) for name in ("task", "max_tokens") if name in options})
    prefill = options.pop("prefill", "")
    ending = Ending(vocabulary, settings, Stops(**options), prefill)
    tokens = array("i", tokenizer.encode(answer))
    end = ending.find(tokens)
    assert (ending.text(tokens, end), end and end.cause) == (text, cause)
    one_by_one = (ending.find(tokens[: checked + 1], checked) for checked in range(len(tokens)))
    assert next(filter(None, one_by_one), None) == end


def test_ties_commit_from_the_left_and_the_threshold_is_strict():
    assert _choose([0.5] * 4, 1, _above([0.5] * 4, threshold=0.5)) == [0]
    assert _choose([0.5] * 4, 2, sure=[]) == [0, 1]
    assert _choose([0.9, 0.91, 0.2, 0.99], 1, _above([0.9, 0.91, 0.2, 0.99], threshold=0.9)) == [1, 3]


def test_equal_tokens_share_a_cached_row_only_on_one_cache():
    _, vocabulary = load("llada")
    settings = Settings(sampler="prism", max_tokens=4, block_length=4)
    canvas, ending = Canvas(1, settings, Conventions()), Ending(vocabulary, settings, Stops(), "")
    prediction = Prediction([98, 1.0, 0.0, 0.0, 0.0], [98, 1.0])
    trajectories = [
        Trajectory(name, name, Draft(array("i", [97, *[281] * 4]), canvas, 281)) for name in range(3)
    ]
    for trajectory, sequence in zip(trajectories, (101, 101, 102), strict=True):
        trajectory.draft.commit([0], prediction, 0, 1, ending)
        trajectory.draft.sequence = sequence
    denoiser = Denoiser(settings, canvas, Schedule(settings), ending)
    cached, fresh = (next(denoiser.step(trajectories, 2, look_ahead)) for look_ahead in (False, True))
    assert [(row.parent, row.seeds) for row in cached] == [(101, [0, 1]), (102, [2])]
    assert [(row.parent, row.seeds) for row in fresh] == [(None, [0, 1, 2])]


def test_trajectories_share_a_draft_only_if_they_came_to_it_alike():
    _, vocabulary = load("llada")
    settings = Settings(sampler="prism", max_tokens=2, block_length=2, cache="exact")
    canvas, ending = Canvas(1, settings, Conventions()), Ending(vocabulary, settings, Stops(), "")
    sure, unsure = (Draft(array("i", [97, 281, 281]), canvas, 281) for _ in range(2))
    for draft, probability in ((sure, 1.0), (unsure, 0.25)):
        draft.commit([0], Prediction([98, probability, 0, 0, 0], [98, probability]), 0, 1, ending)
    trajectories = [Trajectory(name, name, draft) for name, draft in enumerate([sure, sure, sure, unsure])]
    step = Denoiser(settings, canvas, Schedule(settings), ending).step(trajectories, 2, look_ahead=False)
    assert len(next(step)) == 1
    with pytest.raises(StopIteration):
        step.send(
            [Prediction(array("f", [99, 0.5, 0, 0, 0]), array("f", [99, 0.5, 100, 0.5, 99, 0.5, 99, 0.5]))]
        )
    first, other, twin, late = (trajectory.draft for trajectory in trajectories)
    assert first is twin and other.settled.tolist() == [98, 100] and late.settled == first.settled
    assert [first.confidence(2) ** 2, late.confidence(2) ** 2] == pytest.approx([0.5, 0.125])
