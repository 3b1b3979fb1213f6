"""What a caller of `LLM` sees."""

import json
import math
import pickle
import re
import threading
from itertools import pairwise
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import RequestOutputKind
from vllm.v1.core.sched.interface import PauseState

from tests.helpers import FAMILIES, ask, complete, every_page_is_free, runner_of, scheduler_of, texts, user
from vllm_prism import PrismParams, report
from vllm_prism.answers import voting
from vllm_prism.config.settings import Settings
from vllm_prism.decoding.rows import Row
from vllm_prism.demo import problems
from vllm_prism.engine.core.running import RunningSearch
from vllm_prism.search.search import Search

QUICK = {"initial_width": 4, "final_width": 2, "block_length": 8, "max_tokens": 16}
QUESTION = problems(1, seed=5)[0]["question"]


@pytest.mark.parametrize(("final", "calls"), [(2, 27), (4, 29), (8, 33)])
def test_the_papers_schedule(engine, final, calls):
    _, found = ask(
        engine("llada"),
        "Hi",
        preset="paper",
        final_width=final,
        max_tokens=32,
        ignore_eos=True,
        trace=True,
        seed=0,
    )
    widths = [step["width"] for step in found.trace]
    assert widths[:18] == [16] * 14 + [9] * 3 + [final]
    assert (found.verifier_calls, found.nfe, len(found.candidates)) == (calls, sum(widths), final)
    assert (found.pruned, found.forks) == (14 + 7, 7 + final - 2)
    first_prune = found.trace[13]
    best = sorted(first_prune["scores"], key=lambda entry: -entry["score"])[:2]
    assert all(entry["kept"] for entry in best)
    assert [fork["parent"] for fork in first_prune["forks"]] == [best[index % 2]["id"] for index in range(7)]
    assert all(len(fork["remasked"]) == 2 for fork in first_prune["forks"])


@pytest.mark.parametrize("family", FAMILIES)
def test_seeded_request_is_the_same_alone_batched_and_queued(engine, family):
    prompts = [{"prompt_token_ids": [97 + i * n % 26 for i in range(n)]} for n in (5, 150, 33, 64, 17, 90)]
    modes = [{"cache": cache, "refresh_below": 0.2} for cache in ("exact", "adaptive", "shared")]
    modes += [
        {"top_p": 0.8, "commit_by": "margin"},
        {"initial_width": 1, "final_width": 1, "temperature": 0},
        {"block_length": 5},
    ]
    params = [PrismParams(**QUICK | mode, seed=seed) for seed, mode in enumerate(modes)]
    llm, tight = engine(family), engine(family, max_model_len=320, max_num_batched_tokens=320, max_num_seqs=2)
    alone = [llm.generate(*pair, use_tqdm=False)[0] for pair in zip(prompts, params, strict=True)]
    assert texts(llm.generate(prompts, params, use_tqdm=False)) == texts(alone)
    assert texts(tight.generate(prompts[::-1], params[::-1], use_tqdm=False))[::-1] == texts(alone)


def test_choices_hash_the_seed_with_their_index(engine):
    llm = engine("llada")
    output = ask(llm, "Hi", n=3, seed=1, **QUICK)[0]
    choices = [choice.text for choice in output.outputs]
    assert len(set(choices)) == 3
    assert choices == [choice.text for choice in ask(llm, "Hi", n=3, seed=1, **QUICK)[0].outputs]
    assert ask(llm, "Hi", seed=2, **QUICK)[1].candidates != report(output, 1).candidates
    for index in range(3):
        found = report(output, index)
        assert found.settings["seed"] == 1 and choices[index] == found.candidates[found.winner].text.rstrip(
            "\ufffd"
        )


def test_unseeded_request_reports_the_seed_that_repeats_it(engine):
    first, second = (ask(engine("llada"), "Hi", **QUICK)[1] for _ in range(2))
    assert first.candidates != second.candidates
    assert ask(engine("llada"), "Hi", **first.settings)[1] == first


def test_ways_to_pass_parameters(engine, demo_llm):
    default = report(demo_llm.chat(user(QUESTION), use_tqdm=False)[0]).settings
    assert (default["sampler"], default["max_tokens"], default["temperature"]) == ("plain", 48, 0.7)
    served = engine("llada", sampler="prism", prism_initial_width=2, prism_max_tokens=3)
    assert report(served.generate("Hi", use_tqdm=False)[0]).settings["initial_width"] == 2

    params = PrismParams(seed=0)
    params.final_width = 4
    by_keyword = demo_llm.chat(user(QUESTION), params=pickle.loads(pickle.dumps(params)), use_tqdm=False)[0]
    stock = SamplingParams(max_tokens=48, temperature=0.7, seed=0, extra_args={"prism_final_width": 4})
    assert report(demo_llm.chat(user(QUESTION), stock, use_tqdm=False)[0]) == report(by_keyword)
    assert report(pickle.loads(pickle.dumps(by_keyword))).settings["final_width"] == 4

    params.final_widht = 2
    with pytest.raises(ValueError, match="final_widht"):
        demo_llm.generate("Hi", params)


