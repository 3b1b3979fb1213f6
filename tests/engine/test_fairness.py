"""What a large call leaves of the engine for a small one."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from vllm.sampling_params import RequestOutputKind
from vllm.v1.request import Request

from tests.helpers import every_page_is_free, scheduler_of
from vllm_prism import PrismParams
from vllm_prism.engine.core.shares import Call, Demand, Shares
from vllm_prism.engine.core.waiting import MAX_OVERTAKES, WaitingQueue, WaitingRequest

PROMPT = {"prompt_token_ids": [97] * 40}
SHORT_OF = {
    "tokens": {},
    "pages": {"max_model_len": 256, "max_num_batched_tokens": 256, "num_gpu_blocks_override": 9},
    "places": {"max_model_len": 320, "max_num_batched_tokens": 320, "max_num_seqs": 2},
}


def steps_for_a_small_request(llm):
    params = PrismParams(sampler="plain", max_tokens=8, commit_threshold=1, refresh_below=0, ignore_eos=True)
    params.output_kind = RequestOutputKind.FINAL_ONLY
    llm.llm_engine.add_request("small", PROMPT, params)
    for step in range(1, 200):
        if any(output.request_id == "small" for output in llm.llm_engine.step()):
            return step
    return None


@pytest.mark.parametrize("family", ["llada", "llada2"])
@pytest.mark.parametrize("shortage", SHORT_OF)
@pytest.mark.parametrize(("num_prompts", "num_choices"), [(1, 64), (1000, 1)])
def test_small_request_waits_a_few_steps_beside_a_large_call(
    engine, family, shortage, num_prompts, num_choices
):
    llm = engine(family, **SHORT_OF[shortage])
    alone = steps_for_a_small_request(llm)
    params = PrismParams(n=num_choices, max_tokens=64, ignore_eos=True, verifier="confidence")
    names = llm.enqueue([PROMPT] * num_prompts, params, use_tqdm=False)
    for _ in range(4):
        llm.llm_engine.step()
    beside = steps_for_a_small_request(llm)
    num_left = sum(scheduler_of(llm).get_request_counts())
    llm.llm_engine.abort_request(names, internal=True)
    assert beside <= alone + 4 and num_left == num_prompts * num_choices and every_page_is_free(llm)


def demand(call, least_pages, width=1, priority=0):
    return Demand(Call(priority, str(call)), width, 0, least_pages, least_pages, least_pages * width)


def waiting(name, own):
    return WaitingRequest(Request(str(name), [1], PrismParams(max_tokens=1), None), None, [1], None, 0, own)


def test_wide_request_is_passed_only_so_often():
    queue = WaitingQueue()
    for index in range(2 * MAX_OVERTAKES):
        queue.add(waiting(index, demand(index, 1 if index else 10)))
    passed = list(iter(lambda: queue.take(Shares(10, 8, [demand("running", 5)])), None))
    assert len(passed) == MAX_OVERTAKES
    assert queue.take(Shares(10, 8, [])).request.request_id == "0"


def test_calls_take_turns_to_start():
    queue = WaitingQueue()
    for name in ("a0", "a1", "a2", "b0", "b1", "c0"):
        queue.add(waiting(name, demand(name[0], 1)))
    order = [own.request.request_id for own in iter(lambda: queue.take(Shares(10, 8, [])), None)]
    assert order == ["a0", "b0", "c0", "a1", "b1", "a2"]


demands = st.builds(demand, st.integers(0, 3), st.integers(1, 20), st.integers(1, 16), st.integers(0, 1))


@given(st.lists(demands, min_size=1, max_size=12), st.integers(20, 100), st.integers(1, 6))
def test_shares_never_exceed_the_pool_and_whoever_is_let_in_stays(arrivals, num_pages, max_running):
    running = []
    for newcomer in arrivals:
        if not Shares(num_pages, max_running, running).has_room_for(newcomer):
            assert running, "an idle engine takes any search"
            continue
        widths = Shares(num_pages, max_running, [*running, newcomer]).divide()
        assert newcomer in widths and len(widths) <= max_running and min(widths.values()) >= 1
        assert sum(own.least_pages * width for own, width in widths.items()) <= num_pages
        assert {own.call for own in running} <= {own.call for own in widths}, "a call lost its last search"
        running = [own for own in [*running, newcomer] if own in widths]
