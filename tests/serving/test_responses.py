"""`/v1/responses`."""

import pytest

from tests.serving.servers import CHAT, POISONED_TOKEN, RESPONSES, text_of


def test_a_response_is_the_chats_reply_with_its_report_streamed_or_not(server):
    fields = {"seed": 0, "vllm_xargs": {"prism_final_width": 2}}
    chat, response = server.choice(CHAT, **fields), server.ask(RESPONSES, **fields)
    assert response["output"][0]["content"][0]["text"] == text_of(chat) and response["prism"] == chat["prism"]
    events = server.stream(RESPONSES, **fields)
    assert "".join(own["delta"] for own in events if own["type"].endswith("text.delta")) == text_of(chat)
    assert events[-1]["type"] == "response.completed" and events[-1]["response"]["prism"] == chat["prism"]


def test_a_response_that_runs_out_of_tokens_is_incomplete(server):
    response = server.ask(
        RESPONSES, max_output_tokens=2, include=["message.output_text.logprobs"], top_logprobs=2
    )
    assert (response["status"], response["max_output_tokens"]) == ("incomplete", 2)
    assert [len(own["top_logprobs"]) for own in response["output"][0]["content"][0]["logprobs"]] == [2, 2]


@pytest.mark.parametrize(
    "fields",
    [{"truncation": "auto"}, {"presence_penalty": 1}, {"max_tokens": 5}, {"n": 2}, {"prism_final_width": 2}],
    ids=str,
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(server, fields):
    assert next(iter(fields)) in server.refusal(RESPONSES, **fields)


def test_a_search_that_fails_ends_its_stream_with_an_error_event(dream_server):
    poison = dream_server.post("/detokenize", {"tokens": [POISONED_TOKEN]}).json()["prompt"]
    last = dream_server.stream(RESPONSES, input=poison, max_output_tokens=4)[-1]
    assert last["type"] == "error" and "NaN" in last["message"]
