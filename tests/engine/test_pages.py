"""Pages under forks, prunes and aborts: none leaks, none is written while shared, and bounds hold."""

from array import array
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from vllm.sampling_params import RequestOutputKind
from vllm.v1.core.block_pool import BlockPool

from tests.helpers import FAMILIES, ask, complete, every_page_is_free, runner_of, scheduler_of, texts
from vllm_prism import DEMO_MODEL, PrismParams, report
from vllm_prism.config.conventions import Conventions
from vllm_prism.config.settings import Settings
from vllm_prism.decoding.canvas import Canvas
from vllm_prism.decoding.kv_cache import KVCache
from vllm_prism.decoding.rows import Row
from vllm_prism.demo import problems
from vllm_prism.engine.core.page_tables import PageTables
from vllm_prism.engine.core.shares import Call, Demand

# Eight pages, which hold two of these tests' trajectories.
TIGHT = {"max_model_len": 256, "max_num_batched_tokens": 256, "num_gpu_blocks_override": 9}


@given(st.data())
def test_each_sequence_reads_what_its_own_line_wrote(data):
    length, pool = 100, BlockPool(64, False, 32)
    group, memory, expected = PageTables(pool, first_slot_position=0), np.zeros((64, 32), int), {}
    for stamp in range(1, data.draw(st.integers(2, 20))):
        if expected and (len(expected) > 8 or data.draw(st.booleans())):
            dropped = data.draw(st.sampled_from(list(expected)))
            group.free(dropped)
            del expected[dropped]
        parent, is_last_child = data.draw(st.sampled_from([None, *expected])), data.draw(st.booleans())
        start = 0 if parent is None else data.draw(st.integers(0, length - 1))
        end = length if parent is None else data.draw(st.integers(start + 1, length))
        positions = array("i", range(start, end))
        row = Row(
            positions, positions, length, [0], cache=KVCache(positions, positions, length), parent=parent
        )
        group.open(row, is_last_child)
        if data.draw(st.integers(0, 3)):
            copies, num_left = [], pool.get_num_free_blocks() - group.num_new_pages(row)
            pages, written = np.array(group.prepare_write(row, copies)), np.array(positions)
            for source, destination in copies:
                memory[destination] = memory[source]
            assert all(pool.blocks[page].ref_cnt == 1 for page in pages[written // 32])
            assert pool.get_num_free_blocks() == num_left
            expected[row.cache] = expected.get(parent, np.zeros(length, int)).copy()
            memory[pages[written // 32], written % 32] = expected[row.cache][written] = stamp
            if is_last_child:
                expected.pop(parent, None)
        else:
            group.abandon(row)
        assert group.tables.keys() == expected.keys()
        for cache, table in group.tables.items():
            assert (memory[table.tolist()].ravel()[:length] == expected[cache]).all()
    for cache in expected:
        group.free(cache)
    assert pool.get_num_free_blocks() == 63


searches = st.fixed_dictionaries(
    {
        "prompt": st.integers(1, 70),
        "abort_at": st.none() | st.integers(0, 25),
        "initial_width": st.integers(2, 6),
        "final_width": st.sampled_from([2, None]),
        "max_tokens": st.integers(1, 40),
        "block_length": st.sampled_from([3, 8, 32]),
        "steps_per_block": st.integers(2, 6),
        "cache": st.sampled_from(["exact", "adaptive", "shared"]),
        "refresh_below": st.sampled_from([0, 0.3]),
        "quorum": st.integers(0, 2),
        "prune_at": st.sampled_from(["block", "window"]),
        "horizon": st.sampled_from([-1, 5]),
        "n": st.integers(1, 2),
    }
)


def decisions(found):
    """All of a report but its cost in tokens, and the last digits of its scores."""
    candidates = [(own.id, own.text, own.finish_reason) for own in found.candidates]
    return candidates, found.winner, found.nfe, found.verifier_calls, found.forks, found.pruned


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=12)
@given(st.lists(searches, min_size=1, max_size=5))
def test_engine_under_random_searches_and_aborts(engine, family, requests):
    llm = engine(family, **TIGHT)
    core, scheduler, runner = llm.llm_engine, scheduler_of(llm), runner_of(llm)
    aborts, run, inputs, finished = {}, runner.run, [], {}
    for index, request in enumerate(map(dict, requests)):
        prompt, abort_at = {"prompt_token_ids": [97] * request.pop("prompt")}, request.pop("abort_at")
        inputs.append((prompt, PrismParams(seed=index, output_kind=RequestOutputKind.FINAL_ONLY, **request)))
        aborts[core.add_request(str(index), *inputs[-1])] = abort_at

    def checked_run(forward, memory):
        layout = forward.layout
        places = layout.places[layout.is_paged.repeat(layout.query_lengths) == 1]
        written = layout.page_table.take(places // 32) * 32 + places % 32
        assert len(set(written)) == len(written)
        assert all(scheduler.pool.blocks[page].ref_cnt == 1 for page in set(written // 32))
        assert all(scheduler.pool.blocks[page].block_hash is None for page in set(written // 32))
        # An abort can arrive while a forward that holds the request's rows is running.
        core.abort_request([name for name, at in aborts.items() if at == spy.call_count], internal=True)
        return run(forward, memory)

    with mock.patch.object(runner, "run", side_effect=checked_run) as spy:
        core.abort_request([name for name, at in aborts.items() if at == 0], internal=True)
        while core.has_unfinished_requests():
            finished |= {int(output.request_id): output for output in core.step()}
    assert every_page_is_free(llm) and scheduler.get_request_counts() == (0, 0)
    assert finished.keys() >= {index for index, at in enumerate(aborts.values()) if at is None}
    for index, output in finished.items():
        (roomy,) = engine(family).generate(*inputs[index], use_tqdm=False)
        for choice in roomy.outputs:
            assert decisions(report(output, choice.index)) == decisions(report(roomy, choice.index))


def test_pages_that_sixteen_trajectories_can_use():
    def pages(cache, length=356, **family):
        canvas = Canvas(100, Settings(cache=cache), Conventions(**family))
        return Demand.of(Call(0, ""), canvas, 16, length).num_pages

    assert [pages(cache) for cache in ("exact", "adaptive", "shared")] == [0, 16 * 12, 4 + 16 * 8]
    assert [pages("exact", length, block_causal=True) for length in (128, 384)] == [3 + 16, 3 + 16 * 9]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("cache", ["exact", "adaptive", "shared"])
@pytest.mark.parametrize("stated", [{}, {"preset": "paper", "initial_width": 10}], ids=["default", "paper"])
def test_pool_for_two_trajectories_gives_the_same_search_at_little_more(engine, family, cache, stated):
    stated = stated | {
        "cache": cache,
        "max_tokens": 72,
        "refresh_below": 0.15,
        "steps_per_block": 16,
        "seed": 0,
    }

    def search(llm):
        llm.reset_prefix_cache()
        return complete(llm, [97] * 40, verifier="confidence", **stated)[1]

    tight, roomy = search(engine(family, **TIGHT)), search(engine(family))
    assert decisions(tight) == decisions(roomy) and (tight.settings, tight.notes) == (
        roomy.settings,
        roomy.notes,
    )
    keeps_pages = cache != "exact" or family in ("llada2", "fast_dllm")
    assert roomy.computed_tokens + keeps_pages <= tight.computed_tokens <= 1.3 * roomy.computed_tokens


def test_trained_model_whose_trajectories_part_and_meet_in_a_tight_pool(engine, demo_llm):
    small = engine(DEMO_MODEL, max_model_len=192, num_gpu_blocks_override=7)
    for seed, problem in enumerate(problems(6, seed=1)):
        for preset in ("default", "paper"):
            tight, roomy = (
                ask(llm, problem["question"], preset=preset, seed=seed)[1] for llm in (small, demo_llm)
            )
            assert decisions(tight) == decisions(roomy)
            assert tight.computed_tokens <= 1.3 * roomy.computed_tokens


@pytest.mark.parametrize("family", FAMILIES)
def test_short_reply_costs_the_same_whatever_max_tokens(engine, family):
    def cost(max_tokens):
        # Half of all tokens end a reply, so each ends within its first block.
        stated = {"initial_width": 4, "steps_per_block": 4, "stop_token_ids": list(range(128)), "seed": 0}
        engine(family).reset_prefix_cache()
        found = complete(engine(family), [97] * 40, max_tokens=max_tokens, **stated)[1]
        assert all(candidate.finish_reason == "stop" for candidate in found.candidates)
        return found.computed_tokens

    assert cost(3000) == cost(600)


@pytest.mark.parametrize("block_length", [32, 24])
def test_block_causal_prompts_share_pages_across_requests(engine, block_length):
    llm, uncached = engine("llada2"), engine("llada2", enable_prefix_caching=False)
    llm.reset_prefix_cache()
    prefix = [97 + index % 23 for index in range(100)]
    stated = {"initial_width": 3, "final_width": 2, "max_tokens": 12, "steps_per_block": 6, "seed": 0}

    def cached_tokens(prompt, block_length=block_length):
        (output, found), (alone, full) = (
            complete(e, prompt, block_length=block_length, **stated) for e in (llm, uncached)
        )
        assert texts([output]) == texts([alone])
        assert found.computed_tokens == full.computed_tokens - output.num_cached_tokens
        return output.num_cached_tokens

    assert cached_tokens([*prefix, 50]) == 0
    assert cached_tokens([*prefix, 51, 52]) == 96
    # Position 70 is past the second page, but in the same 24-token block as its end.
    assert cached_tokens([*prefix[:70], 50, *prefix[71:]]) == (64 if block_length == 32 else 32)
    assert cached_tokens([*prefix, 50], block_length=16) == 0
    salted = llm.generate(
        {"prompt_token_ids": prefix, "cache_salt": "x"}, PrismParams(**stated), use_tqdm=False
    )
    assert salted[0].num_cached_tokens == 0 and every_page_is_free(llm)


def test_bidirectional_models_never_share_across_requests(engine):
    outputs = [complete(engine("llada"), [97] * 100, max_tokens=4, sampler="plain")[0] for _ in range(2)]
    assert outputs[1].num_cached_tokens == 0 and not scheduler_of(engine("llada")).pool.enable_caching
