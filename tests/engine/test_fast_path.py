"""Compilation, graphs and the start-up probe, on a CPU. The graphs are the stand-in of graph_stand_in.py."""

import contextlib
import logging
from unittest import mock

import numpy as np
import pytest
import torch
from vllm.config import CUDAGraphMode

from tests.engine.graph_stand_in import RecordedGraph, kernel_path_on_a_cpu
from tests.helpers import DEVICE, FAMILIES, runner_of, texts, user
from tests.reference.kernels import STAND_IN_KERNELS, attend_stand_in
from vllm_prism import PrismParams
from vllm_prism.engine.attention import kernel_attention
from vllm_prism.engine.sample.sampler import TorchSampler
from vllm_prism.engine.worker.graphs import StepGraphs
from vllm_prism.engine.worker.input_buffer import InputBuffer
from vllm_prism.engine.worker.paths import KernelPath
from vllm_prism.models.rotary import Float32RotaryEmbedding

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="a GPU runs the real graphs in every other test")

SMALL = {"max_model_len": 256, "max_num_batched_tokens": 512}
# Dynamo's pieces, run as they are: the stand-in can't see inside Inductor's.
GRAPHS = {"backend": "eager", "prefill_cudagraph_capture_token_sizes": [16, 48, 96, 160, 256]}
SEARCH = {
    "preset": "paper",
    "initial_width": 6,
    "final_width": 3,
    "block_length": 12,
    "max_tokens": 29,
    "refresh_below": 0,
}


def search(llm):
    """Several searches at once, so that steps of many sizes mix long rows, short rows and page copies."""
    llm.reset_prefix_cache()
    chats = [user("What is 2+3?" * repeats) for repeats in (1, 4, 2)]
    caches = "adaptive", "shared", "exact"
    params = [PrismParams(seed=seed, cache=cache, **SEARCH) for seed, cache in enumerate(caches)]
    return texts(llm.chat(chats, params, use_tqdm=False) + llm.chat(chats[0], params[0], use_tqdm=False))


def is_fast(llm):
    return runner_of(llm).execution.is_fast


@pytest.fixture(scope="module")
def graph_engine(engine):
    engines = {}

    def start(family, kernels=STAND_IN_KERNELS, **changes):
        with kernel_path_on_a_cpu(kernels):
            return engine.__wrapped__(family, **SMALL, compilation_config=GRAPHS | changes)

    def shared(family):
        if family not in engines:
            engines[family] = start(family)
        return engines[family]

    shared.fresh = start
    return shared


@contextlib.contextmanager
def graphs_used():
    used, find = set(), StepGraphs.find

    def noting(*args):
        used.add(graph := find(*args))
        return graph

    with mock.patch.object(StepGraphs, "find", noting):
        yield used


@pytest.mark.parametrize("family", [pytest.param("llada", marks=pytest.mark.exhaustive), "llada2"])
def test_inductor_gives_the_eager_tokens(engine, family):
    compiled = engine(family, optimization_level=3, **SMALL)
    assert is_fast(compiled) and runner_of(compiled).model.model.aot_compiled_fn
    assert search(compiled) == search(engine(family, **SMALL))


@pytest.mark.parametrize("family", FAMILIES)
def test_graphs_give_the_eager_tokens(engine, graph_engine, family):
    llm, before = graph_engine(family), RecordedGraph.num_replays
    with graphs_used() as used:
        assert is_fast(llm) and search(llm) == search(engine(family, **SMALL))
    assert {graph.mode for graph in used} == {CUDAGraphMode.FULL, CUDAGraphMode.PIECEWISE, CUDAGraphMode.NONE}
    assert len(used) > 6 and RecordedGraph.num_replays > before + 50


@pytest.mark.parametrize(
    ("changes", "modes"),
    [
        ({"cudagraph_mode": "PIECEWISE"}, "PIECEWISE NONE"),
        pytest.param({"cudagraph_mode": "NONE", "backend": "inductor"}, "NONE", marks=pytest.mark.exhaustive),
        ({"mode": 0}, "FULL NONE"),
    ],
    ids=str,
)
def test_vllms_flags_choose_the_graphs(engine, graph_engine, changes, modes):
    llm = graph_engine.fresh("dream", **changes)
    with graphs_used() as used:
        assert is_fast(llm) and search(llm) == search(engine("dream", **SMALL))
    assert {graph.mode.name for graph in used} == set(modes.split())


