"""Every route and every field is honoured, or gets a 400 that names it."""

import re

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from vllm.entrypoints.openai.chat_completion.protocol import BatchChatCompletionRequest, ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

from tests.serving.servers import (
    BATCH,
    CHAT,
    COMPLETIONS,
    MAX_WIDTH,
    MESSAGES,
    PLAIN,
    QUESTION,
    RESPONSES,
    body_for,
    user,
)
from vllm_prism.config.settings import MAX_TEMPLATE_CHARACTERS, Settings
from vllm_prism.serving.http_requests import HONOURED_FIELDS
from vllm_prism.serving.resolution import MAX_CHOICES, MAX_PLACEHOLDERS
from vllm_prism.serving.routes import REFUSED_ROUTES

REQUESTS = {CHAT: ChatCompletionRequest, COMPLETIONS: CompletionRequest, BATCH: BatchChatCompletionRequest}
CASES = [(CHAT, False), (CHAT, True), (COMPLETIONS, False), (COMPLETIONS, True), (BATCH, False)]

STORED = "/v1/responses/{response_id}"
# The body of a POST, or None for a GET.
WORKING_ROUTES = {
    **{route: body_for(route) for route in (CHAT, COMPLETIONS, BATCH, MESSAGES, RESPONSES)},
    "/invocations": body_for(COMPLETIONS),
    "/v1/messages/count_tokens": {"model": "test", "messages": user()},
    "/tokenize": {"prompt": QUESTION},
    "/detokenize": {"tokens": [5]},
    "/is_scaling_elastic_ep": {},
    **dict.fromkeys(["/health", "/health_generate", "/ping", "/load", "/version", "/metrics", "/v1/models"]),
    **dict.fromkeys(["/kv_event_sources", "/openapi.json", "/docs", "/docs/oauth2-redirect", "/redoc"]),
}

REPEATED_QUESTION = {"prism_question": "7 " * 90_000, "prism_verifier_prompt": "{question}{question}{answer}"}
TOOL = {"type": "function", "function": {"name": "add", "parameters": {}}}
REFUSED_FIELDS = {
    "frequency_penalty": 0.5,
    "presence_penalty": 0.5,
    "repetition_penalty": 1.1,
    "length_penalty": 2.0,
    "prompt_logprobs": 0,
    "logprob_token_ids": [5],
    "guided_decoding_backend": "xgrammar",
    "guided_json": {"type": "object"},
    "bad_words": ["pair"],
    "repetition_detection": {"max_pattern_size": 2, "min_count": 2},
    "use_beam_search": True,
    "early_stopping": True,
    "best_of": 2,
    "functions": [TOOL["function"]],
    "thinking_token_budget": 8,
    "watermarking": True,
    "prompt_embeds": "AAAA",
    "media_io_kwargs": {"image": {"size": 1}},
    "mm_processor_kwargs": {"size": 1},
    "mm_payload": "none",
    "return_mm_kwargs": False,
    "return_token_offsets": True,
    "return_weight_versions": True,
    "routed_experts_prompt_start": 1,
    "kv_transfer_params": {"do_remote_decode": True},
    "ec_transfer_params": {"remote": True},
    "max_new_tokens": 8,
}
# vLLM turns the first into its newer name, and has its own words for the second in a stream.
SPELLINGS = {"return_mm_kwargs": "mm_payload", "use_beam_search": "beam.search"}


def test_every_mounted_route_works_or_is_refused(server):
    mounted = set(re.findall(r"Route: (\S+), Methods", server.log.read_text()))
    assert mounted == WORKING_ROUTES.keys() | REFUSED_ROUTES.keys() | {STORED, f"{STORED}/cancel"}
    assert server.http.get(STORED.format(response_id="resp_1")).status_code == 404

    for path, body in WORKING_ROUTES.items():
        response = server.http.get(path) if body is None else server.post(path, body)
        assert response.status_code == 200, (path, response.text)
    for path in REFUSED_ROUTES:
        for response in (server.post(path, body_for(CHAT)), server.http.get(path)):
            assert response.status_code == 400
            assert f"{path} is not supported" in response.json()["error"]["message"]


def test_every_field_of_vllms_requests_is_classed():
    fields = {name for request in (*REQUESTS.values(), ResponsesRequest) for name in request.model_fields}
    assert fields - {*REFUSED_FIELDS, "truncation", "previous_input_messages"} == HONOURED_FIELDS


@pytest.mark.parametrize(("route", "stream"), CASES)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(server, route, stream):
    messages = {}
    for name, value in REFUSED_FIELDS.items():
        response = server.post(route, body_for(route, stream=stream, **{name: value}))
        if response.status_code != 400 or not re.search(SPELLINGS.get(name, name), response.text):
            messages[name] = response.text[:300]
    assert not messages