def test_report_is_plain_data_and_matches_the_reply(demo_llm):
    output, found = ask(demo_llm, QUESTION, task="math", seed=0, trace=True)
    assert json.loads(json.dumps(found.to_dict(), allow_nan=False)) == found.to_dict()
    (choice,) = output.outputs
    assert choice.text == found.candidates[found.winner].text and choice.text.endswith(
        f"\\boxed{{{found.answer}}}"
    )
    assert (choice.finish_reason, choice.stop_reason, output.kv_transfer_params) == ("stop", None, None)
    assert found.agreement == pytest.approx(
        found.votes[found.answer] / sum(c.score for c in found.candidates)
    )


def test_short_reply_costs_nothing_after_its_end(engine):
    greedy = {
        "sampler": "plain",
        "temperature": 0,
        "max_tokens": 512,
        "block_length": 8,
        "steps_per_block": 2,
    }
    (whole,) = ask(engine("llada2"), "Hi", **greedy | {"max_tokens": 8})[0].outputs
    stop = whole.text[2:4]
    output, found = ask(engine("llada2"), "Hi", stop=[stop], **greedy)
    (choice,) = output.outputs
    assert (choice.text, choice.finish_reason, choice.stop_reason) == (
        whole.text.partition(stop)[0],
        "stop",
        stop,
    )
    assert len(choice.token_ids) <= 4 and found.nfe <= 4 and found.verifier_calls == 0


def test_stop_token_and_length(engine):
    greedy = {"sampler": "plain", "temperature": 0, "max_tokens": 9}
    (whole,) = ask(engine("llada"), "Hi", **greedy)[0].outputs
    assert (len(whole.token_ids), whole.finish_reason) == (9, "length")
    token = whole.token_ids[-1]
    (cut,) = ask(engine("llada"), "Hi", stop_token_ids=[token], **greedy)[0].outputs
    assert (cut.finish_reason, cut.stop_reason) == ("stop", token)
    assert cut.token_ids == whole.token_ids[: whole.token_ids.index(token) + 1]


def test_prefill_is_the_start_of_the_answer(demo_llm):
    messages = [*user(QUESTION), {"role": "assistant", "content": "So the answer is \\boxed{12"}]
    params = PrismParams(max_tokens=4, task="auto", stop=["}"], initial_width=2, seed=0)
    with mock.patch.object(Row, "whole", wraps=Row.whole) as verifier_row:
        (output,) = demo_llm.chat(
            messages, params, continue_final_message=True, add_generation_prompt=False, use_tqdm=False
        )
    assert f"{QUESTION}\nSo the answer is" in demo_llm.get_tokenizer().decode(verifier_row.call_args.args[0])
    assert report(output).answer is None, "the box was cut off before it closed"

    messages[-1]["content"] = "It is \\boxed{777}. The pair"
    (output,) = demo_llm.chat(
        messages, params, continue_final_message=True, add_generation_prompt=False, use_tqdm=False
    )
    assert report(output).answer == "777"


@pytest.mark.parametrize("family", FAMILIES)
def test_mask_in_a_prompt_is_not_a_slot(engine, family):
    mask = scheduler_of(engine(family))._model.vocabulary.mask_id
    output, _ = complete(
        engine(family), [97, mask, 98, mask], seed=0, temperature=2, ignore_eos=True, **QUICK
    )
    tokens = output.outputs[0].token_ids
    assert output.prompt_token_ids == [97, mask, 98, mask] and len(tokens) == 16
    assert mask not in tokens and max(tokens) < len(engine(family).get_tokenizer())


@pytest.mark.parametrize("verifier", ["confidence", "random"])
def test_verifiers_that_need_no_forward(demo_llm, verifier):
    found = ask(demo_llm, QUESTION, verifier=verifier, seed=0)[1]
    assert found.verifier_calls == 0 and found.pruned and all(0 <= c.score <= 1 for c in found.candidates)
    assert found == ask(demo_llm, QUESTION, verifier=verifier, seed=0)[1]


def test_identical_rows_run_once(demo_llm):
    one, many = (
        ask(demo_llm, QUESTION, initial_width=n, final_width=n, top_k=1, verifier="confidence")[1]
        for n in (1, 16)
    )
    assert (many.nfe, many.computed_tokens) == (16 * one.nfe, one.computed_tokens)