def stale_tokens():
    """The buffer keeps what the first forward of its size put there."""
    upload, first = InputBuffer.upload, {}

    def upload_stale(self, tokens, *arrays):
        return upload(self, first.setdefault(len(tokens), tokens), *arrays)

    return mock.patch.object(InputBuffer, "upload", upload_stale)


def moved_page_table():
    """The table is right, but not where the full graphs saw it. Only a graph can tell."""
    upload = InputBuffer.upload

    def upload_elsewhere(self, *arrays):
        *others, _, reads = upload(self, *arrays[:5], np.zeros_like(arrays[5]), arrays[6])
        return [*others, torch.from_numpy(arrays[5]), reads]

    return mock.patch.object(InputBuffer, "upload", upload_elsewhere)


def padding_that_writes():
    plan_launch = kernel_attention.plan_launch

    def repeating_a_slot(*args):
        slots, *rest = plan_launch(*args)
        return [np.where(slots < 0, slots[0], slots), *rest]

    return mock.patch("vllm_prism.engine.worker.paths.plan_launch", repeating_a_slot)


@pytest.mark.parametrize("fault", [stale_tokens, moved_page_table, padding_that_writes])
def test_the_stand_in_shows_a_planted_fault(engine, graph_engine, fault):
    llm, expected = graph_engine("llada"), search(engine("llada", **SMALL))
    with fault():
        assert search(llm) != expected
    assert search(llm) == expected


def wrong_scale(**arguments):
    attend_stand_in(**arguments | {"q": arguments["q"] * 1.2})


def failing_capture():
    return mock.patch.object(KernelPath, "capture", side_effect=RuntimeError("out of graph memory"))


def wrong_sampler():
    init = KernelPath.__init__

    def forbidding_half(path, config, model, sampler, *args):
        init(path, config, model, TorchSampler(320, range(0, 320, 2), DEVICE), *args)

    return mock.patch.object(KernelPath, "__init__", forbidding_half)


@contextlib.contextmanager
def warnings_of_the_runner():
    with mock.patch.object(logging.getLogger("vllm.vllm_prism.engine.worker.execution"), "error") as warning:
        messages = []
        warning.side_effect = lambda message, *args, **unused: messages.append(message % args)
        yield messages


@pytest.mark.parametrize(
    ("fault", "kernels", "cause"),
    [
        (moved_page_table, STAND_IN_KERNELS, "hidden states are off"),
        (contextlib.nullcontext, STAND_IN_KERNELS._replace(attend=wrong_scale), "hidden states are off"),
        (wrong_sampler, STAND_IN_KERNELS, "sampler gives other"),
        (failing_capture, STAND_IN_KERNELS, "out of graph memory"),
    ],
    ids=["stale inputs", "wrong attention", "wrong sampler", "failing capture"],
)
def test_probe_warns_and_serves_with_the_plain_path(engine, graph_engine, fault, kernels, cause):
    with fault(), warnings_of_the_runner() as warnings:
        llm = graph_engine.fresh("llada", kernels, mode=0)
        assert not is_fast(llm) and search(llm) == search(engine("llada", **SMALL))
    (warning,) = warnings
    assert "serves with the plain one" in warning and cause in warning


def test_probe_catches_a_compiler_that_changes_the_result(engine):
    rotate = Float32RotaryEmbedding.forward_native

    def rotate_unless_compiled(embedding, positions, query, key):
        return (query, key) if torch.compiler.is_compiling() else rotate(embedding, positions, query, key)

    with (
        mock.patch.object(Float32RotaryEmbedding, "forward_native", rotate_unless_compiled),
        warnings_of_the_runner() as warnings,
    ):
        llm = engine.__wrapped__("dream", **SMALL, compilation_config={"mode": 3, "backend": "eager"})
    assert not is_fast(llm)
    assert "hidden states are off" in warnings[0]