@pytest.mark.parametrize("route", REQUESTS)
def test_neutral_values_and_bookkeeping_pass(server, route):
    fields = REQUESTS[route].model_fields
    defaults = {
        name: fields[name].get_default(call_default_factory=True) for name in fields.keys() - {"messages"}
    }
    neutral = {"frequency_penalty": 0, "presence_penalty": 0.0, "repetition_penalty": 1.0, "best_of": 1}
    neutral |= {"logit_bias": {}, "tools": [], "response_format": {"type": "text"}, "tool_choice": "none"}
    neutral |= {
        "user": "u",
        "store": False,
        "metadata": {"task": "sums", "prism_run": "1"},
        "cache_salt": "s",
    }

    assert server.choice(route, **defaults | body_for(route) | neutral)["prism"]["candidates"]


@pytest.mark.parametrize(("route", "stream"), [*CASES, (MESSAGES, False), (MESSAGES, True)])
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"prism_final_width": 2}, "prism_final_width: search settings go in vllm_xargs"),
        ({"final_width": 2}, "final_width: search settings go in vllm_xargs"),
        ({"sampler": "prism"}, "sampler: search settings go in vllm_xargs"),
        ({"prism": {"final_width": 2}}, "prism: search settings go in vllm_xargs"),
        ({"extra_body": {"vllm_xargs": {"prism_final_width": 2}}}, "extra_body: "),
        ({"extra_args": {"prism_final_width": 2}}, "extra_args: "),
        ({"vllm_args": {"prism_final_width": 2}}, "prism_final_width: search settings go in vllm_xargs"),
        ({"chat_template_kwargs": {"prism_final_width": 2}}, "prism_final_width: "),
        ({"vllm_xargs": {"prism": {"final_width": 2}}}, "vllm_xargs"),
        ({"vllm_xargs": {"final_width": 2}}, "final_width: a setting's key is prism_NAME"),
        ({"vllm_xargs": {"prsim_final_width": 2}}, "prsim_final_width: "),
        ({"vllm_xargs": {"prism-final-width": 2}}, "prism-final-width: "),
        ({"vllm_xargs": {"prism_final_widht": 2}}, "did you mean prism_final_width"),
        ({"vllm_xargs": {"prism_temperature": 1}}, "prism_temperature: "),
        ({"vllm_xargs": {"prism_max_width": 4096}}, "only the operator"),
        ({"vllm_xargs": {"prism_verifier": "external"}}, "--prism-verifier-model"),
        ({"vllm_xargs": {"prism_final_width": 0}}, "prism_final_width: "),
        ({"vllm_xargs": {"prism_decay": float("nan")}}, "prism_decay: "),
        ({"vllm_xargs": {"prism_initial_width": 2, "prism_final_width": 3}}, "above initial_width"),
        ({"vllm_xargs": {"prism_initial_width": 257}}, "256"),
        ({"vllm_xargs": {"prism_initial_width": MAX_WIDTH + 1}}, f"max_width of {MAX_WIDTH}"),
        ({"vllm_xargs": {"prism_steps_per_block": 10**9}}, "prism_steps_per_block: "),
        ({"vllm_xargs": {"prism_verifier_prompt": "{answer}" + "x" * MAX_TEMPLATE_CHARACTERS}}, "8192"),
        ({"vllm_xargs": {"prism_verifier_prompt": "{answer}" * (MAX_PLACEHOLDERS + 1)}}, "placeholders"),
        ({"vllm_xargs": {"prism_question": "7 " * 2000}}, "no answer fits"),
        ({"temperature": 3}, "temperature: "),
        ({"max_tokens": 0}, "max_tokens"),
    ],
    ids=lambda value: str(value)[:48],
)
def test_a_misplaced_or_impossible_setting_is_refused(server, route, stream, fields, expected):
    assert expected in server.refusal(route, stream=stream, **fields)


