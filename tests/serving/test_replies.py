"""What comes back from the routes that work."""

import json

import pytest

from tests.serving.servers import (
    BATCH,
    CHAT,
    COMPLETIONS,
    MESSAGES,
    PLAIN,
    QUESTION,
    SERVER_SETTINGS,
    body_for,
    text_of,
    user,
)
from vllm_prism import PrismParams, SearchReport, report

SAMPLERS = [PLAIN, {"prism_initial_width": 4}]
PREFILL = {"continue_final_message": True, "add_generation_prompt": False}


def winner(choice):
    search = SearchReport.from_dict(choice["prism"])
    return search.candidates[search.winner]


def tokenize(server, **fields):
    return server.post("/tokenize", fields).json()["tokens"]


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS])
@pytest.mark.parametrize("xargs", SAMPLERS, ids=["plain", "search"])
@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("ending", ["own", "length", "string", "string kept"])
def test_a_stream_joins_to_the_whole_reply_and_both_report_on_every_choice(server, route, xargs, n, ending):
    fields = {"n": n, "seed": 5, "vllm_xargs": xargs, "return_token_ids": True}
    prompt = tokenize(server, messages=user())
    if route == COMPLETIONS:
        fields["prompt"] = prompt
    if ending == "length":
        fields["max_tokens"] = 5
    elif ending != "own":
        # Every reply is several words long.
        fields |= {"stop": ["never said", " "], "include_stop_str_in_output": ending == "string kept"}

    whole = server.ask(route, **fields)
    *chunks, last = server.stream(route, stream_options={"include_usage": True}, **fields)

    assert [choice["index"] for choice in whole["choices"]] == list(range(n))
    for choice in whole["choices"]:
        *early, final = [c for chunk in chunks for c in chunk["choices"] if c["index"] == choice["index"]]
        assert "".join(map(text_of, [*early, final])) == text_of(choice) == winner(choice).text
        assert not any(piece.get("finish_reason") or "prism" in piece for piece in early)
        assert final["finish_reason"] == choice["finish_reason"] == winner(choice).finish_reason
        assert winner(final).text == text_of(choice)
        assert final["prism"]["nfe"] == choice["prism"]["nfe"]
        if ending == "length":
            assert (choice["finish_reason"], len(choice["token_ids"])) == ("length", 5)
        elif ending != "own":
            assert (choice["finish_reason"], choice["stop_reason"], final["stop_reason"]) == (
                "stop",
                " ",
                " ",
            )
            assert text_of(choice).count(" ") == (ending == "string kept")
    generated = sum(len(choice["token_ids"]) for choice in whole["choices"])
    for usage in (whole["usage"], last["usage"]):
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len(prompt), generated)
    assert whole["kv_transfer_params"] is None


def test_the_plain_sampler_streams_as_text_settles_and_a_search_sends_its_winner_once(server):
    def pieces(xargs):
        chunks = server.stream(CHAT, max_tokens=200, ignore_eos=True, return_token_ids=True, vllm_xargs=xargs)
        return [chunk for chunk in chunks if chunk["choices"][0].get("token_ids")]

    assert len(pieces(PLAIN | {"prism_commit_threshold": 1})) > 1
    assert len(pieces({"prism_initial_width": 2})) == 1


@pytest.mark.parametrize("as_ids", [False, True])
def test_each_of_several_prompts_gets_the_choices_it_would_get_alone(server, as_ids):
    prompts = [QUESTION, "Which two of 1 2 make 3?"]
    if as_ids:
        prompts = [tokenize(server, prompt=prompt) for prompt in prompts]
    fields = {"n": 2, "seed": 1, "vllm_xargs": {"prism_initial_width": 2}}
    alone = [server.ask(COMPLETIONS, prompt=prompt, **fields) for prompt in prompts]
    expected = [text_of(choice) for reply in alone for choice in reply["choices"]]

    together = server.ask(COMPLETIONS, prompt=prompts, **fields)
    streamed = [c for chunk in server.stream(COMPLETIONS, prompt=prompts, **fields) for c in chunk["choices"]]

    for choices in (together["choices"], sorted(streamed, key=lambda choice: choice["index"])):
        assert list(map(text_of, choices)) == [winner(choice).text for choice in choices] == expected
    assert together["usage"]["total_tokens"] == sum(reply["usage"]["total_tokens"] for reply in alone)


