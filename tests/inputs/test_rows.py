"""From a row to its request."""

import json

import pytest
from vllm import SamplingParams

from tests.helpers import ask, user
from vllm_prism import PrismParams, demo, report
from vllm_prism.inputs.conversations import BadRow
from vllm_prism.inputs.request import RowRequest
from vllm_prism.inputs.rows import RowReader

SYSTEM = {"role": "system", "content": "Be brief."}
REPLY = {"role": "assistant", "content": "Hello"}


def test_prompts_are_found_and_read():
    messages = [{"role": "user", "content": "hi"}]
    assert RowReader().read({" Prompt ": "hi", "messages": None}).prompt == messages
    assert RowReader().read({"MESSAGES": json.dumps(messages)}).prompt == messages
    assert RowReader().read({"prompt": [messages[0] | {"name": None}]}).prompt == messages
    assert RowReader().read({"messages": [{"role": " User", "content": "hi"}]}).prompt == messages
    assert RowReader("Q", raw=True).read({"q": "no", "Q": "yes", "prompt": "no"}).prompt == "yes"
    with pytest.raises(ValueError, match="--raw"):
        RowReader(raw=True).check(["messages"])


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"prompt": " \n"}, "empty"),
        ({"prompt": None}, "empty"),
        ({"prompt": 0}, "not int"),
        ({"prompt": "\ud800"}, "not valid Unicode"),
        ({"id": 1}, "found 'id'"),
        ({"messages": [SYSTEM, REPLY]}, "no turn for the assistant to answer"),
        ({"messages": [SYSTEM, *user("hi")], "system": "Be kind."}, "another in its messages"),
        ({"conversations": [{"from": "robot", "value": "hi"}]}, "a turn is from 'robot'"),
        ({"prompt": "hi", "seed": "Sunflower"}, "seed: input should be a valid integer"),
        ({"prompt": "hi", "prism_verifier_fn": "os:system"}, "only the operator"),
        ({"prompt": "hi", "max_tokens": 1, "prism_max_tokens": 2}, "given twice"),
        ({"prompt": "hi", "response_format": {"type": "json_schema"}}, "json_schema with a schema"),
        ({"body": {"messages": user("hi"), "logprobs": True}}, "'logprobs' can't be honoured"),
        ({"body": {"messages": user("hi"), "vllm_xargs": {"seed": 1}}}, "is prism_NAME"),
        ({"body": {"input": "hi"}}, "only chat completions and completions"),
        ({"messages": "hi"}, "not JSON"),
        ({"messages": ["hi"]}, "a list of objects"),
        ({"messages": [{"role": "user", "content": ""}]}, "empty"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "must be text"),
    ],
)
def test_an_unusable_prompt_is_a_bad_row(row, problem):
    with pytest.raises(BadRow, match=problem):
        RowReader().read(row)


def test_a_rows_fields_are_its_settings_whatever_format_held_them():
    cells = {
        "Prompt": "hi",
        "System": "Be brief.",
        "Max tokens": "16",
        "seed": 3.0,
        "top_p": "",
        "top_k": float("nan"),
    }
    cells |= {"prism_window": "[0.1, 0.5]", "prism_trace": "TRUE", "prism_verifier_data": {"sum": 5}, "n": 9}
    settings = {
        "max_tokens": 16,
        "seed": 3,
        "window": (0.1, 0.5),
        "trace": True,
        "verifier_data": '{"sum": 5}',
    }
    assert RowReader(system="Be kind.").read(cells) == RowRequest([SYSTEM, *user("hi")], settings)
    assert "seed" not in RowReader(ignored=("SEED",)).read(cells).settings
    assert RowReader(is_prompt_only=True).read(cells) == RowRequest(user("hi"))
    with pytest.raises(BadRow, match="a raw prompt is text"):
        RowReader(raw=True).read(cells)


def test_a_sharegpt_conversation_loses_its_last_reply():
    turns = [("system", "Be brief."), ("human", "hi"), ("gpt", "Hello"), ("human", "1+1?"), ("gpt", "2")]
    request = RowReader(system="Be kind.").read(
        {"conversations": [{"from": who, "value": text} for who, text in turns]}
    )
    assert request == RowRequest([SYSTEM, *user("hi"), REPLY, *user("1+1?")], reference="2")


def test_a_last_reply_is_continued_when_the_row_asks():
    request = RowReader().read({"messages": [*user("hi"), REPLY], "continue_final_message": "TRUE"})
    assert request.prompt[-1] == REPLY
    assert request.template_options == {"continue_final_message": True, "add_generation_prompt": False}
    assert RowReader().read(
        {"messages": [*user("hi"), REPLY], "continue_final_message": False}
    ).prompt == user("hi")


def test_an_openai_batch_line_is_read_as_the_api_would():
    body = {
        "model": "gpt",
        "max_completion_tokens": 9,
        "stop": ["."],
        "n": 2,
        "user": None,
        "logprobs": False,
    }
    body |= {"vllm_xargs": {"prism_quorum": 2}, "response_format": {"type": "json_object"}}
    settings = {
        "max_tokens": 9,
        "stop": ["."],
        "n": 2,
        "quorum": 2,
        "structured_outputs": {"json_object": True},
    }
    for asked, prompt in (({"messages": user("hi")}, user("hi")), ({"prompt": "hi"}, "hi")):
        assert RowReader().read({"custom_id": "1", "body": body | asked}) == RowRequest(prompt, settings)


@pytest.mark.parametrize(
    "params",
    [
        PrismParams(seed=1, initial_width=8, temperature=1),
        SamplingParams(seed=1, extra_args={"prism_initial_width": 8}),
        PrismParams(seed=1, temperature=1, extra_args={"prism_initial_width": 8}),
    ],
)
def test_a_rows_settings_rank_above_the_runs(demo_llm, params):
    question = demo.problems(1, 0)[0]["question"]
    row = {"prompt": question, "seed": 5, "max_tokens": 64, "prism_initial_width": 4}
    request_id = RowReader().read(row).enqueue(demo_llm, params)
    (output,) = demo_llm.wait_for_completion(use_tqdm=False)
    expected = ask(demo_llm, question, seed=5, max_tokens=64, initial_width=4, temperature=1)[1]
    assert (output.request_id, report(output).settings) == (request_id, expected.settings)
    assert params.seed == 1
