"""Ctrl-C, an engine's end and another vLLM leave nothing behind that changes a later result."""

import gc
import os
import random
import subprocess
import sys
from unittest import mock

import pytest

from tests.helpers import ask, every_page_is_free, runner_of, scheduler_of, texts, user
from vllm_prism import DEMO_MODEL, PrismParams, demo

QUESTIONS = [problem["question"] for problem in demo.problems(41, 0)]
SMALL = {"initial_width": 4, "final_width": 2, "max_tokens": 8, "block_length": 8, "seed": 0}


def run_python(source, **variables):
    command = [sys.executable, "-c", source]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


class Interrupter:
    """Raises KeyboardInterrupt at the given line of our code, or of vLLM's engine, to be run."""

    def __init__(self, line=-1):
        self.line, self.num_lines = line, 0

    def __enter__(self):
        sys.settrace(self._trace)
        return self

    def __exit__(self, *_):
        sys.settrace(None)

    def _trace(self, frame, event, _):
        if event == "line":
            self.num_lines += 1
            if self.num_lines == self.line:
                raise KeyboardInterrupt
        places = ("vllm_prism/engine/", "vllm_prism/search/search", "vllm/v1/engine/", "vllm/v1/core/")
        return self._trace if any(place in frame.f_code.co_filename for place in places) else None


@pytest.mark.parametrize("family", [pytest.param("llada", marks=pytest.mark.exhaustive), "llada2"])
def test_ctrl_c_anywhere_in_an_engine_of_this_process_costs_only_that_call(engine, family):
    llm = engine.__wrapped__(family, kv_cache_memory_bytes=1 << 22, max_model_len=512)

    def chat(*questions, **fields):
        return llm.chat(list(map(user, questions)), PrismParams(**SMALL, **fields), use_tqdm=False)

    expected = texts(chat("Why is the sky blue, when the sun is white and space is black?"))
    with Interrupter() as counted:
        chat("One?", "Two?", n=2)
    lines = random.Random(family).sample(range(1, counted.num_lines), 24)
    for line in [*lines, *range(1, 1500, 100)]:
        with pytest.raises(KeyboardInterrupt), Interrupter(line):
            chat("One?", "Two?", n=2)
        assert texts(chat("Why is the sky blue, when the sun is white and space is black?")) == expected
        assert every_page_is_free(llm) and not scheduler_of(llm).get_num_unfinished_requests()


def test_a_forward_that_raises_fails_its_searches_and_hangs_no_later_one(engine):
    llm = engine("llada")
    expected = ask(llm, "Hi", **SMALL)[0].outputs[0].text
    llm.enqueue_chat(user("Hi"), PrismParams(**SMALL), use_tqdm=False)
    with (
        mock.patch.object(runner_of(llm), "execute_model", side_effect=MemoryError),
        pytest.raises(MemoryError),
    ):
        llm.llm_engine.step()
    failed, answered = llm.chat(user("Hi"), PrismParams(**SMALL), use_tqdm=False)
    assert (failed.outputs[0].finish_reason, answered.outputs[0].text) == ("error", expected)
    assert every_page_is_free(llm)


def test_a_refused_or_interrupted_enqueue_keeps_what_was_enqueued_before(demo_llm):
    demo_llm.enqueue_chat(user(QUESTIONS[0]), PrismParams(**SMALL), use_tqdm=False)
    with pytest.raises(ValueError, match="max_tokens"):
        demo_llm.chat(user(QUESTIONS[1]), PrismParams(max_tokens=5000), use_tqdm=False)

    def interrupted_bar(items, **_):
        yield from list(items)[:2]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        demo_llm.enqueue_chat(list(map(user, QUESTIONS)), PrismParams(**SMALL), use_tqdm=interrupted_bar)
    (output,) = demo_llm.wait_for_completion(use_tqdm=False)
    assert QUESTIONS[0] in output.prompt


@pytest.mark.slow
def test_after_ctrl_c_a_call_gets_its_own_output_alone_and_the_exit_is_quiet():
    log = run_python(f"""
import os, signal, threading
from vllm import LLM
from vllm_prism import DEMO_MODEL, PrismParams

# A terminal signals the whole process group, with the engine and its workers in it.
os.setpgid(0, 0)
llm = LLM(DEMO_MODEL, kv_cache_memory_bytes=1 << 28, tensor_parallel_size=2)
*old, new = [[dict(role="user", content=question)] for question in {QUESTIONS}]
threading.Timer(1, os.killpg, (os.getpid(), signal.SIGINT)).start()
try:
    llm.chat(old, PrismParams(max_tokens=512, ignore_eos=True, task="text"))
except KeyboardInterrupt:
    (output,) = llm.chat(new, PrismParams())
    print("is its own:", new[0]["content"] in output.prompt)
""")
    assert "is its own: True" in log and "unexpectedly" not in log


def test_freeing_one_engine_spares_the_others(engine):
    before = ask(engine("llada"), "Hi", **SMALL)[1].candidates
    freed = engine.__wrapped__(DEMO_MODEL)
    finalizer = freed.llm_engine.engine_core._finalizer
    del freed
    gc.unfreeze()
    gc.collect()
    assert not finalizer.alive
    assert ask(engine("llada"), "Hi", **SMALL)[1].candidates == before
    assert ask(engine.__wrapped__("llada"), "Hi", **SMALL)[1].candidates == before


@pytest.mark.slow
def test_under_another_vllm_the_plugin_stands_down_and_says_so():
    log = run_python("""
import vllm_prism, vllm_prism.plugin
vllm_prism.plugin.version = lambda package: "0.37.1"
from vllm import LLM, ModelRegistry
from vllm.plugins import load_general_plugins
from vllm_prism import cli

load_general_plugins()
known = ModelRegistry.get_supported_archs()
assert "LlamaForCausalLM" in known and "LLaDAModelLM" not in known
assert not hasattr(LLM.generate, "_self_wrapper")
assert cli.main(["demo"]) == 2
try:
    vllm_prism.PrismParams
except ValueError as error:
    print(error)
""")
    assert log.count("needs vLLM 0.36.x, but 0.37.1 is installed") == 3