@pytest.mark.parametrize("family", ["llada", "llada2"])
@pytest.mark.parametrize("sampler", ["plain", "prism"])
def test_request_that_is_too_long_is_told_what_fits(engine, family, sampler):
    llm = engine(family, max_model_len=250, max_num_batched_tokens=256)
    stated = {
        "sampler": sampler,
        "initial_width": 1 + (sampler == "prism"),
        "steps_per_block": 2,
        "temperature": 2,
    }
    with pytest.raises(ValueError, match="largest max_tokens that fits") as refusal:
        complete(llm, [97] * 100, max_tokens=151, **stated)
    room = int(re.search(r"fits is (\d+)", str(refusal.value))[1])
    with pytest.raises(ValueError, match="max_tokens"):
        complete(llm, [97] * 100, max_tokens=room + 1, **stated)
    assert (
        len(complete(llm, [97] * 100, max_tokens=room, ignore_eos=True, **stated)[0].outputs[0].token_ids)
        == room
    )
    inherited = complete(llm, [97] * 100, **stated)[1]
    assert inherited.settings["max_tokens"] == room and "lowered" in inherited.notes[0]
    assert len(complete(llm, [97] * 100, max_tokens=1, **stated)[0].outputs[0].token_ids) == 1


def test_bad_setting_costs_no_compute_and_the_engine_lives(demo_llm):
    with mock.patch.object(runner_of(demo_llm), "run") as run, pytest.raises(ValueError, match="final_width"):
        demo_llm.generate(["a", "b"], [PrismParams(), PrismParams(final_width=17)], use_tqdm=False)
    assert not run.called and every_page_is_free(demo_llm)
    assert ask(demo_llm, QUESTION)[1].answer


ODD = st.sampled_from(
    [math.nan, math.inf, -1, 0, 10**30, 2**63, 1e-300, True, "", "x", "\ud800", [], [1, 2, 3], {}]
)
ORDINARY = st.sampled_from([1, 2, 3, 0.5, 1.0, (0, 1), (1, 1), "{answer}{answer}", "<|mask|>"])


@st.composite
def any_settings(draw):
    stated = {}
    for name in draw(st.lists(st.sampled_from([*Settings.model_fields, "n"]), max_size=4)):
        choices = Settings.model_json_schema()["properties"].get(name, {}).get("enum")
        stated[name] = draw(ODD | ORDINARY if not choices else st.sampled_from(choices) | ODD)
    return stated


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=150)
@given(any_settings())
def test_no_setting_kills_the_engine(engine, family, stated):
    llm = engine(family)
    try:
        _, found = ask(llm, "Hi", **{"initial_width": 3, "block_length": 4, "max_tokens": 6} | stated)
    except (ValueError, VLLMValidationError) as error:
        assert any(name in str(error) for name in stated)
    else:
        json.dumps(found.to_dict(), allow_nan=False, ensure_ascii=False).encode()
    assert every_page_is_free(llm)


def run_pair(llm, bad_prompt):
    prompts = [{"prompt_token_ids": bad_prompt}, {"prompt_token_ids": [97] * len(bad_prompt)}]
    return llm.generate(prompts, PrismParams(seed=0, **QUICK), use_tqdm=False)


@pytest.mark.parametrize("family", FAMILIES)
def test_nan_logits_fail_that_request_alone(engine, family):
    llm = engine(family)
    _, expected = run_pair(llm, [1] * 5)
    embedding = runner_of(llm).model.model.embed_tokens
    poisoned = embedding.weight.data.index_fill(
        0, torch.tensor([1], device=embedding.weight.device), torch.nan
    )
    with mock.patch.dict(embedding._parameters, weight=torch.nn.Parameter(poisoned)):
        bad, good = run_pair(llm, [1] * 5)
    with pytest.raises(ValueError, match="NaN"):
        report(bad)
    assert texts([good]) == texts([expected]) == texts(run_pair(llm, [1] * 5)[1:]) and every_page_is_free(llm)


@pytest.mark.parametrize("stage", ["run", "_hypotheses", "_report"])
def test_exception_in_a_search_fails_that_request_alone(engine, stage):
    llm, original = engine("llada"), getattr(Search, stage)

    def faulty(search, *args):
        if search._request.question == "bb":
            raise RuntimeError("planted \ud800")
        return original(search, *args)

    with (
        mock.patch.object(Search, stage, faulty),
        mock.patch("vllm_prism.engine.core.scheduler.logger") as logger,
    ):
        bad, good = run_pair(llm, [98, 98])
    logger.error.assert_called_once()
    assert (
        bad.outputs[0].finish_reason == "error" and "planted" in bad.outputs[0].stop_reason.encode().decode()
    )
    assert report(good).candidates and every_page_is_free(llm)