def test_every_way_to_ask_gives_the_reply_of_llm_chat(server, demo_llm):
    params = PrismParams(initial_width=6, temperature=0, max_tokens=48, **SERVER_SETTINGS)
    (offline,) = demo_llm.chat(user(), params=params, use_tqdm=False)
    fields = {"temperature": 0, "max_tokens": 48, "vllm_xargs": {"prism_initial_width": 6}}

    choices = [
        server.choice(CHAT, **fields),
        server.choice(COMPLETIONS, prompt=offline.prompt_token_ids, **fields),
        *server.ask(BATCH, messages=[user(), user()], **fields)["choices"],
        *server.post("/invocations", body_for(CHAT, **fields)).json()["choices"],
    ]
    events = server.stream(MESSAGES, **fields)

    text = offline.outputs[0].text
    assert list(map(text_of, choices)) == [text] * 5
    assert [choice["prism"]["nfe"] for choice in choices] == [report(offline).nfe] * 5
    assert server.ask(MESSAGES, **fields)["content"] == [{"type": "text", "text": text}]
    assert "".join(event.get("delta", {}).get("text", "") for event in events) == text


def test_flags_from_a_yaml_file_apply_and_a_request_overrides_them(server):
    inherited = server.choice(CHAT)["prism"]["settings"]
    xargs = {"prism_final_width": 2, "prism_window": [0.2, 0.8], "prism_trace": True, "other_plugin": 1}
    stated = server.choice(CHAT, vllm_xargs=xargs)["prism"]

    assert (inherited["sampler"], inherited["final_width"], inherited["window"]) == ("prism", 4, [0.5, 0.9])
    assert (stated["settings"]["final_width"], stated["settings"]["window"]) == (2, [0.2, 0.8])
    assert stated["trace"]


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS, BATCH])
@pytest.mark.parametrize("nulls", [{}, {"max_tokens": None, "temperature": None}])
def test_unstated_values_get_our_defaults_not_vllms_or_the_publishers(dream_server, route, nulls):
    reply = dream_server.ask(route, ignore_eos=True, vllm_xargs={"prism_steps_per_block": 1}, **nulls)

    settings = reply["choices"][0]["prism"]["settings"]
    assert (settings["sampler"], settings["max_tokens"], settings["temperature"]) == ("plain", 256, 0.7)
    assert reply["usage"]["completion_tokens"] == 256


def test_messages_does_not_take_the_publishers_temperature_of_zero(dream_server):
    texts = {dream_server.ask(MESSAGES, max_tokens=16)["content"][0]["text"] for _ in range(4)}
    assert len(texts) > 1


@pytest.mark.parametrize(
    ("route", "field"), [(COMPLETIONS, "max_tokens"), (CHAT, "max_tokens"), (CHAT, "max_completion_tokens")]
)
@pytest.mark.parametrize("count", [1, 16, 300])
def test_a_stated_length_is_honoured(dream_server, route, field, count):
    xargs = {"prism_steps_per_block": 1}
    reply = dream_server.ask(route, ignore_eos=True, n=2, vllm_xargs=xargs, **{field: count})
    assert reply["usage"]["completion_tokens"] == 2 * count


def test_stated_sampling_fields_reach_the_search(server):
    stated = {"temperature": 0.5, "top_p": 0.9, "top_k": 7, "min_p": 0.01, "seed": 3}
    for route in (CHAT, COMPLETIONS, BATCH):
        assert stated.items() <= server.choice(route, vllm_xargs=PLAIN, **stated)["prism"]["settings"].items()


@pytest.mark.parametrize("unseeded", [{}, {"seed": -1}])
def test_the_reported_seed_repeats_an_unseeded_reply(dream_server, unseeded):
    first, second = (dream_server.choice(CHAT, max_tokens=16, ignore_eos=True, **unseeded) for _ in range(2))
    again = dream_server.choice(CHAT, max_tokens=16, ignore_eos=True, seed=first["prism"]["settings"]["seed"])
    assert text_of(again) == text_of(first) != text_of(second)