@pytest.mark.parametrize(
    ("route", "fields", "expected"),
    [
        (CHAT, {"n": MAX_CHOICES + 1, "vllm_xargs": PLAIN}, "n: "),
        (CHAT, {"n": 0}, "n: "),
        (CHAT, {"n": 2, "temperature": 0, "vllm_xargs": PLAIN}, "n: "),
        (CHAT, {"n": 9}, "times n (9) is above"),
        (COMPLETIONS, {"prompt": [QUESTION] * 3, "n": 3}, "times 3 prompts"),
        (BATCH, {"messages": [user()] * 9}, "times 9 prompts"),
        (BATCH, {"stream": True}, "stream: "),
        (BATCH, {"ignore_eos": "perhaps"}, "ignore_eos"),
        (CHAT, {"truncate_prompt_tokens": -1}, "truncate_prompt_tokens: "),
        (CHAT, {"stop": "", "stream": True}, "stop"),
        (CHAT, {"stop": "x" * 1025, "n": 4}, "stop"),
        (CHAT, {"stop_token_ids": list(range(129))}, "stop_token_ids"),
        (CHAT, {"stop": "\ud800", "stream": True}, "stop"),
        (CHAT, {"request_id": "\ud800"}, "request_id: "),
        (COMPLETIONS, {"session_id": "\ud800"}, "session_id: "),
        (CHAT, {"vllm_xargs": REPEATED_QUESTION}, "question: "),
        (COMPLETIONS, {"max_completion_tokens": 8}, "max_completion_tokens: "),
        (COMPLETIONS, {"echo": True, "max_tokens": 0, "logprobs": 0}, "echo: "),
        (COMPLETIONS, {"prompt": [10**6], "stream": True}, "out of vocabulary"),
        (MESSAGES, {"tools": [{"name": "add", "input_schema": {"type": "object"}}]}, "--tool-call-parser"),
        (BATCH, {"tools": [TOOL]}, "tools: "),
    ],
    ids=lambda value: str(value)[:48],
)
def test_other_mistakes_are_refused(server, route, fields, expected):
    assert expected in server.refusal(route, **fields)


def test_messages_may_turn_thinking_off(server):
    assert server.ask(MESSAGES, thinking={"type": "disabled"})["usage"]["output_tokens"] > 0


def test_invocations_refuses_what_the_route_behind_it_would(server):
    decision = {
        "model": "test",
        "state": "2 + 2 = 4",
        "questions": {"right": {"type": "noul", "instructions": "Is it right?"}},
    }
    assert server.post("/invocations", decision).status_code == 400
    assert (
        server.post("/invocations", body_for(CHAT, presence_penalty=1)).json()["error"]["param"]
        == "presence_penalty"
    )


@pytest.mark.parametrize("xargs", [PLAIN, {"prism_initial_width": 2}], ids=["plain", "search"])
@pytest.mark.parametrize(("stream", "max_tokens"), [(False, 1000), (True, 1000), (False, 10**6)])
def test_a_request_that_cannot_fit_is_told_the_largest_max_tokens_that_does(
    server, xargs, stream, max_tokens
):
    fields = {"prompt": " 7" * 900, "ignore_eos": True, "vllm_xargs": xargs | {"prism_steps_per_block": 1}}
    message = server.refusal(COMPLETIONS, max_tokens=max_tokens, stream=stream, **fields)
    largest = int(re.search(r"the largest max_tokens that fits is (\d+)", message)[1])

    assert server.ask(COMPLETIONS, max_tokens=largest, **fields)["usage"]["completion_tokens"] == largest
    assert f"fits is {largest}" in server.refusal(COMPLETIONS, max_tokens=largest + 1, **fields)


def test_an_unstated_length_shrinks_to_the_room_that_is_left(server):
    reply = server.ask(COMPLETIONS, prompt=[5] * 1019, ignore_eos=True, vllm_xargs=PLAIN)

    assert reply["usage"]["total_tokens"] == 1024
    assert "lowered to 5" in reply["choices"][0]["prism"]["notes"][0]


def test_one_prompt_that_cannot_fit_refuses_them_all_before_any_compute(server):
    before = server.wait_until_idle()
    server.refusal(COMPLETIONS, prompt=[[5], [5] * 1020], max_tokens=8, vllm_xargs=PLAIN)
    server.ask(CHAT, vllm_xargs=PLAIN)
    assert server.wait_until_idle()["prism_searches_total"] == before["prism_searches_total"] + 1


ODD_VALUES = st.sampled_from(
    [None, True, -1, 0, 1, 0.5, 1e-300, 2**63, 10**30, float("nan"), float("inf"), "", "x", "\ud800", "\0"]
)
ODD_JSON = ODD_VALUES | st.lists(ODD_VALUES, max_size=2) | st.dictionaries(st.just("type"), ODD_VALUES)
XARG_KEYS = st.sampled_from([*(f"prism_{name}" for name in Settings.model_fields), "prism_\ud800"])


@settings(max_examples=400)
@given(
    case=st.sampled_from(CASES),
    fields=st.dictionaries(st.sampled_from(sorted(HONOURED_FIELDS - {"model"})), ODD_JSON, max_size=2),
    xargs=st.dictionaries(XARG_KEYS, ODD_JSON, max_size=1),
)
def test_no_odd_value_is_a_server_error(server, case, fields, xargs):
    # vLLM's own validator fails on any other type, for every model, before the plugin sees the request.
    assume(isinstance(fields.get("structured_outputs"), dict | None))
    route, stream = case
    small = {"stream": stream, "max_tokens": 4, "vllm_xargs": {"prism_initial_width": 2} | xargs}
    response = server.post(route, body_for(route, **small | fields))

    assert response.status_code in (200, 400), response.text
    assert response.status_code == 400 or '"prism":{' in response.text, response.text