def finishing_order(llm, requests):
    """The engine step at which each finished, of (name, settings, priority)."""
    core, finished, step = llm.llm_engine, {}, 0
    for name, stated, priority in requests:
        params = PrismParams(seed=0, output_kind=RequestOutputKind.FINAL_ONLY, ignore_eos=True, **stated)
        core.add_request(name, {"prompt_token_ids": [97] * 40}, params, priority=priority)
    while core.has_unfinished_requests():
        step += 1
        finished |= {output.request_id: step for output in core.step()}
    return finished


def test_short_request_is_not_stuck_behind_a_wide_search(engine):
    llm = engine("llada", max_model_len=256, max_num_batched_tokens=256, num_gpu_blocks_override=40)
    wide = {"initial_width": 12, "max_tokens": 32, "steps_per_block": 8}
    steps = finishing_order(
        llm, [("wide", wide, 0), ("queued", wide, 0), ("short", {"sampler": "plain", "max_tokens": 4}, 0)]
    )
    assert steps["short"] <= 10 < steps["wide"] < steps["queued"]
    assert list(finishing_order(llm, [("late", wide, 1), ("urgent", wide, -1)])) == ["urgent", "late"]


def test_vote_that_waits_on_the_maths_helper_holds_up_nothing(engine):
    llm, may_vote, vote = engine("llada"), threading.Event(), Search._count

    def held_vote(search, ballots):
        assert not ballots.need_helper() or may_vote.wait(60), "the vote held up the engine"
        return vote(search, ballots)

    def finishing(search, outcome):
        if search.request.request_id.startswith("other"):
            may_vote.set()
        return finish(search, outcome)

    roots, finish = [r"\boxed{3}", r"\boxed{\sqrt{8}}", r"\boxed{2\sqrt{2}}"], RunningSearch._final_messages
    with (
        mock.patch(
            "vllm_prism.search.search.Ballots",
            lambda reader, own, cut, **rest: voting.Ballots(
                reader, roots if len(own) == 3 else own, cut, **rest
            ),
        ),
        mock.patch.object(Search, "_count", held_vote),
        mock.patch.object(RunningSearch, "_final_messages", finishing),
    ):
        slow = {"initial_width": 3, "max_tokens": 1, "task": "math", "verifier": "random"}
        steps = finishing_order(llm, [("slow", slow, 0), ("other", {"sampler": "plain", "max_tokens": 4}, 0)])
    assert steps["other"] <= 8 and list(steps) == ["other", "slow"]


def test_pause_and_requests_that_would_hang(engine):
    llm = engine("llada")
    core, scheduler = llm.llm_engine, scheduler_of(llm)
    name = core.add_request("0", "Hi", PrismParams(**QUICK))
    scheduler.set_pause_state(PauseState.PAUSED_NEW)
    core.step()
    assert scheduler.get_request_counts() == (0, 1)
    scheduler.set_pause_state(PauseState.UNPAUSED)
    core.step()
    scheduler.set_pause_state(PauseState.PAUSED_ALL)
    assert scheduler.schedule().total_num_scheduled_tokens == 0
    scheduler.set_pause_state(PauseState.UNPAUSED)
    with pytest.raises(ValueError, match="one id"):
        scheduler._checked(scheduler._running[name].request)
    core.abort_request([name], internal=True)
    assert every_page_is_free(llm)


def test_low_priority_search_is_slowed_but_not_stopped(engine):
    llm = engine("llada", max_model_len=256, max_num_batched_tokens=256, num_gpu_blocks_override=40)
    hog = {"initial_width": 16, "final_width": 16, "max_tokens": 24, "cache": "exact", "commit_threshold": 1}
    steps = finishing_order(llm, [("hog", hog, 0), ("meek", {"sampler": "plain", "max_tokens": 2}, 1)])
    assert steps["meek"] <= 40 < steps["hog"]


def test_searches_start_only_as_steps_have_room_for_them(engine):
    llm = engine("llada", max_model_len=128, max_num_batched_tokens=320)
    scheduler, counts = scheduler_of(llm), []
    llm.enqueue(
        [{"prompt_token_ids": [97] * 64}] * 12,
        PrismParams(seed=0, verifier="confidence", **QUICK),
        use_tqdm=False,
    )
    while llm.llm_engine.has_unfinished_requests():
        llm.llm_engine.step()
        counts.append(scheduler.get_request_counts())
    # A first row is 80 tokens, so four fill a step. However full a step is, one more search starts.
    assert counts[0] == (4, 8)
    assert all(later[1] < earlier[1] for earlier, later in pairwise(counts) if earlier[1])
    assert every_page_is_free(llm)