def test_temperature_zero_with_a_seed_is_a_repeatable_search(dream_server):
    fields = {"temperature": 0, "seed": 42, "stop": ["Question:"], "max_tokens": 16, "n": 2}
    xargs = {"prism_initial_width": 4, "prism_verifier": "confidence"}
    first, second = (dream_server.ask(CHAT, vllm_xargs=xargs, **fields)["choices"] for _ in range(2))

    assert list(map(text_of, first)) == list(map(text_of, second))
    assert first[0]["prism"]["distinct"] > 1
    assert "repeatable" in first[0]["prism"]["notes"][0]


def test_a_prefill_is_continued_and_counts_as_the_start_of_the_answer(server):
    prefill = r"So the answer is \boxed{987}."
    messages = [*user(), {"role": "assistant", "content": prefill}]
    fields = {"messages": messages, "max_tokens": 2, "seed": 0, "return_prompt_text": True}

    reply = server.ask(CHAT, **fields, **PREFILL)
    echoed = server.choice(CHAT, echo=True, **fields, **PREFILL)
    new_turn = server.choice(CHAT, **fields)

    assert reply["prompt_text"].endswith(prefill)
    assert reply["choices"][0]["prism"]["answer"] == "987"
    assert text_of(echoed) == prefill + text_of(reply["choices"][0])
    assert new_turn["prism"]["answer"] != "987"


def test_echo_truncation_and_stop_tokens_work_as_for_any_model(server):
    fields = {"seed": 0, "vllm_xargs": PLAIN, "return_token_ids": True}
    base = server.choice(CHAT, **fields)
    token = base["token_ids"][3]

    stopped = server.choice(CHAT, stop_token_ids=[token], **fields)
    cut = server.choice(COMPLETIONS, truncate_prompt_tokens=4, truncation_side="left", **fields)

    assert (stopped["finish_reason"], stopped["stop_reason"]) == ("stop", token)
    assert stopped["token_ids"] == base["token_ids"][: base["token_ids"].index(token) + 1]
    assert cut["prompt_token_ids"] == tokenize(server, prompt=QUESTION)[-4:]
    assert text_of(server.choice(COMPLETIONS, echo=True, vllm_xargs=PLAIN)).startswith(QUESTION)


def test_a_short_reply_does_not_pay_for_a_long_canvas(server):
    reply = server.ask(CHAT, max_tokens=512, stop=" ", vllm_xargs=PLAIN)

    search = reply["choices"][0]["prism"]
    assert search["nfe"] <= search["settings"]["block_length"]
    assert reply["usage"]["completion_tokens"] <= search["settings"]["block_length"]


def test_a_mask_in_an_assistant_prefill_is_refused(server):
    messages = [*user(), {"role": "assistant", "content": "The gap is <|mdm_mask|>, since"}]
    body = body_for(CHAT, messages=messages, continue_final_message=True, add_generation_prompt=False)
    response = server.post(CHAT, body)
    assert response.status_code == 400 and "mask tokens (<|mdm_mask|>)" in response.text


def test_a_mask_in_the_prompt_is_not_a_slot_to_fill(server):
    (mask,) = tokenize(server, prompt="<|mdm_mask|>")
    fields = {"max_tokens": 7, "ignore_eos": True, "return_token_ids": True}

    chat = server.ask(CHAT, messages=user("What is <|mdm_mask|>?"), **fields)
    completion = server.choice(COMPLETIONS, prompt=[mask, 5, mask], **fields)

    assert mask in chat["prompt_token_ids"]
    assert "not filled" in completion["prism"]["notes"][0]
    assert "did not go through the chat template" in completion["prism"]["notes"][1]
    assert completion["prompt_token_ids"] == [mask, 5, mask]
    for choice in (chat["choices"][0], completion):
        assert len(choice["token_ids"]) == 7
        assert mask not in choice["token_ids"]
        json.dumps(choice["prism"], allow_nan=False)
