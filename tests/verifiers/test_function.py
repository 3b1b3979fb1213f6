"""`verifier_fn`, through the real engine."""

import json
import os
import subprocess
import sys
import threading
import time

import psutil
import pytest

from tests.helpers import ask, every_page_is_free, user
from vllm_prism import DEMO_MODEL, PrismParams, report, verify
from vllm_prism.config.settings import OperatorOptions, checked
from vllm_prism.demo.pairs import problems
from vllm_prism.fingerprint import engine_fingerprint
from vllm_prism.verifiers.judges.base import VerifierError
from vllm_prism.verifiers.judges.function import FunctionJudge
from vllm_prism.verifiers.prompt import TextPrompt

PROBLEMS = problems(100, seed=7)
QUESTION = PROBLEMS[0]["question"]


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    return tmp_path_factory.mktemp("calls") / "calls.jsonl"


@pytest.fixture(scope="module")
def llm(engine, calls):
    """Its verifier is a closure that knows the answers, unless `data` gives it code to run instead."""
    truth = {problem["question"]: problem["answer"] for problem in PROBLEMS}

    def score(question, answers, **context):
        if context["data"]:
            return eval(
                context["data"], {"answers": answers, "os": os, "time": time, "subprocess": subprocess}
            )
        scores = [f"boxed{{{truth[question]}}}" in answer for answer in answers]
        with calls.open("a") as log:
            print(json.dumps([question, context["final"], any(scores)]), file=log)
        return scores

    return engine.__wrapped__(DEMO_MODEL, prism_verifier_fn=score, prism_verifier_timeout=2)


def test_a_function_that_knows_the_answer_wins_whenever_any_hypothesis_is_right(llm, calls):
    def right(**settings):
        params = [PrismParams(seed=seed, **settings) for seed in range(len(PROBLEMS))]
        outputs = llm.chat([user(problem["question"]) for problem in PROBLEMS], params, use_tqdm=False)
        return {
            p["question"]
            for p, own in zip(PROBLEMS, outputs, strict=True)
            if report(own).answer == p["answer"]
        }

    found, logged = right(), [json.loads(line) for line in calls.read_text().splitlines()]
    assert found == {question for question, _, has_right in logged if has_right} > right(verifier="self")
    assert {is_final for _, is_final, _ in logged} == {False, True}


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("1 / 0", "ZeroDivisionError: division by zero"),
        ("exit(3)", "SystemExit: 3"),
        ("os._exit(3)", "exit code 3"),
        ("time.sleep(60)", r"verifier_timeout \(2 s\)"),
        ("[0.5] * 99", "a number from 0 to 1 for each"),
        ("[2] * len(answers)", r"returned \[2\.0"),
        ("[float('nan')] * len(answers)", r"returned \[nan"),
        ("['1'] * len(answers)", r"returned \['1'"),
        ("None", "returned None"),
        ("dict.fromkeys(range(len(answers)))", "returned {0"),
    ],
)
def test_a_bad_call_fails_its_own_request_alone(llm, code, message):
    params = [PrismParams(seed=0, verifier_data=data) for data in (code, None)]
    bad, good = llm.chat([user(QUESTION)] * 2, params, use_tqdm=False)
    with pytest.raises(ValueError, match=f"The verifier failed: .*{message}"):
        report(bad)
    assert report(good) == ask(llm, QUESTION, seed=0)[1] and every_page_is_free(llm)


def test_a_slow_call_holds_up_no_other_search(llm, tmp_path):
    gate = tmp_path / "gate"
    waits = f"[any(os.path.exists('{gate}') or time.sleep(0.01) for _ in range(999))] * len(answers)"
    prompt = {"prompt_token_ids": ask(llm, QUESTION, seed=0)[0].prompt_token_ids}
    for name, params in (("slow", {"verifier_data": waits}), ("quick", {}), ("self", {"verifier": "self"})):
        llm.llm_engine.add_request(name, prompt, PrismParams(seed=0, **params))
    finished = {}
    while llm.llm_engine.has_unfinished_requests():
        finished |= {output.request_id: report(output) for output in llm.llm_engine.step() if output.finished}
        if len(finished) == 2:
            gate.touch()
    assert list(finished)[-1] == "slow" and "verifier_data" not in finished["slow"].settings


