"""Chat markup, and where an answer ends."""

from array import array

import pytest

from tests.helpers import ALL_FAMILIES, load_vocabulary, user
from vllm_prism.config.settings import Settings
from vllm_prism.decoding.stopping import StopChecker, StopParams


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_a_message_is_framed_as_the_chat_template_frames_it(family):
    tokenizer, vocabulary = load_vocabulary(family)
    assert (
        vocabulary.chat_prompt("Hi")
        == tokenizer.apply_chat_template(user("Hi"), add_generation_prompt=True, enable_thinking=False)[
            "input_ids"
        ]
    )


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
        ("7} so", {"task": "math", "prefill": "\\boxed{", "max_tokens": 2}, "7}", "box"),
    ],
)
def test_where_an_answer_ends(answer, options, text, cause):
    tokenizer, vocabulary = load_vocabulary("llada")
    options = dict(options)
    settings = Settings(**{name: options.pop(name) for name in ("task", "max_tokens") if name in options})
    prefill = options.pop("prefill", "")
    ending = StopChecker(vocabulary, settings, StopParams(**options), prefill)
    tokens = array("i", tokenizer.encode(answer))
    end = ending.find(tokens)
    assert (ending.text(tokens, end), end and end.cause) == (text, cause)
    one_by_one = (ending.find(tokens[: checked + 1], checked) for checked in range(len(tokens)))
    assert next(filter(None, one_by_one), None) == end
