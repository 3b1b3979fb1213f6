"""Pages under forks, prunes and aborts: none leaks, none is written while shared, and bounds hold."""

from array import array
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.request import Request

from tests.helpers import FAMILIES, complete, every_page_is_free, runner_of, scheduler_of, texts
from vllm_prism import PrismParams
from vllm_prism.config.conventions import Conventions
from vllm_prism.config.settings import Settings
from vllm_prism.decoding.canvas import Canvas
from vllm_prism.decoding.rows import Row
from vllm_prism.engine.core.page_tables import PageTables, worst_case_pages
from vllm_prism.engine.core.waiting import MAX_OVERTAKES, WaitingQueue, WaitingRequest

TIGHT = {"max_model_len": 256, "max_num_batched_tokens": 256, "num_gpu_blocks_override": 40}


@given(st.data())
def test_each_sequence_reads_what_its_own_line_wrote(data):
    length, pool = 100, BlockPool(64, False, 32)
    group, memory, expected = PageTables(pool, first_slot_position=0), np.zeros((64, 32), int), {}
    for step in range(1, data.draw(st.integers(2, 8))):
        kept = data.draw(st.sets(st.sampled_from(sorted(expected)), max_size=3)) if expected else set()
        rows = []
        for index in range(data.draw(st.integers(0, 4))):
            parent = data.draw(st.sampled_from([None, *expected]))
            start = 0 if parent is None else data.draw(st.integers(0, length - 1))
            end = length if parent is None else data.draw(st.integers(start + 1, length))
            positions = array("i", range(start, end))
            rows.append(Row(positions, positions, length, [0], sequence=10 * step + index, parent=parent))
        group.begin_round(rows, kept | {row.sequence for row in rows})
        expected = {name: expected[name] for name in kept} | {
            row.sequence: expected.get(row.parent, np.zeros(length, int)).copy() for row in rows
        }
        for row in rows:
            copies = []
            pages, written = np.array(group.prepare_write(row, copies)), np.array(row.positions)
            for source, destination in copies:
                memory[destination] = memory[source]
            assert all(pool.blocks[page].ref_cnt == 1 for page in pages[written // 32])
            memory[pages[written // 32], written % 32] = expected[row.sequence][written] = row.sequence
        for name, table in group.tables.items():
            assert (memory[table.tolist()].ravel()[:length] == expected[name]).all()
    group.begin_round([], set())
    assert pool.get_num_free_blocks() == 63


searches = st.fixed_dictionaries(
    {
        "prompt": st.integers(1, 70),
        "abort_at": st.none() | st.integers(0, 25),
        "initial_width": st.integers(2, 6),
        "final_width": st.integers(1, 2),
        "max_tokens": st.integers(1, 40),
        "block_length": st.sampled_from([3, 8, 32]),
        "steps_per_block": st.integers(2, 6),
        "cache": st.sampled_from(["exact", "adaptive", "shared"]),
        "refresh_below": st.sampled_from([0, 0.3]),
        "quorum": st.integers(0, 1),
    }
)


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=12)
@given(st.lists(searches, min_size=1, max_size=5))
def test_engine_under_random_searches_and_aborts(engine, family, requests):
    llm = engine(family, **TIGHT)
    core, scheduler, runner = llm.llm_engine, scheduler_of(llm), runner_of(llm)
    aborts, run = {}, runner.run
    for index, request in enumerate(map(dict, requests)):
        prompt, abort_at = {"prompt_token_ids": [97] * request.pop("prompt")}, request.pop("abort_at")
        aborts[core.add_request(str(index), prompt, PrismParams(seed=index, **request))] = abort_at

    def checked_run(forward, memory):
        layout = forward.layout
        places = layout.places[layout.is_paged.repeat(layout.query_lengths) == 1]
        written = layout.page_table.take(places // 32) * 32 + places % 32
        assert len(set(written)) == len(written)
        assert all(scheduler.pool.blocks[page].ref_cnt == 1 for page in set(written // 32))
        assert all(scheduler.pool.blocks[page].block_hash is None for page in set(written // 32))
        for job in scheduler._running.values():
            assert len({page for table in job.pages.tables.values() for page in table}) <= job.reserved_pages
        # An abort can arrive while a forward that holds the request's rows is running.
        core.abort_request([name for name, at in aborts.items() if at == spy.call_count], internal=True)
        return run(forward, memory)

    with mock.patch.object(runner, "run", side_effect=checked_run) as spy:
        core.abort_request([name for name, at in aborts.items() if at == 0], internal=True)
        while core.has_unfinished_requests():
            assert all(output.outputs[0].finish_reason != "error" for output in core.step())
    assert every_page_is_free(llm) and scheduler.get_request_counts() == (0, 0)


def test_worst_case_of_the_default_search():
    def pages(cache, width, **family):
        return worst_case_pages(Canvas(100, Settings(cache=cache), Conventions(**family)), width)

    assert [pages(cache, 16) for cache in ("exact", "adaptive", "shared")] == [0, 16 * 12, 4 + 16 * 8]
    assert pages("exact", 16, block_causal=True) == 3 + 16 * 9
    assert pages("adaptive", 8) == 8 * 12


def test_search_that_could_never_fit_runs_exact_and_says_so(engine):
    prompt, stated = [97] * 70, {"max_tokens": 40, "steps_per_block": 4, "seed": 0}
    output, found = complete(engine("llada", **TIGHT), prompt, **stated)
    assert found.settings["cache"] == "exact" and "KV cache" in found.notes[0]
    assert texts([output]) == texts([complete(engine("llada"), prompt, cache="exact", **stated)[0]])
    with pytest.raises(ValueError, match=r"initial_width.*KV pages"):
        complete(engine("llada2", **TIGHT), prompt, initial_width=32, **stated)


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


def test_prune_gives_up_its_reservation(engine):
    llm = engine("llada", **TIGHT)
    core, scheduler = llm.llm_engine, scheduler_of(llm)
    # Each may need 12 x 3 of the 39 pages at first, and 1 x 3 after its prune.
    params = PrismParams(initial_width=12, final_width=1, max_tokens=32, steps_per_block=8, window=(1, 1))
    for name in "ab":
        core.add_request(name, {"prompt_token_ids": [97] * 40}, params)
    counts = []
    while core.has_unfinished_requests():
        core.step()
        counts.append(scheduler.get_request_counts())
    assert counts[0] == (1, 1) and (2, 0) in counts


def test_wide_request_is_passed_only_so_often():
    line = WaitingQueue()
    for index in range(2 * MAX_OVERTAKES):
        request = Request(str(index), [1], PrismParams(max_tokens=1), None, arrival_time=index)
        line.add(WaitingRequest(request, None, [1], None, 0, num_pages=1 if index else 10))
    passed = list(iter(lambda: line.take(free_pages=5), None))
    assert len(passed) == MAX_OVERTAKES
    assert line.take(free_pages=10).request.request_id == "0" and line.take(free_pages=5)