def test_an_abort_ends_the_call_and_what_it_started(llm, tmp_path):
    pid = tmp_path / "pid"
    code = f"subprocess.run(['sh', '-c', 'echo $$ > {pid}.new; mv {pid}.new {pid}; sleep 60'])"
    prompt = {"prompt_token_ids": ask(llm, QUESTION, seed=0)[0].prompt_token_ids}
    llm.llm_engine.add_request("left", prompt, PrismParams(seed=0, verifier_data=code))
    while not pid.exists():
        assert not llm.llm_engine.step()
    child = psutil.Process(int(pid.read_text()))
    llm.llm_engine.abort_request(["left"])
    while child.is_running() and child.status() != psutil.STATUS_ZOMBIE:
        assert time.time() - child.create_time() < 30
        time.sleep(0.01)
    assert every_page_is_free(llm)


def test_verify_asks_the_function(llm):
    answers = [f"\\boxed{{{PROBLEMS[0]['answer']}}}", "no idea"] * 2
    assert verify(llm, QUESTION, answers) == [1, 0, 1, 0]
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        verify(llm, QUESTION, answers, verifier_data="1 / 0")


def test_what_the_verifier_would_not_use_is_refused(llm, demo_llm):
    with pytest.raises(ValueError, match=r"verifier_prompt.*no use"):
        ask(llm, QUESTION, verifier_prompt="{answer}?")
    with pytest.raises(ValueError, match=r"verifier_data.*--prism-verifier-fn"):
        ask(demo_llm, QUESTION, verifier_data="assert f(1)")
    for name in ("verifier_fn", "verifier_url"):
        with pytest.raises(ValueError, match="only the operator"):
            ask(llm, QUESTION, extra_args={f"prism_{name}": "os:system"})


def score_with(function):
    judge = FunctionJudge(checked(OperatorOptions, {"verifier_fn": function}))
    try:
        judge.start()
        return judge.submit(TextPrompt("q", "", "", "data"), ["a", "bb"], is_final=False).result()
    finally:
        judge.close()


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("def score(question, answers, **context): return [len(a) / 2 for a in answers]", "mine:score"),
        ("def score(q, answers): print('noise'); return (len(a) / 2 for a in answers)", "mine.py:score"),
        ("async def score(q, answers, data, final): return [2 / len(data), not final]", "mine:score"),
        ("import numpy\nclass A:\n  def f(q, a): return numpy.float32([0.5, 1])", "./mine.py:A.f"),
    ],
)
def test_a_function_is_found_by_its_name(tmp_path, monkeypatch, source, name):
    (tmp_path / "mine.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    assert score_with(name) == [0.5, 1]
    before = engine_fingerprint(DEMO_MODEL, {"prism_verifier_fn": name})
    (tmp_path / "mine.py").write_text(source + " # changed")
    assert engine_fingerprint(DEMO_MODEL, {"prism_verifier_fn": name}) != before


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("score", "module:function"),
        (3, "module:function"),
        ("absent.py:score", "no such file"),
        ("absent:score", "No module named 'absent'"),
        ("json:absent", "has no attribute 'absent'"),
        (lambda answers: [], "too many positional arguments"),
        (lambda question, answers, lock=threading.Lock(): [], "can't be pickled"),  # noqa: B008
    ],
)
def test_a_function_that_could_never_work_is_refused_at_the_start(function, message):
    with pytest.raises((ValueError, VerifierError), match=message):
        score_with(function)


@pytest.mark.slow
def test_a_closure_of_a_script_reaches_an_engine_in_another_process():
    script = f"""
from vllm import LLM
from vllm_prism import DEMO_MODEL, PrismParams, report
worth = 0.625
llm = LLM(DEMO_MODEL, prism_verifier_fn=lambda question, answers, **context: [worth] * len(answers))
(output,) = llm.chat({user(QUESTION)!r}, PrismParams())
assert {{candidate.score for candidate in report(output).candidates}} == {{worth}}
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr[-2000:]
